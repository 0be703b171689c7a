"""POLAR's network assembled. `polar` is this alone, and `polar_hybrid` has it as one of its scores."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.core.device_ragged import DeviceRagged, with_spare
from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.core.time_limit import check_time_limit
from dist_rec.data.prepared import Sizes
from dist_rec.kernels.compiled import can_run_vector_kernels
from dist_rec.models.pair_network import PairNetwork
from dist_rec.models.polar.cnn import MatchCnn, fill_in_tiles, reach
from dist_rec.models.polar.config import MatchingConfig
from dist_rec.models.polar.weights import Articles, LocalWeights

_BLOCK_TOKENS = {"cpu": 2**14, "cuda": 2**20}  # of the pairs whose articles are encoded together
_WORTH_COMPILING = 2**20  # cells of matrices; torch is through fewer before Numba has loaded
_WORTH_COMPILING_TO_TRAIN = 2**22  # cells of a matrix for each article; an epoch in torch takes some seconds


class MatchingBatch(NamedTuple):
    # The queries, then the better articles, then the worse. A tensor holds their padded words.
    articles: Articles | Tensor
    worse_labels: Tensor
    swapped: Tensor


class _EncodedBlock(NamedTuple):
    articles: Tensor
    sides: Any  # [2, pairs] rows of `articles`: an array on a CPU, and else a tensor
    pairs: Tensor  # their places among all the pairs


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

    @property
    def uses_every_weight(self) -> bool:
        return True

    def weighed(self, articles: Articles) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's vector, its local weight and its global weight."""
        vectors = self.words.index_select(0, articles.words)
        local = vectors.new_ones(len(vectors)) if self.local is None else self.local(vectors, articles)
        return vectors, local, self._global_weights(articles.words)

    @torch.no_grad()
    def word_weights(self, corpus: Ragged, articles: np.ndarray) -> list[np.ndarray]:
        """Return the ids, unit vectors, local weights and global weights of the tokens that are read."""
        tokens = Articles(*(part.to(self.device) for part in Articles.of(corpus, articles, self.terms)))
        vectors, local, rarity = self.weighed(tokens)
        return [part.cpu().numpy() for part in (tokens.words, F.normalize(vectors), local, rarity)]

    def _global_weights(self, words: Tensor) -> Tensor:
        return self.idf[words] ** (self.config.beta * self.config.global_weights)

    def encode(self, articles: Articles) -> Tensor:
        """[articles, terms, dim], zero beyond an article's end."""
        vectors, local, rarity = self.weighed(articles)
        scale = torch.linalg.vector_norm(vectors, dim=1).clamp(min=1e-12).reciprocal() * local * rarity
        grid = vectors.new_zeros(len(articles.lengths) * self.terms, vectors.shape[1])
        return grid.index_copy_(0, articles.cells, vectors * scale[:, None]).unflatten(0, (-1, self.terms))

    def encode_padded(self, words: Tensor) -> Tensor:
        """`encode` for [articles, terms] word ids, in which 0 is padding."""
        real = words > 0
        vectors = F.embedding(words, self.words, padding_idx=0) * real[..., None]
        norms = torch.linalg.vector_norm(vectors, dim=2).masked_fill(~real, 1).clamp(min=1e-12)
        scale = self._global_weights(words) / norms
        if self.local is not None:
            scale = scale * self.local.of_padded(vectors, real)
        return vectors * scale[..., None]

    def batch(self, words: Tensor, worse_labels: Tensor, generator: torch.Generator) -> MatchingBatch:
        """A CPU gains from dropping the padding, and a GPU from steps of one shape."""
        chance = 0.5 if self.config.swap else 0
        swapped = torch.rand((), generator=generator, device=words.device) < chance
        words = words.flatten(0, 1)
        return MatchingBatch(Articles.of_padded(words) if words.is_cpu else words, worse_labels, swapped)

    def forward(self, batch: MatchingBatch) -> Tensor:
        if not len(batch.worse_labels):
            return self.no_loss()
        articles = batch.articles
        encoded = self.encode_padded(articles) if isinstance(articles, Tensor) else self.encode(articles)
        if isinstance(articles, Articles) and self._trains_in_kernels:
            return self.loss(self._scores_in_kernels(encoded, articles, batch.swapped), batch.worse_labels)
        queries, *others = encoded.chunk(3)
        matrices = torch.cat([queries @ other.mT for other in others])
        # The host cannot look at `swapped` without a sync.
        matrices = torch.where(batch.swapped, matrices.mT, matrices).contiguous()
        return self.loss(self.cnn(matrices), batch.worse_labels)

    @property
    def _trains_in_kernels(self) -> bool:
        is_large = self.sizes.items * self.terms**2 >= _WORTH_COMPILING_TO_TRAIN
        is_plain_cpu = self.words.is_cpu and not torch.is_autocast_enabled("cpu")
        return is_large and is_plain_cpu and self.terms % 8 == 0 and can_run_vector_kernels()

    def _scores_in_kernels(self, encoded: Tensor, articles: Articles, swapped: Tensor) -> Tensor:
        from dist_rec.models.polar.cpu_cnn import training_features

        count = len(encoded) // 3
        queries, others = encoded.split([count, 2 * count])
        sides = [queries.repeat(2, 1, 1), others]
        lengths = [articles.lengths[:count].repeat(2), articles.lengths[count:]]
        if swapped:
            sides.reverse()
            lengths.reverse()
        features = training_features(self.cnn, sides[0] @ sides[1].mT, torch.stack(lengths).numpy())
        return self.cnn.head(features).flatten()

    @torch.no_grad()
    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        """Past its articles' ends a matrix is zero, with known features. Only the rest is convolved."""
        folded, terms = self.cnn.folded(), self.terms
        sides = np.stack([left, right])
        lengths = corpus.offsets[sides + 1] - corpus.offsets[sides]
        reached = reach(lengths).clip(max=terms // 8)
        order, size = np.lexsort(reached[::-1]), max(1, _BLOCK_TOKENS[self.device.type] // terms)
        blocks = [order[start : start + size] for start in range(0, len(order), size)]
        scores = self.words.new_empty(len(order))
        in_kernels = (
            self.words.is_cpu and len(order) * terms**2 >= _WORTH_COMPILING and can_run_vector_kernels()
        )
        blank = self.cnn.features(self.words.new_zeros(1, terms, terms), folded)
        encode = self._encoded_on_host if self.words.is_cpu else self._encoded_on_device
        for pairs, (encoded, places, targets) in zip(blocks, encode(corpus, sides, blocks), strict=False):
            check_time_limit()
            if in_kernels:
                from dist_rec.models.polar.cpu_cnn import scoring_features

                features = scoring_features(encoded, places, lengths.take(pairs, 1), folded)
            else:
                features = blank.repeat(len(pairs), 1, 1, 1)
                fill_in_tiles(features, encoded, places, reached.take(pairs, 1), folded)
            scores[targets] = self.cnn.head(features.flatten(1)).flatten()
        return scores

    def _encoded_on_host(
        self, corpus: Ragged, sides: np.ndarray, blocks: list[np.ndarray]
    ) -> Iterator[_EncodedBlock]:
        for pairs in blocks:
            numbers, places = np.unique(sides[:, pairs], return_inverse=True)
            encoded = self.encode(Articles.of(corpus, numbers, self.terms))
            yield _EncodedBlock(encoded, places.reshape(2, -1), torch.from_numpy(pairs))

    def _encoded_on_device(
        self, corpus: Ragged, sides: np.ndarray, blocks: list[np.ndarray]
    ) -> Iterator[_EncodedBlock]:
        """The host plans all blocks first, and sends the plan with the articles' words in one copy."""
        used, renumbered = np.unique(sides, return_inverse=True)
        tokens, plan = corpus.take(used, first=self.terms), []
        for pairs in blocks:
            numbers, places = np.unique(renumbered.reshape(2, -1)[:, pairs], return_inverse=True)
            plan += [numbers, places.reshape(2, -1), pairs]
        values, lengths, *sent = copy_to_device(self.device, with_spare(tokens.values), tokens.lengths, *plan)
        articles = DeviceRagged.from_lengths(values, lengths)
        for rows, places_sent, targets in zip(sent[::3], sent[1::3], sent[2::3], strict=True):
            yield _EncodedBlock(self.encode_padded(articles.padded(rows, self.terms)), places_sent, targets)
