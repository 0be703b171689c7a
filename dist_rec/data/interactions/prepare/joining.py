"""The step of an update that cleans and checks the new rows, beside the earlier ones of their users.

It runs on one worker, out of core. What it leaves for the partitions is sorted by the users' numbers.
"""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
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
from dist_rec.data.interactions.prepare.arrivals import (
    IS_NEW,
    hold_out_new_rows,
    number_new_ids,
    write_differences,
)
from dist_rec.data.interactions.prepare.basket_ids import date_baskets, drop_misfit_ids
from dist_rec.data.interactions.prepare.checks import check_new_rows
from dist_rec.data.interactions.prepare.copies import COPIES, drop_copies, untimed_digest
from dist_rec.data.interactions.prepare.duplicates import DUPLICATES, drop_duplicates
from dist_rec.data.interactions.prepare.earlier_rows import Earlier, stored_rows
from dist_rec.data.interactions.prepare.event_columns import drop_cancelled, spread_statuses
from dist_rec.data.interactions.prepare.numbering import HELD_OUT_USERS
from dist_rec.data.interactions.prepare.placeholders import blank_placeholders
from dist_rec.data.interactions.prepare.plan import keep_rows
from dist_rec.data.interactions.prepare.reading import EARLIER_CHUNKS, Read
from dist_rec.data.interactions.prepare.removal import ERASED_AGAIN, drop_erased
from dist_rec.data.interactions.prepare.respelling import respell_ids
from dist_rec.data.interactions.prepare.segmenting import choose_segment
from dist_rec.data.interactions.prepare.weights import weigh
from dist_rec.data.prepare.partitions import Whole, partition_count
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.digests import digest
from dist_rec.storage.schemas import EventType
from dist_rec.storage.scratch import read_scratch, write_scratch, write_sorted
from dist_rec.storage.steps import Resources
from dist_rec.storage.storage import Location

_FEWEST_FIRST_RATINGS = 20  # that can show their scale
_EMPTY = "dropped: no user or item id, or weight 0"  # in the report
ADDED = "added"  # the table of the rows that are new
NEW_ROWS = "new rows"  # in the report
# What counts as recent stays fixed until the rows have grown by this share, and all are counted again.
_MOST_UNCOUNTED = 1 / 32
_ALWAYS_COUNTED_ROWS = 50_000
_NO_ROWS = pa.schema(
    {
        "user_id": pa.string(),
        "item_id": pa.string(),
        "liked": pa.bool_(),
        "time": pa.float64(),
        "event": pa.int16(),
    }
).empty_table()


@dataclass(frozen=True)
class Changes:
    """What an update does to the data, beside adding rows."""

    reading: DataOptions | None = None  # of the new files, if they are not read as the earlier ones were
    # If so, the earlier held-out rows join the training rows, and a few users' new rows validate.
    validates_anew: bool = False
    force: bool = False  # whether to take new rows that fail the checks against the earlier ones
    erased: Erasures = field(default_factory=Erasures)  # whose rows go, the new ones too

    def erasure_digests(self) -> dict[str, str]:
        return {of: digest(sorted(hashes)) for of, hashes in self.erased.hashes.items() if hashes}

    def unmet_erasures(self, earlier: Prepared) -> Erasures:
        """Return the record of the users, of the items, or of both, if `earlier` was not made under it."""
        met = earlier.manifest.get("erasures_met", {})
        unmet = [of for of, name in self.erasure_digests().items() if met.get(of) != name]
        return replace(self.erased, hashes={of: self.erased.hashes[of] for of in unmet})


@dataclass(frozen=True)
class Delivery:
    """The files of an update, once they are read."""

    read: Read
    reading: DataOptions  # as they were before the rows settled `positive_above`
    catalogue: Sequence[Location]
    is_resent: bool  # whether all the files were added before


class _Cleaned(NamedTuple):
    events: list[EventType]
    report: dict[str, int]
    notes: list[str]
    received: list[str]
    misfits: list[str]  # the columns of the new rows that are not read
    placeholders: dict[str, list[str]]


