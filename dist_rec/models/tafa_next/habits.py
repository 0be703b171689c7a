"""When users come back to an item: the second stage's features and starting score for logs with repeats."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import ages_by_marks, end_of_log
from dist_rec.data.views import TrainingData
from dist_rec.kernels import habits
from dist_rec.kernels.habits import Counts, Logs

_DAY = 86_400
_OLDEST = 1e5  # days; the age of a row without a time
_LONGEST_STEP = 600  # seconds
_HALF_LIVES = 1 / 64, 1 / 16, 1 / 4  # of an item's sales, as shares of the rows
_MOST_OF_A_USER = 3  # that one user adds to an item's recent sales
_PRIOR = 3  # repeats at the usual rate, which are added to each item's own
_POPULAR_BASKETS = 10  # the starting score counts so many baskets of everyone beside the user's own


class OwnItems(NamedTuple):
    """What a block of users' logs say of their own items."""

    counts: Counts
    of_pairs: np.ndarray
    of_users: np.ndarray
    strengths: np.ndarray

    @property
    def items(self) -> Ragged:
        return Ragged(self.counts.items, self.counts.offsets)


class Habits:
    """It reads the arrays that `measure_habits` made. Threads may share it."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.now = arrays["habits.now"].item()
        self.step = arrays["habits.step"].item()
        self.is_target = arrays["habits.is_target"]
        self.gaps, self.quantities, self.features = (
            np.require(arrays[f"habits.{name}"], np.float32, ("C", "W"))
            for name in ("gaps", "quantities", "features")
        )
        self.shares = arrays["habits.shares"]
        self.threads = threading.local()

    def own_items(self, users: Histories) -> OwnItems:
        counts = habits.count_pairs(_logs(users, self.now, self.is_target), self.step, self._places())
        return OwnItems(counts, *habits.habit_features(counts, self.gaps, self.quantities, self.features))

    def write(self, own: OwnItems, listed: Ragged, features: np.ndarray, first: int) -> np.ndarray:
        """Write the listed items' features from the column `first` on, and return their starting scores.

        That score is the log of a faded count of the user's own baskets with the item, and of everyone's.
        """
        known = own.counts, own.of_pairs, own.of_users, self.features
        pairs = habits.write_habits(*known, listed.offsets, listed.values, self._places(), features, first)
        return np.log(own.strengths[pairs] + self.shares[listed.values])

    def _places(self) -> np.ndarray:
        if not hasattr(self.threads, "places"):
            self.threads.places = np.full(len(self.gaps), -1, np.int32)
        return self.threads.places


def measure_habits(data: TrainingData, marks: np.ndarray) -> dict[str, np.ndarray]:
    """Return what `Habits` knows of the items. `data` gives logs, and `marks` are their `Timeline`'s."""
    items = data.sizes.items
    # The very last times may be wrong ones. A session is ranked at its own latest event.
    now = -np.inf if data.sizes.anonymous else min(marks[-2], end_of_log(marks))
    is_target = np.isin(np.arange(data.sizes.events + 1), data.targets.codes) | (not data.targets.codes)
    step = _quick_step(data)
    places = np.full(items, -1, np.int32)
    totals = np.zeros((8, items))
    recent = np.zeros((2, len(_HALF_LIVES), items))
    recent_baskets = np.zeros(len(_HALF_LIVES))
    for users in data.large_histories():
        users = users.where(users.liked)
        counts = habits.count_pairs(_logs(users, now, is_target), step, places)
        totals += [np.bincount(counts.items, values, items) for values in _pair_totals(counts.pairs.T)]
        ages = ages_by_marks(marks, np.nan_to_num(users.times, nan=-np.inf))
        opens_basket = users.items.opens(users.baskets)
        for place, half_life in enumerate(_HALF_LIVES):
            faded = 0.5 ** (ages / half_life)
            recent_baskets[place] += faded[opens_basket].sum()
            for kind, weights in enumerate([faded, faded * is_target[users.events]]):
                by_user = counts_matrix(users.items, items, weights)
                recent[kind, place] += np.bincount(
                    by_user.indices, by_user.data.clip(max=_MOST_OF_A_USER), items
                )

    owners, returners, repeats, at_once, chances, gaps, quantities, hitters = totals
    usual_gap = gaps.sum() / max(1, returners.sum())
    gaps = (gaps + _PRIOR * usual_gap) / (returners + _PRIOR)
    shares = (recent + 0.3) / (recent_baskets[:, None] + 1)
    features = [
        gaps - usual_gap,
        _against_usual(repeats, chances),
        _against_usual(hitters, owners),
        *np.log(shares).reshape(-1, items),
        _against_usual(returners, owners),
        _against_usual(at_once, owners),
    ]
    return {
        "habits.now": np.array([now]),
        "habits.step": np.array([step]),
        "habits.is_target": is_target,
        "habits.gaps": np.expm1(gaps).astype(np.float32),
        "habits.quantities": (quantities / owners.clip(min=1)).astype(np.float32),
        "habits.shares": (_POPULAR_BASKETS * shares[0, :2].mean(0)).astype(np.float32),
        "habits.features": np.stack(features, axis=1).astype(np.float32),
    }


def _quick_step(data: TrainingData) -> float:
    """Return the days between two clicks of a quick user, from the first users who have any such pair."""
    for users in data.all_histories():
        gaps = np.diff(users.times)[np.diff(users.items.owners) == 0]
        if len(gaps := gaps[gaps > 0]):
            return min(_LONGEST_STEP, float(np.quantile(gaps, 0.25))) / _DAY
    return 0.0


def _pair_totals(pairs: np.ndarray) -> list[np.ndarray]:
    """Return what each pair adds to its item's totals. A chance to come back is a later basket, roughly."""
    repeats = pairs[habits.BASKETS] - 1
    mean_gaps = (pairs[habits.FIRST_AGE] - pairs[habits.LAST_AGE]) / repeats.clip(min=1)
    return [
        np.ones_like(repeats),
        repeats > 0,
        np.log1p(repeats),
        (repeats > 0) & (pairs[habits.FIRST_BACK] - pairs[habits.LAST_BACK] == repeats),
        np.log1p(pairs[habits.FIRST_BACK]),
        np.log1p(mean_gaps),
        np.log1p(pairs[habits.LAST_QUANTITY]),
        pairs[habits.HITS] > 0,
    ]


def _against_usual(amounts: np.ndarray, bases: np.ndarray) -> np.ndarray:
    """Return the log of each item's amount over the one that the usual rate would give it."""
    expected = bases * (amounts.sum() / max(1, bases.sum()))
    return np.log((amounts + _PRIOR) / (expected + _PRIOR))


def _logs(users: Histories, now: float, is_target: np.ndarray) -> Logs:
    """A user's ages are measured from `now`, or from their own last row if that is later or has no time."""
    if not users.liked.all():
        users = users.where(users.liked)
    offsets = users.items.offsets.astype(np.int64)
    last = users.times[offsets[1:].repeat(offsets[1:] - offsets[:-1]) - 1]
    days = (np.maximum(last, now) - users.times) / _DAY
    days[np.isnan(last)] = 0
    return Logs(
        offsets=offsets,
        items=users.items.values.astype(np.int32),
        baskets=users.baskets.astype(np.int32),
        sessions=users.sessions.astype(np.int32),
        is_hit=is_target[users.events],
        ages=np.fmax(np.fmin(days, _OLDEST), 0).astype(np.float32),
        weights=users.own_weights.astype(np.float32),
        quantities=np.abs(users.quantities, dtype=np.float32),
    )
