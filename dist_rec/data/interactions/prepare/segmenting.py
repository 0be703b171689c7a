"""Which users an update writes into its segment, and how it takes over the files of the earlier segments."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.prepare.shards import EARLIER_CHUNKS
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.interactions.segments import NEWEST_ROWS, MergedUsers, segments_of
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepare.texts import Untouched, count_tokens
from dist_rec.data.prepared import CHANGED_USERS, Prepared
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.migrate.tables import read_table
from dist_rec.storage.schemas import Segment
from dist_rec.storage.scratch import read_scratch, write_scratch
from dist_rec.storage.shards import Part, read_pieces, write_part
from dist_rec.storage.steps import Resources, Steps

IS_REWRITTEN = "user_id IN (FROM rewritten)"  # SQL
_GROWTH = 2  # a segment stays only if it is this many times as large as the one after it, so there are few


class TakenOver(NamedTuple):
    parts: list[Part]
    digests: list[str]
    segments: list[Segment]


def earlier_users(earlier: Prepared, number: int, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """Yield the blocks of one of the `user_ranges`."""
    users = earlier.shards("users")
    start, stop = (users.rows * end // len(user_ranges(earlier)) for end in (number, number + 1))
    return read_pieces(users.pieces(start, stop), columns)


def user_ranges(earlier: Prepared) -> range:
    """Return the numbers of the even shares in which the earlier users are read. None is empty."""
    users = earlier.shards("users")
    return range(min(len(users.parts), users.rows))


def note_stored_users(work: Workspace, all_train: bool) -> None:
    """From the table `stored`, make `numbered_users`, and `rewritten` of those who must be settled again."""
    work.run(
        """CREATE TABLE stored_users AS
        SELECT user_id, any_value(user) AS number, count(*) AS rows FROM stored GROUP BY user_id"""
    )
    work.run("CREATE TABLE numbered_users AS SELECT user_id, number FROM stored_users")
    work.run("CREATE TABLE rewritten (user_id VARCHAR); CREATE TABLE changed (user_id VARCHAR)")
    if all_train:
        work.run("INSERT INTO changed SELECT DISTINCT user_id FROM stored WHERE split > 0")
        work.run(
            """INSERT INTO rewritten SELECT DISTINCT any_value(user_id)
            FROM stored SEMI JOIN (FROM stored WHERE split > 0) USING (user, item)
            GROUP BY user, item HAVING min(split) < max(split)"""
        )


def choose_segment(work: Workspace, earlier: Prepared, is_new: str, rewrites_all: bool) -> int:
    """Add to `rewritten` the users of the new segment, and return how many earlier segments stay.

    Those are the users whose rows in `kept` have changed, and those of the segments that are too small to
    stay. `is_new` is SQL for a new row.
    """
    work.run(
        f"""INSERT INTO rewritten SELECT user_id FROM kept LEFT JOIN stored_users USING (user_id)
        GROUP BY user_id HAVING bool_or({is_new}) OR count(*) <> any_value(rows)"""
    )
    work.run("INSERT INTO changed FROM rewritten")
    rows = work.value(f"SELECT count(*) FROM kept WHERE {IS_REWRITTEN}")
    segments = [] if rewrites_all else list(segments_of(earlier.manifest))
    while rows and segments and segments[-1]["rows"] < _GROWTH * max(rows, earlier.options["shard_rows"] / 2):
        rows += segments.pop()["rows"]
    if len(segments) == 1 and segments[0]["rows"] <= earlier.options["shard_rows"]:
        segments = []
    if not segments:
        work.run("INSERT INTO rewritten SELECT user_id FROM stored_users")
    elif isinstance(users := earlier.shards("users"), MergedUsers):
        numbers, places = users.newest_rows
        work.append("compacted", pa.table({"number": numbers[places >= users.segment_starts[len(segments)]]}))
        work.run("INSERT INTO rewritten SELECT user_id FROM stored_users SEMI JOIN compacted USING (number)")
    work.run(f"UPDATE kept SET replaced = {NEVER}, weight = own_weight WHERE {IS_REWRITTEN}")
    return len(segments)


def write_moves(work: Workspace, staging: Staging) -> int:
    """Once the table `users` is made, note who has gone and who is rewritten. Return the latter's rows."""
    gone = "SELECT user_id, number FROM stored_users ANTI JOIN users USING (user_id) ORDER BY number"
    write_scratch(staging.file("gone", 0), work.table(gone))
    rewritten = f"SELECT user_id, users.user FROM users WHERE {IS_REWRITTEN} ORDER BY ALL"
    write_scratch(staging.file("rewritten", 0), work.table(rewritten))
    changed = "SELECT users.user FROM users WHERE user_id IN (FROM changed) ORDER BY ALL"
    (staging.result / f"{CHANGED_USERS}.parquet").write_table(work.table(changed))
    return work.value("SELECT count(*) FROM sharded WHERE shard NOT NULL")


