"""Parts of a product of sparse queries and a sparse table, on the host. The product itself is never stored.

SciPy would spend more on each call than one query's whole work takes, and on many queries sort far more
entries than are wanted.
"""

import numpy as np
from numpy import ndarray as Array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows
from dist_rec.kernels import top_k
from dist_rec.kernels.compiled import njit


def _lists(lists: Ragged) -> tuple[Array, Array]:
    return lists.offsets.astype(np.int64), lists.values.astype(np.int32)


def best_scores(queries: Rows, table: Rows, count: int, is_allowed: Array, excluded: Ragged) -> Rows:
    """Each query's `count` highest scores above 0, best first. Of equal ones, the first columns are taken."""
    return _best(queries, table, count, is_allowed, _lists(excluded))


def listed_scores(queries: Rows, table: Rows, width: int, listed: Ragged) -> Array:
    """The scores at each query's `listed` columns, of the table's `width`."""
    return _listed(queries, table, width, _lists(listed))


def listed_products(queries: Rows, table: Rows, width: int, others: Rows, listed: Ragged) -> Array:
    """The products of each query's scores with its `listed` rows of `others`."""
    return _products(queries, table, width, others, _lists(listed))


@njit(inline="always")
def _add_up(queries: Rows, query: int, table: Rows, sums: Array, is_touched: Array, touched: Array) -> int:
    """Add one query's scores to `sums`. Returns how many columns it has put in `touched`."""
    (starts, rows, weights), (offsets, columns, values), count = queries, table, 0
    for entry in range(starts[query], starts[query + 1]):
        for cell in range(offsets[rows[entry]], offsets[rows[entry] + 1]):
            column = columns[cell]
            sums[column] += weights[entry] * values[cell]
            touched[count] = column
            count += 1 - is_touched[column]
            is_touched[column] = 1
    return count


@njit(inline="always")
def _scratch(width: int) -> tuple[Array, Array, Array]:
    return np.zeros(width, np.float32), np.zeros(width, np.int8), np.empty(width + 1, np.int32)


@njit(inline="always")
def _clear(sums: Array, is_touched: Array, columns: Array) -> None:
    for column in columns:
        sums[column], is_touched[column] = 0, 0


@njit(nogil=True, cache=True, includes=[top_k.__file__])
def _best(queries: Rows, table: Rows, count: int, is_allowed: Array, excluded: tuple[Array, Array]) -> Rows:
    sums, is_touched, touched = _scratch(len(is_allowed))
    best, found = top_k.empty_heaps(len(queries[0]) - 1, min(count, len(is_allowed)))
    best[:] = 0  # what a score must beat
    for query in range(len(best)):
        columns = touched[: _add_up(queries, query, table, sums, is_touched, touched)]
        for column in excluded[1][excluded[0][query] : excluded[0][query + 1]]:
            sums[column] = 0
        top_k.offer(sums[columns], columns, is_allowed, columns[:0], best, found, query)
        _clear(sums, is_touched, columns)
    items, offsets, scores = top_k.sorted_lists(best, found)
    return offsets, items, scores


@njit(nogil=True, cache=True)
def _listed(queries: Rows, table: Rows, width: int, listed: tuple[Array, Array]) -> Array:
    (sums, is_touched, touched), (starts, columns) = _scratch(width), listed
    found = np.empty(len(columns), np.float32)
    for query in range(len(starts) - 1):
        count = _add_up(queries, query, table, sums, is_touched, touched)
        for entry in range(starts[query], starts[query + 1]):
            found[entry] = sums[columns[entry]]
        _clear(sums, is_touched, touched[:count])
    return found


@njit(nogil=True, cache=True)
def _products(queries: Rows, table: Rows, width: int, others: Rows, listed: tuple[Array, Array]) -> Array:
    (sums, is_touched, touched), (starts, rows), (offsets, columns, values) = _scratch(width), listed, others
    found = np.zeros(len(rows), np.float32)
    for query in range(len(starts) - 1):
        count = _add_up(queries, query, table, sums, is_touched, touched)
        for entry in range(starts[query], starts[query + 1]):
            for cell in range(offsets[rows[entry]], offsets[rows[entry] + 1]):
                found[entry] += values[cell] * sums[columns[cell]]
        _clear(sums, is_touched, touched[:count])
    return found
