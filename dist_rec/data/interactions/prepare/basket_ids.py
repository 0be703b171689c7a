"""The `basket_id` and `session_id` columns: their keys, their checks, and the baskets' times."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.baskets import KEY_MARK, LONGEST_BASKET
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.read.cells import filled
from dist_rec.data.read.headers import Headers, Misfit
from dist_rec.data.read.workspace import Workspace

KEYS = {"basket_id": "basket_key", "session_id": "session_key"}
_FEWEST_ROWS = 20  # that can show an id to be something else
_DAY = 86_400


class Misfits(NamedTuple):
    columns: list[str]  # that are not read
    notes: list[str]


def with_keys(work: Workspace, rows: pa.Table) -> pa.Table:
    """Replace the ids by their keys. MD5 is slow, so each id's is worked out once."""
    for column, key in KEYS.items():
        keys = pa.nulls(len(rows), pa.uint64())
        if rows[column].null_count < len(rows):
            ids = one_chunk(rows[column]).dictionary_encode()
            work.db.register("ids", pa.table({"id": ids.dictionary}))
            sql = f"""SELECT CASE WHEN prefix(id, $1) THEN try_cast(id[2:] AS UBIGINT)
                WHEN {filled("id")} THEN md5_number_lower(id) END FROM ids"""
            keys = one_chunk(work.table(sql, KEY_MARK)[0]).take(ids.indices)
        rows = rows.drop_columns(column).append_column(key, keys)
    return rows


def drop_misfit_ids(rows: Partitions, headers: Headers, trusted: Iterable[str] = ()) -> Misfits:
    """Blank in `kept` the ids that are no baskets or sessions.

    A whole column that does not fit is left unread with a note, unless the user has named it. Earlier rows
    have proved the `trusted` columns.
    """
    misfits = Misfits([], [])
    for column, key in KEYS.items():
        if column not in headers.used:
            continue
        if headers.used[column] == headers.used["user_id"]:
            _require_sessions_of_several_rows(rows, headers.used[column][0], column in trusted)
            continue
        values = rows.grouped(
            f"""SELECT {key} AS key, count(*) AS rows, max(time) - min(time) AS span
            FROM kept WHERE {key} NOT NULL AND liked GROUP BY user_hash, {key}"""
        )
        # Such as the 0 that an export gives to every row without an order.
        placeholders = values.table(
            f"""SELECT key, sum(rows)::BIGINT AS rows FROM grouped
            GROUP BY key HAVING count(*) > 2 AND 2 * sum(rows) FILTER (span > {_DAY}) > sum(rows)"""
        )
        misplaced = int(placeholders["rows"].to_numpy().sum())
        if column in trusted or not (
            reason := _objection(rows, values, key, misplaced, headers.is_guess(column))
        ):
            if misplaced:
                sql = f"UPDATE kept SET {key} = NULL WHERE {key} IN (SELECT key FROM placeholders)"
                rows.run(sql, placeholders=placeholders)
            continue
        header = headers.used[column][0]
        if column in headers.mapped:
            raise DistRecError(
                f"the header {header!r} cannot be the {column}: {reason}. Name another, "
                f"or set columns.{column}=null"
            )
        rows.run(f"UPDATE kept SET {key} = NULL")
        misfits.columns.append(column)
        misfits.notes.append(str(Misfit(header, column, reason)))
    return misfits


def _objection(rows: Partitions, values: Partitions, key: str, misplaced: int, is_guess: bool) -> str | None:
    """`values` has a group for each user and id, and `misplaced` counts the rows that have a placeholder."""
    count, groups, ids, dated = values.aggregate(
        "grouped", "sum(rows)", "count(*)", "count(DISTINCT key)", "count(span)"
    )
    if not groups or count < _FEWEST_ROWS:
        return None
    if 2 * misplaced > count:
        return "many users share each value, and a user's rows of one value lie days apart"
    if not dated and groups > 2 * ids and (is_guess or ids == 1):
        return "many users share each value, and there are no times to show that it names an order or a visit"
    if 2 * groups <= count:  # most rows have company, which a line number or a row's own id cannot give
        return None
    count, moments, ids_at_moments = rows.aggregate(
        f"kept WHERE {key} NOT NULL AND time NOT NULL",
        "count(*)",
        "count(DISTINCT (user_hash, time))",
        f"count(DISTINCT (user_hash, time, {key}))",
    )
    with_same_time = count - moments
    with_same_id = count - ids_at_moments
    if with_same_time >= _FEWEST_ROWS and 10 * with_same_id < with_same_time:
        return "the rows that a user has at one time each have another value, as the lines of an order do"
    return None


def _require_sessions_of_several_rows(rows: Partitions, header: str, is_trusted: bool) -> None:
    count, sessions = rows.aggregate("kept", "count(*)", "count(DISTINCT user_hash)")
    if not is_trusted and count == sessions >= _FEWEST_ROWS:
        raise DistRecError(
            f"there is no user_id column, and {header!r} cannot stand for it, as every row has another "
            "value; name the users or the sessions with columns.user_id="
        )


def date_baskets(rows: Partitions) -> None:
    """Do to `kept` what `basket_times` does to a request, so that no cut in time can divide a basket."""
    rows.run(
        f"""UPDATE kept SET time = last
        FROM (SELECT user_hash, basket_key, max(time) AS last FROM kept
              WHERE basket_key NOT NULL AND liked GROUP BY ALL
              HAVING max(time) - min(time) <= {LONGEST_BASKET}
                 AND (min(time) < max(time) OR count(time) < count(*))) AS spread
        WHERE kept.user_hash = spread.user_hash AND kept.basket_key = spread.basket_key AND liked"""
    )
