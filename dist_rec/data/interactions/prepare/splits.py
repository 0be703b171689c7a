"""Which rows are held out. A row's `draw` is a hash of the seed, the user and the item."""

from datetime import UTC, datetime

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.prepare.dates import split_moments
from dist_rec.data.read.workspace import Workspace

_NEWEST_TENTH = "split = 0 AND time > (SELECT quantile_disc(time, 0.9) FROM kept WHERE split = 0)"
_DATED = {"valid_from": (1, "validation", "valid_from"), "test_from": (2, "test", "test_from")}


def assign_splits(work: Workspace, method: str, options: DataOptions, has_repeats: bool) -> dict[str, int]:
    """Set `kept.split`; return counts of the rows that needed special treatment."""
    if method == "column":
        if work.value("SELECT count(*) FROM kept WHERE split = 1"):
            return {}
        # Early stopping needs validation rows.
        held = _hold_out_newest(work) if _validates_by_time(work) else _hold_out_at_random(work)
        return {"held out of train, as no row is valid": held}
    report = {}
    if method == "random":
        _assign_tenths(work, "draw")
        report["moved to train: user or item unseen there"] = _move_unseen(work, "split > 0")
        return report
    report["without a time, taken as oldest"] = work.value("SELECT count(*) - count(time) FROM kept")
    if method == "time":
        _assign_tenths(work, _time_order(work))
    elif method == "dates":
        report |= _assign_dates(work, options)
    else:
        _leave_last_out(work, has_repeats)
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


def _time_order(work: Workspace) -> str:
    """SQL that sorts the rows by time, and never separates those that one user has at one moment.

    Half of an order would give its other half away. A time that most rows share is no moment but the date of
    an import, so those rows are divided at random, as are the rows without a time.
    """
    shared = "SELECT median(time) FROM kept"
    is_import = work.value(f"SELECT 2 * count(*) FILTER (time = ({shared})) > count(*) FROM kept")
    undated = "time IS NULL" + (f" OR time = {work.value(shared)!r}::DOUBLE" if is_import else "")
    return f"(coalesce(time, '-inf'), CASE WHEN {undated} THEN draw ELSE user_hash END)"


def _assign_tenths(work: Workspace, key: str) -> None:
    """80/10/10 in the order of `key`. Only the keys are sorted, to find where each split begins."""
    rows = work.value("SELECT count(*) FROM kept")
    work.run(f"CREATE TABLE held AS SELECT {key} AS key FROM kept ORDER BY key OFFSET {8 * rows // 10}")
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


def _leave_last_out(work: Workspace, has_repeats: bool) -> None:
    """Test begins at the first row of a user's last new item, and validation at that of the one before."""
    new = "1"
    if has_repeats:
        new = "(row_number() OVER (PARTITION BY user_id, item_id ORDER BY time NULLS FIRST) = 1)::INT"
    work.run(
        f"""CREATE OR REPLACE TABLE kept AS
        SELECT * EXCLUDE new REPLACE (CASE WHEN sum(new) OVER (PARTITION BY user_id) < 3 THEN 0
            ELSE greatest(2 + new - sum(new) OVER from_end, 0) END::TINYINT AS split)
        FROM (SELECT *, {new} AS new FROM kept)
        WINDOW from_end AS (PARTITION BY user_id ORDER BY time DESC NULLS LAST, draw DESC, new
                            ROWS UNBOUNDED PRECEDING)"""
    )


def _date(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
    except (OverflowError, OSError, ValueError):  # a counter may serve as a time, whatever its size
        return str(seconds)


def _move_unseen(work: Workspace, movable: str) -> int:
    return work.value(
        f"""UPDATE kept SET split = 0 WHERE {movable}
        AND (user_id NOT IN (SELECT user_id FROM kept WHERE split = 0)
          OR item_id NOT IN (SELECT item_id FROM kept WHERE split = 0))"""
    )


def _hold_out_at_random(work: Workspace) -> int:
    held = work.value("UPDATE kept SET split = 1 WHERE split = 0 AND draw % 10 = 0")
    return held - _move_unseen(work, "split = 1")
