"""Top-k on the host. Of equal scores the lower item number wins, and NaN and -inf are never listed.

Each row of `best` (scores) and `found` (items) is a heap with its worst entry first. Few scores beat that
entry, so most are compared once, and only those few are looked up in the mask and the exclusions.
Row `i` excludes `hidden[bounds[i]:bounds[i + 1]]`. An empty mask allows every item.
"""

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit

Lists = tuple[Array, Array, Array]  # the items of all lists, the lists' offsets, and the items' scores

_RUN = 64  # scores that are compared at once


@njit(nogil=True, cache=True)
def empty_heaps(rows: int, k: int) -> tuple[Array, Array]:
    return np.full((rows, k), -np.inf, np.float32), np.full((rows, k), -1, np.int64)


@njit(nogil=True, cache=True)
def offer_tile(
    scores: Array, items: Array, allowed: Array, hidden: Array, bounds: Array, best: Array, found: Array
) -> None:
    """Offer each heap its row of `scores`, whose columns are the `items`. Exclusions must be sorted."""
    for row in range(len(scores)):
        offer(scores[row], items, allowed, hidden[bounds[row] : bounds[row + 1]], best, found, row)


@njit(nogil=True, cache=True)
def best_of_lists(lists: Lists, k: int, allowed: Array, hidden: Array, bounds: Array) -> Lists:
    """Return the best `k` of each list. A negative item is padding. Exclusions must be sorted."""
    items, offsets, scores = lists
    longest = 0
    for row in range(len(offsets) - 1):
        longest = max(longest, offsets[row + 1] - offsets[row])
    best, found = empty_heaps(len(offsets) - 1, min(k, longest))
    for row in range(len(best)):
        entries = slice(offsets[row], offsets[row + 1])
        offer(
            scores[entries], items[entries], allowed, hidden[bounds[row] : bounds[row + 1]], best, found, row
        )
    return sorted_lists(best, found)


@njit(nogil=True, cache=True)
def offer(
    scores: Array, items: Array, allowed: Array, hidden: Array, best: Array, found: Array, row: int
) -> None:
    """Offer one heap the `items` with their `scores`. `hidden` must be sorted."""
    k = best.shape[1]
    if not k:
        return
    bar = best[row, 0]
    for run in range(0, len(scores), _RUN):
        if run + _RUN <= len(scores):
            reaching = 0
            for column in range(_RUN):
                reaching += scores[np.uint64(run + column)] >= bar
            if not reaching:
                continue
        for column in range(run, min(run + _RUN, len(scores))):
            item = items[column]
            if not is_worse(bar, found[row, 0], scores[column], item):
                continue
            if item >= 0 and (not len(allowed) or allowed[item]) and not holds(hidden, item):
                replace_worst(best, found, row, k, scores[column], item)
                bar = best[row, 0]


@njit(inline="always")
def holds(ascending: Array, value: int) -> bool:
    low = 0
    high = len(ascending)
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low < len(ascending) and ascending[low] == value


@njit(inline="always")
def replace_worst(best: Array, found: Array, row: int, size: int, score: float, item: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size:
            child += is_worse(
                best[row, child + 1], found[row, child + 1], best[row, child], found[row, child]
            )
        if not is_worse(best[row, child], found[row, child], score, item):
            break
        best[row, place] = best[row, child]
        found[row, place] = found[row, child]
        place = child
    best[row, place] = score
    found[row, place] = item


@njit(inline="always")
def is_worse(score: float, item: int, other_score: float, other_item: int) -> bool:
    return (score < other_score) | ((score == other_score) & (item > other_item))


@njit(nogil=True, cache=True)
def sort_heaps(best: Array, found: Array) -> None:
    """Put each heap's best entry first."""
    for row in range(len(best)):
        for last in range(best.shape[1] - 1, 0, -1):
            score = best[row, last]
            item = found[row, last]
            best[row, last] = best[row, 0]
            found[row, last] = found[row, 0]
            replace_worst(best, found, row, last, score, item)


@njit(nogil=True, cache=True)
def sorted_lists(best: Array, found: Array) -> Lists:
    """Sort the heaps, and return them without their empty places."""
    sort_heaps(best, found)
    items = np.empty(found.size, np.int64)
    scores = np.empty(found.size, np.float32)
    offsets = np.empty(len(found) + 1, np.int64)
    offsets[0] = end = 0
    for row in range(len(found)):
        for place in range(found.shape[1]):
            items[end] = found[row, place]
            scores[end] = best[row, place]
            end += found[row, place] >= 0
        offsets[row + 1] = end
    return items[:end], offsets, scores[:end]


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def product(left: Array, right: Array) -> np.float32:
    total = np.float32(0)
    for column in range(len(left)):
        total += left[column] * right[column]
    return total


@njit(nogil=True, cache=True)
def part_products(queries: Array, items: Array, listed: Array, offsets: Array, bounds: Array) -> Array:
    """Return [entries, parts]: the product of each query with its listed items, split by ranges of columns.

    Query `i` lists `listed[offsets[i]:offsets[i + 1]]`. A negative entry is padding, and gets 0.
    """
    scores = np.zeros((len(listed), len(bounds) - 1), np.float32)
    for row in range(len(queries)):
        for entry in range(offsets[row], offsets[row + 1]):
            if listed[entry] < 0:
                continue
            for part in range(len(bounds) - 1):
                columns = slice(bounds[part], bounds[part + 1])
                scores[entry, part] = product(queries[row][columns], items[listed[entry]][columns])
    return scores
