"""Exact search as tiles of a matrix product, for tensors on any device."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.kernels.compiled import HAS_NUMBA
from dist_rec.search.host_index import HostIndex
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import NO_MASK, Exclusions, TopK, best_keys, highest

_BLOCK_SCORES = {"cpu": 2**23, "cuda": 2**27}
_BLOCK_QUERIES = {"cpu": 512, "cuda": 4096}
_COPIED_QUERIES = 2**13  # that `search` sends to the device at a time
_SCORES_PER_RESULT = 64  # in a tile's row, at least; selecting from fewer takes more memory than the tile
_WORTH_COMPILING = 2**22  # scores; torch is through fewer before Numba has loaded


class TorchIndex:
    """Equal scores go by item number, also where they compete for a list's last place."""

    def __init__(self, items: Tensor) -> None:
        self.items = items.detach().float()

    @cached_property
    def _host(self) -> HostIndex:
        return HostIndex(self.items.numpy())

    def search(self, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        if self.items.is_cpu and HAS_NUMBA:
            return self._host.search(queries, k, excluded, allowed)
        denied = NO_MASK if allowed is None else ~allowed[: len(self.items)]

        def search_block(block: np.ndarray, hidden: Ragged) -> TopK:
            rows, *pairs, mask = copy_to_device(
                self.items.device, block, hidden.owners, hidden.values, denied
            )
            return self.top_k(rows, k, Exclusions(*pairs), None if allowed is None else mask.bool())

        return in_blocks(search_block, _COPIED_QUERIES, queries, excluded)

    @torch.no_grad()
    def top_k(self, queries: Tensor, k: int, excluded: Exclusions, denied: Tensor | None = None) -> TopK:
        """Return [queries, min(k, items)] results. Tensors are on the index's device, and nothing syncs."""
        k = min(k, len(self.items))
        if not k or not len(queries):
            scores = self.items.new_empty(len(queries), k)
            return TopK(scores.long(), scores)
        queries = queries.detach().float()
        excluded = Exclusions(*(part.flatten().long() for part in torch.broadcast_tensors(*excluded)))
        if self.items.is_cpu and HAS_NUMBA and len(queries) * len(self.items) >= _WORTH_COMPILING:
            return self._on_host(queries, k, excluded, denied)
        return TopK.of_keys(self._in_tiles(queries, k, excluded, denied))

    def _on_host(self, queries: Tensor, k: int, excluded: Exclusions, denied: Tensor | None) -> TopK:
        from dist_rec.kernels.top_k import sort_heaps

        lists = excluded.lists(len(queries))
        best, found = self._host.heaps(
            queries.numpy(), k, lists, NO_MASK if denied is None else ~denied.numpy()
        )
        sort_heaps(best, found)
        return TopK(torch.from_numpy(found), torch.from_numpy(best))

    def _in_tiles(self, queries: Tensor, k: int, excluded: Exclusions, denied: Tensor | None) -> Tensor:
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
            blocks.append(self._block_keys(queries[first : first + rows], k, in_block, denied, buffer, width))
        return torch.cat(blocks)

    def _block_keys(
        self, queries: Tensor, k: int, excluded: Exclusions, denied: Tensor | None, buffer: Tensor, width: int
    ) -> Tensor:
        in_block = (excluded.queries >= 0) & (excluded.queries < len(queries))
        best = torch.empty(0)
        for start in range(0, len(self.items), width):
            items = self.items[start : start + width]
            tile = buffer[: len(queries) * len(items)].view(len(queries), len(items))
            torch.mm(queries, items.T, out=tile)
            if denied is not None:
                tile.masked_fill_(denied[start : start + width], -torch.inf)
            # Other tiles' exclusions go to the buffer's spare last cell, since dropping them would sync.
            columns = excluded.items - start
            in_tile = in_block & (columns >= 0) & (columns < len(items))
            cells = (excluded.queries * len(items) + columns).masked_fill_(~in_tile, len(buffer) - 1)
            buffer.index_fill_(0, cells, -torch.inf)
            keys = best_keys(tile, k, start)
            best = highest(torch.cat([best, keys], 1), k) if start else keys
        return best


def in_blocks(
    search: Callable[[np.ndarray, Ragged], TopK], size: int, queries: np.ndarray, excluded: Ragged
) -> Ranking:
    """Search for `size` queries at a time, and bring each block's lists to the host in one copy."""
    blocks = np.split(np.arange(len(queries)), range(size, len(queries), size))
    return Ranking.joined([search(queries[rows], excluded.take(rows)).ranking() for rows in blocks])
