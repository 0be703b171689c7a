"""Where the table stands in a file of delimited text, and the SQL that reads it."""

import csv
import glob
import io
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import duckdb

from dist_rec.config import ReadOptions
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.failures import LONG_ROW, MOST_LINE_BYTES, NOT_UTF8
from dist_rec.data.read.workspace import Workspace, file_list, literal

_HEAD_BYTES, _HEAD_ROWS = 100_000, 50  # within which the header must stand
_DELIMITERS = ("\t", "::", ";", "|", ",")  # a comma may also be a decimal one


class Layout(NamedTuple):
    delimiter: str
    rows_above: int
    headers: tuple[str, ...]
    has_header: bool  # if not, `headers` are made up
    quote: str = ""
    escape: str = ""

    def source(self, paths: Sequence[str]) -> str:
        """SQL for the rows of files that are laid out so. The columns are `c0`, `c1` and so on."""
        columns = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(self.headers)))
        return f"""read_csv({file_list(paths)}, {self.dialect}, escape = {literal(self.escape)},
            auto_detect = false, columns = {{{columns}}})"""

    @property
    def dialect(self) -> str:
        return f"""header = {self.has_header}, skip = {self.rows_above},
            delim = {literal(self.delimiter)}, quote = {literal(self.quote)}, comment = '',
            max_line_size = {MOST_LINE_BYTES}"""


def layout_of(
    work: Workspace, path: str, columns: Columns, options: ReadOptions, earlier: dict[tuple[str, ...], Layout]
) -> Layout:
    """`earlier` holds layouts by the lines down to their header, which thousands of files may share."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        head = content[:_HEAD_BYTES].decode("utf-8-sig", "replace")
        _refuse_long_lines(content)
        may_escape = content.find(b'\\"') >= 0
    if "\0" in head[:8] or head.startswith("\ufffd\ufffd"):  # as UTF-16 begins
        raise ValueError(NOT_UTF8)
    lines = head.split("\n", _HEAD_ROWS)
    layout = next((known for top, known in earlier.items() if tuple(lines[: len(top)]) == top), None)
    if layout is None:
        layout = _find_header(head, columns, options)
        top = tuple(lines[: layout.rows_above + 1])
        if layout.has_header and not any(line.count('"') % 2 for line in top):  # so that each line is a row
            earlier[top] = layout
    if options.quotes is False:
        return layout
    layout = layout._replace(quote='"', escape='"')
    return (
        layout._replace(escape="\\") if may_escape and _escapes_by_backslash(work, path, layout) else layout
    )


def _refuse_long_lines(content: mmap.mmap) -> None:
    """DuckDB can drop a line that overruns its buffer, and report nothing.

    Each step jumps to the last line end within the limit, so a sound file is hardly read at all.
    """
    start = 0
    while len(content) - start > MOST_LINE_BYTES:
        line_end = content.rfind(b"\n", start, start + MOST_LINE_BYTES + 1)
        if line_end < 0:
            blocks = range(0, start, MOST_LINE_BYTES)
            earlier = sum(content[at : min(at + MOST_LINE_BYTES, start)].count(b"\n") for at in blocks)
            raise ValueError(f"line {earlier + 1:,}: {LONG_ROW}")
        start = line_end + 1


def _escapes_by_backslash(work: Workspace, path: str, layout: Layout) -> bool:
    """Spark writes a quotation mark in a cell as `\\"`, and spreadsheets as `""`. DuckDB tells which."""
    sniffed = f"""sniff_csv({literal(glob.escape(path))}, {layout.dialect},
        sample_size = -1, all_varchar = true, strict_mode = true)"""
    try:
        return work.value(f"SELECT escape FROM {sniffed}") == "\\"
    except duckdb.InvalidInputException as error:
        if "when sniffing" not in str(error):
            raise
        return False  # the file is damaged either way, and reading it will tell in which line


def _find_header(head: str, columns: Columns, options: ReadOptions) -> Layout:
    """The header is the first row that some delimiter splits into the required columns."""

    def rows(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
        text = io.StringIO(head.replace(delimiter, "\x1f"), newline="")
        for above, row in enumerate(islice(csv.reader(text, delimiter="\x1f", quoting=quoting), _HEAD_ROWS)):
            if any(row):
                yield above, [cell.replace("\x1f", delimiter) for cell in row]

    if places := [place for place in options.columns.values() if isinstance(place, int)]:
        fitting: dict[str, int] = {}
        for delimiter in (*_DELIMITERS, " "):
            widths = [len(row) for _, row in rows(delimiter)]
            even = len(set(widths[:-1] or widths)) == 1  # the last row may be cut off
            if even and widths[0] > max(places) and not (fitting and delimiter == " "):
                fitting[delimiter] = widths[0]
        if fitting:
            delimiter = max(fitting, key=lambda one: (one == "::" and fitting[one] > 2, fitting[one]))
            return Layout(delimiter, 0, tuple(map(str, range(fitting[delimiter]))), False)
        raise ValueError(f"its rows do not all split into the {max(places) + 1} columns that columns= needs")
    # Far down a plain list, `user` is somebody's id.
    certain = replace(columns, guesses=False)
    found = [
        (len(columns.required) - len(matched.keys() & columns.required), above, -len(row), delimiter, row)
        for delimiter in _DELIMITERS
        for above, row in rows(delimiter)
        for matched in [(certain if above and len(row) == 1 else columns).match(row, options.columns)]
    ]
    if not found:
        raise ValueError("it is empty")
    missing, above, _, delimiter, headers = min(found)
    if missing and len(headers) == len(columns.names) == 1:  # a plain list of ids
        return Layout(delimiter, 0, columns.names, False)
    return Layout(delimiter, above, tuple(headers), True)
