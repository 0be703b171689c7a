"""What callers pass and get: ids, tables and results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import MOST_K
from dist_rec.core.console import aligned, first_rows
from dist_rec.core.errors import DistRecError
from dist_rec.data.id_index import IdIndex
from dist_rec.data.known_ids import KnownIds, Spellings, spelling_key
from dist_rec.recommend.rules import ListRules
from dist_rec.search.ranking import Ranking

Id = str | int
Ids = Id | Iterable[Id]
Where = Mapping[str, Any]  # each column's value, values, or tests such as {"max": 6}
Show = str | Sequence[str]
Rows = Any  # a list of dicts, or a table that Arrow can take: its own, or a pandas or Polars DataFrame

FEW_IDS = 2**16  # so many are quicker to find in a dict, which takes little time and memory to fill


class Results:
    """Ranked lists, with the columns of an export."""

    def __init__(self, columns: Mapping[str, Any], *unknown: Iterable[str]) -> None:
        """Each column is a NumPy or an Arrow array. `table` is made from them when it is first read."""
        self._columns = columns
        self.unknown = list(dict.fromkeys(chain(*unknown)))  # the given ids that the model does not know

    @classmethod
    def ranked(
        cls,
        owners: Mapping[str, Sequence[str | None]],
        header: str,
        ids: np.ndarray | IdIndex,
        found: Ranking,
        rules: ListRules,
        *unknown: Iterable[str],
    ) -> "Results":
        """`owners` has the leading columns, with an id for each list. The entries are numbers of `ids`."""
        offsets = found.items.offsets
        lengths = offsets[1:] - offsets[:-1]
        columns = {name: np.array(values, object).repeat(lengths) for name, values in owners.items()}
        columns[header] = ids[found.items.values]
        columns["rank"] = (np.arange(1, len(found.scores) + 1) - offsets[:-1].repeat(lengths)).astype(
            np.int32
        )
        columns["score"] = found.scores.astype(np.float32, copy=False)
        if rules.shown:
            columns |= rules.shown_of(found.items.values)
        return cls(columns, *unknown)

    @cached_property
    def table(self) -> pa.Table:
        columns = {
            name: pa.array(column, pa.string()) if getattr(column, "dtype", None) == "O" else column
            for name, column in self._columns.items()
        }
        return pa.table(columns)

    def __len__(self) -> int:
        return len(self._columns["rank"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Results) and self.table == other.table and self.unknown == other.unknown

    def __repr__(self) -> str:
        rows = aligned([self.table.column_names, *first_rows([self.table], 20)])
        return f"{rows}\n[{len(self):,} rows, {len(self.unknown):,} unknown ids]"

    def to_list(self) -> list[dict[str, Any]]:
        rows = zip(*[column.tolist() for column in self._columns.values()], strict=True)
        return [dict(zip(self._columns, row, strict=True)) for row in rows]

    def to_pandas(self) -> Any:
        return self.table.to_pandas()


def as_id(value: Any) -> str | None:
    """As in a file: a whole number stands for its digits, and a missing value is no id."""
    if type(value) is str:
        return value
    if isinstance(value, str | Integral) and not isinstance(value, bool):
        return str(value)
    if value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and value != value):
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    raise DistRecError(f"an id must be text or an integer, not {str(value)[:60]}")


def as_ids(given: Ids) -> list[str]:
    if type(given) is str:  # the commonest call, which the tests below would slow
        return [given]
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
    """As in a file, NaN is a missing value, and a column may mix text and numbers."""
    try:
        if isinstance(rows, list | tuple):
            keys = dict.fromkeys(key for row in rows for key in row.keys())  # noqa: SIM118 - a row may be no dict
            rows = {key: [row.get(key) for row in rows] for key in keys}
        if isinstance(rows, Mapping):
            rows = {key: _as_column(values) for key, values in rows.items()}
        elif hasattr(rows, "isetitem"):  # pandas, whose index Arrow keeps as a column
            rows = rows.copy(deep=False)
            for place, kind in enumerate(rows.dtypes):
                if kind.name in ("object", "category") and (texts := _mixed(rows.iloc[:, place])) is not None:
                    rows.isetitem(place, texts)
        table = pa.table(rows)
    except (pa.ArrowException, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DistRecError(f"cannot take {what} as a table: {error}") from error
    columns = [
        pc.if_else(pc.is_nan(column), None, column) if column.type in (pa.float32(), pa.float64()) else column
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names)


def _as_column(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    values = list(values) if isinstance(values, Iterator) else values
    texts = _mixed(values)
    return pa.array(values, from_pandas=True) if texts is None else pa.array(texts, pa.string())


def _mixed(values: Any) -> list[str | None] | None:
    """The values as text, if no one type holds them all."""
    try:
        pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return [_as_text(value) for value in values]
    return None


def _as_text(value: Any) -> str | None:
    try:
        return as_id(value)
    except DistRecError:
        return None if type(value).__name__ == "NaTType" else str(value)


def checked_k(k: int) -> int:
    if not (isinstance(k, Integral) and 1 <= k <= MOST_K):
        raise DistRecError(f"k={k}: must be a whole number from 1 to {MOST_K:,}")
    return int(k)


class Numbering:
    """From ids, in any spelling, to their numbers."""

    def __init__(self, ids: pa.Array | IdIndex, noun: str, later: IdIndex | None = None) -> None:
        """The users in `later` are numbered after the `ids`."""
        self.noun = noun
        self.names: np.ndarray | IdIndex
        self._places: dict[Any, int] | IdIndex
        self._known: Spellings
        if isinstance(ids, IdIndex) and len(ids) + len(later or ()) > FEW_IDS:
            self.names = self._places = self._known = ids if later is None else ids.followed_by(later)
            return
        texts = ids.texts if isinstance(ids, IdIndex) else ids
        if later is not None:
            texts = pa.concat_arrays([texts, later.texts.cast(texts.type)])
        self.names = names = texts.to_numpy(zero_copy_only=False)  # of objects, which the keys below share
        self._places = dict(zip(names, range(len(texts)), strict=True))
        self._known = KnownIds(texts, self._places, of_users=noun == "user")

    def __len__(self) -> int:
        return len(self._places)

    def find(self, name: str | None) -> int | None:
        """Return an id's number, or None if it is unknown."""
        number = self._places.get(name)
        if number is None and name is not None:
            return self._places.get(self._known.find(name, f"the {self.noun}"))
        return number

    def identity(self, name: str) -> int | str:
        """Return what all the spellings of an id share, whether it is known or not."""
        number = self.find(name)
        return spelling_key(name) if number is None else number

    def one(self, given: Id) -> int:
        name = as_id(given) or ""
        if (number := self.find(name)) is None:
            raise DistRecError(f"the model does not know the {self.noun} {name!r}")
        return number

    def known(self, given: Ids) -> np.ndarray:
        return self.split(given)[0]

    def distinct(self, given: Ids) -> np.ndarray:
        """Return each known id's number once, in the given order, however many spellings it came in."""
        return np.array(list(dict.fromkeys(self.known(given).tolist())), np.int64)

    def unknown(
        self, ids: Iterable[str], policy: str, policies: tuple[str, ...] = ("skip", "fail")
    ) -> list[str]:
        """The unknown ones among `ids`, unless the policy is to fail on them."""
        if policy not in policies:
            raise DistRecError(f"unknown={policy}: must be one of {', '.join(policies)}")
        return self.split(ids, policy)[1]

    def split(self, given: Ids, policy: str = "skip", key: str = "") -> tuple[np.ndarray, list[str]]:
        """Return the known ids' numbers, and the unknown ids. `key` is the argument that gave them."""
        found = [(name, self.find(name)) for name in as_ids(given)]
        strangers = list(dict.fromkeys(name for name, number in found if number is None))
        if strangers and policy == "fail":
            problem = f"{len(strangers):,} {self.noun}s are unknown, such as {strangers[0]!r}"
            raise DistRecError(f"{key}: {problem}" if key else problem)
        return np.array([number for _, number in found if number is not None], np.int64), strangers
