"""An inverted index, which gives sparse queries their products with every article."""

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.sparse import Rows, rows_of


class WordIndex:
    def __init__(self, articles: csr_array) -> None:
        self.articles = articles.shape[0]
        self.by_word = rows_of(articles.T.tocsr())

    def products(self, queries: csr_array) -> np.ndarray:
        """Return [queries, articles]."""
        scores = np.zeros((queries.shape[0], self.articles), np.float32)
        self.add_products(rows_of(queries), np.arange(len(scores)), scores)
        return scores

    def add_products(self, queries: Rows, numbers: np.ndarray, scores: np.ndarray) -> None:
        """Add the products of the numbered queries to the rows of `scores`."""
        from dist_rec.kernels.pair_products import add_products  # it loads Numba

        add_products(queries, numbers.astype(np.int64), self.by_word, scores)
