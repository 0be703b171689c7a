"""The rules by which the cells of a log decide which header holds its times."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.read.choice import Choice
from dist_rec.data.read.headers import naming
from dist_rec.data.read.known_headers import header_words, plain_header, usual_headers
from dist_rec.data.read.time_cells import CLOCK, parse_times
from dist_rec.data.read.time_formats import Evidence
from dist_rec.data.read.time_units import UNIX_1973

_HOUR = 3600
_DAY = 24 * _HOUR
_WIDEST_OFFSET = 14 * _HOUR
_NEARLY_ALL = 0.95
_FEWEST_REPEATS = 5  # of users or items, to show that a date is constant for each
_LATEST = 4_102_444_800  # the year 2100

# These are matched against the words of a header, in lower case and with spaces between.
_OF_DAYS = "date|datum|fecha|data|day|dt|ds"
_OF_CLOCKS = "time|hour|uhrzeit|zeit|heure|hora|ora|clock"
_OF_TIMES = rf"date|datum|time|zeit|epoch|\b({_OF_DAYS}|ts|when|created)\b|\b(at|on)$"
_OF_EVENTS = "order|purchas|bought|sale|sold|event|invoice|transact|session|visit|click|view|rated|rating"
_OF_ATTRIBUTES = (
    r"birth|born|\bdob\b|sign(ed)? ?up|regist|join|since|releas|launch|publi|expir|first|last"
    r"|^(user|customer|member|account|item|product)\b"
)
_OF_DURATIONS = "spent|watch|play|dwell|duration|length|elapsed|page|site|total|wait|run|zone"
_DATE_SHAPE = r"(?i)^\D{0,20}(\d\d?\D.{0,20})?\d\d.{0,60}$"
_HAS_YEAR = r"^.{0,30}(\D(19|20)\d\d\b|\b(19|20)\d\d\D|\d[-/.]\d+[-/.]\d).{0,30}$"


class _Dates(NamedTuple):
    header: str
    readings: list[np.ndarray]  # each sampled row's seconds, under each format that may be right

    @property
    def seconds(self) -> np.ndarray:
        return self.readings[0]

    @property
    def filled(self) -> int:
        return int(np.isfinite(self.seconds).sum())

    @property
    def is_days(self) -> bool:
        """Whether it has no times of day. A zone may shift midnight by two different offsets in a year."""
        known = self.seconds[np.isfinite(self.seconds)]
        return not (known % 900).any() and len(np.unique(known % _DAY)) <= 2


def choose_time(choice: Choice, is_update: bool) -> None:
    """An update's few rows could not tell a birthday from a time, so there only the names count."""
    if not choice.is_open("timestamp"):
        return
    while (header := choice.guess("timestamp")) and not _holds_clocks(choice, header):
        if not (reason := _why_no_times(choice, header)):
            break
        choice.leave("timestamp", reason)
    named = choice.header("timestamp")
    known = _dates(choice, named) if named else None
    if is_update or (named and not known and not _holds_clocks(choice, named)):
        return
    others = [dates for header in choice.unread() if (dates := _dates(choice, header))]
    if others and (chosen := _best(choice, known, others)) and chosen != named:
        choice.take("timestamp", chosen)


def choose_time_of_day(choice: Choice) -> None:
    """A column of days is completed by one of clock times that is named like it."""
    if (header := choice.guess("time_of_day")) and not _holds_clocks(choice, header):
        choice.leave("time_of_day", "it holds no times such as 08:04")
    if (header := choice.guess("timestamp")) and _holds_clocks(choice, header):
        choice.leave("timestamp", "it holds times of day, and no column holds their dates")
    day = choice.header("timestamp")
    if not day or choice.header("time_of_day") or not choice.is_open("time_of_day"):
        return
    clocks = [
        header
        for header in choice.unread()
        if re.search(_OF_CLOCKS, _words(header))
        and not re.search(_OF_DURATIONS, _words(header))
        and _holds_clocks(choice, header)
    ]
    if not clocks or not ((dates := _dates(choice, day)) and dates.is_days):
        return
    alike = [header for header in clocks if _subject(header) == _subject(day)]
    clocks = alike or [header for header in clocks if not (_subject(header) and _subject(day))]
    if len(clocks) > 1:
        keys = " or ".join(naming("time_of_day", header) for header in clocks)
        raise DistRecError(f"several columns may hold the time of day of {day!r}; set {keys}")
    if clocks:
        choice.take("time_of_day", clocks[0])


