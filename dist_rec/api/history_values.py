"""Reading a history that a caller gives into a column of each kind."""

import math
import warnings
from collections.abc import Mapping
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.api.values import Rows, as_id, as_ids, as_table, history_columns
from dist_rec.core.errors import DistRecError, first_line
from dist_rec.data.interactions.baskets import NO_KEY, key_of
from dist_rec.data.interactions.events import MOST_WEIGHT, is_stray
from dist_rec.data.read.columns import BLANKS, ROW_CELLS, Columns
from dist_rec.data.read.time_units import (
    LEAST_COMPACT_DATE,
    contradicts_iso,
    is_all_digits,
    is_surely_unix,
    unix_seconds,
)
from dist_rec.models.bundle import Bundle

_HISTORY = Columns(("item_id",), ROW_CELLS)


def read_history(history: Rows, bundle: Bundle) -> tuple[list[str | None], dict[str, np.ndarray]]:
    """Return the rows' item ids, and their other columns by the names that `weighed_rows` takes."""
    if isinstance(history, Mapping) and isinstance(history.get("item_id"), str | int):
        history = [history]
    is_table = hasattr(history, "columns") or isinstance(history, Mapping)
    is_dicts = isinstance(history, list | tuple) and history and isinstance(history[0], Mapping)
    ids: list[str | None]
    if is_table or is_dicts:
        given = history_columns(as_table(history, "the history"), _HISTORY, bundle)
        if missing := _HISTORY.missing(given):
            raise DistRecError(f"the history has no column {missing}")
        for column in bundle.data["misfits"]:
            given.pop(column, None)
        ids = [as_id(name) for name in given["item_id"].to_pylist()]
    else:
        given = {}
        ids = list(as_ids(history))
    date_format = bundle.options["date_format"]
    no_numbers = np.full(len(ids), np.nan)
    no_texts = np.full(len(ids), None)
    no_keys = np.full(len(ids), NO_KEY, np.uint64)
    try:
        return ids, {
            "times": _as_seconds(given, date_format) if "timestamp" in given else no_numbers,
            "ratings": _as_numbers(given["rating"]) if "rating" in given else no_numbers,
            "weights": _as_amounts(given["weight"], "weight") if "weight" in given else no_numbers,
            "events": _as_texts(given["event"]) if "event" in given else no_texts,
            "texts": _as_texts(given["text"]) if "text" in given else no_texts,
            "quantities": _as_amounts(given["quantity"], "quantity") if "quantity" in given else no_numbers,
            "basket_keys": _as_keys(given["basket_id"]) if "basket_id" in given else no_keys,
            "session_keys": _as_keys(given["session_id"]) if "session_id" in given else no_keys,
        }
    except (pa.ArrowException, ValueError) as error:
        raise DistRecError(f"cannot read the history: {first_line(error)}") from error


def _as_numbers(column: pa.ChunkedArray) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy()


def _as_texts(column: pa.ChunkedArray) -> np.ndarray:
    return column.cast(pa.large_string()).to_numpy()


def _as_keys(ids: pa.ChunkedArray) -> np.ndarray:
    names = (as_id(cell) for cell in ids.to_pylist())
    keys = [key_of(name) if name and name.strip().lower() not in BLANKS else NO_KEY for name in names]
    return np.array(keys, np.uint64)


def _as_seconds(given: Mapping[str, pa.ChunkedArray], date_format: str | None) -> np.ndarray:
    """Return seconds since 1970, as a file's times are read."""
    times = given["timestamp"]
    if "time_of_day" not in given and (seconds := _usual_seconds(times, date_format)) is not None:
        return seconds
    # Imported only now: the usual times need no DuckDB.
    from dist_rec.data.read.time_cells import with_time_of_day
    from dist_rec.data.read.time_formats import column_seconds

    if pa.types.is_floating(times.type):  # which Arrow writes with an exponent
        times = pa.chunked_array([[str(cell) for cell in times.to_pylist()]], pa.string())
    cells = times.cast(pa.string())
    if "time_of_day" in given:
        cells = with_time_of_day(cells, given["time_of_day"].cast(pa.string()))
    return column_seconds(cells, date_format, "the history's timestamp")


def _usual_seconds(times: pa.ChunkedArray, date_format: str | None) -> np.ndarray | None:
    """Return None unless the times are plainly Unix or ISO. Values of another kind get their ranks."""
    if pa.types.is_timestamp(times.type) or pa.types.is_date(times.type):
        return _as_numbers(times.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6
    if isinstance(next(iter(times.drop_null().to_pylist()), None), str):
        try:
            numbers = np.array([_moment(text) if text else np.nan for text in times.to_pylist()])
        except ValueError:
            return None
    elif pa.types.is_null(times.type) or pa.types.is_integer(times.type) or pa.types.is_floating(times.type):
        numbers = _as_numbers(times)
    else:
        ranks = pc.rank(times, tiebreaker="dense").to_numpy()
        return np.where(times.is_valid().to_numpy(), ranks, np.nan)
    seconds = unix_seconds(numbers)
    if date_format == "unix":
        return seconds
    is_usual = np.isnan(seconds) | is_surely_unix(seconds)
    if not date_format:
        is_usual |= np.abs(numbers) < LEAST_COMPACT_DATE
    elif is_all_digits(date_format) or contradicts_iso(date_format):
        return None
    return seconds if is_usual.all() else None


def _moment(text: str) -> float:
    if text.replace(".", "").isdigit():
        return float(text)
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _as_amounts(cells: pa.ChunkedArray, column: str) -> np.ndarray:
    """As in a file, a column that mostly holds something else, such as `1.2 kg`, is not read."""
    if pa.types.is_primitive(cells.type):
        numbers = _as_numbers(cells)
    else:
        numbers = np.array([_number(cell) for cell in cells.to_pylist()], float)
    unreadable = np.abs(numbers) >= MOST_WEIGHT
    if not unreadable.any():
        return numbers
    if is_stray(unreadable.sum(), (~np.isnan(numbers)).sum()):
        raise ValueError(f"the {column} {str(cells[int(unreadable.argmax())])[:60]!r} is not a number")
    warnings.warn(
        f"the history's {column} column holds other things than numbers, so it is not read", stacklevel=2
    )
    return np.full(len(cells), np.nan)


def _number(cell: object) -> float:
    """A blank is NaN, and anything else that is no number is infinite."""
    if cell is None or str(cell).strip().lower() in BLANKS:
        return math.nan
    try:
        return float(str(cell))
    except ValueError:
        return math.inf
