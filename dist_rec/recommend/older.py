"""Lists that hold only articles older than their query, from whichever index."""

from typing import Any, NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.search.ranking import Index, Ranking

_DEEPER = 4  # how much further each next search goes
_MOST_FOUND = 2**22  # entries of one search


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

    def search(self, index: Index, queries: Any, k: int, excluded: Ragged) -> Ragged:
        """Each list's best `k`. One that finds too few is searched for again, and deeper."""
        if self.dates is None or not len(excluded):
            return index.search(queries, k, excluded).items
        oldest = np.sort(np.partition(self.dates, min(k, len(self.dates) - 1))[:k])
        wanted = np.searchsorted(oldest, self.limits)  # k, or as many as are old enough
        pending, depth, parts = np.arange(len(excluded)), 2 * k, []
        while len(pending):
            size, unfinished = max(1, _MOST_FOUND // depth), []
            for rows in np.split(pending, range(size, len(pending), size)):
                found = index.search(queries[rows], depth, excluded.take(rows)).items
                kept = Older(self.dates, self.limits[rows]).among(found).first(k)
                is_done = (kept.lengths >= wanted[rows]) | (found.lengths < depth)
                parts.append((rows[is_done], Ranking.in_order(kept.take(np.flatnonzero(is_done)))))
                unfinished.append(rows[~is_done])
            pending, depth = np.concatenate(unfinished), _DEEPER * depth
        return Ranking.merged(parts).items
