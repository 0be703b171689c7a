"""AutoRec (Sedhain et al., 2015), CDAE (Wu et al., 2016) and VAE-CF (Liang et al., 2018)."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.config import ModelConfig, option
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Trained
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.vectors import VectorLayout
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.decoder import Head


class UserBatch(NamedTuple):
    numbers: Tensor
    positives: ItemBags
    weights: Tensor  # of the positives

    @classmethod
    def of(cls, users: Histories, sizes: Sizes) -> "UserBatch":
        weights = torch.from_numpy(relative_weights(users, sizes)[users.liked])
        return cls(torch.tensor(users.numbers).long(), ItemBags.of(users.positives), weights)


@dataclass
class AutoRecConfig(ModelConfig):
    dim: int = option(200, "width of the hidden vector", at_least=1)
    l2: float = option(1.0, "penalty on the weights, against the loss summed over users", at_least=0)


class Autoencoder(Trained, VectorModel):
    """A sparse first layer and a linear last one, whose input is the query vector."""

    def __init__(self, config: AutoRecConfig, sizes: Sizes, width: int) -> None:
        super().__init__(config, sizes)
        self.first = nn.Parameter(nn.init.xavier_uniform_(torch.empty(sizes.items, width)))
        self.first_bias = nn.Parameter(torch.zeros(width))
        self.head = Head(width, sizes.items, layers=1)

    @classmethod
    def vector_layout(cls, config: Any, sizes: Sizes) -> VectorLayout:
        return VectorLayout.with_bias(config.dim)

    def summed(self, bags: ItemBags, values: Tensor) -> Tensor:
        return (
            F.embedding_bag(bags.items, self.first, bags.starts, mode="sum", per_sample_weights=values)
            + self.first_bias
        )

    @abstractmethod
    def hidden(self, batch: UserBatch) -> Tensor: ...

    def parameter_groups(self) -> list[dict[str, Any]]:
        return penalised_matrices(self, self.config.l2)

    def batch(self, users: Histories, rng: np.random.Generator | None) -> UserBatch:
        return UserBatch.of(users, self.sizes)

    def queries(self, batch: UserBatch) -> Tensor:
        return self.head.queries(self.hidden(batch))

    def item_matrix(self) -> Tensor:
        return self.head.item_matrix()


def penalised_matrices(model: Trained, l2: float) -> list[dict[str, Any]]:
    """l2 / 2 times the squared weights, biases apart, against a loss summed over all users."""
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    others = [weight for weight in model.parameters() if weight.dim() <= 1]
    return [{"params": matrices, "weight_decay": l2 / model.sizes.users}, {"params": others}]


class AutoRec(Autoencoder):
    """The user-based form. With implicit feedback every cell counts as observed, and holds its weight."""

    Config = AutoRecConfig

    def __init__(self, config: AutoRecConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes, config.dim)

    def hidden(self, batch: UserBatch) -> Tensor:
        # A sigmoid less its midpoint. The head's bias makes it the same model, and Adam converges sooner.
        return self.summed(batch.positives, batch.weights).sigmoid() - 0.5

    def forward(self, batch: UserBatch) -> Tensor:
        return self.head(self.hidden(batch), batch.positives, batch.weights).square().sum()


@dataclass
class CdaeConfig(AutoRecConfig):
    corruption: float = option(0.5, "dropout on the user's items", at_least=0, below=1)


class Cdae(Autoencoder):
    """With the logistic loss, over all items where the paper samples. A positive's term has its weight."""

    Config = CdaeConfig
    scores_logits = True
    learns_users = True

    def __init__(self, config: CdaeConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes, config.dim)
        self.users = nn.Parameter(torch.zeros(sizes.all_users, config.dim))

    @torch.no_grad()
    def initialise(self, data: TrainingData) -> None:
        shares = (data.item_counts() + 0.5) / (data.user_count + 1)
        self.head.out.bias.copy_(torch.from_numpy(shares).logit())

    def hidden(self, batch: UserBatch) -> Tensor:
        kept = F.dropout(batch.weights, self.config.corruption, self.training)
        return (
            self.summed(batch.positives, kept) + self.users.index_select(0, batch.numbers)
        ).sigmoid() - 0.5

    def forward(self, batch: UserBatch) -> Tensor:
        logits = self.head.out(self.hidden(batch)).float()
        liked = batch.positives.cells_of(logits)
        unweighted = F.softplus(logits).sum() - liked.sum()
        return unweighted + ((batch.weights - 1) * F.softplus(-liked)).sum()


@dataclass
class VaeCfConfig(CdaeConfig):
    l2: float = option(0.01, "penalty on the weights, against the loss summed over users", at_least=0)
    hidden_dim: int = option(600, "width of the layers either side of the latent vector", at_least=1)
    beta: float = option(0.2, "weight of the KL term, once annealed", at_least=0)
    anneal_steps: int = option(200, "steps over which that weight grows from 0", at_least=1)


class VaeCf(Autoencoder):
    """Mult-VAE: a multinomial likelihood and an annealed KL term. Weights stand for counts."""

    Config = VaeCfConfig
    scores_logits = True
    steps: Tensor

    def __init__(self, config: VaeCfConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes, config.hidden_dim)
        self.posterior = nn.Linear(config.hidden_dim, 2 * config.dim)
        self.expand = nn.Linear(config.dim, config.hidden_dim)
        self.register_buffer("steps", torch.tensor(0))

    @classmethod
    def vector_layout(cls, config: VaeCfConfig, sizes: Sizes) -> VectorLayout:
        return VectorLayout.with_bias(config.hidden_dim)

    def latent(self, batch: UserBatch) -> tuple[Tensor, ...]:
        """The posterior's mean and log variance."""
        bags, weights = batch.positives, batch.weights
        squares = self.first.new_zeros(len(bags.starts)).index_add_(0, bags.users, weights.square())
        values = F.dropout(weights * squares[bags.users].rsqrt(), self.config.corruption, self.training)
        return self.posterior(self.summed(bags, values).tanh()).float().chunk(2, dim=1)

    def hidden(self, batch: UserBatch) -> Tensor:
        return self.expand(self.latent(batch)[0]).tanh()

    def forward(self, batch: UserBatch) -> Tensor:
        mean, log_variance = self.latent(batch)
        drawn = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        likelihood = batch.positives.cells_of(self.head.out(self.expand(drawn).tanh()).float().log_softmax(1))
        divergence = (log_variance.exp() + mean.square() - 1 - log_variance).sum() / 2
        self.steps += 1
        return (
            self.config.beta * (self.steps / self.config.anneal_steps).clamp(max=1) * divergence
            - (batch.weights * likelihood).sum()
        )
