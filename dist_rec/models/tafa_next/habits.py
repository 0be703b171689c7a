"""When users come back to an item: the second stage's features and starting score for logs with repeats."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.kernels import habits
from dist_rec.kernels.habits import Counts, Logs

DAY = 86_400
HALF_LIVES = 1 / 64, 1 / 16, 1 / 4  # of an item's sales, as shares of the rows
# The columns of an item's totals. `RECENT` is the first of one for each half-life, of rows and then of hits.
OWNERS, RETURNERS, REPEATS, AT_ONCE, CHANCES, GAPS, QUANTITIES, HITTERS, RECENT = range(9)
TOTALS = RECENT + 2 * len(HALF_LIVES)
_OLDEST = 1e5  # days; the age of a row without a time
_PRIOR = 3  # repeats at the usual rate, which are added to each item's own
_POPULAR_BASKETS = 10  # the starting score counts so many baskets of everyone beside the user's own
_FEW_ITEMS = 2**15  # so few are all worked out at once


class OwnItems(NamedTuple):
    """What a block of users' logs say of their own items."""

    counts: Counts
    of_pairs: np.ndarray
    of_users: np.ndarray
    strengths: np.ndarray

    @property
    def items(self) -> Ragged:
        return Ragged(self.counts.items, self.counts.offsets)


class ItemHabits:
    """Each item's usual gap, mean log quantity, share of the recent baskets, and features.

    An update would change them all, so only the totals that they come from are stored. An item's are worked
    out when it is first met. Threads that do so at once write the same values.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._totals = arrays["totals"]
        self._sums = arrays["sums"].tolist()  # of each column
        self._fadings = np.tile(arrays["fadings"], 2)[:, None].astype(np.float32)
        self._baskets = self._fadings * np.tile(arrays["recent_baskets"], 2)[:, None].astype(np.float32)
        count = len(self._totals)
        self._is_ready = np.zeros(count, bool)
        self.gaps, self.quantities, self.shares = np.zeros((3, count), np.float32)
        self.features = np.zeros((count, 5 + len(self._fadings)), np.float32)

    def work_out(self, items: np.ndarray) -> None:
        if (is_ready := self._is_ready[items]).all():
            return
        items = np.arange(len(self._totals)) if len(self._totals) <= _FEW_ITEMS else items[~is_ready]
        totals = self._totals[items].T.copy()
        usual_gap = self._sums[GAPS] / max(1, self._sums[RETURNERS])
        log_gaps = (totals[GAPS] + _PRIOR * usual_gap) / (totals[RETURNERS] + _PRIOR)
        recent = (self._fadings * totals[RECENT:] + 0.3) / (self._baskets + 1)
        features = [
            log_gaps - usual_gap,
            self._against_usual(totals, REPEATS, CHANCES),
            self._against_usual(totals, HITTERS, OWNERS),
            *np.log(recent),
            self._against_usual(totals, RETURNERS, OWNERS),
            self._against_usual(totals, AT_ONCE, OWNERS),
        ]
        self.gaps[items] = np.expm1(log_gaps)
        self.quantities[items] = totals[QUANTITIES] / totals[OWNERS].clip(min=1)
        self.shares[items] = _POPULAR_BASKETS * recent[:2].mean(0)
        self.features[items] = np.array(features).T
        self._is_ready[items] = True

    def _against_usual(self, totals: np.ndarray, amount: int, base: int) -> np.ndarray:
        """Return the log of each item's amount over the one that the usual rate would give it."""
        expected = totals[base] * (self._sums[amount] / max(1, self._sums[base]))
        return np.log((totals[amount] + _PRIOR) / (expected + _PRIOR))


class Habits:
    """It reads the arrays that `count_habits` wrote. Threads may share it."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.now = arrays["now"].item()
        self.step = arrays["step"].item()
        self.is_target = arrays["is_target"]
        self.items = ItemHabits(arrays)
        self.threads = threading.local()

    def own_items(self, users: Histories) -> OwnItems:
        counts = habits.count_pairs(logs_of(users, self.now, self.is_target), self.step, self._places())
        items = self.items
        items.work_out(counts.items)
        return OwnItems(counts, *habits.habit_features(counts, items.gaps, items.quantities, items.features))

    def write(self, own: OwnItems, listed: Ragged, features: np.ndarray, first: int) -> np.ndarray:
        """Write the listed items' features from the column `first` on, and return their starting scores.

        That score is the log of a faded count of the user's own baskets with the item, and of everyone's.
        """
        self.items.work_out(listed.values)
        known = own.counts, own.of_pairs, own.of_users, self.items.features
        pairs = habits.write_habits(*known, listed.offsets, listed.values, self._places(), features, first)
        return np.log(own.strengths[pairs] + self.items.shares[listed.values])

    def _places(self) -> np.ndarray:
        if not hasattr(self.threads, "places"):
            self.threads.places = np.full(len(self.items.gaps), -1, np.int32)
        return self.threads.places


def logs_of(users: Histories, now: float, is_target: np.ndarray) -> Logs:
    """A user's ages are measured from `now`, or from their own last row if that is later or has no time."""
    if not users.liked.all():
        users = users.where(users.liked)
    offsets = users.items.offsets.astype(np.int64)
    last = users.times[offsets[1:].repeat(offsets[1:] - offsets[:-1]) - 1]
    days = (np.maximum(last, now) - users.times) / DAY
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
