"""A saved model's users as flat arrays, of which reading a user touches only their own pages.

docs/formats.md describes the arrays, and `training/user_files.py` writes them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from tempfile import TemporaryFile
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, offsets_of, spans
from dist_rec.data.id_index import IdIndex, id_arrays
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.interactions.row_columns import ROW_COLUMNS
from dist_rec.data.interactions.user_summary import UserSummary
from dist_rec.data.prepared import vector_column, vector_matrix
from dist_rec.storage.shards import ROW_GROUP, Shards
from dist_rec.storage.storage import Location

ROW_ARRAYS = ("items", "liked", "splits", *ROW_COLUMNS)  # in the order of the fields of `Histories`
# A model may store one of these for each user and each last split that its queries read.
VECTOR = "vector"
TEXT_SUM = "text_sum"
_MOST_HELD_BYTES = 2**28


def row_arrays(users: Histories) -> dict[str, np.ndarray]:
    return {name: getattr(users, name) for name in ROW_ARRAYS} | {"items": users.items.values}


def stacked(blocks: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """Join blocks of vectors, of which there is at least one. Very many go to a file that has no name."""
    matrix = None
    start = 0
    for block in blocks:
        if matrix is None and rows * block[:1].nbytes <= _MOST_HELD_BYTES:
            matrix = np.empty((rows, block.shape[1]), np.float32)
        elif matrix is None:
            with TemporaryFile() as file:
                matrix = np.asarray(np.memmap(file, np.float32, "w+", shape=(rows, block.shape[1])))
        matrix[start : start + len(block)] = block
        start += len(block)
    assert matrix is not None
    return matrix


@dataclass(frozen=True)
class _Range:
    users: "SavedUsers"
    start: int
    rows: int

    def read(self, columns: Sequence[str] | None) -> pa.Table:
        return self.users.take(np.arange(self.start, self.start + self.rows), columns)


class SavedUsers(Shards):
    """It also reads like the `users` table of prepared data, without the texts. Threads may share it."""

    def __init__(self, folder: Location, arrays: Mapping[str, np.ndarray], last_split: str) -> None:
        """Its vectors or text sums are those of queries that read up to `last_split`."""
        super().__init__(folder, [])
        self._arrays = arrays
        self._places = arrays["places"]
        self._offsets = arrays["offsets"]
        self._columns: list[Any] = [arrays[name] for name in ROW_ARRAYS]
        self.rows = len(self._places)
        self.vectors = arrays.get(f"{VECTOR}.{last_split}")
        self.text_sums = arrays.get(f"{TEXT_SUM}.{last_split}")

    @classmethod
    def of_table(cls, table: Shards, last_split: str, items: int, fitted_through: str) -> "SavedUsers":
        """Read a table of users whole, with its vectors if it has any."""
        summary = UserSummary.empty(items)
        blocks = []
        ids = []

        def vectors() -> Iterator[np.ndarray]:
            for block in table.read():
                summary.count(users := Histories.from_table(block), fitted_through)
                blocks.append(row_arrays(users) | {"offsets": users.items.lengths})
                ids.extend(block["user_id"].cast(pa.large_string()).chunks)
                has_vectors = VECTOR in block.column_names
                yield vector_matrix(block[VECTOR]) if has_vectors else np.zeros((len(block), 0))

        matrix = stacked(vectors(), table.rows)
        arrays = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        arrays |= {"offsets": offsets_of(arrays["offsets"]), "places": np.arange(table.rows)}
        arrays |= vars(summary) | id_arrays(pa.concat_arrays(ids), of_users=True)
        if matrix.shape[1]:
            arrays[f"{VECTOR}.{last_split}"] = matrix
        return cls(table.folder, arrays, last_split)

    @cached_property
    def ids(self) -> IdIndex:
        return IdIndex(self._arrays)

    @cached_property
    def summary(self) -> UserSummary:
        return UserSummary.of(self._arrays)

    def hold(self) -> Self:
        """Open all that it reads now, so that nothing needs its folder any more."""
        _ = self.ids.case_counts, self.summary
        return self

    def histories(self, numbers: np.ndarray) -> Histories:
        """Return all the rows of the numbered users. Those of one user are views."""
        if len(numbers) == 1:  # the commonest request, which arrays of one number would slow
            place = self._places.item(numbers.item())
            start, stop = self._offsets[place : place + 2].tolist()
            items, *columns = [column[start:stop] for column in self._columns]
            return Histories(numbers, Ragged(items, np.array([0, stop - start])), *columns)
        rows = self._rows(numbers)
        items, *columns = [column[rows.values] for column in self._columns]
        return Histories(numbers, rows.with_values(items), *columns)

    def _rows(self, numbers: np.ndarray) -> Ragged:
        places = self._places[numbers]
        starts = self._offsets[places]
        lengths = self._offsets[places + 1] - starts
        return Ragged.from_lengths(spans(starts, lengths), lengths)

    def take(self, rows: np.ndarray, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the numbered users, of whom there may be none."""
        matrices = {VECTOR: self.vectors, TEXT_SUM: self.text_sums}
        if columns is None:
            columns = [*HISTORY_COLUMNS, *(name for name, matrix in matrices.items() if matrix is not None)]
        lists = self._rows(rows) if set(columns).intersection(ROW_ARRAYS) else Ragged.empty(0)
        offsets = pa.array(lists.offsets, pa.int32())

        def column(name: str) -> pa.Array:
            if name == "user":
                return pa.array(rows, pa.int32())
            if name == "user_id":
                return self.ids.texts.take(rows).cast(pa.string())
            if (matrix := matrices.get(name)) is not None:
                return vector_column(matrix[rows])
            return pa.ListArray.from_arrays(offsets, self._columns[ROW_ARRAYS.index(name)][lists.values])

        return pa.table({name: column(name) for name in columns})

    def select(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return self.take(rows, columns)

    def pieces(self, start: int, stop: int) -> list[_Range]:
        stop = min(stop, self.rows)
        return [_Range(self, first, min(ROW_GROUP, stop - first)) for first in range(start, stop, ROW_GROUP)]

    def read(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        return (piece.read(columns) for piece in self.pieces(0, self.rows))
