"""How a column's times are written. Each block of cells gives evidence, and all of it decides."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.data.read.time_cells import (
    COMPACT,
    DAY_FIRST,
    MONTH_FIRST,
    NUMBER_FORMATS,
    ORDERS,
    SPREADSHEET,
    UNIX,
    UNREADABLE,
    YEAR_FIRST,
    Times,
    parse_times,
)
from dist_rec.data.read.time_units import UNIX_1973
from dist_rec.data.read.workspace import workspace

_LIKELY_DAYS = 631_152_000, 2_208_988_800  # from 1990 to 2040, where numbers pass for a spreadsheet's days
_LIKELY_SHARE = 0.9  # of the numbers, that must lie there
_FAR_SHORTER = 5  # days that are misread as years spread over decades
FORMAT_NAMES = {
    DAY_FIRST: "dates with the day first",
    MONTH_FIRST: "dates with the month first",
    YEAR_FIRST: "dates with the year first",
    COMPACT: "dates without separators",
    SPREADSHEET: "a spreadsheet's days",
    UNIX: "plain numbers",
}

# What else is counted, beside the cells that each format cannot read.
_FILLED = "filled"
_OPEN_NUMBERS = "numbers"
_NUMBERS = "numbers other than 0"
_DAYS = "days"
_NO_TIMES = "no times"
_SMALL = "small numbers"
_LIKE_DAYS = "like a spreadsheet's days"
_TWO_WAYS = "day and month differ"


class UnreadTime(DistRecError):
    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem, advice)

    def __str__(self) -> str:
        return "; ".join(self.args)

    def without_keys(self) -> DistRecError:
        """The error for where `date_format` cannot be set."""
        return DistRecError(f"{self.args[0]}; give Unix times or ISO dates, such as 2024-01-31")


class TimeFormat(NamedTuple):
    numbers: str
    order: str


class Found(NamedTuple):
    cells: int = 0
    first: str = ""  # the words that point to the first of them


@dataclass(frozen=True)
class Evidence:
    """What some cells of a column show. It holds only what JSON can."""

    found: dict[str, Any]  # a `Found` for each thing that is counted
    spans: dict[str, Any]  # under each order, the earliest and the latest time

    @classmethod
    def of(cls, times: Times, describe: Callable[[int], str]) -> "Evidence":
        """`describe` points to the cell of a row."""
        numbers, days = times.numbers, times.days
        as_days = numbers.seconds[SPREADSHEET]
        rows = {
            _NO_TIMES: np.flatnonzero(times.seconds == UNREADABLE),
            _SMALL: numbers.rows[(numbers.seconds[UNIX] > 0) & (numbers.seconds[UNIX] < UNIX_1973)],
            _TWO_WAYS: days.rows[days.seconds[DAY_FIRST] != days.seconds[MONTH_FIRST]],
            _DAYS: days.rows,
        }
        rows |= {name: numbers.rows[numbers.seconds[name] == UNREADABLE] for name in NUMBER_FORMATS}
        rows |= {order: days.rows[days.seconds[order] == UNREADABLE] for order in ORDERS}
        found = {name: Found(len(own), describe(int(own[0]))) for name, own in rows.items() if len(own)}
        counts: dict[str, Any] = {
            _FILLED: np.count_nonzero(~np.isnan(times.seconds)) + len(numbers.rows) + len(days.rows),
            _OPEN_NUMBERS: len(numbers.rows),
            _NUMBERS: np.count_nonzero(~np.isnan(as_days)),
            _LIKE_DAYS: np.count_nonzero((as_days >= _LIKELY_DAYS[0]) & (as_days < _LIKELY_DAYS[1])),
        }
        read = {order: days.seconds[order][np.isfinite(days.seconds[order])] for order in ORDERS}
        spans = {order: [float(own.min()), float(own.max())] for order, own in read.items() if len(own)}
        return cls(found | {name: Found(int(count)) for name, count in counts.items()}, spans)

    @classmethod
    def joined(cls, parts: Iterable["Evidence"]) -> "Evidence":
        whole = cls({}, {})
        for part in parts:
            for name, (cells, first) in part.found.items():
                whole.found[name] = Found(whole.count(name) + cells, whole.first(name) or first)
            for order, span in part.spans.items():
                ends = [*span, *whole.spans.get(order, ())]
                whole.spans[order] = [min(ends), max(ends)]
        return whole

    def count(self, name: str) -> int:
        return self.found.get(name, Found())[0]

    def first(self, name: str) -> str:
        return self.found.get(name, Found())[1]

    def likely(self, date_format: str | None, guesses_days: bool = True) -> list[TimeFormat]:
        """Without `guesses_days`, numbers are a spreadsheet's days only if `date_format` says so."""
        numbers = self._number_format(date_format, guesses_days)
        return [TimeFormat(numbers, order) for order in self._orders(date_format)]

    def settled(self, date_format: str | None, guesses_days: bool = True) -> TimeFormat:
        """Stop if a cell does not fit the likeliest format, or if another format fits as well."""
        chosen = self.likely(date_format, guesses_days)[0]
        if self.count(_NO_TIMES):
            problem = f"does not fit date_format={date_format}" if date_format else "is not a time"
            raise UnreadTime(
                f"{self.first(_NO_TIMES)} {problem}",
                "correct it or leave it blank, "
                "or say how the times are written with date_format=, such as %d/%m/%Y",
            )
        for name in chosen:
            if self.count(name):
                raise self._misfit(name, date_format)
        if len(orders := self._orders(date_format)) > 1:
            keys = " or ".join(f"date_format={order} for {FORMAT_NAMES[order]}" for order in orders)
            cell = self.first(_TWO_WAYS) or self.first(_DAYS)
            raise UnreadTime(f"{cell} can be read in two ways, and no other date settles it", f"set {keys}")
        return chosen

    def to_record(self, chosen: TimeFormat) -> str | None:
        """The `date_format` by which a few later cells are read as these were."""
        if self.count(_TWO_WAYS) or (self.count(_DAYS) and chosen.order == YEAR_FIRST):
            return chosen.order
        return chosen.numbers if chosen.numbers != UNIX and self.count(_NUMBERS) else None

    def depends_on(self, one: TimeFormat, other: TimeFormat) -> bool:
        """Whether these cells may have other times under one format than under the other."""
        if self.count(_OPEN_NUMBERS) and one.numbers != other.numbers:
            return True
        return bool(self.count(_DAYS)) and one.order != other.order

    def why_no_times(self, chosen: TimeFormat) -> str | None:
        """The reason, if most of the cells are something else, such as durations or words."""
        small = self.count(_SMALL) if chosen.numbers == UNIX else 0
        if 2 * (small + self.count(_NO_TIMES)) <= self.count(_FILLED):
            return None
        if small > self.count(_NO_TIMES):
            return (
                f"{self.first(_SMALL)} is too small for Unix time; "
                "set columns.timestamp= to read it, with date_format= if it is a date"
            )
        return f"{self.first(_NO_TIMES)} is not a time"

    def _number_format(self, date_format: str | None, guesses_days: bool) -> str:
        if date_format in NUMBER_FORMATS:
            return str(date_format)
        if 2 * self.count(COMPACT) < self.count(_NUMBERS):
            return COMPACT
        is_days = self.count(_LIKE_DAYS) > _LIKELY_SHARE * self.count(_NUMBERS)
        return SPREADSHEET if guesses_days and is_days else UNIX

    def _orders(self, date_format: str | None) -> list[str]:
        """Those that fit best, and that differ in what they read."""
        if given := order_of(date_format):
            return [given]
        fewest = min(self.count(DAY_FIRST), self.count(MONTH_FIRST))
        orders = [order for order in (DAY_FIRST, MONTH_FIRST) if self.count(order) == fewest]
        if not self.count(_TWO_WAYS):
            orders = orders[:1]
        # Nearly any 24/03/01 is also a date with its year last, so the span of the dates must tell.
        if 2 * self.count(YEAR_FIRST) >= self.count(_DAYS):
            return orders
        if 2 * fewest > self.count(_DAYS) or _FAR_SHORTER * self._span(YEAR_FIRST) < self._span(orders[0]):
            return [YEAR_FIRST]
        is_rival = not self.count(YEAR_FIRST) and self._span(YEAR_FIRST) <= min(map(self._span, orders))
        return [*orders, YEAR_FIRST] if is_rival else orders

    def _span(self, order: str) -> float:
        earliest, latest = self.spans.get(order, (0, np.inf))
        return latest - earliest

    def _misfit(self, name: str, date_format: str | None) -> UnreadTime:
        advice = "correct it or leave it blank"
        if date_format and name in (date_format, order_of(date_format)):
            if fitting := [order for order in ORDERS[:2] if name in ORDERS and not self.count(order)]:
                advice = f"set date_format={fitting[0]} for {FORMAT_NAMES[fitting[0]]}"
            return UnreadTime(f"{self.first(name)} does not fit date_format={date_format}", advice)
        if name in (COMPACT, SPREADSHEET):
            advice += f", or set date_format={UNIX} for {FORMAT_NAMES[UNIX]}"
        return UnreadTime(f"{self.first(name)} is unlike the others, which are {FORMAT_NAMES[name]}", advice)


def order_of(date_format: str | None) -> str | None:
    """A format also gives the order of dates that have other separators, or a time of day."""
    codes = "".join(re.findall(r"%-?([dmyY])", date_format or ""))
    return {"dm": DAY_FIRST, "md": MONTH_FIRST, "ym": YEAR_FIRST}.get(codes[:2])


def column_seconds(cells: pa.Array, date_format: str | None, subject: str) -> np.ndarray:
    """Return the times of a few cells of text, with NaN where one is missing. Errors name `subject`."""
    with workspace() as work:
        times = parse_times(work, cells, date_format)
    evidence = Evidence.of(times, lambda row: f"{subject} {cells[row].as_py()[:60]!r}")
    try:
        return times.under(*evidence.settled(date_format, guesses_days=False))
    except UnreadTime as error:
        raise error.without_keys() from error
