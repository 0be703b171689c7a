"""The second step for reviews: clean rows and their splits. It works by partition, and sees no text."""

from collections.abc import Container
from functools import partial
from itertools import chain
from typing import Any

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.baskets import holds_purchases
from dist_rec.data.interactions.prepare.basket_ids import date_baskets, drop_misfit_ids
from dist_rec.data.interactions.prepare.counting import count_rows, require_positives, summary_of
from dist_rec.data.interactions.prepare.doubts import require_real_items, require_real_ratings
from dist_rec.data.interactions.prepare.duplicates import DUPLICATES, drop_duplicates
from dist_rec.data.interactions.prepare.event_columns import drop_cancelled, spread_statuses
from dist_rec.data.interactions.prepare.habits import find_habits
from dist_rec.data.interactions.prepare.item_totals import find_limits, item_totals
from dist_rec.data.interactions.prepare.merging import merge_repeats
from dist_rec.data.interactions.prepare.numbering import number_and_plan
from dist_rec.data.interactions.prepare.placeholders import blank_placeholders
from dist_rec.data.interactions.prepare.reading import USER_HASH, Read, draw
from dist_rec.data.interactions.prepare.splits import assign_splits, split_dates, test_rows_are_later
from dist_rec.data.interactions.prepare.weights import Weighing, weigh
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.interactions.summary import shown_time
from dist_rec.data.prepare.partitions import Partitions, load_range, over_partitions, partition_count
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import SPLIT_BY
from dist_rec.data.read.columns import require_mapped
from dist_rec.data.read.files import split_name
from dist_rec.data.read.headers import Headers
from dist_rec.data.read.known_headers import is_order_counter
from dist_rec.data.read.spellings import join_floats, two_spellings
from dist_rec.storage.steps import Steps
from dist_rec.storage.storage import Location

REPEATS = "stored: repeats of a user and item"  # in the report


def plan_reviews(steps: Steps, staging: Staging, read: Read) -> dict[str, Any]:
    """Write the items and the shards' plans; return the counts."""
    if not read.chunks:
        raise DistRecError(f"{next(iter(read.files))} has no rows")
    parts = partition_count(read.rows)
    load = partial(
        load_range, "raw", [staging.file("rows", number) for number in read.chunks], "user_hash", parts
    )
    plan = partial(_plan, staging, read.files)
    return over_partitions(steps, "splitting rows", parts, load, plan, staging.folder / "rows")


def _plan(staging: Staging, files: dict[Location, Headers], rows: Partitions) -> dict[str, Any]:
    options = staging.options
    if notes := join_floats(rows, "raw"):
        rows.run(
            f"UPDATE raw SET user_hash = coalesce({USER_HASH}, user_hash), draw = {draw(options.split_seed)}"
        )
        rows.move_users("raw")
    headers = Headers()
    for own in files.values():
        headers.add(own)
    placeholders = blank_placeholders(rows, options)
    require_real_items(rows, headers)
    require_real_ratings(rows, headers, options)
    spread_statuses(rows, headers)
    weighing = weigh(rows, options)
    report, method = _clean(rows, files, headers, weighing, options)
    misfits = drop_misfit_ids(rows, headers)
    columns = headers.used.keys() - misfits.columns
    if "basket_id" in columns:
        date_baskets(rows)
    report[SPLIT_BY + method] = rows.rows_in("kept")
    report |= assign_splits(rows, method, options)
    rows.apply(partial(merge_repeats, options.repeats, weighing.events, holds_purchases(columns), "true"))
    habits = find_habits(rows, keeps_pairs_together=method == "random" and "basket_id" not in columns)
    limits = find_limits(rows)
    items = item_totals(rows, "item_id", limits)
    counts = count_rows(rows, habits, len(items))
    require_positives(rows, counts, options)
    report[REPEATS] = counts.never_standing
    notes += _time_notes(rows) + weighing.notes + placeholders.notes + misfits.notes
    notes += _order_notes(headers, columns)
    notes += [f"warning: {text}" for text in two_spellings(rows, "kept", headers)]
    (staging.result / "items.parquet").write_table(items.combine_chunks())
    return summary_of(counts, limits, counts.rows, habits, items["train_positives"].to_numpy(), report) | {
        "test_rows_are_later": test_rows_are_later(rows, method),
        "split_dates": split_dates(rows) if method in ("dates", "time") else {},
        "events": weighing.events,
        "notes": notes,
        "misfits": misfits.columns,
        "placeholders": placeholders.ids,
        "unread": [header for header in headers.unread if header not in chain(*headers.used.values())],
        "user_span": counts.training_users,
        "highest_rating": rows.aggregate("kept", "max(rating)")[0],
        "shards": number_and_plan(rows, staging, items["item_id"]),
    }


def _time_notes(rows: Partitions) -> list[str]:
    first, last = rows.aggregate("kept", "min(time)", "max(time)")
    return [] if first is None else [f"times run from {shown_time(first)} to {shown_time(last)}"]


