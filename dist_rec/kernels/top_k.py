"""Top-k on the host. Of equal scores the lower item number wins, and NaN and -inf are never listed.

Each row of `best` (scores) and `found` (items) is a heap with its worst entry first. Few scores beat that
entry, so most are compared once, and only those few are looked up in the mask and the exclusions.
Row `i` excludes `hidden[bounds[i]:bounds[i + 1]]`. An empty mask allows every item.
"""

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit

Lists = tuple[Array, Array, Array]  # the items of all lists, the lists' offsets, and the items' scores
Codes = tuple[Array, Array, Array, Array]  # the codes, the scales of columns and of rows, and rows' errors

_RUN = 64  # scores that are compared at once
_LARGEST_CODE = 127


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
            if not _worse(bar, found[row, 0], scores[column], item):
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
            child += _worse(best[row, child + 1], found[row, child + 1], best[row, child], found[row, child])
        if not _worse(best[row, child], found[row, child], score, item):
            break
        best[row, place] = best[row, child]
        found[row, place] = found[row, child]
        place = child
    best[row, place] = score
    found[row, place] = item


@njit(inline="always")
def _worse(score: float, item: int, other_score: float, other_item: int) -> bool:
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
def _product(left: Array, right: Array) -> np.float32:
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
                scores[entry, part] = _product(queries[row][columns], items[listed[entry]][columns])
    return scores


@njit(inline="always")
def _query_levels(width: int) -> int:
    """Return the largest code of a query that fits 16 bits and keeps its products with items in 32."""
    return min(2**15 - 1, (2**31 - 1) // (_LARGEST_CODE * max(width, 1)))


@njit(nogil=True, cache=True, error_model="numpy")
def quantize(items: Array) -> Codes:
    """Code each number in a byte: `items[i, j]` is about `codes[i, j] * column_scales[j] * row_scales[i]`.

    By the Cauchy-Schwarz inequality, a coded product is off by at most `errors[i]` times the length of
    `query * column_scales`. That also covers the coding of the query, and all rounding in float32.
    """
    count, width = items.shape
    column_scales = np.zeros(width)
    for item in range(count):
        for column in range(width):
            if column_scales[column] < abs(items[item, column]) < np.inf:
                column_scales[column] = abs(items[item, column])
    codes = np.zeros((count, width), np.int8)
    row_scales = np.zeros(count, np.float32)
    errors = np.full(count, np.inf, np.float32)
    slack = width**0.5 / _query_levels(width) + (width + 16) * 2.0**-23
    scaled = np.empty(width)
    for item in range(count):
        largest = squares = residue = 0.0
        for column in range(width):
            scaled[column] = items[item, column] / max(column_scales[column], 1e-300)
            largest = max(largest, abs(scaled[column]))
            squares += scaled[column] ** 2
        if not squares < np.inf:
            continue
        row_scales[item] = max(largest / _LARGEST_CODE, 1e-30)
        for column in range(width):
            code = np.rint(scaled[column] / row_scales[item])
            codes[item, column] = code
            residue += (scaled[column] - code * row_scales[item]) ** 2
        errors[item] = residue**0.5 + slack * (squares**0.5 + residue**0.5)
    return codes, column_scales, row_scales, errors


@njit(nogil=True, cache=True, error_model="numpy")
def best_by_codes(
    items: Array,
    coded: Codes,
    queries: Array,
    k: int,
    allowed: Array,
    hidden: Array,
    bounds: Array,
    added: Array,
) -> Lists:
    """Return each query's exact best `k`, but read little more than the codes of the allowed items.

    The codes bound each score from both sides. An item whose upper bound is below the k-th best lower
    bound cannot be listed, so only the others are scored from their vectors. Exclusions need no order.
    `added` is empty, or has [queries, items] scores to add to the products.
    """
    codes, column_scales, row_scales, errors = coded
    count, width = codes.shape
    best, found = empty_heaps(len(queries), k)
    eligible = np.empty(count + 1, np.int64)
    is_eligible = np.empty(count, np.bool_)
    lower = np.empty(count, np.float32)
    upper = np.empty(count, np.float32)
    query_codes = np.empty(width, np.int16)
    for row in range(len(queries) if k else 0):
        for item in range(count):
            is_eligible[item] = not len(allowed) or allowed[item]
        for item in hidden[bounds[row] : bounds[row + 1]]:
            if 0 <= item < count:
                is_eligible[item] = False
        size = 0
        for item in range(count):
            eligible[size] = item
            size += is_eligible[item]
        step, length = _quantize_query(queries[row], column_scales, query_codes)
        for place in range(size):
            item = eligible[place]
            estimate = _coded_product(query_codes, codes, item) * step * row_scales[item]
            extra = added[row, item] if len(added) else 0.0
            margin = length * errors[item] + 1e-6 * abs(extra)
            lower[place] = estimate + extra - margin
            upper[place] = estimate + extra + margin
        floors, floor_items = empty_heaps(1, k)
        offer(lower[:size], eligible[:size], allowed[:0], hidden[:0], floors, floor_items, 0)
        kept = 0
        for place in range(size):
            item = eligible[place]
            if not upper[place] < floors[0, 0]:  # a NaN rules nothing out
                eligible[kept] = item
                lower[kept] = _product(queries[row], items[item]) + (added[row, item] if len(added) else 0)
                kept += 1
        offer(lower[:kept], eligible[:kept], allowed[:0], hidden[:0], best, found, row)
    return sorted_lists(best, found)


@njit(inline="always")
def _quantize_query(query: Array, column_scales: Array, codes: Array) -> tuple[float, float]:
    """Fill `codes`, and return what one unit of them stands for, and the scaled query's length."""
    largest = squares = 0.0
    for column in range(len(query)):
        largest = max(largest, abs(query[column] * column_scales[column]))
        squares += (query[column] * column_scales[column]) ** 2
    step = max(largest, 1e-300) / _query_levels(len(query))
    for column in range(len(query)):
        codes[column] = np.rint(query[column] * column_scales[column] / step) if squares < np.inf else 0
    return step, squares**0.5


@njit(inline="always")
def _coded_product(query_codes: Array, codes: Array, item: int) -> np.int32:
    total = np.int32(0)
    for column in range(len(query_codes)):
        total = np.int32(total + np.int32(query_codes[column]) * np.int32(codes[item, column]))
    return total
