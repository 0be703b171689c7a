"""Tables that are cut into partitions, each of which SQL sees alone. Only small results meet.

Code that is written for `Partitions` runs in one database if the rows are few. Otherwise each question is a
round of `Steps`, between which the partitions rest in scratch files, so a lost worker costs only its piece.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.scratch import map_scratch, read_between, write_batches, write_scratch, write_sorted
from dist_rec.storage.shards import regrouped
from dist_rec.storage.steps import Resources, Steps, ThisProcess, discard, read_each
from dist_rec.storage.storage import Location

Load = Callable[[Workspace, int], None]  # creates the tables of the numbered partition
Change = Callable[[Workspace], Any]
Question = Callable[[Workspace, int], pa.Table]  # it may create tables, which do not last, but changes none
Placing = Callable[[pa.Table], np.ndarray]  # gives each row a uint64, by whose range it finds its partition

_PARTITION_ROWS = 750_000
_MOST_PARTITIONS = 256  # each reads from every other. Beyond this they grow, and DuckDB spills
_LOADED_ROWS = 2**20
_MERGES: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(["count", "sum", "fsum"], sum),
    **dict.fromkeys(["min", "bool_and"], min),
    **dict.fromkeys(["max", "bool_or"], max),
}


def partition_count(rows: int) -> int:
    """It follows from the rows alone, so that a rerun on other workers goes on with the same pieces."""
    if 2 * rows <= 3 * _PARTITION_ROWS:
        return 1
    return min(_MOST_PARTITIONS, 4 * math.ceil(rows / (4 * _PARTITION_ROWS)))


class Partitions(ABC):
    """All the rows of a user lie in one partition. A keyword's table is visible to SQL under that name."""

    work: Workspace  # where the results meet
    count: int

    @abstractmethod
    def apply(self, change: Change) -> None:
        """Change the tables of each partition."""

    @abstractmethod
    def each(self, question: Question) -> list[pa.Table]:
        """Return each partition's answer, in order."""

    @abstractmethod
    def grouped(self, sql: str, placing: Placing | None = None) -> "Partitions":
        """Return partitions of the table `grouped`, the query's rows, of which those of a `key` lie together.

        They last until the next call.
        """

    @abstractmethod
    def move_users(self, table: str) -> None:
        """Bring the rows of each user together again, after `user_hash` has changed."""

    def run(self, sql: str, **tables: pa.Table) -> None:
        self.apply(partial(_run, sql, tables))

    def table(self, sql: str, merge: str | None = None, **tables: pa.Table) -> pa.Table:
        """Return the query's rows from all partitions, or what the query `merge` makes of those `parts`."""
        parts = pa.concat_tables(self.each(partial(_query, sql, tables)))
        return _query(merge, {"parts": parts}, self.work) if merge else parts

    def aggregate(self, source: str, *aggregates: str) -> list[Any]:
        """Return counts, sums and extremes over `FROM source`. Only values of one user can be DISTINCT."""
        parts = self.table(f"SELECT {', '.join(aggregates)} FROM {source}")
        return [_merged(one, column) for one, column in zip(aggregates, parts.columns, strict=True)]

    def rows_in(self, source: str) -> int:
        return self.aggregate(source, "count(*)")[0]

    def distinct(self, value: str, source: str) -> int:
        """Count the different values, which may occur in several partitions."""
        values = self.grouped(f"SELECT DISTINCT {value} AS key FROM {source}")
        return values.aggregate("grouped", "count(DISTINCT key)")[0]


def _run(sql: str, tables: dict[str, pa.Table], work: Workspace) -> None:
    with work.seeing(tables):
        work.run(sql)


def _query(sql: str, tables: dict[str, pa.Table], work: Workspace, part: int = 0) -> pa.Table:
    with work.seeing(tables):
        return work.table(sql)


def _merged(aggregate: str, parts: pa.ChunkedArray) -> Any:
    values = parts.drop_null().to_pylist()
    merged = _MERGES[aggregate.partition("(")[0]](values) if values else None
    return int(merged) if isinstance(merged, Decimal) else merged


class Whole(Partitions):
    """The tables of a workspace, as one partition."""

    count = 1

    def __init__(self, work: Workspace) -> None:
        self.work = work

    def apply(self, change: Change) -> None:
        change(self.work)

    def each(self, question: Question) -> list[pa.Table]:
        return [question(self.work, 0)]

    def grouped(self, sql: str, placing: Placing | None = None) -> Partitions:
        self.work.run(f"CREATE OR REPLACE TABLE grouped AS {sql}")
        return self

    def move_users(self, table: str) -> None:
        pass


