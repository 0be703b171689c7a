"""Word mover's distance (Kusner et al., 2015), through POT."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_rec.config import ModelConfig, option
from dist_rec.core.errors import needs_extra
from dist_rec.core.ragged import Ragged
from dist_rec.core.time_limit import check_time_limit
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import ArticleModel, NewArticles
from dist_rec.models.base import ScoredOnHost
from dist_rec.nn.word_vectors import bag_of_vectors, centred, idf, whitened
from dist_rec.parallel.row_blocks import ALONE
from dist_rec.parallel.world import World

_FARTHEST = 2.0  # between unit vectors


@dataclass
class WmdConfig(ModelConfig):
    terms: int = option(64, "terms read of an article", at_least=1)
    idf_power: float = option(
        0.0, "a word's mass is its count times IDF to this power; the paper has 0", at_least=0
    )


class Wmd(ScoredOnHost, ArticleModel):
    """The score is 2 less the distance: never negative, and 0 for an article without a word."""

    Config = WmdConfig
    seeded = False
    words: Tensor
    documents: Tensor

    def fit(self, data: TrainingData, seed: int) -> None:
        documents = torch.from_numpy(data.word_documents())
        self.load_state_dict(
            {"documents": documents, "words": centred(torch.from_numpy(data.word_vectors()), documents)}
        )

    def add_articles(self, new: NewArticles) -> None:
        self.documents += new.documents(self.sizes.words).to(self.documents.device)

    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        with needs_extra("baselines"):
            from ot import emd2

        words = self.words.numpy()
        rarity = idf(self.documents, self.sizes.items).double().numpy() ** self.config.idf_power + 1e-9

        def bag(number: int) -> tuple[np.ndarray, np.ndarray]:
            ids, counts = np.unique(corpus[number][: self.config.terms], return_counts=True)
            return words[ids], counts * rarity[ids] / (counts * rarity[ids]).sum()

        scores = np.zeros(len(left), np.float32)
        for place in np.flatnonzero((corpus.lengths[left] > 0) & (corpus.lengths[right] > 0)):
            check_time_limit()
            (one, its_mass), (other, mass) = bag(left[place]), bag(right[place])
            distances = np.sqrt((2 - 2 * (one.astype(np.float64) @ other.T)).clip(min=0))
            scores[place] = _FARTHEST - emd2(its_mass, mass, distances)
        return torch.from_numpy(scores)

    def embedding(self, corpus: Ragged, world: World = ALONE) -> np.ndarray:
        words = whitened(self.words, self.documents)
        return bag_of_vectors(corpus, words, idf(self.documents, self.sizes.items), world)
