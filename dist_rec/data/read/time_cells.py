"""The times that cells of text may stand for. `time_formats` settles which, by the whole column."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.read.cells import as_number
from dist_rec.data.read.columns import BLANKS
from dist_rec.data.read.time_units import (
    LEAST_COMPACT_DATE,
    contradicts_iso,
    is_all_digits,
    is_surely_unix,
    unix_seconds,
)
from dist_rec.data.read.workspace import Workspace, literal

UNIX = "unix"
COMPACT = "%Y%m%d"
SPREADSHEET = "spreadsheet"
DAY_FIRST = "%d/%m/%Y"
MONTH_FIRST = "%m/%d/%Y"
YEAR_FIRST = "%y/%m/%d"
NUMBER_FORMATS = UNIX, COMPACT, SPREADSHEET
ORDERS = DAY_FIRST, MONTH_FIRST, YEAR_FIRST
UNREADABLE = np.inf  # a missing time is NaN
_NO_DAY = r"(1899-12-3[01]|1900-01-01|1970-01-01)[ T]"  # where some tools put a time that has no date
CLOCK = rf"^({_NO_DAY})?([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d([.,]\d+)?)?([^\d:].{{0,12}})?$"

_SPREADSHEET_1970 = 25_569  # spreadsheets count days from the end of 1899
_LAST_SPREADSHEET_DAY = 2_958_465  # in the year 9999
_YEAR_1000 = -30_610_224_000  # in seconds. Some languages write "no time" as the year 1

# A day is matched after its separators have become slashes. Each entry is a shape, with its formats.
_TWO_NUMBERS = r"\d\d?/\d\d?/\d\d(\d\d)?"
_ORDERED_DAYS = {
    DAY_FIRST: (_TWO_NUMBERS, ["%d/%m/%y", "%d/%m/%Y"]),
    MONTH_FIRST: (_TWO_NUMBERS, ["%m/%d/%y", "%m/%d/%Y"]),
    YEAR_FIRST: (r"\d\d/\d\d/\d\d", ["%y/%m/%d"]),
}
_PLAIN_DAYS = [
    (r"\d{4}/.*", ["%Y/%m/%d", "%Y/%b/%d", "%Y/%B/%d"]),
    (r"\d{8}", ["%Y%m%d"]),
    (r"\d\d?/?[a-z]+/?\d\d", ["%d/%b/%y", "%d/%B/%y", "%d%b%y"]),
    (r"\d\d?/?[a-z]+/?\d{4}", ["%d/%b/%Y", "%d/%B/%Y", "%d%b%Y"]),
    (r"[a-z]+/\d\d?/\d\d", ["%b/%d/%y", "%B/%d/%y"]),
    (r"[a-z]+/\d\d?/\d{4}", ["%b/%d/%Y", "%B/%d/%Y"]),
]
_CLOCKS = [
    f"{hour}:%M{rest}{half}" for hour, half in (("%H", ""), ("%I", "%p")) for rest in (":%S", "", ":%S.%n")
]
# The zone database lacks most of these, and takes BST for Bangladesh's time.
_ZONE_OFFSETS = {
    "+00": "z ut utc gmt wet",
    "+01": "bst cet west",
    "+02": "cest eet sast",
    "+03": "eest msk",
    "+05:30": "ist",
    "+08": "awst hkt sgt",
    "+09": "jst kst",
    "+10": "aest",
    "+11": "aedt",
    "+12": "nzst",
    "+13": "nzdt",
    "-03": "adt brt",
    "-04": "ast edt",
    "-05": "est cdt",
    "-06": "cst mdt",
    "-07": "mst pdt",
    "-08": "pst akdt",
    "-09": "akst",
    "-10": "hst",
}
_ZONE_NAME = r"[a-z]+(?:/[a-z_]+)+"
_PARTS = (
    r"^(?P<before>|.*?[\st:_,])(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[ap]\.?m\b\.?)?)\s*"
    rf"(?P<zone>(?:gmt|utc)?\s*[-+]\d\d?(?::?\d\d)?|{_ZONE_NAME}|[a-z]{{1,4}}\b|)(?P<after>.*)$"
)
# Each of these is a list of patterns with their replacements.
_CELL_SPELLINGS = [
    (r"[\x{a0}\x{202f}]", " "),
    (r"^(\d{8})[t _-](\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4"),
    (r"(\d\d \d\d?)\.(\d\d)\.(\d\d)", r"\1:\2:\3"),
]
_DAY_SPELLINGS = [
    # A zone is often said twice, as in `+0000 UTC` or `GMT+0100 (Central European Time)`.
    (r"\| *(\(.*\)|\[.*\]|([-+]\d{4}|[a-z]{1,4})( m=.*)?)$", ""),
    (r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|\b(at|of)\b", ""),
    (r"(\d)(st|nd|rd|th|t)\b", r"\1"),
    (r"\bsept\b", "sep"),
    (r"[-/.,:_|\s年月日년월일]+", "/"),
    (r"^/|/$", ""),
]
_CLOCK_SPELLINGS = [(r"\s|\.$", ""), (r"([ap])\.m", r"\1m"), (",", "."), (r"^00?(:.*am)", r"12\1")]
_OFFSET_SPELLINGS = [(r"^(gmt|utc)?\s*([-+])", r"\2"), (r"^([-+])(\d(:?\d\d)?)$", r"\10\2")]
_ISO = r"\s*\d{4}\D.*(\d|Z|UTC)\s*"
# Ten digits that begin with 19 are more likely a Unix time of the early 2030s than an hour before 1990.
_COMPACT = r"\s*((19|20|99)\d{6}(\d{4}|\d{6}(\d{3})?)?|(199|20\d)\d{7})(\.\d+)?\s*"
_NO_TIME = r"^(0+[-/.]0+[-/.]0+\b.*|0001-01-01.*|nat|invalid date|undefined|-*)$"
_NUMBER = r"^[-+]?(\d+|\d{1,3}([., ]\d{3})+)([.,]\d*)?(e[-+]?\d+)?$"


class Readings(NamedTuple):
    """Cells that the rest of their column must settle."""

    rows: np.ndarray
    seconds: dict[str, np.ndarray]  # under each format


_NO_CELLS = Readings(np.empty(0, np.int64), dict.fromkeys((*NUMBER_FORMATS, *ORDERS), np.empty(0)))


class Times(NamedTuple):
    seconds: np.ndarray  # NaN also for the cells below
    numbers: Readings  # which may be Unix times, dates without separators, or a spreadsheet's days
    days: Readings  # such as 03/04/24

    def under(self, number_format: str, order: str) -> np.ndarray:
        seconds = self.with_numbers_as(number_format).seconds
        seconds[self.days.rows] = self.days.seconds[order]
        return seconds

    def with_numbers_as(self, number_format: str) -> "Times":
        seconds = self.seconds.copy()
        seconds[self.numbers.rows] = self.numbers.seconds[number_format]
        return Times(seconds, _NO_CELLS, self.days)


def parse_times(work: Workspace, cells: pa.Array | pa.ChunkedArray, date_format: str | None) -> Times:
    """Unix and ISO times take one query. Other cells are split into parts, each of which is parsed once."""
    seconds, numbers = _usual_times(work, cells, date_format)
    is_unusual = np.isnan(seconds) & np.isnan(numbers) & cells.is_valid().to_numpy(zero_copy_only=False)
    days = _NO_CELLS
    if len(rows := np.flatnonzero(is_unusual)):
        texts = pc.utf8_trim_whitespace(pc.utf8_lower(one_chunk(cells.take(rows)).cast(pa.string())))
        is_number = _matches(texts, _NUMBER) & (not is_all_digits(date_format))
        numbers[rows[is_number]] = _evaluate(work, as_number("cell"), texts.filter(is_number))
        is_blank = pc.is_in(texts, pa.array(BLANKS)).to_numpy(zero_copy_only=False)
        is_text = np.isnan(numbers[rows]) & ~is_blank & ~_matches(texts, _NO_TIME)
        if len(rows := rows[is_text]):
            seconds[rows], days = _text_readings(work, texts.filter(is_text), rows)
        if contradicts_iso(date_format) or is_all_digits(date_format):
            seconds[rows[_matches(texts.filter(is_text), r"^\d{4}")]] = UNREADABLE
    if np.isnan(numbers).all():
        return Times(seconds, _NO_CELLS, days)
    unix = unix_seconds(numbers)
    is_sure = is_surely_unix(unix)
    rows = np.flatnonzero(~is_sure & (unix >= _YEAR_1000))
    return Times(np.where(is_sure, unix, seconds), _number_readings(work, cells, numbers, rows), days)


def with_time_of_day(days: pa.Array, clocks: pa.Array) -> pa.Array:
    """Join two columns of text. A day may be written as its midnight, and keeps any other time of its own."""
    days = pc.replace_substring_regex(days, r"[ T]0?0:00(:00(\.0+)?)?(Z|\+00(:?00)?)?$", "")
    clocks = pc.replace_substring_regex(pc.utf8_trim_whitespace(clocks), f"^{_NO_DAY}", "")
    is_wanted = pc.and_(pc.match_substring_regex(days, r"^[^:]*\d[^:]*$"), pc.match_substring(clocks, ":"))
    joined = pc.binary_join_element_wise(days, clocks.cast(days.type), pa.scalar(" ", days.type))
    return pc.if_else(is_wanted.fill_null(False), joined, days)


def _usual_times(
    work: Workspace, cells: pa.Array | pa.ChunkedArray, date_format: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds of the cells that are ISO or in a format of the user's own, and the other numbers.

    `date_format` may be meant for the catalogue, so times that cannot be in it are read as usual.
    """
    readings = ["NULL"]
    if date_format and date_format not in (*NUMBER_FORMATS, *ORDERS):
        if "%" not in date_format:
            raise DistRecError(f"date_format={date_format}: write it with codes, such as %d/%m/%Y")
        readings.append(f"epoch(try_strptime(trim(cell), {literal(date_format)}))")
    if not contradicts_iso(date_format):
        iso = f"if(regexp_full_match(cell, '{_ISO}'), epoch(try_cast(cell AS TIMESTAMPTZ)), NULL)"
        readings.append(f"if(number IS NULL, {iso}, NULL)")
    as_double = "NULL" if is_all_digits(date_format) else "try_cast(cell AS DOUBLE)"
    work.db.register("time_cells", pa.table({"cell": cells}))
    found = work.table(
        f"""SELECT coalesce({", ".join(readings)})::DOUBLE, number
        FROM (SELECT cell, {as_double}::DOUBLE AS number FROM time_cells)"""
    )
    seconds, numbers = (np.array(column.to_numpy()) for column in found.columns)
    seconds[seconds < _YEAR_1000] = np.nan
    numbers[np.isinf(numbers) | ~np.isnan(seconds)] = np.nan
    return seconds, numbers


