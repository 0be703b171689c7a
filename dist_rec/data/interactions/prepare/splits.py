"""Which rows are held out. A row's `draw` is a hash of the seed, the user and the item.

The rows of a basket have one time, so a cut in time never divides one.
"""

from datetime import UTC, datetime

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.prepare.dates import split_moments
from dist_rec.data.interactions.prepare.habits import find_habits, holds_reviews, lists_repeats
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.prepare.quantiles import Ranking
from dist_rec.data.read.workspace import double

_TIME = "coalesce(time, '-inf')"  # SQL
_DATED = {"valid_from": (1, "validation", "valid_from"), "test_from": (2, "test", "test_from")}


def assign_splits(rows: Partitions, method: str, options: DataOptions) -> dict[str, int]:
    """Set `kept.split`; return counts of the rows that needed special treatment."""
    if method == "column":
        if rows.rows_in("kept WHERE split = 1"):
            return {}
        # Early stopping needs validation rows.
        is_newest = _newest_tenth(rows)
        if _validates_by_time(rows, is_newest):
            rows.run(f"UPDATE kept SET split = 1 WHERE {is_newest}")
        else:
            rows.run(f"UPDATE kept SET split = 1 WHERE split = 0 AND {_lot(options)} % 10 = 0")
            _move_unseen(rows, "split = 1")
        return {"held out of train, as no row is valid": rows.rows_in("kept WHERE split = 1")}
    if method == "random":
        lots = Ranking(rows, f"SELECT DISTINCT {_lot(options)} FROM kept")
        _assign(rows, [f"{_lot(options)} >= {lot}::UBIGINT" for lot in lots.at(*_tenths(len(lots)))])
        return {"moved to train: user or item unseen there": _move_unseen(rows, "split > 0")}
    report = {"without a time, taken as oldest": rows.rows_in("kept WHERE time IS NULL")}
    if method == "time":
        _assign_by_time(rows, options)
    elif method == "dates":
        report |= _assign_dates(rows, options)
    else:
        _leave_last_out(rows)
    return report


def split_dates(rows: Partitions) -> dict[str, list[str]]:
    """The first and the last time of each split that has any."""
    ends = rows.table(
        "SELECT split, min(time) AS first, max(time) AS last FROM kept WHERE time NOT NULL GROUP BY split",
        "SELECT split, min(first) AS first, max(last) AS last FROM parts GROUP BY split ORDER BY split",
    )
    return {
        ("train", "valid", "test")[row["split"]]: [_date(row["first"]), _date(row["last"])]
        for row in ends.to_pylist()
    }


def test_rows_are_later(rows: Partitions, method: str) -> bool:
    """Whether the test rows follow each user's other rows. Of a split column, the times must show it."""
    if method != "column":
        return method != "random"
    users = """(SELECT min(time) FILTER (split = 2) AS first_test, max(time) FILTER (split < 2) AS last_other
        FROM kept GROUP BY user_id)"""
    return all(
        rows.aggregate(users, "bool_and(first_test >= last_other)", "bool_or(first_test > last_other)")
    )


def _lot(options: DataOptions) -> str:
    """SQL for the hash by which rows are dealt at random: that of their basket, or else of their pair."""
    basket = f"md5_number_lower(concat_ws(chr(31), '{options.split_seed}', user_id, basket_key))"
    return f"(CASE WHEN basket_key IS NULL THEN draw ELSE {basket} END)"


def _tenths(count: int) -> tuple[int, int]:
    """Return the places at which validation and test begin, for 80/10/10."""
    return 8 * count // 10, 9 * count // 10


def _assign(rows: Partitions, conditions: list[str]) -> None:
    """The first SQL condition holds from the start of validation on, and the second from that of test."""
    valid, test = conditions
    rows.run(f"UPDATE kept SET split = if({test}, 2, 1) WHERE {valid}")


