"""TF-IDF, plus what the nearest articles link to."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from dist_rec.config import option
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import grown, strongest
from dist_rec.data.articles.dates import ages, publication_dates
from dist_rec.data.articles.graph import Graph
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import NewArticles, Question
from dist_rec.models.baselines.articles.lexical import TfIdf, TfIdfConfig
from dist_rec.models.pair_scorer import Scorer, row_products
from dist_rec.nn import link_votes
from dist_rec.nn.stored_matrices import as_matrix, as_tensors
from dist_rec.nn.word_index import WordIndex

_PROPOSED = 100


@dataclass
class NeighbourLinksConfig(TfIdfConfig):
    neighbours: int = option(50, "nearest articles whose links count", at_least=1)
    weight: float = option(0.5, "weight of their links, beside the cosine", at_least=0)
    sharpness: float = option(1.0, "a neighbour weighs its lead over the rest to this power", above=0)
    recency: float = option(1.0, "halvings of its weight for each standard deviation of age", at_least=0)


class NeighbourLinks(TfIdf):
    """An article scores its cosine, plus `weight` times the weighted share of neighbours that link to it."""

    Config = NeighbourLinksConfig
    ages: Tensor
    _kept: tuple[Ragged, csr_array, WordIndex] | None = None

    def fit(self, data: TrainingData, seed: int) -> None:
        super().fit(data, seed)
        links = strongest(Graph.of(data).links, link_votes.MOST_LINKS).sign()
        article_ages = torch.from_numpy(ages(publication_dates(data.catalogue())))
        self.load_state_dict(as_tensors("links", links) | {"ages": article_ages})

    def add_articles(self, new: NewArticles) -> None:
        super().add_articles(new)
        count, self._kept = len(new.corpus), None
        article_ages = torch.cat([self.ages, torch.zeros(len(new.added))])  # unused, as they link to nothing
        self.load_state_dict(as_tensors("links", grown(self._links, count, count)) | {"ages": article_ages})

    @property
    def _links(self) -> csr_array:
        return as_matrix(lambda name: self.get_buffer(name).numpy(), "links")

    def _words(self, corpus: Ragged) -> tuple[csr_array, WordIndex]:
        """The articles' TF-IDF, and its index."""
        if not (kept := self._kept) or kept[0] is not corpus:
            words = self.sparse(corpus, as_query=False)
            kept = self._kept = corpus, words, WordIndex(words)
        return kept[1:]

    def scorer(self, corpus: Ragged, searching: bool = False) -> Scorer:
        return self._scorer(corpus, self._words(corpus)[0])

    def question(self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None) -> Question:
        scorer = self._scorer(corpus, asked := self.sparse(tokens, as_query=True))
        return Question(tokens, None, asked, lambda searched: scorer)

    def _scorer(self, corpus: Ragged, asked: csr_array) -> Scorer:
        config, links, (words, index) = self.config, self._links, self._words(corpus)
        citing, weights = np.flatnonzero(np.diff(links.indptr)), 0.5 ** (config.recency * self.ages.numpy())

        @lru_cache(maxsize=1)  # a search asks first for proposals, and then for scores
        def votes(queries: tuple[int, ...]) -> csr_array:
            blocks = link_votes.query_blocks(np.array(queries, int), len(corpus))
            cosines = (index.products(asked[some]) for some in blocks)
            margins = vstack(
                [link_votes.nearest(block, citing, config.neighbours) for block in cosines], "csr"
            )
            return link_votes.voters(margins, config.sharpness, weights) @ links

        def score(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            queries, listed, places = link_votes.by_query(left, right)
            shares = link_votes.at(votes(tuple(queries.tolist())), listed)[places]
            return row_products(asked, words)(left, right) + np.float32(config.weight) * shares

        def proposals(queries: np.ndarray, is_allowed: np.ndarray | None, excluded: Ragged) -> Ragged:
            distinct, rows = np.unique(queries, return_inverse=True)
            return link_votes.best_of(votes(tuple(distinct.tolist()))[rows], _PROPOSED, is_allowed, excluded)

        return Scorer(score, row_products(words, words), proposals=proposals)
