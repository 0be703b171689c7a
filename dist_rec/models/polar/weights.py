"""Articles as unit word vectors scaled by their local and global weights.

The matching matrix times the attention matrix is one product of two such articles, so an article is
encoded once however many pairs it stands in.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.core.ragged import Ragged, spans


class Articles(NamedTuple):
    """The real tokens of some articles. Padding reaches neither a mean nor a batch norm."""

    words: Tensor
    owners: Tensor
    cells: Tensor  # each token's place in a flat [articles, terms] grid
    lengths: Tensor

    @classmethod
    def of(cls, corpus: Ragged, numbers: np.ndarray, terms: int) -> "Articles":
        tokens = corpus.take(numbers, first=terms)
        cells = spans(np.arange(len(numbers)) * terms, tokens.lengths)
        arrays = tokens.values, tokens.owners, cells, tokens.lengths
        return cls(*(torch.from_numpy(array.astype(np.int64)) for array in arrays))

    @classmethod
    def of_padded(cls, words: Tensor) -> "Articles":
        """`words` is [articles, terms], in which 0 is padding. On a GPU this would sync."""
        is_real = words > 0
        cells = is_real.flatten().nonzero().flatten()
        return cls(words.flatten()[cells], cells // words.shape[1], cells, is_real.sum(1))


class LocalWeights(nn.Module):
    """How much a word matters in its article, from its difference to the article's mean vector."""

    def __init__(self, dim: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.layers = nn.ModuleList([nn.Linear(dim, 64, bias=False), nn.Linear(64, 32, bias=False)])
        self.norms = nn.ModuleList([nn.BatchNorm1d(64), nn.BatchNorm1d(32)])
        self.out = nn.Linear(32, 1)

    def forward(self, vectors: Tensor, articles: Articles) -> Tensor:
        sums = vectors.new_zeros(len(articles.lengths), vectors.shape[1]).index_add(
            0, articles.owners, vectors
        )
        hidden = vectors - (sums / articles.lengths.clamp(min=1)[:, None]).index_select(0, articles.owners)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            norm.train(self.training and len(vectors) > 1)  # one token has no variance
            hidden = F.relu(norm(layer(hidden)))
        return self.out(hidden).flatten().sigmoid() + self.alpha

    def of_padded(self, vectors: Tensor, real: Tensor) -> Tensor:
        """The same for [articles, terms, dim], which is zero where it is not `real`."""
        means = vectors.sum(1, keepdim=True) / real.sum(1).clamp(min=1)[:, None, None]
        hidden = (vectors - means).flatten(0, 1)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            hidden = layer(hidden)
            hidden = F.relu(_norm_of_real(norm, hidden, real.view(-1, 1)) if self.training else norm(hidden))
        return self.out(hidden).view(real.shape).sigmoid() + self.alpha


def _norm_of_real(norm: Any, rows: Tensor, real: Tensor) -> Tensor:
    """A training batch norm whose statistics leave out the padding."""
    rows, count = rows.float(), real.sum()
    mean = (rows * real).sum(0) / count.clamp(min=1)
    variance = ((rows - mean).square() * real).sum(0) / count.clamp(min=1)
    varies = count > 1  # otherwise the running statistics serve, and stay as they are
    mean = torch.where(varies, mean, norm.running_mean)
    variance = torch.where(varies, variance, norm.running_var)
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * torch.where(varies, count / (count - 1), 1), norm.momentum)
        norm.num_batches_tracked += varies
    return torch.addcmul(norm.bias, rows - mean, norm.weight * torch.rsqrt(variance + norm.eps))
