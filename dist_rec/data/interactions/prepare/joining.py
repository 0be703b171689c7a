"""The step that joins new rows to earlier ones, and removes some. It runs on one worker, and sees no text."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.prepare.entries import item_entries
from dist_rec.data.interactions.baskets import holds_purchases
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.interactions.histories import TEST, TRAIN, VALID
from dist_rec.data.interactions.prepare.basket_ids import date_baskets, drop_misfit_ids
from dist_rec.data.interactions.prepare.checks import check_new_rows
from dist_rec.data.interactions.prepare.copies import COPIES, drop_copies, untimed_digest
from dist_rec.data.interactions.prepare.duplicates import DUPLICATES, drop_duplicates
from dist_rec.data.interactions.prepare.event_columns import spread_statuses
from dist_rec.data.interactions.prepare.habits import HABITS
from dist_rec.data.interactions.prepare.merging import merge_repeats
from dist_rec.data.interactions.prepare.numbering import write_plans
from dist_rec.data.interactions.prepare.placeholders import blank_placeholders
from dist_rec.data.interactions.prepare.plan import keep_rows, require_positives
from dist_rec.data.interactions.prepare.reading import USER_HASH, Read, draw
from dist_rec.data.interactions.prepare.removal import ERASED_AGAIN, REMOVED_ROWS, drop_erased
from dist_rec.data.interactions.prepare.respelling import respell_ids
from dist_rec.data.interactions.prepare.segmenting import (
    IS_REWRITTEN,
    choose_segment,
    note_stored_users,
    user_ranges,
    write_moves,
)
from dist_rec.data.interactions.prepare.shards import EARLIER_CHUNKS
from dist_rec.data.interactions.prepare.splits import split_dates
from dist_rec.data.interactions.prepare.weights import stored_verdict, weigh
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Prepared, Sizes
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.schemas import EventType
from dist_rec.storage.scratch import read_scratch
from dist_rec.storage.steps import Resources
from dist_rec.storage.storage import Location

_IS_NEW = f"origin < {EARLIER_CHUNKS << 32}"  # SQL
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 20, 1000  # users
_FEWEST_FIRST_RATINGS = 20  # that can show their scale
ADDED = "added"  # the table of the rows that are new
NEW_ROWS = "new rows"  # in the report


@dataclass(frozen=True)
class Changes:
    """What an update does to the data, beside adding rows."""

    reading: DataOptions | None = None  # of the new files, if they are not read as the earlier ones were
    # If so, the earlier held-out rows join the training rows, and a few users' new rows validate.
    validates_anew: bool = False
    force: bool = False  # whether to take new rows that fail the checks against the earlier ones
    erased: Erasures = field(default_factory=Erasures)  # whose rows go, the new ones too


@dataclass(frozen=True)
class Delivery:
    """The files of an update, once they are read."""

    read: Read
    reading: DataOptions  # as they were before the rows settled `positive_above`
    catalogue: Sequence[Location]
    is_resent: bool  # whether all the files were added before


class _Joined(NamedTuple):
    events: list[EventType]
    report: dict[str, int]
    notes: list[str]
    received: list[str]
    misfits: list[str]  # the columns of the new rows that are not read
    placeholders: dict[str, list[str]]


def plan_joined(
    staging: Staging,
    earlier: Prepared,
    delivery: Delivery,
    split: int,
    changes: Changes,
    resources: Resources,
) -> dict[str, Any]:
    options = staging.options
    with workspace(resources.threads) as work:
        for part in user_ranges(earlier):
            work.append("stored", read_scratch(staging.file("rows", EARLIER_CHUNKS + part)))
        _keep_earlier(work, earlier, options, changes.validates_anew)
        loses_items = changes.erased.has("items") and _has_erased_item(work, changes.erased)
        report = drop_erased(work, changes.erased, "old", REMOVED_ROWS)
        joined = _Joined(earlier.manifest["events"], {}, [], [], [], earlier.manifest.get("placeholders", {}))
        if delivery.read.chunks:
            joined = _join_new_rows(work, staging, earlier, delivery, split, changes)
        else:
            work.run("ALTER TABLE old RENAME TO kept")
        report |= joined.report
        _drop_unneeded_numbers(work, earlier)
        columns = {*earlier.manifest["headers"], *delivery.read.headers.used}.difference(joined.misfits)
        date_baskets(work)
        if changes.validates_anew:
            _hold_out_new_rows(work, earlier.sizes)
        kept_segments = choose_segment(work, earlier, _IS_NEW, loses_items or _reads_anew(earlier, columns))
        report["repeats, among old and new rows"] = merge_repeats(
            work, options.repeats, joined.events, holds_purchases(columns), IS_REWRITTEN
        )
        report[NEW_ROWS] = work.value(f"SELECT count(*) FROM kept WHERE {_IS_NEW}")
        new_rows = f"""SELECT user_id, item_id, liked, time, event FROM kept WHERE {_IS_NEW}
            ORDER BY user_hash, item_id, liked, time, event"""
        (staging.result / f"{ADDED}.parquet").write_table(work.table(new_rows))
        require_positives(work, options)
        found = {
            "test_rows_are_later": earlier.test_rows_are_later and not _has_rows_after_test(work),
            "split_dates": split_dates(work)
            if earlier.manifest["split_dates"] and not changes.validates_anew
            else {},
            "events": joined.events,
            "notes": joined.notes,
            "received": joined.received,
            "misfits": sorted({*earlier.manifest["misfits"], *joined.misfits} - columns),
        }
        found["placeholders"] = joined.placeholders
        if "unread" in earlier.manifest:
            found["unread"] = earlier.manifest["unread"]
        habits = {name: getattr(earlier.sizes, name) for name in HABITS}  # the model was laid out by them
        found |= write_plans(work, staging, report, habits, IS_REWRITTEN)
        return found | {"kept_segments": kept_segments, "segment_rows": write_moves(work, staging)}


def _has_erased_item(work: Workspace, erased: Erasures) -> bool:
    """Its rows may lie in outdated histories too, so no file can stay."""
    return len(erased.among("items", work.table("SELECT DISTINCT item_id FROM old")[0])) > 0


def _reads_anew(earlier: Prepared, columns: Container[str]) -> bool:
    """Whether data with these columns makes something else of the earlier rows, or lacks a record of them."""
    return (
        "common_words" not in earlier.manifest
        or holds_purchases(columns) != holds_purchases(earlier.manifest["headers"])
        or ("text" in columns and not earlier.sizes.words)
    )


def _join_new_rows(
    work: Workspace, staging: Staging, earlier: Prepared, delivery: Delivery, split: int, changes: Changes
) -> _Joined:
    """Make the table `kept` of the rows of `old` and the new ones, once those have passed the checks."""
    options = staging.options
    for number in delivery.read.chunks:
        work.append("raw", read_scratch(staging.file("rows", number)))
    placeholders = blank_placeholders(work, options, earlier.manifest.get("placeholders", {}))
    spread_statuses(work, delivery.read.headers)
    weighing = weigh(work, options, earlier.manifest["events"])
    read = work.value("SELECT count(*) FROM raw")
    kept = keep_rows(work, "user_id NOT NULL AND item_id NOT NULL", str(split))
    report = Counter({"rows read": read, "dropped: no user or item id, or weight 0": read - kept})
    _require_plain_scale(work, delivery.reading)
    # An erased id must neither pass for another's spelling, nor come back in a spelling of its own.
    report.update(drop_erased(work, changes.erased, "kept", ERASED_AGAIN))
    if notes := respell_ids(work, options):
        report.update(drop_erased(work, changes.erased, "kept", ERASED_AGAIN))
    report[DUPLICATES] = drop_duplicates(work, options.repeats)
    misfits = drop_misfit_ids(work, delivery.read.headers, trusted=earlier.manifest["headers"])
    received = untimed_digest(work)
    came_before = not set(received).isdisjoint(earlier.manifest["received"])
    report[COPIES] = drop_copies(work, delivery.is_resent, options.repeats != "strongest" and not came_before)
    if not changes.force:
        listed_items = partial(_listed_items, work, earlier, delivery)
        check_new_rows(work, delivery.read.headers, earlier.manifest, delivery.reading.columns, listed_items)
    _join(work)
    notes = weighing.notes + placeholders.notes + notes + misfits.notes
    return _Joined(weighing.events, dict(report), notes, received, misfits.columns, placeholders.ids)


def _keep_earlier(work: Workspace, earlier: Prepared, options: DataOptions, all_train: bool) -> None:
    """Turn `stored` into `old`, which has the columns of `kept`, and note the ids' numbers."""
    note_stored_users(work, all_train)
    ids = earlier.catalogue().table[0]
    work.append("numbered_items", pa.table({"item_id": ids, "number": np.arange(len(ids), dtype=np.int32)}))
    replaced = f"if(stored.replaced = {NEVER}, {NEVER}, {TRAIN})" if all_train else "stored.replaced"
    own_time = "if(basket_key IS NULL, stored.time, stored.own_time)"
    work.run(
        f"""CREATE TABLE old AS
        SELECT stored.* EXCLUDE (user, item, basket, session, split, replaced, time, own_time),
               item_id, {USER_HASH} AS user_hash, {draw(options)} AS draw,
               {own_time} AS time, {own_time} AS own_time,
               {f"{TRAIN}::TINYINT" if all_train else "split"} AS split,
               {stored_verdict(earlier.manifest["events"])} AS verdict,
               {replaced}::TINYINT AS replaced, 0 AS precedence,
               (stored.replaced <= stored.split)::UBIGINT AS tie, 0::UINTEGER AS file
        FROM stored JOIN numbered_items ON item = number"""
    )
    work.run("DROP TABLE stored")


