"""Reading a history that a caller gives into a column of each kind."""

import math
import warnings
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.api.values import Rows, as_id, as_ids, as_table
from dist_rec.core.errors import DistRecError, first_line
from dist_rec.data.interactions.baskets import NO_KEY, key_of
from dist_rec.data.interactions.event_names import USUAL
from dist_rec.data.interactions.events import MOST_WEIGHT, event_key, is_stray
from dist_rec.data.read.columns import BLANKS, ROW_CELLS, Columns, names
from dist_rec.data.read.known_headers import suggests_events
from dist_rec.data.read.time_units import (
    LEAST_COMPACT_DATE,
    contradicts_iso,
    is_all_digits,
    is_surely_unix,
    unix_seconds,
)
from dist_rec.models.bundle import Bundle

# A column is a list if it came in dicts. Arrow would take ten times as long over a few plain values, so such
# a list goes through Arrow only if it holds other types.
Cells: TypeAlias = list[Any] | pa.ChunkedArray
_NUMBERS = {int, float, NoneType}
_TEXTS = {str, NoneType}
_IDS = {str, int, NoneType}
_HISTORY = Columns(("item_id",), ROW_CELLS)
_MOST_LAYOUTS = 256


class HistoryReader:
    """It remembers which of some headers is which column. Threads may share it."""

    def __init__(self, bundle: Bundle) -> None:
        self._data = bundle.data
        self._options = bundle.options
        self._trained = bundle.headers
        self._layouts: dict[tuple[str, ...], dict[str, int]] = {}

    def read(self, history: Rows) -> tuple[Sequence[str | None], dict[str, Any]]:
        """Return the rows' item ids, and their other columns by the names that `RowMeanings` takes."""
        if isinstance(history, Mapping) and isinstance(history.get("item_id"), str | int):
            history = [history]
        is_table = hasattr(history, "columns") or isinstance(history, Mapping)
        if not (
            is_table or (isinstance(history, list | tuple) and history and isinstance(history[0], Mapping))
        ):
            return as_ids(history), {}
        given = self._named(*_headers_and_cells(history))
        ids = _as_ids(given["item_id"])
        columns: dict[str, Any] = {}
        try:
            if "timestamp" in given:
                columns["times"] = _as_seconds(given, self._options["date_format"])
            if "rating" in given:
                columns["ratings"] = _as_ratings(given["rating"], self._options)
            for column, name in ("weight", "weights"), ("quantity", "quantities"):
                if column in given:
                    columns[name] = _as_amounts(given[column], column)
            for column, name, read in _OF_TEXT:
                if column in given:
                    columns[name] = read(given[column])
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise DistRecError(f"cannot read the history: {first_line(error)}") from error
        return ids, columns

    def _named(self, headers: tuple[str, ...], columns: Sequence[Cells]) -> dict[str, Cells]:
        if (layout := self._layouts.get(headers)) is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[headers] = self._layout(headers)
        given = {name: columns[place] for name, place in layout.items()}
        if "event" not in given and self._data["events"]:
            given |= self._event_by_cells(headers, columns)
        for name in self._data["misfits"]:
            given.pop(name, None)
        return given

    def _layout(self, headers: Sequence[str]) -> dict[str, int]:
        """Return each column's place, by its usual headers or those of the model's data.

        A `score` is no rating unless it was one in training, since it may be that of an earlier result.
        """
        entries = self._options["columns"].items()
        given = {name: entry for name, entry in entries if isinstance(entry, str | list)}
        layout = {}
        for name, place in _HISTORY.knowing(self._trained).match(headers, given).items():
            is_guess = name in ("rating", "timestamp", "text") and _HISTORY.is_guess(
                name, headers[place], given
            )
            if not is_guess or names(headers[place], self._trained.get(name)):
                layout[name] = place
        if missing := _HISTORY.missing(layout):
            raise DistRecError(f"the history has no column {missing}")
        return layout

    def _event_by_cells(self, headers: Sequence[str], columns: Sequence[Cells]) -> dict[str, Cells]:
        """As in a file, a `type` or an `action` that holds names of events is the event."""
        trained = {event["name"] for event in self._data["events"]}
        for header, cells in zip(headers, columns, strict=True):
            if suggests_events(header) and (
                _holds(cells, _TEXTS) or not pa.types.is_nested(_arrow(cells).type)
            ):
                distinct = cells if _holds(cells, _TEXTS) else _arrow(cells).unique().to_pylist()
                keys = {event_key(name) for name in set(distinct) - {None}}
                if keys and all(key in USUAL or key in trained for key in keys):
                    return {"event": cells}
        return {}


def _headers_and_cells(history: Rows) -> tuple[tuple[str, ...], Sequence[Cells]]:
    if _holds(history, {dict}):
        headers = list(dict.fromkeys(chain.from_iterable(history)))
        if _holds(headers, {str}):
            return tuple(headers), [[row.get(header) for row in history] for header in headers]
    table = as_table(history, "the history")
    return tuple(table.column_names), table.columns


def _holds(cells: Any, types: set[Any]) -> bool:
    """Whether the cells are a list of just these types."""
    return type(cells) is list and types.issuperset(map(type, cells))


def _arrow(cells: Cells) -> pa.ChunkedArray:
    return as_table({"cells": cells}, "the history")[0] if isinstance(cells, list) else cells


