"""Related articles: an index proposes candidates, and a pair scorer ranks them with a support set."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array

from dist_rec.data.lists import Lists
from dist_rec.data.ragged import Ragged
from dist_rec.retrieval.ranking import Index, Ranking

PairScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
Vectors: TypeAlias = np.ndarray | csr_array  # each article's, as a query of the index


def query_scores(score: PairScorer, lists: Lists, candidates: Ragged) -> np.ndarray:
    """c(query, d) for each candidate d."""
    return score(lists.queries[candidates.owners], candidates.values)


def support_scores(score: PairScorer, lists: Lists, candidates: Ragged) -> np.ndarray:
    """The mean over the support set of c(s, d) x label for each candidate d; 0 if the set is empty."""
    # An article labelled 0 counts towards the set's size, but need not be scored.
    entries = lists.support.with_values(np.arange(len(lists.support_labels))).where(lists.support_labels != 0)
    pairs = entries.take(candidates.owners)
    terms = score(lists.support.values[pairs.values], candidates.values[pairs.owners])
    totals = np.bincount(pairs.owners, terms * lists.support_labels[pairs.values], len(candidates.values))
    return (totals / np.maximum(lists.support.lengths, 1)[candidates.owners]).astype(np.float32)


def rank(candidates: Ragged, scores: np.ndarray, k: int) -> Ranking:
    """Each list's best `k`. Equal scores go by article number."""
    order = np.lexsort((candidates.values, -scores, candidates.owners))
    best = candidates.with_values(order).take(np.arange(len(candidates)), first=k)
    return Ranking(best.with_values(candidates.values[best.values]), scores[best.values])


def propose(index: Index, vectors: Vectors, lists: Lists, pool: int) -> Ragged:
    """The `pool` articles nearest to the query, and those nearest to the query plus its support set.

    The second vector mirrors the one-shot score. The query and the support set are never proposed.
    """
    excluded = lists.support.union(Ragged.from_lengths(lists.queries, np.ones(len(lists), int)))
    plain = index.search(vectors[lists.queries], pool, excluded).items
    if not lists.support_labels.any():
        return plain
    shares = (lists.support_labels / lists.support.lengths[lists.support.owners]).astype(np.float32)
    mean = csr_array(
        (shares, lists.support.values, lists.support.offsets), shape=(len(lists), vectors.shape[0])
    )
    return plain.union(index.search(vectors[lists.queries] + mean @ vectors, pool, excluded).items)


def recommend(score: PairScorer, lists: Lists, candidates: Ragged, k: int) -> Ranking:
    scores = query_scores(score, lists, candidates) + support_scores(score, lists, candidates)
    return rank(candidates, scores, k)
