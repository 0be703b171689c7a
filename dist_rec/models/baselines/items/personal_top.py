"""A user's own commonest items, then what is popular now."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from dist_rec.config import ModelConfig, option
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import USUAL_USERS, Clock, Timeline
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.base import ScoredOnHost
from dist_rec.models.item_scoring import HistoryModel
from dist_rec.models.nearest_sessions import later_groups

HALF_LIFE_HELP = "other users' rows count half once this share of the rows is newer"
POPULARITY_HELP = "weight of an item's share of all recent visits; one own row weighs 1"


@dataclass
class PersonalTopConfig(ModelConfig):
    decay: float = option(
        0.97, "what an own row keeps of its weight with each later visit", above=0, at_most=1
    )
    popularity: float = option(10.0, POPULARITY_HELP, above=0)
    half_life: float = option(0.02, HALF_LIFE_HELP, above=0)
    other_events: float = option(0.35, "weight of a row whose event is no target", at_least=0)


class RecentRows(NamedTuple):
    """What each user has lately: every row and visit fades with its age."""

    counts: csr_array  # users x items
    visits: np.ndarray


class PersonalTop(ScoredOnHost, HistoryModel):
    """The models that extend it add what a user's neighbours have to its scores."""

    Config = PersonalTopConfig
    seeded = False
    predicts_next = True
    reads_repeats = True
    keys_of_order: ClassVar[tuple[str, ...]] = ("decay", "half_life")
    event_factors: Tensor  # the last is for a row without an event
    shares: Tensor  # for each item, its recent rows over the recent visits

    @classmethod
    def idle_keys(cls, config: Any, sizes: Sizes) -> set[str]:
        idle = set() if sizes.dated else set(cls.keys_of_order)
        return idle if sizes.events > 1 else idle | {"other_events"}

    def fit(self, data: TrainingData, seed: int) -> None:
        self.keep(event_factors=self._event_factors(data))
        clock = Timeline.of(data).clock
        recent = self._recent_rows(data, clock)
        self.keep(shares=(recent.counts.sum(0, dtype=np.float64) / recent.visits.sum()).astype(np.float32))
        self.fit_neighbours(data, clock, recent)

    def fit_neighbours(self, data: TrainingData, clock: Clock, recent: RecentRows) -> None:
        """Keep whatever else `personal_scores` needs."""

    def keep(self, **arrays: np.ndarray) -> None:
        self.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})

    def scores(self, users: Histories) -> Tensor:
        personal = self.personal_scores(self._positives(users)).tocoo()
        scores = np.tile(self.config.popularity * self.shares.numpy(), (len(users), 1))
        scores[personal.row, personal.col] += personal.data
        return torch.from_numpy(scores)

    def personal_scores(self, users: Histories) -> csr_array:
        """Return users x items, from logs of positives."""
        return self.own_counts(users)

    def own_counts(self, users: Histories) -> csr_array:
        decayed = self.config.decay ** later_groups(users.items, users.sessions)
        return counts_matrix(users.items, self.sizes.items, self.weights_of(users) * decayed)

    def weights_of(self, users: Histories) -> np.ndarray:
        return users.own_weights * self.event_factors.numpy()[users.events]

    def training_logs(self, data: TrainingData) -> Iterator[Histories]:
        return map(self._positives, data.all_logs())

    def _positives(self, users: Histories) -> Histories:
        """In data without times, a user's rows are in no order, and so they are one basket."""
        if not self.sizes.dated:
            users = replace(users, baskets=0 * users.baskets, sessions=0 * users.sessions)
        return users if users.liked.all() else users.where(users.liked)

    def _event_factors(self, data: TrainingData) -> np.ndarray:
        """Return what makes a usual row of a target event weigh 1, and of any other `other_events`."""
        kinds = self.sizes.events + 1
        rows = np.zeros(kinds)
        weights = np.zeros(kinds)
        for users in self.training_logs(data):
            rows += np.bincount(users.events % kinds, minlength=kinds)
            weights += np.bincount(users.events % kinds, users.own_weights, kinds)
        means = np.divide(weights, rows, out=np.full(kinds, self.sizes.mean_weight), where=rows > 0)
        is_target = np.isin(np.arange(kinds), data.targets.codes) | (not data.targets.codes)
        return (np.where(is_target, 1, self.config.other_events) / means).astype(np.float32)

    def _recent_rows(self, data: TrainingData, clock: Clock) -> RecentRows:
        """No user counts for more than usual ones have in all, or a bot could decide what is popular."""
        blocks = []
        per_user = []
        for users in self.training_logs(data):
            faded = clock.faded(users.times, self.config.half_life)
            weights = self.weights_of(users)
            blocks.append(counts_matrix(users.items, self.sizes.items, faded * weights))
            highest = counts_matrix(users.items, self.sizes.items, weights).max(1).toarray().ravel()
            is_start = users.items.opens(users.sessions)
            visits = np.bincount(users.items.owners, is_start, len(users))
            recent_visits = np.bincount(users.items.owners, is_start * faded, len(users))
            per_user.append((highest, visits, recent_visits))
        highest, visits, recent_visits = map(np.concatenate, zip(*per_user, strict=True))
        counts = vstack(blocks, format="csr")
        counts.data = counts.data.clip(max=_usual(highest))
        return RecentRows(counts, recent_visits.clip(max=_usual(visits)))


def _usual(values: np.ndarray) -> float:
    """Return the value that most users do not exceed, of those who have any."""
    if not values.any():
        return 0.0
    return float(np.quantile(values[values > 0], USUAL_USERS, method="inverted_cdf"))
