"""Exact search on a CPU, with NumPy and the kernels of `kernels/top_k.py`.

Where it pays, a first pass over `ByteCodes` rules out most items. Otherwise the queries share each tile of a
matrix product, whose scores are looked at while they are in cache. The product is NumPy's, which is faster
than torch's on AMD processors.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.kernels.compiled import blas_pools, can_run_vector_kernels
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import NO_MASK, sorted_exclusions

if TYPE_CHECKING:
    from dist_rec.search.byte_codes import ByteCodes

_NO_SCORES = np.zeros((0, 0), np.float32)
_FEWEST_CODED = 2**19  # numbers
_MANY_ITEMS = 8192  # with fewer, a batch gains too little from codes to repay compiling their kernel
_FEW_QUERIES = 12  # take as long as reading the items does
_FEW_IN_PANELS = 32
_TYPICAL_QUERIES = 64
_SCANNING_QUERIES = 256
_TILE_QUERIES = 1024
_TILE_ITEMS = 2048
_WORTH_THREADS = 2**22  # scores
_GATHERED_SHARE = 0.75  # of the items; if more are allowed, scoring all costs less than gathering those


class HostIndex:
    def __init__(self, items: np.ndarray) -> None:
        from dist_rec.kernels import top_k  # Numba is slow to import, and most commands search nothing

        self.items = np.ascontiguousarray(items, np.float32)
        self._kernels = top_k
        self._codes: ByteCodes | None = None
        self._first_queries = self.items[:0]
        self._coding = threading.Lock()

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
        # This is a copy, since Numba would compile again for each read-only or strided array.
        mask = NO_MASK if allowed is None else allowed[:count].copy()
        items, offsets, scores = self._kernels.sorted_lists(*self.heaps(queries, k, excluded, mask, extra))
        return Ranking(Ragged(items, offsets), scores)

    def heaps(
        self, queries: np.ndarray, k: int, excluded: Ragged, mask: np.ndarray, added: np.ndarray = _NO_SCORES
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and the items of each query's heap. Threads take blocks of queries."""
        best, found = self._kernels.empty_heaps(len(queries), k)
        if not best.size:
            return best, found
        hidden, bounds = sorted_exclusions(excluded)
        if codes := self._codes_for(queries, bool(len(added))):
            offer = partial(codes.offer, codes.places(mask))
            block_queries = _SCANNING_QUERIES
        else:
            offer = partial(self._offer_tiles, mask)
            block_queries = _TILE_QUERIES
        threads = torch.get_num_threads() if len(queries) * len(self.items) >= _WORTH_THREADS else 1
        threads = min(threads, max(1, len(queries) // _FEW_IN_PANELS))
        blocks = threads * -(-len(queries) // (threads * block_queries))

        def search_block(block: int) -> None:
            first = block * len(queries) // blocks
            last = (block + 1) * len(queries) // blocks
            rows = slice(first, last)
            offer(queries[rows], hidden, bounds[first : last + 1], added[rows], best[rows], found[rows])

        if threads == 1:
            list(map(search_block, range(blocks)))
        else:
            with blas_pools().limit(limits=1), ThreadPoolExecutor(threads) as pool:
                list(pool.map(search_block, range(blocks)))
        return best, found

    def _codes_for(self, queries: np.ndarray, adds: bool) -> "ByteCodes | None":
        """Return the codes if they pay. They are fitted to the first queries, and again to enough of them."""
        if self.items.size < _FEWEST_CODED or not can_run_vector_kernels():
            return None
        from dist_rec.search.byte_codes import ByteCodes, takes_panels

        if len(queries) > _FEW_QUERIES:
            is_worth_it = len(queries) <= _FEW_IN_PANELS or len(self.items) >= _MANY_ITEMS
            if not (is_worth_it and takes_panels(len(queries), adds)):
                return None
        with self._coding:
            if len(self._first_queries) < _TYPICAL_QUERIES:
                self._first_queries = np.vstack([self._first_queries, queries[:_TILE_QUERIES]])
                if self._codes is None or len(self._first_queries) >= _TYPICAL_QUERIES:
                    self._codes = ByteCodes(self.items, self._first_queries)
            return self._codes

    def _offer_tiles(
        self,
        mask: np.ndarray,
        queries: np.ndarray,
        hidden: np.ndarray,
        bounds: np.ndarray,
        added: np.ndarray,
        best: np.ndarray,
        found: np.ndarray,
    ) -> None:
        gathers = len(mask) and np.count_nonzero(mask) < _GATHERED_SHARE * len(mask)
        numbers = np.flatnonzero(mask) if gathers else np.arange(len(self.items))
        buffer = np.empty(len(queries) * _TILE_ITEMS, np.float32)
        for start in range(0, len(numbers), _TILE_ITEMS):
            columns = numbers[start : start + _TILE_ITEMS]
            chosen = columns if gathers else slice(start, start + _TILE_ITEMS)
            scores = buffer[: len(queries) * len(columns)].reshape(len(queries), len(columns))
            if len(queries) > _FEW_QUERIES:
                np.matmul(queries, self.items[chosen].T, out=scores)
            else:  # these products have the same bits in any batch
                lists = np.tile(columns, len(queries)), np.arange(len(queries) + 1) * len(columns)
                whole = np.array([0, self.items.shape[1]])
                rows = queries.astype(np.float32, "C")
                scores = self._kernels.part_products(rows, self.items, *lists, whole).reshape(scores.shape)
            if len(added):
                scores += added[:, chosen]
            self._kernels.offer_tile(scores, columns, mask, hidden, bounds, best, found)
