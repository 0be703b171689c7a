"""Exact search on a CPU, with NumPy and the kernels of `kernels/top_k.py`.

A few queries take as long as reading the items does, so they read 8-bit codes first. Many queries share
each tile of a matrix product, whose scores are looked at while they are in cache. The product is NumPy's,
which is faster than torch's on AMD processors.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.kernels.compiled import blas_pools
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import NO_MASK, sorted_exclusions

_NO_SCORES = np.zeros((0, 0), np.float32)
_FEW_QUERIES = 12
_TILE_QUERIES = 1024
_TILE_ITEMS = 2048
_WORTH_THREADS = 2**22  # scores
_GATHERED_SHARE = 0.75  # of the items; if more are allowed, scoring all costs less than gathering those


class HostIndex:
    def __init__(self, items: np.ndarray) -> None:
        from dist_rec.kernels import top_k  # Numba is slow to import, and most commands search nothing

        self.items = np.ascontiguousarray(items, np.float32)
        self._kernels = top_k

    @cached_property
    def _codes(self) -> Any:
        return self._kernels.quantize(self.items)

    def search(
        self,
        queries: np.ndarray,
        k: int,
        excluded: Ragged,
        allowed: Mask = None,
        added: np.ndarray | None = None,
    ) -> Ranking:
        """`added` has [queries, items] scores to add to the products."""
        count, width = self.items.shape
        # The kernels check no bounds.
        if queries.shape != (len(excluded.offsets) - 1, width) or (
            allowed is not None and len(allowed) < count
        ):
            raise ValueError(f"the queries, exclusions or mask do not fit an index of {count} x {width}")
        if added is not None and added.shape != (len(queries), count):
            raise ValueError(f"the added scores must be {len(queries)} x {count}, and are {added.shape}")
        extra = _NO_SCORES if added is None else np.ascontiguousarray(added, np.float32)
        k = min(k, count)
        # These are copies, since Numba would compile again for each read-only or strided array.
        mask = NO_MASK if allowed is None else allowed[:count].copy()
        if len(queries) <= _FEW_QUERIES:
            rows = queries.astype(np.float32, "C")
            hidden = excluded.values.astype(np.int64)
            bounds = excluded.offsets.astype(np.int64)
            lists = self._kernels.best_by_codes(self.items, self._codes, rows, k, mask, hidden, bounds, extra)
        else:
            lists = self._kernels.sorted_lists(*self.heaps(queries, k, excluded, mask, extra))
        items, offsets, scores = lists
        return Ranking(Ragged(items, offsets), scores)

    def heaps(
        self, queries: np.ndarray, k: int, excluded: Ragged, mask: np.ndarray, added: np.ndarray = _NO_SCORES
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and the items of each query's heap. Threads take blocks of queries."""
        best, found = self._kernels.empty_heaps(len(queries), k)
        hidden, bounds = sorted_exclusions(excluded)
        gathers = len(mask) and np.count_nonzero(mask) < _GATHERED_SHARE * len(mask)
        numbers = np.flatnonzero(mask) if gathers else np.arange(len(self.items))
        threads = torch.get_num_threads() if len(queries) * len(numbers) >= _WORTH_THREADS else 1
        blocks = threads * -(-len(queries) // (threads * _TILE_QUERIES))

        def search_block(block: int) -> None:
            first = block * len(queries) // blocks
            last = (block + 1) * len(queries) // blocks
            rows = slice(first, last)
            buffer = np.empty((last - first) * _TILE_ITEMS, np.float32)
            for start in range(0, len(numbers), _TILE_ITEMS):
                columns = numbers[start : start + _TILE_ITEMS]
                chosen = columns if gathers else slice(start, start + _TILE_ITEMS)
                tile = self.items[chosen]
                scores = buffer[: (last - first) * len(tile)].reshape(last - first, len(tile))
                np.matmul(queries[rows], tile.T, out=scores)
                if len(added):
                    scores += added[rows, chosen]
                self._kernels.offer_tile(
                    scores, columns, mask, hidden, bounds[first : last + 1], best[rows], found[rows]
                )

        if threads == 1:
            list(map(search_block, range(blocks)))
        else:
            with blas_pools().limit(limits=1), ThreadPoolExecutor(threads) as pool:
                list(pool.map(search_block, range(blocks)))
        return best, found
