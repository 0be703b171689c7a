"""Reviews and items as fixed vectors in one space: latent TF-IDF, beside any sentence vectors."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor, nn

from dist_rec.data.histories import Histories
from dist_rec.data.item_texts import ItemTexts
from dist_rec.data.matrices import unit_rows
from dist_rec.data.prepared import Sizes
from dist_rec.devices import copy_to_device
from dist_rec.models.layers.bags import ItemBags
from dist_rec.models.layers.spectrum import leading_axes

_BLOCK_ITEMS = 2**14


class Reviews(NamedTuple):
    words: ItemBags  # a bag for each review
    writers: Tensor  # each review's place in the batch of users
    sentences: Tensor | None

    @classmethod
    def of(cls, users: Histories) -> "Reviews":
        assert users.tokens is not None
        sentences = None if users.sentences is None else torch.from_numpy(users.sentences)
        return cls(ItemBags.of(users.tokens), torch.from_numpy(users.items.owners), sentences)


class TextSpace(nn.Module):
    """Its tensors are frozen parameters, not statistics, since learned weights depend on its very axes."""

    def __init__(self, sizes: Sizes, dim: int, sentence_dim: int) -> None:
        super().__init__()
        self.dim = dim + sentence_dim
        self.words = nn.Parameter(torch.zeros(sizes.words + 1, dim), False)
        self.centre = nn.Parameter(torch.zeros(sentence_dim), False)
        self.items = nn.Parameter(torch.zeros(sizes.items, self.dim), False)

    def fit_words(self, texts: ItemTexts) -> None:
        counts = _sublinear(texts.counts)
        items = np.bincount(counts.indices, minlength=counts.shape[1])  # that use each word
        rarity = (np.log((1 + counts.shape[0]) / (1 + items)) * (items > 1)).astype(np.float32)
        counts.data *= rarity[counts.indices]
        # The first axis is what all texts have in common.
        axes = leading_axes(unit_rows(counts), self.words.shape[1] + 1)[1][:, 1:]
        self.words.copy_(axes * torch.from_numpy(rarity)[:, None])

    def add(self, texts: ItemTexts, encoded: Tensor) -> None:
        """Until `finish`, `items` holds sums. `encoded` counts each item's sentence vectors."""
        for start in range(0, len(texts.items), _BLOCK_ITEMS):
            rows = slice(start, start + _BLOCK_ITEMS)
            numbers = torch.from_numpy(texts.items[rows]).to(self.items.device, torch.long)
            sums = [
                self._latent(texts.counts[rows]),
                torch.from_numpy(texts.sentence_sums[rows]).to(self.items),
            ]
            self.items.index_add_(0, numbers, torch.cat(sums, dim=1))
            encoded.index_add_(0, numbers, torch.from_numpy(texts.texts[rows]).to(encoded))

    def finish(self, encoded: Tensor) -> None:
        sentences = self.items[:, self.words.shape[1] :].div_(encoded.clamp(min=1)[:, None])
        self.centre.copy_(sentences.sum(0) / encoded.count_nonzero().clamp(min=1))
        for block in self.items.split(_BLOCK_ITEMS):
            block.copy_(self._joined(*block.split([self.words.shape[1], len(self.centre)], dim=1)))

    def of_items(self, texts: ItemTexts) -> Tensor:
        return self._joined(self._latent(texts.counts), torch.from_numpy(texts.sentences))

    def _latent(self, counts: csr_array) -> Tensor:
        parts = counts.indices, counts.indptr[:-1], _sublinear(counts).data
        words, starts, weights = copy_to_device(self.words.device, *parts)
        return F.embedding_bag(words, self.words, starts, mode="sum", per_sample_weights=weights)

    def of_users(self, reviews: Reviews, users: int) -> Tensor:
        """The sum of each user's reviews' vectors."""
        latent = F.embedding_bag(reviews.words.items, self.words, reviews.words.starts, mode="sum")
        vectors = self._joined(latent, reviews.sentences)
        return vectors.new_zeros(users, self.dim).index_add_(0, reviews.writers, vectors)

    def _joined(self, latent: Tensor, sentences: Tensor | None) -> Tensor:
        """Unit vectors, or zero where there is no text."""
        if sentences is None or not len(self.centre):
            return F.normalize(latent)
        sentences = sentences.to(self.centre)
        centred = (sentences - self.centre) * sentences.any(1, keepdim=True)
        return F.normalize(torch.cat([F.normalize(latent), F.normalize(centred)], dim=1))


def _sublinear(counts: csr_array) -> csr_array:
    return csr_array((1 + np.log(counts.data), counts.indices, counts.indptr), shape=counts.shape)