def _require_plain_scale(work: Workspace, reading: DataOptions) -> None:
    """The first ratings settle the threshold for good, and a 1 may be a thumb up or a single star."""
    ratings, values = work.value("SELECT [count(rating), count(DISTINCT rating)] FROM kept")
    if reading.positive_above is None and ratings and (ratings < _FEWEST_FIRST_RATINGS or values == 1):
        raise DistRecError(
            "these are the model's first ratings, and they are too few or too alike to show their scale; "
            "set positive_above= to the highest rating that is no like"
        )


def _listed_items(work: Workspace, earlier: Prepared, delivery: Delivery) -> pa.Array:
    if not delivery.catalogue:
        return pa.array([], pa.string())
    headers = delivery.read.headers.used
    known = earlier.catalogue()
    entries = item_entries(work, delivery.catalogue, delivery.reading, headers, known.ids, [], known)
    return one_chunk(entries[0][0])


def _drop_unneeded_numbers(work: Workspace, earlier: Prepared) -> None:
    """Items that only the catalogue lists are numbered after the others.

    Their numbers last only if they join the others, as far as the last number that is needed: a new item's
    comes after them all.
    """
    sql = "SELECT max(coalesce(number, ?)) FROM kept LEFT JOIN numbered_items USING (item_id)"
    last = max(work.value(sql, 2**31 - 1) or 0, earlier.sizes.items - 1)
    work.run("DELETE FROM numbered_items WHERE number > ?", last)


