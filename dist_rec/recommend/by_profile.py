"""The lists of users of whom only a profile is known: what is popular now, times the profile's lift."""

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.score_index import ScoreIndex

# An item's past adds less than one recent positive. Without it, an item that has none could not be lifted.
_PAST = 0.9


class ByProfile:
    def __init__(self, lifts: ProfileLifts, recent: np.ndarray, ever: np.ndarray) -> None:
        """`recent` and `ever` are the weights of each item's newest positives, and of all."""
        self.lifts = lifts
        self._popularity = ((recent if recent.any() else ever) + _PAST * ever / ever.max()).astype(np.float32)
        self._index = ScoreIndex(self._scores, len(ever))

    def _scores(self, weighted: csr_array) -> np.ndarray:
        return self._popularity * np.exp(self.lifts.of_all_items(weighted))

    def search(self, cohorts: Ragged, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        return self._index.search(self.lifts.weighted(cohorts), k, excluded, allowed)

    def listed_scores(self, cohorts: Ragged, listed: Ragged) -> np.ndarray:
        """Return the scores that `search` gives these items, parallel to `listed.values`."""
        return self._popularity[listed.values] * np.exp(self.lifts.of_listed(cohorts, listed))

    def of_users(
        self, users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask
    ) -> Ranking:
        """It is a `Retriever` that reads the stored users' profiles, and none of their rows."""
        return self.search(self.lifts.members.take(users.stored.numbers[rows]), k, excluded, allowed)
