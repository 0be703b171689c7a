"""The first step for reviews: files to chunks of typed rows, with the text set apart.

Cleaning and splitting need no text. A chunk is sorted by its users' hashes, as the partitions and the shards
will be, so that each later finds its rows side by side in every chunk.
"""

import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import FIVE_STAR_THRESHOLD, DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.core.threads import ahead
from dist_rec.data.interactions.events import MOST_WEIGHT
from dist_rec.data.interactions.histories import SPLITS
from dist_rec.data.interactions.prepare import verdicts
from dist_rec.data.interactions.prepare.basket_ids import with_keys
from dist_rec.data.interactions.prepare.cell_formats import CellReader, Settled, settle
from dist_rec.data.interactions.prepare.choosing import choose_columns
from dist_rec.data.interactions.prepare.verdicts import Scale
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.cells import as_number, filled
from dist_rec.data.read.choice import Decision
from dist_rec.data.read.columns import REVIEWS, Columns
from dist_rec.data.read.files import file_groups, split_name
from dist_rec.data.read.headers import Headers, Misfit
from dist_rec.data.read.row_groups import RowGroups, in_row_groups
from dist_rec.data.read.samples import Sample, sample_of
from dist_rec.data.read.scans import Scan
from dist_rec.data.read.tables import Loaded, Reader
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.scratch import read_scratch, write_scratch, write_sorted
from dist_rec.storage.steps import Resources, Steps, discard, read_each
from dist_rec.storage.storage import Location

USER_HASH = "md5_number_lower(user_id)"  # SQL
_CHUNK_BYTES = 2**26
_HUGE_BYTES = 2**26  # of a file that several workers share
_PIECE_BYTES = 2**24
EARLIER_CHUNKS = 2**30  # where the numbers of the chunks that hold the rows of `Staging.earlier` begin


@dataclass(frozen=True)
class Read:
    """What reading the files found."""

    chunks: list[int]
    text_chunks: frozenset[int]  # those that have any text
    rows: int
    files: dict[Location, Headers]
    headers: Headers  # of all files together
    options: DataOptions  # with `positive_above` and `date_format` settled
    notes: list[str]  # for every use of the data to print


class _Part(NamedTuple):
    reader: Reader
    scan: Scan
    split: str | None  # that its files are named for


def read_files(steps: Steps, staging: Staging, files: Sequence[Location]) -> Read:
    """Write the chunks.

    Which header is what follows from the samples of all groups of files. To unpack each file once, a group is
    read by what its own sample shows, and again only if the others' show more.
    """
    groups = _groups(files)
    tasks = list(enumerate(groups))
    read_group = partial(_read_group, staging, len(groups))
    results = steps.each("reading files", partial(read_group, None, None), tasks)

    def read_again(label: str, settled: Settled | None, is_outdated: Callable[[Any], bool]) -> None:
        if again := [task for task in tasks if is_outdated(results[task[0]])]:
            repeated = steps.each(label, partial(read_group, decision, settled), again)
            for (number, _), result in zip(again, repeated, strict=True):
                results[number] = result

    if len(groups) <= 1:
        decision = Decision(**results[0]["decision"]) if results else Decision()
    else:
        samples = [Sample.from_table(read_scratch(staging.file("samples", number))) for number, _ in tasks]
        with workspace() as work:
            decision = choose_columns(work, Sample.joined(samples), staging)
        read_again("reading files again", None, lambda result: not decision.reads_as(result.get("decision")))
    blocks = [block for result in results for block in result["blocks"]]
    settled = settle(blocks, staging.options, is_update=staging.earlier is not None)
    read_again("reading files in their format", settled, lambda result: settled.changes(result["blocks"]))
    waiting = [chunk["number"] for result in results for chunk in result["chunks"] if chunk["waits"]]
    steps.each("sorting rows", partial(_sort_chunk, staging), waiting)
    discard(staging.folder / "unsorted")
    read = _gathered(files, results, decision, replace(staging.options, date_format=settled.date_format))
    return replace(read, notes=read.notes + settled.notes)


