"""The second step for reviews: clean rows and their splits.

It runs on one worker, out of core, and sees no text.
"""

from collections.abc import Container, Sequence
from itertools import chain
from typing import Any

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.baskets import holds_purchases
from dist_rec.data.interactions.prepare.basket_ids import date_baskets, drop_misfit_ids
from dist_rec.data.interactions.prepare.doubts import require_real_items, require_real_ratings
from dist_rec.data.interactions.prepare.duplicates import DUPLICATES, drop_duplicates
from dist_rec.data.interactions.prepare.event_columns import spread_statuses
from dist_rec.data.interactions.prepare.habits import find_habits
from dist_rec.data.interactions.prepare.merging import merge_repeats
from dist_rec.data.interactions.prepare.numbering import IN_TRAINING, write_plans
from dist_rec.data.interactions.prepare.placeholders import blank_placeholders
from dist_rec.data.interactions.prepare.reading import USER_HASH, draw
from dist_rec.data.interactions.prepare.splits import assign_splits, split_dates, test_rows_are_later
from dist_rec.data.interactions.prepare.weights import weigh
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.interactions.summary import shown_time
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import SPLIT_BY
from dist_rec.data.read.columns import require_mapped
from dist_rec.data.read.files import split_name
from dist_rec.data.read.headers import Headers
from dist_rec.data.read.known_headers import is_order_counter
from dist_rec.data.read.spellings import join_floats, two_spellings
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.scratch import read_scratch
from dist_rec.storage.steps import Resources
from dist_rec.storage.storage import Location

REPEATS = "stored: repeats of a user and item"  # in the report


def plan_reviews(
    staging: Staging, files: dict[Location, Headers], chunks: Sequence[int], resources: Resources
) -> dict[str, Any]:
    """Write the items and the shards' plans; return the counts."""
    options, first = staging.options, next(iter(files))
    if not chunks:
        raise DistRecError(f"{first} has no rows")
    with workspace(resources.threads) as work:
        for number in chunks:
            work.append("raw", read_scratch(staging.file("rows", number)))
        notes = join_floats(work, "raw")
        if notes:
            work.run(f"UPDATE raw SET user_hash = {USER_HASH}, draw = {draw(options)}")
        headers = Headers()
        for own in files.values():
            headers.add(own)
        placeholders = blank_placeholders(work, options)
        require_real_items(work, headers)
        require_real_ratings(work, headers, options)
        spread_statuses(work, headers)
        weighing = weigh(work, options)
        report, method = _clean(work, files, headers, options)
        misfits = drop_misfit_ids(work, headers)
        columns = headers.used.keys() - misfits.columns
        if "basket_id" in columns:
            date_baskets(work)
        report[SPLIT_BY + method] = work.value("SELECT count(*) FROM kept")
        report |= assign_splits(work, method, options)
        report[REPEATS] = merge_repeats(work, options.repeats, weighing.events, holds_purchases(columns))
        require_positives(work, options)
        habits = find_habits(work, keeps_pairs_together=method == "random" and "basket_id" not in columns)
        notes += (
            _time_notes(work)
            + weighing.notes
            + placeholders.notes
            + misfits.notes
            + _order_notes(headers, columns)
        )
        found = {
            "test_rows_are_later": test_rows_are_later(work, method),
            "split_dates": split_dates(work) if method in ("dates", "time") else {},
            "events": weighing.events,
            "notes": notes + [f"warning: {text}" for text in two_spellings(work, "kept", headers)],
            "misfits": misfits.columns,
            "placeholders": placeholders.ids,
            "unread": [header for header in headers.unread if header not in chain(*headers.used.values())],
        }
        return found | write_plans(work, staging, report, habits)


def _time_notes(work: Workspace) -> list[str]:
    first, last = work.value("SELECT [min(time), max(time)] FROM kept")
    return [] if first is None else [f"times run from {shown_time(first)} to {shown_time(last)}"]


def _order_notes(headers: Headers, columns: Container[str]) -> list[str]:
    if "timestamp" in columns or "basket_id" not in columns:
        return []
    return [
        "there are no times, so a user's baskets have no order; if their ids are numbers that grow, "
        f"set columns.timestamp={headers.used['basket_id'][0]}"
    ]


