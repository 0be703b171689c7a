"""The SQL that reads one CSV, JSON or Parquet file, and what DuckDB's complaints mean to a user."""

import codecs
import csv
import glob
import io
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from dist_rec.config import ReadOptions
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.workspace import Workspace, literal, quoted
from dist_rec.errors import DistRecError, first_line
from dist_rec.io.storage import Location

MOST_LINE_BYTES = 2_000_000
MOST_RECORD_BYTES = 16_000_000  # of JSON
_HEAD_BYTES, _HEAD_ROWS = 100_000, 50  # within which the header must stand
_DELIMITERS = ("\t", ";", "|", ",")  # a comma may also be a decimal one
_LONG_ROW = f"a row is longer than {MOST_LINE_BYTES:,} bytes; is a quote left open?"
_LONG_RECORD = f"a record is longer than {MOST_RECORD_BYTES:,} bytes; write one record for each row"
_NOT_UTF8 = "it is not UTF-8 text; give its encoding, such as encoding=cp1252 or encoding=utf-16"


class Scan(NamedTuple):
    source: str
    headers: list[str]
    cells: list[str]  # SQL for each column's values as text
    types: list[str]  # as the file declares them; empty for delimited text
    delimiter: str = ""


@contextmanager
def scanning(
    work: Workspace, file: Location, columns: Columns, options: ReadOptions
) -> Iterator[Scan | None]:
    """None for an empty file. A failure to read the file inside the block is reported with its name."""
    name = re.sub(r"\.(gz|zst)$", "", file.name.lower())
    suffix = Path(name).suffix
    if suffix in (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".bz2", ".xz"):
        raise DistRecError(f"cannot read {file}: give CSV, JSON or Parquet, plain or as .gz or .zst")
    # DuckDB's own object-store support is an extension that it would have to download.
    with file.on_disk() as path:
        try:
            if suffix in (".parquet", ".parq", ".pq"):
                yield _typed(work, f"read_parquet({_file(path)}, binary_as_string = true)")
                return
            is_json = suffix in (".json", ".jsonl", ".ndjson")
            if options.encoding or name != file.name.lower() or _untidy(path, is_json):
                path = _plain_copy(path, options.encoding, is_json, work.scratch / "plain")
            if Path(path).stat().st_size < 100 and Path(path).read_bytes().strip() in (b"", b"[]"):
                yield None
            else:
                yield _json(work, path) if is_json else _delimited(path, columns, options)
        except (duckdb.Error, pa.ArrowException, OSError, ValueError, LookupError, csv.Error) as error:
            raise DistRecError(f"cannot read {file}: {_cause(error, path)}") from error


def _file(path: str) -> str:
    # Left to itself, DuckDB lets a `key=value` folder override the file's column of that name.
    return f"{literal(glob.escape(path))}, hive_partitioning = false"


def _untidy(path: str, is_json: bool) -> bool:
    """Whether DuckDB might stop at a byte-order mark, mixed line ends or a line of spaces."""
    if not Path(path).stat().st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if is_json:
            return content[:3] == codecs.BOM_UTF8
        return content.find(b"\r") >= 0 or re.search(rb"\n +\n", content) is not None


def _plain_copy(path: str, encoding: str | None, is_json: bool, copy: Path) -> str:
    """Unpacked, in UTF-8, and tidy. Unlike DuckDB, Arrow tests a gzip file's checksum."""
    # Without an encoding, bad bytes pass through, for DuckDB to say which line they are in.
    size, errors = (
        MOST_RECORD_BYTES if is_json else MOST_LINE_BYTES,
        "strict" if encoding else "surrogateescape",
    )
    with (
        io.TextIOWrapper(pa.input_stream(path), encoding or "utf-8-sig", errors) as text,
        copy.open("w", encoding="utf-8", errors=errors, newline="") as out,
    ):
        while block := text.read(size):
            if len(block) == size and ("}" if is_json else "\n") not in block:
                raise ValueError(_LONG_RECORD if is_json else _LONG_ROW)
            out.write(re.sub("\n +(?=\n)", "\n", block))
    return str(copy)


def _typed(work: Workspace, source: str) -> Scan:
    described = work.db.execute(f"DESCRIBE FROM {source}").fetchall()
    headers, types = ([row[place] for row in described] for place in (0, 1))
    return Scan(source, headers, [f"{quoted(header)}::VARCHAR" for header in headers], types)


