"""Candidates and their features from sparse item-to-item tables, in one pass over each user's history.

A score is one table times one weighting of the history. Each is accumulated once, into a hash table that is
only as large as the user needs, so a request touches no more memory in a larger catalogue. In a small one,
each item has a slot of its own. Indices are unsigned where it matters, which spares each access the test
for a negative one.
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
_TERMS = 256
_FEWEST_SLOTS = 2**14  # they fit a core's cache, and a small catalogue needs no probing


class Table(NamedTuple):
    """An item-to-item table as `models.tafa_next.count_table` describes it."""

    spans: Array
    cells: Array
    scales: Array
    unit: np.float32
    is_symmetric: bool


class Tables(NamedTuple):
    """What the kernel knows of the items. The types never vary, so that it is compiled once."""

    sparse: tuple[Table, ...]
    scores: Array  # [scores, 2]: a table or `GIVEN`, and a weighting of the history. Each one proposes
    score_scale: float  # the feature of a score is asinh(scale * score)
    cold_score: int  # this score also proposes cold items, unless it is `ABSENT`
    first_hop: int  # this score's table also gives the second hop and the overlap, unless it is `ABSENT`
    hop_items: int
    hop_scale: float
    is_cold: Array
    trending: Array  # candidates of every user
    attribute_bounds: Array  # [items, columns of the catalogue + 1], of an item's `attributes` in each
    attributes: Array  # cells
    attribute_count: int
    weightings: int  # the first so many get an affinity for each column


class Scratch(NamedTuple):
    """Three hash tables. A key is a number plus 1, and 0 marks a free slot.

    `touched` and `spare` may hold anything between two users. The others hold zeros. Only the first slots
    are used, and the pages of the rest take no memory.
    """

    keys: Array  # the items that have a score or a state
    sums: Array  # [slots, scores]
    states: Array
    touched: Array  # the slots in use
    spare_keys: Array  # the listed items
    spare: Array
    profile_keys: Array  # the user's attributes
    profile: Array  # [slots, weightings]

    @classmethod
    def of(cls, tables: Tables) -> "Scratch":
        slots = 1 << len(tables.is_cold).bit_length()
        attribute_slots = 1 << tables.attribute_count.bit_length()
        return cls(
            keys=np.zeros(slots, np.int32),
            sums=np.zeros((slots, len(tables.scores)), np.float32),
            states=np.zeros(slots, np.int8),
            touched=np.empty(slots + 1, np.uint32),
            spare_keys=np.zeros(slots, np.int32),
            spare=np.zeros(slots, np.float32),
            profile_keys=np.zeros(attribute_slots, np.int32),
            profile=np.zeros((attribute_slots, WEIGHTINGS), np.float32),
        )


@njit(nogil=True, cache=True, includes=[top_k.__file__], error_model="numpy")
def generate_candidates(
    tables: Tables,
    history: Rows,
    given: Rows,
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
    at most `proposals` items that are not `excluded`. It writes the last columns of `features`: the scores,
    the second hop and the overlap, and the affinities.
    """
    starts, history_items, history_weights = history
    keys, sums, states, touched = scratch[:4]
    scores = len(tables.scores)
    no_mask = is_allowed[:0]
    best_scores = np.empty((1, max(proposals, tables.hop_items)), np.float32)
    best_items = np.empty(best_scores.shape, np.int32)
    for user in range(len(starts) - 1):
        own = history_items[starts[user] : starts[user + 1]]
        weights = history_weights[starts[user] : starts[user + 1]]
        searched = found[1][found[0][user] : found[0][user + 1]]
        hidden = excluded[1][excluded[0][user] : excluded[0][user + 1]]
        most = len(searched) + len(hidden) + len(tables.trending)
        for table in tables.sparse:
            most += _cells_in(table.spans, own)
        if len(given[0]) > 1:
            most += given[0][user + 1] - given[0][user]
        mask = _mask(2 * most, keys)

        count = np.int64(0)
        for score in range(scores):
            if tables.scores[score, 0] == GIVEN:
                for cell in range(given[0][user], given[0][user + 1]):
                    slot, count = _claim(keys, touched, count, given[1][cell], mask)
                    sums[slot, score] += given[2][cell]
            else:
                table = tables.sparse[tables.scores[score, 0]]
                count = _accumulate(
                    table, own, weights[:, tables.scores[score, 1]], score, scratch, count, mask
                )

        first = offsets[user]
        end, count = _extend(items, first, searched, no_mask, scratch, count, mask)
        for item in hidden:
            if item < len(tables.is_cold):
                slot, count = _claim(keys, touched, count, item, mask)
                states[slot] = _EXCLUDED
        if proposals:
            for source in range(scores + (tables.cold_score != ABSENT)):
                score = source if source < scores else tables.cold_score
                wanted = tables.is_cold[: 0 if source < scores else len(tables.is_cold)]
                _best(scratch, count, score, is_allowed, wanted, proposals, best_scores, best_items)
                end, count = _extend(items, end, best_items[0, :proposals], is_allowed, scratch, count, mask)
            end, count = _extend(items, end, tables.trending, is_allowed, scratch, count, mask)
        offsets[user + 1] = end
        listed = items[first:end]
        for slot in touched[:count]:
            states[slot] = 0

        rows = features[first:end]
        column = rows.shape[1] - (tables.attribute_bounds.shape[1] - 1) * tables.weightings
        if column < rows.shape[1]:
            _write_affinities(tables, own, weights, scratch, listed, rows, column)
        if tables.first_hop != ABSENT:
            column -= 2
            hops = tables.hop_items
            table = tables.sparse[tables.scores[tables.first_hop, 0]]
            _best(
                scratch, count, tables.first_hop, no_mask, tables.is_cold[:0], hops, best_scores, best_items
            )
            nearest = best_items[0, :hops]
            _write_sums(
                table, nearest, best_scores[0], False, tables.hop_scale, listed, scratch, rows[:, column]
            )
            _write_sums(
                table, own, weights[:, 0], True, tables.score_scale, listed, scratch, rows[:, column + 1]
            )
        for row, item in enumerate(listed):
            slot = _slot(keys, item, mask)
            for score in range(scores):
                rows[row, column - scores + score] = _asinh(tables.score_scale * sums[slot, score])

        for slot in touched[:count]:
            keys[slot] = 0
            for score in range(scores):
                sums[slot, np.uint64(score)] = 0


