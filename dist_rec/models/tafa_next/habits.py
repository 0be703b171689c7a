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
_BLOCK_ITEMS = 2**13  # whose totals stay in a CPU's cache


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
    """It reads the arrays that `count_habits` wrote. Threads may share it."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.now = arrays["now"].item()
        self.step = arrays["step"].item()
        self.is_target = arrays["is_target"]
        self.gaps, self.quantities, self.shares, self.features = _item_tables(arrays)
        self.threads = threading.local()

    def own_items(self, users: Histories) -> OwnItems:
        counts = habits.count_pairs(logs_of(users, self.now, self.is_target), self.step, self._places())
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


def _item_tables(arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each item's usual gap, mean log quantity, share of the recent baskets, and features.

    An update would change all of them, so only the totals that they come from are stored.
    """
    totals = arrays["totals"]
    sums = arrays["sums"].tolist()  # of each column
    fadings = np.tile(arrays["fadings"], 2)[:, None].astype(np.float32)
    baskets = fadings * np.tile(arrays["recent_baskets"], 2)[:, None].astype(np.float32)
    usual_gap = sums[GAPS] / max(1, sums[RETURNERS])
    gaps, quantities, shares = np.empty((3, len(totals)), np.float32)
    features = np.empty((len(totals), 5 + len(fadings)), np.float32)

    def against_usual(own: np.ndarray, amount: int, base: int) -> np.ndarray:
        """Return the log of each item's amount over the one that the usual rate would give it."""
        expected = own[base] * (sums[amount] / max(1, sums[base]))
        return np.log((own[amount] + _PRIOR) / (expected + _PRIOR))

    for start in range(0, len(totals), _BLOCK_ITEMS):
        items = slice(start, start + _BLOCK_ITEMS)
        own = totals[items].T.copy()
        log_gaps = (own[GAPS] + _PRIOR * usual_gap) / (own[RETURNERS] + _PRIOR)
        recent = (fadings * own[RECENT:] + 0.3) / (baskets + 1)
        gaps[items] = np.expm1(log_gaps)
        quantities[items] = own[QUANTITIES] / own[OWNERS].clip(min=1)
        shares[items] = _POPULAR_BASKETS * recent[:2].mean(0)
        features[items].T[:] = [
            log_gaps - usual_gap,
            against_usual(own, REPEATS, CHANCES),
            against_usual(own, HITTERS, OWNERS),
            *np.log(recent),
            against_usual(own, RETURNERS, OWNERS),
            against_usual(own, AT_ONCE, OWNERS),
        ]
    return gaps, quantities, shares, features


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
