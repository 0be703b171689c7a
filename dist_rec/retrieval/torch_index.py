"""Exact search as tiles of a matrix product, on a CPU or a GPU."""

import numpy as np
import torch
from torch import Tensor

from dist_rec.compiled import HAS_NUMBA
from dist_rec.data.ragged import Ragged
from dist_rec.retrieval.ranking import Ranking, best_eligible, without_padding

_BLOCK_SCORES = {"cpu": 2**23, "cuda": 2**27}
_BLOCK_QUERIES = {"cpu": 512, "cuda": 4096}
_WORTH_COMPILING = 2**22  # scores; torch is through fewer before Numba has loaded


class TorchIndex:
    def __init__(self, items: Tensor) -> None:
        self.items = items.detach().float()

    def search(self, queries: np.ndarray, k: int, excluded: Ragged) -> Ranking:
        k, large = min(k, len(self.items)), len(queries) * len(self.items) >= _WORTH_COMPILING
        if large and self.items.is_cpu and HAS_NUMBA:
            from dist_rec.retrieval.cpu_search import best_on_cpu

            best, found = best_on_cpu(self.items.numpy(), queries, k, excluded, torch.get_num_threads())
        else:
            best, found = self._in_tiles(queries, k, excluded)
        found[best == -np.inf] = -1
        return without_padding(*best_eligible(found, best, k, Ragged.empty(len(queries))))

    def _in_tiles(self, queries: np.ndarray, k: int, excluded: Ragged) -> tuple[np.ndarray, np.ndarray]:
        device = self.items.device
        rows = max(1, min(len(queries), _BLOCK_QUERIES[device.type]))
        tiles = -(-len(self.items) // max(k, _BLOCK_SCORES[device.type] // rows))
        width = -(-len(self.items) // tiles)
        # One buffer for every tile: fresh memory would cost a page fault for each thousand scores.
        buffer = torch.empty(rows * width, device=device)
        found, best = np.zeros((len(queries), k), np.int64), np.zeros((len(queries), k), np.float32)
        for first in range(0, len(queries), rows):
            block = np.arange(first, min(first + rows, len(queries)))
            tile = buffer[: len(block) * width].view(len(block), width)
            top = self._best(torch.from_numpy(queries[block]).to(device), k, excluded.take(block), tile)
            best[block], found[block] = (part.cpu().numpy() for part in top)
        return best, found

    def _best(self, queries: Tensor, k: int, excluded: Ragged, tile: Tensor) -> tuple[Tensor, Tensor]:
        width, owners = tile.shape[1], excluded.owners
        best, found = tile[:, :0], torch.empty_like(tile[:, :0], dtype=torch.long)
        for start in range(0, len(self.items), width):
            items = self.items[start : start + width]
            torch.mm(queries, items.T, out=tile[:, : len(items)])
            tile[:, len(items) :] = -torch.inf
            here = (excluded.values >= start) & (excluded.values < start + width)
            cells = torch.from_numpy(owners[here] * width + excluded.values[here] - start)
            tile.view(-1).index_fill_(0, cells.to(tile.device), -torch.inf)
            scores, places = tile.topk(min(k, width), sorted=False)
            best, found = torch.cat([best, scores], 1), torch.cat([found, places + start], 1)
            if best.shape[1] > k:
                best, kept = best.topk(k, sorted=False)
                found = found.gather(1, kept)
        return best, found
