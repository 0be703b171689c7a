"""What the training rows of `kept` show of the users: whether they come back, and to the same items.

The newest tenth of those rows stands for what a model will be asked to predict from the others.
"""

from typing import Any, NamedTuple

from dist_rec.data.interactions.histories import TRAIN
from dist_rec.data.prepared import Sizes
from dist_rec.data.read.workspace import Workspace

HABITS = "repeat_share", "anonymous"  # the fields of `Sizes` that decide what a model is
_FEWEST_REPEATS = 5
# SQL that names a row's basket and its session, as `number_baskets` tells them apart.
_BASKET = """hash(user_hash, time, basket_key,
    CASE WHEN basket_key IS NULL THEN if(time IS NULL, origin::UBIGINT, session_key) END)"""


class Baskets(NamedTuple):
    total: int  # 0 if every row is alone
    mean_rows: float  # in training
    sessions: int  # that have a `session_id`


class _Counts(NamedTuple):
    positives: int
    repeats: int  # those of them whose item the user had a row of before


def find_habits(work: Workspace, keeps_pairs_together: bool = False) -> dict[str, Any]:
    """Return the `HABITS`. A split that `keeps_pairs_together` holds out no repeat to learn from."""
    none = {"repeat_share": 0.0, "anonymous": False}
    if keeps_pairs_together or holds_reviews(work) or not (is_newest := _newest(work)):
        return none
    training = f"SELECT user_hash, draw, time, liked FROM kept WHERE split = {TRAIN}"
    work.run(f"CREATE OR REPLACE TABLE newest AS {training} AND {is_newest}")
    work.run(f"CREATE OR REPLACE VIEW older AS {training} AND NOT coalesce({is_newest}, false)")
    work.run("CREATE OR REPLACE TABLE newcomers AS FROM newest ANTI JOIN older USING (user_hash)")
    of_known_users = work.value("SELECT (SELECT count(*) FROM newest) - count(*) FROM newcomers")
    # A shop whose customers order once has newcomers too, but no later event of theirs to predict.
    stepwise = _event_by_event(work)
    anonymous = stepwise.positives > of_known_users
    counts = stepwise if anonymous else _across_the_cut(work)
    share = counts.repeats / counts.positives if counts.repeats >= _FEWEST_REPEATS else 0.0
    return {"repeat_share": share, "anonymous": anonymous}


def lists_repeats(habits: dict[str, Any]) -> bool:
    return Sizes(**habits).lists_repeats


def holds_reviews(work: Workspace) -> bool:
    """Whether most training rows have a rating or a text of their own. A product's description is none."""
    training = f"FROM kept WHERE split = {TRAIN}"
    rows, rated, has_texts = work.value(f"SELECT (count(*), count(rating), min(tie) < max(tie)) {training}")
    if 2 * rated > rows or not has_texts:
        return 2 * rated > rows
    texts, items = work.value(f"SELECT [count(DISTINCT tie), count(DISTINCT item_id)] {training}")
    return 2 * texts > rows and texts > 1.5 * items


def count_baskets(work: Workspace) -> Baskets:
    sql = f"SELECT count(*), count(DISTINCT {_BASKET}) FROM kept GROUP BY split ORDER BY split"
    rows, baskets = work.table(sql).to_pydict().values()
    sql = "SELECT count(DISTINCT hash(user_hash, session_key)) FROM kept WHERE session_key NOT NULL"
    return Baskets(sum(baskets) if baskets != rows else 0, rows[TRAIN] / baskets[TRAIN], work.value(sql))


def _newest(work: Workspace) -> str | None:
    """SQL for the newest tenth of the training rows. Without times it is any tenth of the baskets."""
    training = f"FROM kept WHERE split = {TRAIN}"
    first, cut, last = work.value(f"SELECT [min(time), quantile_disc(time, 0.9), max(time)] {training}")
    if first != last:
        return f"time {'>=' if cut > first else '>'} '{cut!r}'::DOUBLE"
    return "basket_key % 10 = 0" if work.value(f"SELECT count(basket_key) {training}") else None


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
