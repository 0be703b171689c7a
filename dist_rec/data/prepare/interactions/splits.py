"""Which rows are held out. Ties are settled by `draw`, a hash of the seed, the user and the item."""

from dist_rec.data.read.workspace import Workspace


def assign_splits(work: Workspace, method: str) -> dict[str, int]:
    """Set `kept.split`; return counts of the rows that needed special treatment."""
    if method == "column":
        if work.value("SELECT count(*) FROM kept WHERE split = 1"):
            return {}
        # Early stopping needs validation rows.
        return {"held out of train, as no row is valid": _hold_out_validation(work)}
    report = {}
    if method == "random":
        _assign_tenths(work, "draw")
        report["moved to train: user or item unseen there"] = _move_unseen(work, "split > 0")
        return report
    report["without a time, taken as oldest"] = work.value("SELECT count(*) - count(time) FROM kept")
    if method == "time":
        _assign_tenths(work, "(coalesce(time, '-inf'), draw)")
    else:
        from_end = "row_number() OVER (PARTITION BY user_id ORDER BY time DESC NULLS LAST, draw DESC)"
        enough = "count(*) OVER (PARTITION BY user_id) >= 3"
        _assign(work, f"CASE WHEN {enough} THEN greatest(3 - {from_end}, 0) ELSE 0 END")
    return report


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


def _assign_tenths(work: Workspace, key: str) -> None:
    """80/10/10 in the order of `key`. Only the keys are sorted, to find where each split begins."""
    rows = work.value("SELECT count(*) FROM kept")
    work.run(f"CREATE TABLE held AS SELECT {key} AS key FROM kept ORDER BY key OFFSET {8 * rows // 10}")
    for code, place in (1, 0), (2, 9 * rows // 10 - 8 * rows // 10):
        work.run(
            f"UPDATE kept SET split = {code} WHERE {key} >= (SELECT key FROM held WHERE rowid = {place})"
        )
    work.run("DROP TABLE held")


def _assign(work: Workspace, split: str) -> None:
    work.run(f"CREATE OR REPLACE TABLE kept AS SELECT * REPLACE (({split})::TINYINT AS split) FROM kept")


def _move_unseen(work: Workspace, movable: str) -> int:
    return work.value(
        f"""UPDATE kept SET split = 0 WHERE {movable}
        AND (user_id NOT IN (SELECT user_id FROM kept WHERE split = 0)
          OR item_id NOT IN (SELECT item_id FROM kept WHERE split = 0))"""
    )


def _hold_out_validation(work: Workspace) -> int:
    held = work.value("UPDATE kept SET split = 1 WHERE split = 0 AND draw % 10 = 0")
    return held - _move_unseen(work, "split = 1")
