"""How much more each cohort likes each item than users at large do.

A cohort's lift of an item is `(observed + prior) / (expected + prior)`, the mean of a Gamma-Poisson
posterior. `observed` counts its users who like the item, and `expected` is its share of all who do. A
profile's lift is the product over its columns, each raised to that column's weight.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories

FEWEST_LIKES = 2  # fewer are not read, or a cohort's list would show what one of its users has
ABOVE_ALL = np.iinfo(np.int64).max  # a cell that follows all others


def log_lift(observed: np.ndarray, expected: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
    """A count that is too small to show is taken at its mean, given that it is 0 or 1."""
    observed = np.where(observed >= FEWEST_LIKES, observed, expected / (1 + expected))
    return np.log((observed + prior) / (expected + prior))


def counts_at(cells: np.ndarray, counts: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """The `cells` are ascending, and the last is `ABOVE_ALL`. Any other cell has the count 0."""
    places = cells.searchsorted(asked)
    return np.where(cells[places] == asked, counts[places], 0)


class ProfileLifts:
    """`arrays` is all that a saved model holds of it. `count_lifts` writes them."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        # Cells are `cohort << 32 | item`, ascending. Updates add to a second table.
        self._tables = [(arrays["cells"], arrays["observed"])]
        if len(arrays["added_cells"]) > 1:
            self._tables.append((arrays["added_cells"], arrays["added"]))
        self._item_likes = arrays["item_likes"][:, 0]
        self._shares = (arrays["cohort_likes"] / max(1, arrays["likes"].item())).astype(np.float32)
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
            for items, counts in self._rows_of(cohort):
                row[items] += counts
        expected = self._shares[cohorts, None] * self._item_likes
        return weighted[:, cohorts] @ log_lift(observed, expected, self._priors[cohorts, None])

    def _rows_of(self, cohort: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for cells, observed in self._tables:
            own = slice(*cells.searchsorted([cohort << 32, (cohort + 1) << 32]))
            yield cells[own] & 0xFFFFFFFF, observed[own]

    def of_cohort(self, cohort: int, items: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the cohort's log lifts of the items, and one that no other item's exceeds."""
        observed = np.zeros(len(self._item_likes), np.float32)
        for liked, counts in self._rows_of(cohort):
            observed[liked] += counts
        is_other = observed >= FEWEST_LIKES  # the rest have a lift below 1
        is_other[items] = False
        own, others = (
            log_lift(observed[some], self._shares[cohort] * self._item_likes[some], self._priors[cohort])
            for some in (items, np.flatnonzero(is_other))
        )
        return own, float(others.max(initial=0))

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
        observed = sum(counts_at(*table, cells) for table in self._tables) - np.asarray(is_own, np.float32)
        return observed, self._shares[cohorts] * (self._item_likes[items] - is_own).clip(min=0)
