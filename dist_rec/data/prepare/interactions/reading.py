"""The first step for reviews: files to chunks of typed rows, with the text set apart.

Cleaning and splitting need every row at once, but no text. A chunk is sorted by its users' hashes, as
the shards will be, so that a shard later finds its texts side by side in each chunk.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.config import DataOptions
from dist_rec.data.histories import SPLITS
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.columns import REVIEWS
from dist_rec.data.read.files import split_name
from dist_rec.data.read.tables import Loaded, Reader, as_number, filled
from dist_rec.data.read.workspace import literal, workspace
from dist_rec.errors import DistRecError
from dist_rec.io.scratch import write_scratch
from dist_rec.io.steps import Resources
from dist_rec.io.storage import Location
from dist_rec.threads import ahead

_CHUNK_BYTES = 2**27
_TASK_BYTES = 2**26  # of files, which may be compressed
_CHUNKS_OF_A_TASK = 2**16
# NaN where a cell is filled with something else.
_WEIGHT = f"""CASE WHEN {filled("weight")} THEN
    CASE WHEN abs({as_number("weight")}) < 1e30 THEN {as_number("weight")} ELSE 'NaN'::DOUBLE END END"""


def file_groups(files: Sequence[Location]) -> list[list[Location]]:
    """The files that each task reads. Small ones go together, so that chunks are few."""
    groups: list[list[Location]] = []
    size = _TASK_BYTES
    for file in files:
        if size >= _TASK_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.info().size
    return groups


def read_reviews(staging: Staging, task: tuple[int, list[Location]], resources: Resources) -> dict[str, Any]:
    """Returns the numbers of the chunks written, and what columns each file had."""
    chunks: list[int] = []
    files = []

    def typed_chunks(reader: Reader) -> Generator[pa.Table, None, None]:
        held: list[pa.Table] = []
        for file in task[1]:
            with reader.blocks(file, REVIEWS) as (headers, blocks):
                for block, rows in blocks:
                    typed = _typed(block, "split" in headers.present, split_name(file), staging.options)
                    held.append(typed.append_column("text", rows["text"]))
                    if sum(table.nbytes for table in held) >= _CHUNK_BYTES:
                        yield pa.concat_tables(held)
                        held.clear()
            files.append(asdict(headers))
        if held:
            yield pa.concat_tables(held)

    with (
        workspace(resources.threads) as work,
        closing(typed_chunks(Reader(work, staging.options))) as tables,
        closing(ahead(tables, 1)) as ready,
    ):
        for number, rows in enumerate(ready, task[0] * _CHUNKS_OF_A_TASK):
            _write_chunk(staging, number, rows)
            chunks.append(number)
    return {"chunks": chunks, "files": files}


def _write_chunk(staging: Staging, number: int, rows: pa.Table) -> None:
    rows = rows.take(np.argsort(rows["user_hash"].fill_null(0).to_numpy()))
    write_scratch(staging.file("texts", number), rows.select(["text"]), for_picking=True)
    origins = pa.array(np.arange(len(rows)) + (number << 32))
    write_scratch(staging.file("rows", number), rows.drop_columns("text").append_column("origin", origins))


def _typed(block: Loaded, has_split: bool, named: str | None, options: DataOptions) -> pa.Table:
    split = str(SPLITS.get(named or "", "NULL"))
    if has_split and options.split_by in ("auto", "column"):
        codes = {**SPLITS, "val": 1, "validation": 1, "dev": 1}
        cases = " ".join(f"WHEN '{name}' THEN {code}" for name, code in codes.items())
        split = f"(CASE lower(trim(split)) {cases} END)"
        block.refuse(
            "split", f"user_id || item_id NOT NULL AND {split} IS NULL", "is not train, valid or test"
        )
    rating, (seconds, problem) = as_number("rating"), _seconds(options)
    typed = block.work.table(
        f"""SELECT user_id, item_id, {rating} AS rating, {seconds} AS time, {split}::TINYINT AS split,
               nullif(trim(event), '') AS event, {_WEIGHT} AS weight,
               hash(text) AS text_hash, md5_number_lower(user_id) AS user_hash,
               md5_number_lower(concat_ws(chr(31), '{options.split_seed}', user_id, item_id)) AS draw
        FROM {block.name}"""
    )
    # A cell that could not be read became null, as a blank one did.
    if typed["rating"].null_count:
        block.number("rating")
    if "weight" in options.columns:
        block.refuse("weight", f"isnan({_WEIGHT})", "is not a number")
    if typed["time"].null_count:
        block.refuse("timestamp", f"{filled('timestamp')} AND {seconds} IS NULL", problem)
    return typed


def _seconds(options: DataOptions) -> tuple[str, str]:
    """SQL for the time in seconds, and the complaint where that fails."""
    if form := options.date_format:
        if "%" not in form:
            raise DistRecError(f"date_format={form}: write it with codes, such as %d/%m/%Y")
        return f"epoch(try_strptime(trim(timestamp), {literal(form)}))", f"does not fit date_format={form}"
    # A number's size tells its unit: 1e11 seconds is the year 5138.
    scaled = "n / CASE WHEN n < 1e11 THEN 1 WHEN n < 1e14 THEN 1e3 WHEN n < 1e17 THEN 1e6 ELSE 1e9 END"
    iso = r"CASE WHEN timestamp ~ '\s*\d{4}\D.*' THEN epoch(try_cast(timestamp AS TIMESTAMPTZ)) END"
    problem = "is neither Unix time nor an ISO date; say what it is with date_format=, such as %d/%m/%Y"
    return f"coalesce([{scaled} FOR n IN [{as_number('timestamp')}]][1], {iso})", problem
