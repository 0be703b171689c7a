"""The second stage's candidates and features for a log with repeats, or for sessions."""

from collections.abc import Callable

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.tafa_next.candidates import SparseCandidates
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.habits import Habits
from dist_rec.models.tafa_next.network import TwoTowerNetwork
from dist_rec.models.tafa_next.rows import as_read
from dist_rec.models.tafa_next.votes import Votes
from dist_rec.nn.reranker import Candidates, Reranker
from dist_rec.search.selection import best_listed


class LogCandidates(SparseCandidates):
    """It adds the user's own items and the nearest sessions' votes, and starts from a score of counts.

    After the vectors' parts come that score, the score after the count network, and the features of habits.
    """

    def __init__(self, model: TwoTowerNetwork, store: FeatureStore, count_network: Reranker | None) -> None:
        super().__init__(model, store)
        self.log_constants = store.log_constants
        self.habits = Habits(store.arrays)
        self.votes = Votes(store.arrays, self.log_constants, self.spec.anonymous)
        self.network = None if count_network is None else count_network.folded()
        self.popularity_weight = np.float32(model.blend[-1].item())

    def __call__(
        self,
        users: Histories,
        found: Ragged,
        part_scores: Callable[[Ragged], np.ndarray],
        excluded: Ragged | None = None,
        is_allowed: np.ndarray | None = None,
        k: int = 0,
    ) -> Candidates:
        listed, counted, features = self.by_counts(users, found, excluded, is_allowed, k)
        if self.network is not None:
            counted = self.network(counted, features)
        features[:, self.parts + 1] = counted
        scores = part_scores(listed)
        self.write_parts(listed, scores, features)
        if not self.spec.starts_from_counts:
            return Candidates(listed, scores.sum(1), features)
        # This is 0, unless `popularity=` has replaced the fitted weight.
        added = scores[:, -1] - self.popularity_weight * features[:, self.parts - 1]
        return Candidates(listed, counted + added, features)

    def by_counts(
        self, users: Histories, found: Ragged, excluded: Ragged | None, is_allowed: np.ndarray | None, k: int
    ) -> Candidates:
        """Return candidates that owe nothing to the vectors or to a network, whose columns are 0."""
        users = as_read(users, self.spec)
        own = self.habits.own_items(users)
        if excluded is not None:
            count = max(k, self.log_constants.own_items)
            found = found.union(best_listed(own.items, own.strengths[:-1], count, excluded, is_allowed).items)
            excluded = excluded.union(own.items)  # so that the other sources propose new items
        listed, features = self.counted(users, found, excluded, is_allowed, self.votes(users, own.items))
        features[:, : self.parts + 2] = 0
        scores = self.habits.write(own, listed, features, self.parts + 2)
        features[:, self.parts] = scores
        if self.spec.starts_from_counts:
            # The tables were counted from this user's rows too, so for an own item they mostly echo those.
            features[features[:, self.parts + 2] > 0, self.parts + self.spec.habit_width :] = 0
        return Candidates(listed, scores, features)
