"""POLAR written straight from the slides: for each pair a matching matrix, an attention matrix and a CNN.

It shares no arithmetic with `dist_rec.models.polar`, so it serves as the reference for outputs and
gradients, and as the baseline for speed.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.core.ragged import Ragged
from dist_rec.models.polar.model import Polar


def padded(corpus: Ragged, numbers: np.ndarray, terms: int) -> Tensor:
    rows = np.zeros((len(numbers), terms), np.int64)
    for row, number in zip(rows, numbers, strict=True):
        row[: len(corpus[number])] = corpus[number][:terms]
    return torch.from_numpy(rows)


class PlainPolar(nn.Module):
    def __init__(self, like: Polar) -> None:
        """A copy of the tuned model's settings and weights."""
        super().__init__()
        self.config, self.terms = like.config, like.terms
        self.embedding = nn.Embedding(like.sizes.words + 1, like.sizes.vector_dim)
        self.idf = nn.Buffer(torch.log(like.sizes.items / like.documents.clamp(min=1)), persistent=False)
        if self.config.local_weights:
            self.local = nn.Sequential(
                *(nn.Linear(like.sizes.vector_dim, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU()),
                *(nn.Linear(64, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU()),
                *(nn.Linear(32, 1), nn.Sigmoid()),
            )
        self.cnn = nn.Sequential()
        for inputs, filters in (1, 32), (32, 32), (32, 16):
            convolution = nn.Conv2d(inputs, filters, 3, padding=1, bias=False)
            self.cnn.extend([convolution, nn.BatchNorm2d(filters), nn.ReLU(), nn.MaxPool2d(2)])
        hidden = nn.Linear(16 * (self.terms // 8) ** 2, 256)
        self.head = nn.Sequential(hidden, nn.ReLU(), nn.Dropout(self.config.dropout), nn.Linear(256, 1))
        self.load_state_dict(plain_layout(like.state_dict()))

    def word_weights(self, tokens: Tensor, vectors: Tensor) -> Tensor:
        real = tokens > 0
        weights = real.to(vectors.dtype)
        if self.config.local_weights:
            means = (vectors * weights[..., None]).sum(1, keepdim=True) / weights.sum(1).clamp(min=1)[
                :, None, None
            ]
            weights = weights.masked_scatter(real, self.local((vectors - means)[real]) + self.config.alpha)
        return weights * self.idf[tokens] ** self.config.beta if self.config.global_weights else weights

    def forward(self, tokens: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """The scores of the pairs of rows of `tokens` that `left` and `right` name."""
        vectors = self.embedding(tokens)
        weights, units = self.word_weights(tokens, vectors), F.normalize(vectors, dim=2)
        matching = torch.bmm(units[left], units[right].transpose(1, 2))
        attention = weights[left][:, :, None] * weights[right][:, None, :]
        return self.head(self.cnn((matching * attention).unsqueeze(1)).flatten(1)).flatten()

    @torch.no_grad()
    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        tokens = padded(corpus, np.concatenate([left, right]), self.terms).to(self.idf.device)
        return self(tokens, *torch.arange(len(tokens)).chunk(2))

    def loss(self, tokens: Tensor, hinge: bool, swapped: bool = False) -> Tensor:
        """The mean over triples. `tokens` holds the queries, then the cited articles, then the others."""
        count = len(tokens) // 3
        sides = torch.arange(count).repeat(2), torch.arange(count, 3 * count)
        scores = self(tokens, *(reversed(sides) if swapped else sides))
        if hinge:
            return F.margin_ranking_loss(*scores.chunk(2), torch.ones_like(scores[:count]), margin=1)
        return F.binary_cross_entropy_with_logits(scores, (torch.arange(2 * count) < count).to(scores))


def plain_layout(tuned: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tuned model's weights, or their gradients, under the plain model's names."""
    renames = {"words": "embedding.weight", "local.out.": "local.6.", "cnn.head.": "head."}
    for n in range(3):
        renames |= {f"local.layers.{n}.": f"local.{3 * n}.", f"local.norms.{n}.": f"local.{3 * n + 1}."}
        renames |= {f"cnn.convs.{n}.": f"cnn.{4 * n}.", f"cnn.norms.{n}.": f"cnn.{4 * n + 1}."}
    return {
        new + name.removeprefix(old): value
        for name, value in tuned.items()
        for old, new in renames.items()
        if name.startswith(old)
    }
