"""The re-ranker's features of an item, which are the same for every user."""

import numpy as np
from scipy.sparse import csr_array

from dist_rec.data.interactions.recency import Timeline
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.rows import RatingScale

_HALF_LIVES = 1 / 64, 1 / 16, 1 / 4  # as shares of the rows
_PRIOR_ROWS = 3  # of the mean rating, added to each item's own
_DAY = 86_400
_YEAR = 365.25 * _DAY
_SEASON = 60 * _DAY
LOG_ROWS = 0  # the column with the log of an item's rows
LOG_TREND = -1  # with times, the column with the log of its very latest likes


class _Rows:
    def __init__(self, data: TrainingData, timeline: Timeline) -> None:
        blocks = [
            (users.items.values, users.times, timeline.limits.likes(users), users.items.lengths)
            for users in data.all_histories()
        ]
        self.count = data.sizes.items
        self.items, self.times, self.likes, lengths = map(np.concatenate, zip(*blocks, strict=True))
        self.user_rows = lengths.repeat(lengths)
        self.ages = timeline.clock.ages(self.times)
        self.marks = timeline.clock.marks

    def totals(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.items, weights, self.count)

    def faded(self, weights: np.ndarray | float, half_lives: tuple[float, ...]) -> np.ndarray:
        return np.stack([self.totals(weights * 0.5 ** (self.ages / half)) for half in half_lives], axis=1)

    def item_ages(self) -> np.ndarray:
        ages = np.zeros(self.count)
        np.maximum.at(ages, self.items, self.ages)
        return ages


def item_features(
    data: TrainingData, dated: Timeline, times: bool, scale: RatingScale | None, columns: list[csr_array]
) -> np.ndarray:
    """Return [items, features]. Without a `scale` it reads no ratings. `columns` are the catalogue's."""
    timeline = _Rows(data, dated)
    rows = timeline.totals(np.ones_like(timeline.likes))
    likes = timeline.totals(timeline.likes)
    # Most users have few rows, and like other things than the few users who have most.
    features = [np.log1p(rows), np.log(0.05 + timeline.totals(timeline.likes / timeline.user_rows))]
    if scale:
        features += _mean_ratings(data, scale, rows)
    lately = timeline.faded(timeline.likes, _HALF_LIVES) if times else None
    for column in columns:
        features.append(_rate_among_similar(column, likes, rows, _PRIOR_ROWS))
        features.append(
            _rate_among_similar(column, likes if lately is None else lately[:, 1], np.ones_like(rows), 1)
        )
    if lately is not None:
        features += [
            np.sqrt(timeline.item_ages()),
            *_a_year_ago(timeline),
            *np.log(0.05 + timeline.faded(timeline.likes / np.sqrt(timeline.user_rows), _HALF_LIVES[1:])).T,
            *np.log(0.1 + timeline.faded(1.0, _HALF_LIVES[:1])).T,
            *np.log(0.1 + lately).T[::-1],
        ]
    return np.stack(features, axis=1).astype(np.float32)


def _mean_ratings(data: TrainingData, scale: RatingScale, rows: np.ndarray) -> list[np.ndarray]:
    """Return the share of an item's rows that are likes, and its mean grade."""
    sums = np.zeros((2, data.sizes.items))
    for users in data.large_histories():
        for total, values in zip(sums, (users.liked, scale.grades(users)), strict=True):
            total += np.bincount(users.items.values, values, len(total))
    return [(total + _PRIOR_ROWS * total.sum() / rows.sum()) / (rows + _PRIOR_ROWS) for total in sums]


def _rate_among_similar(
    features: csr_array, amounts: np.ndarray, bases: np.ndarray, prior: float
) -> np.ndarray:
    """Return the log of `amounts` over `bases` among the other items, each counted by its cosine to the item.

    It says how the rest of a brand does, which is much of what is known of a new item.
    """
    own = features.multiply(features).sum(1)
    amount, base = (
        (features @ (features.T @ values) - own * values).clip(min=0) for values in (amounts, bases)
    )
    return np.log((amount + prior * amounts.sum() / bases.sum()) / (base + prior) + 1e-6)


def _a_year_ago(timeline: _Rows) -> list[np.ndarray]:
    """Return how an item did in last year's coming season: against the months before, and in likes."""
    then = timeline.marks(1000)[-2] - _YEAR  # the very last times may be wrong ones
    is_coming = (timeline.times > then) & (timeline.times <= then + _SEASON)
    coming = timeline.totals(is_coming)
    before = timeline.totals((timeline.times > then - 2 * _SEASON) & (timeline.times <= then))
    expected = before * (coming.sum() / before.sum()) if before.any() else coming
    return [np.log((coming + 2) / (expected + 2)), np.log1p(timeline.totals(timeline.likes * is_coming))]
