"""A stored sparse table of raw counts, with a row for each item, that an update adds to.

| array | |
|---|---|
| `cells` | [cells, 2] int32: a column, and the bits of a float32 count |
| `spans` | [items, 4]: where a row's cells start and end, and where its corrections do |
| `scales`, `unit` | a count is read times `unit` and its row's scale, and its column's in a symmetric table |
| `totals` | for each item, the count that its scale follows from |
| `degrees` | of a symmetric table: each item's sums as a row and as a column, without its own scale |
| `counted` | the number of cells that the last full count wrote |

A correction is a cell's old count negated, or its new one, so any odd function of the counts can be summed
over a row and its corrections. An update appends those, and so writes as much however full the rows are.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged, offsets_of, spans
from dist_rec.core.sparse import scaled_rows
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import write_changed
from dist_rec.parallel.world import World
from dist_rec.storage.array_changes import Changes
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

_MEDIAN_ROWS = 2**13  # about so many give the median
NO_TABLE: Mapping[str, np.ndarray] = {
    "spans": np.zeros((0, 4), np.int64),
    "cells": np.zeros((0, 2), np.int32),
    "scales": np.zeros(0, np.float32),
    "unit": np.ones(1, np.float32),
}


class RowBlock(NamedTuple):
    items: np.ndarray  # in order
    cells: Ragged

    @classmethod
    def of(cls, items: np.ndarray, matrix: csr_array) -> "RowBlock":
        return cls(items, Ragged(cells_of(matrix), matrix.indptr.astype(np.int64)))


class Scaling(NamedTuple):
    """Each item's total and scale."""

    totals: np.ndarray
    scales: np.ndarray
    is_symmetric: bool = False

    @classmethod
    def none(cls, items: int) -> "Scaling":
        return cls(np.zeros(0, np.float32), np.ones(items, np.float32))

    @property
    def of_columns(self) -> np.ndarray:
        return self.scales if self.is_symmetric else np.ones_like(self.scales)


def cells_of(matrix: csr_array) -> np.ndarray:
    return np.stack([matrix.indices.astype(np.int32), matrix.data.astype(np.float32).view(np.int32)], axis=1)


def matrix_of(cells: np.ndarray, offsets: np.ndarray, width: int) -> csr_array:
    values = cells[:, 1].view(np.float32).copy()
    return csr_array((values, cells[:, 0].copy(), offsets), shape=(len(offsets) - 1, width))


class CountTable:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.is_symmetric = "degrees" in arrays

    def __len__(self) -> int:
        return len(self.arrays["spans"])

    def counts(self, items: np.ndarray, width: int) -> csr_array:
        """Return some rows' raw counts, corrected. An item that the table lacks has none."""
        bounds = rows_or(self.arrays["spans"], items).reshape(-1, 2)
        lengths = bounds[:, 1] - bounds[:, 0]
        cells = self.arrays["cells"][spans(bounds[:, 0], lengths)]
        counts = matrix_of(cells, offsets_of(lengths)[::2].copy(), width)
        if lengths[1::2].any():
            counts = counts.astype(np.float64)
            counts.sum_duplicates()
            counts.eliminate_zeros()
        return counts.astype(np.float32)

    def matrix(self, items: np.ndarray | None = None) -> csr_array:
        """Return all rows of an item-to-item table as they are read, or some."""
        items = np.arange(len(self)) if items is None else items
        scales = self.arrays["scales"]
        matrix = scaled_rows(self.counts(items, len(self)), self.arrays["unit"] * scales[items])
        if self.is_symmetric:
            matrix.data *= scales[matrix.indices]
        return matrix

    def degrees(self, items: np.ndarray) -> np.ndarray:
        """Return the logs of some items' sums as rows and as columns."""
        arrays = self.arrays
        return np.log1p(arrays["degrees"][items] * (arrays["unit"] * arrays["scales"][items])[:, None])


def rows_or(array: np.ndarray, rows: np.ndarray, missing: float = 0) -> np.ndarray:
    """Return some rows of an array, with `missing` for those beyond its end."""
    found = np.full((len(rows), *array.shape[1:]), missing, array.dtype)
    found[rows < len(array)] = array[rows[rows < len(array)]]
    return found


