"""Candidates and their features from sparse item-to-item tables, in one pass over each user's history.

A score is one table times one weighting of the history. Each is accumulated once, into a scratch column that
is as long as the catalogue, and only the cells that were written are cleared again.
"""

import math
import threading
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.core.sparse import Rows
from dist_rec.kernels import top_k
from dist_rec.kernels.compiled import njit
from dist_rec.kernels.top_k import replace_worst

Lists = tuple[Array, Array]  # int64 offsets and int32 values
ABSENT = -1
_EXCLUDED = 1
_LISTED = 2
_threads = threading.local()


class Tables(NamedTuple):
    """What the kernel knows of the items. The types never vary, so that it is compiled once."""

    sparse: tuple[Rows, ...]  # item to item
    scores: Array  # [scores, 2]: a table, and a weighting of the history or `ABSENT` for the second hop
    scales: Array  # the feature of a score is asinh(scale * score)
    proposing: int  # the first so many scores propose candidates
    cold_score: int  # this one also proposes cold items, unless it is `ABSENT`
    first_hop: int  # this score's best items are the history of the second hop, unless it is `ABSENT`
    hop_items: int
    is_cold: Array
    trending: Array  # candidates of every user
    item_features: Array
    degrees: Array  # further features of the items, which follow those of the user
    attributes: Rows  # the items' features in the catalogue
    attribute_columns: Array  # the catalogue's column of each attribute
    column_count: int


class _Scratch(NamedTuple):
    """All but `touched` hold zeros between two users."""

    sums: Array  # [items, scores]
    is_touched: Array
    touched: Array
    states: Array
    profile: Array  # [attributes, weightings]


def candidates_and_features(
    tables: Tables,
    history: Rows,
    user_features: Array,
    found: Lists,
    excluded: Lists,
    is_allowed: Array,
    proposals: int,
    blank_columns: int,
) -> tuple[Array, Array, Array]:
    """Return the offsets, items and features of each user's `found` items and those that the tables propose.

    The values of `history` are [rows, weightings]. Each source adds at most `proposals` items. The first
    `blank_columns` features are left for the caller to write.
    """
    users = len(user_features)
    weightings = history[2].shape[1]
    most = len(found[1]) + users * (proposals * (tables.proposing + 1) + len(tables.trending))
    width = blank_columns + tables.item_features.shape[1] + user_features.shape[1] + tables.degrees.shape[1]
    width += len(tables.scores) + tables.column_count * weightings
    offsets = np.zeros(users + 1, np.int64)
    items = np.empty(most, np.int32)
    features = np.empty((most, width), np.float32)
    is_allowed = is_allowed.view()
    is_allowed.flags.writeable = False  # or a writable mask would compile the kernel a second time
    scratch = _scratch(len(tables.is_cold), len(tables.scores), len(tables.attribute_columns), weightings)
    inputs = tables, history, user_features, found, excluded, is_allowed, proposals, blank_columns
    _generate(*inputs, scratch, offsets, items, features)
    return offsets, items[: offsets[-1]], features[: offsets[-1]]


def _scratch(items: int, scores: int, attributes: int, weightings: int) -> _Scratch:
    """Each thread keeps its latest, since zeroing a large catalogue's would cost more than a request."""
    shape = items, scores, attributes, weightings
    if getattr(_threads, "shape", None) != shape:
        _threads.scratch = _Scratch(
            sums=np.zeros((items, scores), np.float32),
            is_touched=np.zeros(items, np.int8),
            touched=np.empty(items + 1, np.uint32),
            states=np.zeros(items, np.int8),
            profile=np.zeros((attributes, weightings), np.float32),
        )
        _threads.shape = shape
    return _threads.scratch


@njit(nogil=True, cache=True, includes=[top_k.__file__], error_model="numpy")
def _generate(
    tables: Tables,
    history: Rows,
    user_features: Array,
    found: Lists,
    excluded: Lists,
    is_allowed: Array,
    proposals: int,
    blank_columns: int,
    scratch: _Scratch,
    offsets: Array,
    items: Array,
    features: Array,
) -> None:
    starts, history_items, history_weights = history
    sums, is_touched, touched, states, profile = scratch
    best_scores = np.empty((1, max(proposals, tables.hop_items)), np.float32)
    best_items = np.empty(best_scores.shape, np.int64)
    for user in range(len(user_features)):
        own = history_items[starts[user] : starts[user + 1]]
        weights = history_weights[starts[user] : starts[user + 1]]
        count = np.int64(0)
        for score in range(len(tables.scores)):
            table = tables.sparse[tables.scores[score, 0]]
            weighting = tables.scores[score, 1]
            if weighting != ABSENT:
                for row in range(len(own)):
                    weight = weights[row, weighting]
                    if weight != 0:
                        count = _accumulate(table, np.int64(own[row]), weight, score, scratch, count)

        hidden = excluded[1][excluded[0][user] : excluded[0][user + 1]]
        for item in hidden:
            if item < len(states):
                states[item] = _EXCLUDED
        first = end = offsets[user]
        for item in found[1][found[0][user] : found[0][user + 1]]:
            end = _add(np.int64(item), states, items, end)
        if proposals:
            for source in range(tables.proposing + (tables.cold_score != ABSENT)):
                cold = source == tables.proposing
                score = tables.cold_score if cold else source
                rules = True, is_allowed, cold, tables.is_cold
                _best(scratch, count, score, rules, proposals, best_scores, best_items)
                for place in range(proposals):
                    if best_items[0, place] != ABSENT:
                        end = _add(best_items[0, place], states, items, end)
            for item in tables.trending:
                if is_allowed[item]:
                    end = _add(item, states, items, end)
        offsets[user + 1] = end

        for score in range(len(tables.scores)):
            if tables.scores[score, 1] == ABSENT:
                table = tables.sparse[tables.scores[score, 0]]
                rules = False, is_allowed, False, tables.is_cold
                _best(scratch, count, tables.first_hop, rules, tables.hop_items, best_scores, best_items)
                for place in range(tables.hop_items):
                    item = best_items[0, place]
                    if item != ABSENT:
                        count = _accumulate(table, item, best_scores[0, place], score, scratch, count)

        listed = items[first:end]
        rows = features[first:end]
        column = _write_scores(tables, user_features[user], sums, listed, rows, blank_columns)
        _write_affinities(tables, own, weights, profile, listed, rows, column)

        for item in touched[:count]:
            is_touched[item] = 0
            for score in range(sums.shape[1]):
                sums[item, score] = 0
        for item in listed:
            states[item] = 0
        for item in hidden:
            if item < len(states):
                states[item] = 0


