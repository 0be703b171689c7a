"""The step that joins new rows to earlier ones, and removes some. It runs on one worker, and sees no text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.config import DataOptions
from dist_rec.data.erasures import Erasures
from dist_rec.data.events import is_like
from dist_rec.data.histories import TEST, TRAIN, VALID
from dist_rec.data.prepare.interactions.merging import merge_repeats
from dist_rec.data.prepare.interactions.numbering import write_plans
from dist_rec.data.prepare.interactions.plan import keep_rows, require_positives
from dist_rec.data.prepare.interactions.reading import USER_HASH, draw
from dist_rec.data.prepare.interactions.removal import ERASED_AGAIN, REMOVED_ROWS, drop_erased, remove_rows
from dist_rec.data.prepare.interactions.shards import EARLIER_CHUNKS
from dist_rec.data.prepare.interactions.splits import split_dates
from dist_rec.data.prepare.interactions.weights import weigh
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.spellings import ADVICE, match_known
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.data.row_columns import NEVER
from dist_rec.io.scratch import read_scratch
from dist_rec.io.steps import Resources
from dist_rec.io.storage import Location

_SAME_ROW = "user_id", "item_id", "time", "rating", "own_weight", "liked", "event"
_IS_NEW = f"origin < {EARLIER_CHUNKS << 32}"  # SQL
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 20, 1000  # users
ADDED = "added"  # the table of the rows that are new
NEW_ROWS = "new rows"  # in the report


@dataclass(frozen=True)
class Changes:
    """What an update does to the data, beside adding rows."""

    reading: DataOptions | None = None  # of the new files, if they are not read as the earlier ones were
    removed_users: Sequence[Location] = ()  # files of ids whose rows go, the new ones too
    removed_items: Sequence[Location] = ()
    # If so, the earlier held-out rows join the training rows, and a few users' new rows validate.
    validates_anew: bool = False
    force: bool = False  # whether to take new rows that fail the checks against the earlier ones
    erased: Erasures = field(default_factory=Erasures)  # whose rows go, the new ones too


def plan_joined(
    staging: Staging,
    earlier: Prepared,
    chunks: Sequence[int],
    split: int,
    changes: Changes,
    resources: Resources,
) -> dict[str, Any]:
    options, events = staging.options, earlier.manifest.get("events", [])
    with workspace(resources.threads) as work:
        for part in range(len(earlier.manifest["shards"]["users"])):
            work.append("stored", read_scratch(staging.file("rows", EARLIER_CHUNKS + part)))
        _keep_earlier(work, earlier, options, changes.validates_anew)
        report = drop_erased(work, changes.erased, "old", REMOVED_ROWS)
        notes: list[str] = []
        if chunks:
            for number in chunks:
                work.append("raw", read_scratch(staging.file("rows", number)))
            events, _, notes = weigh(work, options, events)
            read = work.value("SELECT count(*) FROM raw")
            kept = keep_rows(work, options, "user_id NOT NULL AND item_id NOT NULL", str(split))
            report |= {"rows read": read, "dropped: no user or item id, or weight 0": read - kept}
            report |= drop_erased(work, changes.erased, "kept", ERASED_AGAIN)
            notes += _match_spellings(work, options.numeric_ids)
            report["dropped: in the data already"] = _join(work)
        else:
            work.run("ALTER TABLE old RENAME TO kept")
        report |= remove_rows(
            work, earlier, changes.reading, changes.removed_users, changes.removed_items, notes
        )
        _drop_unneeded_numbers(work, earlier)
        report["repeats merged, among old and new rows"] = merge_repeats(work, options.repeats, events)
        report[NEW_ROWS] = work.value(f"SELECT count(*) FROM kept WHERE {_IS_NEW}")
        if changes.validates_anew:
            _hold_out_new_rows(work)
        new_rows = (
            f"SELECT user_id, item_id, liked FROM kept WHERE {_IS_NEW} ORDER BY user_hash, item_id, liked"
        )
        (staging.result / f"{ADDED}.parquet").write_table(work.table(new_rows))
        require_positives(work, options)
        found = {
            "test_rows_are_later": earlier.test_rows_are_later and not _has_rows_after_test(work),
            "split_dates": split_dates(work)
            if earlier.manifest.get("split_dates") and not changes.validates_anew
            else {},
            "events": events,
            "notes": notes,
        }
        return found | write_plans(work, staging, report)


def _keep_earlier(work: Workspace, earlier: Prepared, options: DataOptions, all_train: bool) -> None:
    """Turn `stored` into `old`, which has the columns of `kept`, and note the ids' numbers."""
    work.run("CREATE TABLE numbered_users AS SELECT DISTINCT user_id, user AS number FROM stored")
    ids = earlier.catalogue().table[0]
    work.append("numbered_items", pa.table({"item_id": ids, "number": np.arange(len(ids), dtype=np.int32)}))
    likes = [code for code, event in enumerate(earlier.manifest.get("events", [])) if is_like(event["name"])]
    work.run(
        f"""CREATE TABLE old AS
        SELECT origin, user_id, item_id, {USER_HASH} AS user_hash, {draw(options)} AS draw,
               rating, time, event, liked, {f"{TRAIN}::TINYINT" if all_train else "split"} AS split,
               rating NOT NULL OR NOT liked OR coalesce(event IN ?::SMALLINT[], false) AS verdict,
               own_weight, own_weight AS weight, {NEVER}::TINYINT AS replaced, 0 AS precedence,
               (stored.replaced <= stored.split)::UBIGINT AS tie
        FROM stored JOIN numbered_items ON item = number""",
        likes,
    )
    work.run("DROP TABLE stored")


