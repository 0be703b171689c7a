"""The second step for reviews: one clean row for each user and item, and each shard's list of them.

It runs on one worker, out of core, and sees no text.
"""

from collections.abc import Sequence
from typing import Any

from dist_rec.config import DataOptions
from dist_rec.data.histories import SPLITS, TRAIN
from dist_rec.data.prepare.interactions.splits import assign_splits, test_rows_are_later
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.columns import require_mapped
from dist_rec.data.read.files import split_name
from dist_rec.data.read.tables import Headers
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.errors import DistRecError
from dist_rec.io.scratch import read_scratch, write_scratch
from dist_rec.io.steps import Resources
from dist_rec.io.storage import Location

_RECENT_SHARE = 1 / 8  # of the dated rows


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
        report, method = _clean(work, files, options)
        later = test_rows_are_later(work, method)
        shards = _number(work, options.shard_rows)
        items = work.table("SELECT * EXCLUDE item FROM items ORDER BY item")
        (staging.result / "items.parquet").write_table(items.combine_chunks())
        for number, shard in enumerate(shards):
            sql = "SELECT * EXCLUDE shard FROM sharded WHERE shard = ? ORDER BY origin"
            write_scratch(staging.file("plans", number), work.table(sql, shard))

        def count(table: str, condition: str = "true") -> int:
            return work.value(f"SELECT count(*) FROM {table} WHERE {condition}")

        users, everyone = count("users", "trains"), count("users")
        report |= {
            "rows kept": count("sharded"),
            f"positives (rated above {options.positive_above:g}, or unrated)": count("sharded", "liked"),
            **{f"{name} rows": count("sharded", f"split = {code}") for name, code in SPLITS.items()},
            "users": everyone,
            "users without a training row": everyone - users,
            "users who have every item": count("users", f"rows = {len(items)}"),
            "items": len(items),
            "items without a training positive": count("items", "train_positives = 0"),
        }
        return {
            "shards": len(shards),
            "sizes": {
                "users": users,
                "all_users": everyone,
                "items": len(items),
                "rows": report["train rows"],
                "disliked": count("sharded", f"NOT liked AND split = {TRAIN}"),
            },
            "positives": {
                name: count("sharded", f"liked AND split = {code}") for name, code in SPLITS.items()
            },
            "report": report,
            "test_rows_are_later": later,
        }


def _clean(
    work: Workspace, files: dict[Location, Headers], options: DataOptions
) -> tuple[dict[str, int], str]:
    """Turn the table `raw` into `kept`; return what happened to how many rows, and how they were split."""
    first, headers = next(iter(files)), Headers()
    for own in files.values():
        headers.add(own)
    require_mapped(options.columns, headers.mapped)
    method = _split_method(files, headers, options)
    read, wanted = work.value("SELECT count(*) FROM raw"), "user_id NOT NULL AND item_id NOT NULL"
    identified = work.value(f"SELECT count(*) FROM raw WHERE {wanted}")
    if not identified:
        raise DistRecError(f"{first} has no rows with both a user_id and an item_id")
    report = {"rows read": read, "dropped: no user or item id": read - identified}
    if options.year or method in ("time", "leave_last_out"):
        _require_times(work, first)
    if options.year:
        wanted += f" AND year(to_timestamp(time)) = {options.year}"
        if not (dated := work.value(f"SELECT count(*) FROM raw WHERE {wanted}")):
            raise DistRecError(
                f"no row of {first} is of year={options.year}; do its times need date_format=?"
            )
        report[f"dropped: not of {options.year}"], identified = identified - dated, dated

    # No tie is left to the order of the rows, so the order of the files does not matter either.
    # Equal pairs have equal draws, so only the few rows that share one need sorting.
    split = "split" if method == "column" else "0::TINYINT"
    kept = work.value(
        f"""CREATE TABLE kept AS
        WITH losers AS (SELECT origin FROM raw
                        WHERE {wanted} AND draw IN (SELECT draw FROM raw GROUP BY draw HAVING count(*) > 1)
                        QUALIFY 1 < row_number() OVER (PARTITION BY user_id, item_id
                            ORDER BY {split}, time DESC NULLS LAST, rating DESC NULLS LAST, text_hash))
        SELECT origin, user_id, user_hash, item_id, rating, coalesce(rating > ?, true) AS liked, time, draw,
               {split} AS split
        FROM raw ANTI JOIN losers USING (origin) WHERE {wanted}""",
        options.positive_above,
    )
    work.run("DROP TABLE raw")
    report["dropped: repeats of a user and item"] = identified - kept
    report[f"dropped: outside the {options.k_core}-core"] = _keep_core(work, options.k_core)
    report[headers.unlabelled("rating")] = work.value("SELECT count(*) - count(rating) FROM kept")
    report[f"rows split by: {method}"] = work.value("SELECT count(*) FROM kept")
    report |= assign_splits(work, method)
    _require_positives(work, options)
    return report, method