class Joined(NamedTuple):
    events: list[EventType]
    report: dict[str, int]
    found: dict[str, Any]  # other keys of the manifest
    columns: list[str]  # that the data has now
    has_rows: bool  # whether the scratch files `arrived` and `dropped` exist
    kept_segments: int
    counts_all: bool
    bounds: list[int]  # the first user of each partition, and the end


def join_rows(
    staging: Staging,
    earlier: Prepared,
    delivery: Delivery,
    split: int,
    changes: Changes,
    resources: Resources,
) -> Joined:
    """Write the new rows, numbered, the places of the stored ones that go, and who is rewritten."""
    manifest = earlier.manifest
    with workspace(resources.threads) as work:
        known = Earlier(work, earlier)
        cleaned = _Cleaned(manifest["events"], {}, [], [], [], manifest.get("placeholders", {}))
        added = _NO_ROWS
        changed = pa.table({"user": np.zeros(0, np.int32), "rows": np.zeros(0, np.int64)})
        new_ids = pa.array([], pa.string())
        if delivery.read.chunks:
            cleaned = _join_new_rows(work, staging, known, delivery, split, changes)
            date_baskets(Whole(work))
            if changes.validates_anew:
                hold_out_new_rows(work, earlier.sizes)
            names = ", ".join(_NO_ROWS.column_names)
            added = work.table(f"SELECT {names} FROM kept WHERE {IS_NEW} ORDER BY user_hash, {names}")
            new_ids = number_new_ids(work, known)
            changed = write_differences(work, staging)
        erased = changes.unmet_erasures(earlier)
        # An erased item's rows may lie in outdated histories too, so no file can stay.
        loses_items = erased.has("items") and len(
            erased.among("items", known.item_ids[: earlier.sizes.items])
        )
    (staging.result / f"{ADDED}.parquet").write_table(added)
    write_scratch(staging.file("new_items", 0), pa.table({"item_id": new_ids}))
    columns = {*manifest["headers"], *delivery.read.headers.used}.difference(cleaned.misfits)
    rewrites_all = bool(loses_items) or _reads_anew(earlier, columns)
    if changes.validates_anew and not rewrites_all:
        held_out = earlier.table(HELD_OUT_USERS)
        is_unsettled = held_out["spans"].to_numpy() & ~np.isin(held_out["user"], changed["user"])
        changed = pa.concat_tables([changed, held_out.filter(is_unsettled).select(["user", "rows"])])
    rewritten = choose_segment(
        earlier, changed["user"].to_numpy(), changed["rows"].to_numpy().sum(), rewrites_all
    )
    write_sorted(staging.file("rewritten", 0), pa.table({"user": rewritten.users}), "user")
    rows = stored_rows(earlier) + len(added)
    counts_all = not (rewritten.kept_segments and changes.validates_anew) or bool(erased.hashes)
    counts_all = counts_all or _is_count_due(earlier, rows, columns)
    users = max(earlier.sizes.all_users, int(rewritten.users.max(initial=0)) + 1)
    parts = partition_count(rows if counts_all else int(rewritten.rows))
    bounds = np.arange(1, parts) * (users if counts_all else len(rewritten.users)) // parts
    found = {
        "events": cleaned.events,
        "notes": cleaned.notes,
        "received": cleaned.received,
        "misfits": sorted({*manifest["misfits"], *cleaned.misfits} - columns),
        "placeholders": cleaned.placeholders,
        "erasures_met": changes.erasure_digests(),
        "keeps_splits": not changes.validates_anew,
    }
    return Joined(
        events=cleaned.events,
        report=cleaned.report | {NEW_ROWS: len(added)},
        found=found | ({"unread": manifest["unread"]} if "unread" in manifest else {}),
        columns=sorted(columns),
        has_rows=bool(delivery.read.chunks),
        kept_segments=rewritten.kept_segments,
        counts_all=counts_all,
        bounds=[0, *(bounds if counts_all else rewritten.users[bounds]).tolist(), users],
    )


