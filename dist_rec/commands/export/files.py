"""An export's files: Parquet, CSV or JSON lines."""

from collections.abc import Iterable, Sequence
from functools import partial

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
    rows = 0
    with file.writing() as stream:
        if file.name.endswith(".jsonl"):
            for block in blocks:
                stream.write(_json_lines(block))
                rows += len(block)
            return rows
        is_csv = file.name.endswith(".csv")
        repeating = [name for name in schema.names if name != "score"]
        kind = pyarrow.csv.CSVWriter if is_csv else partial(pq.ParquetWriter, use_dictionary=repeating)
        if is_csv:
            schema = _for_csv(schema.empty_table(), guard).schema
        with kind(stream, schema) as writer:
            for block in blocks:
                writer.write_table(_for_csv(block, guard) if is_csv else block)
                rows += len(block)
            if not is_csv:  # a mark in the schema would pass to every file that is made from this one
                writer.add_key_value_metadata(EXPORT_MARK)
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
