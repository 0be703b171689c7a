"""How a row of a history is read: its rating as a grade from -1 to 1, its weight, and its basket."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.parallel.world import World


class RatingScale(NamedTuple):
    lowest: float
    threshold: float  # `positive_above`
    highest: float

    @classmethod
    def of(cls, data: TrainingData, world: World) -> "RatingScale":
        """`data` shows each rank its own users."""
        lowest = highest = threshold = float(data.manifest["options"]["positive_above"])
        for users in data.all_histories():
            lowest = np.nanmin(users.ratings, initial=lowest)
            highest = np.nanmax(users.ratings, initial=highest)
        ends = np.array(world.gather((lowest, highest)))
        return cls(float(ends.min()), threshold, float(ends.max()))

    def grades(self, users: Histories) -> np.ndarray:
        """Return 1 for the highest rating, 0 for the threshold and -1 for the lowest.

        An unrated like is 0, and a dislike that no rating grades is -1.
        """
        excess = users.ratings - self.threshold
        above = self.highest - self.threshold
        below = self.threshold - self.lowest
        likes = np.fmin(np.fmax(excess / (above or 1), 0), 1)  # `fmax` also replaces NaN
        dislikes = np.where(excess <= 0, np.fmax(excess / below, -1), -1) if below else -1
        return np.where(users.liked, likes, dislikes).astype(np.float32)


def signs(grades: np.ndarray) -> np.ndarray:
    """Mildly low ratings keep a positive sign, since they show an interest. The lowest gets -1."""
    return 1 + 2 * np.fmin(grades, 0)


class RowWeights(NamedTuple):
    """The weight of each row of a history."""

    unit: float  # the training positives' mean weight, so that the weights' unit changes no model
    disliked: float  # the factor of a disliked row
    scale: RatingScale | None = None  # with it, a strong dislike is negative

    def __call__(self, users: Histories) -> np.ndarray:
        factors = np.where(users.liked, np.float32(1), np.float32(self.disliked))
        weights = factors * (users.weights / np.float32(self.unit))
        return weights if self.scale is None else weights * signs(self.scale.grades(users))


def as_read(users: Histories, spec: FeatureSpec) -> Histories:
    """In a log each row has its own weight. A model that ignores baskets has one for each row."""
    if spec.repeats:
        users = replace(users, weights=users.own_weights)
        if not spec.times:
            return _without_order(users)
    return users if spec.baskets else replace(users, baskets=np.arange(len(users.liked), dtype=np.int32))


def _without_order(users: Histories) -> Histories:
    """Put each item's n-th row in the n-th last basket, so what fades by baskets tells only how often."""
    owners = users.items.owners
    pairs = (owners << 32) + users.items.values
    by_pair = np.lexsort([users.ratings, users.quantities, users.events, users.weights, ~users.liked, pairs])
    earlier = np.arange(len(pairs)) - pairs[by_pair].searchsorted(pairs[by_pair])
    order = np.lexsort([-earlier, owners])
    baskets = -earlier[order].astype(np.int32)
    users = users.rearranged(users.items.with_values(by_pair[order]))
    return replace(users, times=np.full(len(pairs), np.nan), baskets=baskets, sessions=baskets)


def latest_rows(user: Histories, spec: FeatureSpec, baskets: int) -> np.ndarray:
    """Mark one user's latest rows, which fill so many baskets even without all rows of any one item."""
    items = user.items.values
    if not (spec.times and len(items)):
        return np.zeros(len(items), bool)
    starts = np.flatnonzero(user.items.opens(as_read(user, spec).baskets))
    is_of_one_item = np.minimum.reduceat(items, starts) == np.maximum.reduceat(items, starts)
    most_lost = np.unique(items[starts[is_of_one_item]], return_counts=True)[1].max(initial=0)
    return np.arange(len(items)) >= starts[max(0, len(starts) - baskets - most_lost)]


def distinct_copies(short: Histories, lacking: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return those of the `lacking` items that some rows of a user have, since only they make a difference.

    Also return where the whole user and each of all their copies lie among what `without_each` then yields.
    """
    is_among = np.isin(lacking, short.items.values)
    return lacking[is_among], np.append(0, is_among.cumsum() * is_among)


def once_per_item(users: Histories, weights: np.ndarray) -> np.ndarray:
    """Put the weights of a user's n rows of an item on the last of them: their mean, times 1 + ln n."""
    pairs = (users.items.owners << 32) + users.items.values
    order = pairs.argsort(kind="stable")
    ends = np.flatnonzero(np.diff(pairs[order], append=-1))
    counts = np.diff(ends, prepend=-1)
    merged = np.zeros_like(weights)
    if len(ends):
        sums = np.add.reduceat(weights[order], ends + 1 - counts)
        merged[order[ends]] = sums * (1 + np.log(counts)) / counts
    return merged
