"""A table stored as Parquet shards, and the share of it that one rank reads."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import DistRecError
from dist_rec.storage.blocks import look_up, write_blocks
from dist_rec.storage.migrate.tables import read_table
from dist_rec.storage.storage import Location

ROW_GROUP = 1024  # part of the format: it lets a rank find its rows from the manifest alone
_WINDOW_GROUPS = 32  # row groups held in memory and shuffled together
_READERS = 8
_BLOCK_ENTRIES = 256  # of the lists of the rows that are looked up together
_FEW = 8  # rows are looked up if they are less than one in so many of their part


class Part(NamedTuple):
    name: str
    rows: int


def write_part(folder: Location, name: str, table: pa.Table) -> Part:
    (folder / name).write_table(table, ROW_GROUP)
    return Part(name, table.num_rows)


def lookup_name(part: str) -> str:
    """Return the path, from the folder above a table's, of the copy of a part in which rows are looked up."""
    return f"lookup/{part.removesuffix('.parquet')}.blocks"


def write_lookup(folder: Location, part: str, table: pa.Table, lists: str) -> None:
    """The lengths of the column `lists` say how large each row is."""
    blocks = pc.list_value_length(table[lists]).to_numpy().cumsum() // _BLOCK_ENTRIES
    write_blocks(folder.parent / lookup_name(part), table, np.arange(len(table)), blocks)


class Piece(Protocol):
    """Rows of a table that are read together."""

    @property
    def rows(self) -> int: ...

    def read(self, columns: Sequence[str] | None) -> pa.Table: ...


@dataclass(frozen=True)
class StoredPiece:
    """Rows of one row group."""

    file: Location
    group: int
    start: int
    rows: int

    def read(self, columns: Sequence[str] | None) -> pa.Table:
        table = read_table(self.file, columns, self.group)
        if table.num_rows < self.start + self.rows:
            raise DistRecError(f"cannot read {self.file}: it has fewer rows than its manifest lists")
        return table.slice(self.start, self.rows)


def read_pieces(pieces: Sequence[Piece], columns: Sequence[str] | None) -> Iterator[pa.Table]:
    """In order. A few are decoded at once."""
    with ThreadPoolExecutor(_READERS) as threads:
        for first in range(0, len(pieces), _READERS):
            yield from threads.map(lambda piece: piece.read(columns), pieces[first : first + _READERS])


