"""`where`: which items of the catalogue meet a user's conditions. Values are only ever compared."""

import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import DistRecError, nearest
from dist_rec.core.time_limit import check_time_limit
from dist_rec.data.catalogue.categories import category_key, is_slip, spelling_may_count
from dist_rec.data.catalogue.prices import why_not_numbers
from dist_rec.data.catalogue.table import Catalogue, one_spelling

_TESTS = ("min", "max", "not")
_COMPARED = 2000  # values that a mistyped one is compared with, since each comparison is slow
_COMPARED_LETTERS = 20_000  # a long value is compared with fewer
_MOST_SLIPS = 10  # absent values of one condition that are compared so
_DAY_SECONDS = 86_400


def matching(catalogue: Catalogue, where: Mapping[str, Any]) -> tuple[np.ndarray, list[str]]:
    """Whether each item meets every condition, and a warning for each value that no item has."""
    kept = None
    warnings = []
    for key, column, test, given in _conditions(catalogue, where):
        check_time_limit()
        if test in ("min", "max"):
            found = _within(catalogue, key, column, test, given)
        else:
            values = as_values(key, given)
            found, absent = _having(catalogue, key, column, values, any_spelling=test == "not")
            if test == "not":
                _refuse_slips(catalogue, key, column, absent, values)
                np.logical_not(found, out=found)
            if absent:
                others = f" (nor {len(absent) - 1:,} more of the values)" if len(absent) > 1 else ""
                problem = f"{key}: no item has the value {_short(absent[0])}{others}"
                problem += _nearest_value(catalogue, key, column, absent[0])
                if test != "not" and not found.any():
                    raise DistRecError(problem)
                warnings.append(problem)
        kept = found if kept is None else np.logical_and(kept, found, out=kept)
    return np.ones(len(catalogue), bool) if kept is None else kept, warnings


def _conditions(catalogue: Catalogue, where: Mapping[str, Any]) -> Iterator[tuple[str, str, str | None, Any]]:
    """Each one's key, column, test and value. `{"abv": {"max": 6}}` and `{"abv.max": 6}` are the same."""
    for name, given in where.items():
        name = str(name)
        head, _, tail = name.rpartition(".")
        tests = given if isinstance(given, Mapping) else {None: given}
        if head and not isinstance(given, Mapping) and not catalogue.has(name):
            name = head
            tests = {tail: given}
        column = catalogue.find(name, f"where.{name}")
        for test, value in tests.items():
            key = f"where.{name}" if test is None else f"where.{name}.{test}"
            if test not in (None, *_TESTS):
                raise DistRecError(f"{key}: a column's tests are {', '.join(_TESTS)}")
            yield key, column, test, value


def as_values(key: str, given: Any) -> list[Any]:
    if given is None:
        raise DistRecError(f"{key}: give a value; [None] stands for a missing one")
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return given.to_pylist()
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def _within(catalogue: Catalogue, key: str, column: str, test: str, given: Any) -> np.ndarray:
    """Both bounds are inclusive, and a missing value is within neither."""
    if (kind := catalogue.kinds[column]) not in ("number", "date"):
        why = _why_not_ordered(catalogue, column)
        raise DistRecError(f"{key} needs numbers or dates, and {column} was read as {kind}{why}")
    first, last = span_of(key, kind, given)
    return catalogue.numbers(column) >= first if test == "min" else catalogue.numbers(column) <= last


def _having(
    catalogue: Catalogue, key: str, column: str, values: list[Any], any_spelling: bool
) -> tuple[np.ndarray, list[Any]]:
    """Return whether each item has one of the values, and the values that none has.

    Without `any_spelling`, a value such as `mW` means only itself if the catalogue has it.
    """
    groups, distinct = catalogue.groups(column)
    present = [value for value in values if value is not None]
    found = np.zeros(len(catalogue), bool)
    if (kind := catalogue.kinds[column]) in ("number", "date"):
        order = catalogue.ascending(column)
        spans = np.array([span_of(key, kind, value) for value in present]).reshape(-1, 2)
        starts = np.searchsorted(catalogue.numbers(column), spans[:, 0], "left", order)
        stops = np.searchsorted(catalogue.numbers(column), spans[:, 1], "right", order)
        known = stops > starts
        for start, stop in set(zip(starts, stops, strict=True)):
            found[order[start:stop]] = True
    else:
        wanted: set[int] = set()
        known = np.zeros(len(present), bool)
        for place, value in enumerate(present):
            text = as_text(key, value).encode(errors="replace").decode()
            fitting = catalogue.spellings(column, text)
            if len(fitting) > 1 and not any_spelling and spelling_may_count(column, text):
                exact = one_spelling(pa.array([text]))[0].as_py()
                fitting = [number for number in fitting if distinct[number].as_py() == exact] or fitting
            wanted.update(fitting)
            known[place] = bool(fitting)
        for group in wanted:
            found[catalogue.members(column)[group]] = True
    if len(present) < len(values):
        found |= groups.lengths == 0
    return found, [value for value, is_known in zip(present, known, strict=True) if not is_known]


