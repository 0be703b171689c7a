"""What callers pass and get: ids, tables and results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.config import MOST_K
from dist_rec.console import aligned, first_rows
from dist_rec.errors import DistRecError

Id = str | int
Ids = Id | Iterable[Id]
Where = Mapping[str, Any]  # each column's value, values, or tests such as {"max": 6}
Show = str | Sequence[str]
Rows = Any  # a list of dicts, or a table that Arrow can take: its own, or a pandas or Polars DataFrame


@dataclass(frozen=True)
class Results:
    """Ranked lists, with the columns of an export."""

    table: pa.Table
    unknown: list[str] = field(default_factory=list)  # the ids asked about that the model does not know

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        rows = aligned([self.table.column_names, *first_rows([self.table], 20)])
        return f"{rows}\n[{len(self):,} rows, {len(self.unknown):,} unknown ids]"

    def to_list(self) -> list[dict[str, Any]]:
        return self.table.to_pylist()

    def to_pandas(self) -> Any:
        return self.table.to_pandas()


def as_id(value: Any) -> str | None:
    """As in a file: a whole number stands for its digits, and a missing value is no id."""
    if isinstance(value, str | Integral) and not isinstance(value, bool):
        return str(value)
    if value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and value != value):
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    raise DistRecError(f"an id must be text or an integer, not {str(value)[:60]}")


def as_ids(given: Ids) -> list[str]:
    if hasattr(given, "columns"):  # iterating a DataFrame would give its headers
        if (
            table := as_table(
                given.reset_index(drop=True) if hasattr(given, "reset_index") else given, "the ids"
            )
        ).num_columns != 1:
            raise DistRecError(f"give one column of ids, not a table of {table.column_names}")
        given = table[0]
    if isinstance(given, pa.Array | pa.ChunkedArray):
        given = given.to_pylist()
    values = [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else given
    return [name for name in map(as_id, values) if name is not None]


def as_mapping(given: Any, what: str) -> dict[str, Any]:
    """A dict or a pandas Series, by id."""
    if given is not None and (not hasattr(given, "items") or hasattr(given, "columns")):
        raise DistRecError(what)
    return {name: value for key, value in ({} if given is None else given).items() if (name := as_id(key))}


def as_table(rows: Rows, what: str) -> pa.Table:
    try:
        if not isinstance(rows, list | tuple):
            return pa.table(rows)
        keys = dict.fromkeys(key for row in rows for key in row.keys())  # noqa: SIM118 - a row may be no dict
        return pa.table({key: pa.array([row.get(key) for row in rows], from_pandas=True) for key in keys})
    except (pa.ArrowException, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DistRecError(f"cannot take {what} as a table: {error}") from error


def checked_k(k: int) -> int:
    if not (isinstance(k, Integral) and 1 <= k <= MOST_K):
        raise DistRecError(f"k={k}: must be a whole number from 1 to {MOST_K:,}")
    return int(k)


class Numbering:
    """From ids to their numbers."""

    def __init__(self, ids: pa.Array, noun: str) -> None:
        self.places: Mapping[str, int] = dict(zip(ids.to_pylist(), range(len(ids)), strict=True))
        self.noun = noun

    def one(self, given: Id) -> int:
        name = as_id(given) or ""
        if name not in self.places:
            raise DistRecError(f"the model does not know the {self.noun} {name!r}")
        return self.places[name]

    def known(self, given: Ids) -> np.ndarray:
        return np.array([self.places[name] for name in as_ids(given) if name in self.places], np.int64)

    def unknown(
        self, ids: Iterable[str], policy: str, policies: tuple[str, ...] = ("skip", "fail")
    ) -> list[str]:
        """The unknown ones among `ids`, unless the policy is to fail on them."""
        if policy not in policies:
            raise DistRecError(f"unknown={policy}: must be one of {', '.join(policies)}")
        strangers = [name for name in ids if name not in self.places]
        if strangers and policy == "fail":
            raise DistRecError(f"{len(strangers):,} {self.noun}s are unknown, such as {strangers[0]!r}")
        return strangers
