"""The step of an update that settles, counts and plans the rows of its users, by partition.

It loads the users who are rewritten, and adds what they change to the stored counts. From time to time it
loads and counts everyone.
"""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.baskets import holds_purchases
from dist_rec.data.interactions.histories import TEST, TRAIN
from dist_rec.data.interactions.item_changes import read_items, write_item_changes
from dist_rec.data.interactions.prepare.arrivals import IS_NEW
from dist_rec.data.interactions.prepare.basket_ids import date_baskets
from dist_rec.data.interactions.prepare.counting import Counts, count_rows, require_positives, summary_of
from dist_rec.data.interactions.prepare.earlier_rows import ROW_LISTS, append_stored, unpacked, user_blocks
from dist_rec.data.interactions.prepare.habits import HABITS
from dist_rec.data.interactions.prepare.item_totals import VIEWS, Limits, find_limits, item_totals
from dist_rec.data.interactions.prepare.joining import Changes, Joined
from dist_rec.data.interactions.prepare.merging import merge_repeats
from dist_rec.data.interactions.prepare.numbering import HELD_OUT_USERS, held_out_users, plan_rewritten
from dist_rec.data.interactions.prepare.reading import EARLIER_CHUNKS
from dist_rec.data.interactions.prepare.removal import REMOVED_ROWS, drop_erased
from dist_rec.data.interactions.prepare.splits import split_dates
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.prepare.partitions import Partitions, over_partitions
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import CHANGED_USERS, Prepared
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.scratch import read_between, read_scratch, write_scratch
from dist_rec.storage.steps import Steps

_CHUNKS_OF_A_PARTITION = 2**16


def plan_segment(
    steps: Steps, staging: Staging, earlier: Prepared, joined: Joined, changes: Changes
) -> dict[str, Any]:
    """Write the items, the plans and the tables that say what has changed. Return the counts."""
    load = partial(_load, staging, earlier, joined, changes.validates_anew)
    program = partial(_plan, staging, earlier, joined, changes)
    return over_partitions(steps, "counting rows", len(joined.bounds) - 1, load, program)


def _load(
    staging: Staging, earlier: Prepared, joined: Joined, all_train: bool, work: Workspace, part: int
) -> None:
    """Make `kept` of the stored rows of a range of users, and set apart the texts that are written again."""
    first, stop = joined.bounds[part : part + 2]

    def own(name: str) -> pa.Table:
        return read_between(staging.file(name, 0), "user", first, stop - 1)

    for name in ("arrived", "dropped") if joined.has_rows else ():
        work.append(name, own(name))
    rewritten = own("rewritten")["user"].to_numpy()
    rewritten = rewritten[rewritten < earlier.sizes.all_users]
    blocks = [(block, True) for block in user_blocks(earlier, rewritten)]
    if joined.counts_all:
        others = np.setdiff1d(np.arange(first, min(stop, earlier.sizes.all_users)), rewritten)
        blocks += [(block, False) for block in user_blocks(earlier, others) if len(block)]
    item_ids = one_chunk(earlier.table("items", ["item_id"])[0])
    texts = {"texts": "text"} | ({"sentences": "sentence"} if earlier.sizes.sentence_dim else {})
    for chunk, (block, is_rewritten) in enumerate(blocks, EARLIER_CHUNKS + part * _CHUNKS_OF_A_PARTITION):
        rows = unpacked(work, earlier.users_numbered(block, [*ROW_LISTS, *(texts if is_rewritten else ())]))
        if is_rewritten:
            write_scratch(staging.file("texts", chunk), rows.select(list(texts.values())), for_picking=True)
            rows = rows.drop_columns(list(texts.values()))
        rows = rows.append_column("is_rewritten", [np.full(len(rows), is_rewritten)])
        append_stored(work, "kept", earlier, rows, item_ids, chunk, all_train)
    work.run("CREATE TABLE stored_users AS SELECT user, user_id, count(*) AS rows FROM kept GROUP BY ALL")


def _plan(
    staging: Staging, earlier: Prepared, joined: Joined, changes: Changes, rows: Partitions
) -> dict[str, Any]:
    habits = {name: getattr(earlier.sizes, name) for name in HABITS}  # the model was laid out by them
    new_ids = one_chunk(read_scratch(staging.file("new_items", 0))[0])
    items = earlier.sizes.items + len(new_ids)
    if joined.counts_all:
        report = _change_rows(rows, staging, earlier, joined, changes)
        counts = count_rows(rows, habits, items)
        require_positives(rows, counts, staging.options)
        limits = find_limits(rows)
        counted_rows = counts.rows
        _write_items(rows.work, staging, earlier, new_ids, item_totals(rows, "item", limits))
    else:
        tally = earlier.manifest["tally"]
        limits = dict.fromkeys(VIEWS, Limits(**tally["limits"]))
        counted_rows = tally["counted_rows"]
        counts_before = count_rows(rows, habits, items).as_training()
        totals_before = item_totals(rows, "item", limits)
        report = _change_rows(rows, staging, earlier, joined, changes)
        stored = Counts(**tally["counts"] | ({"complete_users": 0} if len(new_ids) else {}))
        counts = stored.replacing(counts_before, count_rows(rows, habits, items))
        require_positives(rows, counts, staging.options)
        write_item_changes(
            earlier.folder, staging.result, new_ids, totals_before, item_totals(rows, "item", limits)
        )
    report["repeats, among old and new rows"] = counts.never_standing
    _note_users(rows, staging, earlier, changes)
    last_training, highest_rating, segment_rows = rows.aggregate(
        "kept", f"max(user) FILTER (split = {TRAIN})", "max(rating)", "count(*) FILTER (is_rewritten)"
    )
    if not joined.counts_all:
        last_training = max(last_training or 0, earlier.sizes.all_users - 1)
        ratings = [highest_rating, earlier.manifest["highest_rating"]]
        highest_rating = max((rating for rating in ratings if rating is not None), default=None)
    positives = read_items(staging.result, ["train_positives"])[0].to_numpy()
    has_dates = earlier.manifest["split_dates"] and not changes.validates_anew
    return summary_of(counts, limits, counted_rows, habits, positives, report) | {
        "test_rows_are_later": earlier.test_rows_are_later and not _has_rows_after_test(rows),
        "split_dates": split_dates(rows) if has_dates else {},
        "user_span": last_training + 1,
        "highest_rating": highest_rating,
        "segment_rows": segment_rows,
        "shards": plan_rewritten(rows, staging),
    }


