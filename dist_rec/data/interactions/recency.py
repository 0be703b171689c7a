"""How popular each item is now: its positives, each fading with its age. No one user can decide it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.views import TrainingData

RECENT_SHARE = 1 / 8  # of the dated rows
USUAL_USERS = 0.9  # no row counts for more than the heaviest row of this share of the users
MOST_MISDATED = 0.05
LONGEST_PAUSE = 183 * 86_400  # seconds
# A clock that has run on further needs a full count. Later rows weigh ever more, and would outgrow float32.
MOST_ELAPSED = 0.75
_MOST_SAMPLED = 2**19  # rows, about
_TICKS = 2**14  # of a clock, in the rows of a full count

Gather = Callable[[Any], list[Any]]


def most_recent_rows(rows: int) -> int:
    """Return how many of the recent rows one user may have: a hundredth, unless there are few."""
    return max(20, int(RECENT_SHARE * rows / 100))


@dataclass(frozen=True)
class Clock:
    """It tells a row's age as the share of the rows that were newer when all were last counted.

    That needs no unit of time, and a few wrong dates change little. A row without a time is oldest. Rows that
    are added later get ages below 0. So a sum of `faded` rows can be added to, and `fading` brings it up to
    date with one factor.
    """

    times: np.ndarray  # in order
    shares: np.ndarray  # of the rows, up to and at each of the `times`. They pass 1 once rows are added
    rows: float

    @classmethod
    def of(cls, times: np.ndarray, weights: np.ndarray) -> "Clock":
        """Return the clock of rows, or of a sample of them, each of which stands for `weights` rows."""
        distinct, places = np.unique(np.fmax(times, -np.inf), return_inverse=True)
        totals = np.bincount(places, weights).cumsum()
        return cls(*_thinned(distinct, totals / totals[-1]), float(totals[-1]))

    def advanced(self, times: np.ndarray, weights: np.ndarray) -> "Clock":
        """Return the clock after rows are added, or taken away if their `weights` are negative.

        Only recent rows move it on. Others would make the rows after them seem newer than they were counted.
        """
        is_recent = times >= self.times[self.shares.searchsorted(1 - RECENT_SHARE)]
        distinct, places = np.unique(times[is_recent], return_inverse=True)
        added = np.bincount(places, weights[is_recent], len(distinct)).round(6)
        if not (added > 0).any():
            return self
        growth = np.maximum.accumulate(added.cumsum().clip(min=0))[added > 0] / self.rows
        later = Clock(*_thinned(distinct[added > 0], growth), self.rows)
        joined = np.union1d(self.times, later.times)
        return Clock(joined, self._shares_at(joined) + later._shares_at(joined), self.rows)

    @property
    def elapsed(self) -> float:
        """The rows that have been added, as a share of those of the full count."""
        return float(self.shares[-1] - 1)

    def ages(self, times: np.ndarray) -> np.ndarray:
        return 1 - self._shares_at(np.fmax(times, -np.inf))

    def faded(self, times: np.ndarray, half_life: float) -> np.ndarray:
        """Return what rows of these times count for, if one of age 0 counts 1."""
        return np.exp2(self.ages(times) / -half_life)

    def fading(self, half_life: float) -> float:
        """Return the factor that makes `faded` rows count as they do today."""
        return 0.5 ** (self.elapsed / half_life)

    def marks(self, count: int) -> np.ndarray:
        """Return times that cut all rows into `count` equal parts. Each is that of its part's last row."""
        return self.times[self.shares.searchsorted(np.arange(1, count + 1) / count * self.shares[-1])]

    def _shares_at(self, times: np.ndarray) -> np.ndarray:
        return np.append(0, self.shares)[self.times.searchsorted(times, "right")]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"clock.times": self.times, "clock.shares": self.shares, "clock.rows": np.array([self.rows])}

    @classmethod
    def stored_in(cls, arrays: Mapping[str, np.ndarray]) -> "Clock":
        return cls(arrays["clock.times"], arrays["clock.shares"], arrays["clock.rows"].item())


