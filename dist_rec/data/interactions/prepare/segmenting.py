"""Which users an update writes into its segment, and how it takes over the files of the earlier segments."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.prepare.reading import EARLIER_CHUNKS
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.interactions.segments import NEWEST_ROWS, MergedUsers, newest_of, segments_of
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepare.texts import Untouched, count_tokens
from dist_rec.data.prepared import Prepared
from dist_rec.storage.digests import digest
from dist_rec.storage.layers import add_layer, layer_files
from dist_rec.storage.migrate.tables import read_table
from dist_rec.storage.schemas import Segment
from dist_rec.storage.scratch import map_scratch, read_between, read_scratch
from dist_rec.storage.shards import Part, lookup_name, read_pieces, write_lookup, write_part
from dist_rec.storage.steps import Resources, Steps, read_each

_GROWTH = 2  # a segment stays only if it is this many times as large as the one after it, so there are few


class Rewritten(NamedTuple):
    kept_segments: int
    users: np.ndarray  # in order, by their earlier numbers. New users follow those
    rows: int  # at most


class TakenOver(NamedTuple):
    parts: list[Part]
    digests: list[str]
    segments: list[Segment]
    index_digest: str


def choose_segment(earlier: Prepared, changed: np.ndarray, rows: int, rewrites_all: bool) -> Rewritten:
    """The new segment has the `changed` users, who have `rows`, and those of too small segments."""
    segments = [] if rewrites_all else list(segments_of(earlier.manifest))
    while rows and segments and segments[-1]["rows"] < _GROWTH * max(rows, earlier.options["shard_rows"] / 2):
        rows += segments.pop()["rows"]
    if len(segments) == 1 and segments[0]["rows"] <= earlier.options["shard_rows"]:
        segments = []
    compacted: np.ndarray = np.zeros(0, np.int32)
    if not segments:
        compacted = np.arange(earlier.sizes.all_users)
    elif isinstance(users := earlier.shards("users"), MergedUsers):
        numbers, places = users.newest_rows
        compacted = numbers[places >= users.segment_starts[len(segments)]]
    return Rewritten(len(segments), np.union1d(changed, compacted).astype(np.int32), rows)


def _kept_parts(earlier: Prepared, kept: int) -> list[Part]:
    return earlier.shards("users").parts[
        : sum(segment["files"] for segment in segments_of(earlier.manifest)[:kept])
    ]


def untouched_texts(
    steps: Steps, staging: Staging, earlier: Prepared, kept: int, all_train: bool, counts_all: bool
) -> Untouched:
    """With `counts_all`, count the words of the users who stay in the `kept` segments."""
    files = len(_kept_parts(earlier, kept))
    if not (counts_all and earlier.sizes.words):
        return Untouched(files, [], [], uncounted=earlier.sizes.all_users)
    users = earlier.shards("users")
    shares = min(len(users.parts), users.rows)
    count = partial(_count_words, staging, earlier, all_train, shares)
    counts = steps.each("counting earlier words", count, range(shares))
    return Untouched(files, [EARLIER_CHUNKS + number for number in range(shares)], counts)


def _count_words(
    staging: Staging, earlier: Prepared, all_train: bool, shares: int, number: int, resources: Resources
) -> dict[str, Any]:
    table = earlier.shards("users")
    start, stop = (table.rows * end // shares for end in (number, number + 1))
    users = pa.concat_tables(read_pieces(table.pieces(start, stop), ["splits", "replaced", "tokens"]))
    rewritten = read_between(staging.file("rewritten", 0), "user", start, stop - 1)["user"].to_numpy()
    gone = read_scratch(staging.file("gone", 0))["user"].to_numpy()
    users = users.filter(~np.isin(np.arange(start, stop), np.append(rewritten, gone)))
    splits = Ragged.from_arrow(users["splits"])
    replaced = Ragged.from_arrow(users["replaced"]).values
    counted = np.flatnonzero(replaced == NEVER if all_train else (splits.values == 0) & (replaced > 0))
    tokens = Ragged.from_arrow(one_chunk(users["tokens"]).flatten().take(counted))
    return count_tokens(staging, EARLIER_CHUNKS + number, tokens, splits.owners[counted])


def take_over(
    steps: Steps, staging: Staging, earlier: Prepared, kept: int, all_train: bool, counts_all: bool
) -> TakenOver:
    """Bring the files of the first `kept` segments into the new folder, and say where its users are.

    Only with `counts_all` are they read, and can a user be gone.
    """
    parts = _kept_parts(earlier, kept)
    segments = [
        segment | {"all_train": segment["all_train"] or all_train}
        for segment in segments_of(earlier.manifest)[:kept]
    ]
    starts = np.cumsum([0, *(part.rows for part in parts)])
    rewritten = map_scratch(staging.file("rewritten", 0))["user"].to_numpy()
    if not counts_all:
        read_each(
            lambda file: _share(staging, earlier, file.name), [earlier.folder / name for name, _ in parts]
        )
        index = _index(rewritten, starts[-1] + np.arange(len(rewritten)))
        add_layer(layer_files(earlier.folder, NEWEST_ROWS), staging.result, NEWEST_ROWS, index, newest_of)
        return TakenOver(parts, [earlier.fingerprint], segments, digest(rewritten.tolist()))
    files = steps.each(
        "taking over files", partial(_take_file, staging, earlier), [name for name, _ in parts]
    )
    dropped = [start + row for start, file in zip(starts, files, strict=False) for row in file["dropped"]]
    index = _newest_rows(staging, earlier, rewritten, starts[-1], np.array(dropped, np.int64))
    (file := staging.result / f"{NEWEST_ROWS}.parquet").write_table(index)
    return TakenOver(
        [Part(name, rows - len(file["dropped"])) for (name, rows), file in zip(parts, files, strict=True)],
        [file["digest"] for file in files],
        segments,
        file.digest(),
    )


def _share(staging: Staging, earlier: Prepared, part: str) -> None:
    for name in {f"users/{part}", lookup_name(part)} & earlier.manifest["files"].keys():
        (earlier.folder / name).share_to(staging.result / name)


def _take_file(staging: Staging, earlier: Prepared, name: str, resources: Resources) -> dict[str, Any]:
    """A file is shared, unless it holds a history of a user who is gone, even an outdated one."""
    source = earlier.folder / "users" / name
    target = staging.result / "users" / name
    is_gone = np.zeros(0, bool)
    if len(gone := one_chunk(read_scratch(staging.file("gone", 0))["user_id"])):
        ids = read_table(source, ["user_id"])[0]
        is_gone = pc.is_in(ids, gone.cast(ids.type)).to_numpy()
    if is_gone.any():
        users = read_table(source).filter(~is_gone).combine_chunks()
        write_part(target.parent, name, users)
        if lookup_name(name) in earlier.manifest["files"]:
            write_lookup(target.parent, name, users, "items")
    else:
        _share(staging, earlier, name)
    return {"dropped": np.flatnonzero(is_gone).tolist(), "digest": target.digest()}


def _newest_rows(
    staging: Staging, earlier: Prepared, rewritten: np.ndarray, kept_rows: int, dropped: np.ndarray
) -> pa.Table:
    """The files that are taken over had `kept_rows`, of which the numbered ones were `dropped`."""
    stored = earlier.shards("users")
    users, rows = stored.newest_rows if isinstance(stored, MergedUsers) else np.zeros((2, 0), np.int64)
    gone = read_scratch(staging.file("gone", 0))["user"].to_numpy()
    rewritten = np.setdiff1d(rewritten, gone)
    stays = ~np.isin(users, gone)
    users = np.concatenate([users[stays], rewritten])
    moved_up = rows - np.searchsorted(dropped, rows)
    rows = np.concatenate([moved_up[stays], kept_rows - len(dropped) + np.arange(len(rewritten))])
    return newest_of(_index(users - np.searchsorted(gone, users), rows))


def _index(users: np.ndarray, rows: np.ndarray) -> pa.Table:
    return pa.table({"user": users.astype(np.int32), "row": rows.astype(np.int64)})
