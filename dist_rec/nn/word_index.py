"""An inverted index, which gives sparse queries their products with every article."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.sparse import Rows, rows_of
from dist_rec.kernels.compiled import HAS_NUMBA

_WORTH_COMPILING = 2**16  # entries; with fewer, SciPy is through many searches before Numba has loaded


class WordIndex:
    def __init__(self, articles: csr_array) -> None:
        self.by_word = articles.T.tocsr()

    @cached_property
    def _rows(self) -> Rows:
        return rows_of(self.by_word)

    def products(self, queries: csr_array) -> np.ndarray:
        """[queries, articles]."""
        if not HAS_NUMBA or self.by_word.nnz < _WORTH_COMPILING:
            return (queries @ self.by_word).toarray()
        from dist_rec.kernels.pair_products import all_products

        return all_products(rows_of(queries), self._rows, self.by_word.shape[1])
