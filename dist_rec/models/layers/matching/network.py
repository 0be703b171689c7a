"""POLAR's network assembled. `polar` is this alone, and `polar_hybrid` has it as one of its scores."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.compiled import HAS_NUMBA
from dist_rec.data.prepared import Sizes
from dist_rec.data.ragged import Ragged
from dist_rec.data.triples import Triples
from dist_rec.models.layers.matching.cnn import MatchCnn, fill_in_tiles, reach
from dist_rec.models.layers.matching.config import MatchingConfig
from dist_rec.models.layers.matching.weights import Articles, LocalWeights
from dist_rec.models.layers.pairs import PairNetwork

_BLOCK_TOKENS = {"cpu": 2**14, "cuda": 2**20}  # of the pairs whose articles are encoded together
_WORTH_COMPILING = 2**20  # cells of matrices; torch is through fewer before Numba has loaded


class MatchingBatch(NamedTuple):
    articles: Articles  # the queries, then the better articles, then the worse
    worse_labels: Tensor
    swapped: bool


class MatchingNetwork(PairNetwork):
    Config = MatchingConfig
    config: MatchingConfig

    def __init__(self, config: MatchingConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.local = LocalWeights(sizes.vector_dim, config.alpha) if config.local_weights else None
        self.cnn = MatchCnn(self.terms, config.dropout)

    @classmethod
    def idle_keys(cls, config: MatchingConfig, sizes: Sizes) -> set[str]:
        return {
            key
            for key, used in (("alpha", config.local_weights), ("beta", config.global_weights))
            if not used
        }

    @property
    def matching_network(self) -> "MatchingNetwork":
        return self

    def weighed(self, articles: Articles) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's vector, its local weight and its global weight."""
        vectors = self.words.index_select(0, articles.words)
        local = vectors.new_ones(len(vectors)) if self.local is None else self.local(vectors, articles)
        return vectors, local, self.idf[articles.words] ** (self.config.beta * self.config.global_weights)

    def encode(self, articles: Articles) -> Tensor:
        """[articles, terms, dim], zero beyond an article's end."""
        vectors, local, rarity = self.weighed(articles)
        scale = torch.linalg.vector_norm(vectors, dim=1).clamp(min=1e-12).reciprocal() * local * rarity
        grid = vectors.new_zeros(len(articles.lengths) * self.terms, vectors.shape[1])
        return grid.index_copy_(0, articles.cells, vectors * scale[:, None]).unflatten(0, (-1, self.terms))

    def batch(self, corpus: Ragged, triples: Triples, rng: np.random.Generator) -> MatchingBatch:
        articles = Articles.of(corpus, np.concatenate(triples[:3]), self.terms)
        return MatchingBatch(
            articles, torch.from_numpy(triples.worse_labels), self.config.swap and rng.random() < 0.5
        )

    def forward(self, batch: MatchingBatch) -> Tensor:
        if not len(batch.worse_labels):
            return self.no_loss()
        queries, *others = self.encode(batch.articles).chunk(3)
        matrices = torch.cat(
            [other @ queries.mT if batch.swapped else queries @ other.mT for other in others]
        )
        return self.loss(self.cnn(matrices), batch.worse_labels)

    @torch.no_grad()
    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        """Past its articles' ends a matrix is zero, with known features. Only the rest is convolved."""
        device, folded, terms = self.words.device, self.cnn.folded(), self.terms
        blank = self.cnn.features(self.words.new_zeros(1, terms, terms), folded)
        sides = np.stack([left, right])
        reached = reach(corpus.offsets[sides + 1] - corpus.offsets[sides]).clip(max=terms // 8)
        order, block = np.lexsort(reached[::-1]), max(1, _BLOCK_TOKENS[device.type] // terms)
        scores, fill = self.words.new_empty(len(order)), fill_in_tiles
        if HAS_NUMBA and self.words.is_cpu and len(order) * terms**2 >= _WORTH_COMPILING:
            from dist_rec.models.layers.matching.cpu_cnn import fill_features as fill
        for start in range(0, len(order), block):
            pairs = order[start : start + block]
            numbers, places = np.unique(sides[:, pairs], return_inverse=True)
            encoded = self.encode(
                Articles(*(part.to(device) for part in Articles.of(corpus, numbers, terms)))
            )
            features = blank.repeat(len(pairs), 1, 1, 1)
            fill(features, encoded, places.reshape(2, -1), reached.take(pairs, 1), folded)
            scores[torch.from_numpy(pairs).to(device)] = self.cnn.head(features.flatten(1)).flatten()
        return scores
