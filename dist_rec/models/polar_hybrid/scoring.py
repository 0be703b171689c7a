"""The scores of `polar_hybrid`: of given candidates, of those that a search found, and of a feed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.models.link_votes import by_query
from dist_rec.models.pair_scorer import PairScorer, Proposer, Scorer
from dist_rec.models.polar_hybrid.clicks import ClickFeatures, ClickWeights, click_shares
from dist_rec.models.polar_hybrid.columns import CatalogueFeatures
from dist_rec.models.polar_hybrid.representations import Representations, stacked, weighted_sum
from dist_rec.nn.reranker import Reranker
from dist_rec.search.ranking import Mask

if TYPE_CHECKING:
    from dist_rec.models.polar_hybrid.features import ArticleFeatures, QueryFeatures

_COLUMNS = "columns."
_RERANKER = "reranker."
_BONUS = "unlinked_bonus"


@dataclass
class SecondStage:
    """It stays on the host, and out of checkpoints."""

    columns: CatalogueFeatures
    reranker: Reranker
    bonus: Tensor = field(default_factory=lambda: torch.zeros(1))  # of an article that has no link

    def fitted(self) -> dict[str, Tensor]:
        return dict(self.reranker.named_parameters(_RERANKER.rstrip("."))) | {_BONUS: self.bonus}

    def tensors(self) -> dict[str, Tensor]:
        of_columns = {_COLUMNS + name: value for name, value in self.columns.tensors().items()}
        return of_columns | self.fitted()

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor]) -> "SecondStage | None":
        columns, weights = (
            {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
            for prefix in (_COLUMNS, _RERANKER)
        )
        if not weights:
            return None
        with torch.random.fork_rng([]):
            reranker = Reranker(len(weights["means"]))
        reranker.load_state_dict(weights)
        return cls(CatalogueFeatures.stored(columns), reranker, tensors[_BONUS])


@dataclass(frozen=True)
class EncodedCorpus:
    """The corpus, with what is worked out from it once for all queries."""

    articles: Representations
    columns: CatalogueFeatures | None  # if the model re-ranks

    @cached_property
    def click_features(self) -> ClickFeatures:
        return ClickFeatures(self.articles)

    @cached_property
    def features(self) -> "ArticleFeatures":
        from dist_rec.models.polar_hybrid.features import ArticleFeatures  # it loads Numba

        assert self.columns is not None
        return ArticleFeatures(self.articles, self.columns)

    @cached_property
    def similarities(self) -> dict[str, PairScorer]:
        return self.articles.similarities(self.articles)


@dataclass(frozen=True)
class Scoring:
    """It scores the corpus for the rows of `queries`, which are the corpus's own articles or one text."""

    encoded: EncodedCorpus
    queries: Representations
    others: dict[str, PairScorer] = field(default_factory=dict)  # parts that need more, such as the CNN

    @cached_property
    def similarities(self) -> dict[str, PairScorer]:
        return self.encoded.articles.similarities(self.queries)

    @cached_property
    def parts(self) -> dict[str, PairScorer]:
        return self.similarities | self.encoded.articles.priors() | self.others

    @cached_property
    def _query_features(self) -> Callable[[tuple[int, ...]], "QueryFeatures"]:
        """The latest are kept, since a search asks first for a block's proposals and then for its scores."""
        from dist_rec.models.polar_hybrid.features import QueryFeatures

        corpus = self.encoded.features
        queries = self.queries
        return lru_cache(maxsize=1)(lambda numbers: QueryFeatures(corpus, queries, np.array(numbers, int)))

    def proposals(self, queries: np.ndarray, allowed: Mask, excluded: Ragged) -> list[Ragged]:
        distinct = tuple(sorted(set(queries.tolist())))
        return self._query_features(distinct).proposals(np.searchsorted(distinct, queries), allowed, excluded)

    def features(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return what the re-ranker sees of some pairs. The similarities come first."""
        queries, candidates, places = by_query(left, right)
        of_links = self._query_features(tuple(queries.tolist())).features(candidates)[places]
        return np.concatenate([stacked(list(self.similarities.values()), left, right), of_links], axis=1)

    def query_scorer(self, weights: dict[str, float], stage: SecondStage | None) -> PairScorer:
        if stage is None:
            return weighted_sum(self.parts, weights)
        of_similarities = np.array([weights[name] for name in self.similarities], np.float32)
        rest = weighted_sum(self.parts, weights | dict.fromkeys(self.similarities, 0.0))
        reranker = stage.reranker.folded()
        bonus = stage.bonus.numpy()

        def reranked(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            if not len(left):
                return np.zeros(0, np.float32)
            features = self.features(left, right)
            blended = (features[:, : len(of_similarities)] * of_similarities).sum(1) + rest(left, right)
            return reranker(blended + bonus * self.encoded.features.is_new[right], features)

        return reranked

    def click_features(self, lists: Lists, has_query: bool) -> np.ndarray:
        queries = self.queries if has_query else None
        return self.encoded.click_features.of(lists, queries, list(self.similarities.values()))

    def scorer(
        self, query: PairScorer | None, clicks: Tensor, dislike: float, proposals: Proposer | None = None
    ) -> Scorer:
        """`clicks` is a vector of `ClickWeights`. Without a `query` the scorer is for feeds."""
        weights = ClickWeights.of(clicks, len(self.similarities))

        def shares(lists: Lists) -> np.ndarray:
            if not len(lists.support.values):
                return np.zeros(0, np.float32)
            return click_shares(weights, self.click_features(lists, query is not None), lists, dislike)

        mix = dict(zip(self.similarities, weights.similarities.tolist(), strict=True))
        support = weighted_sum(self.encoded.similarities, mix)
        if query is None:
            priors = self.encoded.articles.priors()
            prior_weights = dict(zip(priors, weights.priors.tolist(), strict=True))
            return Scorer(weighted_sum(priors, prior_weights), support, shares)
        to_query = weighted_sum(self.similarities, mix)

        def floors(lists: Lists) -> np.ndarray:
            """A dislike on the query's topic must not push the whole topic down, only what is near it."""
            return to_query(lists.queries[lists.support.owners], lists.support.values)

        return Scorer(query, support, shares, proposals, floors)
