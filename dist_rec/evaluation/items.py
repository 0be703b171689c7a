"""The TAFA paper's metrics and those of next-item papers, over the whole catalogue."""

import numpy as np
import pyarrow as pa

from dist_rec.data.histories import Histories
from dist_rec.data.ragged import Ragged
from dist_rec.evaluation.tally import Tally
from dist_rec.retrieval.ranking import Ranking
from dist_rec.retrieval.users import UserSearch

DEPTH = 50
_PRECISION_CUTOFFS = (5, 20, 50)
_NDCG_CUTOFFS = (10, 20)
_RECALL_CUTOFFS = (5, 10, 20, 50)
ITEM_METRICS = [
    "ndcg",
    *(f"ndcg@{k}" for k in _NDCG_CUTOFFS),
    "r_precision",
    *(f"precision@{k}" for k in _PRECISION_CUTOFFS),
    *(f"recall@{k}" for k in _RECALL_CUTOFFS),
]


def ranking_metrics(ranking: Ranking, wanted: Ragged) -> np.ndarray:
    """A row of `ITEM_METRICS` for each user; every user must want something.

    Lists end at `DEPTH`, but NDCG's ideal list holds all that the user wants, as in the authors' code.
    The ideal list of `ndcg@k` ends at k, as in the next-item tables.
    """
    owners, sought = ranking.items.owners, wanted.lengths
    hits = np.zeros((len(wanted), DEPTH))
    hits[owners, ranking.ranks - 1] = wanted.contains(owners, ranking.items.values)
    found = hits.cumsum(1)
    discounts = 1 / np.log2(np.arange(max(DEPTH, sought.max(initial=0))) + 2)
    gains = (hits * discounts[:DEPTH]).cumsum(1)
    ideal = discounts.cumsum()
    return np.column_stack(
        [
            gains[:, -1] / ideal[sought - 1],
            *(gains[:, k - 1] / ideal[np.minimum(sought, k) - 1] for k in _NDCG_CUTOFFS),
            found[np.arange(len(wanted)), np.minimum(sought, DEPTH) - 1] / sought,
            *(found[:, k - 1] / k for k in _PRECISION_CUTOFFS),
            *(found[:, k - 1] / sought for k in _RECALL_CUTOFFS),
        ]
    )


def with_a_positive(users: pa.Table, split: str) -> pa.Table:
    return users.filter(Histories.from_table(users).liked_in(split).lengths > 0)


def left_out(users: Histories, split: str, hide: str) -> Ragged:
    """The items that a ranking scored on `split` must not hold."""
    return users.before(split) if hide == "seen" else users.liked_in("train")


def score_users(tally: Tally, search: UserSearch, users: pa.Table, split: str, hide: str) -> None:
    """Score a block of users, all of whom have a positive in `split`."""
    histories = Histories.from_table(users)
    ranking = search(users, DEPTH, left_out(histories, split, hide))
    tally.add(ranking_metrics(ranking, histories.liked_in(split)))
    tally.saw(ranking)
