"""The lists of users of whom only a profile is known: what is popular now, times the profile's lift."""

from functools import cached_property, lru_cache

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.score_index import ScoreIndex
from dist_rec.search.selection import best_listed

# An item's past adds less than one recent positive. Without it, an item that has none could not be lifted.
_PAST = 0.9
_BESTSELLERS = 2**13  # that are scored first
_KEPT_COHORTS = 1024  # whose lifts of those stay in memory


class ByProfile:
    def __init__(self, lifts: ProfileLifts, recent: np.ndarray, ever: np.ndarray) -> None:
        """`recent` and `ever` are the weights of each item's newest positives, and of all."""
        self.lifts = lifts
        self._popularity = ((recent if recent.any() else ever) + _PAST * ever / ever.max()).astype(np.float32)
        self._index = ScoreIndex(self._scores, len(ever))
        self._of_cohort = lru_cache(_KEPT_COHORTS)(
            lambda cohort: lifts.of_cohort(cohort, self._bestsellers[1:])
        )

    @cached_property
    def _bestsellers(self) -> np.ndarray:
        """They follow the most popular of the other items."""
        return self._popularity.argpartition(-_BESTSELLERS - 1)[-_BESTSELLERS - 1 :]

    def _scores(self, weighted: csr_array) -> np.ndarray:
        return self._popularity * np.exp(self.lifts.of_all_items(weighted))

    def search(self, cohorts: Ragged, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        weighted = self.lifts.weighted(cohorts)
        if len(self._popularity) <= _BESTSELLERS or not (k and len(cohorts)):
            return self._index.search(weighted, k, excluded, allowed)
        rows = np.arange(len(cohorts))[:, None]
        return Ranking.joined([self._one_list(weighted[row], k, excluded.take(row), allowed) for row in rows])

    def _one_list(self, weighted: csr_array, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        """All items are scored only if one that is no bestseller might be in the list."""
        items = self._bestsellers[1:]
        lifts = np.zeros(len(items), np.float32)
        highest = 0.0
        for cohort, weight in zip(weighted.indices.tolist(), weighted.data, strict=True):
            own, of_others = self._of_cohort(cohort)
            lifts += weight * own
            highest += weight * of_others
        scores = self._popularity[items] * np.exp(lifts)
        found = best_listed(Ragged.from_arrays([items]), scores, k, excluded, allowed)
        if len(found.scores) == k and found.scores[-1] > self._popularity[self._bestsellers[0]] * np.exp(
            highest
        ):
            return found
        return self._index.search(weighted, k, excluded, allowed)

    def listed_scores(self, cohorts: Ragged, listed: Ragged) -> np.ndarray:
        """Return the scores that `search` gives these items, parallel to `listed.values`."""
        return self._popularity[listed.values] * np.exp(self.lifts.of_listed(cohorts, listed))

    def of_users(
        self, users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask
    ) -> Ranking:
        """It is a `Retriever` that reads the stored users' profiles, and none of their rows."""
        return self.search(self.lifts.members.take(users.stored.numbers[rows]), k, excluded, allowed)
