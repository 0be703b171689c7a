"""Which rows are held out. A row's `draw` is a hash of the seed, the user and the item.

The rows of a basket have one time, so a cut in time never divides one.
"""

from datetime import UTC, datetime

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.prepare.dates import split_moments
from dist_rec.data.interactions.prepare.habits import find_habits, holds_reviews, lists_repeats
from dist_rec.data.read.workspace import Workspace

_NEWEST_TENTH = "split = 0 AND time > (SELECT quantile_disc(time, 0.9) FROM kept WHERE split = 0)"
_DATED = {"valid_from": (1, "validation", "valid_from"), "test_from": (2, "test", "test_from")}


def assign_splits(work: Workspace, method: str, options: DataOptions) -> dict[str, int]:
    """Set `kept.split`; return counts of the rows that needed special treatment."""
    if method == "column":
        if work.value("SELECT count(*) FROM kept WHERE split = 1"):
            return {}
        # Early stopping needs validation rows.
        held = _hold_out_newest(work) if _validates_by_time(work) else _hold_out_at_random(work, options)
        return {"held out of train, as no row is valid": held}
    report = {}
    if method == "random":
        _assign_tenths(work, _lot(options), distinct=True)
        report["moved to train: user or item unseen there"] = _move_unseen(work, "split > 0")
        return report
    report["without a time, taken as oldest"] = work.value("SELECT count(*) - count(time) FROM kept")
    if method == "time":
        _assign_tenths(work, _time_order(work, options))
    elif method == "dates":
        report |= _assign_dates(work, options)
    else:
        _leave_last_out(work)
    return report


def split_dates(work: Workspace) -> dict[str, list[str]]:
    """The first and the last time of each split that has any."""
    sql = "SELECT split, min(time) AS first, max(time) AS last FROM kept WHERE time NOT NULL GROUP BY split"
    return {
        ("train", "valid", "test")[row["split"]]: [_date(row["first"]), _date(row["last"])]
        for row in work.table(f"{sql} ORDER BY split").to_pylist()
    }


def test_rows_are_later(work: Workspace, method: str) -> bool:
    """Whether the test rows follow each user's other rows. Of a split column, the times must show it."""
    if method != "column":
        return method != "random"
    return bool(
        work.value(
            """SELECT bool_and(first_test >= last_other) AND bool_or(first_test > last_other)
            FROM (SELECT min(time) FILTER (split = 2) AS first_test,
                         max(time) FILTER (split < 2) AS last_other
                  FROM kept GROUP BY user_id)"""
        )
    )


def _lot(options: DataOptions) -> str:
    """SQL for the hash by which rows are dealt at random: that of their basket, or else of their pair."""
    basket = f"md5_number_lower(concat_ws(chr(31), '{options.split_seed}', user_id, basket_key))"
    return f"(CASE WHEN basket_key IS NULL THEN draw ELSE {basket} END)"


def _time_order(work: Workspace, options: DataOptions) -> str:
    """SQL that sorts the rows by time, and never separates those that one user has at one moment.

    Half of an order would give its other half away. Undated rows are divided at random.
    """
    return f"(coalesce(time, '-inf'), CASE WHEN {_undated(work)} THEN {_lot(options)} ELSE user_hash END)"


def _undated(work: Workspace) -> str:
    """SQL for the rows without a time. One that most rows share is no moment but the date of an import."""
    shared = "SELECT median(time) FROM kept"
    is_import = work.value(f"SELECT 2 * count(*) FILTER (time = ({shared})) > count(*) FROM kept")
    return "time IS NULL" + (f" OR time = {work.value(shared)!r}::DOUBLE" if is_import else "")


def _assign_tenths(work: Workspace, key: str, distinct: bool = False) -> None:
    """80/10/10 of the rows, or of the `distinct` keys, in the order of `key`.

    Only the keys are sorted, to find where each split begins.
    """
    keys = f"(SELECT {'DISTINCT' if distinct else ''} {key} AS key FROM kept)"
    rows = work.value(f"SELECT count(*) FROM {keys}")
    work.run(f"CREATE TABLE held AS FROM {keys} ORDER BY key OFFSET {8 * rows // 10}")
    for code, place in (1, 0), (2, 9 * rows // 10 - 8 * rows // 10):
        work.run(
            f"UPDATE kept SET split = {code} WHERE {key} >= (SELECT key FROM held WHERE rowid = {place})"
        )
    work.run("DROP TABLE held")


def _assign_dates(work: Workspace, options: DataOptions) -> dict[str, int]:
    moments = split_moments(options)
    for key, moment in moments.items():
        work.run("UPDATE kept SET split = ? WHERE time >= ?", _DATED[key][0], moment)
    for split, name, key in [(0, "training", next(iter(moments))), *(_DATED[key] for key in moments)]:
        if not work.value("SELECT count(*) FROM kept WHERE split = ?", split):
            first, last = (_date(work.value(f"SELECT {end}(time) FROM kept")) for end in ("min", "max"))
            raise DistRecError(
                f"{key}={getattr(options, key)} leaves no {name} rows; the times run from {first} to {last}"
            )
    if "valid_from" in moments:
        return {}
    # Early stopping needs validation rows.
    return {"the newest of train held out, as valid_from is not set": _hold_out_newest(work)}


def _validates_by_time(work: Workspace) -> bool:
    """Whether the times set a newest tenth apart, and the given test rows, if any, are later ones too."""
    has_test_rows = work.value("SELECT count(*) FROM kept WHERE split = 2")
    has_newest = work.value(f"SELECT count(*) FROM kept WHERE {_NEWEST_TENTH}")
    return bool(has_newest) and (not has_test_rows or test_rows_are_later(work, "column"))


def _hold_out_newest(work: Workspace) -> int:
    return work.value(f"UPDATE kept SET split = 1 WHERE {_NEWEST_TENTH}")


def _leave_last_out(work: Workspace) -> None:
    """Test begins at a user's last basket, and validation at the one before.

    Where repeats are not listed, only the baskets with a new item count. A review is a basket by itself.
    """
    is_alone = "true" if holds_reviews(work) else _undated(work)
    unit = f"coalesce(basket_key, CASE WHEN {is_alone} THEN draw ELSE 0 END)"
    is_wanted = "row_number() OVER (PARTITION BY user_id, item_id ORDER BY time NULLS FIRST, unit) = 1"
    if lists_repeats(find_habits(work)):
        is_wanted = "liked"
    # One row of each basket that counts is marked, and comes last among its rows from the end.
    work.run(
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


def _move_unseen(work: Workspace, movable: str) -> int:
    """An unseen item of a basket stays with the rest of it."""
    return work.value(
        f"""UPDATE kept SET split = 0 WHERE {movable}
        AND (user_id NOT IN (SELECT user_id FROM kept WHERE split = 0)
          OR basket_key IS NULL AND item_id NOT IN (SELECT item_id FROM kept WHERE split = 0))"""
    )


def _hold_out_at_random(work: Workspace, options: DataOptions) -> int:
    held = work.value(f"UPDATE kept SET split = 1 WHERE split = 0 AND {_lot(options)} % 10 = 0")
    return held - _move_unseen(work, "split = 1")