@njit()
def _mask(slots: int, keys: Array) -> np.uint64:
    """Return the size less 1 of a hash table with so many slots, or with one for every number."""
    size = 2
    while size < max(slots, _FEWEST_SLOTS):
        size *= 2
    return np.uint64(min(size, len(keys)) - 1)


@njit(forceinline=True)
def _slot(keys: Array, number: int, mask: np.uint64) -> np.uint64:
    """Return the number's slot, or the free one that it would get."""
    slot = np.uint64(number) & mask
    if mask == np.uint64(len(keys) - 1):
        return slot
    while (keys[slot] != 0) & (keys[slot] != number + 1):
        # Popular items may have consecutive numbers, so the next slot would be a poor second try.
        slot = (slot + np.uint64(np.int64(number) * 2654435761 >> 15 | 1)) & mask
    return slot


@njit(forceinline=True)
def _claim(keys: Array, touched: Array, count: int, number: int, mask: np.uint64) -> tuple[np.uint64, int]:
    """Return the number's slot, and how many are then in use."""
    slot = _slot(keys, number, mask)
    touched[np.uint64(count)] = slot
    count += keys[slot] == 0
    keys[slot] = number + 1
    return slot, count


@njit()
def _flat(cells: Array) -> tuple[Array, Array]:
    """Return the columns and the values, with those of cell n at 2n. A constant stride is quicker to read."""
    flat = cells.reshape(-1)
    return flat, flat.view(np.float32)[1:]


@njit()
def _cells_in(spans: Array, rows: Array) -> int:
    cells = 0
    if len(spans):
        for row in rows:
            cells += spans[row, 1] - spans[row, 0] + spans[row, 3] - spans[row, 2]
    return cells


@njit()
def _accumulate(
    table: Table, rows: Array, weights: Array, score: int, scratch: Scratch, count: int, mask: np.uint64
) -> int:
    """Add weighted rows of the table to a score. Return how many slots are in use."""
    spans, cells, scales, unit, is_symmetric = table
    columns, values = _flat(cells)
    keys, sums, _, touched = scratch[:4]
    for place, row in enumerate(rows):
        if weights[place] != 0:
            weight = weights[place] * (unit * scales[row])
            for span in (0, 2):
                for cell in range(np.uint64(spans[row, span]), np.uint64(spans[row, span + 1])):
                    slot, count = _claim(keys, touched, count, columns[cell + cell], mask)
                    sums[slot, np.uint64(score)] += weight * values[cell + cell]
    if is_symmetric:
        for slot in touched[:count]:
            sums[slot, np.uint64(score)] *= scales[np.uint32(keys[slot] - 1)]
    return count


@njit(error_model="numpy")
def _write_sums(
    table: Table,
    rows: Array,
    weights: Array,
    flattens: bool,
    scale: float,
    listed: Array,
    scratch: Scratch,
    features: Array,
) -> None:
    """Write the feature of the `listed` items' sums over weighted rows of a symmetric table.

    If it `flattens`, it sums the entries' fourth roots, so that many weak ties outweigh a strong one.
    """
    spans, cells, scales, unit, _ = table
    columns, values = _flat(cells)
    keys = scratch.spare_keys
    sums = scratch.spare
    # Other items add to free slots, which are never read. With so many, few have to try a second one.
    mask = _mask(64 * len(listed), keys)
    slots = np.empty(len(listed), np.uint32)
    for place, item in enumerate(listed):
        slots[place] = slot = _slot(keys, item, mask)
        keys[slot] = item + 1
        sums[slot] = 0
    terms = np.empty(_TERMS, np.float32)
    for place, row in enumerate(rows):
        if row == ABSENT:
            continue
        weight = weights[place] * _flattened(unit * scales[row], flattens)
        for span in (0, 2):
            for start in range(spans[row, span], spans[row, span + 1], _TERMS):
                count = min(_TERMS, spans[row, span + 1] - start)
                for cell in range(count):  # in a loop of their own, the roots are taken several at a time
                    terms[cell] = weight * _flattened(values[np.uint64(2 * (start + cell))], flattens)
                for cell in range(count):
                    sums[_slot(keys, columns[np.uint64(2 * (start + cell))], mask)] += terms[cell]
    for place, item in enumerate(listed):
        features[place] = _asinh(scale * (sums[slots[place]] * _flattened(scales[item], flattens)))
        keys[slots[place]] = 0