def _best(choice: Choice, known: _Dates | None, others: list[_Dates]) -> str | None:
    """A known header is preferred to any other, and a finer time to a day that says the same."""
    found = _of_events(choice, known, others)
    if known and found[0] is known:
        if not known.is_days:
            return known.header
        finer = [dates for dates in found[1:] if not dates.is_days]
        usual = [dates for dates in finer if _is_usual(dates.header)]
        found = [dates for dates in finer if _say_the_same(dates, known)]
        if not found:
            found = [known] if plain_header(known.header) == "timestamp" else [known, *usual]
    if len(usual := [dates for dates in found if _is_usual(dates.header) and not dates.is_days]) == 1:
        found = [dates for dates in found if dates is usual[0] or dates is known]
    distinct: list[_Dates] = []
    for dates in sorted(found, key=lambda dates: (dates.is_days, -dates.filled)):
        if not any(_say_the_same(earlier, dates) for earlier in distinct):
            distinct.append(dates)
    if len(distinct) > 1:
        keys = " or ".join(naming("timestamp", dates.header) for dates in distinct)
        raise DistRecError(
            f"several columns hold dates; say which is the time of a row with {keys}, "
            "or set columns.timestamp=null if none is"
        )
    return distinct[0].header if distinct else None


def _of_events(choice: Choice, known: _Dates | None, others: list[_Dates]) -> list[_Dates]:
    """Leave out dates that few rows have, such as a return's, and those of a user, an item or the export."""
    rows = _own_rows(choice)
    found = [known] if known else []
    for dates in others:
        words = _words(dates.header)
        is_named_attribute = bool(re.search(_OF_ATTRIBUTES, words))
        is_named_event = _is_usual(dates.header) or (re.search(_OF_EVENTS, words) and not is_named_attribute)
        is_sparse = 2 * np.count_nonzero(~np.isnan(dates.seconds)) < rows
        # Where each customer has one order, its date is constant for each too.
        if is_named_event or not (is_sparse or _is_attribute(choice, dates, is_named_attribute)):
            found.append(dates)
    most = max((dates.filled for dates in found), default=0)
    found = [dates for dates in found if dates is known or 2 * dates.filled >= most]
    varying = [dates for dates in found if _varies(dates) and not _is_attribute(choice, dates, False)]
    if known and not any(dates is known for dates in varying):
        # The first rows of a log may all be of one day, or each of another session.
        is_displaced = _varies(known) and any(re.search(_OF_EVENTS, _words(own.header)) for own in varying)
        return varying if is_displaced and plain_header(known.header) != "timestamp" else [known, *varying]
    rivals = [dates for dates in found if re.search(_OF_EVENTS, _words(dates.header))]
    return [dates for dates in found if any(dates is own for own in varying + rivals)] or found


def _is_attribute(choice: Choice, dates: _Dates, is_named_so: bool) -> bool:
    """Whether the date is constant for each user or item. Without such a name, repeats must show it."""
    is_dated = np.isfinite(dates.seconds)
    for column in "user_id", "item_id":
        header = choice.header(column)
        # Where users are sessions, a session's date is the time of its rows.
        if header not in choice.rows.column_names or header == choice.header("session_id"):
            continue
        rows = pa.table({"id": choice.rows[header], "time": dates.seconds}).filter(is_dated).drop_null()
        times = rows.group_by("id").aggregate([("time", "count_distinct")])["time_count_distinct"].to_numpy()
        is_shown = _varies(dates) and len(rows) - len(times) >= _FEWEST_REPEATS
        if (times == 1).all() and (is_named_so or is_shown):
            return True
    return False