def count_untouched(
    steps: Steps, staging: Staging, earlier: Prepared, kept: int, all_train: bool
) -> Untouched:
    """Count the words of the users who stay in the `kept` segments, from their stored word ids."""
    numbers = user_ranges(earlier)
    counts = steps.each("counting earlier words", partial(_count_words, staging, earlier, all_train), numbers)
    return Untouched(
        files=sum(segment["files"] for segment in segments_of(earlier.manifest)[:kept]),
        word_files=[EARLIER_CHUNKS + number for number in numbers],
        counts=counts,
    )


def _count_words(
    staging: Staging, earlier: Prepared, all_train: bool, number: int, resources: Resources
) -> dict[str, Any]:
    tokens = Ragged.empty(0)
    owners = np.zeros(0, np.int64)
    if earlier.sizes.words:
        users = pa.concat_tables(earlier_users(earlier, number, ["user_id", "splits", "replaced", "tokens"]))
        for name in "gone", "rewritten":
            ids = one_chunk(read_scratch(staging.file(name, 0))["user_id"]).cast(users["user_id"].type)
            users = users.filter(pc.invert(pc.is_in(users["user_id"], ids)))
        splits = Ragged.from_arrow(users["splits"])
        replaced = Ragged.from_arrow(users["replaced"]).values
        counted = np.flatnonzero(replaced == NEVER if all_train else (splits.values == 0) & (replaced > 0))
        tokens = Ragged.from_arrow(one_chunk(users["tokens"]).flatten().take(counted))
        owners = splits.owners[counted]
    return count_tokens(staging, EARLIER_CHUNKS + number, tokens, owners)


def take_over(steps: Steps, staging: Staging, earlier: Prepared, kept: int, all_train: bool) -> TakenOver:
    """Bring the files of the first `kept` segments into the new folder, and say where its users are."""
    segments = segments_of(earlier.manifest)[:kept]
    parts = earlier.shards("users").parts[: sum(segment["files"] for segment in segments)]
    files = steps.each(
        "taking over files", partial(_take_file, staging, earlier), [name for name, _ in parts]
    )
    starts = np.cumsum([0, *(part.rows for part in parts)])
    dropped = [start + row for start, file in zip(starts, files, strict=False) for row in file["dropped"]]
    index = _newest_rows(staging, earlier, starts[-1], np.array(dropped, np.int64))
    (staging.result / NEWEST_ROWS).write_table(index)
    segments = [segment | {"all_train": segment["all_train"] or all_train} for segment in segments]
    return TakenOver(
        [Part(name, rows - len(file["dropped"])) for (name, rows), file in zip(parts, files, strict=True)],
        [file["digest"] for file in files],
        segments,
    )


def _take_file(staging: Staging, earlier: Prepared, name: str, resources: Resources) -> dict[str, Any]:
    """A file is copied as it is, unless it holds a history of a user who is gone, even an outdated one."""
    source = earlier.folder / "users" / name
    target = staging.result / "users" / name
    is_gone = np.zeros(0, bool)
    if len(gone := one_chunk(read_scratch(staging.file("gone", 0))["user_id"])):
        ids = read_table(source, ["user_id"])[0]
        is_gone = pc.is_in(ids, gone.cast(ids.type)).to_numpy()
    if is_gone.any():
        write_part(target.parent, name, read_table(source).filter(~is_gone).combine_chunks())
    else:
        source.copy_to(target)
    return {"dropped": np.flatnonzero(is_gone).tolist(), "digest": target.digest()}


def _newest_rows(staging: Staging, earlier: Prepared, kept_rows: int, dropped: np.ndarray) -> pa.Table:
    """The files that are taken over had `kept_rows`, of which the numbered ones were `dropped`."""
    stored = earlier.shards("users")
    users, rows = stored.newest_rows if isinstance(stored, MergedUsers) else np.zeros((2, 0), np.int64)
    gone = read_scratch(staging.file("gone", 0))["number"].to_numpy()
    rewritten = np.sort(read_scratch(staging.file("rewritten", 0))["user"].to_numpy())
    renumbered = users - np.searchsorted(gone, users)
    stays = ~np.isin(users, gone) & ~np.isin(renumbered, rewritten)
    users = np.concatenate([renumbered[stays], rewritten])
    moved_up = rows - np.searchsorted(dropped, rows)
    rows = np.concatenate([moved_up[stays], kept_rows - len(dropped) + np.arange(len(rewritten))])
    order = np.argsort(users)
    return pa.table({"user": users[order].astype(np.int32), "row": rows[order].astype(np.int64)})
