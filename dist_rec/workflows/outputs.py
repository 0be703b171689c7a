"""Streaming an export to Parquet, so that it appears whole or not at all."""

import math
from collections.abc import Iterator
from itertools import chain, islice

import pyarrow as pa
import pyarrow.parquet as pq

from dist_rec.console import aligned
from dist_rec.errors import DistRecError
from dist_rec.manifest import claim, write_manifest
from dist_rec.storage import Location

_SHARD_ROWS = 10_000_000
_MARK = {b"dist_rec": b"export"}


def check_export_target(out: Location) -> None:
    """An earlier export may be replaced; nothing else may."""
    if out.name.endswith((".csv", ".tsv", ".json", ".jsonl", ".gz")):
        raise DistRecError(f"out={out}: exports are Parquet; give a .parquet file or a folder")
    if not _is_one_file(out):
        claim(out, "export")
    elif out.exists() and out.info().size:
        with out.reading() as stream:
            if not _MARK.items() <= (pq.read_schema(stream).metadata or {}).items():
                raise DistRecError(f"out={out} exists and is not an export; give another path")


def write_export(out: Location, schema: pa.Schema, blocks: Iterator[pa.Table]) -> int:
    """Write one file, or a folder of shards; return the number of rows."""
    if _is_one_file(out):
        return _write_file(out, schema, blocks, math.inf)
    with out.building() as staged:
        rows = [_write_file(staged / "part-00000.parquet", schema, blocks, _SHARD_ROWS)]
        for first in blocks:
            name = f"part-{len(rows):05d}.parquet"
            rows.append(_write_file(staged / name, schema, chain([first], blocks), _SHARD_ROWS))
        write_manifest(staged, "export", {"rows": sum(rows)})
    return sum(rows)


def preview(out: Location, rows: int = 10) -> str:
    """The first rows of an export."""
    with (out if _is_one_file(out) else out / "part-00000.parquet").reading() as stream:
        file = pq.ParquetFile(stream)
        first = [row for batch in islice(file.iter_batches(rows), 1) for row in batch.to_pylist()]
    cells = [
        [f"{value:.4f}" if isinstance(value, float) else value or "" for value in row.values()]
        for row in first
    ]
    return aligned([file.schema_arrow.names, *cells])


def _is_one_file(out: Location) -> bool:
    return out.name.endswith(".parquet") and not out.is_folder()


def _write_file(file: Location, schema: pa.Schema, blocks: Iterator[pa.Table], enough: float) -> int:
    rows = 0
    with file.writing() as stream, pq.ParquetWriter(stream, schema.with_metadata(_MARK)) as writer:
        for block in blocks:
            writer.write_table(block)
            rows += len(block)
            if rows >= enough:
                break
    return rows
