"""The one reader of users' tables: files into DuckDB, every value as text."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from dist_rec.config import ReadOptions
from dist_rec.data.read.columns import OTHER, Columns, check_mapping, names, require_mapped
from dist_rec.data.read.files import path_below
from dist_rec.data.read.scans import Scan, scanning
from dist_rec.data.read.workspace import Workspace, literal, quoted
from dist_rec.errors import DistRecError
from dist_rec.io.storage import Location

MOST_ID_CHARACTERS = 1000
MOST_TEXT_CHARACTERS = 500_000
_BLOCK_ROWS = 2**16
_BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n")  # what tools write for a missing number
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
_HIVE_FOLDER = re.compile(r"/([^/=]+)=([^/]*)(?=/)")


@dataclass(frozen=True)
class Loaded:
    """Rows in the workspace. Their `rowid` runs through the files in order."""

    work: Workspace
    name: str
    files: Sequence[
        tuple[Location, int]
    ]  # each with its rows; a block's `rowid` counts from its file's start

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.files)

    def refuse(self, column: str, condition: str, problem: str) -> None:
        """Stop at the first row that meets the SQL `condition`, naming its file and place."""
        row = self.work.value(f"SELECT min(rowid) FROM {self.name} WHERE {condition}")
        if row is None:
            return
        value = self.work.value(f'SELECT left("{column}", 60) FROM {self.name} WHERE rowid = ?', row)
        for file, rows in self.files:
            if row < rows:
                raise DistRecError(f"{file}, data row {row + 1:,}: {column} {value or ''!r} {problem}")
            row -= rows

    def number(self, column: str) -> str:
        """SQL for a column as numbers, once every filled cell is known to hold one."""
        self.refuse(column, f"{as_number(column)} IS NULL AND {filled(column)}", "is not a number")
        return as_number(column)


def as_number(column: str) -> str:
    """SQL for a column as finite numbers, and null where it holds none."""
    return f"""[n FOR n IN [try_cast(replace("{column}", ',', '.') AS DOUBLE)] IF isfinite(n)][1]"""


def filled(column: str) -> str:
    """SQL for whether a cell of a number or a time says anything."""
    return f"""lower(trim("{column}")) NOT IN ({", ".join(map(literal, _BLANKS))})"""


@dataclass
class Headers:
    """What the files that were read had."""

    present: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # headers that name none of the columns
    mapped: list[str] = field(default_factory=list)  # entries of the `columns` key that were found

    def add(self, other: "Headers") -> None:
        for name, values in vars(other).items():
            setattr(self, name, sorted({*getattr(self, name), *values}))

    def unlabelled(self, column: str) -> str:
        """How a report names the rows that count as positives for want of a rating or label."""
        unread = f" (not read: {', '.join(self.unread[:8])})" if self.unread else ""
        return "taken as positive: " + (
            f"blank {column}" if column in self.present else f"no {column} column{unread}"
        )


class Reader:
    """Reads the tables of one command. A column that a file lacks is null there, and so is a blank id."""

    def __init__(self, work: Workspace, options: ReadOptions) -> None:
        check_mapping(options.columns)
        self.work, self.options, self.seen = work, options, Headers()

    def load(self, name: str, files: Sequence[Location], columns: Columns) -> tuple[Loaded, Headers]:
        """Read `files` into the table `name`."""
        self.work.append(name, pa.schema(dict.fromkeys(columns.names, pa.string())).empty_table())
        everyones, loaded = Headers(), []
        for file in files:
            with self.blocks(file, columns) as (headers, blocks):
                rows = sum(
                    self.work.value(f"INSERT INTO {name} SELECT * EXCLUDE rowid FROM {block.name}")
                    for block, _ in blocks
                )
            everyones.add(headers)
            loaded.append((file, rows))
        return Loaded(self.work, name, loaded), everyones

    @contextmanager
    def blocks(
        self, file: Location, columns: Columns
    ) -> Iterator[tuple[Headers, Iterator[tuple[Loaded, pa.Table]]]]:
        """Stream one file. Each block is in the workspace until the next is drawn."""
        with scanning(self.work, file, columns, self.options) as scan, self.work.db.cursor() as stream:
            if scan is None:
                yield Headers(), iter(())
                return
            places = columns.match(scan.headers, self.options.columns)
            cells = _hive_cells(file, columns, self.options) | {
                column: _cell(scan, column, place) for column, place in places.items()
            }
            if missing := columns.missing(cells):
                raise DistRecError(
                    f"{file} has no column {missing}; its header reads {str(scan.headers)[:300]}. "
                    f"Set columns.{missing.split()[0]}= to its header or, without one, to its place from 0"
                )
            given = self.options.columns
            headers = Headers(
                list(cells),
                [header for place, header in enumerate(scan.headers) if place not in places.values()],
                [
                    c
                    for c in given
                    if c in cells and (c not in places or names(scan.headers[places[c]], given[c]))
                ],
            )
            self.seen.add(headers)
            selected = ", ".join(
                f'{cells.get(column, "NULL::VARCHAR")} AS "{column}"' for column in columns.names
            )
            if columns.keeps_others:
                selected = ", ".join([selected, *_other_cells(file, scan, places)])
            stream.execute("SET arrow_large_buffer_size = true")
            batches = stream.sql(f"SELECT {selected} FROM {scan.source}").to_arrow_reader(_BLOCK_ROWS)
            yield headers, self._checked(file, scan, places, batches)

    def finish(self) -> None:
        require_mapped(self.options.columns, self.seen.mapped)

    def _checked(
        self, file: Location, scan: Scan, places: dict[str, int], batches: pa.RecordBatchReader
    ) -> Iterator[tuple[Loaded, pa.Table]]:
        done = 0
        faults = [
            (name, *fault) for name, at in places.items() for fault in _faults(scan, name, at, self.options)
        ]
        for batch in batches:
            rows = pa.table(
                batch.append_column("rowid", pa.array(np.arange(done, done := done + len(batch))))
            )
            self.work.db.register("block", rows)
            block = Loaded(self.work, "block", [(file, done)])
            if faults and self.work.value(
                f"SELECT count(*) FROM block WHERE {' OR '.join(f'({f[1]})' for f in faults)}"
            ):
                for fault in faults:
                    block.refuse(*fault)
            yield block, rows


def _cell(scan: Scan, column: str, place: int) -> str:
    text = scan.cells[place]
    if scan.types and scan.types[place] == "JSON":  # as Python writes a missing value among strings
        text = f"nullif({text}, 'NaN')"
    if not column.endswith("_id"):
        return text
    if not scan.types:
        return f"nullif(trim({text}), '')"  # in delimited text, spaces around a cell are layout
    if scan.types[place].startswith(("FLOAT", "DOUBLE", "DECIMAL")):  # as pandas saves integers with gaps
        return f"nullif(regexp_replace({text}, '\\.0+$', ''), 'nan')"
    return f"CASE WHEN trim({text}) <> '' THEN {text} END"


def _other_cells(file: Location, scan: Scan, places: dict[str, int]) -> list[str]:
    """SQL for the columns that serve as nothing, and for folders such as `brand=acme`."""
    cells = [
        (header, _cell(scan, OTHER, place))
        for place, header in enumerate(scan.headers)
        if place not in places.values()
    ]
    for key, value in _HIVE_FOLDER.findall(path_below(file)):
        if key not in scan.headers:
            cells.append((key, f"nullif({literal(unquote(value))}, '__HIVE_DEFAULT_PARTITION__')"))
    return [f"{cell} AS {quoted(f'{OTHER}{number}:{header}')}" for number, (header, cell) in enumerate(cells)]


def _faults(scan: Scan, column: str, place: int, options: ReadOptions) -> Iterator[tuple[str, str]]:
    """What no cell of a column may be, as SQL conditions, each with its complaint."""
    cell, kind = f'"{column}"', scan.types[place] if scan.types else ""
    most = MOST_ID_CHARACTERS if column.endswith("_id") else MOST_TEXT_CHARACTERS
    if kind == "JSON" or (kind.endswith(("]", ")")) and not kind.startswith(("DECIMAL", "ENUM"))):
        nested = f"{cell}[1] IN ('{{', '[')" + f" AND json_valid({cell})" * (kind == "JSON")
        yield nested, "holds many values; write one record for each row, without nesting"
    yield f"strlen({cell}) > {most} AND length({cell}) > {most}", f"is longer than {most:,} characters"
    if column.endswith("_id") and kind in _EXACT_BELOW:
        yield (
            f"abs(try_cast({cell} AS DOUBLE)) >= {_EXACT_BELOW[kind]}",
            "was saved as a floating-point number, and has lost digits; save ids as text or integers",
        )
    if column.endswith("_id") and scan.delimiter and not isinstance(options.columns.get(column), int):
        yield f"{cell} = {literal(scan.headers[place].strip())}", "repeats the header; remove that line"
    if scan.delimiter == "\t" and options.quotes is None:
        yield (
            f"contains({cell}, chr(10)) AND contains({cell}, chr(9))",
            "seems to run over several rows; set quotes=false if the file does not quote, else quotes=true",
        )


def _hive_cells(file: Location, columns: Columns, options: ReadOptions) -> dict[str, str]:
    """A folder such as `split=train` supplies a column."""
    folders = _HIVE_FOLDER.findall(path_below(file))
    named = {column: name for column, name in options.columns.items() if isinstance(name, str)}
    places = columns.match([key for key, _ in folders], named)
    return {
        column: f"nullif({literal(unquote(folders[place][1]))}, '__HIVE_DEFAULT_PARTITION__')"
        for column, place in places.items()
    }
