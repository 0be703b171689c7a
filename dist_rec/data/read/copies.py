"""A user's file as a local one that DuckDB can read, which may take a copy."""

import codecs
import io
import mmap
import re
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dist_rec.config import ReadOptions
from dist_rec.data.read.failures import LONG_RECORD, LONG_ROW, MOST_LINE_BYTES, MOST_RECORD_BYTES
from dist_rec.data.read.other_formats import HEAD_BYTES, refuse_other_format

_MOST_DECIMAL_DIGITS = 38  # DuckDB reads a wider decimal as a floating-point number


class Readable(NamedTuple):
    path: str
    format: str  # parquet, json or delimited
    schema: pa.Schema | None = None  # of Parquet


def readable(path: str, options: ReadOptions, copy: Path) -> Readable | None:
    """None for an empty file. `copy` is where the file may be written again."""
    name, encoding = Path(path).name.lower(), options.encoding
    unpacked_name = re.sub(r"\.(gz|zst)$", "", name)
    suffix = Path(unpacked_name).suffix
    head = _head(path)
    # Warehouses export Parquet without an extension, or name it for the codec of its pages.
    if suffix in (".parquet", ".parq", ".pq") or head.startswith(b"PAR1\x15"):
        return _parquet(path, copy)
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    if name != unpacked_name:
        with pa.input_stream(path) as unpacked:
            head = unpacked.read(HEAD_BYTES)
    refuse_other_format(unpacked_name, head)
    if encoding or name != unpacked_name or _untidy(path, is_json):
        path = _plain_copy(path, encoding, is_json, copy)
        head = _head(path)
    if len(head) < HEAD_BYTES and head.strip() in (b"", b"[]"):
        return None
    return Readable(path, "json" if is_json or re.match(rb'[\s\[]*\{\s*"', head) else "delimited")


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(HEAD_BYTES)


def _parquet(path: str, copy: Path) -> Readable:
    with pq.ParquetFile(path) as file:
        schema = file.schema_arrow.remove_metadata()
        if not any(_is_wide(field.type) for field in schema):
            return Readable(path, "parquet", schema)
        schema = pa.schema(
            field.with_type(pa.string()) if _is_wide(field.type) else field for field in schema
        )
        with pq.ParquetWriter(copy, schema) as writer:
            for batch in file.iter_batches():
                columns = [_digits(column) if _is_wide(column.type) else column for column in batch.columns]
                writer.write_batch(pa.record_batch(columns, schema))
    return Readable(str(copy), "parquet", schema)


def _is_wide(kind: pa.DataType) -> bool:
    return pa.types.is_decimal(kind) and kind.precision > _MOST_DECIMAL_DIGITS


def _digits(decimals: pa.Array) -> pa.Array:
    """Without the zeros that pad them. Arrow writes zero itself as `0E-38`."""
    return pc.replace_substring_regex(
        decimals.cast(pa.string()), r"^(0)E-\d+$|\.0+$|(\.\d*[1-9])0+$", r"\1\2"
    )


def _untidy(path: str, is_json: bool) -> bool:
    """Whether DuckDB might stop at a byte-order mark, mixed line ends or a line of spaces."""
    if not Path(path).stat().st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if is_json:
            return content[:3] == codecs.BOM_UTF8
        return content.find(b"\r") >= 0 or re.search(rb"\n +\n", content) is not None


def _plain_copy(path: str, encoding: str | None, is_json: bool, copy: Path) -> str:
    """Unpacked, in UTF-8, and tidy. Unlike DuckDB, Arrow tests a gzip file's checksum."""
    # Without an encoding, bad bytes pass through, for DuckDB to say which line they are in.
    size, errors = (
        MOST_RECORD_BYTES if is_json else MOST_LINE_BYTES,
        "strict" if encoding else "surrogateescape",
    )
    with (
        io.TextIOWrapper(pa.input_stream(path), encoding or "utf-8-sig", errors) as text,
        copy.open("w", encoding="utf-8", errors=errors, newline="") as out,
    ):
        while block := text.read(size):
            if len(block) == size and ("}" if is_json else "\n") not in block:
                raise ValueError(LONG_RECORD if is_json else LONG_ROW)
            out.write(re.sub("\n +(?=\n)", "\n", block))
    return str(copy)
