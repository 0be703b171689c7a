"""Candidates and their features from sparse item-to-item tables, in one pass over each user's history.

A score is one table times one weighting of the history. Each is accumulated once, into scratch that is as
long as the catalogue, and only the cells that were written are cleared again. Indices are unsigned where
it matters, which spares each access the test for a negative one.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.core.sparse import Rows
from dist_rec.kernels import top_k
from dist_rec.kernels.compiled import njit
from dist_rec.kernels.top_k import replace_worst

Lists = tuple[Array, Array]  # int64 offsets and int32 values
ABSENT = -1
GIVEN = -2  # in place of a table: a score that the caller has worked out
WEIGHTINGS = 3  # of a history. The first counts all rows alike
_EXCLUDED = 1
_LISTED = 2


class Tables(NamedTuple):
    """What the kernel knows of the items. The types never vary, so that it is compiled once."""

    sparse: tuple[Rows, ...]  # item to item
    scores: Array  # [scores, 2]: a table or `GIVEN`, and a weighting of the history. Each one proposes
    score_scale: float  # the feature of a score is asinh(scale * score)
    cold_score: int  # this score also proposes cold items, unless it is `ABSENT`
    first_hop: int  # this score's table also gives the second hop and the overlap, unless it is `ABSENT`
    hop_items: int
    hop_scale: float
    overlap_values: Array  # they replace the values of that table
    is_cold: Array
    trending: Array  # candidates of every user
    item_features: Array
    degrees: Array  # further features of the items, which follow those of the user
    attributes: Rows  # row `item * columns + column` holds an item's features in a column of the catalogue
    attribute_count: int
    columns: int
    weightings: int  # the first so many get an affinity for each column


class Scratch(NamedTuple):
    """`touched` and `spare` may hold anything between two users. The others hold zeros."""

    sums: Array  # [items, scores]
    is_touched: Array
    touched: Array
    spare: Array
    states: Array
    profile: Array  # [attributes, weightings]

    @classmethod
    def of(cls, tables: Tables) -> "Scratch":
        items = len(tables.is_cold)
        return cls(
            sums=np.zeros((items, len(tables.scores)), np.float32),
            is_touched=np.zeros(items, np.int8),
            touched=np.empty(items + 1, np.uint32),
            spare=np.zeros(items, np.float32),
            states=np.zeros(items, np.int8),
            profile=np.zeros((tables.attribute_count, WEIGHTINGS), np.float32),
        )


@njit(nogil=True, cache=True, includes=[top_k.__file__], error_model="numpy")
def generate_candidates(
    tables: Tables,
    history: Rows,
    given: Rows,
    user_features: Array,
    found: Lists,
    excluded: Lists,
    is_allowed: Array,
    proposals: int,
    scratch: Scratch,
    offsets: Array,
    items: Array,
    features: Array,
) -> None:
    """Fill `offsets`, `items` and `features` with each user's `found` items and those that are proposed.

    The values of `history` are [rows, `WEIGHTINGS`], and `given` has a row for each user. Each source adds
    at most `proposals` items that are not `excluded`. The first columns of `features` are left to the caller.
    """
    starts, history_items, history_weights = history
    sums, is_touched, touched, spare, states, profile = scratch
    scores = len(tables.scores)
    best_scores = np.empty((1, max(proposals, tables.hop_items)), np.float32)
    best_items = np.empty(best_scores.shape, np.int32)
    itself = np.empty(1, np.int32)
    whole = np.ones((1, WEIGHTINGS), np.float32)
    for user in range(len(user_features)):
        own = history_items[starts[user] : starts[user + 1]]
        weights = history_weights[starts[user] : starts[user + 1]]
        count = np.int64(0)
        for score in range(scores):
            if tables.scores[score, 0] == GIVEN:
                itself[0] = user
                count = _accumulate(given, itself, whole[:, 0], score, scratch, count)
            else:
                table = tables.sparse[tables.scores[score, 0]]
                count = _accumulate(table, own, weights[:, tables.scores[score, 1]], score, scratch, count)

        hidden = excluded[1][excluded[0][user] : excluded[0][user + 1]]
        first = offsets[user]
        end = _extend(items, first, found[1][found[0][user] : found[0][user + 1]], is_allowed[:0], states)
        _mark(hidden, states, np.int8(_EXCLUDED))
        if proposals:
            for source in range(scores + (tables.cold_score != ABSENT)):
                score = source if source < scores else tables.cold_score
                wanted = tables.is_cold[: 0 if source < scores else len(states)]
                _best(scratch, count, score, is_allowed, wanted, proposals, best_scores, best_items)
                end = _extend(items, end, best_items[0, :proposals], is_allowed, states)
            end = _extend(items, end, tables.trending, is_allowed, states)
        offsets[user + 1] = end
        listed = items[first:end]
        _mark(listed, states, np.int8(0))
        _mark(hidden, states, np.int8(0))

        rows = features[first:end]
        column = rows.shape[1] - tables.columns * tables.weightings
        _write_affinities(tables, own, weights, profile, listed, rows, column)
        if tables.first_hop != ABSENT:
            column -= 2
            hops = tables.hop_items
            table = tables.sparse[tables.scores[tables.first_hop, 0]]
            _best(
                scratch,
                count,
                tables.first_hop,
                is_allowed[:0],
                tables.is_cold[:0],
                hops,
                best_scores,
                best_items,
            )
            _add_up(table, best_items[0, :hops], best_scores[0, :hops], listed, spare)
            _write_score(spare, tables.hop_scale, listed, rows[:, column])
            _add_up((table[0], table[1], tables.overlap_values), own, weights[:, 0], listed, spare)
            _write_score(spare, tables.score_scale, listed, rows[:, column + 1])
        column -= scores
        for score in range(scores):
            _write_score(sums[:, score], tables.score_scale, listed, rows[:, column + score])
        _write_known(tables.item_features, user_features[user], tables.degrees, listed, rows, column)

        for item in touched[:count]:
            is_touched[item] = 0
            for score in range(scores):
                sums[item, np.uint64(score)] = 0


@njit()
def _accumulate(table: Rows, rows: Array, weights: Array, score: int, scratch: Scratch, count: int) -> int:
    """Add weighted rows of the table to a score. Return how many items have been touched."""
    offsets, columns, values = table
    sums, is_touched, touched = scratch[:3]
    for place, row in enumerate(rows):
        weight = weights[place]
        if weight != 0:
            for cell in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                item = np.uint32(columns[cell])
                sums[item, np.uint64(score)] += weight * values[cell]
                touched[np.uint64(count)] = item
                count += 1 - is_touched[item]
                is_touched[item] = 1
    return count


@njit()
def _add_up(table: Rows, rows: Array, weights: Array, listed: Array, sums: Array) -> None:
    """Sum weighted rows of the table. Only the `listed` items' sums start at 0, so only they are right."""
    offsets, columns, values = table
    for item in listed:
        sums[item] = 0
    for place, row in enumerate(rows):
        weight = weights[place]
        if row != ABSENT:
            for cell in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                sums[np.uint32(columns[cell])] += weight * values[cell]