def regrouped(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """The tables joined into blocks of at least so many rows, apart from the last. None is empty."""
    held: list[pa.Table] = []
    for table in filter(len, tables):
        held.append(table)
        if sum(map(len, held)) >= rows:
            yield pa.concat_tables(held)
            held = []
    if held:
        yield pa.concat_tables(held)


class Shards:
    def __init__(
        self,
        folder: Location,
        parts: Sequence[Sequence],
        guard: Callable[[], AbstractContextManager[None]] = nullcontext,
        listed: Container[str] = (),
    ) -> None:
        """Reading happens inside `guard`, which may refuse what was read. `listed` are a manifest's files."""
        self._listed = listed
        self.folder = folder
        self.guard = guard
        self.parts = [Part(*part) for part in parts]
        self.rows = sum(part.rows for part in self.parts)
        self._recent: dict[int, pa.Table] = {}

    def pieces(self, start: int, stop: int) -> Sequence[Piece]:
        pieces, base = [], 0
        for part in self.parts:
            firsts = (
                range(base, base + part.rows, ROW_GROUP) if start < base + part.rows and base < stop else ()
            )
            for group, first in enumerate(firsts):
                low, high = max(first, start), min(first + ROW_GROUP, base + part.rows, stop)
                if low < high:
                    pieces.append(StoredPiece(self.folder / part.name, group, low - first, high - low))
            base += part.rows
        return pieces

    @cached_property
    def _groups(self) -> tuple[Sequence[Piece], np.ndarray]:
        pieces = self.pieces(0, self.rows)
        return pieces, np.cumsum([0, *(piece.rows for piece in pieces)])

    def take(self, rows: np.ndarray) -> pa.Table:
        """The numbered rows, of which there is at least one. The latest row groups stay in memory."""
        return take_from_blocks(self._group, self._groups[1], rows)

    def select(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """Return some columns of the numbered rows, of which there may be none. Nothing stays in memory."""
        if not len(rows):
            return self.pieces(0, 1)[0].read(columns)[:0]
        distinct, places = np.unique(rows, return_inverse=True)
        starts = np.cumsum([0, *(part.rows for part in self.parts)])
        wanted = np.split(distinct, np.searchsorted(distinct, starts[1:-1]))
        chosen = [number for number, own in enumerate(wanted) if len(own)]

        def read(number: int) -> pa.Table:
            return self._select_in(self.parts[number], wanted[number] - starts[number], columns)

        with self.guard(), ThreadPoolExecutor(_READERS) as threads:
            tables = map(read, chosen) if self.folder.is_local else threads.map(read, chosen)
            found = pa.concat_tables(tables).combine_chunks()
        return found if np.array_equal(distinct, rows) else found.take(places)

    def _select_in(self, part: Part, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        if lookup_name(part.name) in self._listed and _FEW * len(rows) < part.rows:
            return look_up(self.folder.parent / lookup_name(part.name), rows, columns)
        pieces = Shards(self.folder, [part]).pieces(0, part.rows)
        starts = np.arange(len(pieces)) * ROW_GROUP
        return take_from_blocks(lambda number: pieces[number].read(columns), starts, rows).select(columns)

    def _group(self, number: int) -> pa.Table:
        table = self._recent.pop(number, None)
        if table is None:
            with self.guard():
                table = self._groups[0][number].read(None)
        self._recent[number] = table
        for oldest in list(self._recent)[:-_WINDOW_GROUPS]:  # a copy, since other threads may be here too
            self._recent.pop(oldest, None)
        return table

    def read(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The whole table, a row group at a time."""
        with self.guard():
            yield from read_pieces(self.pieces(0, self.rows), columns)


def take_from_blocks(block: Callable[[int], pa.Table], starts: np.ndarray, rows: np.ndarray) -> pa.Table:
    """Rows of a table that is cut into blocks, where block n begins at row `starts[n]`."""
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    numbers, firsts = np.unique(np.searchsorted(starts, ascending, "right") - 1, return_index=True)
    found = pa.concat_tables(
        block(number).take(wanted - starts[number])
        for number, wanted in zip(numbers.tolist(), np.split(ascending, firsts[1:]), strict=True)
    )
    return found if (np.diff(rows) >= 0).all() else found.take(np.argsort(order))


class Share:
    """One rank's rows: a contiguous range, within one row of every other rank's in size.

    Ranges ignore shard boundaries, so uneven shards, or fewer shards than ranks, make no difference.
    """

    def __init__(
        self, shards: Shards, columns: Sequence[str], rank: int = 0, ranks: int = 1, first: int | None = None
    ) -> None:
        """With `first`, at most that many leading rows of the table are shared out."""
        self.total = shards.rows if first is None else min(first, shards.rows)
        self.columns = columns
        self.rank = rank
        self.ranks = ranks
        self.start = rank * (self.total // ranks) + min(rank, self.total % ranks)
        self.pieces = shards.pieces(self.start, self.start + self._dealt(self.total))
        self._any_piece = shards.pieces(0, 1)
        self._cache: dict[Piece, pa.Table] = {}

    def _dealt(self, rows: int) -> int:
        """How many this rank gets when `rows` are dealt round the ranks like cards."""
        return (rows - self.rank + self.ranks - 1) // self.ranks

    def _read(self, piece: Piece) -> pa.Table:
        if len(self.pieces) > _WINDOW_GROUPS:
            return piece.read(self.columns)
        if piece not in self._cache:
            self._cache[piece] = piece.read(self.columns)
        return self._cache[piece]

    def in_order(self) -> Iterator[pa.Table]:
        if len(self.pieces) > _WINDOW_GROUPS:
            return read_pieces(self.pieces, self.columns)
        return map(self._read, self.pieces)

    def no_rows(self) -> pa.Table:
        """An empty table with the share's columns."""
        return self._read((self.pieces or self._any_piece)[0]).slice(0, 0)

    def steps(self, batch_size: int) -> int:
        return math.ceil(self.total / batch_size)

    def shuffled(self, batch_size: int, rng: np.random.Generator) -> Iterator[tuple[pa.Table, int]]:
        """One epoch: this rank's rows of each step, perhaps none, and the step's size over all ranks.

        Every rank yields `steps(batch_size)` times, and no row is dropped or repeated.
        """
        order = rng.permutation(len(self.pieces))
        windows = (order[first : first + _WINDOW_GROUPS] for first in range(0, len(order), _WINDOW_GROUPS))
        held = self.no_rows()
        steps = self.steps(batch_size)
        for step in range(steps):
            low, high = step * self.total // steps, (step + 1) * self.total // steps
            mine = self._dealt(high) - self._dealt(low)
            while held.num_rows < mine:
                window = pa.concat_tables(self._read(self.pieces[number]) for number in next(windows))
                held = pa.concat_tables([held, window.take(rng.permutation(window.num_rows))])
            yield held.slice(0, mine), high - low
            held = held.slice(mine)
