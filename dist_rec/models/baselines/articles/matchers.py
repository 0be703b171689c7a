"""The neural matchers of POLAR's paper: MV-LSTM, Duet, DRMM and MatchPyramid.

Tensor names end in their shapes: P pairs, T terms, D features.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.config import option
from dist_rec.core.devices import without_tf32
from dist_rec.core.ragged import Ragged
from dist_rec.core.time_limit import check_time_limit
from dist_rec.data.prepared import Sizes
from dist_rec.models.pair_network import PairConfig, PairNetwork

_BLOCK_PAIRS = {"cpu": 128, "cuda": 4096}


class PairBatch(NamedTuple):
    left_PT: Tensor
    right_PT: Tensor
    worse_labels: Tensor


class Matcher(PairNetwork):
    """A network over two padded rows of word ids."""

    @abstractmethod
    def match(self, left_PT: Tensor, right_PT: Tensor) -> Tensor: ...

    def padded(self, corpus: Ragged, numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(corpus.take(numbers, first=self.terms).padded(self.terms)[0])

    def vectors(self, tokens_PT: Tensor) -> Tensor:
        return F.embedding(tokens_PT, self.words, padding_idx=0)

    def cosines(self, left_PT: Tensor, right_PT: Tensor) -> Tensor:
        return F.normalize(self.vectors(left_PT), dim=2) @ F.normalize(self.vectors(right_PT), dim=2).mT

    def batch(self, words: Tensor, worse_labels: Tensor, generator: torch.Generator) -> PairBatch:
        return PairBatch(words[0].repeat(2, 1), words[1:].flatten(0, 1), worse_labels)

    def forward(self, batch: PairBatch) -> Tensor:
        if not len(batch.worse_labels):
            return self.no_loss()
        return self.loss(self.match(batch.left_PT, batch.right_PT), batch.worse_labels)

    @torch.no_grad()
    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        device, scores = self.words.device, [self.words.new_empty(0)]
        for start in range(0, len(left), block := _BLOCK_PAIRS[device.type]):
            check_time_limit()
            sides = [self.padded(corpus, side[start : start + block]).to(device) for side in (left, right)]
            with without_tf32:
                scores.append(self.match(*sides))
        return torch.cat(scores)


@dataclass
class MvLstmConfig(PairConfig):
    dim: int = option(50, "width of each direction of the LSTM", at_least=1)
    top_k: int = option(30, "strongest interactions that the MLP reads", at_least=1, below=65)


class MvLstm(Matcher):
    """Wan et al., 2016, with the cosine interaction."""

    Config = MvLstmConfig

    def __init__(self, config: MvLstmConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.ahead, self.behind = (nn.LSTM(sizes.vector_dim, config.dim, batch_first=True) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(config.top_k, 64), nn.ReLU(), nn.Linear(64, 1))

    def positions(self, tokens_PT: Tensor) -> Tensor:
        """The backward LSTM reads each row reversed within its length, so padding reaches no word."""
        real_PT, steps = tokens_PT > 0, torch.arange(self.terms, device=tokens_PT.device)
        mirror_PT = torch.where(real_PT, real_PT.sum(1, keepdim=True) - 1 - steps, steps)
        with torch.autocast(tokens_PT.device.type, enabled=False):  # as in models/lstm.py
            ahead_PTD = self.ahead(self.vectors(tokens_PT))[0]
            behind_PTD = self.behind(self.vectors(tokens_PT.gather(1, mirror_PT)))[0]
        behind_PTD = behind_PTD.gather(1, mirror_PT[..., None].expand_as(behind_PTD))
        return F.normalize(torch.cat([ahead_PTD, behind_PTD], 2), dim=2) * real_PT[..., None]

    def match(self, left_PT: Tensor, right_PT: Tensor) -> Tensor:
        left_PTD, right_PTD = self.positions(torch.cat([left_PT, right_PT])).chunk(2)
        return self.mlp((left_PTD @ right_PTD.mT).flatten(1).topk(self.config.top_k).values).flatten()


@dataclass
class DuetConfig(PairConfig):
    dim: int = option(64, "filters and hidden units", at_least=1)
    dropout: float = option(0.2, "dropout before each half's output", at_least=0, below=1)


class Duet(Matcher):
    """Mitra, Diaz and Craswell, 2017: a local model of exact matches plus a distributed one."""

    Config = DuetConfig

    def __init__(self, config: DuetConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        dim = config.dim

        def scorer(inputs: int) -> nn.Module:
            hidden = nn.Linear(inputs, dim), nn.Tanh(), nn.Linear(dim, dim), nn.Tanh()
            return nn.Sequential(nn.Flatten(), *hidden, nn.Dropout(config.dropout), nn.Linear(dim, 1))

        self.local = nn.Sequential(nn.Linear(self.terms, dim), nn.Tanh(), scorer(self.terms * dim))
        self.query_conv, self.article_conv = (
            nn.Conv1d(sizes.vector_dim, dim, 3, padding=1) for _ in range(2)
        )
        self.query_out = nn.Linear(dim, dim)
        self.article_out = nn.Conv1d(dim, dim, 1)
        self.distributed = scorer(dim * (self.terms // 8))

    def match(self, left_PT: Tensor, right_PT: Tensor) -> Tensor:
        exact = (left_PT[:, :, None] == right_PT[:, None]) & (left_PT > 0)[:, :, None]
        rarity = self.idf[left_PT][:, :, None] / self.idf.max().clamp(min=1)
        query_PD = self.query_out(self.query_conv(self.vectors(left_PT).mT).tanh().amax(2)).tanh()
        windows = self.article_out(
            F.max_pool1d(self.article_conv(self.vectors(right_PT).mT).tanh(), 8)
        ).tanh()
        return (self.local(exact * rarity) + self.distributed(query_PD[..., None] * windows)).flatten()


@dataclass
class DrmmConfig(PairConfig):
    word_lr_scale: float = option(
        0.0, "no gradient passes a histogram, so the vectors stay frozen", choices=(0,)
    )
    bins: int = option(30, "bins of the matching histogram; the last holds exact matches", at_least=2)
    dim: int = option(5, "hidden units", at_least=1)


class Drmm(Matcher):
    """Guo, Fan, Ai and Croft, 2016, with log-count histograms and IDF gating."""

    Config = DrmmConfig

    def __init__(self, config: DrmmConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.gate = nn.Parameter(torch.tensor(0.2))
        self.mlp = nn.Sequential(
            nn.Linear(config.bins, config.dim), nn.Tanh(), nn.Linear(config.dim, 1), nn.Tanh()
        )
        self.out = nn.Linear(1, 1)  # scores lie within +/- 1, too narrow for the cross-entropy
        nn.init.constant_(self.out.weight, 5)

    def match(self, left_PT: Tensor, right_PT: Tensor) -> Tensor:
        bins, exact = self.config.bins, left_PT[:, :, None] == right_PT[:, None]
        slots = ((self.cosines(left_PT, right_PT).float() + 1) / 2 * (bins - 1)).long().clamp(0, bins - 2)
        counted = (right_PT > 0).float()[:, None].expand_as(slots)
        histograms = counted.new_zeros(*left_PT.shape, bins).scatter_add_(
            2, slots.masked_fill(exact, bins - 1), counted
        )
        gates_PT = (self.gate * self.idf[left_PT]).masked_fill(left_PT == 0, -1e4).softmax(1)
        return self.out((gates_PT * self.mlp(histograms.log1p())[..., 0]).sum(1, keepdim=True)).flatten()


@dataclass
class MatchPyramidConfig(PairConfig):
    filters: int = option(8, "filters of the first convolution; the second has twice as many", at_least=1)
    dropout: float = option(0.2, "dropout on the hidden layer", at_least=0, below=1)


class MatchPyramid(Matcher):
    """Pang et al., 2016, on the cosine matrix."""

    Config = MatchPyramidConfig

    def __init__(self, config: MatchPyramidConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        first, second = config.filters, 2 * config.filters
        self.cnn = nn.Sequential(
            *(nn.Conv2d(1, first, 5, padding=2), nn.AdaptiveMaxPool2d(8), nn.ReLU()),
            *(nn.Conv2d(first, second, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(
                nn.Flatten(),
                nn.Linear(16 * second, 128),
                nn.ReLU(),
                nn.Dropout(config.dropout),
                nn.Linear(128, 1),
            ),
        )

    def match(self, left_PT: Tensor, right_PT: Tensor) -> Tensor:
        return self.cnn(self.cosines(left_PT, right_PT)[:, None]).flatten()