def _join(work: Workspace) -> None:
    """Put the rows of `old` among the new ones in `kept`."""
    work.run(
        """UPDATE kept SET split = last
        FROM (SELECT user_id, item_id, max(split) AS last FROM old WHERE split > 0 GROUP BY ALL) AS held
        WHERE kept.user_id = held.user_id AND kept.item_id = held.item_id AND split < last"""
    )
    work.run("UPDATE kept SET tie = tie | 2")  # so that no new row displaces its earlier equal
    work.run("INSERT INTO kept BY NAME SELECT * EXCLUDE text_hash FROM old")
    work.run("DROP TABLE old")


def _hold_out_new_rows(work: Workspace, sizes: Sizes) -> None:
    """Those of a tenth of the earlier users who like something, or of all users if they are anonymous.

    Unless repeats are listed, the repeats of a user and item stay. So does a basket of which any row stays.
    """
    is_askable = _IS_NEW
    if not sizes.lists_repeats:
        is_askable += " AND draw NOT IN (SELECT draw FROM kept GROUP BY draw HAVING count(*) > 1)"
    known = "" if sizes.anonymous else "SEMI JOIN numbered_users USING (user_id)"
    work.run(
        f"""CREATE TABLE askable AS
        SELECT origin, user_id, liked, draw FROM kept {known}
        ANTI JOIN (SELECT user_hash, basket_key FROM kept WHERE basket_key NOT NULL AND NOT ({is_askable}))
            USING (user_hash, basket_key)
        WHERE {is_askable}"""
    )
    count = min(_MOST_HELD_OUT, work.value("SELECT count(DISTINCT user_id) FROM askable WHERE liked") // 10)
    if count >= _FEWEST_HELD_OUT:
        chosen = "SELECT user_id FROM askable WHERE liked GROUP BY user_id ORDER BY bit_xor(DISTINCT draw)"
        rows = f"SELECT origin FROM askable WHERE user_id IN ({chosen} LIMIT {count})"
        work.run(f"UPDATE kept SET split = {VALID} WHERE origin IN ({rows})")


def _has_rows_after_test(work: Workspace) -> bool:
    return work.value(
        f"""SELECT count(*) > 0 FROM (
            SELECT user_id FROM kept GROUP BY user_id
            HAVING max(time) FILTER (split < {TEST}) > min(coalesce(time, '-inf')) FILTER (split = {TEST}))"""
    )
