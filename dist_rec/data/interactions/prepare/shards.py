"""Reviews to the prepared folder: one row for each user."""

from collections.abc import Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import offsets_of, one_chunk
from dist_rec.data.interactions.baskets import NO_KEY, RowKeys, chronological, number_baskets
from dist_rec.data.interactions.histories import TRAIN
from dist_rec.data.interactions.prepare.plan import plan_reviews
from dist_rec.data.interactions.prepare.reading import EARLIER_CHUNKS, read_files
from dist_rec.data.interactions.prepare.user_index import is_large, with_user_index
from dist_rec.data.interactions.row_columns import ROW_COLUMNS, UPDATE_COLUMNS
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepare.texts import TextKind, Untouched, write_text_shards
from dist_rec.data.prepared import Sizes, typical
from dist_rec.data.text.tokens import load_kernel
from dist_rec.storage.scratch import pick_scratch, read_scratch
from dist_rec.storage.steps import Steps, ThisProcess
from dist_rec.storage.storage import Location

_MOST_USER_SHARE = 0.7  # a word that more users write says nothing about any of them
_VECTOR_DIM = 64
WITH_WORDS = "training reviews with a known word"  # in the report
REVIEW_WORDS = "known words in training reviews"
# Each list of the `users` table, with the column of a shard's rows that it is made of.
LISTS = {
    "items": "item",
    "liked": "liked",
    "splits": "split",
    **ROW_COLUMNS,
    **UPDATE_COLUMNS,
    "tokens": "tokens",
    "texts": "text",
    "sentences": "sentence",
}


def write_reviews(steps: Steps, staging: Staging, tables: Mapping[str, Sequence[Location]]) -> dict[str, Any]:
    """Write the folder's files and return the body of its manifest."""
    read = read_files(steps, staging, tables["reviews"])
    staging = replace(staging, options=read.options)
    with ThreadPoolExecutor(1) as spare:
        # Numba takes a second to load, and splitting the rows leaves a core idle about as long.
        if isinstance(steps.executor, ThisProcess) and "text" in read.headers.used and len(read.chunks) > 2:
            spare.submit(load_kernel)
        plan = plan_reviews(steps, staging, read)
    headers = {column: own for column, own in read.headers.used.items() if column not in plan["misfits"]}
    found = {"options": asdict(read.options), "headers": headers}
    body = write_users(steps, staging, plan, read.text_chunks)
    return with_user_index(steps, staging, body) | found | {"notes": read.notes + plan["notes"]}


def write_users(
    steps: Steps,
    staging: Staging,
    plan: dict[str, Any],
    text_chunks: Container[int],
    untouched: Untouched | None = None,
) -> dict[str, Any]:
    """Write the planned shards and the vocabulary, and return the body of the manifest."""
    rows = partial(_rows, plan["shards"], text_chunks)
    # A segment of less than a shard is read whole by the next update, which merges it.
    is_looked_up = is_large(plan) and len(plan["shards"]) > 1
    kind = TextKind("users", rows, _by_user, _MOST_USER_SHARE, _VECTOR_DIM, "items" if is_looked_up else None)
    text = write_text_shards(steps, staging, kind, len(plan["shards"]), untouched)
    sizes = Sizes(**plan["sizes"] | text.sizes, typical_reviews=typical(text.written))
    written = {WITH_WORDS: int(text.lengths[1:].sum())}
    written[REVIEW_WORDS] = int(text.lengths @ np.arange(len(text.lengths)))
    return plan | {
        "sizes": asdict(sizes),
        "shards": {"users": text.parts},
        "report": plan["report"] | written | text.report,
        "digests": text.digests,
        "common_words": text.common_words,
    }


def _rows(
    plans: Sequence[Sequence[str]], text_chunks: Container[int], staging: Staging, shard: int
) -> pa.Table:
    """A shard's planned rows, with their texts."""
    plan = pa.concat_tables(read_scratch(staging.folder / name) for name in plans[shard])
    if len(plans[shard]) > 1:
        plan = plan.sort_by("origin")
    origins = plan["origin"].to_numpy()
    texts = _texts(staging, text_chunks, origins)
    counts = (plan["split"].to_numpy() == TRAIN) & (plan["replaced"].to_numpy() > TRAIN)
    stored = ["user", "user_id", *(name for name in LISTS.values() if name in plan.column_names)]
    added = dict(zip(texts.column_names, texts.columns, strict=True))
    rows = pa.table(
        {name: plan[name] for name in stored} | added | {"document": plan["user"], "counts": counts}
    )
    # Among equal times, earlier rows keep their order and come first.
    earlier = (
        np.where(origins >> 32 >= EARLIER_CHUNKS, origins, np.iinfo(np.int64).max)
        if staging.earlier
        else None
    )
    keys = RowKeys(
        users=plan["user"].to_numpy(),
        times=plan["time"].to_numpy(),
        baskets=plan["basket_key"].fill_null(NO_KEY).to_numpy(),
        sessions=plan["session_key"].fill_null(NO_KEY).to_numpy(),
    )
    order = chronological(keys, plan["item"].to_numpy(), plan["precedence"].to_numpy(), earlier)
    baskets, sessions = number_baskets(keys.take(order))
    return rows.take(order).append_column("basket", [baskets]).append_column("session", [sessions])


def _texts(staging: Staging, text_chunks: Container[int], origins: np.ndarray) -> pa.Table:
    chunks, starts = np.unique(origins >> 32, return_index=True)
    blank = pa.table({"text": pa.nulls(len(origins), pa.large_string())})
    picked = [
        pick_scratch(staging.file("texts", chunk), rows)
        if chunk in text_chunks or chunk >= EARLIER_CHUNKS
        else None
        for chunk, rows in zip(chunks.tolist(), np.split(origins & 0xFFFFFFFF, starts[1:]), strict=True)
    ]
    if not any(picked):
        return blank
    lengths = np.diff(starts, append=len(origins))
    tables = (texts or blank[:length] for texts, length in zip(picked, lengths, strict=True))
    return pa.concat_tables(tables, promote_options="default")  # earlier rows bring their `sentence`


def _by_user(rows: pa.Table) -> pa.Table:
    offsets = offsets_of(np.unique(rows["user"].to_numpy(), return_counts=True)[1])
    lists = {name: column for name, column in LISTS.items() if column in rows.column_names}
    starts = pa.array(offsets, pa.int32())
    return pa.table(
        {name: one_chunk(rows[name].take(offsets[:-1])) for name in ("user", "user_id")}
        | {name: pa.ListArray.from_arrays(starts, one_chunk(rows[column])) for name, column in lists.items()}
    )