def _number_readings(
    work: Workspace, cells: pa.Array | pa.ChunkedArray, numbers: np.ndarray, rows: np.ndarray
) -> Readings:
    numbers = numbers[rows]
    unread = np.where(numbers == 0, np.nan, UNREADABLE)
    is_day = (numbers >= 1) & (numbers <= _LAST_SPREADSHEET_DAY)
    days = np.where(is_day, np.round((numbers - _SPREADSHEET_1970) * 86_400), unread)
    compact = unread.copy()
    if (is_large := numbers >= LEAST_COMPACT_DATE).any():
        digits = "rpad(split_part(trim(cell), '.', 1), 17, '0')"
        moment = f"epoch(try_strptime({digits}, '%Y%m%d%H%M%S%g'))"
        encoded = one_chunk(cells.take(rows[is_large])).dictionary_encode()
        compact[is_large] = _each_once(
            work, f"if(regexp_full_match(cell, '{_COMPACT}'), {moment}, NULL)", encoded
        )
    return Readings(rows, {UNIX: unix_seconds(numbers), COMPACT: compact, SPREADSHEET: days})


def _text_readings(work: Workspace, cells: pa.Array, rows: np.ndarray) -> tuple[np.ndarray, Readings]:
    """Return the times that are plain, and those that depend on the order of day and month."""
    cells = _respelled(cells, _CELL_SPELLINGS)
    parts = pc.extract_regex(cells, _PARTS)
    before, clocks, zones, after = (pc.struct_field(parts, [place]) for place in range(4))
    days = _encoded(pc.coalesce(pc.binary_join_element_wise(before, after, "|"), cells), _DAY_SPELLINGS)
    clock = f"epoch(try_strptime(cell, {_CLOCKS})::TIME)"
    into_day = _each_once(work, clock, _encoded(clocks.fill_null("0:00"), _CLOCK_SPELLINGS))
    zones = _encoded(zones.fill_null(""), _OFFSET_SPELLINGS)

    names = (f"WHEN cell IN {names.split()} THEN '{offset}'" for offset, names in _ZONE_OFFSETS.items())
    offset = f"CASE WHEN cell = '' OR contains(cell, '/') THEN '+00' {' '.join(names)} ELSE cell END"
    into_day += _each_once(work, f"epoch(try_strptime('1970 ' || {offset}, '%Y %z'))", zones)

    def seconds(formats: list[tuple[str, list[str]]]) -> np.ndarray:
        cases = " ".join(
            f"WHEN regexp_full_match(cell, '{shape}') THEN try_strptime(cell, {forms})"
            for shape, forms in formats
        )
        return _in_named_zones(work, _each_once(work, f"epoch(CASE {cases} END)", days) + into_day, zones)

    is_ordered = _matches(days.dictionary, f"^{_TWO_NUMBERS}$")[days.indices.to_numpy()]
    ordered = _NO_CELLS.seconds
    if is_ordered.any():
        ordered = {order: seconds([formats])[is_ordered] for order, formats in _ORDERED_DAYS.items()}
    return np.where(is_ordered, np.nan, seconds(_PLAIN_DAYS)), Readings(rows[is_ordered], ordered)