def _groups(files: Sequence[Location]) -> list[list[Location]]:
    """A huge file is the last of its group. If it is Parquet, its later pieces are groups of their own."""
    groups = []
    whole = file_groups(files)
    for group, info in zip(
        whole, read_each(lambda file: file.info(), [own[-1] for own in whole]), strict=True
    ):
        is_huge = info.size > _HUGE_BYTES
        first, *later = in_row_groups(group[-1], -(-info.size // _PIECE_BYTES)) if is_huge else group[-1:]
        groups += [[*group[:-1], first], *([piece] for piece in later)]
    return groups


def _gathered(
    files: Sequence[Location], results: list[dict[str, Any]], decision: Decision, options: DataOptions
) -> Read:
    everyones = Headers(reasons=decision.reasons)
    by_uri: dict[str, Headers] = {}
    scales: dict[str, list[Scale]] = {}
    for scan in (scan for result in results for scan in result["scans"]):
        headers = Headers(**scan["headers"])
        headers.reasons = decision.reasons
        everyones.add(headers)
        by_uri |= dict.fromkeys(scan["files"], headers)
        for scale in scan["scales"]:
            scales.setdefault(headers.used["rating"][0], []).append(Scale(*scale))
    notes = everyones.notes("interaction")
    above = FIVE_STAR_THRESHOLD if options.positive_above is None else options.positive_above
    if scales:
        overall = Scale.covering(chain(*scales.values()))
        above = verdicts.threshold(next(iter(scales)), overall, options)
        for header in everyones.guessed:
            if header in scales:
                verdicts.check_guess(header, Scale.covering(scales[header]), above, options)
        notes.append(f"ratings run {overall}, and those above {above:g} are likes")
    chunks = [chunk for result in results for chunk in result["chunks"]]
    return Read(
        chunks=[chunk["number"] for chunk in chunks],
        text_chunks=frozenset(chunk["number"] for chunk in chunks if chunk["has_text"]),
        rows=sum(chunk["rows"] for chunk in chunks),
        files={file: by_uri.get(file.uri, Headers()) for file in files},
        headers=everyones,
        options=replace(options, positive_above=above),
        notes=notes,
    )


def _read_group(
    staging: Staging,
    groups: int,
    decision: Decision | None,
    settled: Settled | None,
    task: tuple[int, list[Location]],
    resources: Resources,
) -> dict[str, Any]:
    """Read one of the `groups`; return its decision, its chunks' numbers and what its scans found."""
    number, files = task
    # One worker must parse a huge file that cannot be cut, but it leaves hashing and sorting to all.
    is_huge = not isinstance(files[-1], RowGroups) and files[-1].info().size > _HUGE_BYTES
    is_final = groups == 1 or decision is not None
    cells = CellReader(staging.options, staging.earlier is not None, settled)
    with ExitStack() as stack:
        parts = _parts(stack, files, cells.options, resources.threads)
        work = stack.enter_context(workspace())  # on this thread, while another reads on
        if decision is None:
            sample = Sample.joined([sample_of(part.reader.work, part.scan, groups) for part in parts])
            if not is_final:
                write_scratch(staging.file("samples", number), sample.as_table())
        try:
            decision = decision or choose_columns(work, sample, staging)
            scans: list[dict[str, Any]] = []
            chunks = []
            tables = _typed_chunks(parts, decision.columns(REVIEWS), cells, scans)
            stack.enter_context(closing(tables))
            ready = stack.enter_context(closing(ahead(tables, 1)))
            for chunk, rows in enumerate(ready, number * (EARLIER_CHUNKS // groups)):
                if is_huge:
                    write_scratch(staging.file("unsorted", chunk), rows)
                else:
                    _write_chunk(work, staging, chunk, rows)
                has_text = rows["text"].null_count < len(rows)
                chunks.append({"number": chunk, "rows": len(rows), "has_text": has_text, "waits": is_huge})
        except DistRecError as error:
            if not is_final:
                return {}  # the other groups' cells may settle it
            if isinstance(error, Misfit):
                raise error.as_stop() from error
            raise
    return {"decision": asdict(decision), "chunks": chunks, "scans": scans, "blocks": cells.blocks}


def _parts(stack: ExitStack, files: Sequence[Location], options: DataOptions, threads: int) -> list[_Part]:
    """The files of each split get a workspace, in which their unpacked copies last until `stack` closes."""
    named: dict[str | None, list[Location]] = {}
    for file in files:
        named.setdefault(split_name(file), []).append(file)
    parts = []
    for split, own in named.items():
        reader = Reader(stack.enter_context(workspace(threads)), options)
        parts += [_Part(reader, scan, split) for scan in reader.scans(own, REVIEWS)]
    return parts


def _typed_chunks(
    parts: Sequence[_Part], columns: Columns, cells: CellReader, scans: list[dict[str, Any]]
) -> Generator[pa.Table, None, None]:
    """Adds to `scans` the files, headers and scales of each scan."""
    held: list[pa.Table] = []
    for reader, scan, split in parts:
        scales = []
        with reader.blocks(scan, columns) as (headers, blocks):
            for block, rows in blocks:
                typed = typed_rows(block, headers, split, cells.options)
                typed = typed.add_column(3, "time", cells.seconds(block, rows, headers, scan.delimiter))
                if scale := Scale.of(typed):
                    scales.append(scale)
                for column in "text", "basket_id", "session_id":
                    typed = typed.append_column(column, rows[column])
                held.append(typed.append_column("file", _files_of(block, rows["rowid"].to_numpy())))
                if sum(table.nbytes for table in held) >= _CHUNK_BYTES:
                    yield pa.concat_tables(held)
                    held.clear()
        uris = [file.uri for file in scan.files.values()]
        scans.append({"files": uris, "headers": asdict(headers), "scales": scales})
    if held:
        yield pa.concat_tables(held)


def _files_of(block: Loaded, rowids: np.ndarray) -> pa.Array:
    """Return for each row a number that names its file."""
    ends = np.cumsum([rows for _, rows in block.files])
    places = np.searchsorted(ends, rowids, "right")
    names = [
        zlib.crc32(file.uri.encode(errors="replace")) for file, _ in block.files[places[0] : places[-1] + 1]
    ]
    return pa.array(np.array(names, np.uint32)[places - places[0]])


def _with_hashes(work: Workspace, rows: pa.Table, options: DataOptions) -> pa.Table:
    """MD5 is slow, so each user's is worked out once."""
    users = one_chunk(rows["user_id"]).dictionary_encode()
    work.db.register("users", pa.table({"user_id": users.dictionary}))
    work.db.register("pairs", rows.select(["user_id", "item_id"]))
    hashes = one_chunk(work.table(f"SELECT {USER_HASH} FROM users")[0]).take(users.indices)
    if hashes.null_count:  # the rows of nobody may be most, and must not fill one partition
        hashes = pc.coalesce(
            hashes, np.random.default_rng(0).integers(2**64, size=len(rows), dtype=np.uint64)
        )
    rows = rows.append_column("user_hash", hashes)
    rows = rows.append_column("draw", work.table(f"SELECT {draw(options.split_seed)} FROM pairs")[0])
    return with_keys(work, rows)


def _sort_chunk(staging: Staging, number: int, resources: Resources) -> None:
    with workspace(resources.threads) as work:
        _write_chunk(work, staging, number, read_scratch(staging.file("unsorted", number)))


def _write_chunk(work: Workspace, staging: Staging, number: int, rows: pa.Table) -> None:
    rows = _with_hashes(work, rows, staging.options)
    rows = rows.take(np.argsort(rows["user_hash"].to_numpy()))
    if rows["text"].null_count < len(rows):
        write_scratch(staging.file("texts", number), rows.select(["text"]), for_picking=True)
    rows = rows.drop_columns("text").append_column("origin", pa.array(np.arange(len(rows)) + (number << 32)))
    write_sorted(staging.file("rows", number), rows, "user_hash")


def typed_rows(block: Loaded, headers: Headers, named: str | None, options: DataOptions) -> pa.Table:
    split = str(SPLITS.get(named or "", "NULL"))
    if reads_split := "split" in headers.used and options.reads_split_column:
        codes = {**SPLITS, "val": 1, "validation": 1, "dev": 1}
        cases = " ".join(f"WHEN '{name}' THEN {code}" for name, code in codes.items())
        split = f"(CASE lower(trim(split)) {cases} END)"
    rating = as_number("rating")
    if options.unrated is not None:
        rating = f"nullif({rating}, {options.unrated!r})"
    cells = {
        "rating": rating,
        "weight": _amount("weight"),
        "quantity": _amount("quantity"),
    }
    # Parsing costs time even where there is nothing to parse.
    cells = {column: sql if column in headers.used else "NULL::DOUBLE" for column, sql in cells.items()}
    typed = block.work.table(
        f"""SELECT coalesce(user_id, anonymous_id) AS user_id, item_id, anonymous_id,
               {cells["rating"]} AS rating,
               {split}::TINYINT AS split, nullif(trim(event), '') AS event, {cells["weight"]} AS weight,
               ({cells["quantity"]})::FLOAT AS quantity, hash(text) AS text_hash
        FROM {block.name}"""
    )
    # A cell that could not be read became null, as a blank one did.
    if reads_split and typed["split"].null_count:
        block.refuse(
            "split", f"user_id || item_id NOT NULL AND {split} IS NULL", "is not train, valid or test"
        )
    if "rating" in headers.used and typed["rating"].null_count:
        block.number("rating")
    for column in "weight", "quantity":
        if column in headers.used and pc.any(pc.is_nan(typed[column])).as_py():
            block.refuse(column, f"isnan({_amount(column)})", "is not a number")
    return typed


def _amount(column: str) -> str:
    """SQL for a weight or a quantity. It is NaN where a cell is filled with something else."""
    return f"""CASE WHEN {filled(column)} THEN
        coalesce([n FOR n IN [{as_number(column)}] IF abs(n) < {MOST_WEIGHT}][1], 'NaN'::DOUBLE) END"""


def draw(seed: int) -> str:
    """SQL for the hash of a user and item, which settles ties between pairs."""
    return f"md5_number_lower(concat_ws(chr(31), '{seed}', user_id, item_id))"
