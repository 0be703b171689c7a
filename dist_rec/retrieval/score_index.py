"""Exact top-K for scores that come from sparse queries, a few queries at a time."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array

from dist_rec.data.ragged import Ragged
from dist_rec.retrieval.ranking import Ranking, best_eligible, without_padding

_BLOCK_SCORES = 2**22


class ScoreIndex:
    def __init__(self, scores: Callable[[csr_array], torch.Tensor], items: int) -> None:
        self.scores, self.items = scores, items

    def search(self, queries: csr_array, k: int, excluded: Ragged) -> Ranking:
        k, rows = min(k, self.items), max(1, _BLOCK_SCORES // self.items)
        found, best = np.zeros((len(excluded), k), np.int64), np.zeros((len(excluded), k), np.float32)
        for start in range(0, len(excluded), rows):
            block = slice(start, min(start + rows, len(excluded)))
            scores, hidden = self.scores(queries[block]), excluded.take(np.arange(block.start, block.stop))
            scores[
                torch.from_numpy(hidden.owners), torch.from_numpy(hidden.values.astype(np.int64))
            ] = -torch.inf
            best[block], found[block] = (part.cpu().numpy() for part in scores.topk(k, sorted=False))
        return without_padding(*best_eligible(found, best, k, excluded))
