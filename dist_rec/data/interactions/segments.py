"""The `users` table of prepared data that rows were added to. docs/formats.md describes its segments.

A segment has the whole history of each user whom it touches, and the newest one that has a user counts.
"""

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.storage.layers import read_layers
from dist_rec.storage.schemas import PreparedManifest, Segment
from dist_rec.storage.shards import ROW_GROUP, Piece, Shards, take_from_blocks
from dist_rec.storage.storage import Location

# For each user whose history is not in the first segment, its `row`, counted through all the files.
# It is stored in layers, of which the last counts.
NEWEST_ROWS = "newest_rows"
_CACHED_GROUPS = 32  # of the later segments, each of which has users from all over the table


def segments_of(manifest: PreparedManifest) -> list[Segment]:
    """Return the segments, oldest first. Data that was written at once is one."""
    files = len(manifest["shards"]["users"])
    rows = manifest["report"].get("rows kept", 0)
    return manifest.get("segments") or [Segment(files=files, rows=rows, all_train=False)]


def open_users(folder: Location, manifest: PreparedManifest, listed: Collection[str] = ()) -> Shards:
    """Return the `users` table of the prepared data in `folder`. A finished one has its files `listed`."""
    stored = Shards(folder / "users", manifest["shards"]["users"], listed=listed)
    if "segments" not in manifest:
        return stored
    return MergedUsers(stored, manifest["segments"], manifest["sizes"]["all_users"], listed)


def newest_of(index: pa.Table) -> pa.Table:
    """Keep each user's last entry, in the order of the users."""
    backwards = np.unique(index["user"].to_numpy()[::-1], return_index=True)[1]
    return index.take(len(index) - 1 - backwards)


@dataclass(frozen=True)
class MergedPiece:
    """Users whose numbers follow one another."""

    users: "MergedUsers"
    start: int
    rows: int

    def read(self, columns: Sequence[str] | None) -> pa.Table:
        return self.users.read_range(self.start, self.start + self.rows, columns)


class MergedUsers(Shards):
    """It reads like a table that was written at once. Its `parts` are the files of all its segments."""

    def __init__(
        self, stored: Shards, segments: Sequence[Segment], users: int, listed: Container[str]
    ) -> None:
        super().__init__(stored.folder, stored.parts, listed=listed)
        self.rows = users
        self._stored = stored
        file_starts = np.cumsum([0, *(part.rows for part in stored.parts)])
        self.segment_starts = file_starts[np.cumsum([0, *(segment["files"] for segment in segments)])]
        self._segments = segments
        self._cached_group = lru_cache(_CACHED_GROUPS)(self._read_group)

    @cached_property
    def _groups_stored(self) -> Sequence[Piece]:
        return self._stored.pieces(0, self._stored.rows)

    @cached_property
    def _group_starts(self) -> np.ndarray:
        return np.cumsum([0, *(group.rows for group in self._groups_stored)])

    @cached_property
    def newest_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The users of the later segments, in order, and the rows that hold their histories."""
        index = newest_of(pa.concat_tables(read_layers(self.folder.parent, NEWEST_ROWS, self._listed)))
        return index["user"].to_numpy(), index["row"].to_numpy()

    def pieces(self, start: int, stop: int) -> list[MergedPiece]:
        """A piece ends where a row group of the first segment does, so each of those is read once."""
        first_users = self.segment_starts[1]
        stop = min(stop, self.rows)
        cuts = [*self._group_starts[self._group_starts < first_users], *range(first_users, stop, ROW_GROUP)]
        ends = [start, *(int(cut) for cut in cuts if start < cut < stop), stop] if start < stop else []
        return [MergedPiece(self, low, high - low) for low, high in pairwise(ends)]

    def select(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        users, newest = self.newest_rows
        places = np.array(rows, np.int64)
        is_later = np.isin(places, users)
        places[is_later] = newest[np.searchsorted(users, places[is_later])]
        table = self._stored.select(places, columns)
        segments = np.searchsorted(self.segment_starts, places, "right") - 1
        all_train = np.array([segment["all_train"] for segment in self._segments])[segments]
        return _with_column(_as_training(table, all_train), "user", lambda _: pa.array(rows, pa.int32()))

    def read_range(self, start: int, stop: int, columns: Sequence[str] | None) -> pa.Table:
        users, newest = self.newest_rows
        low, high = np.searchsorted(users, [start, stop])
        rows = np.arange(start, stop)
        rows[users[low:high] - start] = newest[low:high]
        names = None if columns is None else tuple(columns)

        def group(number: int) -> pa.Table:
            is_later = self._group_starts[number] >= self.segment_starts[1]
            return (self._cached_group if is_later else self._read_group)(number, names)

        table = take_from_blocks(group, self._group_starts, rows).combine_chunks()
        # An erasure moves the later users up, and leaves their files as they are.
        return _with_column(table, "user", lambda _: pa.array(np.arange(start, stop, dtype=np.int32)))

    def _read_group(self, number: int, columns: tuple[str, ...] | None) -> pa.Table:
        table = self._groups_stored[number].read(columns)
        segment = np.searchsorted(self.segment_starts, self._group_starts[number], "right") - 1
        return _as_training(table, np.full(len(table), self._segments[segment]["all_train"]))


def _as_training(table: pa.Table, users: np.ndarray) -> pa.Table:
    """Make training rows of all the rows of the marked users.

    A user whose rows of one item lay in several splits is in a later segment, so the same rows stand.
    """
    if not users.any():
        return table
    table = _with_column(table, "splits", partial(_changed, users, np.zeros_like))
    return _with_column(table, "replaced", partial(_changed, users, lambda codes: codes * (codes == NEVER)))


def _with_column(table: pa.Table, name: str, make: Callable[[pa.ChunkedArray], pa.Array]) -> pa.Table:
    if name not in table.column_names:
        return table
    field = table.field(name)
    return table.set_column(table.column_names.index(name), field, make(table[name]).cast(field.type))


def _changed(
    users: np.ndarray, change: Callable[[np.ndarray], np.ndarray], column: pa.ChunkedArray
) -> pa.Array:
    lists = Ragged.from_arrow(column)
    values = np.where(users.repeat(lists.lengths), change(lists.values), lists.values)
    return lists.with_values(values).to_arrow(column.type.value_type)
