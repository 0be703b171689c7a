"""Columns that earlier releases did not store, each made from one that they did."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from dist_rec.core.ragged import Ragged
from dist_rec.storage.storage import Location, parquet_with


class AddedColumn(NamedTuple):
    source: str
    make: Callable[[pa.ChunkedArray], pa.Array | pa.ChunkedArray]


def _for_each_row(value: pa.Scalar, items: pa.ChunkedArray) -> pa.Array:
    rows = Ragged.from_arrow(items)
    return pa.ListArray.from_arrays(pa.array(rows.offsets, pa.int32()), pa.repeat(value, len(rows.values)))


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
        added = {
            name: column
            for name, column in _added_columns(file, stored).items()
            if columns is None or name in columns
        }
        wanted = [*stored, *added] if columns is None else list(columns)
        read = list(dict.fromkeys(added[name].source if name in added else name for name in wanted))
        if missing := sorted(set(read).difference(stored)):
            raise ValueError(f"it has no column {missing[0]}")
        table = parquet.read(read) if group is None else parquet.read_row_group(group, read)
    for name, column in added.items():
        table = table.append_column(name, column.make(table[column.source]))
    return table.select(wanted) if added else table


def _added_columns(file: Location, stored: Sequence[str]) -> dict[str, AddedColumn]:
    """Format 1 lacks all of them. A table that lacks only some is damaged."""
    added: dict[str, AddedColumn] = {}
    if file.parent.name == "users" and "items" in stored:
        added = _USER_COLUMNS
    elif file.name == "items.parquet" and "train_recent" in stored:
        added = _ITEM_COLUMNS
    return added if added.keys().isdisjoint(stored) else {}
