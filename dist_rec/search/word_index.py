"""An inverted index, which gives sparse queries their products with the articles.

In a large corpus, nearly all of a query's time would go to its common words, which say least. So it reads its
rarest words' lists up to a budget, and the articles that lead by those are then scored by all its words. The
budget is the least that reaches `_RECALL` on a sample of the articles.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged, offsets_of
from dist_rec.core.sparse import Rows, rows_of
from dist_rec.search.approximate import recalls
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.score_index import ScoreIndex
from dist_rec.search.selection import best_listed
from dist_rec.storage.spilling import joined

_FEW_ARTICLES = 2**16
_RECALL = 0.95
_SAMPLE_QUERIES = 128
_SAMPLE_DEPTH = 100
_RESCORED = 4  # articles for each that is wanted
_LEAST_BUDGET = 2**10
_EXACT_SPEEDUP = 3  # the entries that an exact search gets through while a pruned one reads one
_BLOCK_CELLS = 2**22


def is_large(articles: int) -> bool:
    """Tell whether so many articles are searched approximately."""
    return articles > _FEW_ARTICLES


class Effort(NamedTuple):
    budget: float  # entries that a query reads; infinite for an exact search
    exact_from: float  # the budget at which an exact search costs no more
    recall: float


_EXACT = Effort(np.inf, np.inf, 1.0)


class WordIndex:
    """`results` has a row for each article, and so does `queries` if an article asks with other weights.

    `stored` is what `arrays` returned. Without it, the index is built on first use.
    """

    def __init__(
        self, results: csr_array, queries: csr_array | None = None, stored: Mapping[str, np.ndarray] = {}
    ) -> None:
        self.results = results
        self.queries = results if queries is None else queries
        self.articles = results.shape[0]
        self._stored = stored

    def arrays(self) -> dict[str, np.ndarray]:
        offsets, articles, values = self.by_word
        return {"offsets": offsets, "articles": articles, "values": values, "effort": np.array(self.effort)}

    @cached_property
    def by_word(self) -> Rows:
        if self._stored:
            return self._stored["offsets"], self._stored["articles"], self._stored["values"]
        return _transposed(self.results) if is_large(self.articles) else rows_of(self.results.T.tocsr())

    @cached_property
    def _by_article(self) -> Rows:
        return rows_of(self.results)

    def products(self, queries: csr_array) -> np.ndarray:
        """Return [queries, articles]."""
        scores = np.zeros((queries.shape[0], self.articles), np.float32)
        self.add_products(rows_of(queries), np.arange(len(scores)), scores)
        return scores

    def add_products(self, queries: Rows, numbers: np.ndarray, scores: np.ndarray) -> None:
        """Add the products of the numbered queries to the rows of `scores`."""
        from dist_rec.kernels.pair_products import add_products  # it loads Numba

        add_products(queries, numbers.astype(np.int64), self.by_word, scores)

    def search(self, queries: csr_array, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        """Scores are exact. A query that its rarest words leave short of `k` is searched exactly."""
        found = self.matches(queries, k, excluded, allowed)
        is_short = found.items.lengths < k
        if not is_short.any() or self._budget(allowed) == np.inf:
            return found
        short = np.flatnonzero(is_short)
        whole = np.flatnonzero(~is_short)
        exact = self.exact.search(queries[short], k, excluded.take(short), allowed)
        return Ranking.merged([(whole, found.take(whole)), (short, exact)])

    def matches(self, queries: csr_array, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        """This is `search`, but a list may be short."""
        budget = self._budget(allowed)
        if budget == np.inf:
            return self.exact.search(queries, k, excluded, allowed)
        return self._pruned(queries, k, excluded, allowed, budget)

    @property
    def exact(self) -> ScoreIndex:
        return ScoreIndex(self.products, self.articles)

    def _budget(self, allowed: Mask) -> float:
        """Under a mask a query reads on, until it has met as many allowed articles."""
        budget, exact_from, _ = self.effort
        if allowed is not None and budget < exact_from:
            budget *= self.articles / max(1, np.count_nonzero(allowed[: self.articles]))
        return budget if budget < exact_from else np.inf

    def _pruned(self, queries: csr_array, k: int, excluded: Ragged, allowed: Mask, budget: float) -> Ranking:
        from dist_rec.kernels.pair_products import sparse_products  # they load Numba
        from dist_rec.kernels.sparse_scores import best_scores

        is_allowed = np.ones(self.articles, bool) if allowed is None else allowed[: self.articles].copy()
        rows = rows_of(queries)
        known = excluded.where(excluded.values < self.articles)
        rarest = self._rarest(rows, budget)
        offsets, articles, _ = best_scores(rarest, self.by_word, max(1, _RESCORED * k), is_allowed, known)
        leading = Ragged(articles, offsets)
        scores = sparse_products(rows, self._by_article, queries.shape[1])(leading.owners, articles)
        return best_listed(leading, scores, k)

    def _rarest(self, queries: Rows, budget: float) -> Rows:
        """Keep the words with the most weight for their lists' length, and at least one of each query."""
        offsets, words, weights = queries
        lengths = self._list_lengths(words)
        owners = Ragged(words, offsets).owners
        order = np.lexsort((-np.abs(weights) / lengths.clip(min=1), owners))
        spent = offsets_of(lengths[order])
        firsts = offsets[owners]
        is_kept = (spent[1:] - spent[firsts] <= budget) | (firsts == np.arange(len(order)))
        kept = Ragged(order, offsets).where(is_kept)
        return kept.offsets, words[kept.values], weights[kept.values]

    def _list_lengths(self, words: np.ndarray) -> np.ndarray:
        offsets = self.by_word[0]
        return offsets[words + 1] - offsets[words]

    @cached_property
    def effort(self) -> Effort:
        if self._stored:
            return Effort(*self._stored["effort"].tolist())
        if not is_large(self.articles):
            return _EXACT
        sample = np.sort(np.random.default_rng(0).permutation(self.articles)[:_SAMPLE_QUERIES])
        queries = self.queries[sample]
        itself = Ragged.singles(sample)
        truth = self.exact.search(queries, _SAMPLE_DEPTH, itself)
        truth = truth.where(truth.scores > 0)
        exact_from = (
            self._list_lengths(queries.indices).sum() / len(sample) + self.articles
        ) / _EXACT_SPEEDUP
        budget = _LEAST_BUDGET
        while budget < exact_from:
            found = recalls(self._pruned(queries, _SAMPLE_DEPTH, itself, None, budget), truth)
            if found.mean() - 2 * found.std() / len(found) ** 0.5 >= _RECALL:
                return Effort(budget, exact_from, found.mean())
            budget *= 2
        return _EXACT


def _transposed(matrix: csr_array) -> Rows:
    """SciPy would hold the result in memory."""
    from dist_rec.kernels.pair_products import fill_by_column  # it loads Numba

    rows = rows_of(matrix)
    blocks = [slice(start, start + _BLOCK_CELLS) for start in range(0, max(1, matrix.nnz), _BLOCK_CELLS)]
    articles, values = joined((rows[1][cells].copy(), rows[2][cells].copy()) for cells in blocks)
    lengths = np.zeros(matrix.shape[1], np.int64)
    for cells in blocks:
        lengths += np.bincount(rows[1][cells], minlength=len(lengths))
    offsets = offsets_of(lengths)
    fill_by_column(rows, (offsets, articles, values))
    return offsets, articles, values