@njit()
def _mark(items: Array, states: Array, state: int) -> None:
    for item in items:
        if item < len(states):
            states[item] = state


@njit()
def _extend(items: Array, end: int, offered: Array, is_allowed: Array, states: Array) -> int:
    """List the offered items that are neither listed nor excluded, and return the list's new end.

    An empty mask allows every item.
    """
    for item in offered:
        if item != ABSENT and not states[item] and (not len(is_allowed) or is_allowed[item]):
            states[item] = _LISTED
            items[end] = item
            end += 1
    return end


@njit()
def _best(
    scratch: Scratch,
    count: int,
    score: int,
    is_allowed: Array,
    is_wanted: Array,
    size: int,
    best_scores: Array,
    best_items: Array,
) -> None:
    """Leave a heap of the `size` highest scores above 0, of the items that are not excluded.

    Of equal scores, the lowest items are taken. An empty mask allows every item.
    """
    sums, _, touched, _, states, _ = scratch
    for place in range(size):
        best_scores[0, place] = 0
        best_items[0, place] = ABSENT
    least = np.float32(1e-45)  # the smallest above 0
    for item in touched[:count]:
        value = sums[item, np.uint64(score)]
        if value < least or (value == best_scores[0, 0] and item > best_items[0, 0]):
            continue
        if states[item] == _EXCLUDED or (len(is_allowed) and not is_allowed[item]):
            continue
        if not len(is_wanted) or is_wanted[item]:
            replace_worst(best_scores, best_items, 0, size, value, np.int32(item))
            least = max(least, best_scores[0, 0])


