"""Raw reviews to one clean row for each user and item."""

from collections.abc import Sequence
from dataclasses import replace

from dist_rec.config import DataOptions
from dist_rec.data.histories import SPLITS
from dist_rec.data.splits import assign_splits
from dist_rec.data.tables import Columns, Loaded, Workspace, load_table, table_name
from dist_rec.errors import DistRecError
from dist_rec.storage import Location

COLUMNS = Columns(
    {
        "user_id": ("reviewerID",),
        # Amazon's 2023 files have both; their `asin` is one colour or size of `parent_asin`.
        "item_id": ("parent_asin", "asin", "business_id"),
        "rating": ("overall", "stars"),
        "timestamp": ("unixReviewTime", "date"),
        "text": ("reviewText", "review_text", "review"),
        "split": (),
    },
    required=("user_id", "item_id"),
)


def clean_reviews(work: Workspace, files: Sequence[Location], options: DataOptions) -> dict[str, int]:
    """Leave the tables `raw` and `kept` in the workspace; return what happened to how many rows."""
    raw = _split_by_file(load_table(work, "raw", files, COLUMNS), options)
    method = _split_method(raw, options)
    report = {"rows read": raw.rows}
    has_ids = "trim(user_id) <> '' AND trim(item_id) <> ''"
    identified = work.value(f"SELECT count(*) FROM raw WHERE {has_ids}")
    if not identified:
        raise DistRecError(f"{files[0]} has no rows with both a user_id and an item_id")
    report["dropped: no user or item id"] = raw.rows - identified

    seconds, wanted = _seconds(raw), has_ids
    if options.year:
        wanted += f" AND year(to_timestamp({seconds})) = {options.year}"
        if not (dated := work.value(f"SELECT count(*) FROM raw WHERE {wanted}")):
            raise DistRecError(f"no row of {files[0]} has a timestamp in year={options.year}")
        report[f"dropped: not of {options.year}"], identified = identified - dated, dated

    # No tie is left to the order of the rows, so the order of the files does not matter either.
    kept = work.value(
        f"""CREATE TABLE kept AS
        SELECT source_row, user_id, item_id, rating, coalesce(rating > $1, true) AS liked, time, split,
               md5_number_lower(concat_ws(chr(31), $2::VARCHAR, user_id, item_id)) AS draw
        FROM (SELECT rowid AS source_row, user_id, item_id, {raw.number("rating")} AS rating,
                     {seconds} AS time, hash(text) AS text_hash,
                     {_given_split(raw, has_ids) if method == "column" else "0"}::TINYINT AS split
              FROM raw WHERE {wanted})
        QUALIFY 1 = row_number() OVER (
            PARTITION BY user_id, item_id
            ORDER BY split, time DESC NULLS LAST, rating DESC NULLS LAST, text_hash)""",
        options.positive_above,
        options.split_seed,
    )
    report["dropped: repeats of a user and item"] = identified - kept
    report[f"dropped: outside the {options.k_core}-core"] = _keep_core(work, options.k_core)
    report |= raw.unlabelled("rating")
    report |= assign_splits(work, method)
    _require_positives(work, options)
    return report


def _split_by_file(raw: Loaded, options: DataOptions) -> Loaded:
    """Files named train, valid and test stand for a split column."""
    names = [table_name(file) for file, _ in raw.files]
    if "split" in raw.present or options.split_by not in ("auto", "column") or len(names) < 2:
        return raw
    if not {"valid", "test"} & set(names):
        return raw
    start = 0
    for (file, rows), name in zip(raw.files, names, strict=True):
        if name not in SPLITS:
            raise DistRecError(
                f"{file} is named for no split, but files beside it are; rename it or set split_by"
            )
        raw.work.run("UPDATE raw SET split = ? WHERE rowid >= ? AND rowid < ?", name, start, start + rows)
        start += rows
    return replace(raw, present=raw.present | {"split"})


def _split_method(raw: Loaded, options: DataOptions) -> str:
    if options.split_by == "auto":
        return "column" if "split" in raw.present else "random"
    needed = {"column": "split", "time": "timestamp", "leave_last_out": "timestamp"}.get(options.split_by)
    if needed and needed not in raw.present:
        raise DistRecError(f"split_by={options.split_by} needs a {needed} column; {raw.files[0][0]} has none")
    return options.split_by


def _seconds(raw: Loaded) -> str:
    """SQL for the time in seconds. A number's size tells its unit: 1e11 seconds is the year 5138."""
    number = "try_cast(timestamp AS DOUBLE)"
    seconds = f"""CASE WHEN NOT isfinite({number}) THEN NULL
        WHEN abs({number}) >= 1e17 THEN {number} / 1e9
        WHEN abs({number}) >= 1e14 THEN {number} / 1e6
        WHEN abs({number}) >= 1e11 THEN {number} / 1e3
        WHEN {number} IS NOT NULL THEN {number}
        WHEN regexp_matches(timestamp, '^\\s*\\d{{4}}') THEN epoch(try_cast(timestamp AS TIMESTAMPTZ)) END"""
    raw.refuse(
        "timestamp",
        f"trim(timestamp) <> '' AND {seconds} IS NULL",
        "is neither Unix time nor an ISO date such as 2024-01-31",
    )
    return seconds


def _given_split(raw: Loaded, has_ids: str) -> str:
    cases = " ".join(f"WHEN '{name}' THEN {code}" for name, code in SPLITS.items())
    code = f"(CASE lower(trim(split)) {cases} END)"
    raw.refuse("split", f"{has_ids} AND {code} IS NULL", "is not train, valid or test")
    return code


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
