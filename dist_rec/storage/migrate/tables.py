"""Columns that earlier releases did not store, each made from one that they did."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged
from dist_rec.storage.storage import Location, parquet_with


class AddedColumn(NamedTuple):
    source: str
    make: Callable[[pa.ChunkedArray], pa.Array | pa.ChunkedArray]


def _for_each_row(value: pa.Scalar, items: pa.ChunkedArray) -> pa.Array:
    rows = Ragged.from_arrow(items)
    return pa.ListArray.from_arrays(pa.array(rows.offsets, pa.int32()), pa.repeat(value, len(rows.values)))


def _baskets(times: pa.ChunkedArray) -> pa.Array:
    """Number each user's rows of one time, and the undated ones each by itself."""
    rows = Ragged.from_arrow(times)
    opens = np.ones(len(rows.values), bool)
    opens[1:] = rows.values[1:] != rows.values[:-1]
    counts = opens.cumsum()
    return rows.with_values(counts - counts[rows.offsets[rows.owners]]).to_arrow(pa.int32())


def _nulls(kind: pa.DataType) -> AddedColumn:
    return AddedColumn("items", partial(_for_each_row, pa.scalar(None, kind)))


def _as_weights(counts: pa.ChunkedArray) -> pa.ChunkedArray:
    return counts.cast(pa.float32())


# Format 1 reads as undated rows of weight 1, of which none is ever replaced.
_ROW_DEFAULTS = {
    "times": pa.scalar(None, pa.float64()),
    "ratings": pa.scalar(None, pa.float32()),
    "weights": pa.scalar(1.0, pa.float32()),
    "events": pa.scalar(None, pa.int16()),
    "replaced": pa.scalar(3, pa.int8()),
}
_USER_COLUMNS = {
    name: AddedColumn("items", partial(_for_each_row, value)) for name, value in _ROW_DEFAULTS.items()
}
# Format 2 has no ids of baskets or sessions, and no quantities.
_LOG_COLUMNS = {
    "baskets": AddedColumn("times", _baskets),
    "sessions": AddedColumn("times", _baskets),
    "quantities": _nulls(pa.float32()),
}
_PREPARED_LOG_COLUMNS = {
    "basket_keys": _nulls(pa.uint64()),
    "session_keys": _nulls(pa.uint64()),
    "own_times": _nulls(pa.float64()),
}
# It has these only in prepared data that stored its repeats.
_OWN_WEIGHTS = {"own_weights": AddedColumn("weights", lambda weights: weights)}
_ITEM_COLUMNS = {
    "train_weight": AddedColumn("train_positives", _as_weights),
    "all_weight": AddedColumn("all_positives", _as_weights),
    "train_recent_weight": AddedColumn("train_recent", _as_weights),
    "all_recent_weight": AddedColumn("all_recent", _as_weights),
}


def read_table(file: Location, columns: Sequence[str] | None = None, group: int | None = None) -> pa.Table:
    """Read a table of prepared data or of a model, or one of its row groups, with today's columns."""
    with file.reading() as stream:
        parquet = parquet_with(stream, None)
        stored = parquet.schema_arrow.names
        added = _added_columns(file, stored)
        wanted = [*stored, *added] if columns is None else list(columns)
        needed = list(wanted)
        for name in needed:  # a source may be an added column too
            if name in added:
                needed.append(added[name].source)
        read = [name for name in dict.fromkeys(needed) if name not in added]
        if missing := sorted(set(read).difference(stored)):
            raise ValueError(f"it has no column {missing[0]}")
        table = parquet.read(read) if group is None else parquet.read_row_group(group, read)
    for name, column in added.items():
        if name in needed:
            table = table.append_column(name, column.make(table[column.source]))
    return table.select(wanted) if added else table


def _added_columns(file: Location, stored: Sequence[str]) -> dict[str, AddedColumn]:
    """A format lacks the whole of a set of columns. A table that lacks only some of one is damaged."""
    sets: list[dict[str, AddedColumn]] = []
    if file.parent.name.startswith("users") and "items" in stored:
        sets = [_USER_COLUMNS, _OWN_WEIGHTS, _LOG_COLUMNS]
        if "texts" in stored:
            sets.append(_PREPARED_LOG_COLUMNS)
    elif file.name == "items.parquet" and "train_recent" in stored:
        sets = [_ITEM_COLUMNS]
    return {name: rule for added in sets if added.keys().isdisjoint(stored) for name, rule in added.items()}
