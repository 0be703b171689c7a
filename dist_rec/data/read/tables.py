"""The one reader of users' tables: files into DuckDB, every value as text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import ReadOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.read.cells import Check, as_number, boolean_as_digit, cell, checks, filled
from dist_rec.data.read.columns import OTHER, Columns, check_mapping, given_headers, names, require_mapped
from dist_rec.data.read.failures import NotTheTable, blaming
from dist_rec.data.read.files import files_beside, hive_values, path_below
from dist_rec.data.read.headers import Headers, Misfit, listed
from dist_rec.data.read.list_rows import with_row_for_each_entry
from dist_rec.data.read.row_groups import RowGroups
from dist_rec.data.read.scan import Scan
from dist_rec.data.read.scans import scans
from dist_rec.data.read.spellings import match_known, shortest_sql
from dist_rec.data.read.workspace import Workspace, literal, quoted
from dist_rec.storage.storage import Location

_BLOCK_ROWS = 2**16
_TEXTS = ("text", "title", "abstract")
_MOST_FILES_TRIED = 12  # of a folder, to find the one to advise


@dataclass(frozen=True)
class Loaded:
    """Rows in the workspace. Their `rowid` runs through `files` in order."""

    work: Workspace
    name: str
    files: Sequence[tuple[Location, int]]  # each with its rows; for a block, with those read so far
    headers: Mapping[Location, Headers] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.files)

    def refuse(self, column: str, condition: str, problem: str) -> None:
        """Stop at the first row that meets the SQL `condition`, naming its file and place."""
        row = self.work.value(f"SELECT min(rowid) FROM {self.name} WHERE {condition}")
        if row is not None:
            raise self.complaint(column, row, problem)

    def complaint(self, column: str, row: int, problem: str) -> DistRecError:
        """It is a `Misfit` if the column's header was a guess."""
        file, description = self.describe(column, row)
        if re.search(r" '-?\d{1,3}([., ]\d{3})+([.,]\d+)?'$", description):
            problem += "; for separators of thousands, set decimal=point or decimal=comma"
        headers = self.headers.get(file, Headers())
        if headers.is_guess(column):
            return Misfit(headers.used[column][0], column, f"{description} {problem}")
        return DistRecError(f"{description} {problem}")

    def describe(self, column: str, row: int) -> tuple[Location, str]:
        """A row's file, and the words that point to its cell."""
        value = self.work.value(f'SELECT left("{column}", 60) FROM {self.name} WHERE rowid = ?', row)
        for file, rows in self.files:
            if row < rows:
                return file, f"{file}, data row {row + 1:,}: {column} {value or ''!r}"
            row -= rows
        raise IndexError(row)

    def number(self, column: str) -> str:
        """SQL for a column as numbers, once every filled cell is known to hold one."""
        self.refuse(column, f"{as_number(column)} IS NULL AND {filled(column)}", "is not a number")
        return as_number(column)


