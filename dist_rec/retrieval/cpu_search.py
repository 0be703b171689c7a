"""Large exact searches on a CPU.

Each thread takes a block of queries through the items, a tile at a time, and looks at a tile's scores
while they are still in cache. Few beat a query's k-th best so far, so most are only compared once.
NumPy's product is used, as it is faster than torch's on AMD processors.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import njit
from numpy import ndarray as Array

from dist_rec.compiled import blas_pools
from dist_rec.data.ragged import Ragged

_QUERIES, _ITEMS, _RUN = 1024, 2048, 64


def best_on_cpu(items: Array, queries: Array, k: int, excluded: Ragged, threads: int) -> tuple[Array, Array]:
    """[queries, k] scores and items, unsorted. Where too few are eligible, the scores are -inf."""
    best, found = np.full((len(queries), k), -np.inf, np.float32), np.zeros((len(queries), k), np.int64)
    hidden = excluded.values[np.lexsort((excluded.values, excluded.owners))].astype(np.int64)
    bounds, lanes = excluded.offsets.astype(np.int64), threads * -(-len(queries) // (threads * _QUERIES))

    def search(lane: int) -> None:
        first, last = lane * len(queries) // lanes, (lane + 1) * len(queries) // lanes
        buffer, rows = np.empty((last - first) * _ITEMS, np.float32), slice(first, last)
        for start in range(0, len(items), _ITEMS):
            tile = items[start : start + _ITEMS]
            scores = buffer[: (last - first) * len(tile)].reshape(last - first, len(tile))
            np.matmul(queries[rows], tile.T, out=scores)
            _offer(scores, start, hidden, bounds[first : last + 1], best[rows], found[rows])

    with blas_pools().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        list(pool.map(search, range(lanes)))
    return best, found


@njit(nogil=True, cache=True)
def _offer(scores: Array, start: int, hidden: Array, bounds: Array, best: Array, found: Array) -> None:
    """Each row of `best` is a heap with its lowest score first."""
    k, width = best.shape[1], scores.shape[1]
    for row in range(len(scores)):
        line, bar = scores[row], best[row, 0]
        for run in range(0, width, _RUN):
            above = 0
            if run + _RUN <= width:
                for column in range(_RUN):
                    above += line[np.uint64(run + column)] > bar
                if not above:
                    continue
            for column in range(run, min(run + _RUN, width)):
                score = line[column]
                if score <= bar:
                    continue
                low, high = bounds[row], bounds[row + 1]
                while low < high:
                    middle = (low + high) // 2
                    if hidden[middle] < start + column:
                        low = middle + 1
                    else:
                        high = middle
                if low < bounds[row + 1] and hidden[low] == start + column:
                    continue
                place = 0
                while 2 * place + 1 < k:
                    child = 2 * place + 1
                    child += child + 1 < k and best[row, child + 1] < best[row, child]
                    if best[row, child] >= score:
                        break
                    best[row, place], found[row, place], place = best[row, child], found[row, child], child
                best[row, place], found[row, place] = score, start + column
                bar = best[row, 0]
