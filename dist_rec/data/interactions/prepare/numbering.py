"""From the clean rows in the table `kept` to numbered users and items, and each shard's list of rows."""

from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.histories import TRAIN
from dist_rec.data.interactions.row_columns import NEVER, ROW_COLUMNS, UPDATE_COLUMNS
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.scratch import map_scratch, write_scratch
from dist_rec.storage.storage import is_draft

# The users whom the next update may have to look at, as it makes training rows of all the earlier ones.
HELD_OUT_USERS = "held_out_users"
_MADE_LATER = "basket", "session", "own_time"
_PLANNED = ", ".join(
    ["user", "user_id", "item", "origin", "liked", "split", "precedence"]
    + [name for name in (ROW_COLUMNS | UPDATE_COLUMNS).values() if name not in _MADE_LATER]
    + ["CASE WHEN basket_key NOT NULL THEN own_time END AS own_time"]
)


def held_out_users(table: str, only_spanning: bool = False) -> str:
    """SQL for the users with held-out rows: their `rows`, and whether one item of theirs `spans` splits."""
    spanning = f"""SELECT user FROM {table}
        SEMI JOIN (FROM {table} WHERE replaced < {NEVER}) USING (user, item)
        GROUP BY user, item HAVING min(split) < max(split)"""
    chosen = spanning if only_spanning else f"SELECT user FROM {table} WHERE split > {TRAIN}"
    return f"""SELECT user, count(*) AS rows, user IN ({spanning}) AS spans FROM {table}
        WHERE user IN ({chosen}) GROUP BY user"""


def number_and_plan(rows: Partitions, staging: Staging, item_ids: pa.ChunkedArray) -> list[list[str]]:
    """Write the plans, and return the files of each shard's.

    Users go in hash order, so any range of them is a random sample. Those with no training row come last,
    where training never reaches them.
    """
    users = f"""SELECT user_id, any_value(user_hash) AS user_hash, count(*) AS rows,
        (min(split) > {TRAIN})::INT AS section FROM kept GROUP BY user_id"""
    items = pa.table({"item_id": item_ids, "item": np.arange(len(item_ids), dtype=np.int32)})
    write_scratch(staging.file("items", 0), items)
    parts = rows.each(partial(_number_and_plan, staging, users, _starts(rows, users)))
    (staging.result / f"{HELD_OUT_USERS}.parquet").write_table(pa.concat_tables(parts).sort_by("user"))
    return _plan_files(staging)


def plan_rewritten(rows: Partitions, staging: Staging) -> list[list[str]]:
    """Do the same for the rows that are marked `is_rewritten`, whose users and items have their numbers."""
    users = "SELECT user, count(*) AS rows, 0 AS section FROM kept WHERE is_rewritten GROUP BY user"
    rows.each(partial(_plan_rewritten, staging, users, _starts(rows, users)))
    return _plan_files(staging)


def _starts(rows: Partitions, users: str) -> np.ndarray:
    """Return [sections, partitions, 2]: the users and the rows that come before each one's."""
    sizes = np.zeros((2, rows.count, 2), np.int64)
    for part, found in enumerate(rows.each(partial(_section_sizes, users))):
        for section, *size in zip(*found.to_pydict().values(), strict=True):
            sizes[section, part] = size
    return sizes.reshape(-1, 2).cumsum(0).reshape(sizes.shape) - sizes


def _section_sizes(users: str, work: Workspace, part: int) -> pa.Table:
    return work.table(f"SELECT section, count(*), sum(rows)::BIGINT FROM ({users}) GROUP BY section")


def _placed(users: str, order: str, starts: np.ndarray, shard_rows: int) -> str:
    """SQL that gives one partition's users their `place` among all, and their `shard`."""
    first_user, first_row = (f"{firsts.tolist()}[section + 1]" for firsts in starts.T)
    return f"""SELECT *, ({first_user} + row_number() OVER in_order - 1)::INT AS place,
               (({first_row} + sum(rows) OVER in_order - rows) // {shard_rows})::INT AS shard
        FROM ({users}) WINDOW in_order AS (PARTITION BY section ORDER BY {order} ROWS UNBOUNDED PRECEDING)"""


def _number_and_plan(
    staging: Staging, users: str, starts: np.ndarray, work: Workspace, part: int
) -> pa.Table:
    placed = _placed(users, "user_hash, user_id", starts[:, part], staging.options.shard_rows)
    work.run(f"CREATE TABLE users AS SELECT user_id, place AS user, shard FROM ({placed})")
    # A join would index all the items, of which a partition may have few.
    items = map_scratch(staging.file("items", 0))
    own = one_chunk(work.table("SELECT DISTINCT item_id FROM kept")[0])
    work.append("items", items.filter(pc.is_in(items["item_id"], own)))
    _write_plans(work, staging, part, "kept JOIN users USING (user_id) JOIN items USING (item_id)")
    return work.table(held_out_users("sharded", only_spanning=True))


def _plan_rewritten(staging: Staging, users: str, starts: np.ndarray, work: Workspace, part: int) -> pa.Table:
    placed = _placed(users, "user", starts[:, part], staging.options.shard_rows)
    _write_plans(work, staging, part, f"kept JOIN (SELECT user, shard FROM ({placed})) USING (user)")
    return pa.table({})


def _write_plans(work: Workspace, staging: Staging, part: int, source: str) -> None:
    work.run(f"CREATE TABLE sharded AS SELECT shard, {_PLANNED} FROM {source} ORDER BY shard, origin")
    for shard in work.table("SELECT DISTINCT shard FROM sharded")[0].to_pylist():
        plan = work.table("SELECT * EXCLUDE shard FROM sharded WHERE shard = ?", shard)
        write_scratch(staging.folder / f"plans/{shard:09d}-{part:05d}.arrow", plan)


def _plan_files(staging: Staging) -> list[list[str]]:
    """A shard's users may lie in several partitions."""
    names = [f"plans/{name}" for name in (staging.folder / "plans").listing() if not is_draft(name)]
    return [list(own) for _, own in groupby(names, lambda name: name.partition("-")[0])]
