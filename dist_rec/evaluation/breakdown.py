"""What `evaluate` says of item lists beyond their accuracy over all users. docs/evaluating.md defines it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, unit_rows
from dist_rec.data.catalogue.similarity import catalogue_features
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.targets import Targets
from dist_rec.evaluation.comparison import TOP, surprise
from dist_rec.evaluation.items import ITEM_METRICS, item_values
from dist_rec.evaluation.loop import ScoredUsers
from dist_rec.evaluation.tally import Metrics, Tally, Values
from dist_rec.models.saved_users import SavedUsers
from dist_rec.search.ranking import Ranking

GROUPS = ("repeat", "explore", "known_users", "new_users", "known_items", "new_items")
# Diversity costs a list its items' features, which may be thousands, so it is measured on samples.
DIVERSITY_LISTS = 10_000
LIKENESS_USERS = 20_000
_DIVERSITY_BLOCK = 256


@dataclass(frozen=True)
class ItemFacts:
    """What is known of every item of the catalogue, whichever system made the lists."""

    positives: np.ndarray  # among the training rows
    is_known: np.ndarray  # whether it has a training row
    features: Mapping[str, csr_array]  # for each measure of diversity, unit rows whose products are cosines

    @classmethod
    def of(cls, users: SavedUsers, catalogue: Catalogue) -> "ItemFacts":
        """`users` are those of a model that was fitted on the training rows, in their random order."""
        items = len(catalogue)
        beyond = 0, items - len(users.summary.fitted_rows)
        positives = np.pad(users.summary.fitted_positives, beyond).astype(np.int64)
        is_known = np.pad(users.summary.fitted_rows, beyond) > 0
        sample = users.histories(np.arange(min(LIKENESS_USERS, users.rows))).through("train").positives
        features = {"diversity": unit_rows(counts_matrix(sample, items).T.tocsr())}
        if catalogue.kinds:
            features["catalogue_diversity"] = catalogue_features(catalogue)
        return cls(positives, is_known, features)

    def top(self, ranking: Ranking) -> Ragged:
        """The entries that coverage, novelty and diversity describe. An unknown id is not among them."""
        top = ranking.items.first(TOP)
        return top.where(top.values < len(self.positives))

    def values(self, scored: ScoredUsers, split: str, targets: Targets, sampled: int) -> Values:
        """Return every metric but coverage. Only the first `sampled` lists have a diversity."""
        users, wanted, _, ranking, accuracy = scored
        top = self.top(ranking)
        values = dict(accuracy)
        values["novelty"] = _mean(
            np.bincount(top.owners, surprise(self.positives)[top.values], len(top)), top.lengths
        )
        for name, features in self.features.items():
            values[name] = diversity(top, features, sampled)
        if targets.seen == "keep":
            values |= repeat_values(scored, split)
        if not targets.event_by_event:  # a case's history stands as training rows, whenever it happened
            has_rows = users.through("train").items.lengths > 0
            for group, is_inside in ("known_users", has_rows), ("new_users", ~has_rows):
                inside = {name: np.where(is_inside, column, np.nan) for name, column in accuracy.items()}
                values |= _of_group(group, inside)
        is_known = self.is_known[wanted.values]
        values |= _of_group("known_items", item_values(ranking, wanted.where(is_known)))
        return values | _of_group("new_items", item_values(ranking, wanted.where(~is_known)))


def repeat_values(scored: ScoredUsers, split: str) -> Values:
    """Return the share of repeats in each list and among each user's hits, and the accuracy on each kind."""
    wanted = scored.wanted
    own = scored.users.before(split)
    top = scored.ranking.items.first(TOP)
    is_repeat = own.contains(wanted.owners, wanted.values)
    return {
        "listed_repeats": _mean(top.where(own.contains(top.owners, top.values)).lengths, top.lengths),
        "wanted_repeats": _mean(wanted.where(is_repeat).lengths, wanted.lengths),
        **_of_group("repeat", item_values(scored.ranking, wanted.where(is_repeat))),
        **_of_group("explore", item_values(scored.ranking, wanted.where(~is_repeat))),
    }


def _of_group(group: str, values: Values) -> Values:
    return {f"{group}_{name}": column for name, column in values.items()}


@dataclass
class ListTotals:
    """What is kept of some users' lists. Those of other users can be added."""

    means: Tally
    is_listed: np.ndarray
    users: int = 0

    def merge(self, other: "ListTotals") -> None:
        self.means.merge(other.means)
        self.is_listed = self.is_listed | other.is_listed  # an array that a worker sent is read-only
        self.users += other.users

    def metrics(self) -> Metrics:
        means = self.means.metrics()
        # Coverage is counted over all the lists together, so it has no interval.
        coverage = {"mean": float(self.is_listed.mean()), "ci95": 0.0, "n": self.users}
        return {name: means[name] for name in ITEM_METRICS} | {"coverage": coverage} | means


class ListScores:
    """The metrics of one system's lists, block by block."""

    def __init__(self, facts: ItemFacts, split: str, targets: Targets, parts: int = 1) -> None:
        """It scores one of so many `parts` of the users, which share out the sample for diversity."""
        self.facts = facts
        self.split = split
        self.targets = targets
        self.totals = ListTotals(Tally(), np.zeros(len(facts.positives), bool))
        self._sampled = -(-DIVERSITY_LISTS // parts)

    def add(self, scored: ScoredUsers) -> Values:
        totals = self.totals
        values = self.facts.values(scored, self.split, self.targets, self._sampled - totals.users)
        totals.means.add(values, scored.users.numbers)
        totals.is_listed[self.facts.top(scored.ranking).values] = True
        totals.users += len(scored.users)
        return values


def diversity(lists: Ragged, features: csr_array, most: int) -> np.ndarray:
    """1 less the mean cosine of two entries of a list, for the first `most` lists."""
    values = np.full(len(lists), np.nan)
    has_features = np.diff(features.indptr) > 0
    count = min(most, len(lists))
    for start in range(0, count, _DIVERSITY_BLOCK):
        numbers = np.arange(start, min(start + _DIVERSITY_BLOCK, count))
        block = lists.take(numbers)
        # The square of a sum of unit rows is their number, plus the cosine of every ordered pair.
        sums = counts_matrix(block, features.shape[0]) @ features
        squares = csr_array((np.square(sums.data, dtype=np.float64), sums.indices, sums.indptr), sums.shape)
        cosines = squares.sum(1) - block.where(has_features[block.values]).lengths
        values[numbers] = 1 - _mean(cosines, block.lengths * (block.lengths - 1))
    return values


def _mean(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.divide(totals, counts, out=np.full(len(totals), np.nan), where=counts > 0)