def _in_named_zones(work: Workspace, seconds: np.ndarray, zones: pa.DictionaryArray) -> np.ndarray:
    """The offset of a zone such as Europe/Paris depends on the date."""
    is_named = _matches(zones.dictionary, "/")[zones.indices.to_numpy()] & np.isfinite(seconds)
    if is_named.any():
        local = pa.array((seconds[is_named] * 1e6).astype("datetime64[us]")).cast(pa.string())
        cells = pc.binary_join_element_wise(local, zones.filter(is_named).cast(pa.string()), " ")
        sql = "epoch(try_cast(cell AS TIMESTAMPTZ))"
        seconds[is_named] = _each_once(work, sql, cells.dictionary_encode())
    return seconds


def _respelled(cells: pa.Array, spellings: list[tuple[str, str]]) -> pa.Array:
    for pattern, replacement in spellings:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _encoded(cells: pa.Array, spellings: list[tuple[str, str]]) -> pa.DictionaryArray:
    encoded = cells.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices, _respelled(encoded.dictionary, spellings))


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _each_once(work: Workspace, sql: str, cells: pa.DictionaryArray) -> np.ndarray:
    """A cell for which the SQL gives null is unreadable."""
    values = _evaluate(work, sql, cells.dictionary)
    return np.where(np.isnan(values), UNREADABLE, values)[cells.indices.to_numpy()]


def _evaluate(work: Workspace, sql: str, cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the SQL's number for each `cell`, and NaN for null."""
    if not len(cells):
        return np.empty(0)
    work.db.register("time_cells", pa.table({"cell": cells}))
    return np.array(work.table(f"SELECT ({sql})::DOUBLE FROM time_cells")[0].to_numpy())
