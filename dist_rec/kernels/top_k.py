"""Large exact searches on a CPU.

Each thread takes a block of queries through the items, a tile at a time, and looks at a tile's scores
while they are still in cache. Few beat a query's k-th best so far, so most are only compared once.
NumPy's product is used, as it is faster than torch's on AMD processors.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from dist_rec.kernels.compiled import blas_pools, njit
from dist_rec.search.selection import Exclusions, TopK

_QUERIES, _ITEMS, _RUN = 1024, 2048, 64


def best_on_cpu(items: Tensor, queries: Tensor, k: int, excluded: Exclusions) -> TopK:
    best = np.full((len(queries), k), -np.inf, np.float32)
    found = np.full((len(queries), k), -1, np.int64)
    owners, hidden = (part.numpy() for part in excluded)
    pairs = np.sort(((owners << 32) + hidden)[hidden >= 0])
    hidden = pairs & 0xFFFFFFFF
    bounds = np.searchsorted(pairs, np.arange(len(queries) + 1) << 32)
    threads = torch.get_num_threads()
    lanes = threads * -(-len(queries) // (threads * _QUERIES))
    item_matrix, query_matrix = items.numpy(), queries.numpy()

    def search(lane: int) -> None:
        first, last = lane * len(queries) // lanes, (lane + 1) * len(queries) // lanes
        rows = slice(first, last)
        buffer = np.empty((last - first) * _ITEMS, np.float32)
        for start in range(0, len(items), _ITEMS):
            tile = item_matrix[start : start + _ITEMS]
            scores = buffer[: (last - first) * len(tile)].reshape(last - first, len(tile))
            np.matmul(query_matrix[rows], tile.T, out=scores)
            _offer(scores, start, hidden, bounds[first : last + 1], best[rows], found[rows])
        _sort_heaps(best[rows], found[rows])

    with blas_pools().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        list(pool.map(search, range(lanes)))
    return TopK(torch.from_numpy(found), torch.from_numpy(best))


def part_scores_on_cpu(queries: Tensor, items: Tensor, listed: Tensor, widths: list[int]) -> Tensor:
    scores = torch.zeros(*listed.shape, len(widths))
    arrays = [tensor.contiguous().numpy() for tensor in (queries, items, listed.long(), scores)]
    _part_products(*arrays, np.cumsum([0, *widths]))
    return scores


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _part_products(queries: Array, items: Array, listed: Array, scores: Array, bounds: Array) -> None:
    for row, place in np.ndindex(listed.shape):
        if listed[row, place] < 0:
            continue
        for part in range(len(bounds) - 1):
            query = queries[row, bounds[part] : bounds[part + 1]]
            item = items[listed[row, place], bounds[part] : bounds[part + 1]]
            total = np.float32(0)
            for column in range(len(query)):
                total += query[column] * item[column]
            scores[row, place, part] = total


@njit(nogil=True, cache=True)
def _offer(scores: Array, start: int, hidden: Array, bounds: Array, best: Array, found: Array) -> None:
    """Each row of `best` and `found` is a heap with its worst entry first.

    Items come in order, so one that only ties with the worst loses to it.
    """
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
                _replace_worst(best, found, row, k, score, start + column)
                bar = best[row, 0]


@njit(nogil=True, cache=True)
def _sort_heaps(best: Array, found: Array) -> None:
    for row in range(len(best)):
        for last in range(best.shape[1] - 1, 0, -1):
            score, item = best[row, last], found[row, last]
            best[row, last], found[row, last] = best[row, 0], found[row, 0]
            _replace_worst(best, found, row, last, score, item)


@njit(inline="always")
def _replace_worst(best: Array, found: Array, row: int, size: int, score: float, item: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size:
            child += _worse(best[row, child + 1], found[row, child + 1], best[row, child], found[row, child])
        if not _worse(best[row, child], found[row, child], score, item):
            break
        best[row, place], found[row, place] = best[row, child], found[row, child]
        place = child
    best[row, place], found[row, place] = score, item


@njit(inline="always")
def _worse(score: float, item: int, other_score: float, other_item: int) -> bool:
    return (score < other_score) | ((score == other_score) & (item > other_item))
