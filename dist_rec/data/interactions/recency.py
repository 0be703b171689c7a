"""How popular each item is now: its positives, each fading with its age. No one user can decide it."""

import math
from collections.abc import Sequence

import numpy as np

from dist_rec.data.matrices import relative_weights
from dist_rec.data.views import TrainingData

RECENT_SHARE = 1 / 8  # of the dated rows
USUAL_USERS = 0.9  # no row counts for more than the heaviest row of this share of the users
_MOST_MISDATED = 0.05
_LONGEST_PAUSE = 183 * 86_400  # seconds


def most_recent_rows(rows: int) -> int:
    """Return how many of the recent rows one user may have: a hundredth, unless there are few."""
    return max(20, int(RECENT_SHARE * rows / 100))


class Timeline:
    """The rows that a model may see, each with its age as the share of those rows that are newer.

    That needs no unit of time, and a few wrong dates change little. A row without a time is oldest. The rows
    of a user who floods the log share the place of `most_recent_rows`, or they would make all others old.
    """

    def __init__(self, data: TrainingData) -> None:
        blocks = [
            (
                users.items.values,
                users.times,
                relative_weights(users, data.sizes) * users.liked,
                users.items.lengths,
            )
            for users in data.all_histories()
        ]
        self._count = data.sizes.items
        self._items, times, likes, lengths = map(np.concatenate, zip(*blocks, strict=True))
        owners = np.repeat(np.arange(len(lengths)), lengths)
        heaviest = np.maximum.reduceat(likes, (lengths.cumsum() - lengths)[lengths > 0])
        self.likes = likes.clip(max=np.quantile(heaviest[heaviest > 0], USUAL_USERS, method="inverted_cdf"))
        self.user_rows = lengths[owners].astype(np.float32)
        self.times = np.nan_to_num(times, nan=-np.inf)
        self._distinct, places = np.unique(self.times, return_inverse=True)
        is_recent = self.times >= np.quantile(self.times, 1 - RECENT_SHARE, method="inverted_cdf")
        recent_rows = np.bincount(owners, is_recent & np.isfinite(self.times), len(lengths))
        counted = most_recent_rows(len(times)) / recent_rows.clip(min=most_recent_rows(len(times)))
        self.likes *= counted[owners]
        totals = np.bincount(places, counted[owners]).cumsum()
        self._shares = totals / totals[-1]
        self._ages = 1 - self._shares[places]

    def marks(self, count: int) -> np.ndarray:
        """Times that cut the rows into `count` equal parts. Each is that of its part's last row."""
        return self._distinct[np.searchsorted(self._shares, np.arange(1, count + 1) / count)]

    def totals(self, weights: np.ndarray) -> np.ndarray:
        """For each item, the sum of its rows' `weights`."""
        return np.bincount(self._items, weights, self._count)

    def faded(self, weights: np.ndarray | float, half_lives: Sequence[float]) -> np.ndarray:
        """[items, half-lives]: `totals`, with old rows counting less. A half-life is a share of the rows."""
        return np.stack([self.totals(weights * 0.5 ** (self._ages / half)) for half in half_lives], axis=1)

    def item_ages(self) -> np.ndarray:
        """The age of each item's first row, or 0 if it has none."""
        ages = np.zeros(self._count)
        np.maximum.at(ages, self._items, self._ages)
        return ages


def end_of_log(times: np.ndarray) -> float:
    """Return the latest of the sorted times. A few that follow half a year of nothing are wrong dates."""
    times = times[np.isfinite(times)]
    newest = times[-math.ceil(_MOST_MISDATED * len(times)) - 1 :]
    before_pauses = newest[:-1][np.diff(newest) > _LONGEST_PAUSE]
    return float(before_pauses.min(initial=newest.max(initial=-np.inf)))


def ages_by_marks(marks: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The ages of any times, as a `Timeline` with these marks would give them. A missing time is now."""
    return 1 - np.searchsorted(marks, times, "right") / len(marks)
