"""Checks of the new rows' ratings, events, weights and times. Each returns its complaint, or None."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import bdtr, bdtrc

from dist_rec.data.read.headers import Headers, listed
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.schemas import PreparedManifest

_CHANCE = 1e-4  # that sound rows look so unlike the earlier ones
_FEWEST_USERS = 10  # whose rows can show a unit or a scale
_TOP_STARS = 5, 10  # of the usual scales, which begin at 1
_DAY = 86_400
_YEAR = 365 * _DAY
_UNIX_1973 = 100_000_000  # dates that are counted in minutes or days, or written as 20240131, are below it
# For each column: its name in the rows, and the SQL for the kind of a row, which may need no such cell.
_CELLS = {
    "rating": ("rating", "event"),
    "event": ("event", "nullif(rating NOT NULL, false)"),
    "timestamp": ("time", "NULL"),
}


def missing_cells(work: Workspace, column: str, headers: Headers) -> str | None:
    """A row is compared with the earlier ones of its kind, so a day of views needs no ratings."""
    name, kind = _CELLS[column]
    rows, blank, expected, users = work.value(
        f"""WITH usual AS (SELECT {kind} AS kind, avg(({name} NOT NULL)::INT) AS filled
                           FROM sample GROUP BY ALL),
                 given AS (SELECT user_id, {kind} AS kind, {name} IS NULL AS is_blank FROM fresh)
        SELECT [count(*), count(*) FILTER (is_blank), avg(coalesce(filled, 0)), count(DISTINCT user_id)]
        FROM (SELECT user_id, is_blank, CASE WHEN given.kind IS NULL
                     THEN coalesce(filled, (SELECT avg(({name} NOT NULL)::INT) FROM sample))
                     ELSE filled END AS filled
              FROM given LEFT JOIN usual ON given.kind IS NOT DISTINCT FROM usual.kind)"""
    )
    is_gone = blank == rows and (1 - expected) ** users < _CHANCE
    is_partly_gone = expected > 0.99 and blank > 0.1 * rows
    if not (is_gone or is_partly_gone):
        return None
    advice = "fill the blank cells" if column in headers.used else _name_it(column, headers)
    return (
        f"{expected:.0%} of the earlier rows of their kind have a value in the {column} column, and "
        f"{blank:,.0f} of the {rows:,.0f} new ones have none; {advice}"
    )


def missing_weights(work: Workspace, headers: Headers) -> str | None:
    sql = """SELECT max(own_weight) > min(own_weight) AS varies FROM sample
        WHERE coalesce(event, -1) IN (SELECT coalesce(event, -1) FROM fresh) GROUP BY event"""
    if "weight" in headers.used or not work.value(f"SELECT bool_or(varies) FROM ({sql})"):
        return None
    return f"the earlier rows have a weight column, and the new ones none; {_name_it('weight', headers)}"


def renamed_headers(headers: Headers, earlier: PreparedManifest, given: Mapping[str, Any]) -> str | None:
    """However few the rows, a header that has gone may be one that has come."""
    new = [header for header in headers.unread if header not in earlier.get("unread", headers.unread)]
    gone = [
        column
        for column in earlier["headers"]
        if column not in (*headers.used, "split") and given.get(column, column) is not None
    ]
    if not (new and gone):
        return None
    keys = ", and ".join(f"columns.{column}=HEADER or columns.{column}=null" for column in gone)
    return f"they lack the earlier {' and '.join(gone)}, and have new headers ({listed(new)}); set {keys}"


def _name_it(column: str, headers: Headers) -> str:
    unread = f" (not read: {listed(headers.unread)})" if headers.unread else ""
    return f"add the column, or name its header with columns.{column}={unread}"


def other_rating_scale(work: Workspace) -> str | None:
    summary = (
        "SELECT [count(rating), min(rating), max(rating), avg(liked::INT)] FROM {} WHERE rating NOT NULL"
    )
    earlier, lowest, highest, usual_likes = work.value(summary.format("sample"))
    rated, new_lowest, new_highest, _ = work.value(summary.format("fresh"))
    if not (earlier and rated):
        return None
    ranges = f"from {new_lowest:g} to {new_highest:g}, and the earlier ones from {lowest:g} to {highest:g}"
    advice = "give them on the earlier scale"
    if highest in _TOP_STARS:
        lowest = min(lowest, 1)  # a shop may have had no bad review yet
    outside = work.value("SELECT count(*) FROM fresh WHERE rating NOT BETWEEN ? AND ?", lowest, highest)
    # On one scale, a rating is the lowest or the highest of n + 1 with a chance of at most 2 / (n + 1).
    if outside > 0.05 * rated and bdtrc(outside - 1, int(rated), 2 / (earlier + 1)) < 0.01:
        return f"their ratings run {ranges}; {advice}"
    # A narrower or reversed scale stays in range, and shows as a loss of likes.
    users, likes = work.value(
        """SELECT [count(*), avg(likes)]
        FROM (SELECT avg(liked::INT) AS likes FROM fresh WHERE rating NOT NULL GROUP BY user_id)"""
    )
    chance = bdtr(round(likes * users), int(users), (usual_likes * earlier + 1) / (earlier + 2))
    if users >= _FEWEST_USERS and likes < usual_likes / 3 and chance < _CHANCE:
        shares = f"{likes:.0%} of their ratings are likes, against {usual_likes:.0%} before"
        return f"{shares}: they run {ranges}; {advice}"
    return None


def other_weight_unit(work: Workspace) -> str | None:
    users, factor = work.value(
        """SELECT [count(*), median(factor)] FROM (
            SELECT median(own_weight / usual) AS factor
            FROM fresh JOIN (SELECT event, median(own_weight) AS usual FROM sample GROUP BY event) AS earlier
                ON fresh.event IS NOT DISTINCT FROM earlier.event
            GROUP BY user_id)"""
    )
    if users < _FEWEST_USERS or 1 / 20 < factor < 20:
        return None
    return f"their weights are typically {factor:.3g} times the earlier ones; give them in the earlier unit"


def other_time_unit(work: Workspace) -> str | None:
    sql = f"SELECT [avg((time < {_UNIX_1973})::INT), min(time), max(time)] FROM {{}}"
    usually_small, _, latest = work.value(sql.format("sample"))
    small, new_earliest, new_latest = work.value(sql.format("fresh"))
    if usually_small is None or small is None:
        return None
    if small > 0 == usually_small or small > 0.5 > 10 * usually_small:
        return (
            f"their timestamps include {new_earliest:.15g}, which is {_date(new_earliest)} in Unix time, and "
            f"the earlier ones end on {_date(latest)}; give Unix time or ISO dates, or set date_format=, "
            "such as date_format=spreadsheet or date_format=%Y%m%d"
        )
    if usually_small == 1 and new_latest > max(_UNIX_1973, 10 * latest):
        return (
            f"their timestamps reach {_date(new_latest)}, and the earlier ones are numbers up to "
            f"{latest:.15g}; give them in the earlier unit"
        )
    return None


def times_ahead(work: Workspace) -> str | None:
    """A row from the future would stay its user's latest, and count as popular now, until that day."""
    first, last = work.value("SELECT quantile_disc(time, [0.01, 0.99]) FROM sample") or (None, None)
    typical = work.value("SELECT median(time) FROM fresh")
    if typical is None:
        return None
    limit = time.time() + _DAY  # a local time may have been read as UTC
    if last is not None and last >= _UNIX_1973:
        reach = max(last - first, _YEAR)
        # A log may be replayed years later, or be generated with dates to come.
        limit = last + reach if last > limit else min(limit, max(last, typical) + reach)
    count, latest = work.value("SELECT [count(*), max(time)] FROM fresh WHERE time > ?", limit)
    if not count:
        return None
    user = work.value("SELECT min(user_id) FROM fresh WHERE time = ?", latest)
    when = "in the future" if latest > time.time() else "far later than all the others"
    return (
        f"{count:,.0f} of them have a timestamp {when}, such as {_date(latest)} for the user {user[:100]!r}; "
        "correct or drop those rows, or set date_format="
    )


def _date(seconds: float) -> str:
    return str(np.datetime64(int(np.clip(seconds, -1e15, 1e15) // _DAY), "D"))
