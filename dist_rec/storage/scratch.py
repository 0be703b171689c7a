"""Tables that one step of `prepare` or `export` leaves for the next, as Arrow files."""

import json
from bisect import bisect_left, bisect_right

import numpy as np
import pyarrow as pa

from dist_rec.storage.storage import Location

_BATCH_ROWS = 512
_SORTED_ROWS = 8192  # in a batch


def write_scratch(file: Location, table: pa.Table, for_picking: bool = False) -> None:
    write_batches(file, table.combine_chunks().to_reader(_BATCH_ROWS if for_picking else None))


def write_batches(file: Location, batches: pa.RecordBatchReader) -> None:
    options = pa.ipc.IpcWriteOptions(compression=None if file.is_local else "zstd")
    with file.writing() as stream, pa.ipc.new_file(stream, batches.schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)


def write_sorted(file: Location, table: pa.Table, by: str) -> None:
    """Write for `read_between` a table that is sorted by a column of whole numbers."""
    firsts = table[by].to_numpy()[::_SORTED_ROWS].tolist()
    table = table.combine_chunks().replace_schema_metadata({"firsts": json.dumps(firsts)})
    write_batches(file, table.to_reader(_SORTED_ROWS))


def read_between(file: Location, by: str, first: int, last: int) -> pa.Table:
    """Return the rows with a number from `first` to `last`. Only their batches are read."""
    with file.reading() as stream:
        reader = pa.ipc.open_file(stream)
        firsts = json.loads(reader.schema.metadata[b"firsts"])
        numbers = range(max(0, bisect_left(firsts, first) - 1), bisect_right(firsts, last))
        found = pa.Table.from_batches([reader.get_batch(number) for number in numbers], reader.schema)
    values = found[by].to_numpy()
    start = np.searchsorted(values, values.dtype.type(first))
    stop = np.searchsorted(values, values.dtype.type(last), "right")
    return found.slice(start, stop - start).replace_schema_metadata()


def map_scratch(file: Location) -> pa.Table:
    """Of a local file, only the columns that are used are ever read."""
    if not (file.is_local and file.exists()):
        return read_scratch(file)
    return pa.ipc.open_file(pa.memory_map(file.uri)).read_all()


def read_scratch(file: Location) -> pa.Table:
    with file.reading() as stream:
        return pa.ipc.open_file(stream).read_all()


def pick_scratch(file: Location, rows: np.ndarray) -> pa.Table:
    """The numbered rows of a table that was written `for_picking`. Only their batches are read."""
    batches, places = np.unique(rows // _BATCH_ROWS, return_inverse=True)
    with file.reading() as stream:
        reader = pa.ipc.open_file(stream)
        found = pa.Table.from_batches([reader.get_batch(number) for number in batches.tolist()])
    return found.take(places * _BATCH_ROWS + rows % _BATCH_ROWS)