@njit(error_model="numpy")
def _write_score(sums: Array, scale: float, items: Array, features: Array) -> None:
    for row, item in enumerate(items):
        scaled = scale * sums[np.uint32(item)]
        # This is asinh, at a fraction of the cost of the library's.
        size = math.log(np.float32(abs(scaled) + math.sqrt(scaled * scaled + 1)))
        features[row] = math.copysign(size, scaled)


@njit()
def _write_known(
    of_items: Array, of_user: Array, degrees: Array, items: Array, features: Array, end: int
) -> None:
    """Copy the features of the item, those of the user and the item's degrees, up to the column `end`."""
    third = end - degrees.shape[1]
    second = third - len(of_user)
    first = second - of_items.shape[1]
    for row, item in enumerate(items):
        for column in range(of_items.shape[1]):
            features[row, np.uint64(first + column)] = of_items[np.uint32(item), column]
        for column in range(len(of_user)):
            features[row, second + column] = of_user[column]
        for column in range(degrees.shape[1]):
            features[row, third + column] = degrees[item, column]


@njit(error_model="numpy")
def _write_affinities(
    tables: Tables, own: Array, weights: Array, profile: Array, items: Array, features: Array, first: int
) -> None:
    """Write the signed root of each item's mean cosine to the user's, for each column and weighting."""
    offsets, attributes, values = tables.attributes
    columns = tables.columns
    totals = np.zeros(WEIGHTINGS, np.float32)
    for row, item in enumerate(own):
        for weighting in range(WEIGHTINGS):
            totals[weighting] += abs(weights[row, weighting])
        for cell in range(np.uint64(offsets[item * columns]), np.uint64(offsets[(item + 1) * columns])):
            for weighting in range(WEIGHTINGS):
                profile[np.uint32(attributes[cell]), weighting] += weights[row, weighting] * values[cell]
    for row, item in enumerate(items):
        for column in range(columns):
            # Three scalars stay in registers, where an array would be stored at every step.
            by_all = by_recent = by_last = np.float32(0)
            entry = item * columns + column
            for cell in range(np.uint64(offsets[entry]), np.uint64(offsets[entry + 1])):
                attribute = np.uint32(attributes[cell])
                by_all += values[cell] * profile[attribute, 0]
                by_recent += values[cell] * profile[attribute, 1]
                by_last += values[cell] * profile[attribute, 2]
            products = by_all, by_recent, by_last
            for weighting in range(tables.weightings):
                mean = products[weighting] / max(totals[weighting], np.float32(1e-12))
                place = np.uint64(first + column * tables.weightings + weighting)
                features[row, place] = math.copysign(math.sqrt(abs(mean)), mean)
    for item in own:
        for cell in range(np.uint64(offsets[item * columns]), np.uint64(offsets[(item + 1) * columns])):
            for weighting in range(WEIGHTINGS):
                profile[np.uint32(attributes[cell]), weighting] = 0