def _as_ids(cells: Cells) -> list[str | None]:
    return list(map(as_id, cells if _holds(cells, _IDS) else _arrow(cells).to_pylist()))


def _as_numbers(cells: Cells) -> list[float | None]:
    if not _holds(cells, _NUMBERS):
        return _arrow(cells).cast(pa.float64(), safe=False).to_pylist()
    return [None if cell is None else float(cell) for cell in cells]


def _as_ratings(cells: Cells, options: Mapping[str, Any]) -> list[float | None]:
    ratings = _as_numbers(cells)
    kind = pa.float64() if _holds(cells, _NUMBERS) else _arrow(cells).type
    if pa.types.is_boolean(kind):  # a verdict, whatever scale the model was trained on
        return [None if rating is None else rating + options["positive_above"] for rating in ratings]
    if options["unrated"] is not None and pa.types.is_primitive(kind):
        return [None if rating == options["unrated"] else rating for rating in ratings]
    return ratings


def _as_texts(cells: Cells) -> list[str | None]:
    return cells if _holds(cells, _TEXTS) else _arrow(cells).cast(pa.large_string()).to_pylist()


def _as_keys(cells: Cells) -> list[int]:
    ids = _as_ids(cells)
    keys = {name: key_of(name) for name in set(ids) if name and name.strip().lower() not in BLANKS}
    return [keys.get(name or "", NO_KEY) for name in ids]


_OF_TEXT = (
    ("event", "events", _as_texts),
    ("text", "texts", _as_texts),
    ("basket_id", "basket_keys", _as_keys),
    ("session_id", "session_keys", _as_keys),
)


def _as_seconds(given: Mapping[str, Cells], date_format: str | None) -> np.ndarray:
    """Return seconds since 1970, as a file's times are read."""
    if (
        "time_of_day" not in given
        and (seconds := _usual_seconds(given["timestamp"], date_format)) is not None
    ):
        return seconds
    # Imported only now: the usual times need no DuckDB.
    from dist_rec.data.read.time_cells import with_time_of_day
    from dist_rec.data.read.time_formats import column_seconds

    times = _arrow(given["timestamp"])
    if pa.types.is_floating(times.type):  # which Arrow writes with an exponent
        times = pa.chunked_array([[str(cell) for cell in times.to_pylist()]], pa.string())
    cells = times.cast(pa.string())
    if "time_of_day" in given:
        cells = with_time_of_day(cells, _arrow(given["time_of_day"]).cast(pa.string()))
    return column_seconds(cells, date_format, "the history's timestamp")


def _usual_seconds(cells: Cells, date_format: str | None) -> np.ndarray | None:
    """Return None unless the times are plainly Unix or ISO. Values of another kind get their ranks."""
    if not (_holds(cells, _NUMBERS) or _holds(cells, _TEXTS)):
        times = _arrow(cells)
        if pa.types.is_timestamp(times.type) or pa.types.is_date(times.type):
            ticks = times.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
            return np.array(_as_numbers(ticks), float) / 1e6
        is_number = (
            pa.types.is_null(times.type)
            or pa.types.is_integer(times.type)
            or pa.types.is_floating(times.type)
        )
        cells = times.to_pylist()
        if not (is_number or any(isinstance(cell, str) for cell in cells)):
            ranks = pc.rank(times, tiebreaker="dense").to_numpy()
            return np.where(times.is_valid().to_numpy(), ranks, np.nan)
    try:
        numbers = np.array([_moment(cell) if isinstance(cell, str) else cell for cell in cells], float)
    except ValueError:
        return None
    seconds = unix_seconds(numbers)
    if date_format == "unix":
        return seconds
    if date_format and (is_all_digits(date_format) or contradicts_iso(date_format)):
        return None
    is_usual = is_surely_unix(seconds)
    if np.count_nonzero(is_usual) == len(seconds):
        return seconds
    is_usual |= np.isnan(seconds)
    if not date_format:
        is_usual |= np.abs(numbers) < LEAST_COMPACT_DATE
    return seconds if is_usual.all() else None


def _moment(text: str) -> float:
    if not text:
        return math.nan
    if text.replace(".", "").isdigit():
        return float(text)
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _as_amounts(cells: Cells, column: str) -> list[float | None]:
    """As in a file, a column that mostly holds something else, such as `1.2 kg`, is not read."""
    if not _holds(cells, _NUMBERS):
        cells = _arrow(cells)
        cells = _as_numbers(cells) if pa.types.is_primitive(cells.type) else cells.to_pylist()
    numbers = list(map(_number, cells))
    unreadable = [
        cell for cell, number in zip(cells, numbers, strict=True) if abs(number or 0) >= MOST_WEIGHT
    ]
    if not unreadable:
        return numbers
    if is_stray(len(unreadable), len(numbers) - numbers.count(None)):
        raise ValueError(f"the {column} {str(unreadable[0])[:60]!r} is not a number")
    warnings.warn(
        f"the history's {column} column holds other things than numbers, so it is not read", stacklevel=2
    )
    return [None] * len(numbers)


def _number(cell: object) -> float | None:
    """A blank is None, and anything else that is no number is infinite."""
    if cell is None or (text := str(cell)).strip().lower() in BLANKS:
        return None
    try:
        return float(text)
    except ValueError:
        return math.inf
