"""Reviews and items as fixed vectors in one space: latent TF-IDF, beside any sentence vectors."""

from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor, nn

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.nn.spectrum import SparseRows, leading_axes
from dist_rec.parallel.partition import Partition

_COUNTED_ITEMS = 2**15  # at a time, since finding distinct cells takes many times their memory


class Reviews(NamedTuple):
    """A review for each row of a block of users. It may have no word."""

    words: Tensor
    offsets: Tensor
    sentences: Tensor | None

    @classmethod
    def of(cls, users: Histories) -> "Reviews":
        assert users.tokens is not None
        sentences = None if users.sentences is None else torch.tensor(users.sentences)
        words = users.tokens.values
        offsets = users.tokens.offsets
        return cls(
            torch.tensor(words, dtype=torch.int32), torch.tensor(offsets, dtype=torch.int32), sentences
        )

    @classmethod
    def joined(cls, parts: Sequence["Reviews"]) -> "Reviews":
        lengths = torch.cat([part.offsets.diff() for part in parts])
        sentences = [part.sentences for part in parts if part.sentences is not None]
        return cls(
            torch.cat([part.words for part in parts]),
            _offsets(lengths),
            torch.cat(sentences) if sentences else None,
        )

    def counts(self, about: Tensor, items: int, words: int) -> SparseRows:
        """How often each item's reviews use each word. `about` numbers each review's item from 0."""
        owners = torch.repeat_interleave(about.int(), self.offsets.diff(), output_size=len(self.words))
        step = min(_COUNTED_ITEMS, 2**31 // words - 1)  # so that a cell's number fits in int32
        parts = []
        for first in range(0, max(1, items), step):
            places = ((owners >= first) & (owners < first + step)).nonzero()[:, 0]
            keys = owners[places].sub_(first).mul_(words).add_(self.words[places])
            cells, counts = keys.unique(return_counts=True)
            bounds = (
                torch.arange(min(step, items - first) + 1, dtype=torch.int32, device=cells.device) * words
            )
            parts.append((cells % words, counts.float(), torch.searchsorted(cells, bounds).diff()))
        columns, values, lengths = map(torch.cat, zip(*parts, strict=True))
        return SparseRows(columns, values, _offsets(lengths), words)


class TextSpace(nn.Module):
    """Its tensors are frozen parameters, not statistics, since learned weights depend on its very axes."""

    def __init__(self, sizes: Sizes, dim: int, sentence_dim: int) -> None:
        super().__init__()
        self.dim = dim + sentence_dim
        self.words = nn.Parameter(torch.zeros(sizes.words + 1, dim), False)
        self.centre = nn.Parameter(torch.zeros(sentence_dim), False)
        self.items = nn.Parameter(torch.zeros(0, self.dim), False)  # this rank's, once they are measured
        self.has_axes = False  # of an earlier model, which an update keeps

    @property
    def checksum(self) -> int:
        """It changes when a review's vector would. The new words of an update have no vector."""
        words = self.words[self.words.any(1)]
        return crc32(torch.cat([self.centre, words.flatten()]).cpu().numpy().data)

    def fit_words(self, counts: SparseRows) -> None:
        """From the word counts of some items."""
        users = torch.bincount(counts.columns, minlength=counts.width)  # the items that use each word
        rarity = ((1 + counts.height) / (1 + users)).log() * (users > 1)
        weights = _sublinear(counts).values * rarity[counts.columns]
        lengths = counts._replace(values=weights.square()).row_sums().sqrt().clamp(min=1e-12)
        unit_rows = counts._replace(values=weights / lengths[counts.rows])
        # The first axis is what all texts have in common.
        axes = leading_axes(unit_rows, self.words.shape[1] + 1)[1][:, 1:]
        self.words.copy_(axes * rarity[:, None])

    def sums(self, counts: SparseRows, sentences: Tensor | None, about: Tensor) -> Tensor:
        """For each item of `counts`: its latent vector, its summed sentence vectors, and their number."""
        latent = _sublinear(counts).times(self.words)
        summed = latent.new_zeros(counts.height, len(self.centre) + 1)
        if sentences is not None:
            summed.index_add_(0, about, torch.cat([sentences.float(), sentences.any(1, keepdim=True)], dim=1))
        return torch.cat([latent, summed], dim=1)

    def item_vectors(self, sums: Tensor, partition: Partition) -> Tensor:
        """From the total `sums` of this rank's items, which it overwrites."""
        latent, sentences, encoded = sums.split([self.words.shape[1], len(self.centre), 1], dim=1)
        sentences.div_(encoded.clamp(min=1))
        totals = partition.total(torch.cat([sentences.sum(0), (encoded > 0).sum(0)]))
        self.centre.copy_(totals[:-1] / totals[-1].clamp(min=1))
        for rows in partition.own_blocks():
            sums[rows, :-1] = self._joined(latent[rows], sentences[rows])
        return sums[:, :-1]

    def of_items(self, word_counts: csr_array, sentences: np.ndarray | None) -> Tensor:
        latent = _sublinear(SparseRows.of(word_counts, self.words.device)).times(self.words)
        return self._joined(latent, None if sentences is None else torch.tensor(sentences))

    def of_reviews(self, reviews: Reviews) -> Tensor:
        latent = F.embedding_bag(reviews.words, self.words, reviews.offsets[:-1], mode="sum")
        return self._joined(latent, reviews.sentences)

    def _joined(self, latent: Tensor, sentences: Tensor | None) -> Tensor:
        """Unit vectors, or zero where there is no text."""
        if sentences is None or not len(self.centre):
            return F.normalize(latent)
        sentences = sentences.to(self.centre)
        centred = (sentences - self.centre) * sentences.any(1, keepdim=True)
        return F.normalize(torch.cat([F.normalize(latent), F.normalize(centred)], dim=1))


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def _sublinear(counts: SparseRows) -> SparseRows:
    return counts._replace(values=1 + counts.values.log())