def write_table(
    blocks: Iterable[RowBlock],
    scaling: Scaling,
    world: World,
    folder: Location,
    **settings: np.ndarray,
) -> StoredArrays:
    """Store the rows that the ranks give, which follow one another. `unit` makes their median 1."""
    count = len(scaling.scales)

    def stream() -> Iterator[dict[str, np.ndarray]]:
        lengths = np.zeros(count)
        degrees = np.zeros((2, count if scaling.is_symmetric else 0))
        sample = [np.zeros(0, np.float32)]
        yield {"cells": np.zeros((0, 2), np.int32)}
        for items, cells in blocks:
            yield {"cells": cells.values}
            lengths[items] = cells.lengths
            rows = items[cells.owners]
            columns = cells.values[:, 0]
            values = cells.values[:, 1].view(np.float32)
            scaled = values * scaling.scales[rows]
            if scaling.is_symmetric:
                degrees[0] += np.bincount(rows, values * scaling.scales[columns], count)
                degrees[1] += np.bincount(columns, scaled, count)
                scaled *= scaling.scales[columns]
            sample.append(scaled[(items % (1 + count // _MEDIAN_ROWS) == 0).repeat(cells.lengths)])
        offsets = offsets_of(world.sum(lengths).astype(np.int64))
        degrees = world.sum(degrees)
        samples = world.gather_on_first(np.concatenate(sample))
        if world.leads:
            values = np.concatenate(samples)
            yield settings | {
                "spans": np.stack([offsets[:-1], offsets[1:], *np.zeros((2, count), np.int64)], axis=1),
                "scales": scaling.scales,
                "totals": scaling.totals,
                "unit": np.array([1 / np.median(values) if len(values) else 1], np.float32),
                "counted": offsets[-1:],
            }
            if scaling.is_symmetric:
                yield {"degrees": np.ascontiguousarray(degrees.T, np.float32)}

    return write_arrays(folder, world, blocks=stream())


def add_to_table(
    earlier: Mapping[str, np.ndarray],
    blocks: Iterable[RowBlock],
    scaling: Scaling,
    column_scales: np.ndarray,
    kept: int,
    world: World,
    folder: Location,
) -> StoredArrays:
    """Add the ranks' rows, which no two share, and keep each one's `kept` largest by `column_scales`."""
    from dist_rec.kernels.pair_sums import correct_rows  # it loads Numba

    assert isinstance(earlier, StoredArrays)
    count = len(scaling.scales)
    in_sums = np.zeros(len(column_scales))
    own = [(np.zeros(0, np.int64), np.zeros((0, 2), np.int64), np.zeros(0), np.zeros((0, 2), np.int32))]
    for items, added in blocks:
        rows = np.flatnonzero(added.lengths)
        items = items[rows]
        added = Ragged.from_lengths(added.values, added.lengths[rows])
        bounds = rows_or(earlier["spans"], items)
        most = (bounds[:, 1::2] - bounds[:, ::2]).sum() + len(added.values)
        cells = np.empty((min(most, kept * len(items)), 2), np.int32)
        out_sums = np.zeros(len(items))
        scales = scaling.scales[items], column_scales
        written = correct_rows(
            earlier["cells"], bounds, added.values, added.offsets, *scales, kept, cells, out_sums, in_sums
        )
        differs = written[:, 0] >= 0
        own.append(
            (items[differs], written[differs], out_sums[differs], cells[: written[differs, 0].sum()].copy())
        )
    in_sums = world.sum(in_sums) if scaling.is_symmetric else in_sums
    everyone = [block for theirs in world.gather_on_first(own) for block in theirs]

    changes = {}
    if world.leads:
        items, written, out_sums, cells = map(np.concatenate, zip(*everyone, strict=True))
        new_items = np.arange(len(earlier["spans"]), count)
        offsets = len(earlier["cells"]) + offsets_of(written[:, 0])
        appended = np.stack([offsets[:-1], offsets[1:]], axis=1)
        is_whole = written[:, 1:] > 0
        bounds = np.hstack(
            [np.where(is_whole, appended, rows_or(earlier["spans"], items)[:, :2]), appended * ~is_whole]
        )
        changes = {
            "cells": Changes(np.arange(offsets[0], offsets[-1]), cells),
            "spans": Changes(
                np.append(new_items, items), np.vstack([np.zeros((len(new_items), 4), np.int64), bounds])
            ),
            "scales": _differences(earlier["scales"], scaling.scales),
            "totals": _differences(earlier["totals"], scaling.totals),
        }
        if scaling.is_symmetric:
            rows = np.unique(np.concatenate([new_items, items, np.flatnonzero(in_sums)]))
            degrees = rows_or(earlier["degrees"], rows)
            degrees[rows.searchsorted(items), 0] = out_sums
            degrees[:, 1] = (degrees[:, 1] + in_sums[rows]).clip(min=0)
            changes["degrees"] = Changes(rows, degrees)
    return write_changed(folder, world, earlier, {}, changes)


def _differences(earlier: np.ndarray, later: np.ndarray) -> Changes:
    rows = np.append(np.flatnonzero(earlier != later[: len(earlier)]), np.arange(len(earlier), len(later)))
    return Changes(rows, later[rows])