def _reads_anew(earlier: Prepared, columns: Container[str]) -> bool:
    """Whether data with these columns makes something else of the earlier rows, or lacks a record of them."""
    return (
        "tally" not in earlier.manifest
        or holds_purchases(columns) != holds_purchases(earlier.manifest["headers"])
        or ("text" in columns and not earlier.sizes.words)
    )


def _is_count_due(earlier: Prepared, rows: int, columns: Container[str]) -> bool:
    """It is also due when the first times or weights come, for which the stored limits were not made."""
    headers = earlier.manifest["headers"]
    return (
        rows <= _ALWAYS_COUNTED_ROWS
        or rows > (1 + _MOST_UNCOUNTED) * earlier.manifest["tally"]["counted_rows"]
        or any(name in columns and name not in headers for name in ("timestamp", "event", "weight"))
    )


def _join_new_rows(
    work: Workspace, staging: Staging, known: Earlier, delivery: Delivery, split: int, changes: Changes
) -> _Cleaned:
    """Make the table `kept` of the new rows, once they have passed the checks, and of their users' others."""
    options = staging.options
    manifest = known.data.manifest
    headers = delivery.read.headers
    rows = Whole(work)
    for number in delivery.read.chunks:
        work.append("raw", read_scratch(staging.file("rows", number)))
    known.number("user", "SELECT user_id FROM raw")
    known.number("item", "SELECT item_id FROM raw")
    placeholders = blank_placeholders(rows, options, manifest.get("placeholders", {}))
    if placeholders.notes:
        known.number("user", "SELECT user_id FROM raw")
    spread_statuses(rows, headers)
    weighing = weigh(rows, options, manifest["events"])
    keep_rows(rows, weighing, "user_id NOT NULL AND item_id NOT NULL", str(split))
    report = Counter({"rows read": delivery.read.rows, _EMPTY: delivery.read.rows - rows.rows_in("kept")})
    _require_plain_scale(work, delivery.reading)
    # An erased id must neither pass for another's spelling, nor come back in a spelling of its own.
    report.update(drop_erased(work, changes.erased, "kept", ERASED_AGAIN))
    if notes := respell_ids(work, known, options):
        report.update(drop_erased(work, changes.erased, "kept", ERASED_AGAIN))
    known.load_old(EARLIER_CHUNKS, changes.validates_anew)
    work.run("CREATE TABLE loaded AS SELECT origin, user, position FROM old")
    given = rows.rows_in("kept")
    event_headers = [*headers.used.get("event", ()), *manifest["headers"].get("event", ())]
    drop_cancelled(rows, event_headers, weighing.events, ("kept", "old"))
    report[_EMPTY] += given - rows.rows_in("kept")
    report[DUPLICATES] = drop_duplicates(rows, options.repeats)
    misfits = drop_misfit_ids(rows, headers, trusted=manifest["headers"])
    received = untimed_digest(work)
    counts_repeats = options.repeats != "strongest" and set(received).isdisjoint(manifest["received"])
    report[COPIES] = drop_copies(work, delivery.is_resent, counts_repeats, known.load_sample)
    if not changes.force:
        listed_items = partial(_listed_items, work, known.data, delivery)
        check_new_rows(work, headers, known, delivery.reading.columns, listed_items)
    _join(work)
    notes = weighing.notes + placeholders.notes + notes + misfits.notes
    return _Cleaned(weighing.events, dict(report), notes, received, misfits.columns, placeholders.ids)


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


def _join(work: Workspace) -> None:
    """Put the rows of `old` among the new ones in `kept`."""
    work.run(
        """UPDATE kept SET split = last
        FROM (SELECT user_id, item_id, max(split) AS last FROM old WHERE split > 0 GROUP BY ALL) AS held
        WHERE kept.user_id = held.user_id AND kept.item_id = held.item_id AND split < last"""
    )
    work.run("UPDATE kept SET tie = tie | 2")  # so that no new row displaces its earlier equal
    work.run("INSERT INTO kept BY NAME SELECT * EXCLUDE (text_hash, user, item, position, standing) FROM old")
    work.run("DROP TABLE old")
