"""Which equal rows of the table `kept` were exported twice, and which are real lines of one order.

Real twins lie in one file, among rows that have none. A copy lies in another file, or in a stretch of time in
which every row has one. Equal rows with neither a time nor a basket cannot be told from repeats, and stay.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.prepare.quantiles import Ranking

DUPLICATES = "dropped: exported twice"  # in the report
_SHORTEST_STRETCH = 30  # different rows
_SHORTEST_LOG = 5  # in which all of them are the stretch
_IS_DATED = "(time NOT NULL OR basket_key NOT NULL)"
_ROW = "hash(draw, time, rating, event, liked, own_weight, quantity, basket_key, session_key, split, tie)"
# Stretches run in this order.
_KEY = f"{{'time': coalesce(time, 'inf'), 'user_hash': user_hash, 'row': {_ROW}}}"
_LINES = f"(SELECT origin, {_KEY} AS key FROM kept WHERE {_IS_DATED})"


def drop_duplicates(rows: Partitions, rule: str) -> int:
    """Delete the copies, and return their count. `rule` is `repeats=`."""
    dated = f"kept WHERE {_IS_DATED}"
    lines, different, first, last = rows.aggregate(
        dated, "count(*)", f"count(DISTINCT {_ROW})", "min(file)", "max(file)"
    )
    if lines == different:
        return 0
    # A partitioned export scatters a day's equal rows over its files, and these rules were asked to add them.
    if first < last and rule not in ("sum", "log"):
        _drop_from_other_files(rows)
    shortest = min(_SHORTEST_STRETCH, max(different, _SHORTEST_LOG))
    for copies in 2, 3:
        while stretches := _copied_stretches(rows, copies, shortest):
            _thin_out(rows, stretches, copies)
    return lines - rows.rows_in(dated)


def _drop_from_other_files(rows: Partitions) -> None:
    """Each row is taken from the one file that has it most often, as an update would."""
    rows.run(
        f"""DELETE FROM kept
        USING (SELECT row, arg_max(file, count) AS fullest
               FROM (SELECT {_ROW} AS row, file, count(*) AS count FROM kept WHERE {_IS_DATED} GROUP BY ALL)
               GROUP BY row HAVING count(*) > 1) AS shared
        WHERE {_ROW} = shared.row AND file <> fullest"""
    )


def _copied_stretches(rows: Partitions, copies: int, shortest: int) -> pa.Table | None:
    """Return the `first` and `last` key of each stretch in which every count is a multiple of `copies`.

    A stretch runs through the rows of all users, so these are partitioned by time. It is `opened` by the row
    before it, unless that lies in an earlier partition.
    """
    counts = f"(SELECT count(*) AS count FROM kept WHERE {_IS_DATED} GROUP BY {_ROW})"
    if rows.rows_in(f"{counts} WHERE count % {copies} = 0") < shortest:
        return None
    cuts = Ranking(rows, f"SELECT key.time FROM {_LINES}").rough_cuts(rows.count)
    in_order = rows.grouped(
        f"SELECT key, count(*) % {copies} = 0 AS is_multiple FROM {_LINES} GROUP BY key",
        partial(_places, cuts),
    )
    return in_order.table(
        f"""SELECT min(key) AS first, max(key) AS last, count(*) FILTER (is_multiple) AS length,
               NOT bool_and(is_multiple) AS opened
        FROM (SELECT key, is_multiple, sum((NOT is_multiple)::INT) OVER in_order AS stretch FROM grouped
              WINDOW in_order AS (ORDER BY key.time, key.user_hash, key.row ROWS UNBOUNDED PRECEDING)
              QUALIFY is_multiple OR coalesce(lead(is_multiple) OVER in_order, true))
        GROUP BY stretch QUALIFY length >= {shortest} OR NOT opened OR stretch = max(stretch) OVER ()""",
        f"""SELECT min(first) AS first, max(last) AS last
        FROM (SELECT *, sum(opened::INT) OVER (ORDER BY first ROWS UNBOUNDED PRECEDING) AS stretch FROM parts)
        GROUP BY stretch HAVING sum(length) >= {shortest}""",
    )


def _places(cuts: np.ndarray, lines: pa.Table) -> np.ndarray:
    """Return the middle of each line's partition. A time that spans several is divided by the users."""
    times, hashes = (column.to_numpy() for column in lines["key"].flatten()[:2])
    first = np.searchsorted(cuts, times)
    spanned = np.searchsorted(cuts, times, "right") - first + 1
    parts = first + ((hashes >> np.uint64(32)).astype(np.int64) * spanned >> 32)
    return ((parts + 0.5) / (len(cuts) + 1) * 2.0**64).astype(np.uint64)


def _thin_out(rows: Partitions, stretches: pa.Table, copies: int) -> None:
    rows.run(
        f"""DELETE FROM kept WHERE origin IN (
            SELECT origin FROM {_LINES} ASOF JOIN stretches ON key >= first WHERE key <= last
            WINDOW equal AS (PARTITION BY key.row)
            QUALIFY count(*) OVER equal % {copies} = 0
                AND row_number() OVER (equal ORDER BY origin) > count(*) OVER equal // {copies})""",
        stretches=stretches,
    )