@njit(forceinline=True)
def _flattened(value: float, flattens: bool) -> float:
    return np.copysign(np.sqrt(np.sqrt(abs(value))), value) if flattens else value


@njit(inline="always")
def _asinh(value: float) -> float:
    """It takes a fraction of the time of the library's."""
    return math.copysign(math.log(np.float32(abs(value) + math.sqrt(value * value + 1))), value)


@njit()
def _extend(
    items: Array, end: int, offered: Array, is_allowed: Array, scratch: Scratch, count: int, mask: np.uint64
) -> tuple[int, int]:
    """List the offered items that are neither listed nor excluded. Return the new end, and the slots in use.

    An empty `is_allowed` allows every item.
    """
    keys, _, states, touched = scratch[:4]
    for item in offered:
        if item != ABSENT and (not len(is_allowed) or is_allowed[item]):
            slot, count = _claim(keys, touched, count, item, mask)
            if not states[slot]:
                states[slot] = _LISTED
                items[end] = item
                end += 1
    return end, count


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
    keys, sums, states, touched = scratch[:4]
    for place in range(size):
        best_scores[0, place] = 0
        best_items[0, place] = ABSENT
    least = np.float32(1e-45)  # the smallest above 0
    for slot in touched[:count]:
        value = sums[slot, np.uint64(score)]
        if value < least:
            continue
        item = keys[slot] - 1
        if value == best_scores[0, 0] and item > best_items[0, 0]:
            continue
        if states[slot] == _EXCLUDED or (len(is_allowed) and not is_allowed[item]):
            continue
        if not len(is_wanted) or is_wanted[item]:
            replace_worst(best_scores, best_items, 0, size, value, np.int32(item))
            least = max(least, best_scores[0, 0])


@njit(error_model="numpy")
def _write_affinities(
    tables: Tables, own: Array, weights: Array, scratch: Scratch, items: Array, features: Array, first: int
) -> None:
    """Write the signed root of each item's mean cosine to the user's, for each column and weighting."""
    bounds = tables.attribute_bounds
    attributes, values = _flat(tables.attributes)
    keys = scratch.profile_keys
    profile = scratch.profile
    most = 0
    for item in own:
        most += bounds[item, -1] - bounds[item, 0]
    mask = _mask(4 * most, keys)
    touched = np.empty(most, np.uint32)
    count = np.int64(0)
    totals = np.zeros(WEIGHTINGS, np.float32)
    for row, item in enumerate(own):
        for weighting in range(WEIGHTINGS):
            totals[weighting] += abs(weights[row, weighting])
        for cell in range(np.uint64(bounds[item, 0]), np.uint64(bounds[item, -1])):
            slot, count = _claim(keys, touched, count, attributes[cell + cell], mask)
            for weighting in range(WEIGHTINGS):
                profile[slot, weighting] += weights[row, weighting] * values[cell + cell]
    for row, item in enumerate(items):
        for column in range(bounds.shape[1] - 1):
            # Three scalars stay in registers, where an array would be stored at every step.
            by_all = by_recent = by_last = np.float32(0)
            for cell in range(np.uint64(bounds[item, column]), np.uint64(bounds[item, column + 1])):
                slot = _slot(keys, attributes[cell + cell], mask)
                by_all += values[cell + cell] * profile[slot, 0]
                by_recent += values[cell + cell] * profile[slot, 1]
                by_last += values[cell + cell] * profile[slot, 2]
            products = by_all, by_recent, by_last
            for weighting in range(tables.weightings):
                mean = products[weighting] / max(totals[weighting], np.float32(1e-12))
                place = np.uint64(first + column * tables.weightings + weighting)
                features[row, place] = math.copysign(math.sqrt(abs(mean)), mean)
    for slot in touched[:count]:
        keys[slot] = 0
        for weighting in range(WEIGHTINGS):
            profile[slot, weighting] = 0


@njit(nogil=True, cache=True)
def copy_features(
    of_items: Array, width: int, of_users: Array, offsets: Array, items: Array, features: Array, first: int
) -> None:
    """From the column `first` on, write an item's first `width` features, its user's, and the item's rest."""
    between = of_users.shape[1]
    for user in range(len(of_users)):
        for row in range(offsets[user], offsets[user + 1]):
            own = of_items[items[row]]
            written = features[row, first:]
            for column in range(width):
                written[np.uint64(column)] = own[np.uint64(column)]
            for column in range(between):
                written[width + column] = of_users[user, column]
            for column in range(width, len(own)):
                written[between + column] = own[column]
