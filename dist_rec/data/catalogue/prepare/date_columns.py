"""Which columns of a catalogue hold dates. They are parsed as a log's times are."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.read.time_cells import COMPACT, SPREADSHEET, UNREADABLE, parse_times
from dist_rec.data.read.time_formats import Evidence, UnreadTime
from dist_rec.data.read.time_units import is_all_digits
from dist_rec.data.read.workspace import Workspace

# Only its header tells dates that are written as numbers from prices, and 10-12-14 from sizes.
_DATE_HEADER = re.compile(
    r"(?i:date|time|launch|releas|publish|creat|modif|added|expir|since|until"
    r"|(^|[\W_])(at|on|day|from|start|end)$)|[a-z](At|On)$"
)
_PLAINLY_A_DATE = r"\d{4}[-/.年]|[-/., ]\d{4}\b|\d:\d\d|\d\W?[A-Za-z]{3,9}\W?\d"
_NUMBER = r"^[-+]?\d+([.,]\d+)?$"
_SPREADSHEET_DAYS = 25_569, 60_000  # from 1970 to 2064. A year or a duration is far smaller
_FIRST_CELLS = 200  # which show that most columns are no dates


class Dates(NamedTuple):
    values: pa.Array  # days, if all are at midnight
    date_format: str | None  # by which a few further cells are read as these were


def as_dates(work: Workspace, header: str, cells: pa.Array, date_format: str | None) -> Dates | None:
    """Return None unless every filled cell is a date, in one way only.

    `date_format` may be that of the log, so a column that does not fit it is settled by its own cells.
    """
    for tried in dict.fromkeys([date_format, None]):
        if _may_hold_dates(work, header, cells[:_FIRST_CELLS], tried):
            with suppress(UnreadTime):
                if dates := _read(work, header, cells, tried):
                    return dates
    return None


def may_be_days(header: str, numbers: pa.Array) -> bool:
    """Whether a column of numbers may be a spreadsheet's days."""
    if not (len(numbers) and _DATE_HEADER.search(header)):
        return False
    return _SPREADSHEET_DAYS[0] <= pc.quantile(numbers)[0].as_py() <= _SPREADSHEET_DAYS[1]


def _may_hold_dates(work: Workspace, header: str, cells: pa.Array, date_format: str | None) -> bool:
    is_vouched_for = _DATE_HEADER.search(header) or is_all_digits(date_format) or "%y" in (date_format or "")
    if not _share(cells, r"\d" if is_vouched_for else _PLAINLY_A_DATE):
        return False
    return UNREADABLE not in parse_times(work, cells, date_format).seconds


def _read(work: Workspace, header: str, cells: pa.Array, date_format: str | None) -> Dates | None:
    times = parse_times(work, cells, date_format)
    evidence = Evidence.of(times, str)
    chosen = evidence.settled(date_format, guesses_days=False)
    numbers = cells.filter(pc.match_substring_regex(cells, _NUMBER))
    numbers = pc.replace_substring(numbers, ",", ".").cast(pa.float64())
    if len(numbers) and not is_all_digits(date_format):
        is_days = chosen.numbers == SPREADSHEET and may_be_days(header, numbers)
        is_compact = chosen.numbers == COMPACT and len(times.numbers.rows) == len(numbers)
        if not (is_days or is_compact):
            return None
    seconds = times.under(*chosen)
    return None if np.isnan(seconds).all() else Dates(_days_if_whole(seconds), evidence.to_record(chosen))


def _share(cells: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(cells, pattern)).as_py() or 0


def _days_if_whole(seconds: np.ndarray) -> pa.Array:
    is_missing = np.isnan(seconds)
    microseconds = np.round(np.where(is_missing, 0, seconds) * 1e6).astype(np.int64)
    moments = pa.array(microseconds, pa.timestamp("us"), mask=is_missing)  # in UTC
    return moments if (seconds[~is_missing] % 86_400).any() else moments.cast(pa.date32())