def _change_rows(
    rows: Partitions, staging: Staging, earlier: Prepared, joined: Joined, changes: Changes
) -> dict[str, int]:
    """Bring `kept` from what is stored to what will be. Return the report so far."""
    report = {}
    if (erased := changes.unmet_erasures(earlier)).hashes:
        stored = rows.rows_in("kept")
        rows.apply(partial(drop_erased, erased=erased, table="kept", label=REMOVED_ROWS))
        if removed := stored - rows.rows_in("kept"):
            report[REMOVED_ROWS] = removed
    if joined.has_rows:
        rows.run(
            """DELETE FROM kept USING dropped
                WHERE kept.user = dropped.user AND kept.position = dropped.position;
            INSERT INTO kept BY NAME SELECT *, true AS is_rewritten FROM arrived;
            DROP TABLE arrived; DROP TABLE dropped"""
        )
    rows.run(f"UPDATE kept SET time = own_time, replaced = {NEVER}, weight = own_weight WHERE is_rewritten")
    date_baskets(rows)
    purchases = holds_purchases(joined.columns)
    rows.apply(partial(merge_repeats, staging.options.repeats, joined.events, purchases, "is_rewritten"))
    return report | joined.report


def _write_items(
    work: Workspace, staging: Staging, earlier: Prepared, new_ids: pa.Array, totals: pa.Table
) -> None:
    """An item keeps its number even if it has no row left."""
    ids = pa.concat_arrays([one_chunk(earlier.table("items", ["item_id"])[0]).cast(pa.string()), new_ids])
    with work.seeing({"ids": pa.table({"item_id": ids, "item": np.arange(len(ids))}), "totals": totals}):
        items = work.table(
            """SELECT item_id, coalesce(COLUMNS('^(train|all)_.*'), 0) AS '\\0'
            FROM ids LEFT JOIN totals USING (item) ORDER BY item"""
        )
    (staging.result / "items.parquet").write_table(items.combine_chunks())


def _note_users(rows: Partitions, staging: Staging, earlier: Prepared, changes: Changes) -> None:
    """Note who has gone, and move the later users up. Then write the tables that have users' numbers."""
    users = rows.table(
        f"""SELECT user, if(now.rows IS NULL, user_id, NULL) AS user_id FROM stored_users FULL JOIN (
            SELECT user, count(*) AS rows,
                   bool_or({IS_NEW} OR standing IS DISTINCT FROM if(replaced = {NEVER}, weight, NULL))
                       AS differs
            FROM kept GROUP BY user) AS now USING (user)
        WHERE differs OR now.rows IS DISTINCT FROM stored_users.rows"""
    )
    gone = users.drop_null().sort_by("user")
    write_scratch(staging.file("gone", 0), gone)
    numbers = gone["user"].to_numpy()
    if len(gone):
        rows.run(
            """UPDATE kept SET user = moved.user - places
            FROM (SELECT user, places FROM (SELECT DISTINCT user FROM kept)
                  ASOF JOIN gone ON user > number) AS moved
            WHERE kept.user = moved.user""",
            gone=pa.table({"number": numbers, "places": np.arange(1, len(gone) + 1, dtype=np.int32)}),
        )
    changed = users["user"].to_numpy()
    # The rows that a training held out are no change to a model, which was refitted on them or counts anew.
    if changes.validates_anew and not earlier.manifest.get("keeps_splits", True):
        changed = np.append(changed, earlier.table(HELD_OUT_USERS)["user"].to_numpy())
    changed = np.setdiff1d(changed, numbers)
    changed = (changed - np.searchsorted(numbers, changed)).astype(np.int32)
    (staging.result / f"{CHANGED_USERS}.parquet").write_table(pa.table({"user": changed}))
    held_out = rows.table(held_out_users("kept")).sort_by("user")
    (staging.result / f"{HELD_OUT_USERS}.parquet").write_table(held_out)


def _has_rows_after_test(rows: Partitions) -> bool:
    users = f"""(SELECT user FROM kept GROUP BY user
        HAVING max(time) FILTER (split < {TEST}) > min(coalesce(time, '-inf')) FILTER (split = {TEST}))"""
    return rows.rows_in(users) > 0
