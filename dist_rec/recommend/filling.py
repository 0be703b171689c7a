"""Filling lists place by place, under `max_per` and `new_share`, from whichever index."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.core.time_limit import check_time_limit
from dist_rec.search.ranking import Ranking, without_padding

Search = Callable[[Array, int, Ragged], Ranking]  # the numbered queries of a block, k, what each leaves out

_SURPLUS = 4  # candidates for each place, where some may find their group full
_MOST_BLOCKED = 2**23  # items that the queries of one search leave out, about
_WORTH_COMPILING = 2**15  # candidates; Python is through fewer before the kernel has loaded


class Quotas(NamedTuple):
    """A list may hold at most `most[g]` items of the group g."""

    groups: Ragged  # of each item
    members: Ragged  # of each group
    most: Array


class NewItems(NamedTuple):
    search: Search  # of the eligible new items alone
    is_new: Callable[[], Array]  # for each item
    places: int  # that are kept for them in each list


def search_depth(k: int, quotas: Quotas | None) -> int:
    return k if quotas is None else _SURPLUS * k


def fill_lists(
    best: Search, k: int, excluded: Ragged, items: int, quotas: Quotas | None, new: NewItems | None
) -> Ranking:
    """Each place takes the best item whose groups still have room.

    Where a list has fallen behind its share of new items, or `best` has run out, the place takes the best
    new item instead. That one gets the score of the item that it displaces, so that scores never rise.

    A list that uses up its candidates is searched for again, without its full groups. So there are at most
    k searches, however many queries there are, and usually one.
    """
    depth = search_depth(k, quotas)
    queries = np.arange(len(excluded))
    found = best(queries, depth, excluded)
    if quotas is None and not (new and (new.places or (found.items.lengths < k).any())):
        return found
    lists = _Lists(len(queries), k, items, quotas, new)
    pending = lists.extend(queries, found, depth, excluded)
    while len(pending):
        blocks = lists.in_blocks(pending)
        pending = pending[:0]
        for rows in blocks:
            check_time_limit()
            left_out = excluded.take(rows).union(lists.blocked(rows))
            unfinished = lists.extend(rows, best(rows, depth, left_out), depth, left_out)
            pending = np.concatenate([pending, unfinished])
    return without_padding(lists.items, lists.scores)


class _Lists:
    def __init__(self, queries: int, k: int, items: int, quotas: Quotas | None, new: NewItems | None) -> None:
        self.k = k
        self.items = np.full((queries, min(k, items)), -1)
        self.scores = np.zeros(self.items.shape, np.float32)
        self.quotas = quotas or Quotas(Ragged.empty(items), Ragged.empty(0), np.zeros(0, np.int64))
        self.new = new

    def extend(self, rows: Array, found: Ranking, depth: int, excluded: Ragged) -> Array:
        """Go on with the numbered lists, and return those that need further candidates."""
        if self.new and self.new.places:
            return self._take(rows, found, self.new.search(rows, depth, excluded), depth)
        nothing = Ranking(Ragged.empty(len(rows)), np.zeros(0, np.float32))
        unfinished = self._take(rows, found, nothing, depth)
        # Opening the search of the new items is slow, so it waits for a list that has run out of others.
        ran_out = np.flatnonzero((self.items[rows, -1] < 0) & ~np.isin(rows, unfinished))
        if not (self.new and len(ran_out)):
            return unfinished
        fresh = self.new.search(rows[ran_out], depth, excluded.take(ran_out))
        return np.union1d(unfinished, self._take(rows[ran_out], nothing.take(ran_out), fresh, depth))

    def _take(self, rows: Array, found: Ranking, fresh: Ranking, depth: int) -> Array:
        from dist_rec.kernels.filling import compiled_fill_places, fill_places

        groups = self.quotas.groups
        places = self.new.places if self.new else 0
        is_new = self.new.is_new() if self.new and places else np.zeros(len(groups), bool)
        both = Ranking.joined([found, fresh])
        items = self.items[rows]
        scores = self.scores[rows]
        fill = compiled_fill_places if len(both.scores) >= _WORTH_COMPILING else fill_places
        unfinished = fill(
            (items, scores),
            (both.items.values, both.items.offsets, both.scores, both.items.lengths >= depth),
            (groups.values, groups.offsets, self.quotas.most),
            (is_new, places, self.k),
        )
        self.items[rows] = items
        self.scores[rows] = scores
        return rows[unfinished]

    def blocked(self, rows: Array) -> Ragged:
        """What these lists cannot take: their own items, and the members of their full groups."""
        full = self._full_groups(rows)
        return self._listed(rows).union(self.quotas.members.take(full.values).regroup(full.offsets))

    def in_blocks(self, rows: Array) -> list[Array]:
        """Groups may be large, so the lists are searched for a few at a time."""
        full = self._full_groups(rows)
        blocked = np.bincount(full.owners, self.quotas.members.lengths[full.values], len(rows))
        return np.split(rows, np.flatnonzero(np.diff(blocked.cumsum() // _MOST_BLOCKED)) + 1)

    def _listed(self, rows: Array) -> Ragged:
        return without_padding(self.items[rows], self.scores[rows]).items

    def _full_groups(self, rows: Array) -> Ragged:
        listed = self._listed(rows)
        used = counts_matrix(
            self.quotas.groups.take(listed.values).regroup(listed.offsets), len(self.quotas.most)
        )
        return Ragged(used.indices, used.indptr).where(used.data >= self.quotas.most[used.indices])
