"""The preference encoder: a denoising encoder of the user's positives."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.nn.bags import ItemBags


class PreferenceEncoder(nn.Module):
    """The first layer adds up the rows of the user's items, which equals a dense layer on their 0/1 row."""

    def __init__(self, items: int, dim: int, layers: int, dropout: float) -> None:
        super().__init__()
        bound = items**-0.5  # as nn.Linear would start
        self.weight = nn.Parameter(torch.empty(items, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(dim).uniform_(-bound, bound))
        self.second = nn.Linear(dim, dim) if layers == 2 else None
        self.dropout = nn.Dropout(dropout)

    def forward(self, bags: ItemBags, values: Tensor | None = None) -> Tensor:
        """`values` are 1 for the real entries of padded bags, and 0 for the rest."""
        kept = self.dropout(self.weight.new_ones(len(bags.items)) if values is None else values)
        summed = F.embedding_bag(bags.items, self.weight, bags.starts, mode="sum", per_sample_weights=kept)
        encoded = F.relu(summed + self.bias)
        return encoded if self.second is None else F.relu(self.second(encoded))
