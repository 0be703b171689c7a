"""Collaborative metric learning (Hsieh et al., 2017)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.config import ModelConfig, option
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.models.base import Trained
from dist_rec.models.baselines.items.autoencoders import UserBatch, penalised_matrices
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.vectors import VectorLayout


@dataclass
class CmlConfig(ModelConfig):
    dim: int = option(200, "width of the space", at_least=1)
    margin: float = option(1.0, "by how much a positive should be nearer than other items", above=0)
    negatives: int = option(32, "items drawn for each user in a step", at_least=1)
    covariance: float = option(0.0, "weight of the penalty on correlated dimensions", at_least=0)
    l2: float = option(0.0, "penalty on the weights, against the loss summed over users", at_least=0)


class CmlBatch(NamedTuple):
    users: UserBatch
    drawn: Tensor  # users x negatives
    liked: Tensor  # which of those turned out to be positives


def _in_ball(points: Tensor) -> Tensor:
    return points / torch.linalg.vector_norm(points, dim=-1, keepdim=True).clamp(min=1)


class Cml(Trained, VectorModel):
    Config = CmlConfig
    learns_users = True
    scores_logits = True  # a negative squared distance, up to a constant

    def __init__(self, config: CmlConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.items = nn.Parameter(torch.randn(sizes.items, config.dim) * 0.1 / config.dim**0.5)
        self.users = nn.Parameter(torch.zeros(sizes.all_users, config.dim))

    @classmethod
    def vector_layout(cls, config: CmlConfig, sizes: Sizes) -> VectorLayout:
        return VectorLayout.with_bias(config.dim, "squared_length")

    def parameter_groups(self) -> list[dict[str, Any]]:
        return penalised_matrices(self, self.config.l2)

    def batch(self, users: Histories, rng: np.random.Generator | None) -> CmlBatch:
        shape = len(users), self.config.negatives
        drawn = rng.integers(self.sizes.items, size=shape) if rng else np.zeros((len(users), 0), np.int64)
        liked = users.positives.contains(np.arange(len(users))[:, None], drawn)
        return CmlBatch(UserBatch.of(users, self.sizes), torch.from_numpy(drawn), torch.from_numpy(liked))

    def forward(self, batch: CmlBatch) -> Tensor:
        bags, users = batch.users.positives, _in_ball(self.users.index_select(0, batch.users.numbers))
        positives = _in_ball(self.items.index_select(0, bags.items))
        near = (users.index_select(0, bags.users) - positives).square().sum(1)
        far = (users[:, None] - _in_ball(F.embedding(batch.drawn, self.items))).square().sum(2)
        shortfall = (
            self.config.margin
            + near[:, None]
            - far.masked_fill(batch.liked, torch.inf).index_select(0, bags.users)
        )
        # The share of drawn items inside the margin estimates the positive's rank, as in WARP.
        weights = torch.log1p((shortfall > 0).float().mean(1) * self.sizes.items)
        loss = (batch.users.weights * weights * shortfall.relu().mean(1)).sum()
        if self.config.covariance and len(users):
            points = torch.cat([users, positives])
            covariance = torch.cov(points.T, correction=0).reshape(self.config.dim, -1)
            loss = loss + self.config.covariance * len(users) * covariance.tril(-1).square().sum()
        return loss

    def queries(self, batch: CmlBatch) -> Tensor:
        """Nearest is the largest 2 u.v - |v|^2."""
        return F.pad(2 * _in_ball(self.users[batch.users.numbers]), (0, 1), value=-1.0)

    def item_matrix(self) -> Tensor:
        items = _in_ball(self.items)
        return torch.cat([items, items.square().sum(1, keepdim=True)], 1)
