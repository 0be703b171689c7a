"""The one reader of users' tables: CSV, JSON and Parquet files into DuckDB, every value as text."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from dist_rec.errors import DistRecError, first_line
from dist_rec.storage import Location

_MEMORY_LIMIT = "2GB"  # beyond it DuckDB spills to the scratch folder
_HIVE_FOLDER = re.compile(r"/([^/=]+)=([^/]*)(?=/)")


@dataclass(frozen=True)
class Columns:
    """A table's columns, each with the headers it goes by, in order of preference."""

    names: Mapping[str, tuple[str, ...]]
    required: tuple[str, ...]


class Workspace:
    """A DuckDB database in a scratch folder, so that tables may be larger than memory."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        settings: dict[str, Any] = {"memory_limit": _MEMORY_LIMIT, "autoinstall_known_extensions": False}
        self.db = duckdb.connect(scratch / "work.duckdb", config=settings)
        self.db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def run(self, sql: str, *values: Any) -> None:
        self.db.execute(sql, values)

    def value(self, sql: str, *values: Any) -> Any:
        """The one value that a query gives; for a DELETE or UPDATE, the rows it touched."""
        return self.db.execute(sql, values).fetchall()[0][0]

    def table(self, sql: str, *values: Any) -> pa.Table:
        return self.db.sql(sql, params=values).to_arrow_table()


@contextmanager
def workspace() -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="dist_rec-") as scratch:
        work = Workspace(Path(scratch))
        try:
            yield work
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise DistRecError(f"out of room in {scratch} (see TMPDIR): {first_line(error)}") from error
        finally:
            work.db.close()


@dataclass(frozen=True)
class Loaded:
    """A table in the workspace. Its `rowid` runs through the files in order."""

    work: Workspace
    name: str
    present: frozenset[str]
    unread: tuple[str, ...]  # headers that name none of the columns
    files: tuple[tuple[Location, int], ...]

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
                raise DistRecError(f"{file}, data row {row + 1}: {column} {value or ''!r} {problem}")
            row -= rows

    def unlabelled(self, column: str) -> dict[str, int]:
        """A line of a report on the rows that count as positives for want of a rating or label."""
        if column in self.present:
            blank = self.work.value(
                f"SELECT count(*) FROM {self.name} WHERE trim(coalesce({column}, '')) = ''"
            )
            return {f"taken as positive: blank {column}": blank}
        unread = f" (not read: {', '.join(self.unread[:8])})" if self.unread else ""
        return {f"taken as positive: no {column} column{unread}": self.rows}

    def number(self, column: str) -> str:
        """SQL for a column as numbers, once every filled cell is known to hold one."""
        parsed = f"try_cast(replace(\"{column}\", ',', '.') AS DOUBLE)"
        self.refuse(column, f"trim(\"{column}\") <> '' AND isfinite({parsed}) IS NOT TRUE", "is not a number")
        return parsed


def find_files(source: Location) -> list[Location]:
    """The files that a path, folder or glob stands for, in a fixed order."""
    if source.is_folder():
        hidden = re.compile("/[._]")  # _SUCCESS, .crc, .DS_Store and the like
        files = [file for file in source.files() if not hidden.search(file.uri.removeprefix(source.uri))]
    elif source.exists():
        files = [source]
    elif not glob.has_magic(source.uri):
        raise DistRecError(f"{source}: no such file or folder")
    elif source.is_local:
        files = [
            Location(path) for path in sorted(glob.glob(source.uri, recursive=True)) if os.path.isfile(path)
        ]
    else:
        fixed = Location(re.split(r"[*?\[]", source.uri)[0]).parent
        files = [file for file in fixed.files() if fnmatchcase(file.uri, source.uri)]
    if not files:
        raise DistRecError(f"{source}: no files found")
    return files


def table_name(file: Location) -> str:
    """What a file's name says it holds: `validation.csv.gz` is `valid`."""
    stem = file.name.partition(".")[0].lower()
    return "valid" if stem in ("val", "validation", "dev") else stem