class Reader:
    """Reads the tables of one command. A column that a file lacks is null there, and so is a blank id.

    `trained_with` holds the headers of a saved model's data, which then name their columns here too.
    """

    def __init__(
        self, work: Workspace, options: ReadOptions, trained_with: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        check_mapping(options.columns)
        self.work = work
        self.options = options
        self.trained_with = trained_with or {}
        self.seen = Headers()
        self.notes: list[str] = []  # what to tell the user of the tables that were loaded
        # Once a column has a query of its known ids here, `load` respells its ids as those.
        self.known: dict[str, str] = {}

    def load(
        self,
        name: str,
        files: Sequence[Location],
        columns: Columns,
        verify: Callable[[Loaded, Headers], None] = lambda loaded, headers: None,
    ) -> tuple[Loaded, Headers]:
        """Read `files` into the table `name`. A header is left out after a `Misfit`, also of `verify`."""
        columns, warnings = columns.knowing(self.trained_with), {}
        while True:
            try:
                loaded, headers = self._load(name, files, columns)
                verify(loaded, headers)
                break
            except Misfit as misfit:
                self.work.run(f"DROP TABLE {name}")
                columns = columns.rejecting(misfit.header)
                warnings[misfit.header] = str(misfit)
        headers.warnings |= warnings
        self.seen.add(headers)
        self.notes += headers.notes(name.removesuffix("_raw"))
        for column in headers.used:
            if column in self.known and (
                note := match_known(self.work, name, column, self.known[column], source=str(files[0]))
            ):
                self.notes.append(f"{files[0]}: {note}; they are read as the known ones")
        return loaded, headers

    def scans(self, files: Sequence[Location], columns: Columns) -> Iterator[Scan]:
        """The files in groups that `blocks` can stream, each with the required columns."""
        try:
            for scan in scans(self.work, files, columns, self.options):
                self._places(scan, columns)
                yield scan
        except NotTheTable as error:
            raise DistRecError(f"{self._better_file(files[0], columns)}{error}") from error

    @contextmanager
    def blocks(
        self, scan: Scan, columns: Columns
    ) -> Iterator[tuple[Headers, Iterator[tuple[Loaded, pa.Table]]]]:
        """Stream the files of a scan. Each block is in the workspace until the next is drawn."""
        places, folders = self._places(scan, columns)
        scan = with_row_for_each_entry(self.work, scan, places, columns, self.options)
        cells = {column: _folder_cell(scan, column, key) for column, key in folders.items()}
        cells |= {column: cell(scan, column, place, self.options) for column, place in places.items()}
        if self.options.numeric_ids:  # ids that are matched to known ones keep their spelling
            for column in (cells.keys() & {"user_id", "item_id"}) - self.known.keys():
                cells[column] = shortest_sql(cells[column])
        tests = [test for name, place in places.items() for test in checks(scan, name, place, self.options)]
        headers = self._headers(scan, columns, places, folders)
        selected = [f'{cells.get(column, "NULL::VARCHAR")} AS "{column}"' for column in columns.names]
        read = list(places.values())
        if columns.keeps_others:
            selected += _other_cells(scan, places, folders, self.options)
            read = list(range(len(scan.headers)))
        selected += [f"{test.condition} AS check{number}" for number, test in enumerate(tests)]
        sql = f"SELECT {', '.join(selected)}, file_index FROM {scan.source(read)}"
        with blaming(scan.files), self.work.db.cursor() as stream:
            stream.execute("SET arrow_large_buffer_size = true")
            batches = stream.sql(sql).to_arrow_reader(_BLOCK_ROWS)
            yield headers, self._checked(scan, headers, tests, batches)

    def finish(self) -> None:
        require_mapped(self.options.columns, self.seen.mapped)

    def _load(self, name: str, files: Sequence[Location], columns: Columns) -> tuple[Loaded, Headers]:
        self.work.append(name, pa.schema(dict.fromkeys(columns.names, pa.string())).empty_table())
        everyones = Headers()
        rows: dict[Location, int] = {}
        own: dict[Location, Headers] = {}
        for scan in self.scans(files, columns):
            with self.blocks(scan, columns) as (headers, blocks):
                for block, _ in blocks:
                    self.work.run(f"INSERT INTO {name} SELECT * EXCLUDE rowid FROM {block.name}")
                    rows.update(block.files)
            everyones.add(headers)
            own |= dict.fromkeys(scan.files.values(), headers)
        rows |= {file: 0 for file in files if file not in rows}
        return Loaded(self.work, name, list(rows.items()), own), everyones

    def _places(self, scan: Scan, columns: Columns) -> tuple[dict[str, int], dict[str, str]]:
        """The columns that headers supply, and those that a folder such as `split=train` does."""
        file, given = next(iter(scan.files.values())), self.options.columns
        places, keys = columns.match(scan.headers, given), list(hive_values(file))
        named = {column: entry for column, entry in given.items() if not isinstance(entry, int)}
        folders = {}
        for column, place in columns.match(keys, named).items():
            if column not in places or (
                columns.is_guess(column, scan.headers[places[column]], given)
                and not columns.is_guess(column, keys[place], given)
            ):
                folders[column] = keys[place]
                places.pop(column, None)
        if missing := columns.missing([*places, *folders]):
            column = missing.split()[0]
            advice = f"Set columns.{column}= to its header or, without one, to its place from 0"
            if others := given_headers(given.get(column)):
                both = ",".join(others[1:] if others[0].startswith("[") else others)
                advice = f"If tables name it differently, list each header: columns.{column}=[{both},HEADER]"
            raise NotTheTable(
                f"{file} has no column {missing}; its header reads {listed(scan.headers)[:300]}. {advice}"
            )
        return places, folders

    def _headers(
        self, scan: Scan, columns: Columns, places: dict[str, int], folders: dict[str, str]
    ) -> Headers:
        given = self.options.columns
        used = {column: scan.headers[place] for column, place in places.items()} | folders
        return Headers(
            used={column: [header] for column, header in used.items()},
            guessed=[header for column, header in used.items() if columns.is_guess(column, header, given)],
            unread=[header for place, header in enumerate(scan.headers) if place not in places.values()],
            mapped=[column for column, header in used.items() if names(header, given.get(column))],
        )

    def _checked(
        self,
        scan: Scan,
        headers: Headers,
        tests: list[Check],
        batches: pa.RecordBatchReader,
    ) -> Iterator[tuple[Loaded, pa.Table]]:
        files = list(scan.files.values())
        own, counts = dict.fromkeys(files, headers), np.zeros(len(files), np.int64)
        if isinstance(files[0], RowGroups):  # a later piece of a file is read alone
            counts[0] = files[0].first_row
        wordless = {column: 0 for column in _TEXTS if headers.is_guess(column)}  # and their filled cells
        for batch in _filled(batches):
            for column in list(wordless):
                wordless[column] += len(batch) - batch[column].null_count
                if pc.any(pc.match_substring_regex(batch[column], r"\pL")).as_py():
                    del wordless[column]
            done = int(counts.sum())
            counts += np.bincount(batch["file_index"].to_numpy().astype(np.int64), minlength=len(files))
            rows = pa.table(batch).select(range(batch.num_columns - len(tests) - 1))
            rows = rows.append_column("rowid", pa.array(np.arange(done, done + len(batch))))
            self.work.db.register("block", rows)
            block = Loaded(self.work, "block", list(zip(files, counts.tolist(), strict=True)), own)
            for number, test in enumerate(tests):
                if (row := pc.index(batch[f"check{number}"], True).as_py()) < 0:
                    continue
                if not test.only_warns:
                    raise block.complaint(test.column, done + row, test.problem)
                warning = f"{block.describe(test.column, done + row)[1]} {test.problem}"
                headers.warnings.setdefault(f"{test.column} {test.problem}", warning)
            yield block, rows
        for column, cells in wordless.items():
            if cells:
                raise Misfit(headers.used[column][0], column, f"it has no words in {files[0]}")

    def _better_file(self, file: Location, columns: Columns) -> str:
        """A downloaded folder holds several tables and a README. Name the files that could be this table."""
        if not 1 < len(files := files_beside(file)) <= _MOST_FILES_TRIED:
            return ""
        fitting = []
        for other in sorted(files, key=lambda other: -other.info().size):
            try:
                for scan in scans(self.work, [other], columns, self.options):
                    self._places(scan, columns)
                    fitting.append(other)
            except NotTheTable:
                continue
        folder = file.uri.removesuffix(path_below(file))
        if not fitting:
            return f"{folder} is read as one table; if it holds several, give one of its files. "
        others = f" or {listed([other.name for other in fitting[1:]], ' or ')}" if fitting[1:] else ""
        return f"{folder} is read as one table; if it holds several, give one file: {fitting[0]}{others}. "


def _filled(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join short batches. On several threads DuckDB ends one with each file, and each block costs queries."""
    held: list[pa.RecordBatch] = []
    rows = 0
    for batch in batches:
        held.append(batch)
        rows += len(batch)
        if 2 * rows >= _BLOCK_ROWS:
            yield batch if len(held) == 1 else pa.concat_batches(held)
            held = []
            rows = 0
    if held:
        yield pa.concat_batches(held)


def _other_cells(
    scan: Scan, places: dict[str, int], folders: dict[str, str], options: ReadOptions
) -> list[str]:
    """SQL for the columns that serve as nothing, and for folders such as `brand=acme`."""
    cells = [
        (header, cell(scan, OTHER, place, options))
        for place, header in enumerate(scan.headers)
        if place not in places.values()
    ]
    for key in hive_values(next(iter(scan.files.values()))):
        if key not in scan.headers and key not in folders.values():
            cells.append((key, _folder_cell(scan, OTHER, key)))
    return [f"{sql} AS {quoted(f'{OTHER}{number}:{header}')}" for number, (header, sql) in enumerate(cells)]


def _folder_cell(scan: Scan, column: str, key: str) -> str:
    values = ", ".join(literal(hive_values(file)[key]) for file in scan.files.values())
    text = f"nullif([{values}][file_index::BIGINT + 1], '__HIVE_DEFAULT_PARTITION__')"
    return boolean_as_digit(text) if column in ("rating", "label") else text
