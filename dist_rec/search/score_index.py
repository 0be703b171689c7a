"""Exact top-K for scores that come from sparse queries, a few queries at a time."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array

from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.search.ranking import Ranking
from dist_rec.search.selection import TopK, best_keys

_BLOCK_SCORES = 2**22


class ScoreIndex:
    def __init__(self, scores: Callable[[csr_array], torch.Tensor], items: int) -> None:
        self.scores = scores
        self.items = items

    def search(self, queries: csr_array, k: int, excluded: Ragged) -> Ranking:
        if not len(excluded) or not k:
            return Ranking(Ragged.empty(len(excluded)), np.zeros(0, np.float32))
        rows = max(1, _BLOCK_SCORES // self.items)
        keys = []
        for start in range(0, len(excluded), rows):
            stop = min(start + rows, len(excluded))
            scores = self.scores(queries[start:stop])
            hidden = excluded.take(np.arange(start, stop))
            cells = copy_to_device(scores.device, hidden.owners, hidden.values)
            scores.index_put_(tuple(cells), scores.new_full((), -torch.inf))
            keys.append(best_keys(scores, k))
        return TopK.of_keys(torch.cat(keys)).ranking()
