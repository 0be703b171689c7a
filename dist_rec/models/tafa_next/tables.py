"""The sparse tables from item to item that `tafa_next` counts."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, scaled_rows, strongest
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import ages_by_marks
from dist_rec.data.views import TrainingData
from dist_rec.models.item_products import strongest_products
from dist_rec.models.tafa_next.rows import RowWeights
from dist_rec.models.tafa_next.sequence import seconds_before_last

_KEPT = 200  # entries in an item's row of a table
_REACH = 10  # rows that a transition may span, or as many baskets as hold them on average
_DECAY = 0.8  # of its strength, for each basket
_TOGETHER = 0.5  # its strength within a basket
_BACKWARDS = 0.3  # its strength against the order
_NEXT_STEPS = 0, 1, 0.2  # a successor's strength within a basket, in the next one, and in the one after
_PRIOR_ROWS = 3
_LARGEST_BASKET = 128  # rows. A larger one says little of any pair, and would cost its square
_WEEK = 7 * 86_400
_DISLIKED = 0.5  # what a disliked row counts for: its user did try the item
_MOST_SHARERS = 1000  # a commoner feature makes no neighbours, since the work grows with its square
_HALF_LIFE = 1 / 4  # of a row in the co-occurrences, as a share of all rows
_LEAST_FADED = 0.1


def transitions(data: TrainingData) -> csr_array:
    """Return how often one item is soon followed by another in a user's rows, or shares its basket."""
    reach = max(1, round(_REACH / data.sizes.mean_basket))
    counts, rows = _following(data, [_TOGETHER, *_DECAY ** np.arange(reach)])
    counts = strongest((counts + _BACKWARDS * counts.T).tocsr(), _KEPT)
    return scaled_rows(counts, rows.clip(min=1) ** -0.7)


def adjacent(data: TrainingData, backwards: bool) -> csr_array:
    """Return about the chance that one item is the very next after another, or the one just before it."""
    counts, rows = _following(data, _NEXT_STEPS)
    return scaled_rows(strongest(counts.T.tocsr() if backwards else counts, _KEPT), 1 / (rows + _PRIOR_ROWS))


def _following(data: TrainingData, strengths: Sequence[float]) -> tuple[csr_array, np.ndarray]:
    """Add up pairs of different items, by how many baskets apart they are. Also count each item's rows."""
    items = data.sizes.items
    counts = csr_array((items, items), dtype=np.float32)
    rows = np.zeros(items)
    for users in data.large_histories():
        rows += np.bincount(users.items.values, minlength=items)
        starts = np.flatnonzero(users.items.opens(users.baskets))
        baskets = Ragged(users.items.values, np.append(starts, len(users.liked)))
        sizes = baskets.lengths[baskets.owners]
        weights = np.sqrt(RowWeights(data.sizes.mean_weight, _DISLIKED)(users) / sizes)
        is_counted = sizes <= _LARGEST_BASKET
        contents = counts_matrix(baskets.where(is_counted), items, weights[is_counted])
        owners = users.items.owners[starts]
        seconds = seconds_before_last(users)[starts]
        pairs = []
        for distance, strength in enumerate(strengths):
            first = np.flatnonzero(owners[distance:] == owners[: max(0, len(owners) - distance)])
            second = first + distance
            nearness = 0.3 + 0.7 * np.exp(-np.abs(seconds[first] - seconds[second]) / _WEEK)
            pairs.append(((strength * nearness).astype(np.float32), first, second))
        values, sources, targets = map(np.concatenate, zip(*pairs, strict=True))
        follows = csr_array((values, (sources, targets)), shape=(len(baskets), len(baskets)))
        counts += contents.T.tocsr() @ (follows @ contents)
    counts.data[counts.indices == np.arange(items).repeat(np.diff(counts.indptr))] = 0
    counts.eliminate_zeros()
    return counts, rows


def cooccurrence(data: TrainingData, time_marks: np.ndarray | None) -> csr_array:
    """Return how far two items have the same users. A long history counts less, and so does an old row."""

    def matrix(users: Histories) -> csr_array:
        weights = RowWeights(data.sizes.mean_weight, _DISLIKED)(users)
        if time_marks is not None:
            weights *= (0.5 ** (ages_by_marks(time_marks, users.times) / _HALF_LIFE)).clip(min=_LEAST_FADED)
        faded = counts_matrix(users.items, data.sizes.items, weights)
        faded.data /= np.sqrt(counts_matrix(users.items, data.sizes.items).data)  # repeats add less and less
        return faded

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