def load_table(work: Workspace, name: str, files: Sequence[Location], columns: Columns) -> Loaded:
    """Read `files` into the table `name`. A column that a file lacks is null there."""
    work.run(f"CREATE TABLE {name} ({', '.join(f'{_quoted(column)} VARCHAR' for column in columns.names)})")
    present: set[str] = set()
    unread: set[str] = set()
    loaded = []
    for file in files:
        with _on_disk(work, file) as path:
            try:
                scan, headers = _scan(work, path)
                # A Hive folder such as `split=train` supplies a column, unless the file has its own.
                cells = {key: _literal(unquote(value)) for key, value in _HIVE_FOLDER.findall(file.uri)}
                own = _match(headers, columns)
                found = {column: cells[key] for column, key in _match(list(cells), columns).items()}
                found |= {column: f"{_quoted(header)}::VARCHAR" for column, header in own.items()}
                _require(file, found, headers, columns)
                selected = ", ".join(found.get(column, "NULL") for column in columns.names)
                rows = work.value(f"INSERT INTO {name} SELECT {selected} FROM {scan}")
            except duckdb.Error as error:
                raise DistRecError(f"cannot read {file}: {_cause(error)}") from error
        present |= found.keys()
        unread |= set(headers) - set(own.values())
        loaded.append((file, rows))
    table = Loaded(work, name, frozenset(present), tuple(sorted(unread)), tuple(loaded))
    for column in columns.required:
        nested = f"{column}[1] IN ('{{', '[') AND json_valid({column})"
        table.refuse(column, nested, "holds many values; write one record for each row")
    return table


@contextmanager
def _on_disk(work: Workspace, file: Location) -> Iterator[str]:
    if file.is_local:
        yield file.uri
        return
    # DuckDB's own object-store support is an extension that it would have to download.
    copy = Location.of(work.scratch / "download" / file.uri.partition("://")[2])
    file.copy_to(copy)
    yield copy.uri
    copy.delete()


def _scan(work: Workspace, path: str) -> tuple[str, list[str]]:
    """The SQL that reads a file, and the file's headers."""
    suffix = Path(re.sub(r"\.(gz|zst)$", "", path.lower())).suffix
    literal = _literal(glob.escape(path))

    def headers(scan: str) -> list[str]:
        return [row[0] for row in work.db.execute(f"DESCRIBE FROM {scan}").fetchall()]

    # Left to itself, DuckDB lets a `key=value` folder override the file's column of that name.
    file = f"{literal}, hive_partitioning = false"
    if suffix in (".parquet", ".parq", ".pq"):
        return f"read_parquet({file})", headers(f"read_parquet({file})")
    if suffix in (".json", ".jsonl", ".ndjson"):
        names = headers(f"read_json({file}, sample_size = -1, maximum_depth = 1)")
        return f"read_json({file}, columns = {_as_text(names)})", names
    # The sniffer may pass over bad rows, or it would pick a wrong dialect to fit them. The reader may not.
    dialect = "header = true, quote = '\"', escape = '\"', comment = ''"
    lenient = "all_varchar = true, ignore_errors = true"
    [found] = work.table(f"FROM sniff_csv({literal}, {dialect}, {lenient})").to_pylist()
    names = [column["name"] for column in found["Columns"]]
    layout = (
        f"delim = {_literal(found['Delimiter'])}, skip = {found['SkipRows']}, columns = {_as_text(names)}"
    )
    return f"read_csv({file}, {dialect}, {layout}, auto_detect = false)", names


def _as_text(names: list[str]) -> str:
    return "{" + ", ".join(f"{_literal(name)}: 'VARCHAR'" for name in names) + "}"


def _match(headers: list[str], columns: Columns) -> dict[str, str]:
    by_plain_name = {_plain(header): header for header in reversed(headers)}
    return {
        column: by_plain_name[alias]
        for column, aliases in columns.names.items()
        for alias in map(_plain, reversed((column, *aliases)))
        if alias in by_plain_name
    }


def _require(file: Location, found: Mapping[str, str], headers: list[str], columns: Columns) -> None:
    for column in columns.required:
        if column not in found:
            if len(headers) == 1 and re.search("[,;\t]", headers[0]):
                raise DistRecError(
                    f"cannot read {file}: it does not split into columns; is a quote left open?"
                )
            others = f" (or {', '.join(columns.names[column])})" if columns.names[column] else ""
            raise DistRecError(f"{file} has no column {column}{others}; its header reads {headers[:12]}")


def _plain(header: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` all name `user_id`."""
    return re.sub(r"[\s_-]", "", header.partition(":")[0]).casefold()


def _cause(error: duckdb.Error) -> str:
    """DuckDB's message up to its advice, which names options that users cannot set."""
    text = re.split(r"Possible |The search space|\n\s*\n|\nLINE", str(error))[0]
    return " ".join(line[:200] for line in text.splitlines() if not line.startswith("Original Line"))


def _quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