@dataclass(frozen=True)
class _Round:
    """The work on one partition."""

    source: Load | Location  # the first load, or the folder in which the tables rest
    changes: Sequence[Change]
    target: Location | None  # where they rest next
    question: Question
    answers: Location

    def __call__(self, part: int, resources: Resources) -> None:
        with workspace(resources.threads) as work:
            if isinstance(self.source, Location):
                self._restore(work, self.source / str(part))
            else:
                self.source(work, part)
            for change in self.changes:
                change(work)
            if self.target:
                for name in work.table("SELECT table_name FROM duckdb_tables()")[0].to_pylist():
                    batches = work.db.sql(f"FROM {name}").to_arrow_reader(_LOADED_ROWS // 8)
                    write_batches(self.target / f"{part}/{name}.arrow", batches)
            write_scratch(self.answers / f"{part}.arrow", self.question(work, part))

    def _restore(self, work: Workspace, folder: Location) -> None:
        for file in folder.files():
            name, _, suffix = file.name.partition(".")
            if suffix == "arrow" and self.changes:
                work.append(name, map_scratch(file))
            elif suffix == "arrow":
                work.db.register(name, map_scratch(file))


class _Spread(Partitions):
    """Changes wait for the next question, whose round also stores their result."""

    def __init__(
        self, steps: Steps, label: str, work: Workspace, parts: int, load: Load, loaded: Location | None
    ) -> None:
        self.work = work
        self.count = parts
        self._steps = steps
        self._label = label
        self._source: Load | Location = load
        self._needed = loaded  # the folder that the source reads
        self._changes: list[Change] = []
        self._numbers: Iterator[int] = count()
        self._folder = steps.folder / "partitions" / label
        self._grouped: Location | None = None
        self._is_asked_often = True  # if not, loading it again is cheaper than storing it

    def apply(self, change: Change) -> None:
        self._changes.append(change)

    def each(self, question: Question) -> list[pa.Table]:
        number = next(self._numbers)
        stores = self._changes or (self._is_asked_often and not isinstance(self._source, Location))
        target = self._folder / f"tables-{number}" if stores else None
        answers = self._folder / f"answers-{number}"
        work = _Round(self._source, self._changes, target, question, answers)
        self._steps.each(self._label, work, range(self.count), turn=number)
        if target:
            self._move_on(target, target)
            self._changes = []
        return read_each(map_scratch, [answers / f"{part}.arrow" for part in range(self.count)])

    def grouped(self, sql: str, placing: Placing | None = None) -> Partitions:
        if not placing:
            sql = f"SELECT *, hash(key) AS place FROM ({sql})"
        if self._grouped:
            discard(self._grouped)
        self._grouped = self._folder / f"grouped-{next(self._numbers)}"
        load = self._exchange(self._grouped, "grouped", sql, "place", placing)
        groups = _Spread(self._steps, self._label, self.work, self.count, load, None)
        groups._numbers = self._numbers
        groups._is_asked_often = False
        return groups

    def move_users(self, table: str) -> None:
        folder = self._folder / f"moved-{next(self._numbers)}"
        self._move_on(self._exchange(folder, table, f"FROM {table}", "user_hash", None), folder)

    def _move_on(self, source: Load | Location, needed: Location) -> None:
        if self._needed:
            discard(self._needed)
        self._source = source
        self._needed = needed

    def _exchange(self, folder: Location, table: str, sql: str, by: str, placing: Placing | None) -> Load:
        files = [folder / f"{part}.arrow" for part in range(self.count)]
        self.each(partial(_write_placed, files, sql, by, placing))
        return partial(load_range, table, files, by, self.count)


def _write_placed(
    files: Sequence[Location], sql: str, by: str, placing: Placing | None, work: Workspace, part: int
) -> pa.Table:
    rows = work.table(sql).combine_chunks()
    if placing:
        rows = rows.append_column(by, pa.array(placing(rows), pa.uint64()))
    write_sorted(files[part], rows.take(np.argsort(rows[by].to_numpy())), by)
    return pa.table({})


def hash_range(part: int, parts: int) -> tuple[int, int]:
    """Return the first and the last of the 64-bit hashes that belong to a partition."""
    return -(-(part << 64) // parts), -(-((part + 1) << 64) // parts) - 1


def load_range(
    table: str, files: Sequence[Location], by: str, parts: int, work: Workspace, part: int
) -> None:
    """Create a table of a partition's rows, from files that are sorted by the hash in the column `by`."""
    first, last = hash_range(part, parts)
    read = partial(read_between, by=by, first=first, last=last)
    found = (rows for start in range(0, len(files), 8) for rows in read_each(read, files[start : start + 8]))
    work.append(table, next(found))  # even if it is empty
    for rows in regrouped(found, _LOADED_ROWS):
        work.append(table, rows)


def over_partitions(
    steps: Steps,
    label: str,
    parts: int,
    load: Load,
    program: Callable[[Partitions], Any],
    loaded: Location | None = None,
) -> Any:
    """Return the result of `program`, which JSON must be able to hold. It must ask the same in a rerun.

    `loaded` is a folder that only `load` reads.
    """

    def direct(resources: Resources) -> Any:
        with workspace(resources.threads) as work:
            return program(_Spread(steps, label, work, parts, load, loaded))

    if parts == 1:
        return steps.once(label, partial(_alone, load, program))
    result = replace(steps, executor=ThisProcess()).once(label, direct)
    discard(steps.folder / "partitions" / label)
    return result


def _alone(load: Load, program: Callable[[Partitions], Any], resources: Resources) -> Any:
    with workspace(resources.threads) as work:
        load(work, 0)
        return program(Whole(work))