def _json(work: Workspace, path: str) -> Scan:
    """Keys may first occur anywhere, so one pass finds them and the next reads them as text."""
    file = f"{_file(path)}, maximum_object_size = {MOST_RECORD_BYTES}"
    scan = _typed(work, f"read_json({file}, sample_size = -1, maximum_depth = 2)")
    return scan._replace(source=f"read_json({file}, columns = {_as_text(scan.headers)})")


def _delimited(path: str, columns: Columns, options: ReadOptions) -> Scan:
    with open(path, "rb") as stream:
        head = stream.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
        stream.seek(max(0, stream.seek(0, io.SEEK_END) - MOST_LINE_BYTES))
        # DuckDB drops a last line that is too long without a word.
        if len(tail := stream.read()) == MOST_LINE_BYTES and b"\n" not in tail:
            raise ValueError(_LONG_ROW)
    if "\0" in head[:8] or head.startswith("\ufffd\ufffd"):  # as UTF-16 begins
        raise ValueError(_NOT_UTF8)
    delimiter, skip, headers, headed = _layout(head, columns, options)
    quote = literal("" if options.quotes is False else '"')
    names = [f"column{place}" for place in range(len(headers))]
    source = f"""read_csv({_file(path)}, auto_detect = false, header = {headed}, skip = {skip},
        delim = {literal(delimiter)}, quote = {quote}, escape = {quote}, comment = '',
        max_line_size = {MOST_LINE_BYTES}, columns = {_as_text(names)})"""
    return Scan(source, headers, names, [], delimiter)


def _layout(head: str, columns: Columns, options: ReadOptions) -> tuple[str, int, list[str], bool]:
    """The delimiter, the rows above the table, its headers, and whether those are a line of the file.

    The header is the first row that some delimiter splits into the required columns.
    """

    def rows(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
        text = io.StringIO(head.replace(delimiter, "\x1f"), newline="")
        for above, row in enumerate(islice(csv.reader(text, delimiter="\x1f", quoting=quoting), _HEAD_ROWS)):
            if any(row):
                yield above, [cell.replace("\x1f", delimiter) for cell in row]

    if places := [place for place in options.columns.values() if isinstance(place, int)]:
        fitting: dict[str, int] = {}
        for delimiter in (*_DELIMITERS, "::", " "):
            widths = [len(row) for _, row in rows(delimiter)]
            even = len(set(widths[:-1] or widths)) == 1  # the last row may be cut off
            if even and widths[0] > max(places) and not (fitting and delimiter == " "):
                fitting[delimiter] = widths[0]
        if fitting:
            delimiter = max(fitting, key=lambda one: fitting[one])
            return delimiter, 0, [str(place) for place in range(fitting[delimiter])], False
        raise ValueError(f"its rows do not all split into the {max(places) + 1} columns that columns= needs")
    found = [
        (len(columns.required) - len(matched.keys() & columns.required), above, -len(row), delimiter, row)
        for delimiter in _DELIMITERS
        for above, row in rows(delimiter)
        for matched in [columns.match(row, options.columns)]
    ]
    if not found:
        raise ValueError("it is empty")
    missing, above, _, delimiter, headers = min(found)
    if missing and len(headers) == len(columns.names) == 1:  # a plain list of ids
        return delimiter, 0, list(columns.names), False
    return delimiter, above, headers, True


def _as_text(names: list[str]) -> str:
    return "{" + ", ".join(f"{literal(name)}: 'VARCHAR'" for name in names) + "}"


def _cause(error: Exception, path: str) -> str:
    """DuckDB's message up to its advice, which names options that users cannot set."""
    if isinstance(error, UnicodeError):
        return f"it is not text in the given encoding ({first_line(error)})"
    text = re.split(r"Possible |The search space|\n\s*\n|\nLINE|Try ", str(error).replace(f' "{path}"', ""))[
        0
    ]
    place = "".join(f"line {int(line):,}: " for line in re.findall(r"(?:Line:|in line) (\d+)", text)[:1])
    if re.search("invalid (unicode|utf-?8)", text, re.IGNORECASE):
        return place + _NOT_UTF8
    if "Maximum line size" in text or "does not support a full read" in text:
        return place + _LONG_ROW
    if "maximum_object_size" in text:
        return _LONG_RECORD
    if "recursion depth" in text:
        return "a record is nested more than 128 levels deep"
    if "unterminated quote" in text:
        return f"{place}a quote is left open; if the file does not quote its cells, set quotes=false"
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text):
        return f"{place}a row has {counts[2]} cells, and the header {counts[1]}"
    kept = (line[:200] for line in text.splitlines() if not line.startswith("Original Line"))
    return re.sub(r"^[A-Za-z ]+ Error: ", "", " ".join(kept))
