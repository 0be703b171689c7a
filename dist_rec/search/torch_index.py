"""Exact search as tiles of a matrix product, on a CPU or a GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.kernels.compiled import HAS_NUMBA
from dist_rec.search.ranking import Ranking
from dist_rec.search.selection import Exclusions, TopK, best_keys, highest

_BLOCK_SCORES = {"cpu": 2**23, "cuda": 2**27}
_BLOCK_QUERIES = {"cpu": 512, "cuda": 4096}
_COPIED_QUERIES = 2**13  # that `search` sends to the device at a time
_SCORES_PER_RESULT = 64  # in a tile's row, at least; selecting from fewer takes more memory than the tile
_FEW_QUERIES = 8  # with so few, a CPU's product is up to three times as fast with the items on the left
_WORTH_COMPILING = 2**22  # scores; torch is through fewer before Numba has loaded


class TorchIndex:
    """Equal scores go by item number, also where they compete for a list's last place."""

    def __init__(self, items: Tensor) -> None:
        self.items = items.detach().float()

    def search(self, queries: np.ndarray, k: int, excluded: Ragged) -> Ranking:
        return search_on_device(self.top_k, self.items.device, _COPIED_QUERIES, queries, k, excluded)

    @torch.no_grad()
    def top_k(self, queries: Tensor, k: int, excluded: Exclusions) -> TopK:
        """[queries, min(k, items)] results. All tensors are on the index's device, and nothing syncs."""
        k = min(k, len(self.items))
        if not k or not len(queries):
            scores = self.items.new_empty(len(queries), k)
            return TopK(scores.long(), scores)
        queries = queries.detach().float()
        excluded = Exclusions(*(part.flatten().long() for part in torch.broadcast_tensors(*excluded)))
        if self.items.is_cpu and HAS_NUMBA and len(queries) * len(self.items) >= _WORTH_COMPILING:
            from dist_rec.kernels.top_k import best_on_cpu

            return best_on_cpu(self.items, queries, k, excluded)
        return TopK.of_keys(self._in_tiles(queries, k, excluded))

    def _in_tiles(self, queries: Tensor, k: int, excluded: Exclusions) -> Tensor:
        device = self.items.device
        most_scores = _BLOCK_SCORES[device.type]
        most_rows = min(_BLOCK_QUERIES[device.type], most_scores // (_SCORES_PER_RESULT * k))
        rows = max(1, min(len(queries), most_rows))
        width = min(len(self.items), most_scores // rows)
        # One buffer for every tile: fresh memory would cost a page fault for each thousand scores.
        buffer = self.items.new_empty(rows * width + 1)
        blocks = []
        for first in range(0, len(queries), rows):
            in_block = Exclusions(excluded.queries - first, excluded.items)
            blocks.append(self._block_keys(queries[first : first + rows], k, in_block, buffer, width))
        return torch.cat(blocks)

    def _block_keys(
        self, queries: Tensor, k: int, excluded: Exclusions, buffer: Tensor, width: int
    ) -> Tensor:
        in_block = (excluded.queries >= 0) & (excluded.queries < len(queries))
        best = torch.empty(0)
        for start in range(0, len(self.items), width):
            items = self.items[start : start + width]
            tile = buffer[: len(queries) * len(items)].view(len(queries), len(items))
            if items.is_cpu and len(queries) <= _FEW_QUERIES:
                tile.copy_((items @ queries.T).T)
            else:
                torch.mm(queries, items.T, out=tile)
            # Other tiles' exclusions go to the buffer's spare last cell, since dropping them would sync.
            columns = excluded.items - start
            in_tile = in_block & (columns >= 0) & (columns < len(items))
            cells = (excluded.queries * len(items) + columns).masked_fill_(~in_tile, len(buffer) - 1)
            buffer.index_fill_(0, cells, -torch.inf)
            keys = best_keys(tile, k, start)
            best = highest(torch.cat([best, keys], 1), k) if start else keys
        return best


def search_on_device(
    top_k: Callable[[Tensor, int, Exclusions], TopK],
    device: torch.device,
    at_once: int,
    queries: np.ndarray,
    k: int,
    excluded: Ragged,
) -> Ranking:
    """`top_k` of queries on the host, with one copy each way for `at_once` of them."""
    blocks = []
    for rows in np.split(np.arange(len(queries)), range(at_once, len(queries), at_once)):
        hidden = excluded.take(rows)
        block, *pairs = copy_to_device(device, queries[rows], hidden.owners, hidden.values)
        blocks.append(top_k(block, k, Exclusions(*pairs)).ranking())
    return Ranking.joined(blocks)
