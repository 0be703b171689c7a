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
from dist_rec.models.pair_scorer import PairScorer, Proposer, Scorer
from dist_rec.models.polar_hybrid.clicks import Bearings, ClickWeights, click_shares
from dist_rec.models.polar_hybrid.columns import Columns
from dist_rec.models.polar_hybrid.views import Views, stacked, weighted_sum
from dist_rec.nn.link_votes import by_query
from dist_rec.nn.reranker import Reranker

if TYPE_CHECKING:
    from dist_rec.models.polar_hybrid.evidence import ArticleFacts, QueryEvidence

_COLUMNS, _RERANKER, _BONUS = "columns.", "reranker.", "unlinked_bonus"


@dataclass
class SecondStage:
    """It stays on the host, and out of checkpoints."""

    columns: Columns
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
        return cls(Columns.stored(columns), reranker, tensors[_BONUS])


@dataclass(frozen=True)
class Library:
    """The corpus, with what is worked out from it once for all queries."""

    views: Views
    columns: Columns | None  # if the model re-ranks

    @cached_property
    def bearings(self) -> Bearings:
        return Bearings(self.views)

    @cached_property
    def facts(self) -> "ArticleFacts":
        from dist_rec.models.polar_hybrid.evidence import ArticleFacts  # it loads Numba

        assert self.columns is not None
        return ArticleFacts(self.views, self.columns)


@dataclass(frozen=True)
class Scoring:
    """For the queries that are rows of `asked`: the library's own articles, or one text."""

    library: Library
    asked: Views
    others: dict[str, PairScorer] = field(default_factory=dict)  # parts that need more than the views

    @cached_property
    def similarities(self) -> dict[str, PairScorer]:
        return self.library.views.similarities(self.asked)

    @cached_property
    def parts(self) -> dict[str, PairScorer]:
        return self.similarities | self.library.views.priors() | self.others

    @cached_property
    def _evidence(self) -> Callable[[tuple[int, ...]], "QueryEvidence"]:
        """A search asks first for a block's proposals, and then for its scores."""
        from dist_rec.models.polar_hybrid.evidence import QueryEvidence

        facts, asked = self.library.facts, self.asked
        return lru_cache(maxsize=1)(lambda queries: QueryEvidence(facts, asked, np.array(queries, int)))

    def proposals(self, queries: np.ndarray, is_allowed: np.ndarray | None, excluded: Ragged) -> Ragged:
        distinct, rows = np.unique(queries, return_inverse=True)
        return self._evidence(tuple(distinct.tolist())).proposals(rows, is_allowed, excluded)

    def features(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """What the re-ranker sees of some pairs."""
        queries, candidates, places = by_query(left, right)
        of_links = self._evidence(tuple(queries.tolist())).features(candidates)[places]
        return np.concatenate([stacked(list(self.similarities.values()), left, right), of_links], axis=1)

    def query_scorer(self, weights: dict[str, float], stage: SecondStage | None) -> PairScorer:
        blended = weighted_sum(self.parts, weights)

        def reranked(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            scores = blended(left, right)
            if stage is None or not len(left):
                return scores
            scores += stage.bonus.numpy() * self.library.facts.is_new[right]
            return stage.reranker(
                torch.from_numpy(scores), torch.from_numpy(self.features(left, right))
            ).numpy()

        return reranked

    def bearings(self, lists: Lists, has_query: bool) -> np.ndarray:
        asked = self.asked if has_query else None
        return self.library.bearings.of(lists, asked, list(self.similarities.values()))

    def scorer(
        self, query: PairScorer | None, clicks: Tensor, dislike: float, proposals: Proposer | None = None
    ) -> Scorer:
        """`clicks` is a vector of `ClickWeights`. Without a `query` the scorer is for feeds."""
        known = self.library.views
        of_clicks, priors = known.similarities(known), known.priors()
        weights = ClickWeights.of(clicks, len(of_clicks))

        def shares(lists: Lists) -> np.ndarray:
            if not len(lists.support.values):
                return np.zeros(0, np.float32)
            return click_shares(weights, self.bearings(lists, query is not None), lists, dislike)

        mix = dict(zip(of_clicks, weights.similarities.tolist(), strict=True))
        support, to_query = weighted_sum(of_clicks, mix), weighted_sum(self.similarities, mix)
        if query is None:
            return Scorer(
                weighted_sum(priors, dict(zip(priors, weights.priors.tolist(), strict=True))), support, shares
            )

        def floors(lists: Lists) -> np.ndarray:
            """A dislike on the query's topic must not push the whole topic down, only what is near it."""
            return to_query(lists.queries[lists.support.owners], lists.support.values)

        return Scorer(query, support, shares, proposals, floors)
