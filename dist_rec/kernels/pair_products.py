"""Products of articles' vectors as compiled loops. They copy no row, and build no sparse result."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

from dist_rec.core.sparse import Rows
from dist_rec.kernels.compiled import FAST_MATH, njit

_FETCHED_ROWS = 32
_CACHE_LINE = 16  # numbers


def dense_products(queries: Array, results: Array) -> Callable[[Array, Array], Array]:
    queries, results = (np.require(rows, np.float32, ("C", "W")) for rows in (queries, results))
    return lambda left, right: _dense(queries, results, left.astype(np.int64), right.astype(np.int64))


def sparse_products(queries: Rows, results: Rows, width: int) -> Callable[[Array, Array], Array]:
    """It is fastest if the pairs of one query follow each other."""
    return lambda left, right: _sparse(queries, results, width, left.astype(np.int64), right.astype(np.int64))


@njit(nogil=True, cache=True)
def add_products(queries: Rows, numbers: Array, by_column: Rows, scores: Array) -> None:
    """Add to [numbered queries, results] `scores`. `by_column` is the transpose of the results' matrix."""
    starts, query_columns, query_values = queries
    offsets, rows, values = by_column
    for row, query in enumerate(numbers):
        sums = scores[row]
        for entry in range(starts[query], starts[query + 1]):
            weight = query_values[entry]
            column = query_columns[entry]
            for cell in range(np.uint64(offsets[column]), np.uint64(offsets[column + 1])):
                sums[np.uint32(rows[cell])] += weight * values[cell]


@njit(nogil=True, **FAST_MATH)
def _dense(queries: Array, results: Array, left: Array, right: Array) -> Array:
    found = np.empty(len(left), np.float32)
    for pair in range(len(left)):
        query = queries[left[pair]]
        result = results[right[pair]]
        total = np.float32(0)
        for axis in range(len(query)):
            total += query[axis] * result[axis]
        found[pair] = total
    return found


@njit(inline="always")
def _fetch(matrix: Rows, rows: Array) -> int:
    """Bring rows into the cache together, since each would otherwise wait for memory in its turn.

    The result means nothing. The caller stores it, so that the compiler keeps the reads.
    """
    offsets, columns, values = matrix
    total = 0
    for row in rows:
        for cell in range(offsets[row], offsets[row + 1], _CACHE_LINE):
            total += columns[np.uint64(cell)] + (values[np.uint64(cell)] > 0)
    return total


@njit(nogil=True, **FAST_MATH)
def _sparse(queries: Rows, results: Rows, width: int, left: Array, right: Array) -> Array:
    starts, query_columns, query_values = queries
    offsets, columns, values = results
    found = np.empty(len(left), np.float32)
    dense_query = np.zeros(width, np.float32)
    held = -1
    for pair in range(len(left)):
        if pair % _FETCHED_ROWS == 0:
            found[-1] = _fetch(results, right[pair : pair + _FETCHED_ROWS])
        if left[pair] != held:
            if held >= 0:
                for cell in range(starts[held], starts[held + 1]):
                    dense_query[query_columns[cell]] = 0
            held = left[pair]
            for cell in range(starts[held], starts[held + 1]):
                dense_query[query_columns[cell]] = query_values[cell]
        total = np.float32(0)
        for cell in range(np.uint64(offsets[right[pair]]), np.uint64(offsets[right[pair] + 1])):
            total += values[cell] * dense_query[np.uint32(columns[cell])]  # unsigned, so Numba checks no sign
        found[pair] = total
    return found


@njit(nogil=True, cache=True)
def fill_by_column(matrix: Rows, by_column: Rows) -> None:
    """Write the rows and the values of the transpose of `matrix`, whose offsets are given."""
    starts, columns, values = matrix
    offsets, rows, moved = by_column
    ends = offsets[:-1].copy()
    for row in range(len(starts) - 1):
        for cell in range(starts[row], starts[row + 1]):
            place = ends[columns[cell]]
            rows[place] = row
            moved[place] = values[cell]
            ends[columns[cell]] = place + 1
