"""Users as flat arrays, in which looking one up is a slice."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, offsets_of, one_chunk, spans
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.row_columns import ROW_COLUMNS

_ROW_FIELDS = ("liked", "splits", *ROW_COLUMNS)


class UserStore:
    """A loaded model holds all its users in one. Export and evaluation make one for each block of users."""

    def __init__(
        self,
        stored: Histories,
        vectors: np.ndarray | None,
        last_split: str = "test",
        scored: str | None = None,
    ) -> None:
        """Queries read the `stored` rows up to `last_split`. The items of a `scored` split stay eligible."""
        self.stored = stored
        self.vectors = vectors
        self.last_split = last_split
        self.seen = stored.before(scored)

    @classmethod
    def of(
        cls, table: pa.Table, last_split: str, scored: str | None = None, vectors: np.ndarray | None = None
    ) -> "UserStore":
        """Make the store of a block of the `users` table. Its vectors are the table's own unless given."""
        if vectors is None and "vector" in table.column_names:
            column = one_chunk(table["vector"])
            vectors = column.flatten().to_numpy().reshape(-1, column.type.list_size)
        return cls(Histories.from_table(table), vectors, last_split, scored)

    def __len__(self) -> int:
        return len(self.stored)

    def histories(self, users: np.ndarray) -> Histories:
        """Return the rows that these users' queries read, one for each item."""
        return _take(self._read, users)

    def logs(self, users: np.ndarray) -> Histories:
        """Return the rows that these users' queries read, with their repeats."""
        return _take(self._log, users)

    def read_by(self, reads_repeats: bool, users: np.ndarray) -> Histories:
        """Return these users as a model takes them, which `reads_repeats` or does not."""
        return self.logs(users) if reads_repeats else self.histories(users)

    def whole_histories(self, users: np.ndarray) -> Histories:
        """Return these users' rows of all splits, one for each item."""
        return _take(self.stored, users).through("test")

    @cached_property
    def _read(self) -> Histories:
        return self.stored.through(self.last_split)

    @cached_property
    def _log(self) -> Histories:
        return self.stored.through(self.last_split, repeats=True)


def _take(histories: Histories, users: np.ndarray) -> Histories:
    """Return the numbered users without their texts. One user's arrays are views."""
    offsets = histories.items.offsets
    rows: slice | np.ndarray
    if len(users) == 1:
        rows = slice(offsets[users[0]], offsets[users[0] + 1])
        offsets = np.array([0, rows.stop - rows.start])
    else:
        lengths = offsets[users + 1] - offsets[users]
        rows = spans(offsets[users], lengths)
        offsets = offsets_of(lengths)
    fields = {name: getattr(histories, name)[rows] for name in _ROW_FIELDS}
    return Histories(histories.numbers[users], Ragged(histories.items.values[rows], offsets), **fields)
