"""The TAFA paper's metrics and those of next-item papers, over the whole catalogue."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.evaluation.tally import Tally
from dist_rec.recommend.user_search import UserSearch
from dist_rec.search.ranking import Ranking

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


class Answers(NamedTuple):
    """The items that a block of users want. Every user must want something."""

    keys: Tensor  # sorted; a user's place in the high half, and an item in the low one
    counts: Tensor
    ideal_gains: Tensor  # of a list that begins with all that the user wants

    @classmethod
    def of(cls, wanted: Ragged) -> "Answers":
        counts = wanted.lengths
        ideal = (1 / np.log2(np.arange(counts.max(initial=0)) + 2)).cumsum()[counts - 1]
        return cls(*map(torch.from_numpy, (np.sort((wanted.owners << 32) + wanted.values), counts, ideal)))

    def hits(self, listed: Tensor) -> Tensor:
        """Which of the [users, places] items are wanted. Padding is -1."""
        asked = (torch.arange(len(listed), device=listed.device)[:, None] << 32) + listed
        return self.keys[torch.searchsorted(self.keys, asked).clamp_(max=len(self.keys) - 1)] == asked

    def metrics(self, listed: Tensor) -> Tensor:
        """A row of `ITEM_METRICS` for each user.

        Lists end at `DEPTH`, but NDCG's ideal list holds all that the user wants, as in the authors' code.
        The ideal list of `ndcg@k` ends at k, as in the next-item tables.
        """
        hits = F.pad(self.hits(listed).double(), (0, DEPTH - listed.shape[1]))
        counts, found = self.counts, hits.cumsum(1)
        discounts = 1 / torch.arange(2, DEPTH + 2, dtype=torch.float64, device=hits.device).log2()
        gains, ideal = (hits * discounts).cumsum(1), discounts.cumsum(0)
        columns = [
            gains[:, -1] / self.ideal_gains,
            *(gains[:, k - 1] / ideal[counts.clamp(max=k) - 1] for k in _NDCG_CUTOFFS),
            found.gather(1, counts.clamp(max=DEPTH)[:, None] - 1)[:, 0] / counts,
            *(found[:, k - 1] / k for k in _PRECISION_CUTOFFS),
            *(found[:, k - 1] / counts for k in _RECALL_CUTOFFS),
        ]
        return torch.stack(columns, dim=1)


def ranking_metrics(ranking: Ranking, wanted: Ragged) -> np.ndarray:
    """`Answers.metrics` for lists that are on the host."""
    items, real = ranking.items.padded(DEPTH)
    return Answers.of(wanted).metrics(torch.from_numpy(np.where(real, items, -1))).numpy()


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