def _split_method(files: dict[Location, Headers], headers: Headers, options: DataOptions) -> str:
    """Files named train, valid and test stand for a split column."""
    named = len(names := set(map(split_name, files))) > 1 and {"valid", "test"} & names
    if options.split_by in ("auto", "column") and (named or "split" in headers.present):
        for file, own in files.items():
            if own.present and "split" not in own.present and not split_name(file):
                raise DistRecError(
                    f"{file} is named for no split and has no such column, unlike the files beside it; "
                    "rename it or set split_by"
                )
        return "column"
    if options.split_by in ("auto", "random"):
        return "random"
    if (needed := "split" if options.split_by == "column" else "timestamp") not in headers.present:
        raise DistRecError(
            f"split_by={options.split_by} needs a {needed} column; {next(iter(files))} has none"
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
            WHERE user_id IN (SELECT user_id FROM kept GROUP BY user_id HAVING count(*) < $1)
               OR item_id IN (SELECT item_id FROM kept GROUP BY item_id HAVING count(*) < $1)""",
            k,
        )
    ):
        dropped += removed
    if not work.value("SELECT count(*) FROM kept"):
        raise DistRecError(f"k_core={k} leaves no rows; lower it")
    return dropped


def _require_positives(work: Workspace, options: DataOptions) -> None:
    if not work.value("SELECT count(*) FROM kept WHERE split = 0"):
        raise DistRecError("the split leaves no training rows")
    if not work.value("SELECT count(*) FROM kept WHERE liked AND split = 0"):
        highest = work.value("SELECT max(rating) FROM kept WHERE split = 0")
        raise DistRecError(
            f"no training row is rated above positive_above={options.positive_above:g} "
            f"(the highest rating is {highest:g}); lower positive_above"
        )


def _number(work: Workspace, shard_rows: int) -> list[int]:
    """Number the users and items, turn `kept` into `sharded`, and return the shards' numbers.

    Users go in hash order, so any range of them is a random sample. Those with no training row come
    last, where training never reaches them.
    """
    since = f"SELECT quantile_disc(time, {1 - _RECENT_SHARE}) FROM kept"
    work.run(
        f"""CREATE TABLE items AS
        SELECT item_id, (row_number() OVER (ORDER BY item_id) - 1)::INT AS item,
               count(*) FILTER (liked AND split = {TRAIN}) AS train_positives,
               count(*) FILTER (liked) AS all_positives,
               count(*) FILTER (liked AND split = {TRAIN} AND time >= ({since} WHERE split = {TRAIN}))
                   AS train_recent,
               count(*) FILTER (liked AND time >= ({since})) AS all_recent
        FROM kept GROUP BY item_id"""
    )
    work.run(
        f"""CREATE TABLE users AS
        SELECT user_id, rows, trains, (row_number() OVER hashed - 1)::INT AS user,
               ((sum(rows) OVER hashed - rows) // ?)::INT AS shard
        FROM (SELECT user_id, any_value(user_hash) AS user_hash, count(*) AS rows,
                     min(split) = {TRAIN} AS trains
              FROM kept GROUP BY user_id)
        WINDOW hashed AS (ORDER BY NOT trains, user_hash, user_id ROWS UNBOUNDED PRECEDING)""",
        shard_rows,
    )
    work.run(
        """CREATE TABLE sharded AS
        SELECT shard, users.user, user_id, item, liked, split, time, origin
        FROM kept JOIN users USING (user_id) JOIN items USING (item_id) ORDER BY shard"""
    )
    work.run("DROP TABLE kept")
    return work.table("SELECT DISTINCT shard FROM users ORDER BY shard")["shard"].to_pylist()
