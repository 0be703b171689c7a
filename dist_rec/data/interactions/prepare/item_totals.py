"""The number and the weight of each item's positives in the table `kept`: of all time, and of late."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from dist_rec.data.interactions.histories import TRAIN
from dist_rec.data.interactions.item_changes import TOTALS
from dist_rec.data.interactions.recency import RECENT_SHARE, USUAL_USERS, most_recent_rows
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.prepare.quantiles import Ranking
from dist_rec.data.read.workspace import double

# The rows that stand for their user and item in training, and when every row is read.
IN_TRAINING = f"split = {TRAIN} AND replaced > {TRAIN}"
IN_ALL = f"replaced = {NEVER}"
VIEWS = {"train": IN_TRAINING, "all": IN_ALL}


class Limits(NamedTuple):
    """With these, what a user adds to the totals follows from their own rows."""

    since: float | None  # the time from which a row is recent
    most_recent: int  # rows of one user
    heaviest: float  # that a row counts for


def find_limits(rows: Partitions) -> dict[str, Limits]:
    """Return those of each of the `VIEWS`."""
    lightest, heaviest = rows.aggregate("kept", "min(weight)", "max(weight)")
    return {
        name: Limits(*_recent(rows, view), heaviest if lightest == heaviest else _usual_weight(rows, view))
        for name, view in VIEWS.items()
    }


def _usual_weight(rows: Partitions, view: str) -> float:
    """Return what the `USUAL_USERS` reach with their heaviest positive."""
    heaviest = Ranking(rows, f"SELECT max(weight) FROM kept WHERE liked AND {view} GROUP BY user_hash")
    return heaviest.quantile(USUAL_USERS) or 0.0


def _recent(rows: Partitions, view: str) -> tuple[float | None, int]:
    """Return when the newest rows begin, if no user has more of them than the number that is returned."""
    dated = f"{view} AND time NOT NULL"
    times = Ranking(rows, f"SELECT time FROM kept WHERE {dated}")
    most = most_recent_rows(len(times))
    since = times.quantile(1 - RECENT_SHARE)
    if since is not None and rows.rows_in(f"({_floods(f'{view} AND time >= {double(since)}', most)})"):
        left = Ranking(
            rows, f"SELECT time FROM kept WHERE {dated} AND origin NOT IN ({_surplus(dated, most)})"
        )
        since = left.quantile(max(0.0, 1 - RECENT_SHARE * len(times) / len(left)))
    return since, most


def _floods(condition: str, most: int) -> str:
    return f"SELECT user_hash FROM kept WHERE {condition} GROUP BY user_hash HAVING count(*) > {most}"


def _surplus(condition: str, most: int) -> str:
    """SQL for the `origin` of the rows that meet the condition, beyond each user's `most` newest."""
    return f"""SELECT origin FROM kept WHERE {condition} AND user_hash IN ({_floods(condition, most)})
        QUALIFY row_number() OVER (PARTITION BY user_hash ORDER BY time DESC, draw) > {most}"""


def item_totals(rows: Partitions, item: str, limits: Mapping[str, Limits]) -> pa.Table:
    """Return the column `item`, in order, and the `TOTALS`."""
    marks = []
    sums = {}
    for name, view in VIEWS.items():
        since, most, heaviest = limits[name]
        window = "false" if since is None else f"{view} AND time >= {double(since)}"
        marks.append(f"{window} AND origin NOT IN ({_surplus(window, most)}) AS is_{name}_recent")
        weight = f"least(weight::DOUBLE, {double(heaviest)})"
        for count, total, chosen in (
            ("positives", "weight", view),
            ("recent", "recent_weight", f"is_{name}_recent"),
        ):
            sums[f"{name}_{count}"] = f"count(*) FILTER (liked AND {chosen})"
            sums[f"{name}_{total}"] = f"coalesce(fsum({weight}) FILTER (liked AND {chosen}), 0)"
    items = rows.grouped(
        f"""SELECT {item} AS key, {", ".join(f"{sums[name]} AS {name}" for name in TOTALS)}
        FROM (SELECT *, {", ".join(marks)} FROM kept) GROUP BY {item}"""
    )
    # Threads and partitions add in any order. Rounding to single precision hides the difference.
    totals = (
        f"fsum({name})::FLOAT AS {name}" if name.endswith("weight") else f"sum({name})::BIGINT AS {name}"
        for name in TOTALS
    )
    return items.table(
        f"SELECT key AS {item}, {', '.join(totals)} FROM grouped GROUP BY key", f"FROM parts ORDER BY {item}"
    )
