"""What the articles nearest to a query link to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows
from dist_rec.search.ranking import Mask, Ranking

MOST_LINKS = 256  # of one article; it bounds the work that a much-cited one causes
_BLOCK_SCORES = 2**22


def query_blocks(queries: np.ndarray, articles: int) -> list[np.ndarray]:
    """Split the queries into blocks whose similarities to all articles fit in memory."""
    size = max(1, _BLOCK_SCORES // max(1, articles))
    return [queries[start : start + size] for start in range(0, max(1, len(queries)), size)]


class Voters(NamedTuple):
    """Weighted articles, as int32 and float32 arrays of [queries, voters]. Padding has the weight 0."""

    articles: np.ndarray
    weights: np.ndarray

    @classmethod
    def by_margin(cls, nearest: Ranking, count: int) -> "Voters":
        """Weigh the first `count` of each query's `count + 1` nearest by their lead over the last one.

        So an article that only just gets in weighs next to nothing, and rounding cannot change a score much.
        """
        articles, is_real = nearest.items.padded(count + 1)
        scores = np.zeros(articles.shape, np.float32)
        scores[is_real] = np.maximum(nearest.scores, 0)
        return cls(articles[:, :-1].astype(np.int32), scores[:, :-1] - scores[:, -1:])

    @classmethod
    def joined(cls, blocks: Sequence["Voters"]) -> "Voters":
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    @classmethod
    def mean(cls, groups: list["Voters"]) -> "Voters":
        """Return voters whose vote is the mean of those of the groups."""
        articles = np.concatenate([group.articles for group in groups], axis=1)
        weights = np.concatenate([group.weights for group in groups], axis=1)
        return cls(articles, weights / len(groups))

    def normalised(self, power: float, factors: np.ndarray | None = None) -> "Voters":
        """Raise the weights to `power`, multiply them by the articles' `factors`, and make their sum 1."""
        weights = self.weights ** np.float32(power)
        if factors is not None:
            weights *= factors[self.articles]
        return Voters(self.articles, weights / np.maximum(weights.sum(1, keepdims=True), 1e-30))

    def take(self, queries: np.ndarray) -> "Voters":
        return Voters(self.articles[queries], self.weights[queries])

    @property
    def rows(self) -> Rows:
        offsets = np.arange(len(self.articles) + 1) * self.articles.shape[1]
        return offsets, self.articles.ravel(), self.weights.ravel()

    def votes(self, links: Rows, candidates: Ragged) -> np.ndarray:
        """Return the weight of the voters that link to each candidate."""
        from dist_rec.kernels.sparse_scores import listed_scores  # it loads Numba

        return listed_scores(self.rows, links, len(links[0]) - 1, candidates)

    def most_voted(self, links: Rows, count: int, allowed: Mask, excluded: Ragged) -> Ranking:
        """Return for each query the `count` eligible articles that have the most votes."""
        from dist_rec.kernels.sparse_scores import best_scores  # it loads Numba

        if allowed is None:
            allowed = np.ones(len(links[0]) - 1, bool)
        offsets, articles, votes = best_scores(self.rows, links, count, allowed, excluded)
        return Ranking(Ragged(articles, offsets), votes)


def by_query(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, Ragged, np.ndarray]:
    """Return the distinct queries of some pairs, each one's articles, and each pair's place among those."""
    order = left.argsort(kind="stable")
    queries = left[order]
    is_boundary = np.ones(len(left) + 1, bool)
    is_boundary[1:-1] = queries[1:] != queries[:-1]
    offsets = is_boundary.nonzero()[0]
    return queries[offsets[:-1]], Ragged(right[order], offsets), order.argsort(kind="stable")
