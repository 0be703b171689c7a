"""An export's files: Parquet, CSV or JSON lines."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dist_rec.core.errors import DistRecError
from dist_rec.storage.manifest import claim
from dist_rec.storage.outputs import EXPORT_MARK, is_export
from dist_rec.storage.storage import Location

FORMATS = ("parquet", "csv", "jsonl")
# What a spreadsheet would run. An apostrophe counts too, so that adding one can be undone.
_FORMULA, _NUMBER = r"^\s*[=+\-@]|^['\t\r]", r"^-\d+$"


def file_format(out: Location) -> str | None:
    """The format of an export to one file; None for a folder."""
    suffix = out.name.rpartition(".")[2].lower() if "." in out.name and not out.is_folder() else None
    if suffix in ("tsv", "json", "ndjson", "txt", "xlsx", "gz", "zst"):
        raise DistRecError(f"out={out}: give a .parquet, .csv or .jsonl file, or a folder")
    return suffix if suffix in FORMATS else None


def check_target(out: Location) -> None:
    """An earlier export may be replaced; nothing else may."""
    if not file_format(out):
        claim(out, "export")
    elif out.exists() and out.info().size and not is_export(out):
        raise DistRecError(
            f"out={out} exists and is not an export as dist_rec left it; delete it, or give another path"
        )


def write_lists(file: Location, schema: pa.Schema, blocks: Iterable[pa.Table], guard: bool = True) -> int:
    """Stream one file, in the format that its name ends in; return its rows."""
    with file.writing() as stream:
        if file.name.endswith(".jsonl"):
            return _write_behind(lambda block: stream.write(_json_lines(block)), blocks)
        if file.name.endswith(".csv"):
            with pyarrow.csv.CSVWriter(stream, _for_csv(schema.empty_table(), guard).schema) as writer:
                return _write_behind(lambda block: writer.write_table(_for_csv(block, guard)), blocks)
        repeating = [name for name in schema.names if name != "score"]
        with pq.ParquetWriter(stream, schema, use_dictionary=repeating) as writer:
            rows = _write_behind(writer.write_table, blocks)
            # A mark in the schema would pass to every file that is made from this one.
            writer.add_key_value_metadata(EXPORT_MARK)
    return rows


def _write_behind(write: Callable[[pa.Table], object], blocks: Iterable[pa.Table]) -> int:
    """A thread writes each block while this one makes the next. Return the rows."""
    rows = 0
    writing = None
    with ThreadPoolExecutor(1) as thread:
        for block in blocks:
            if writing:
                writing.result()
            writing = thread.submit(write, block)
            rows += len(block)
        if writing:
            writing.result()
    return rows


def join_parts(parts: Sequence[Location], file: Location, schema: pa.Schema) -> None:
    if file.name.endswith(".parquet"):
        write_lists(file, schema, (part.read_table() for part in parts))
        return
    with file.writing() as stream:
        for number, part in enumerate(parts):
            content = part.read_bytes()
            stream.write(content.partition(b"\n")[2] if number and file.name.endswith(".csv") else content)


def _for_csv(block: pa.Table, guard: bool) -> pa.Table:
    """A list becomes `a|b`. Headers are guarded too, since a catalogue's are its owner's."""
    columns = [pc.binary_join(c, "|") if pa.types.is_list(c.type) else c for c in block.columns]
    if not guard:
        return pa.table(columns, block.column_names)
    columns = [_guarded(c) if c.type in (pa.string(), pa.large_string()) else c for c in columns]
    return pa.table(columns, _guarded(pa.array(block.column_names)).to_pylist())


def _guarded(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    risky = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def _json_lines(block: pa.Table) -> bytes:
    import duckdb

    with duckdb.connect() as db:
        # No header ends in a space, so none is taken for the table.
        lines = db.register("block ", block).execute('SELECT to_json("block ") FROM "block "').fetchall()
    return "".join(f"{line}\n" for (line,) in lines).encode()
