"""TF-IDF, plus what the nearest articles link to."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.config import option
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import grown, rows_of, strongest
from dist_rec.data.articles.dates import ages, publication_dates
from dist_rec.data.articles.graph import Graph
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import NewArticles, TextQuery
from dist_rec.models.baselines.articles.lexical import TfIdf, TfIdfConfig
from dist_rec.models.link_votes import MOST_LINKS, Voters, by_query
from dist_rec.models.pair_scorer import Mode, Scorer, no_scores, row_products
from dist_rec.nn.stored_matrices import as_matrix, as_tensors
from dist_rec.parallel.row_blocks import ALONE
from dist_rec.parallel.world import World
from dist_rec.search.ranking import Mask
from dist_rec.search.word_index import WordIndex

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
    _kept: tuple[Ragged, WordIndex] | None = None

    def fit(self, data: TrainingData, seed: int) -> None:
        super().fit(data, seed)
        links = strongest(Graph.of(data).links, MOST_LINKS).sign()
        article_ages = torch.from_numpy(ages(publication_dates(data.catalogue())))
        self.load_state_dict(as_tensors("links", links) | {"ages": article_ages})

    def add_articles(self, new: NewArticles) -> None:
        super().add_articles(new)
        count = len(new.corpus)
        self._kept = None
        article_ages = torch.cat([self.ages, torch.zeros(len(new.added))])  # unused, as they link to nothing
        self.load_state_dict(as_tensors("links", grown(self._links, count, count)) | {"ages": article_ages})

    @property
    def _links(self) -> csr_array:
        return as_matrix(lambda name: self.get_buffer(name).numpy(), "links")

    def lexicon(self, corpus: Ragged, world: World = ALONE) -> WordIndex:
        if not (kept := self._kept) or kept[0] is not corpus:
            kept = self._kept = corpus, super().lexicon(corpus, world)
        return kept[1]

    def scorer(self, corpus: Ragged, mode: Mode = "listed") -> Scorer:
        words = self.lexicon(corpus).results
        return (
            Scorer(no_scores, row_products(words, words)) if mode == "feed" else self._scorer(corpus, words)
        )

    def text_query(
        self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None
    ) -> TextQuery:
        words = self.sparse(tokens, as_query=True)
        scorer = self._scorer(corpus, words)
        return TextQuery(tokens, None, words, lambda mode: scorer)

    def _scorer(self, corpus: Ragged, queries: csr_array) -> Scorer:
        config = self.config
        links = rows_of(self._links)
        index = self.lexicon(corpus)
        words = index.results
        is_citing = np.diff(links[0]) > 0
        freshness = 0.5 ** (config.recency * self.ages.numpy())

        @lru_cache(maxsize=1)  # a search asks first for proposals, and then for scores
        def voters(numbers: tuple[int, ...]) -> Voters:
            rows = queries[np.array(numbers, int)]
            nearest = index.matches(rows, config.neighbours + 1, Ragged.empty(len(numbers)), is_citing)
            margins = Voters.by_margin(nearest, min(config.neighbours, len(corpus)))
            return margins.normalised(config.sharpness, freshness)

        def score(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            numbers, candidates, places = by_query(left, right)
            votes = voters(tuple(numbers.tolist())).votes(links, candidates)[places]
            return row_products(queries, words)(left, right) + np.float32(config.weight) * votes

        def proposals(numbers: np.ndarray, allowed: Mask, excluded: Ragged) -> list[Ragged]:
            distinct, rows = np.unique(numbers, return_inverse=True)
            own = voters(tuple(distinct.tolist())).take(rows)
            return [own.most_voted(links, _PROPOSED, allowed, excluded).items]

        return Scorer(score, row_products(words, words), proposals=proposals)
