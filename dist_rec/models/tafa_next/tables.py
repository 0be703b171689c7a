"""What `tafa_next` counts: sparse tables from item to item, and facts of each item."""

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.data.histories import Histories
from dist_rec.data.matrices import counts_matrix, relative_weights, scaled_rows, strongest
from dist_rec.data.products import strongest_products
from dist_rec.data.recency import Timeline
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.sequence import seconds_before_last
from dist_rec.models.tafa_next.verdicts import RatingScale

HALF_LIVES = 1 / 64, 1 / 16, 1 / 4  # as shares of the rows
_KEPT = 200  # entries in an item's row of a table
_REACH, _FADE, _BACKWARDS = 10, 0.8, 0.3  # of a transition: in rows, for each row, and against the order
_WEEK = 7 * 86_400
_DISLIKED = 0.5  # what a disliked row counts for: its user did try the item
_MOST_SHARERS = 1000  # a commoner feature makes no neighbours, since the work grows with its square
_PRIOR_ROWS = 3  # of the mean verdict, added to each item's own


def _row_weights(users: Histories, data: TrainingData) -> np.ndarray:
    return relative_weights(users, data.sizes) * np.where(users.liked, 1, _DISLIKED).astype(np.float32)


def transitions(data: TrainingData) -> csr_array:
    """How often a user's row of one item is soon followed by a row of another."""
    items = data.sizes.items
    counts, rows = csr_array((items, items), dtype=np.float32), np.zeros(items)
    for users in data.large_histories():
        numbers, owners = users.items.values, users.items.owners
        weights, seconds = _row_weights(users, data), seconds_before_last(users)
        rows += np.bincount(numbers, minlength=items)
        pairs = []
        for distance in range(1, _REACH + 1):
            first = np.flatnonzero(owners[distance:] == owners[:-distance])
            second = first + distance
            nearness = 0.3 + 0.7 * np.exp(-np.abs(seconds[first] - seconds[second]) / _WEEK)
            strength = _FADE ** (distance - 1) * nearness * np.sqrt(weights[first] * weights[second])
            pairs.append((strength.astype(np.float32), numbers[first], numbers[second]))
        values, sources, targets = map(np.concatenate, zip(*pairs, strict=True))
        counts += csr_array((values, (sources, targets)), shape=counts.shape)
    counts = strongest((counts + _BACKWARDS * counts.T).tocsr(), _KEPT)
    return scaled_rows(counts, rows.clip(min=1) ** -0.7)


def cooccurrence(data: TrainingData) -> csr_array:
    """A walk from an item through its users to their other items, as in RP3beta."""
    blocks = (counts_matrix(u.items, data.sizes.items, _row_weights(u, data)) for u in data.large_histories())
    rows = vstack(list(blocks), format="csr")
    of_users, of_items = rows.sum(1).clip(min=1), rows.sum(0).clip(min=1)
    onwards = scaled_rows(rows, of_users**-0.5)
    onwards.data *= of_items[onwards.indices] ** -0.3
    return strongest_products(scaled_rows(rows.T.tocsr(), of_items**-0.5), onwards, _KEPT)


def likeness(features: csr_array) -> csr_array:
    """Each item's nearest by the catalogue."""
    sharers = np.bincount(features.indices, minlength=features.shape[1])
    rare = features[:, np.flatnonzero((sharers > 1) & (sharers <= _MOST_SHARERS))]
    return strongest_products(rare, rare.T.tocsr(), _KEPT // 2)


def item_facts(data: TrainingData, scale: RatingScale | None, timeline: Timeline | None) -> np.ndarray:
    """[items, facts]: log rows; with a `scale`, two mean verdicts; with a `timeline`, age and popularity."""
    sums = np.zeros((3, data.sizes.items))
    for users in data.large_histories():
        grades = scale.grades(users) if scale else None
        for total, values in zip(sums, (None, users.liked, grades), strict=True):
            total += np.bincount(users.items.values, values, len(total))
    rows, facts = sums[0], [np.log1p(sums[0])]
    if scale:
        facts += [
            (total + _PRIOR_ROWS * total.sum() / rows.sum()) / (rows + _PRIOR_ROWS) for total in sums[1:]
        ]
    if timeline:
        facts += [np.sqrt(timeline.item_ages()), *np.log(0.1 + timeline.faded_counts(HALF_LIVES)).T]
    return np.stack(facts, axis=1).astype(np.float32)
