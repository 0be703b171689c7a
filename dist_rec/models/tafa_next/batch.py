"""The network's inputs: users to encode, and in training the items that they must find."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.models.tafa_next.text import Reviews
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.review_encoder import ReviewBatch
from dist_rec.nn.softmax import Negatives
from dist_rec.parallel.tables import Rows


class Baskets(NamedTuple):
    """The users' baskets lie end to end, as their entries do. Padding baskets have no entry."""

    of_entries: Tensor
    users: Tensor
    starts: Tensor  # where each user's baskets begin

    @classmethod
    def of(cls, rows: Ragged, opens_basket: np.ndarray) -> "Baskets":
        firsts = np.flatnonzero(opens_basket)
        arrays = opens_basket.cumsum() - 1, rows.owners[firsts], firsts.searchsorted(rows.offsets[:-1])
        return cls(*map(torch.from_numpy, arrays))


class Users(NamedTuple):
    """An entry is one row of one user."""

    rows: Rows  # the items that the batch names
    entries: ItemBags  # with items as places among `rows`
    weights: Tensor  # of each entry; 0 if it is hidden or padding
    sequences: ReviewBatch | None  # for the review encoder
    reviews: Reviews | None = None  # of a query's entries
    written: Tensor | None = None  # in training instead: the sum of each user's visible reviews' vectors
    details: Tensor | None = None  # [entries, `DETAILS`] for the transformer; zeros for padding
    baskets: Baskets | None = None  # None if each entry is a basket

    def sum_rows(self, table: Tensor) -> Tensor:
        """Return each user's weighted sum of their items' rows of the table."""
        entries = self.entries
        return F.embedding_bag(
            entries.items, table, entries.starts, mode="sum", per_sample_weights=self.weights
        )

    def sum_entries(self, vectors: Tensor) -> Tensor:
        """Return each user's sum of the vectors, of which there is one for each entry."""
        sums = vectors.new_zeros(len(self.entries.starts), vectors.shape[1])
        return sums.index_add_(0, self.entries.users, vectors)


class Step(NamedTuple):
    """Its tensors run parallel to the users' entries."""

    users: Users
    targets: Tensor  # each entry's weight as a target; 0 for most
    known: Tensor  # whether it is visible or a target, and so no negative for its user
    liked: Tensor  # whether it is a positive, for the NCE head
    present: Tensor  # for each user: false if the slot is padding
    negatives: Negatives | None  # None: the softmax is over the whole catalogue
    row_targets: Tensor | None = None  # each entry's weight as a target, whether it is hidden or not
    row_negatives: Negatives | None = None  # those of the transformer, whose softmax is for every basket