def _order_notes(headers: Headers, columns: Container[str]) -> list[str]:
    if "timestamp" in columns or "basket_id" not in columns:
        return []
    return [
        "there are no times, so a user's baskets have no order; if their ids are numbers that grow, "
        f"set columns.timestamp={headers.used['basket_id'][0]}"
    ]


def _clean(
    rows: Partitions,
    files: dict[Location, Headers],
    headers: Headers,
    weighing: Weighing,
    options: DataOptions,
) -> tuple[dict[str, int], str]:
    """Turn the table `raw` into `kept`; return what happened to how many rows, and how to split them."""
    first = next(iter(files))
    require_mapped(options.columns, headers.mapped)
    wanted = "user_id NOT NULL AND item_id NOT NULL"
    read, identified, earliest, latest = rows.aggregate(
        "raw", "count(*)", f"count(*) FILTER ({wanted})", "min(time)", "max(time)"
    )
    method = _split_method(files, headers, options, earliest != latest)
    if not identified:
        raise DistRecError(f"{first} has no rows with both a user_id and an item_id")
    report = {"rows read": read, "dropped: no user or item id": read - identified}
    if options.year or method in ("time", "leave_last_out", "dates"):
        _require_times(rows, first)
    if options.year:
        wanted += f" AND year(to_timestamp(time)) = {options.year}"
        if not (dated := rows.rows_in(f"raw WHERE {wanted}")):
            raise DistRecError(
                f"no row of {first} is of year={options.year}; do its times need date_format=?"
            )
        report[f"dropped: not of {options.year}"], identified = identified - dated, dated

    keep_rows(rows, weighing, wanted, "split" if method == "column" else "0")
    drop_cancelled(rows, headers.used.get("event", ()), weighing.events)
    kept = rows.rows_in("kept")
    if not kept:
        raise DistRecError(
            f"every row of {first} has the weight 0; give its events others with events=, "
            "or ignore its weights with columns.weight=null"
        )
    report["dropped: weight 0"] = identified - kept
    report[DUPLICATES] = drop_duplicates(rows, options.repeats)
    report[f"dropped: outside the {options.k_core}-core"] = _keep_core(rows, options.k_core)
    report[headers.unlabelled("rating")] = rows.rows_in(
        "kept WHERE rating IS NULL AND event IS NULL AND liked"
    )
    return report, method


def keep_rows(rows: Partitions, weighing: Weighing, wanted: str, split: str) -> None:
    """Turn `raw` into `kept`: the rows that meet the SQL condition `wanted` and say something."""
    rows.run(
        f"""CREATE TABLE kept AS
        SELECT origin, user_id, user_hash, item_id, rating::FLOAT AS rating, time, event_code AS event, draw,
               liked, verdict, own_weight, own_weight AS weight, ({split})::TINYINT AS split,
               {NEVER}::TINYINT AS replaced, 0::INT AS precedence, text_hash AS tie,
               quantity, basket_key, session_key, time AS own_time, file
        FROM ({weighing.rows}) WHERE {wanted} AND own_weight <> 0""",
        event_types=weighing.event_types,
    )
    rows.run("DROP TABLE raw")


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


def _require_times(rows: Partitions, first: Location) -> None:
    """Dates written as 31012024 or 01.2024 would pass for seconds, and sort by their day or month."""
    year = "CASE WHEN time < 13 THEN round(time % 1 * 1e4) "
    year += "WHEN time BETWEEN 1e4 AND 1e8 THEN time % 1e4 ELSE 0 END"
    [end_in_years] = rows.aggregate("raw WHERE time NOT NULL", f"bool_and({year} BETWEEN 1900 AND 2100)")
    if end_in_years is None:
        raise DistRecError(f"{first}: no row has a timestamp, which split_by= or year= needs")
    if end_in_years:
        raise DistRecError(
            f"{first}: its timestamps end in a year; say what they are with date_format=, such as %d%m%Y"
        )


def _keep_core(rows: Partitions, k: int) -> int:
    if k <= 1:
        return 0
    before = rows.rows_in("kept")
    while True:
        rare_users = f"SELECT user_id FROM kept GROUP BY user_id HAVING count(DISTINCT draw) < {k}"
        rows.run(f"DELETE FROM kept WHERE user_id IN ({rare_users})")
        items = rows.grouped(
            "SELECT item_id AS key, count(DISTINCT draw) AS users FROM kept GROUP BY item_id"
        )
        if not (rare := items.table(f"SELECT key FROM grouped GROUP BY key HAVING sum(users) < {k}")):
            break
        rows.run("DELETE FROM kept WHERE item_id IN (FROM rare)", rare=rare)
    if not (after := rows.rows_in("kept")):
        raise DistRecError(f"k_core={k} leaves no rows; lower it")
    return before - after
