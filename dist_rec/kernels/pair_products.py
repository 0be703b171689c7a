"""Products of articles' vectors as compiled loops. They copy no row, and build no sparse result."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

from dist_rec.core.sparse import Rows
from dist_rec.kernels.compiled import FAST_MATH, njit


def dense_products(queries: Array, results: Array) -> Callable[[Array, Array], Array]:
    queries, results = (np.require(rows, np.float32, ("C", "W")) for rows in (queries, results))
    return lambda left, right: _dense(queries, results, left.astype(np.int64), right.astype(np.int64))


def sparse_products(queries: Rows, results: Rows, width: int) -> Callable[[Array, Array], Array]:
    """It is fastest if the pairs of one query follow each other."""
    return lambda left, right: _sparse(queries, results, width, left.astype(np.int64), right.astype(np.int64))


@njit(nogil=True, cache=True)
def all_products(queries: Rows, by_column: Rows, results: int) -> Array:
    """[queries, results]. `by_column` is the transpose of the results' matrix."""
    (starts, own_columns, own_values), (offsets, rows, values) = queries, by_column
    found = np.zeros((len(starts) - 1, results), np.float32)
    for query in range(len(found)):
        sums = found[query]
        for entry in range(starts[query], starts[query + 1]):
            weight, column = own_values[entry], own_columns[entry]
            for cell in range(np.uint64(offsets[column]), np.uint64(offsets[column + 1])):
                sums[np.uint32(rows[cell])] += weight * values[cell]
    return found


@njit(nogil=True, **FAST_MATH)
def _dense(queries: Array, results: Array, left: Array, right: Array) -> Array:
    found = np.empty(len(left), np.float32)
    for pair in range(len(left)):
        query, result, total = queries[left[pair]], results[right[pair]], np.float32(0)
        for axis in range(len(query)):
            total += query[axis] * result[axis]
        found[pair] = total
    return found


@njit(nogil=True, **FAST_MATH)
def _sparse(queries: Rows, results: Rows, width: int, left: Array, right: Array) -> Array:
    (starts, own_columns, own_values), (offsets, columns, values) = queries, results
    found, spread, held = np.empty(len(left), np.float32), np.zeros(width, np.float32), -1
    for pair in range(len(left)):
        if left[pair] != held:
            if held >= 0:
                for cell in range(starts[held], starts[held + 1]):
                    spread[own_columns[cell]] = 0
            held = left[pair]
            for cell in range(starts[held], starts[held + 1]):
                spread[own_columns[cell]] = own_values[cell]
        total = np.float32(0)
        for cell in range(np.uint64(offsets[right[pair]]), np.uint64(offsets[right[pair] + 1])):
            total += values[cell] * spread[np.uint32(columns[cell])]  # unsigned, so Numba checks no sign
        found[pair] = total
    return found