def _clean(
    work: Workspace, files: dict[Location, Headers], headers: Headers, options: DataOptions
) -> tuple[dict[str, int], str]:
    """Turn the table `raw` into `kept`; return what happened to how many rows, and how to split them."""
    first = next(iter(files))
    require_mapped(options.columns, headers.mapped)
    method = _split_method(files, headers, options, bool(work.value("SELECT min(time) < max(time) FROM raw")))
    read, wanted = work.value("SELECT count(*) FROM raw"), "user_id NOT NULL AND item_id NOT NULL"
    identified = work.value(f"SELECT count(*) FROM raw WHERE {wanted}")
    if not identified:
        raise DistRecError(f"{first} has no rows with both a user_id and an item_id")
    report = {"rows read": read, "dropped: no user or item id": read - identified}
    if options.year or method in ("time", "leave_last_out", "dates"):
        _require_times(work, first)
    if options.year:
        wanted += f" AND year(to_timestamp(time)) = {options.year}"
        if not (dated := work.value(f"SELECT count(*) FROM raw WHERE {wanted}")):
            raise DistRecError(
                f"no row of {first} is of year={options.year}; do its times need date_format=?"
            )
        report[f"dropped: not of {options.year}"], identified = identified - dated, dated

    kept = keep_rows(work, wanted, "split" if method == "column" else "0")
    if not kept:
        raise DistRecError(
            f"every row of {first} has the weight 0; give its events others with events=, "
            "or ignore its weights with columns.weight=null"
        )
    report["dropped: weight 0"] = identified - kept
    report[DUPLICATES] = drop_duplicates(work, options.repeats)
    report[f"dropped: outside the {options.k_core}-core"] = _keep_core(work, options.k_core)
    report[headers.unlabelled("rating")] = work.value(
        "SELECT count(*) FROM kept WHERE rating IS NULL AND event IS NULL AND liked"
    )
    return report, method


def keep_rows(work: Workspace, wanted: str, split: str) -> int:
    """Turn `weighed` into `kept`: the rows that meet the SQL condition `wanted` and say something."""
    kept = work.value(
        f"""CREATE TABLE kept AS
        SELECT origin, user_id, user_hash, item_id, rating::FLOAT AS rating, time, event_code AS event, draw,
               liked, verdict, own_weight, own_weight AS weight, ({split})::TINYINT AS split,
               {NEVER}::TINYINT AS replaced, 0::INT AS precedence, text_hash AS tie,
               quantity, basket_key, session_key, time AS own_time, file
        FROM weighed WHERE {wanted} AND own_weight <> 0"""
    )
    work.run("DROP TABLE raw")
    return kept


def _split_method(
    files: dict[Location, Headers], headers: Headers, options: DataOptions, has_times: bool
) -> str:
    """Files named train, valid and test stand for a split column."""
    if options.valid_from or options.test_from:
        if "timestamp" not in headers.present:
            raise DistRecError(
                f"a split by date needs a timestamp column, and {next(iter(files))} has none; "
                "name it with columns.timestamp=" + headers.hints()
            )
        return "dates"
    named = len(names := set(map(split_name, files))) > 1 and {"valid", "test"} & names
    if options.reads_split_column and (named or "split" in headers.present):
        for file, own in files.items():
            if own.present and "split" not in own.present and not split_name(file):
                raise DistRecError(
                    f"{file} is named for no split and has no such column, unlike the files beside it; "
                    "rename it or set split_by"
                )
        return "column"
    if options.split_by == "auto" and has_times:
        # One user's tenth order may be older than another's first.
        return "leave_last_out" if is_order_counter(headers.used["timestamp"][0]) else "time"
    if options.split_by in ("auto", "paper", "random"):
        return "random"
    if (needed := "split" if options.split_by == "column" else "timestamp") not in headers.present:
        raise DistRecError(
            f"split_by={options.split_by} needs a {needed} column; {next(iter(files))} has none; "
            f"name it with columns.{needed}=" + headers.hints()
        )
    return options.split_by


def _require_times(work: Workspace, first: Location) -> None:
    """Dates written as 31012024 or 01.2024 would pass for seconds, and sort by their day or month."""
    if not work.value("SELECT count(time) FROM raw"):
        raise DistRecError(f"{first}: no row has a timestamp, which split_by= or year= needs")
    year = "CASE WHEN time < 13 THEN round(time % 1 * 1e4) "
    year += "WHEN time BETWEEN 1e4 AND 1e8 THEN time % 1e4 ELSE 0 END"
    if work.value(f"SELECT bool_and({year} BETWEEN 1900 AND 2100) FROM raw WHERE time NOT NULL"):
        raise DistRecError(
            f"{first}: its timestamps end in a year; say what they are with date_format=, such as %d%m%Y"
        )


def _keep_core(work: Workspace, k: int) -> int:
    dropped = 0
    while k > 1 and (
        removed := work.value(
            """DELETE FROM kept
            WHERE user_id IN (SELECT user_id FROM kept GROUP BY user_id HAVING count(DISTINCT draw) < $1)
               OR item_id IN (SELECT item_id FROM kept GROUP BY item_id HAVING count(DISTINCT draw) < $1)""",
            k,
        )
    ):
        dropped += removed
    if not work.value("SELECT count(*) FROM kept"):
        raise DistRecError(f"k_core={k} leaves no rows; lower it")
    return dropped


def require_positives(work: Workspace, options: DataOptions) -> None:
    if not work.value("SELECT count(*) FROM kept WHERE split = 0"):
        raise DistRecError("the split leaves no training rows")
    if not work.value(f"SELECT count(*) FROM kept WHERE liked AND {IN_TRAINING}"):
        highest = work.value(f"SELECT max(rating) FROM kept WHERE {IN_TRAINING}")
        if highest is None or highest > options.positive_above:
            raise DistRecError(
                "every training row is a dislike; give the events weights above 0 with events="
            )
        raise DistRecError(
            f"no training row is rated above positive_above={options.positive_above:g} "
            f"(the highest rating is {highest:g}); lower positive_above"
        )
