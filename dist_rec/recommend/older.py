"""Lists that hold only articles older than their query, from whichever index."""

from typing import Any, NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.search.ranking import Index, Mask, Ranking

_SPREAD = 1.25  # how many times as many articles one query of a group may choose from as another
_FEW_OLDER = 256  # the queries that have no more are one group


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

        Queries of similar dates share the mask of the newest among them, and so one search. That goes deeper
        than `k`, and deeper again for a query that found too many articles which are too new for itself.
        """
        if self.dates is None or not len(excluded):
            return index.search(queries, k, excluded, allowed).items
        groups = np.zeros(len(self.limits), np.int64)
        if self.limits.min() < self.limits.max():
            older = np.searchsorted(np.sort(self.dates), self.limits)
            groups = np.emath.logn(_SPREAD, older.clip(min=_FEW_OLDER)).astype(np.int64)
        parts = []
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            depth = k
            while len(rows):
                own = Older(self.dates, self.limits[rows])
                is_older = self.dates < own.limits.max()
                if allowed is not None:
                    is_older &= allowed[: len(is_older)]
                depth = k if own.limits.min() == own.limits.max() else 2 * depth
                found = index.search(queries[rows], depth, excluded.take(rows), is_older).items
                kept = own.among(found).first(k)
                is_done = (kept.lengths == k) | (found.lengths < depth)
                if is_done.any():
                    parts.append((rows[is_done], Ranking.in_order(kept.take(np.flatnonzero(is_done)))))
                rows = rows[~is_done]
        return Ranking.merged(parts).items
