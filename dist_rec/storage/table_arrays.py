"""An Arrow table as the arrays of its buffers, which can be stored, mapped and patched like any others."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import one_chunk


def table_arrays(name: str, table: pa.Table, first_column: int = 0) -> dict[str, np.ndarray]:
    """Return the schema, and the columns from `first_column` on, under keys that begin with `name`."""
    arrays = {
        f"{name}.schema": np.frombuffer(table.schema.serialize(), np.uint8),
        f"{name}.rows": np.array(len(table)),
    }
    for number in range(first_column, table.num_columns):
        arrays |= _column_arrays(f"{name}.{number}", one_chunk(table[number]))
    return arrays


def _column_arrays(key: str, column: pa.Array) -> dict[str, np.ndarray]:
    column = pa.concat_arrays([column])  # its buffers then begin at its first row, and end at its last
    arrays = {}
    for number, buffer in enumerate(column.buffers()[: column.type.num_buffers]):
        if buffer is not None:
            # A patch spends 8 bytes on the number of each row, so the rows are no smaller than that.
            words = arrays[f"{key}.{number}"] = np.zeros(-(-buffer.size // 8), np.uint64)
            words.view(np.uint8)[: buffer.size] = np.frombuffer(buffer, np.uint8)
    if pa.types.is_nested(column.type):
        arrays[f"{key}.values.rows"] = np.array(len(column.values))  # of lists; no other kind is stored
        arrays |= _column_arrays(f"{key}.values", column.values)
    return arrays


def table_of(name: str, arrays: Mapping[str, np.ndarray], first: Iterable[pa.Array] = ()) -> pa.Table:
    """Undo `table_arrays` without copying. `first` has the columns that were left out, and may run longer."""
    schema = pa.ipc.read_schema(pa.py_buffer(arrays[f"{name}.schema"]))
    rows = int(arrays[f"{name}.rows"])
    columns = [column[:rows].cast(kind) for column, kind in zip(first, schema.types, strict=False)]
    for number in range(len(columns), len(schema)):
        columns.append(_column(f"{name}.{number}", arrays, schema.types[number], rows))
    return pa.Table.from_arrays(columns, schema=schema)


def _column(key: str, arrays: Mapping[str, np.ndarray], kind: pa.DataType, rows: int) -> pa.Array:
    keys = [f"{key}.{number}" for number in range(kind.num_buffers)]
    buffers = [pa.py_buffer(arrays[key]) if key in arrays else None for key in keys]
    children = None
    if pa.types.is_nested(kind):
        children = [_column(f"{key}.values", arrays, kind.value_type, int(arrays[f"{key}.values.rows"]))]
    return pa.Array.from_buffers(kind, rows, buffers, children=children)
