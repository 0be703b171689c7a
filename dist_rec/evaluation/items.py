"""The TAFA paper's metrics and those of next-item papers, over the whole catalogue."""

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.evaluation.tally import Values
from dist_rec.search.ranking import Ranking

DEPTH = 50
_PRECISION_CUTOFFS = (5, 20, 50)
_NDCG_CUTOFFS = (10, 20)
_RECALL_CUTOFFS = (5, 10, 20, 50)
_MRR_CUTOFF = 20
ITEM_METRICS = [
    "ndcg",
    *(f"ndcg@{k}" for k in _NDCG_CUTOFFS),
    "r_precision",
    *(f"precision@{k}" for k in _PRECISION_CUTOFFS),
    *(f"recall@{k}" for k in _RECALL_CUTOFFS),
    f"mrr@{_MRR_CUTOFF}",
]


def item_values(ranking: Ranking, wanted: Ragged) -> Values:
    """Return each user's `ITEM_METRICS`. They are NaN for a user who wants nothing.

    Lists end at `DEPTH`, but NDCG's ideal list holds all that the user wants, as in the authors' code.
    The ideal list of `ndcg@k` ends at k, as in the next-item tables.
    """
    lists = ranking.items.first(DEPTH)
    hits = np.flatnonzero(wanted.contains(lists.owners, lists.values))
    users = lists.owners[hits]
    places = hits - lists.offsets[users]
    counts = wanted.lengths
    discounts = 1 / np.log2(np.arange(counts.max(initial=DEPTH)) + 2)
    ideal = discounts.cumsum()

    def found(cutoff: int | np.ndarray) -> np.ndarray:
        return np.bincount(users, places < cutoff, len(wanted))

    def gain(cutoff: int) -> np.ndarray:
        return np.bincount(users, discounts[places] * (places < cutoff), len(wanted))

    reciprocal_ranks = np.zeros(len(wanted))
    np.maximum.at(reciprocal_ranks, users, (places < _MRR_CUTOFF) / (places + 1))
    columns = [
        gain(DEPTH) / ideal[counts - 1],
        *(gain(k) / ideal[counts.clip(max=k) - 1] for k in _NDCG_CUTOFFS),
        found(counts[users]) / counts.clip(min=1),
        *(found(k) / k for k in _PRECISION_CUTOFFS),
        *(found(k) / counts.clip(min=1) for k in _RECALL_CUTOFFS),
        reciprocal_ranks,
    ]
    return dict(zip(ITEM_METRICS, np.where(counts > 0, columns, np.nan), strict=True))
