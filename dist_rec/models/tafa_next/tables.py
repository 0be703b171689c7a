"""The sparse tables from item to item that `tafa_next` counts."""

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.core.sparse import counts_matrix, scaled_rows, strongest
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import ages_by_marks
from dist_rec.data.views import TrainingData
from dist_rec.models.item_products import strongest_products
from dist_rec.models.tafa_next.ratings import RowWeights
from dist_rec.models.tafa_next.sequence import seconds_before_last

_KEPT = 200  # entries in an item's row of a table
_REACH = 10  # rows that a transition may span
_DECAY = 0.8  # of its strength, for each of them
_BACKWARDS = 0.3  # its strength against the order
_WEEK = 7 * 86_400
_DISLIKED = 0.5  # what a disliked row counts for: its user did try the item
_MOST_SHARERS = 1000  # a commoner feature makes no neighbours, since the work grows with its square
_HALF_LIFE = 1 / 4  # of a row in the co-occurrences, as a share of all rows
_LEAST_FADED = 0.1


def transitions(data: TrainingData) -> csr_array:
    """Return how often a user's row of one item is soon followed by a row of another."""
    items = data.sizes.items
    counts = csr_array((items, items), dtype=np.float32)
    rows = np.zeros(items)
    for users in data.large_histories():
        numbers = users.items.values
        owners = users.items.owners
        weights = RowWeights(data.sizes.mean_weight, _DISLIKED)(users)
        seconds = seconds_before_last(users)
        rows += np.bincount(numbers, minlength=items)
        pairs = []
        for distance in range(1, _REACH + 1):
            first = np.flatnonzero(owners[distance:] == owners[:-distance])
            second = first + distance
            nearness = 0.3 + 0.7 * np.exp(-np.abs(seconds[first] - seconds[second]) / _WEEK)
            strength = _DECAY ** (distance - 1) * nearness * np.sqrt(weights[first] * weights[second])
            pairs.append((strength.astype(np.float32), numbers[first], numbers[second]))
        values, sources, targets = map(np.concatenate, zip(*pairs, strict=True))
        counts += csr_array((values, (sources, targets)), shape=counts.shape)
    counts = strongest((counts + _BACKWARDS * counts.T).tocsr(), _KEPT)
    return scaled_rows(counts, rows.clip(min=1) ** -0.7)


def cooccurrence(data: TrainingData, time_marks: np.ndarray | None) -> csr_array:
    """Return how far two items have the same users. A long history counts less, and so does an old row."""

    def matrix(users: Histories) -> csr_array:
        weights = RowWeights(data.sizes.mean_weight, _DISLIKED)(users)
        if time_marks is not None:
            weights *= (0.5 ** (ages_by_marks(time_marks, users.times) / _HALF_LIFE)).clip(min=_LEAST_FADED)
        return counts_matrix(users.items, data.sizes.items, weights)

    rows = vstack([matrix(users) for users in data.large_histories()], format="csr")
    of_users = rows.sum(1).clip(min=1)
    of_items = rows.sum(0).clip(min=1)
    rows = scaled_rows(rows, of_users**-0.5)
    rows.data *= of_items[rows.indices] ** -0.5
    return strongest_products(rows.T.tocsr(), rows, _KEPT)


def content_similarity(features: csr_array) -> csr_array:
    """Return each item's nearest by the catalogue."""
    sharers = np.bincount(features.indices, minlength=features.shape[1])
    rare = features[:, np.flatnonzero((sharers > 1) & (sharers <= _MOST_SHARERS))]
    return strongest_products(rare, rare.T.tocsr(), _KEPT // 2)
