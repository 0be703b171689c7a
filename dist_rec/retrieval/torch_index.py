"""Exact search as blocks of a matrix product, on a CPU or a GPU."""

import numpy as np
import torch

from dist_rec.data.ragged import Ragged
from dist_rec.retrieval.ranking import Ranking, best_eligible, without_padding

_BLOCK_SCORES = {"cpu": 2**22, "cuda": 2**27}


class TorchIndex:
    def __init__(self, items: torch.Tensor) -> None:
        self.items = items.detach().float()

    def search(self, queries: np.ndarray, k: int, excluded: Ragged) -> Ranking:
        device = self.items.device
        vectors = torch.from_numpy(queries).to(device)
        owners, hidden = (torch.from_numpy(a.astype(np.int64)) for a in (excluded.owners, excluded.values))
        width = max(k, _BLOCK_SCORES[device.type] // max(1, len(queries)))
        best = vectors.new_empty(len(queries), 0)
        found = torch.empty_like(best, dtype=torch.long)
        for start in range(0, len(self.items), width):
            scores = vectors @ self.items[start : start + width].T
            here = (hidden >= start) & (hidden < start + width)
            scores[owners[here].to(device), (hidden[here] - start).to(device)] = -torch.inf
            top = scores.topk(min(k, scores.shape[1]), sorted=False)
            best, found = torch.cat([best, top.values], 1), torch.cat([found, top.indices + start], 1)
            if best.shape[1] > k:
                best, kept = best.topk(k, sorted=False)
                found = found.gather(1, kept)
        return without_padding(*best_eligible(found.cpu().numpy(), best.cpu().numpy(), k, excluded))
