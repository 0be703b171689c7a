"""The limits of reading, and what DuckDB's complaints mean to a user."""

import csv
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from dist_rec.core.errors import DistRecError, first_line
from dist_rec.storage.storage import Location

MOST_LINE_BYTES = 2_000_000
MOST_RECORD_BYTES = 16_000_000  # of JSON
LONG_ROW = f"a row is longer than {MOST_LINE_BYTES:,} bytes; is a quote left open?"
LONG_RECORD = f"a record is longer than {MOST_RECORD_BYTES:,} bytes; write one record for each row"
NOT_UTF8 = "it is not UTF-8 text; give its encoding, such as encoding=cp1252 or encoding=utf-16"


class NotTheTable(DistRecError):
    """A file cannot be the table that was asked for, as a README beside the data cannot."""


@contextmanager
def blaming(files: Mapping[str, Location], kind: type[DistRecError] = DistRecError) -> Iterator[None]:
    """Report a failure with the name of its file. `files` maps the paths that are read to the users' own."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError, ValueError, LookupError, csv.Error) as error:
        named = [path for path in files if path in str(error)]
        path = max(named, key=len, default=next(iter(files)))
        others = "" if named or len(files) == 1 else f" or one of the {len(files) - 1:,} files after it"
        raise kind(f"cannot read {files[path]}{others}: {_cause(error, path)}") from error


def _cause(error: Exception, path: str) -> str:
    """DuckDB's message up to its advice, which names options that users cannot set."""
    if isinstance(error, UnicodeError):
        return f"it is not text in the given encoding ({first_line(error)})"
    text = re.split(r"Possible |The search space|\n\s*\n|\nLINE|Try ", str(error).replace(f' "{path}"', ""))[
        0
    ]
    place = "".join(f"line {int(line):,}: " for line in re.findall(r"(?:Line:|in line) (\d+)", text)[:1])
    if re.search("invalid (unicode|utf-?8)", text, re.IGNORECASE):
        return place + NOT_UTF8
    if "Maximum line size" in text or "does not support a full read" in text:
        return place + LONG_ROW
    if "maximum_object_size" in text:
        return LONG_RECORD
    if "unterminated quote" in text:
        return f"{place}a quote is left open; if the file does not quote its cells, set quotes=false"
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text):
        return f"{place}a row has {counts[2]} cells, and the header {counts[1]}"
    kept = (line[:200] for line in text.splitlines() if not line.startswith("Original Line"))
    return re.sub(r"^[A-Za-z ]+ Error: ", "", " ".join(kept))
