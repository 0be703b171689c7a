"""The search whose list is the same for everyone, apart from what each one leaves out."""

from functools import cached_property

import numpy as np

from dist_rec.core.ragged import Ragged, spans
from dist_rec.search.ranking import Mask, Ranking

_WIDENING = 8  # how much further each next look into a fixed order goes


class FixedOrder:
    """Everyone gets the items in one order: by `scores`, then by each of `ties`, then by number."""

    def __init__(self, scores: np.ndarray, *ties: np.ndarray) -> None:
        self.scores = scores
        self._ties = ties

    @cached_property
    def order(self) -> np.ndarray:
        return np.lexsort([-key for key in (*reversed(self._ties), self.scores)])

    def search(self, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        order = self._first_allowed(k + excluded.lengths.max(initial=0), allowed)
        lengths = np.minimum(k + excluded.lengths, len(order))
        lists = Ragged.from_lengths(order[spans(np.zeros_like(lengths), lengths)], lengths)
        found = lists.where(~excluded.contains(lists.owners, lists.values)).first(k)
        return Ranking(found, self.scores[found.values])

    def _first_allowed(self, count: int, allowed: Mask) -> np.ndarray:
        """Return at least the first `count` allowed items, or all, without reading the whole order."""
        if allowed is None:
            return self.order
        depth = _WIDENING * max(1, count)
        while True:
            first = self.order[:depth]
            first = first[allowed[first]]
            if len(first) >= count or depth >= len(self.order):
                return first
            depth *= _WIDENING
