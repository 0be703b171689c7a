"""How much more each cohort likes each item than users at large do.

A cohort's lift of an item is `(observed + prior) / (expected + prior)`, the mean of a Gamma-Poisson
posterior. `observed` counts its users who like the item, and `expected` is its share of all who do. A
profile's lift is the product over its columns, each raised to that column's weight.
"""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories

FEWEST_LIKES = 2  # fewer are not stored, or a cohort's list would show what one of its users has


def log_lift(observed: np.ndarray, expected: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
    """A count that is too small to store is taken at its mean, given that it is 0 or 1."""
    observed = np.where(observed >= FEWEST_LIKES, observed, expected / (1 + expected))
    return np.log((observed + prior) / (expected + prior))


class ProfileLifts:
    """`arrays` is all that a saved model holds of it. `measure_lifts` makes them."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self._cells = arrays["cells"]  # `cohort << 32 | item`, ascending, and then one that is above all
        self._observed = arrays["observed"]  # for each cell
        self._item_likes = arrays["item_likes"]
        self._shares = arrays["shares"]  # each cohort's share of all likes
        self._columns = arrays["columns"]
        self._priors = arrays["priors"]
        self._weights = arrays["weights"]  # 0 for a cohort that says nothing
        self.members = Ragged(arrays["members.values"], arrays["members.offsets"])  # by user

    def cohorts_of(self, users: Histories) -> Ragged:
        """Return the cohorts that came with a request, or else those of the stored users."""
        return self.members.take(users.numbers) if users.cohorts is None else users.cohorts

    def weighted(self, cohorts: Ragged) -> csr_array:
        """Return [profiles, cohorts]. The entries of a list column share that column's weight."""
        cohorts = cohorts.where(self._weights[cohorts.values] > 0)
        pairs = (cohorts.owners << 32) + self._columns[cohorts.values]
        _, places, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        weights = (self._weights[cohorts.values] / counts[places]).astype(np.float32)
        return csr_array((weights, cohorts.values, cohorts.offsets), shape=(len(cohorts), len(self._weights)))

    def of_all_items(self, weighted: csr_array) -> np.ndarray:
        """Return [profiles, items] of log lifts, for a few rows of `weighted`."""
        cohorts = np.unique(weighted.indices).astype(np.int64)
        observed = np.zeros((len(cohorts), len(self._item_likes)), np.float32)
        for row, cohort in zip(observed, cohorts, strict=True):
            cells = slice(*self._cells.searchsorted([cohort << 32, (cohort + 1) << 32]))
            row[self._cells[cells] & 0xFFFFFFFF] = self._observed[cells]
        expected = self._shares[cohorts, None] * self._item_likes
        return weighted[:, cohorts] @ log_lift(observed, expected, self._priors[cohorts, None])

    def of_candidates(self, users: Histories, candidates: Ragged) -> np.ndarray:
        """Return the log lift of each candidate, or 0 if its user has no profile.

        A user's own like is taken out of the counts. In a small cohort it would make the lift by itself.
        """
        is_own = users.positives.contains(candidates.owners, candidates.values)
        return self.of_listed(self.cohorts_of(users), candidates, is_own)

    def of_listed(self, profiles: Ragged, listed: Ragged, is_own: np.ndarray | None = None) -> np.ndarray:
        """Return the log lift of each listed item, by the cohorts of its list's profile."""
        weighted = self.weighted(profiles)
        owners = listed.owners
        entries = Ragged(np.arange(weighted.nnz), weighted.indptr).take(owners)
        rows = entries.owners
        cohorts = weighted.indices[entries.values].astype(np.int64)
        counts = self.counts(cohorts, listed.values[rows], False if is_own is None else is_own[rows])
        lifts = weighted.data[entries.values] * log_lift(*counts, self._priors[cohorts])
        return np.bincount(rows, lifts, len(owners)).astype(np.float32)

    def counts(
        self, cohorts: np.ndarray, items: np.ndarray, is_own: np.ndarray | bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the observed and the expected likes of each pair, less one where `is_own`."""
        cells = (cohorts << 32) + items
        places = self._cells.searchsorted(cells)
        observed = np.where(self._cells[places] == cells, self._observed[places], 0) - is_own
        return observed, self._shares[cohorts] * (self._item_likes[items] - is_own).clip(min=0)
