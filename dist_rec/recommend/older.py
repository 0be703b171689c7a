"""Lists that hold only articles older than their query, from whichever index."""

from typing import Any, NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.search.ranking import Index, Mask, Ranking

_MOST_BETWEEN = 256  # articles that are dated between the limits of queries which share a mask


class Older(NamedTuple):
    dates: np.ndarray | None  # of every article, or None if no list is restricted
    limits: np.ndarray  # for each list, the date that its articles must lie before

    @classmethod
    def than(cls, dates: np.ndarray | None, queries: np.ndarray) -> "Older":
        """A query without a date counts as the newest. An article without one is older than none."""
        if dates is None:
            return cls(None, np.full(len(queries), np.inf))
        return cls(dates, np.nan_to_num(dates[queries], nan=np.inf))

    def among(self, lists: Ragged) -> Ragged:
        if self.dates is None:
            return lists
        return lists.where(self.dates[lists.values] < self.limits[lists.owners])

    def search(self, index: Index, queries: Any, k: int, excluded: Ragged, allowed: Mask = None) -> Ragged:
        """Return each list's best `k`.

        Queries of nearly the same date share the mask of the newest among them, and so one search. Each
        excludes the few articles of that mask which are too new for itself.
        """
        if self.dates is None or not len(excluded):
            return index.search(queries, k, excluded, allowed).items
        groups = np.zeros(len(self.limits), np.int64)
        if self.limits.min() < self.limits.max():
            groups = np.searchsorted(np.sort(self.dates), self.limits) // _MOST_BETWEEN
        parts = []
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            limits = self.limits[rows]
            is_older = self.dates < limits.max()
            if allowed is not None:
                is_older &= allowed[: len(is_older)]
            hidden = excluded.take(rows)
            if limits.min() < limits.max():
                between = Ragged.repeated(np.flatnonzero(is_older & (self.dates >= limits.min())), len(rows))
                hidden = hidden.union(between.where(self.dates[between.values] >= limits[between.owners]))
            parts.append((rows, index.search(queries[rows], k, hidden, is_older)))
        return Ranking.merged(parts).items