def _refuse_slips(catalogue: Catalogue, key: str, column: str, absent: list[Any], values: list[Any]) -> None:
    """Stop if a value of `not` that no item has looks like a slip for one that it then lets through.

    Any other absent value is right, as `recalled` is while nothing has been recalled.
    """
    if not absent or catalogue.kinds[column] in ("number", "date"):
        return
    distinct = catalogue.groups(column)[1].cast(pa.large_string())
    is_truth = pa.types.is_boolean(catalogue.column(column).type)
    barred = {category_key(as_text(key, value)) for value in values if value is not None}
    for value in absent[:_MOST_SLIPS]:
        text = category_key(as_text(key, value).encode(errors="replace").decode())
        if is_truth and text not in ("true", "false"):
            raise DistRecError(f"{key}: {_short(value)} is neither true nor false")
        alike = distinct.filter(pc.starts_with(distinct, text[:1], ignore_case=True))
        alike = alike.filter(pc.less_equal(pc.abs(pc.subtract(pc.utf8_length(alike), len(text))), 3))
        for other in alike[:_COMPARED].to_pylist():
            if (theirs := category_key(other)) not in barred and is_slip(text, theirs):
                raise DistRecError(
                    f"{key}: no item has the value {_short(value)}, and some have {_short(other)}; "
                    "spell it so, or leave it out"
                )


def as_text(key: str, value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float):
        raise DistRecError(f"{key}: {_short(value)} is neither text nor a number")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def span_of(key: str, kind: str, value: Any) -> tuple[float, float]:
    """The first and last number that a value stands for. A date without a time is its whole day, in UTC."""
    try:
        if kind == "number":
            if math.isnan(number := float(value)):
                raise ValueError
            return number, number
        text = value.isoformat() if isinstance(value, date) else str(value).strip()
        moment = datetime.fromisoformat(text)
        first = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return first, math.nextafter(first + _DAY_SECONDS, first) if len(text) <= len("2024-01-31") else first
    except (TypeError, ValueError, OverflowError):
        expected = "a number" if kind == "number" else "a date such as 2024-01-31"
        raise DistRecError(f"{key}: {_short(value)} is not {expected}") from None


def _nearest_value(catalogue: Catalogue, key: str, column: str, value: Any) -> str:
    distinct = catalogue.groups(column)[1]
    kind = catalogue.kinds[column]
    if not len(distinct):
        return ""
    if kind in ("number", "date"):
        distances = np.abs(catalogue.numbers(column) - span_of(key, kind, value)[0])
        return f"; the nearest is {catalogue.column(column)[int(np.nanargmin(distances))]}"
    text = as_text(key, value)[:100].encode(errors="replace").decode()
    known = distinct.cast(pa.large_string())
    for part in text, text[:3], text[-3:]:  # `IPA` is nearer to `India Pale Ale (IPA)` than to `Pils`
        holding = known.filter(pc.match_substring(known, part, ignore_case=True))
        if len(holding) and (part == text or len(known) > _COMPARED):
            known = holding
            break
    most = min(_COMPARED, _COMPARED_LETTERS // max(1, len(text)))
    candidates = {other[:100].casefold(): other for other in known[:most].to_pylist()}
    return f"; the nearest is {_short(candidates[nearest(text.casefold(), candidates)])}"


def _why_not_ordered(catalogue: Catalogue, column: str) -> str:
    """Return the end of a message: what kept the column from being numbers or dates."""
    cells = catalogue.groups(column)[1].cast(pa.large_string())
    if why := why_not_numbers(cells):
        return f", since {why}"
    odd = cells.filter(
        pc.invert(pc.match_substring_regex(cells, r"^-?(0|[1-9]\d*)(\.\d+)?$|^\d{4}-\d\d-\d\d"))
    )
    example = f", since it holds {_short(odd[0].as_py())}" if len(odd) else ""
    return f"{example}; decimal= and date_format= say how its file writes them"


def _short(value: Any) -> str:
    return repr(value[:100]) if isinstance(value, str) else str(value)[:100]