def _match_spellings(work: Workspace, respell: bool) -> list[str]:
    """Under `numeric_ids`, reading has given all ids one spelling already."""
    if respell:
        return []
    found = (
        match_known(work, "kept", f"{of}_id", f"SELECT {of}_id FROM numbered_{of}s", False)
        for of in ("user", "item")
    )
    return [
        f"warning: {warning.removesuffix(ADVICE)}they count as different ids" for warning in found if warning
    ]


def _drop_unneeded_numbers(work: Workspace, earlier: Prepared) -> None:
    """Items that only the catalogue lists are numbered after the others.

    Their numbers last only if they join the others, as far as the last number that is needed: a new item's
    comes after them all.
    """
    sql = "SELECT max(coalesce(number, ?)) FROM kept LEFT JOIN numbered_items USING (item_id)"
    last = max(work.value(sql, 2**31 - 1) or 0, earlier.sizes.items - 1)
    work.run("DELETE FROM numbered_items WHERE number > ?", last)


def _join(work: Workspace) -> int:
    """Put the rows of `old` among the new ones in `kept`; return how many new ones they had already."""
    same = ", ".join(_SAME_ROW)
    is_equal = " AND ".join(f"kept.{name} IS NOT DISTINCT FROM old.{name}" for name in _SAME_ROW)
    # Without times, the verdict that was given later stands, unless the earlier one is given again.
    work.run(
        f"""DELETE FROM old WHERE verdict AND time IS NULL
        AND (user_id, item_id) IN (SELECT (user_id, item_id) FROM kept WHERE verdict AND time IS NULL)
        AND NOT EXISTS (FROM kept WHERE {is_equal})"""
    )
    # Equal rows may be real repeats, so a row's third copy is new unless the data has three.
    copies = f"SELECT origin, ({same}) AS row, row_number() OVER (PARTITION BY {same} ORDER BY tie) AS copy"
    known = work.value(
        f"""DELETE FROM kept WHERE origin IN (
            SELECT origin FROM ({copies} FROM kept)
            SEMI JOIN ({copies} FROM old WHERE draw IN (SELECT draw FROM kept)) USING (row, copy))"""
    )
    work.run(
        """UPDATE kept SET split = last
        FROM (SELECT user_id, item_id, max(split) AS last FROM old WHERE split > 0 GROUP BY ALL) AS held
        WHERE kept.user_id = held.user_id AND kept.item_id = held.item_id AND split < last"""
    )
    work.run("UPDATE kept SET tie = tie | 2")  # so that no new row displaces its earlier equal
    work.run("INSERT INTO kept BY NAME FROM old")
    work.run("DROP TABLE old")
    return known


def _hold_out_new_rows(work: Workspace) -> None:
    """Those of a tenth of the earlier users who like something new. Repeats of a user and item stay."""
    work.run(
        f"""CREATE TABLE askable AS
        SELECT origin, user_id, liked, draw FROM kept SEMI JOIN numbered_users USING (user_id)
        WHERE {_IS_NEW} AND draw NOT IN (SELECT draw FROM kept GROUP BY draw HAVING count(*) > 1)"""
    )
    count = min(_MOST_HELD_OUT, work.value("SELECT count(DISTINCT user_id) FROM askable WHERE liked") // 10)
    if count >= _FEWEST_HELD_OUT:
        chosen = (
            f"SELECT user_id FROM askable WHERE liked GROUP BY user_id ORDER BY bit_xor(draw) LIMIT {count}"
        )
        rows = f"SELECT origin FROM askable WHERE user_id IN ({chosen})"
        work.run(f"UPDATE kept SET split = {VALID} WHERE origin IN ({rows})")


def _has_rows_after_test(work: Workspace) -> bool:
    return work.value(
        f"""SELECT count(*) > 0 FROM (
            SELECT user_id FROM kept GROUP BY user_id
            HAVING max(time) FILTER (split < {TEST}) > min(coalesce(time, '-inf')) FILTER (split = {TEST}))"""
    )
