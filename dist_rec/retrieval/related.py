"""Related articles: indexes propose candidates, and a pair scorer ranks them with a support set."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from dist_rec.data.lists import Lists
from dist_rec.data.ragged import Ragged
from dist_rec.data.scorer import PairScorer, Scorer
from dist_rec.retrieval.filters import Allowed, among
from dist_rec.retrieval.ranking import Index, Ranking
from dist_rec.retrieval.score_index import ScoreIndex


class CandidateSource(NamedTuple):
    """One source of candidates."""

    searched: Index
    vectors: np.ndarray | csr_array  # each article's, as a query of the index


def lexical_stage(queries: csr_array, results: csr_array, allowed: Allowed = None) -> CandidateSource:
    def build(articles: Any) -> Index:
        by_word = results[articles].T.tocsr()
        return ScoreIndex(lambda rows: torch.from_numpy((rows @ by_word).toarray()), by_word.shape[1])

    return CandidateSource(among(allowed, build), queries)


def query_scores(score: PairScorer, lists: Lists, candidates: Ragged) -> np.ndarray:
    """c(query, d) for each candidate d."""
    return score(lists.queries[candidates.owners], candidates.values)


def support_scores(score: PairScorer, dislike: float, lists: Lists, candidates: Ragged) -> np.ndarray:
    """The mean over the support set of c(s, d) x label for each candidate d; 0 if the set is empty."""
    weights = lists.support_weights(dislike)
    # An article without weight counts towards the set's size, but need not be scored.
    pairs = lists.support.with_values(np.arange(len(weights))).where(weights != 0).take(candidates.owners)
    terms = score(lists.support.values[pairs.values], candidates.values[pairs.owners])
    return np.bincount(pairs.owners, terms * weights[pairs.values], len(candidates.values)).astype(np.float32)


def rank(candidates: Ragged, scores: np.ndarray, k: int) -> Ranking:
    """Each list's best `k`. Equal scores go by article number."""
    order = np.lexsort((candidates.values, -scores, candidates.owners))
    best = candidates.with_values(order).take(np.arange(len(candidates)), first=k)
    return Ranking(best.with_values(candidates.values[best.values]), scores[best.values])


def propose(
    stages: list[CandidateSource],
    lists: Lists,
    pool: int,
    dislike: float,
    excluded: Ragged | None = None,
    asked: list[Any] | None = None,
) -> Ragged:
    """Each stage's `pool` articles nearest to the query, and those nearest to it plus its support set.

    The second vector mirrors the one-shot score. The query and the support set are never proposed. The
    result of a single search is in that search's order. `asked` gives each stage the vectors of queries
    that are not in the catalogue.
    """
    excluded = lists.support if excluded is None else lists.support.union(excluded)
    if asked is None:
        excluded = excluded.union(Ragged.singles(lists.queries))
        asked = [stage.vectors[lists.queries] for stage in stages]
    weights, found = lists.support_weights(dislike), []
    for (index, vectors), queries in zip(stages, asked, strict=True):
        found.append(index.search(queries, pool, excluded).items)
        if weights.any():
            cells = weights, lists.support.values, lists.support.offsets
            mean = csr_array(cells, shape=(len(lists), vectors.shape[0]))
            found.append(index.search(queries + mean @ vectors, pool, excluded).items)
    return reduce(Ragged.union, found)


def recommend(scorer: Scorer, lists: Lists, candidates: Ragged, k: int) -> Ranking:
    personal = support_scores(scorer.support, scorer.dislike, lists, candidates)
    return rank(candidates, query_scores(scorer.query, lists, candidates) + personal, k)
