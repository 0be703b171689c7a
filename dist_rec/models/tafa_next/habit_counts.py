"""The items' totals that `Habits` reads. What a user adds to them follows from that user's rows alone."""

from collections.abc import Iterator, Mapping

import numpy as np

from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.interactions.recency import Clock, end_of_log
from dist_rec.kernels import habits
from dist_rec.models.tafa_next.counted_data import Change, CountedData
from dist_rec.models.tafa_next.habits import DAY, HALF_LIVES, TOTALS, logs_of
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import Amounts, added, summed, write_changed
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

_MARKS = 2048
_LONGEST_STEP = 600  # seconds
_STEP_USERS = 2**15  # among whom the step is sought
_MOST_OF_A_USER = 3  # that one user adds to an item's recent sales


def count_habits(data: CountedData, clock: Clock, folder: Location) -> StoredArrays:
    arrays = _of_today(data, clock)
    arrays |= {"counted_at": arrays["now"], "step": np.array([_quick_step(data)])}
    counter = _Counter(arrays, clock, data.sizes.items)
    blocks = (counter.amounts(users, 1) for users in data.all_histories())
    arrays["totals"] = summed(blocks, (data.sizes.items, TOTALS), data.world)
    arrays |= {name: data.total(own) for name, own in counter.sums.items()}
    return write_arrays(folder, data.world, arrays)


def add_habits(earlier: StoredArrays, change: Change, clock: Clock, folder: Location) -> StoredArrays:
    data = change.after
    arrays = _of_today(data, clock)
    counter = _Counter(
        arrays | {name: earlier[name] for name in ("counted_at", "step")}, clock, data.sizes.items
    )
    blocks = (counter.amounts(users, sign) for sign, users in change.signed_histories())
    changes = {"totals": added(earlier["totals"], blocks, data.sizes.items, data.world)}
    arrays |= {name: (earlier[name] + data.total(own)).clip(min=0) for name, own in counter.sums.items()}
    return write_changed(folder, data.world, earlier, arrays, changes)


def _of_today(data: CountedData, clock: Clock) -> dict[str, np.ndarray]:
    """The very last times may be wrong ones. A session is ranked at its own latest event."""
    marks = clock.marks(_MARKS)
    codes = data.targets.codes
    return {
        "now": np.array([-np.inf if data.sizes.anonymous else min(marks[-2], end_of_log(marks))]),
        "is_target": np.isin(np.arange(data.sizes.events + 1), codes) | (not codes),
        "fadings": np.array([clock.fading(half_life) for half_life in HALF_LIVES]),
    }


def _quick_step(data: CountedData) -> float:
    """Return the days between two clicks of a quick user, from the first users who have any such pair."""
    for piece in data.shards("users").pieces(0, _STEP_USERS):
        users = data.histories(piece.read(HISTORY_COLUMNS))
        gaps = np.diff(users.times)[np.diff(users.items.owners) == 0]
        if len(gaps := gaps[gaps > 0]):
            return min(_LONGEST_STEP, float(np.quantile(gaps, 0.25))) / DAY
    return 0.0


class _Counter:
    """It keeps the `sums` over all items of the blocks that it has been given."""

    def __init__(self, arrays: Mapping[str, np.ndarray], clock: Clock, items: int) -> None:
        self.counted_at = arrays["counted_at"].item()
        self.step = arrays["step"].item()
        self.is_target = arrays["is_target"]
        self.clock = clock
        self.places = np.full(items, -1, np.int32)
        self.sums = {"sums": np.zeros(TOTALS), "recent_baskets": np.zeros(len(HALF_LIVES))}

    def amounts(self, users: Histories, sign: int) -> Amounts:
        """Return what each pair of a user and an item adds to the item's totals."""
        users = users.where(users.liked)
        counts = habits.count_pairs(logs_of(users, self.counted_at, self.is_target), self.step, self.places)
        owners = np.arange(len(users)).repeat(np.diff(counts.offsets))
        order = ((owners << 32) + counts.items).argsort()
        faded = np.exp2(self.clock.ages(users.times) / -np.array(HALF_LIVES)[:, None])
        columns = np.array([*_pair_totals(counts.pairs[order].T), *self._recent_sales(users, faded)])
        self.sums["sums"] += sign * columns.sum(1)
        self.sums["recent_baskets"] += sign * faded[:, users.items.opens(users.baskets)].sum(1)
        return Amounts(counts.items[order], columns).times(sign)

    def _recent_sales(self, users: Histories, faded: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each pair's faded rows, and then its faded hits, in the order of the users and the items."""
        owners = users.items.owners
        _, firsts, pairs = np.unique(
            (owners << 32) + users.items.values, return_index=True, return_inverse=True
        )
        # The limit is in today's rows. For one who has come since the full count, it is in their last row.
        last = users.items.offsets[owners[firsts] + 1] - 1
        limits = _MOST_OF_A_USER * faded[:, last].clip(min=1)
        for weights in faded, faded * self.is_target[users.events]:
            for own, limit in zip(weights, limits, strict=True):
                yield np.minimum(np.bincount(pairs, own, len(firsts)), limit)


def _pair_totals(pairs: np.ndarray) -> list[np.ndarray]:
    """Return the columns from `OWNERS` to `HITTERS`. A chance to come back is a later basket, roughly."""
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
