"""TARMF (Lu, Dong and Smyth, 2018): matrix factorisation whose priors are read from the reviews."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.config import ModelConfig, option
from dist_rec.core.packing import Packed, pack
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import item_documents
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Trained
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.vectors import VectorLayout
from dist_rec.nn.lstm import BiLstm

_MOST_POSITIVES = 256  # a user's latest, from which their factors are solved


@dataclass
class TarmfConfig(ModelConfig):
    dim: int = option(100, "factors, each with a topic of its own", at_least=1)
    lstm_dim: int = option(32, "width of each direction of the text encoders", at_least=1)
    l2: float = option(100.0, "pull of the factors towards what the text predicts", above=0)
    weight: float = option(30.0, "a positive has the confidence 1 + weight", at_least=0)
    max_words: int = option(64, "words read of a user's or an item's reviews", at_least=1)


class Documents(NamedTuple):
    size: int
    words: Packed | None
    rows: Tensor  # the non-empty ones, in the order of the columns of `words`

    @classmethod
    def of(cls, texts: Ragged) -> "Documents":
        rows = np.flatnonzero(texts.lengths)
        if not len(rows):
            return cls(len(texts), None, torch.from_numpy(rows))
        words = pack(texts.take(rows))
        return cls(len(texts), words, torch.from_numpy(rows)[words.order])


class TopicalEncoder(nn.Module):
    """For each factor, attention over the words and a projection of what it found to one number."""

    def __init__(self, word_dim: int, lstm_dim: int, topics: int) -> None:
        super().__init__()
        self.lstm = BiLstm(word_dim, lstm_dim)
        self.hidden = nn.Linear(2 * lstm_dim, 2 * lstm_dim)
        self.contexts = nn.Linear(2 * lstm_dim, topics, bias=False)
        self.values = nn.Linear(2 * lstm_dim, topics)
        nn.init.zeros_(self.values.weight), nn.init.zeros_(self.values.bias)

    def forward(self, words: Tensor, documents: Documents) -> Tensor:
        features = words.new_zeros(documents.size, self.values.out_features)
        if (layout := documents.words) is None:
            return features
        states = self.lstm.states(words, layout)
        weights = self.contexts(self.hidden(states).tanh()).float().clamp(max=30).exp()
        totals, sums = (
            features[: len(documents.rows)].index_add(0, layout.columns, part)
            for part in (weights, weights * self.values(states))
        )
        return features.index_copy(0, documents.rows, (sums / totals).tanh())


class TarmfBatch(NamedTuple):
    positives: Tensor  # users x most positives, padded
    real: Tensor
    user_texts: Documents
    drawn: Tensor  # the items whose priors this step reads
    item_texts: Documents


class Tarmf(Trained, VectorModel):
    """A user's factors are solved exactly in each step; the items' and the encoders follow the gradient."""

    Config = TarmfConfig
    needs_text = True
    reads_text = True

    @classmethod
    def reads_word_vectors(cls, config: TarmfConfig) -> bool:
        return True

    def __init__(self, config: TarmfConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.items = nn.Parameter(0.01 * torch.randn(sizes.items, config.dim))
        self.words = nn.Parameter(torch.zeros(sizes.words + 1, sizes.vector_dim))
        self.user_encoder, self.item_encoder = (
            TopicalEncoder(sizes.vector_dim, config.lstm_dim, config.dim) for _ in range(2)
        )

    @torch.no_grad()
    def initialise(self, data: TrainingData) -> None:
        self.words.copy_(torch.from_numpy(data.word_vectors()))
        self.item_texts = item_documents(data, self.config.max_words)

    @classmethod
    def vector_layout(cls, config: TarmfConfig, sizes: Sizes) -> VectorLayout:
        return VectorLayout({"learned": config.dim})

    def parameter_groups(self) -> list[dict]:
        text = [weight for weight in self.parameters() if weight is not self.items]
        return [{"params": [self.items]}, {"params": text, "lr_scale": 0.1}]

    def batch(self, users: Histories, rng: np.random.Generator | None) -> TarmfBatch:
        assert users.tokens is not None
        positives, real = users.positives.last(_MOST_POSITIVES).padded()
        texts = Documents.of(users.tokens.regroup(users.items.offsets).last(self.config.max_words))
        drawn = rng.integers(self.sizes.items, size=len(users)) if rng else np.zeros(0, np.int64)
        item_texts = Documents.of(self.item_texts.take(drawn) if rng else Ragged.from_lists([]))
        return TarmfBatch(
            torch.from_numpy(positives), torch.from_numpy(real), texts, torch.from_numpy(drawn), item_texts
        )

    @torch.no_grad()
    def solve(self, batch: TarmfBatch, prior: Tensor) -> Tensor:
        """WRMF's least squares, around the text's prediction and not around zero."""
        l2, weight = self.config.l2, self.config.weight
        with torch.autocast(self.items.device.type, enabled=False):
            liked = self.items[batch.positives] * batch.real[..., None]
            shared = self.items.T @ self.items + l2 * torch.eye(self.config.dim, device=liked.device)
            factor = torch.linalg.cholesky_ex(torch.baddbmm(shared, liked.mT, liked, alpha=weight)).L
            return torch.cholesky_solve(((1 + weight) * liked.sum(1) + l2 * prior)[..., None], factor)[..., 0]

    def forward(self, batch: TarmfBatch) -> Tensor:
        l2, weight = self.config.l2, self.config.weight
        prior = self.user_encoder(self.words, batch.user_texts)
        users = self.solve(batch, prior)
        liked = (F.embedding(batch.positives, self.items) * users[:, None]).sum(2)
        # Every cell as if it were 0 with confidence 1, then the correction for the positives.
        errors = (users @ (self.items.T @ self.items) * users).sum()
        errors = errors + (((1 + weight) * (1 - liked).square() - liked.square()) * batch.real).sum()
        # |V - prior|^2 is |V|^2, cheap for all items, plus terms that are estimated on the drawn ones.
        drawn, guess = (
            self.items.index_select(0, batch.drawn),
            self.item_encoder(self.words, batch.item_texts),
        )
        item_pull = (
            len(users) * self.items.square().sum() + self.sizes.items * (guess * (guess - 2 * drawn)).sum()
        )
        return errors + l2 * ((users - prior).square().sum() + item_pull / self.sizes.users)

    def queries(self, batch: TarmfBatch) -> Tensor:
        return self.solve(batch, self.user_encoder(self.words, batch.user_texts))

    def item_matrix(self) -> Tensor:
        return self.items
