"""A table that is stored for looking up a few of its rows, at a cost that does not grow with it.

Parquet decodes a whole row group to give one row. Here the rows are sorted by their `key` and cut into small
blocks. Each block is one cell of an Arrow file: a compressed Arrow batch, with its length and checksum.
"""

import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_rec.storage.storage import Location

_BLOCK = pa.schema({"block": pa.large_binary()})
_CODEC = pa.Codec("zstd", 1)


def write_blocks(file: Location, table: pa.Table, keys: np.ndarray, blocks: np.ndarray) -> None:
    """`keys` and `blocks` ascend, and have a number for each row. The rows of a key must share a block."""
    keys = keys.astype(np.uint64)
    table = table.append_column("key", pa.array(keys)).combine_chunks()
    starts = np.unique(blocks, return_index=True)[1]
    with file.writing() as stream, pa.ipc.new_file(stream, _BLOCK) as writer:
        writer.write_batch(_packed(table.schema.serialize()))
        writer.write_batch(_packed(pa.py_buffer(keys[starts])))
        for batch in table.to_batches():  # one, or none
            for start, stop in pairwise([*starts.tolist(), len(table)]):
                writer.write_batch(_packed(batch.slice(start, stop - start).serialize()))


def look_up(file: Location, keys: np.ndarray, columns: Sequence[str]) -> pa.Table:
    """Return the rows that have one of the `keys`, in the order of their keys."""
    keys = keys.astype(np.uint64)
    with file.reading() as stream:
        reader = pa.ipc.open_file(stream)
        schema = pa.ipc.read_schema(_unpacked(reader.get_batch(0)))
        firsts = np.frombuffer(_unpacked(reader.get_batch(1)), np.uint64)
        numbers = np.unique(np.searchsorted(firsts, keys, "right"))
        batches = [
            pa.ipc.read_record_batch(_unpacked(reader.get_batch(1 + number)), schema)
            for number in numbers[numbers > 0].tolist()
        ]
    if not batches:
        return schema.empty_table().select(columns)
    names = [*columns, "key"]
    found = pa.concat_batches([batch.select(names) for batch in batches])
    return pa.table(found.take(np.flatnonzero(np.isin(found["key"].to_numpy(), keys)))).drop_columns("key")


def _packed(content: pa.Buffer) -> pa.RecordBatch:
    packed = content.size.to_bytes(8, "little") + _CODEC.compress(content, asbytes=True)
    cell = zlib.crc32(packed).to_bytes(4, "little") + packed
    return pa.RecordBatch.from_arrays([pa.array([cell], pa.large_binary())], schema=_BLOCK)


def _unpacked(batch: pa.RecordBatch) -> pa.Buffer:
    batch.validate(full=True)
    cell = memoryview(batch[0][0].as_buffer() or b"")
    if len(cell) < 12 or zlib.crc32(cell[4:]) != int.from_bytes(cell[:4], "little"):
        raise ValueError("a block of it is damaged")
    return _CODEC.decompress(cell[12:], int.from_bytes(cell[4:12], "little"))
