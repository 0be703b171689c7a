"""The second stage's candidates and features for a log with repeats, or for sessions."""

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.item_scoring import PartScores
from dist_rec.models.tafa_next.candidates import Generate, SparseCandidates
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.habits import Habits
from dist_rec.models.tafa_next.network import TwoTowerNetwork
from dist_rec.models.tafa_next.rows import as_read
from dist_rec.models.tafa_next.votes import Votes
from dist_rec.nn.reranker import Candidates, Reranker, beside, on_host
from dist_rec.search.selection import best_listed


class LogCandidates(SparseCandidates):
    """It adds the user's own items and the nearest sessions' votes, and starts from a score of counts.

    After the vectors' parts come that score, the score after the count network, and the features of habits.
    """

    def __init__(self, model: TwoTowerNetwork, store: FeatureStore, count_network: Reranker | None) -> None:
        super().__init__(model, store)
        self.log_constants = store.log_constants
        self.habits = Habits(store.parts["habits"])
        self.votes = Votes(store.parts["votes"], self.log_constants, self.spec.anonymous)
        self.network = None if count_network is None else count_network.folded()
        self.popularity_weight = np.float32(model.blend[-1].item())

    def __call__(
        self,
        users: Histories,
        found: Ragged,
        part_scores: PartScores,
        excluded: Ragged | None = None,
        is_allowed: np.ndarray | None = None,
        k: int = 0,
    ) -> Candidates:
        listed, counted, features = self.by_counts(users, found, excluded, is_allowed, k)
        if self.network is not None:
            counted = self.network(counted, features)
        features[:, self.parts + 1] = beside(features, counted)
        scores = part_scores(listed)
        self.write_parts(listed, scores, features)
        if not self.spec.starts_from_counts:
            return Candidates(listed, on_host(scores.sum(1)), features)
        # This is 0, unless `popularity=` has replaced the fitted weight.
        added = on_host(scores[:, -1]) - self.popularity_weight * self.popularity[listed.values]
        return Candidates(listed, counted + added, features)

    def _of_block(
        self,
        users: Histories,
        found: Ragged,
        excluded: Ragged | None,
        is_allowed: np.ndarray | None,
        k: int,
        generate: Generate,
    ) -> Candidates:
        """The columns of the vectors and of the count network are 0."""
        users = as_read(users, self.spec)
        own = self.habits.own_items(users)
        if excluded is not None:
            count = max(k, self.log_constants.own_items)
            found = found.union(best_listed(own.items, own.strengths[:-1], count, excluded, is_allowed).items)
            excluded = excluded.union(own.items)  # so that the other sources propose new items
        votes = self.votes(users, own.items)
        listed, features = self.counted(users, found, excluded, is_allowed, generate, votes)
        end = self.parts + self.spec.habit_width
        # The habits are written on the host. Features that lie on a GPU get them in one copy.
        leading = features if isinstance(features, np.ndarray) else np.empty((len(features), end), np.float32)
        leading[:, : self.parts + 2] = 0
        scores = self.habits.write(own, listed, leading, self.parts + 2)
        leading[:, self.parts] = scores
        if leading is not features:
            features[:, :end] = beside(features, leading)
        if self.spec.starts_from_counts:
            # The tables were counted from this user's rows too, so for an own item they mostly echo those.
            features[features[:, self.parts + 2] > 0, end:] = 0
        return Candidates(listed, scores, features)