def _assign_by_time(rows: Partitions, options: DataOptions) -> None:
    """The rows that one user has at one moment are never separated, as half an order gives the rest away.

    Undated rows are divided at random.
    """
    times = Ranking(rows, f"SELECT {_TIME} FROM kept")
    places = _tenths(len(times))
    middle, *moments = times.at(len(times) // 2, *places)
    tie = f"(CASE WHEN {_undated(rows, middle)} THEN {_lot(options)} ELSE user_hash END)"
    befores = rows.aggregate("kept", *(f"count(*) FILTER ({_TIME} < {double(one)})" for one in moments))
    conditions = []
    for place, moment, before in zip(places, map(double, moments), befores, strict=True):
        [first] = Ranking(rows, f"SELECT {tie} FROM kept WHERE {_TIME} = {moment}").at(place - before)
        conditions.append(f"({_TIME} > {moment} OR {_TIME} = {moment} AND {tie} >= {first}::UBIGINT)")
    _assign(rows, conditions)


def _undated(rows: Partitions, median: float) -> str:
    """SQL for the rows without a time. One that most rows share is no moment but the date of an import."""
    count, shared = rows.aggregate("kept", "count(*)", f"count(*) FILTER (time = {double(median)})")
    return "time IS NULL" + (f" OR time = {double(median)}" if 2 * shared > count else "")


def _assign_dates(rows: Partitions, options: DataOptions) -> dict[str, int]:
    moments = split_moments(options)
    for key, moment in moments.items():
        rows.run(f"UPDATE kept SET split = {_DATED[key][0]} WHERE time >= {double(moment)}")
    for split, name, key in [(0, "training", next(iter(moments))), *(_DATED[key] for key in moments)]:
        if not rows.rows_in(f"kept WHERE split = {split}"):
            first, last = map(_date, rows.aggregate("kept", "min(time)", "max(time)"))
            raise DistRecError(
                f"{key}={getattr(options, key)} leaves no {name} rows; the times run from {first} to {last}"
            )
    if "valid_from" in moments:
        return {}
    # Early stopping needs validation rows.
    rows.run(f"UPDATE kept SET split = 1 WHERE {_newest_tenth(rows)}")
    return {"the newest of train held out, as valid_from is not set": rows.rows_in("kept WHERE split = 1")}


def _newest_tenth(rows: Partitions) -> str:
    """SQL for the newest tenth of the training rows."""
    cut = Ranking(rows, "SELECT time FROM kept WHERE split = 0").quantile(0.9)
    return "false" if cut is None else f"split = 0 AND time > {double(cut)}"


def _validates_by_time(rows: Partitions, is_newest: str) -> bool:
    """Whether the times set a newest tenth apart, and the given test rows, if any, are later ones too."""
    has_test_rows, has_newest = rows.aggregate("kept", "bool_or(split = 2)", f"bool_or({is_newest})")
    return bool(has_newest) and (not has_test_rows or test_rows_are_later(rows, "column"))


def _leave_last_out(rows: Partitions) -> None:
    """Test begins at a user's last basket, and validation at the one before.

    Where repeats are not listed, only the baskets with a new item count. A review is a basket by itself.
    """
    is_alone = "true"
    if not holds_reviews(rows):
        times = Ranking(rows, f"SELECT {_TIME} FROM kept")
        is_alone = _undated(rows, *times.at(len(times) // 2))
    unit = f"coalesce(basket_key, CASE WHEN {is_alone} THEN draw ELSE 0 END)"
    is_wanted = "row_number() OVER (PARTITION BY user_id, item_id ORDER BY time NULLS FIRST, unit) = 1"
    if lists_repeats(find_habits(rows)):
        is_wanted = "liked"
    # One row of each basket that counts is marked, and comes last among its rows from the end.
    rows.run(
        f"""CREATE OR REPLACE TABLE kept AS
        WITH wanted AS (SELECT *, {is_wanted} AS is_wanted FROM (SELECT *, {unit} AS unit FROM kept)),
        marked AS (SELECT *, (is_wanted AND row_number()
                       OVER (PARTITION BY user_id, time, unit ORDER BY is_wanted DESC) = 1)::INT AS mark
                   FROM wanted)
        SELECT * EXCLUDE (unit, is_wanted, mark)
            REPLACE (CASE WHEN sum(mark) OVER (PARTITION BY user_id) < 3 THEN 0
                     ELSE greatest(2 + mark - sum(mark) OVER from_end, 0) END::TINYINT AS split)
        FROM marked
        WINDOW from_end AS (PARTITION BY user_id ORDER BY time DESC NULLS LAST, unit DESC, mark
                            ROWS UNBOUNDED PRECEDING)"""
    )


def _date(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
    except (OverflowError, OSError, ValueError):  # a counter may serve as a time, whatever its size
        return str(seconds)


def _move_unseen(rows: Partitions, movable: str) -> int:
    """An unseen item of a basket stays with the rest of it. Return how many rows are moved."""
    held = rows.rows_in("kept WHERE split > 0")
    items = rows.grouped("SELECT item_id AS key, min(split) AS split FROM kept GROUP BY item_id")
    rows.run(
        f"""UPDATE kept SET split = 0 WHERE {movable}
        AND (user_id NOT IN (SELECT user_id FROM kept WHERE split = 0)
          OR basket_key IS NULL AND item_id IN (FROM unseen))""",
        unseen=items.table("SELECT key FROM grouped GROUP BY key HAVING min(split) > 0"),
    )
    return held - rows.rows_in("kept WHERE split > 0")
