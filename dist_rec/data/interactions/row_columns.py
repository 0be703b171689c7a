"""The lists of the `users` table that a row may leave unsaid, and what they then hold."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, one_chunk

NEVER = 3  # in `replaced`: later than every split
NO_EVENT = -1


class RowColumn(NamedTuple):
    type: pa.DataType
    default: float | None = None  # None is null


ROW_COLUMNS = {
    "times": RowColumn(pa.float64()),
    "ratings": RowColumn(pa.float32()),
    "weights": RowColumn(pa.float32(), 1.0),
    "events": RowColumn(pa.int16()),
    "replaced": RowColumn(pa.int8(), NEVER),
}


def with_row_columns(users: pa.Table, names: Iterable[str] = ROW_COLUMNS) -> pa.Table:
    """The table, with the default in each of the named lists that it lacks."""
    for name in names:
        if name not in users.column_names:
            items, column = Ragged.from_arrow(users["items"]), ROW_COLUMNS[name]
            values = pa.repeat(pa.scalar(column.default, column.type), len(items.values))
            users = users.append_column(
                name, pa.ListArray.from_arrays(pa.array(items.offsets, pa.int32()), values)
            )
    return users


def row_values(users: pa.Table, name: str) -> np.ndarray:
    """One of these lists, joined over the users. Null becomes NaN, or `NO_EVENT`."""
    values = one_chunk(with_row_columns(users, [name])[name]).flatten()
    return (values.fill_null(NO_EVENT) if name == "events" else values).to_numpy(zero_copy_only=False)
