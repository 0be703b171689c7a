"""The check that the new rows' items belong to their users, as they do not if a column was sorted alone.

A user's own new items should suit their history better than other users' new items do. How much better is
learned from the newest of the earlier rows, so data without personal taste is never refused. It needs no
model, and so holds for every model and for a run's first update.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.special import stdtr

from dist_rec.core.ragged import one_chunk
from dist_rec.core.sparse import unit_rows
from dist_rec.data.read.workspace import Workspace

_FEWEST_USERS = 10
_MOST_USERS = 500
_HISTORY = 100  # rows of a user
_TARGETS = 20
_CHANCE = 1e-3
_AT_RANDOM = 0.5
# SQL. People of every taste take what is on sale. Its share of the rows jumps, which no shuffle brings about.
_PROMOTED = """SELECT item
    FROM (SELECT item_id, count(*) / sum(count(*)) OVER () AS share, count(DISTINCT user_id) AS users
          FROM fresh GROUP BY item_id)
    JOIN numbered_items USING (item_id)
    JOIN (SELECT item, count(*) / sum(count(*)) OVER () AS usual FROM sample GROUP BY item) ON item = number
    WHERE users >= 10 AND share > greatest(0.01, 2 * usual)"""


def shuffled(work: Workspace) -> str | None:
    # A history is surer evidence than a user's other new rows, which a sorted column makes alike.
    known, everyone = work.value(
        """SELECT [count(DISTINCT user_id) FILTER (user_id IN (SELECT user_id FROM numbered_users)),
                   count(DISTINCT user_id)] FROM fresh"""
    )
    known_only = known >= max(_FEWEST_USERS, everyone / 2)
    if everyone < _FEWEST_USERS:
        return None
    fresh = "SELECT user_hash, number AS item, draw FROM fresh JOIN numbered_items USING (item_id)"
    now = _fits(work, "FROM sample", "FROM old", f"{fresh} WHERE item NOT IN ({_PROMOTED})", known_only)
    if len(now) < _FEWEST_USERS or now.mean() - _AT_RANDOM > (1 - _AT_RANDOM) / 3:
        return None
    since = work.value("SELECT quantile_disc(time, 0.9) FROM sample")
    is_newest = "draw % 10 = 0"
    if work.value("SELECT avg((time < ?)::INT) > 0.5 FROM sample", since):
        is_newest = f"coalesce(time >= {since!r}, false)"
    older = f"FROM sample WHERE NOT ({is_newest})"
    before = _fits(work, older, older, f"FROM sample WHERE {is_newest}", known_only)
    if len(before) < _FEWEST_USERS:
        return None
    gain = now.mean() - _AT_RANDOM
    usual_gain = before.mean() - _AT_RANDOM
    error = np.sqrt(now.var(ddof=1) / len(now) + before.var(ddof=1) / len(before)) + 1e-9
    if usual_gain <= 0 or gain > usual_gain / 3:
        return None
    if stdtr(min(len(now), len(before)) - 1, (gain - usual_gain) / error) > _CHANCE:
        return None
    return (
        "their items seem shuffled: a user's own item suits their history better than another user's item in "
        f"{now.mean():.0%} of the cases, against {before.mean():.0%} in the earlier rows and 50% by chance; "
        "check how the file's columns were sorted or joined"
    )


def _fits(work: Workspace, company: str, past: str, later: str, known_only: bool) -> np.ndarray:
    """For each of some users, return how often their `later` items suit them better than others' items.

    A user who is not in the `past` is left out with `known_only`, or else known by half of their later items.
    Which items go together is looked up in the rows of the `company`.
    """
    neighbours = work.table(f"SELECT DISTINCT user_hash, item FROM ({company})")
    items = one_chunk(neighbours["item"]).unique()
    work.run("DROP TABLE IF EXISTS placed")
    work.append("placed", pa.table({"item": items}))
    cases = work.table(
        f"""WITH
        later AS (SELECT DISTINCT user_hash, item, draw FROM ({later}) JOIN placed USING (item)),
        past AS (SELECT user_hash, item, draw, max(time) AS time FROM ({past}) JOIN placed USING (item)
                 WHERE user_hash IN (SELECT user_hash FROM later) GROUP BY ALL),
        marked AS (
            SELECT user_hash, item, draw, NULL AS time, user_hash IN (SELECT user_hash FROM past)
                   OR (NOT {known_only} AND row_number() OVER (PARTITION BY user_hash ORDER BY draw) % 2 = 0)
                   AS is_target
            FROM later UNION ALL SELECT *, false FROM past),
        chosen AS (SELECT user_hash FROM marked GROUP BY user_hash HAVING bool_or(is_target)
                   ORDER BY user_hash LIMIT {_MOST_USERS})
        SELECT user_hash, item, is_target FROM marked SEMI JOIN chosen USING (user_hash)
        QUALIFY row_number() OVER (PARTITION BY user_hash, is_target ORDER BY time DESC, draw)
                <= if(is_target, {_TARGETS}, {_HISTORY})"""
    )
    users, owners = np.unique(cases["user_hash"].to_numpy(), return_inverse=True)
    if len(users) < 2:
        return np.zeros(0)
    others, rows = np.unique(neighbours["user_hash"].to_numpy(), return_inverse=True)
    matrix = _ones(rows, _places(neighbours, items), len(others), len(items))
    # An item counts less the more users have it, or everybody would resemble everybody.
    by_item = unit_rows(unit_rows(matrix).T.tocsr())
    is_target = cases["is_target"].to_numpy()
    places = _places(cases, items)
    histories = _ones(owners[~is_target], places[~is_target], len(users), len(items))
    similarity = histories @ by_item
    similarity.data[others[similarity.indices] == np.repeat(users, np.diff(similarity.indptr))] = 0
    targets, columns = np.unique(places[is_target], return_inverse=True)
    scores = (similarity @ by_item[targets].T).toarray()
    choosers = owners[is_target]
    # Each user counts once on both sides, or those with few rows would win by having the popular items.
    weights = 1 / np.bincount(choosers)[choosers]
    return np.array([_wins(row[columns], choosers == user, weights) for user, row in enumerate(scores)])


def _places(rows: pa.Table, items: pa.Array) -> np.ndarray:
    return pc.index_in(rows["item"], items).to_numpy()


def _ones(rows: np.ndarray, columns: np.ndarray, height: int, width: int) -> csr_array:
    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=(height, width))


def _wins(scores: np.ndarray, is_own: np.ndarray, weights: np.ndarray) -> float:
    """Return the share of the pairs of an own and another's item in which the own scores higher."""
    signs = np.sign(scores[is_own, None] - scores[~is_own]).mean(0)
    return float(1 + np.average(signs, weights=weights[~is_own])) / 2
