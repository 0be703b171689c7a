"""The sum of a few weighted rows of a sparse matrix of ones, at a cost that follows their entries."""

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit


@njit(nogil=True, cache=True)
def add_rows(
    offsets: Array, columns: Array, rows: Array, weights: Array, width: int
) -> tuple[Array, Array, Array]:
    """Return the columns that the `rows` hold, their sums under each column of `weights`, and the slots.

    Row 0 of the sums is of zeros. The slots are a hash table of the columns' rows, for `sums_at`.
    """
    entries = 0
    for row in rows:
        entries += offsets[row + 1] - offsets[row]
    size = 1
    while size < min(2 * entries, width):  # with a slot for every column, none ever meets another
        size *= 2
    slots = np.zeros(size, np.int32)
    touched = np.empty(min(entries, width), np.int64)
    sums = np.empty((len(touched) + 1, weights.shape[1]), np.float32)
    sums[0] = 0
    count = 0
    for number, row in enumerate(rows):
        for entry in range(offsets[row], offsets[row + 1]):
            # An unsigned index spares each access the test for a negative one.
            column = columns[np.uint64(entry)]
            slot = np.uint64(column) if size >= width else _slot(slots, touched, column)
            if not slots[slot]:
                touched[count] = column
                count += 1
                slots[slot] = count
                for kind in range(weights.shape[1]):
                    sums[count, kind] = 0
            place = np.uint64(slots[slot])
            for kind in range(weights.shape[1]):
                sums[place, kind] += weights[number, kind]
    return touched[:count], sums[: count + 1], slots


@njit(nogil=True, cache=True)
def sums_at(touched: Array, sums: Array, slots: Array, columns: Array) -> Array:
    """Return the sums of any columns, from what `add_rows` returned."""
    found = np.empty((len(columns), sums.shape[1]), np.float32)
    for place, column in enumerate(columns):
        row = slots[_slot(slots, touched, column)]
        for kind in range(sums.shape[1]):
            found[place, kind] = sums[row, kind]
    return found


@njit(inline="always")
def _slot(slots: Array, touched: Array, column: int) -> np.uint64:
    """Return the column's slot, or the empty one that it would get."""
    mask = len(slots) - 1
    slot = np.int64(column) & mask
    while slots[slot] and touched[slots[slot] - 1] != column:
        slot = (slot + (np.int64(column) * 0x9E3779B1 >> 16 | 1)) & mask
    return np.uint64(slot)
