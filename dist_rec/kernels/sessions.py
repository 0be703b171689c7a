"""The stored sessions that are nearest to a history, and the items that they vote for."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.core.sparse import Rows
from dist_rec.kernels import postings, top_k
from dist_rec.kernels.compiled import njit
from dist_rec.kernels.postings import Postings, read_newest


class Sessions(NamedTuple):
    """A session's rows are oldest first."""

    offsets: Array  # int64: session `s` has the rows `offsets[s]:offsets[s + 1]`
    items: Array  # int32, for each row
    baskets: Array  # uint8, for each row. Neighbouring rows with the same number have no order
    row_weights: Array  # float32
    weights: Array  # float32, for each session


class Scratch(NamedTuple):
    """It is all zeros before and after a search."""

    item_weights: Array
    sums: Array  # of each item's votes
    overlaps: Array  # of each session

    @classmethod
    def of(cls, items: int, sessions: int) -> "Scratch":
        return cls(np.zeros(items, np.float32), np.zeros(items), np.zeros(sessions, np.float32))


@njit(nogil=True, cache=True, includes=[postings.__file__, top_k.__file__])
def neighbour_votes(
    queries: Rows,
    index: Sessions,
    by_item: Postings,
    sample: int,
    neighbours: int,
    decay: float,
    backwards: float,
    scratch: Scratch,
) -> Rows:
    """Return each query's items with their shares of the votes, in no order. A query holds an item once.

    Only the newest `sample` sessions of each item are found through it. A session's similarity is its own
    weight times the sum of the query's weights of the items that they share. In the nearest `neighbours`,
    every row of a query's item votes for each other row, with the similarity times the item's weight. A vote
    shrinks by `decay` for each basket between the two, and by `backwards` if it is for an earlier one.
    """
    starts, query_items, query_weights = queries
    item_weights, sums, overlaps = scratch
    voted = np.empty(len(sums), np.int32)
    offsets = np.zeros(len(starts), np.int64)
    items = np.empty(0, np.int32)
    shares = np.empty(0, np.float32)
    for query in range(len(starts) - 1):
        own = query_items[starts[query] : starts[query + 1]]
        for cell in range(starts[query], starts[query + 1]):
            item_weights[query_items[cell]] = query_weights[cell]
        sessions, similarities = _nearest(index, by_item, own, item_weights, sample, neighbours, overlaps)
        count = _add_votes(index, sessions, similarities, item_weights, decay, backwards, sums, voted)
        for item in own:
            item_weights[item] = 0
        start = offsets[query]
        end = start + count
        if end > len(items):
            more_items = np.empty(start + end, np.int32)
            more_shares = np.empty(start + end, np.float32)
            for cell in range(start):
                more_items[cell] = items[cell]
                more_shares[cell] = shares[cell]
            items = more_items
            shares = more_shares
        total = 0.0
        for place in range(count):
            total += sums[voted[place]]
        for place in range(count):
            item = voted[place]
            items[start + place] = item
            shares[start + place] = sums[item] / total
            sums[item] = 0
        offsets[query + 1] = end
    return offsets, items[: offsets[-1]], shares[: offsets[-1]]


@njit()
def _nearest(
    index: Sessions,
    by_item: Postings,
    own: Array,
    item_weights: Array,
    sample: int,
    neighbours: int,
    overlaps: Array,
) -> tuple[Array, Array]:
    """Return the nearest sessions and their similarities. `overlaps` is all zeros before and after."""
    newest = np.empty(min(sample, len(overlaps)), np.int64)
    met = np.empty(min(len(own) * len(newest), len(overlaps)) + 1, np.int64)
    count = 0
    for item in own:
        if item_weights[item] <= 0:
            continue
        for session in newest[: read_newest(by_item, item, index.weights, newest)]:
            met[count] = session
            count += overlaps[session] == 0
            overlaps[session] += item_weights[item]
    met = met[:count]
    similarities = np.empty(count, np.float32)
    for place in range(count):
        session = met[place]
        similarities[place] = overlaps[session] * index.weights[session]
        overlaps[session] = 0
    if count <= neighbours:
        return met, similarities
    best, found = top_k.empty_heaps(1, neighbours)
    top_k.offer(similarities, met, np.empty(0, np.bool_), met[:0], best, found, 0)
    return found[0], best[0]


@njit()
def _add_votes(
    index: Sessions,
    sessions: Array,
    similarities: Array,
    item_weights: Array,
    decay: float,
    backwards: float,
    sums: Array,
    voted: Array,
) -> int:
    """Add the sessions' votes to `sums`. Return how many items it has put in `voted`."""
    count = 0
    for place, session in enumerate(sessions):
        first = index.offsets[session]
        last = index.offsets[session + 1] - 1
        for row, stop, step in (first, last + 1, 1), (last, first - 1, -1):
            carried = 0.0  # the votes of the baskets that this pass has left behind
            while row != stop:
                end = row
                matched = 0.0
                while end != stop and index.baskets[end] == index.baskets[row]:
                    matched += item_weights[index.items[end]]
                    end += step
                for member in range(row, end, step):
                    item = index.items[member]
                    vote = carried + (matched - item_weights[item]) if step > 0 else backwards * carried
                    vote *= similarities[place] * index.row_weights[member]
                    if vote > 0:
                        if sums[item] == 0:
                            voted[count] = item
                            count += 1
                        sums[item] += vote
                carried = carried * decay + matched
                row = end
    return count
