"""Operations on sparse matrices of compressed rows."""

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # the offsets, columns and values of a sparse matrix


def rows_of(matrix: csr_array) -> Rows:
    """For a compiled kernel, and always of the same types, so that it is compiled once."""
    parts = zip((matrix.indptr, matrix.indices, matrix.data), (np.int64, np.int32, np.float32), strict=True)
    offsets, columns, values = (np.require(part, dtype, ("C", "W")) for part, dtype in parts)
    return offsets, columns, values


def counts_matrix(lists: Ragged, width: int, weights: np.ndarray | None = None) -> csr_array:
    """A row for each list, counting how often it holds each value, or adding up the values' `weights`."""
    cells = (
        np.ones(len(lists.values), np.float32) if weights is None else weights.astype(np.float32),
        lists.values.astype(np.int32),
        lists.offsets.astype(np.int32),
    )
    counts = csr_array(cells, shape=(len(lists), width))
    counts.sum_duplicates()
    return counts


def unit_rows(matrix: csr_array) -> csr_array:
    norms = np.sqrt(matrix.power(2).sum(1))
    return scaled_rows(matrix, 1 / np.maximum(norms, 1e-12))


def scaled_rows(matrix: csr_array, factors: np.ndarray) -> csr_array:
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr)).astype(np.float32)
    return csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def strongest(matrix: csr_array, count: int) -> csr_array:
    """Keep each row's `count` largest entries, where they lie. Of equal ones, the lowest columns stay."""
    offsets = matrix.indptr.astype(np.int64)
    least = np.repeat(_least_kept(matrix, count), np.diff(offsets))
    is_kept = matrix.data > least
    room = count - np.diff(np.flatnonzero(is_kept).searchsorted(offsets))
    cells = np.flatnonzero(matrix.data == least)
    ties = Ragged(cells, cells.searchsorted(offsets))
    owners = ties.owners
    cells = cells[((owners << 32) + matrix.indices[cells]).argsort()]
    is_kept[cells[np.arange(len(cells)) - ties.offsets[owners] < room[owners]]] = True
    kept = np.flatnonzero(is_kept)
    return csr_array(
        (matrix.data[kept], matrix.indices[kept], kept.searchsorted(offsets)), shape=matrix.shape
    )


def _least_kept(matrix: csr_array, count: int) -> np.ndarray:
    """Each row's `count`-th largest entry. Finding that is many times faster than sorting the row."""
    least, offsets = np.full(matrix.shape[0], -np.inf, matrix.dtype), matrix.indptr.tolist()
    for row in np.flatnonzero(np.diff(matrix.indptr) > count).tolist():
        least[row] = np.partition(matrix.data[offsets[row] : offsets[row + 1]], -count)[-count]
    return least


def grown(matrix: csr_array, rows: int, columns: int | None = None) -> csr_array:
    """With empty rows and columns added."""
    offsets = np.pad(matrix.indptr, (0, rows - matrix.shape[0]), mode="edge")
    return csr_array((matrix.data, matrix.indices, offsets), shape=(rows, columns or matrix.shape[1]))
