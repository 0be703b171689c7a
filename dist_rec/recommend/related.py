"""The two stages of a list of articles: indexes propose candidates, and a pair scorer ranks them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, issparse, vstack

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.models.first_stage import FirstStage
from dist_rec.models.pair_scorer import PairScorer, Scorer
from dist_rec.parallel.row_blocks import narrowed
from dist_rec.recommend.older import Older
from dist_rec.search.backends import torch_index
from dist_rec.search.ranking import Index, Mask
from dist_rec.search.selection import best_listed
from dist_rec.search.shortlist_index import ShortlistIndex

_FEED_CLICKS = 16  # that propose their own neighbours, which the mean of varied clicks would miss


class CandidateSource(NamedTuple):
    searched: Index
    vectors: np.ndarray | csr_array  # each article's, as a query of the index

    @classmethod
    def dense(cls, vectors: np.ndarray, device: torch.device) -> "CandidateSource":
        """The search is exact."""
        return cls(torch_index(torch.from_numpy(vectors), device), vectors)

    def queries(self, articles: np.ndarray) -> np.ndarray | csr_array:
        if len(articles) != 1 or not isinstance(self.vectors, csr_array):
            return self.vectors[articles]
        # SciPy's indexing costs a tenth of a millisecond, even for one row.
        matrix = self.vectors
        bounds = matrix.indptr[articles[0] : articles[0] + 2]
        cells = slice(*bounds)
        return csr_array(
            (matrix.data[cells], matrix.indices[cells], bounds - bounds[0]), (1, matrix.shape[1])
        )


def candidate_sources(stage: FirstStage, device: torch.device) -> list[CandidateSource]:
    """A GPU searches the vectors exactly, even if they have codes."""
    sources = []
    if stage.vectors is not None:
        if stage.codes and device.type == "cpu":
            sources.append(CandidateSource(ShortlistIndex(stage.codes, stage.vectors), stage.vectors))
        else:
            sources.append(CandidateSource.dense(stage.vectors, device))
    if stage.lexicon:
        sources.append(CandidateSource(stage.lexicon, stage.lexicon.queries))
    return sources


class Eligible(NamedTuple):
    """The articles that each list of a block may hold."""

    excluded: Ragged
    allowed: Mask
    older: Older

    def take(self, rows: np.ndarray) -> "Eligible":
        return Eligible(
            self.excluded.take(rows), self.allowed, Older(self.older.dates, self.older.limits[rows])
        )

    def without(self, *articles: Ragged) -> "Eligible":
        return Eligible(self.excluded.union(*articles), self.allowed, self.older)

    def among(self, given: Ragged) -> Ragged:
        keep = ~self.excluded.contains(given.owners, given.values)
        return self.older.among(
            given.where(keep if self.allowed is None else keep & self.allowed[given.values])
        )

    def search(self, index: Index, queries: Any, k: int) -> Ragged:
        return self.older.search(index, queries, k, self.excluded, self.allowed)


def search_candidates(
    sources: Sequence[CandidateSource],
    scorer: Scorer,
    lists: Lists,
    pool: int,
    eligible: Eligible,
    text_vectors: Sequence[Any] | None = None,
) -> Ragged:
    """Return each source's `pool` articles nearest to the query, and to the query plus its support set.

    The second vector mirrors the one-shot score. The scorer may propose more. No list gets its own query or
    its support set. If the query is a text, `text_vectors` holds it for each source.
    """
    if text_vectors is None:
        eligible = eligible.without(lists.support, Ragged.singles(lists.queries))
    else:
        eligible = eligible.without(lists.support)
    weights = scorer.weights(lists)
    found = []
    for number, source in enumerate(sources):
        queries = source.queries(lists.queries) if text_vectors is None else text_vectors[number]
        if weights.any():
            found += _search_with_support(source, queries, lists, weights, pool, eligible)
        else:
            found.append(eligible.search(source.searched, queries, pool))
    if scorer.proposals:
        found += map(
            eligible.older.among, scorer.proposals(lists.queries, eligible.allowed, eligible.excluded)
        )
    return Ragged.union(*found)


def _search_with_support(
    source: CandidateSource, queries: Any, lists: Lists, weights: np.ndarray, pool: int, eligible: Eligible
) -> list[Ragged]:
    """Both vectors go in one search, since it is reading the index that takes the time."""
    supported = np.unique(lists.support.owners[weights != 0])
    moved = (queries + _support_sums(source, lists, weights))[supported]
    both = vstack([queries, moved], "csr") if issparse(queries) else np.vstack([queries, moved])
    rows = np.concatenate([np.arange(len(lists)), supported])
    found = eligible.take(rows).search(source.searched, both, pool)
    border = found.offsets[len(lists)]
    lengths = np.zeros(len(lists), np.int64)
    lengths[supported] = found.lengths[len(lists) :]
    return [
        Ragged(found.values[:border], found.offsets[: len(lists) + 1]),
        Ragged.from_lengths(found.values[border:], lengths),
    ]


def feed_candidates(
    sources: Sequence[CandidateSource], scorer: Scorer, lists: Lists, pool: int, eligible: Eligible
) -> Ragged:
    """Return the articles nearest to each support set as a whole, and a few near its heaviest likes."""
    eligible = eligible.without(lists.support)
    weights = scorer.weights(lists)
    found = [
        eligible.search(source.searched, _support_sums(source, lists, weights), pool) for source in sources
    ]
    heaviest, heaviest_weights = best_listed(lists.support, weights, _FEED_CLICKS)
    likes = heaviest.where(heaviest_weights > 0)
    index, vectors = sources[0]
    near = eligible.take(likes.owners).search(index, vectors[likes.values], -(-pool // 8))
    return near.regroup(likes.offsets).union(*found)


def _support_sums(source: CandidateSource, lists: Lists, weights: np.ndarray) -> Any:
    cells = weights, lists.support.values, lists.support.offsets
    return narrowed(csr_array(cells, shape=(len(lists), source.vectors.shape[0]))) @ source.vectors


def candidate_scores(scorer: Scorer, lists: Lists, candidates: Ragged) -> np.ndarray:
    scores = query_scores(scorer.query, lists, candidates)
    return scores + support_scores(scorer, lists, candidates) if len(lists.support.values) else scores


def query_scores(score: PairScorer, lists: Lists, candidates: Ragged) -> np.ndarray:
    """Return c(query, d) for each candidate d."""
    return score(lists.queries[candidates.owners], candidates.values)


def support_scores(scorer: Scorer, lists: Lists, candidates: Ragged) -> np.ndarray:
    """Return the weighted sum over the support set of c(s, d) for each candidate d."""
    _, pairs, terms = support_terms(scorer, lists, candidates)
    return np.bincount(pairs.values, terms, len(candidates.values)).astype(np.float32)


def support_terms(scorer: Scorer, lists: Lists, candidates: Ragged) -> tuple[np.ndarray, Ragged, np.ndarray]:
    """Return the support articles that have a weight, the places of each one's candidates, and its terms."""
    weights = scorer.weights(lists)
    clicks = np.flatnonzero(weights)
    pairs = candidates.places.take(lists.support.owners[clicks])
    if not len(pairs.values):
        return clicks, pairs, np.zeros(0, np.float32)
    places = clicks[pairs.owners]
    terms = scorer.support(lists.support.values[places], candidates.values[pairs.values])
    if scorer.dislike_floors and (weights < 0).any():
        beyond = (terms - scorer.dislike_floors(lists)[places]).clip(min=0)
        terms = np.where(weights[places] < 0, beyond, terms)
    return clicks, pairs, terms * weights[places]