def _thinned(times: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep the first time in each tick of the clock, and the last of all. A small log keeps every time."""
    is_kept = np.diff(np.floor(shares * _TICKS), prepend=-1) > 0
    is_kept[-1] = True
    return times[is_kept], shares[is_kept]


class Limits(NamedTuple):
    """What keeps any one user from deciding what is popular. It stays fixed between full counts."""

    unit: float  # the positives' mean weight
    heaviest: float  # that a positive counts for, in that unit
    recent_since: float
    recent_rows: float  # the rows of a user with more recent ones share this place, or all others were old

    def places(self, users: Histories) -> np.ndarray:
        """Return how much of a row's place in time each row takes."""
        owners = users.items.owners
        recent = np.bincount(owners, users.times >= self.recent_since, len(users))
        return (self.recent_rows / recent.clip(min=self.recent_rows))[owners]

    def likes(self, users: Histories) -> np.ndarray:
        """Return what each row adds to its item's popularity."""
        return (
            np.fmin(users.weights / np.float32(self.unit), self.heaviest) * users.liked * self.places(users)
        )


@dataclass(frozen=True)
class Timeline:
    """The clock of the rows that a model may see. It is read from a sample of them if they are many."""

    clock: Clock
    limits: Limits
    first_like: float  # its time

    @classmethod
    def of(cls, data: TrainingData, gather: Gather = lambda own: [own]) -> "Timeline":
        """`gather` lists every rank's value, if `data` shows this rank only its own users."""
        row_step = 1 + data.sizes.rows // _MOST_SAMPLED
        user_step = 1 + data.sizes.all_users // _MOST_SAMPLED
        own = [_sample(users, row_step, user_step) for users in data.all_histories()]
        blocks = chain.from_iterable(gather(own))
        times, owners, heaviest, first_likes, counts = map(np.concatenate, zip(*blocks, strict=True))
        unit = np.float32(data.sizes.mean_weight)
        limits = Limits(
            unit=float(unit),
            heaviest=_quantile(heaviest / unit, USUAL_USERS) if len(heaviest) else np.inf,
            recent_since=_quantile(times, 1 - RECENT_SHARE),
            recent_rows=most_recent_rows(counts.sum()),
        )
        owners = np.unique(owners, return_inverse=True)[1]
        recent = row_step * np.bincount(owners, (times >= limits.recent_since) & np.isfinite(times))
        places = limits.recent_rows / recent.clip(min=limits.recent_rows)
        return cls(Clock.of(times, row_step * places[owners]), limits, float(first_likes.min()))

    def advanced(
        self, before: Iterable[Histories], after: Iterable[Histories], gather: Gather = lambda own: [own]
    ) -> "Timeline":
        """Return the timeline once some users' rows `before` have been replaced by those `after`."""
        own = [(np.zeros(0), np.zeros(0))]
        for sign, blocks in (-1, before), (1, after):
            for users in blocks:
                is_recent = users.times >= self.limits.recent_since
                own.append((users.times[is_recent], sign * self.limits.places(users)[is_recent]))
        times, weights = map(np.concatenate, zip(*chain.from_iterable(gather(own)), strict=True))
        return replace(self, clock=self.clock.advanced(times, weights))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return self.clock.arrays | {
            "limits": np.array(self.limits),
            "first_like": np.array([self.first_like]),
        }

    @classmethod
    def stored_in(cls, arrays: Mapping[str, np.ndarray]) -> "Timeline":
        return cls(Clock.stored_in(arrays), Limits(*arrays["limits"].tolist()), arrays["first_like"].item())


def _sample(users: Histories, row_step: int, user_step: int) -> tuple[np.ndarray, ...]:
    """Return some rows' times and users, some users' heaviest positives, the first one's time, and the rows.

    Which are taken depends on the users' numbers, and not on the block.
    """
    owners = users.items.owners
    times = np.fmax(users.times, -np.inf)
    numbers = users.numbers[owners]
    is_taken = (numbers + np.arange(len(owners)) - users.items.offsets[owners]) % row_step == 0
    heaviest = np.zeros(len(users), np.float32)
    np.maximum.at(heaviest, owners, users.weights * users.liked)
    return (
        times[is_taken],
        numbers[is_taken],
        heaviest[(heaviest > 0) & (users.numbers % user_step == 0)],
        np.array([times[users.liked].min(initial=np.inf)]),
        np.array([len(owners)]),
    )


def _quantile(values: np.ndarray, share: float) -> float:
    return float(np.quantile(values, share, method="inverted_cdf"))


def end_of_log(times: np.ndarray) -> float:
    """Return the latest of the sorted times. A few that follow half a year of nothing are wrong dates."""
    times = times[np.isfinite(times)]
    newest = times[-math.ceil(MOST_MISDATED * len(times)) - 1 :]
    before_pauses = newest[:-1][np.diff(newest) > LONGEST_PAUSE]
    return float(before_pauses.min(initial=newest.max(initial=-np.inf)))


def ages_by_marks(marks: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The ages of any times, as a `Clock` with these marks would give them today. A missing time is now."""
    return 1 - np.searchsorted(marks, times, "right") / len(marks)
