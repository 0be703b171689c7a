"""Tables that one step of `prepare` or `export` leaves for the next, as Arrow files."""

import numpy as np
import pyarrow as pa

from dist_rec.storage.storage import Location

_BATCH_ROWS = 512


def write_scratch(file: Location, table: pa.Table, for_picking: bool = False) -> None:
    options = pa.ipc.IpcWriteOptions(compression=None if file.is_local else "zstd")
    with file.writing() as stream, pa.ipc.new_file(stream, table.schema, options=options) as writer:
        writer.write_table(table.combine_chunks(), _BATCH_ROWS if for_picking else None)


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
