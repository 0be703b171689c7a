"""The sum of a few weighted rows of a sparse matrix of ones, at a cost that follows their entries."""

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit


@njit(nogil=True, cache=True)
def add_rows(
    offsets: Array, columns: Array, rows: Array, weights: Array, places: Array
) -> tuple[Array, Array]:
    """Return the columns that the `rows` hold, and their sums under each column of `weights`.

    `places` holds a zero for each column, and receives the column's row of the sums. Row 0 is of zeros.
    """
    entries = 0
    for row in rows:
        entries += offsets[row + 1] - offsets[row]
    touched = np.empty(min(entries, len(places)), np.int64)
    sums = np.empty((len(touched) + 1, weights.shape[1]), np.float32)
    sums[0] = 0
    count = 0
    for number, row in enumerate(rows):
        for entry in range(offsets[row], offsets[row + 1]):
            # An unsigned index spares each access the test for a negative one.
            column = np.uint64(columns[np.uint64(entry)])
            if not places[column]:
                touched[count] = column
                count += 1
                places[column] = count
                for kind in range(weights.shape[1]):
                    sums[count, kind] = 0
            place = np.uint64(places[column])
            for kind in range(weights.shape[1]):
                sums[place, kind] += weights[number, kind]
    return touched[:count], sums[: count + 1]
