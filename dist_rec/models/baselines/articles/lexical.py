"""TF-IDF cosine, and BM25 (Robertson and Zaragoza, 2009)."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.config import ModelConfig, option
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, unit_rows
from dist_rec.data.matrices import read_corpus
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import LexicalModel, NewArticles
from dist_rec.models.base import ScoredOnHost
from dist_rec.models.pair_scorer import row_products


class WordCounts(ScoredOnHost, LexicalModel):
    seeded = False
    documents: Tensor

    def fit(self, data: TrainingData, seed: int) -> None:
        self.load_state_dict({"documents": torch.from_numpy(data.word_documents())})

    def add_articles(self, new: NewArticles) -> None:
        self.documents += new.documents(self.sizes.words).to(self.documents.device)

    def counts(self, articles: Ragged) -> tuple[csr_array, np.ndarray]:
        """The articles' word counts, and for each entry the number of articles that use its word."""
        counts = counts_matrix(articles, self.sizes.words + 1)
        return counts, self.documents.numpy()[counts.indices]

    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        (queries, lefts), (results, rights) = (np.unique(side, return_inverse=True) for side in (left, right))
        rows = (
            self.sparse(corpus.take(queries), as_query=True),
            self.sparse(corpus.take(results), as_query=False),
        )
        return torch.from_numpy(row_products(*rows)(lefts, rights))


@dataclass
class TfIdfConfig(ModelConfig):
    sublinear: bool = option(True, "count a word as 1 + log(its count)")
    idf_power: float = option(1.0, "power of the smoothed IDF", at_least=0)


class TfIdf(WordCounts):
    Config = TfIdfConfig

    def sparse(self, articles: Ragged, as_query: bool) -> csr_array:
        counts, documents = self.counts(articles)
        rarity = (np.log((1 + self.sizes.items) / (1 + documents)) + 1) ** self.config.idf_power
        counts.data = (1 + np.log(counts.data) if self.config.sublinear else counts.data) * rarity
        return unit_rows(counts)


@dataclass
class Bm25Config(ModelConfig):
    k1: float = option(1.2, "how slowly a word's count saturates", at_least=0)
    b: float = option(0.75, "how much an article's length counts against it", at_least=0, at_most=1)
    query_counts: bool = option(True, "a word counts as often as the query has it, not once")


class Bm25(WordCounts):
    Config = Bm25Config
    is_symmetric = False
    mean_length: Tensor

    def fit(self, data: TrainingData, seed: int) -> None:
        super().fit(data, seed)
        length = read_corpus(data.shards("articles")).lengths.mean()
        self.load_state_dict({"mean_length": torch.tensor(length)})

    def sparse(self, articles: Ragged, as_query: bool) -> csr_array:
        counts, documents = self.counts(articles)
        if as_query:
            return counts if self.config.query_counts else counts.sign()
        k1, b = self.config.k1, self.config.b
        lengths = np.repeat(articles.lengths / self.mean_length.item(), np.diff(counts.indptr))
        rarity = np.log(1 + (self.sizes.items - documents + 0.5) / (documents + 0.5))
        counts.data = (rarity * counts.data * (k1 + 1) / (counts.data + k1 * (1 - b + b * lengths))).astype(
            np.float32
        )
        return counts
