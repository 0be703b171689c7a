"""Drawing the items of a sampled softmax: a fixed number, all distinct, with known chances."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from dist_rec.parallel.partition import Partition

_POWER = 0.5  # of an item's popularity, in its chance: popular items hold most of the softmax's mass
STRIDE = 2**32  # integers keep the items distinct, where rounding could draw a certain one twice


class NegativeSampler:
    """Systematic sampling: items lie on a line, each as long as its chance, and a comb picks from them."""

    def __init__(self, popularity: np.ndarray, count: int, device: torch.device) -> None:
        self.count = min(count, len(popularity))
        self._chances = inclusion_chances((1.0 + popularity) ** _POWER, self.count)
        self.chances = torch.from_numpy(self._chances).float().to(device)
        self._ends = torch.from_numpy(np.ceil(self._chances * STRIDE).astype(np.int64).cumsum()).to(device)
        self._teeth = torch.arange(self.count, device=device) * STRIDE

    def draw(self, offset: Tensor) -> Tensor:
        """The items, ascending, for an `offset` that is uniform below `STRIDE`."""
        return torch.searchsorted(self._ends, self._teeth + offset, right=True)

    def most_of_one_owner(self, partition: Partition) -> int:
        return max(
            math.ceil(self._chances[start:stop].sum()) + 1 for start, stop in pairwise(partition.bounds)
        )


def inclusion_chances(weights: np.ndarray, count: int) -> np.ndarray:
    """In proportion to `weights`, but at most 1, and adding up to `count`."""
    certain = np.zeros(len(weights), bool)
    while not certain.all():
        chances = np.where(certain, 1, weights * ((count - certain.sum()) / weights[~certain].sum()))
        if chances.max() <= 1:
            return chances
        certain |= chances > 1
    return np.ones(len(weights))