def _varies(dates: _Dates) -> bool:
    return len(np.unique(dates.seconds[np.isfinite(dates.seconds)])) > 1


def _say_the_same(fine: _Dates, other: _Dates) -> bool:
    """Whether `other` is the day of `fine`, or its time in some zone, give or take a minute."""
    for own in fine.readings:
        for theirs in other.readings:
            both = np.isfinite(own) & np.isfinite(theirs)
            if not len(gaps := own[both] - theirs[both]):
                continue
            if other.is_days and not fine.is_days:
                # In another zone, the day changes at another hour.
                lowest, highest = np.quantile(gaps, [1 - _NEARLY_ALL, _NEARLY_ALL])
                is_near = lowest >= -_WIDEST_OFFSET and highest < _DAY + _WIDEST_OFFSET
                if is_near and highest - lowest <= _DAY + _HOUR:
                    return True
                continue
            offset = np.clip(np.round(np.median(gaps) / 900) * 900, -_WIDEST_OFFSET, _WIDEST_OFFSET)
            errors = np.abs(gaps - offset)
            if np.mean((errors <= 60) | (errors == _HOUR)) >= _NEARLY_ALL:
                return True
    return False


def _dates(choice: Choice, header: str) -> _Dates | None:
    """Ids and prices can pass for times, so numbers also need a header that speaks of time."""
    cells = _cells(choice, header)
    is_named = _is_usual(header) or bool(re.search(_OF_TIMES, _words(header)))
    if _share(cells, _DATE_SHAPE if is_named else _HAS_YEAR + r"|^\d\d?\W?[A-Za-z]{3}\W?\d\d\b") <= 0.5:
        return None
    if _holds_clocks(choice, header):
        return None
    date_format = choice.options.date_format
    times = parse_times(choice.work, cells, date_format)
    evidence = Evidence.of(times, str)
    readings = [times.under(*likely) for likely in evidence.likely(date_format)]
    seconds = readings[0][~np.isnan(readings[0])]
    earliest = UNIX_1973 if _share(cells, r"^-?[\d.,]+$") > 0.5 else -_LATEST
    is_time = (seconds >= earliest) & (seconds < _LATEST)
    # Dates in a form that is not known are taken too, so that reading them stops and names one.
    if 2 * is_time.sum() > len(seconds) or (is_named and _share(cells, _HAS_YEAR) > 0.5):
        return _Dates(header, readings)
    return None


def _why_no_times(choice: Choice, header: str) -> str | None:
    cells = _cells(choice, header)
    if _share(cells, _HAS_YEAR) >= 0.5:
        return None
    times = parse_times(choice.work, cells, choice.options.date_format)
    evidence = Evidence.of(times, lambda row: repr(cells[row].as_py()[:60]))
    return evidence.why_no_times(evidence.likely(choice.options.date_format)[0])


def _holds_clocks(choice: Choice, header: str) -> bool:
    return _share(_cells(choice, header), CLOCK) > 0.5


def _cells(choice: Choice, header: str) -> pa.Array:
    if header not in choice.rows.column_names:
        return pa.nulls(len(choice.rows), pa.string())
    return one_chunk(choice.rows[header]).cast(pa.string())


def _share(cells: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(cells, pattern)).as_py() or 0


def _own_rows(choice: Choice) -> int:
    """Count the sampled rows that have no cell under a header of other files."""
    is_own = np.ones(len(choice.rows), bool)
    for header in set(choice.rows.column_names) - set(choice.headers):
        is_own &= choice.rows[header].is_null().to_numpy()
    return int(is_own.sum())


def _is_usual(header: str) -> bool:
    return plain_header(header) in usual_headers("timestamp")


def _words(header: str) -> str:
    return " ".join(header_words(header))


def _subject(header: str) -> str:
    """`Order Date` and `order_time` are both of an order."""
    return re.sub(rf"{_OF_DAYS}|timestamp|{_OF_CLOCKS}|\bof\b|\s", "", _words(header))
