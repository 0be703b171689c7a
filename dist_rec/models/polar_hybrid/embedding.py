"""The trained article embedding: a weighted bag of word vectors, under a sampled softmax."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import unit_rows
from dist_rec.data.prepared import Sizes
from dist_rec.nn.word_vectors import whitened, word_weights

_START = 0.05  # standard deviation of the columns that the given word vectors do not fill


class Bags(NamedTuple):
    articles: Tensor
    words: Tensor
    starts: Tensor
    weights: Tensor

    @classmethod
    def of(cls, corpus: Ragged, numbers: np.ndarray, rarity: np.ndarray) -> "Bags":
        counts = word_weights(corpus.take(numbers), rarity)
        indices = (
            torch.from_numpy(a.astype(np.int64)) for a in (numbers, counts.indices, counts.indptr[:-1])
        )
        articles, words, starts = indices
        return cls(articles, words, starts, torch.from_numpy(unit_rows(counts).data.astype(np.float32)))

    def halved(self, first: int, words: int) -> "Bags":
        """The `first` bags keep a random half of the vocabulary, and the others the other half."""
        device = self.words.device
        is_first = torch.arange(len(self.words), device=device) < self.starts[first : first + 1].sum()
        in_half = torch.rand(words + 1, device=device) < 0.5
        return self._replace(weights=self.weights * (in_half[self.words] == is_first))

    def sent_to(self, device: torch.device) -> "Bags":
        """In one copy."""
        if device.type == "cpu":
            return self
        return Bags(*copy_to_device(device, *(part.numpy() for part in self)))


class ArticleEmbedding(nn.Module):
    def __init__(self, sizes: Sizes, dim: int, dropout: float, sentence_dim: int) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(sizes.words + 1, dim) * _START)
        self.dropout = nn.Dropout(dropout)
        self.from_sentences = nn.Linear(sentence_dim, dim, bias=False) if sentence_dim else None
        if self.from_sentences is not None:
            nn.init.orthogonal_(self.from_sentences.weight)

    def start_from(self, vectors: Tensor, documents: Tensor) -> None:
        given = whitened(vectors, documents)[:, : self.words.shape[1]]
        self.words[:, : given.shape[1]] = given

    def forward(self, bags: Bags, sentences: Tensor | None) -> Tensor:
        """Unit vectors, or zero for an article without text. `sentences` has a row for every article."""
        weights = self.dropout(bags.weights)
        summed = F.embedding_bag(bags.words, self.words, bags.starts, mode="sum", per_sample_weights=weights)
        if self.from_sentences is not None and sentences is not None:
            summed = summed + self.from_sentences(sentences.index_select(0, bags.articles))
        return F.normalize(summed.float(), eps=1e-3)