@njit()
def _accumulate(table: Rows, row: int, weight: float, score: int, scratch: _Scratch, count: int) -> int:
    """Add a weighted row of the table to a score. Return how many items have been touched."""
    offsets, columns, values = table
    # Unsigned indices spare each access the test for a negative one.
    column = np.uint64(score)
    for cell in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
        item = np.uint32(columns[cell])
        scratch.sums[item, column] += weight * values[cell]
        if not scratch.is_touched[item]:
            scratch.is_touched[item] = 1
            scratch.touched[count] = item
            count += 1
    return count


@njit()
def _add(item: int, states: Array, items: Array, end: int) -> int:
    """List an item that is neither listed nor excluded. Return the new end of the list."""
    if states[item]:
        return end
    states[item] = _LISTED
    items[end] = item
    return end + 1


@njit()
def _best(
    scratch: _Scratch,
    count: int,
    score: int,
    rules: tuple[bool, Array, bool, Array],
    size: int,
    best_scores: Array,
    best_items: Array,
) -> None:
    """Leave a heap of the `size` highest scores above 0. Of equal ones, the lowest items are taken."""
    is_filtered, is_allowed, only_cold, is_cold = rules
    for place in range(size):
        best_scores[0, place] = 0
        best_items[0, place] = ABSENT
    column = np.uint64(score)
    least = np.float32(0)
    for item in scratch.touched[:count]:
        value = scratch.sums[item, column]
        if value < least or (value == least and item > best_items[0, 0]):
            continue
        if is_filtered and (scratch.states[item] == _EXCLUDED or not is_allowed[item]):
            continue
        if only_cold and not is_cold[item]:
            continue
        replace_worst(best_scores, best_items, 0, size, value, np.int64(item))
        least = best_scores[0, 0]


@njit(error_model="numpy")
def _write_scores(
    tables: Tables, user_features: Array, sums: Array, items: Array, features: Array, first_column: int
) -> int:
    """Write the features of the item, of the user and of each score. Return the next column."""
    column = first_column
    for row in range(len(items)):
        item = items[row]
        column = first_column
        for values in (tables.item_features[item], user_features, tables.degrees[item]):
            for value in values:
                features[row, column] = value
                column += 1
        for score in range(len(tables.scales)):
            scaled = tables.scales[score] * sums[item, score]
            # This is asinh, at a third of the cost of the library's.
            size = math.log(abs(scaled) + math.sqrt(scaled * scaled + 1)) if scaled else 0.0
            features[row, column] = math.copysign(size, scaled)
            column += 1
    return column


@njit(error_model="numpy")
def _write_affinities(
    tables: Tables, own: Array, weights: Array, profile: Array, items: Array, features: Array, first: int
) -> None:
    """Write the signed root of each item's mean cosine to the user's, for each column and weighting."""
    offsets, attributes, values = tables.attributes
    weightings = weights.shape[1]
    for weighting in range(weightings):
        total = 0.0
        for row in range(len(own)):
            weight = weights[row, weighting]
            if weight != 0:
                total += abs(weight)
                for cell in range(np.uint64(offsets[own[row]]), np.uint64(offsets[own[row] + 1])):
                    profile[np.uint32(attributes[cell]), weighting] += weight * values[cell]
        scale = 1 / max(total, 1e-12)
        columns = range(first + weighting, features.shape[1], weightings)
        for row in range(len(items)):
            for column in columns:
                features[row, column] = 0
            for cell in range(np.uint64(offsets[items[row]]), np.uint64(offsets[items[row] + 1])):
                attribute = np.uint32(attributes[cell])
                column = first + weighting + weightings * tables.attribute_columns[attribute]
                features[row, column] += values[cell] * profile[attribute, weighting]
            for column in columns:
                product = features[row, column]
                features[row, column] = math.copysign(math.sqrt(abs(product) * scale), product)
    for item in own:
        for cell in range(np.uint64(offsets[item]), np.uint64(offsets[item + 1])):
            for weighting in range(weightings):
                profile[np.uint32(attributes[cell]), weighting] = 0
