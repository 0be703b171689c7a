"""What the training rows of `kept` show of the users: whether they come back, and to the same items.

The newest tenth of those rows stands for what a model will be asked to predict from the others.
"""

from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from dist_rec.data.interactions.histories import TRAIN
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.prepare.quantiles import Ranking
from dist_rec.data.prepared import Sizes
from dist_rec.data.read.workspace import Workspace, double

HABITS = "repeat_share", "anonymous"  # the fields of `Sizes` that decide what a model is
_FEWEST_REPEATS = 5


class _Counts(NamedTuple):
    positives: int
    repeats: int  # those of them whose item the user had a row of before


def find_habits(rows: Partitions, keeps_pairs_together: bool = False) -> dict[str, Any]:
    """Return the `HABITS`. A split that `keeps_pairs_together` holds out no repeat to learn from."""
    if keeps_pairs_together or holds_reviews(rows) or not (is_newest := _newest(rows)):
        return {"repeat_share": 0.0, "anonymous": False}
    parts = pa.concat_tables(rows.each(partial(_count_newest, is_newest)))
    of_known_users, *totals = (int(column.to_numpy().sum()) for column in parts.columns)
    stepwise = _Counts(*totals[:2])
    # A shop whose customers order once has newcomers too, but no later event of theirs to predict.
    anonymous = stepwise.positives > of_known_users
    counts = stepwise if anonymous else _Counts(*totals[2:])
    share = counts.repeats / counts.positives if counts.repeats >= _FEWEST_REPEATS else 0.0
    return {"repeat_share": share, "anonymous": anonymous}


def _count_newest(is_newest: str, work: Workspace, part: int) -> pa.Table:
    training = f"SELECT user_hash, draw, time, liked FROM kept WHERE split = {TRAIN}"
    work.run(f"CREATE OR REPLACE TABLE newest AS {training} AND {is_newest}")
    work.run(f"CREATE OR REPLACE VIEW older AS {training} AND NOT coalesce({is_newest}, false)")
    work.run("CREATE OR REPLACE TABLE newcomers AS FROM newest ANTI JOIN older USING (user_hash)")
    of_known_users = work.value("SELECT (SELECT count(*) FROM newest) - count(*) FROM newcomers")
    counts = of_known_users, *_event_by_event(work), *_across_the_cut(work)
    return pa.table({str(place): [count] for place, count in enumerate(counts)})


def lists_repeats(habits: dict[str, Any]) -> bool:
    return Sizes(**habits).lists_repeats


def holds_reviews(rows: Partitions) -> bool:
    """Whether most training rows have a rating or a text of their own. A product's description is none."""
    training = f"kept WHERE split = {TRAIN}"
    count, rated, first, last = rows.aggregate(training, "count(*)", "count(rating)", "min(tie)", "max(tie)")
    if 2 * rated > count or first == last:
        return 2 * rated > count
    texts = rows.distinct("tie", training)
    return 2 * texts > count and texts > 1.5 * rows.distinct("item_id", training)


def _newest(rows: Partitions) -> str | None:
    """SQL for the newest tenth of the training rows. Without times it is any tenth of the baskets."""
    training = f"kept WHERE split = {TRAIN}"
    times = Ranking(rows, f"SELECT time FROM {training}")
    if times.lowest != times.highest:
        cut = times.quantile(0.9)
        return f"time {'>=' if cut > times.lowest else '>'} {double(cut)}"
    return "basket_key % 10 = 0" if rows.rows_in(f"{training} AND basket_key NOT NULL") else None


def _across_the_cut(work: Workspace) -> _Counts:
    """A list is made once for the whole period, so an item counts once for each user."""
    wanted = "(SELECT DISTINCT draw FROM newest ANTI JOIN newcomers USING (user_hash) WHERE liked)"
    return _Counts(
        positives=work.value(f"SELECT count(*) FROM {wanted}"),
        repeats=work.value(f"SELECT count(*) FROM {wanted} SEMI JOIN older USING (draw)"),
    )


def _event_by_event(work: Workspace) -> _Counts:
    sql = """SELECT [count(*), count(*) FILTER (time > item_first)]
        FROM (SELECT DISTINCT user_hash, draw, time FROM newcomers WHERE liked)
        JOIN (SELECT user_hash, min(time) AS user_first FROM newcomers GROUP BY ALL) USING (user_hash)
        JOIN (SELECT draw, min(time) AS item_first FROM newcomers GROUP BY ALL) USING (draw)
        WHERE time > user_first"""
    return _Counts(*work.value(sql))
