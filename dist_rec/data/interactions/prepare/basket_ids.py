"""The `basket_id` and `session_id` columns: their keys, their checks, and the baskets' times."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.baskets import KEY_MARK, LONGEST_BASKET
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


def drop_misfit_ids(work: Workspace, headers: Headers, trusted: Iterable[str] = ()) -> Misfits:
    """Blank in `kept` the ids that are no baskets or sessions.

    A whole column that does not fit is left unread with a note, unless the user has named it. Earlier rows
    have proved the `trusted` columns.
    """
    misfits = Misfits([], [])
    for column, key in KEYS.items():
        if column not in headers.used:
            continue
        if headers.used[column] == headers.used["user_id"]:
            _require_sessions_of_several_rows(work, headers.used[column][0], column in trusted)
            continue
        work.run(
            f"""CREATE OR REPLACE TABLE id_groups AS
            SELECT {key} AS key, count(*) AS rows, max(time) - min(time) AS span
            FROM kept WHERE {key} NOT NULL AND liked GROUP BY user_hash, {key}"""
        )
        # Such as the 0 that an export gives to every row without an order.
        work.run(
            f"""CREATE OR REPLACE TABLE placeholders AS SELECT key, sum(rows) AS rows FROM id_groups
            GROUP BY key HAVING count(*) > 2 AND 2 * sum(rows) FILTER (span > {_DAY}) > sum(rows)"""
        )
        if column in trusted or not (reason := _objection(work, key, headers.is_guess(column))):
            work.run(f"UPDATE kept SET {key} = NULL WHERE {key} IN (SELECT key FROM placeholders)")
            continue
        header = headers.used[column][0]
        if column in headers.mapped:
            raise DistRecError(
                f"the header {header!r} cannot be the {column}: {reason}. Name another, "
                f"or set columns.{column}=null"
            )
        work.run(f"UPDATE kept SET {key} = NULL")
        misfits.columns.append(column)
        misfits.notes.append(str(Misfit(header, column, reason)))
    return misfits


def _objection(work: Workspace, key: str, is_guess: bool) -> str | None:
    rows, groups, ids, dated = work.value(
        "SELECT [coalesce(sum(rows), 0), count(*), count(DISTINCT key), count(span)] FROM id_groups"
    )
    if rows < _FEWEST_ROWS:
        return None
    if 2 * work.value("SELECT coalesce(sum(rows), 0) FROM placeholders") > rows:
        return "many users share each value, and a user's rows of one value lie days apart"
    if not dated and groups > 2 * ids and (is_guess or ids == 1):
        return "many users share each value, and there are no times to show that it names an order or a visit"
    if 2 * groups <= rows:  # most rows have company, which a line number or a row's own id cannot give
        return None
    with_same_time, with_same_id = work.value(
        f"""SELECT [count(*) - count(DISTINCT (user_hash, time)),
                    count(*) - count(DISTINCT (user_hash, time, {key}))]
        FROM kept WHERE {key} NOT NULL AND time NOT NULL"""
    )
    if with_same_time >= _FEWEST_ROWS and 10 * with_same_id < with_same_time:
        return "the rows that a user has at one time each have another value, as the lines of an order do"
    return None


def _require_sessions_of_several_rows(work: Workspace, header: str, is_trusted: bool) -> None:
    rows, sessions = work.value("SELECT [count(*), count(DISTINCT user_hash)] FROM kept")
    if not is_trusted and rows == sessions >= _FEWEST_ROWS:
        raise DistRecError(
            f"there is no user_id column, and {header!r} cannot stand for it, as every row has another "
            "value; name the users or the sessions with columns.user_id="
        )


def date_baskets(work: Workspace) -> None:
    """Do to `kept` what `basket_times` does to a request, so that no cut in time can divide a basket."""
    work.run(
        f"""UPDATE kept SET time = last
        FROM (SELECT user_hash, basket_key, max(time) AS last FROM kept
              WHERE basket_key NOT NULL AND liked GROUP BY ALL
              HAVING max(time) - min(time) <= {LONGEST_BASKET}
                 AND (min(time) < max(time) OR count(time) < count(*))) AS spread
        WHERE kept.user_hash = spread.user_hash AND kept.basket_key = spread.basket_key AND liked"""
    )
