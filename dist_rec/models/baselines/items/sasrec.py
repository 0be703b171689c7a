"""SASRec (Kang and McAuley, 2018), with a softmax loss (Klenitskiy and Vasilev, 2023)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.config import ModelConfig, option
from dist_rec.core.errors import CannotFit
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.models.base import Trained
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.vectors import VectorLayout
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.causal import CausalBlock, causal_mask, last_rows
from dist_rec.nn.softmax import Negatives, one_target_loss

_START = 0.02  # standard deviation of the initial embeddings


@dataclass
class SasRecConfig(ModelConfig):
    dim: int = option(64, "width of the vectors", at_least=1)
    layers: int = option(2, "transformer layers", at_least=1)
    heads: int = option(2, "attention heads, which must divide dim", at_least=1)
    length: int = option(50, "a user's latest positives that are read", at_least=1)
    dropout: float = option(0.5, "dropout on the embeddings and inside the layers", at_least=0, below=1)
    negatives: int = option(4096, "items drawn uniformly for a step's softmax; 0 takes all", at_least=0)


class Sequences(NamedTuple):
    entries: ItemBags
    places: Tensor  # of each entry, counted back from its user's last
    targets: Tensor | None = None  # in training, the item after each entry
    negatives: Tensor | None = None


class SasRec(Trained, VectorModel):
    Config = SasRecConfig
    config: SasRecConfig
    predicts_next = True
    scores_logits = True
    gains_from_cpu_bf16 = True

    def __init__(self, config: SasRecConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        dim = config.dim
        self.items = nn.Parameter(torch.randn(sizes.items, dim) * _START)
        self.places = nn.Parameter(torch.randn(config.length, dim) * _START)
        self.first = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(config.dropout))
        self.blocks = nn.ModuleList(
            CausalBlock(dim, config.heads, 2 * dim, config.dropout) for _ in range(config.layers)
        )
        self.last = nn.LayerNorm(dim)

    @classmethod
    def check(cls, config: SasRecConfig, sizes: Sizes) -> None:
        if config.dim % config.heads:
            raise CannotFit(f"model.heads={config.heads} must divide model.dim={config.dim}")

    @classmethod
    def vector_layout(cls, config: SasRecConfig, sizes: Sizes) -> VectorLayout:
        return VectorLayout({"learned": config.dim})

    @property
    def uses_every_weight(self) -> bool:
        return True

    def batch(self, users: Histories, rng: np.random.Generator | None) -> Sequences:
        read, targets, negatives = users.positives.last(self.config.length + (rng is not None)), None, None
        if rng is not None:
            rows, owners = np.arange(len(read.values)), read.owners
            targets = torch.from_numpy(read.values[rows > read.offsets[owners]]).long()
            read = read.where(rows + 1 < read.offsets[owners + 1])
            if 0 < self.config.negatives < self.sizes.items:
                negatives = torch.from_numpy(
                    np.sort(rng.choice(self.sizes.items, self.config.negatives, False))
                )
        places = read.offsets[read.owners + 1] - 1 - np.arange(len(read.values))
        return Sequences(ItemBags.of(read), torch.from_numpy(places), targets, negatives)

    def _states(self, batch: Sequences) -> Tensor:
        rows = self.first(
            F.embedding(batch.entries.items, self.items) + F.embedding(batch.places, self.places)
        )
        mask = causal_mask(batch.entries.users, self.config.length)
        for block in self.blocks:
            rows = block(rows, mask)
        return self.last(rows)

    def forward(self, batch: Sequences) -> Tensor:
        assert batch.targets is not None
        states = self._states(batch)
        negatives = None
        if batch.negatives is not None:  # all are as likely, and the published loss has no correction
            negatives = Negatives(batch.negatives, states.new_ones(len(batch.negatives)))
        biases, weights = states.new_zeros(len(self.items)), states.new_ones(len(states))
        return one_target_loss(states, self.items, biases, batch.targets, weights, negatives)

    def queries(self, batch: Sequences) -> Tensor:
        return last_rows(self._states(batch), batch.entries.starts)

    def item_matrix(self) -> Tensor:
        return self.items
