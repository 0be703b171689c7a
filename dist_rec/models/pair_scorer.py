"""How a model scores pairs of articles: what passes between the models and retrieval."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.search.ranking import Mask

# A list ranks given candidates, those that a search finds for a query, or those for clicks alone.
Mode = Literal["listed", "searched", "feed"]
PairScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Further candidates of the numbered queries, given which articles are allowed and what each leaves out.
Proposer = Callable[[np.ndarray, Mask, Ragged], list[Ragged]]
_BLOCK_PAIRS = 2**13


def mean_of_labels(lists: Lists) -> np.ndarray:
    """Return POLAR's weights of the support articles."""
    return lists.support_weights(dislike=0)


def no_scores(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.zeros(len(right), np.float32)


class Scorer(NamedTuple):
    """A candidate d scores query(q, d), plus weight x support(s, d) for each support article s."""

    query: PairScorer
    support: PairScorer
    weights: Callable[[Lists], np.ndarray] = mean_of_labels
    proposals: Proposer | None = None
    # For each support article. One whose weight is negative counts only what support(s, d) exceeds this by.
    dislike_floors: Callable[[Lists], np.ndarray] | None = None

    def for_block(self, lists: Lists) -> "Scorer":
        """For just these lists. Their weights are worked out once, for the search and the ranking alike."""
        weights = self.weights(lists)
        return self._replace(weights=lambda _: weights)

    def personalised(self, strength: float) -> "Scorer":
        """With the support set's term multiplied by the key `personalisation`."""
        if strength == 1:
            return self
        return self._replace(weights=lambda lists: np.float32(strength) * self.weights(lists))


def row_products(queries: Any, results: Any) -> PairScorer:
    """Score by the inner products of the rows of dense or sparse matrices."""

    def score(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(left), np.float32)
        for start in range(0, len(left), _BLOCK_PAIRS):
            block = slice(start, start + _BLOCK_PAIRS)
            scores[block] = (queries[left[block]] * results[right[block]]).sum(1)
        return scores

    return score
