"""Related articles: indexes propose candidates, and a pair scorer ranks them with a support set."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, issparse, vstack

from dist_rec.core.ragged import Ragged, offsets_of
from dist_rec.core.sparse import strongest
from dist_rec.data.articles.lists import Lists
from dist_rec.models.pair_scorer import PairScorer, Scorer
from dist_rec.nn.word_index import WordIndex
from dist_rec.recommend.older import Older
from dist_rec.search.filters import Allowed, among
from dist_rec.search.ranking import Index, Ranking
from dist_rec.search.score_index import ScoreIndex
from dist_rec.search.torch_index import TorchIndex

_FEED_CLICKS = 16  # that propose their own neighbours, which the mean of varied clicks would miss


class CandidateSource(NamedTuple):
    """One source of candidates."""

    searched: Index
    vectors: np.ndarray | csr_array  # each article's, as a query of the index


def lexical_stage(queries: csr_array, results: csr_array, allowed: Allowed = None) -> CandidateSource:
    def build(articles: Any) -> Index:
        index = WordIndex(results[articles])
        return ScoreIndex(lambda rows: torch.from_numpy(index.products(rows)), index.by_word.shape[1])

    return CandidateSource(among(allowed, build), queries)


def exact_stages(
    vectors: np.ndarray | None, lexicon: tuple[csr_array, csr_array] | None, device: torch.device
) -> list[CandidateSource]:
    """Of a model that is not saved yet."""
    stages = (
        []
        if vectors is None
        else [CandidateSource(TorchIndex(torch.from_numpy(vectors).to(device)), vectors)]
    )
    return stages if lexicon is None else [*stages, lexical_stage(*lexicon)]


def query_scores(score: PairScorer, lists: Lists, candidates: Ragged) -> np.ndarray:
    """c(query, d) for each candidate d."""
    return score(lists.queries[candidates.owners], candidates.values)


def support_terms(scorer: Scorer, lists: Lists, candidates: Ragged) -> tuple[np.ndarray, Ragged, np.ndarray]:
    """The support articles that have a weight, the places of each one's candidates, and its terms there."""
    weights = scorer.weights(lists)
    clicks = np.flatnonzero(weights)
    pairs = candidates.with_values(np.arange(len(candidates.values))).take(lists.support.owners[clicks])
    if not len(pairs.values):
        return clicks, pairs, np.zeros(0, np.float32)
    places = clicks[pairs.owners]
    terms = scorer.support(lists.support.values[places], candidates.values[pairs.values])
    if scorer.dislike_floors and (weights < 0).any():
        terms = np.where(
            weights[places] < 0, (terms - scorer.dislike_floors(lists)[places]).clip(min=0), terms
        )
    return clicks, pairs, terms * weights[places]


def support_scores(scorer: Scorer, lists: Lists, candidates: Ragged) -> np.ndarray:
    """The weighted sum over the support set of c(s, d) for each candidate d; 0 if the set is empty."""
    _, pairs, terms = support_terms(scorer, lists, candidates)
    return np.bincount(pairs.values, terms, len(candidates.values)).astype(np.float32)


def rank(candidates: Ragged, scores: np.ndarray, k: int) -> Ranking:
    """Each list's best `k`. Equal scores go by article number."""
    order = np.lexsort((candidates.values, -scores, candidates.owners))
    best = candidates.with_values(order).take(np.arange(len(candidates)), first=k)
    return Ranking(best.with_values(candidates.values[best.values]), scores[best.values])


def recommend(scorer: Scorer, lists: Lists, candidates: Ragged, k: int) -> Ranking:
    personal = support_scores(scorer, lists, candidates)
    return rank(candidates, query_scores(scorer.query, lists, candidates) + personal, k)


@dataclass(frozen=True)
class CorpusSearch:
    """The first stage. The support set is never proposed."""

    stages: list[CandidateSource]  # of the `allowed` articles
    pool: int
    allowed: Allowed = None
    dates: np.ndarray | None = None  # of all articles, if a list may hold only those older than its query

    def for_articles(self, scorer: Scorer, lists: Lists, excluded: Ragged | None = None) -> Ragged:
        """Each stage's `pool` articles nearest to the query, and those nearest to it plus its support set.

        The second vector mirrors the one-shot score. The result of a single search is in that search's order.
        """
        itself = Ragged.singles(lists.queries)
        asked = [stage.vectors[lists.queries] for stage in self.stages]
        older = Older.than(self.dates, lists.queries)
        return self.for_vectors(
            scorer, lists, itself if excluded is None else excluded.union(itself), asked, older
        )

    def for_vectors(
        self, scorer: Scorer, lists: Lists, excluded: Ragged, asked: list[Any], older: Older | None = None
    ) -> Ragged:
        """`asked` gives each stage the queries' vectors."""
        excluded, weights = excluded.union(lists.support), scorer.weights(lists)
        older, found = older or Older.than(None, lists.queries), []
        # Both vectors go in one search, since it is reading the index that takes the time.
        moving = np.unique(lists.support.owners[weights != 0])
        rows = np.concatenate([np.arange(len(lists)), moving])
        for (index, vectors), queries in zip(self.stages, asked, strict=True):
            if len(moving):
                moved = (queries + _support_matrix(lists, weights, vectors) @ vectors)[moving]
                queries = (
                    vstack([queries, moved], "csr") if issparse(queries) else np.vstack([queries, moved])
                )
            both = Older(older.dates, older.limits[rows]).search(
                index, queries, self.pool, excluded.take(rows)
            )
            grouped = both.take(np.argsort(rows, kind="stable")).regroup(offsets_of(np.bincount(rows)))
            found.append(grouped.union(Ragged.empty(len(lists))) if len(moving) else grouped)
        if scorer.proposals:
            is_allowed = _as_mask(self.allowed, self.stages[0].vectors.shape[0])
            found += [
                older.among(scorer.proposals(lists.queries, is_allowed, excluded)),
                Ragged.empty(len(lists)),
            ]
        return reduce(Ragged.union, found)

    def for_feeds(self, scorer: Scorer, lists: Lists, excluded: Ragged) -> Ragged:
        """The articles nearest to each support set as a whole, and a few near each of its heaviest likes."""
        excluded, weights, found = excluded.union(lists.support), scorer.weights(lists), []
        for index, vectors in self.stages:
            matrix = _support_matrix(lists, weights, vectors)
            found.append(index.search(matrix @ vectors, self.pool, excluded).items)
        heaviest = strongest(matrix, _FEED_CLICKS)
        likes = Ragged(heaviest.indices, heaviest.indptr).where(heaviest.data > 0)
        index, vectors = self.stages[0]
        near = index.search(vectors[likes.values], -(-self.pool // 8), excluded.take(likes.owners)).items
        return reduce(Ragged.union, found, near.regroup(likes.offsets))


def _support_matrix(lists: Lists, weights: np.ndarray, vectors: Any) -> csr_array:
    cells = weights, lists.support.values, lists.support.offsets
    return csr_array(cells, shape=(len(lists), vectors.shape[0]))


def _as_mask(allowed: Allowed, articles: int) -> np.ndarray | None:
    return None if allowed is None else np.bincount(allowed, minlength=articles) > 0
