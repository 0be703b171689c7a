"""The second stage of a search: small networks that correct the first stage's score of each candidate."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.core.ragged import Ragged

MEMBERS = 4  # networks that are fitted apart and averaged, since validation lists are often few
_HIDDEN = 32
_MOST_DEVIATIONS = 6  # a feature is held within these, since the network has seen nothing beyond


class Evidence(Protocol):
    """What a model knows of a block of queries beside their vectors."""

    def proposals(self, is_allowed: np.ndarray | None, excluded: Ragged) -> Ragged:
        """Further candidates of each query, in any order and perhaps repeated."""

    def features(self, candidates: Ragged) -> np.ndarray:
        """A row for each candidate, which must not depend on the others."""


class Correction(nn.Module):
    """One of the networks. It starts at 0."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1, bias=False)
        self.hidden = nn.Linear(features, _HIDDEN)
        self.last = nn.Linear(_HIDDEN, 1, bias=False)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.last.weight)

    def forward(self, standardised: Tensor) -> Tensor:
        return (self.linear(standardised) + self.last(nn.functional.silu(self.hidden(standardised))))[..., 0]


class Reranker(nn.Module):
    """It is fitted on validation rows, apart from the loop. Until then it changes no score."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.zeros(features))
        self.scales = nn.Parameter(torch.zeros(features))  # 0 for a feature that never varied
        self.members = nn.ModuleList(Correction(features) for _ in range(MEMBERS))
        self.requires_grad_(False)

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.means).mul_(self.scales).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def forward(self, scores: Tensor, features: Tensor) -> Tensor:
        standardised = self.standardised(features)
        return scores + sum(member(standardised) for member in self.members) / len(self.members)
