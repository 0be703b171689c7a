"""The preference encoder: a denoising encoder of the user's positives."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.data.ragged import Ragged


class ItemBags(NamedTuple):
    """The non-zero cells of a users x items matrix."""

    users: Tensor
    items: Tensor
    starts: Tensor  # where each user's cells begin

    @classmethod
    def of(cls, lists: Ragged) -> "ItemBags":
        arrays = lists.owners, lists.values, lists.offsets[:-1]
        return cls(*(torch.from_numpy(array.astype(np.int64)) for array in arrays))

    def places(self, width: int) -> Tensor:
        """The cells' places in the flattened matrix."""
        return self.users * width + self.items

    def cells_of(self, matrix: Tensor) -> Tensor:
        return matrix.flatten().index_select(0, self.places(matrix.shape[1]))


class PreferenceEncoder(nn.Module):
    """The first layer adds up the rows of the user's items, which equals a dense layer on their 0/1 row."""

    def __init__(self, items: int, dim: int, layers: int, dropout: float) -> None:
        super().__init__()
        bound = items**-0.5  # as nn.Linear would start
        self.weight = nn.Parameter(torch.empty(items, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(dim).uniform_(-bound, bound))
        self.second = nn.Linear(dim, dim) if layers == 2 else None
        self.dropout = nn.Dropout(dropout)

    def forward(self, bags: ItemBags) -> Tensor:
        kept = self.dropout(self.weight.new_ones(len(bags.items)))
        summed = F.embedding_bag(bags.items, self.weight, bags.starts, mode="sum", per_sample_weights=kept)
        encoded = F.relu(summed + self.bias)
        return encoded if self.second is None else F.relu(self.second(encoded))
