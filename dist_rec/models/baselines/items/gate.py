"""GATE (Ma, Kang, Wu, Wang and Liu, 2019): an item autoencoder, gated with text and neighbours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.config import ModelConfig, option
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, unit_rows
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import item_documents, positives_matrix
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Trained
from dist_rec.models.baselines.items.autoencoders import UserBatch, penalised_matrices
from dist_rec.models.item_products import strongest_products
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.vectors import VectorLayout

_ASPECTS = 20


@dataclass
class GateConfig(ModelConfig):
    dim: int = option(100, "width of an item's vector; the layers around it are twice that", at_least=1)
    l2: float = option(1.0, "penalty on the weights, against the loss summed over users", at_least=0)
    confidence: float = option(5.0, "a positive's error is multiplied by this", at_least=1)
    neighbours: int = option(20, "most similar items that an item attends to", at_least=1)
    max_words: int = option(200, "words read of an item's reviews", at_least=1)


class Gate(Trained, VectorModel):
    """The decoder's row for a user is the query, and its input for an item is that item's row."""

    Config = GateConfig
    learns_users = True
    needs_text = True
    # The training data. It is not saved: the saved model holds the item matrix that it led to.
    fans: Tensor
    fan_starts: Tensor
    word_ids: Tensor
    word_owners: Tensor
    word_counts: Tensor
    word_starts: Tensor
    near: Tensor
    near_real: Tensor

    def __init__(self, config: GateConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        dim, wide = config.dim, 2 * config.dim
        self.words = nn.Parameter(0.1 * torch.randn(sizes.words + 1, dim))
        self.aspects = nn.Sequential(nn.Linear(dim, dim), nn.Tanh(), nn.Linear(dim, _ASPECTS, bias=False))
        self.mix = nn.Parameter(torch.full((_ASPECTS,), 1 / _ASPECTS))
        self.squeeze = nn.Linear(wide, dim)
        self.gate = nn.Linear(2 * dim, dim)
        self.affinity = nn.Linear(dim, dim, bias=False)
        self.expand = nn.Linear(dim, wide)
        self.first_bias = nn.Parameter(torch.zeros(wide))
        self.users = nn.Parameter(torch.zeros(sizes.all_users, wide))
        self.user_bias = nn.Parameter(torch.zeros(sizes.all_users))
        self.first = nn.Parameter(0.1 * torch.randn(sizes.all_users, wide))

    @classmethod
    def vector_layout(cls, config: GateConfig, sizes: Sizes) -> VectorLayout:
        return VectorLayout.with_bias(2 * config.dim, "user_bias")

    def initialise(self, data: TrainingData) -> None:
        fans = positives_matrix(data).sign().T.tocsr()
        words = counts_matrix(item_documents(data, self.config.max_words), self.sizes.words + 1)
        similar = strongest_products(unit_rows(fans), unit_rows(fans).T.tocsr(), self.config.neighbours)
        near, near_real = Ragged(similar.indices, similar.indptr).padded()
        arrays = {
            "fans": fans.indices.astype(np.int64),
            "fan_starts": fans.indptr[:-1].astype(np.int64),
            "word_ids": words.indices.astype(np.int64),
            "word_owners": Ragged(words.indices, words.indptr).owners,
            "word_counts": words.data,
            "word_starts": words.indptr[:-1].astype(np.int64),
            "near": near,
            "near_real": near_real,
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return penalised_matrices(self, self.config.l2)

    def content(self) -> Tensor:
        """A word's attention score depends on the word alone, so it is worked out once for the vocabulary."""
        scores = self.aspects(self.words).float().clamp(-30, 30).exp().index_select(0, self.word_ids)
        scores = scores * self.word_counts[:, None]
        totals = scores.new_zeros(self.sizes.items, _ASPECTS).index_add(0, self.word_owners, scores)
        weights = (scores / totals.index_select(0, self.word_owners) * self.mix).sum(1)
        return F.embedding_bag(
            self.word_ids, self.words, self.word_starts, mode="sum", per_sample_weights=weights
        ).tanh()

    def item_matrix(self) -> Tensor:
        first = F.embedding_bag(self.fans, self.first, self.fan_starts, mode="sum") + self.first_bias
        rating, content = self.squeeze(first.tanh()).tanh(), self.content()
        gate = self.gate(torch.cat([rating, content], 1)).sigmoid()
        own = gate * rating + (1 - gate) * content
        near = F.embedding(self.near, own)
        affinity = (near @ self.affinity(own)[..., None])[..., 0].tanh().masked_fill(~self.near_real, -1e4)
        around = ((affinity.softmax(1) * self.near_real)[:, None] @ near)[:, 0]
        return F.pad(self.expand(own).tanh() + self.expand(around).tanh(), (0, 1), value=1.0)

    def batch(self, users: Histories, rng: np.random.Generator | None) -> UserBatch:
        return UserBatch.of(users, self.sizes)

    def queries(self, batch: UserBatch) -> Tensor:
        return torch.cat([self.users, self.user_bias[:, None]], 1).index_select(0, batch.numbers)

    def forward(self, batch: UserBatch) -> Tensor:
        predicted = (self.queries(batch) @ self.item_matrix().T).float().sigmoid()
        liked = batch.positives.cells_of(predicted)
        return (
            predicted.square().sum()
            + ((self.config.confidence * (1 - liked)).square() - liked.square()).sum()
        )
