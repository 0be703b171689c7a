"""Exact top-K for scores that are worked out for all items, a few queries at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import best_scored

_BLOCK_SCORES = 2**22


class ScoreIndex:
    def __init__(self, scores: Callable[[Any], Tensor | np.ndarray], items: int) -> None:
        self.scores = scores
        self.items = items

    def search(
        self, queries: csr_array | np.ndarray, k: int, excluded: Ragged, allowed: Mask = None
    ) -> Ranking:
        """Each row of `queries` is one query, and `scores` is given a slice of them."""
        if not (len(excluded) and k and self.items):
            return Ranking.in_order(Ragged.empty(len(excluded)))
        size = max(1, _BLOCK_SCORES // self.items)
        if len(excluded) <= size:
            return best_scored(self.scores(queries), k, excluded, allowed)
        blocks = []
        for start in range(0, len(excluded), size):
            stop = min(start + size, len(excluded))
            hidden = excluded.take(np.arange(start, stop))
            blocks.append(best_scored(self.scores(queries[start:stop]), k, hidden, allowed))
        return Ranking.joined(blocks)


def sparse_index(rows: csr_array) -> ScoreIndex:
    """Return an index of the products with these sparse rows."""
    by_column = rows.T.tocsr()
    return ScoreIndex(lambda queries: (queries @ by_column).toarray(), rows.shape[0])
