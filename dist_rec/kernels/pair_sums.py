"""Summing and pruning the rows of an item-to-item table, and correcting those of a stored one.

A cell is two int32: its column, and the bits of its float32 value.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels import top_k
from dist_rec.kernels.compiled import njit
from dist_rec.kernels.top_k import replace_worst

APART = 255  # the step between rows that make no pair
_WEEK = 7 * 86_400
_TRACE = 1e-300  # it keeps a sum that has been touched from being 0
_ROUNDING = 1e-5  # so small a share of a value is all that taking it away again may leave


class Log(NamedTuple):
    """Rows that make pairs with those around them. Each has its distance from the row before it."""

    items: Array
    weights: Array
    steps: Array  # in baskets. The first is `APART`
    gaps: Array  # in seconds; it may be empty if all steps are 0 or `APART`
    signs: Array  # -1 for a row whose pairs are taken away; it may be empty if none are


@njit(nogil=True, cache=True)
def find_places(items: Array, first: int, offsets: Array) -> Array:
    """Return where `items` has each item from `first` on. `offsets` say where each one's places begin."""
    places = np.empty(offsets[-1], np.int64)
    ends = offsets[:-1].copy()
    for place in range(len(items)):
        row = np.uint64(items[place] - first)  # a lower item becomes a very high one
        if row < np.uint64(len(ends)):
            places[ends[row]] = place
            ends[row] += 1
    return places


@njit(nogil=True, cache=True, includes=[top_k.__file__], error_model="numpy")
def sum_pairs(
    log: Log, places: Array, offsets: Array, strengths: Array, scales: Array, kept: int, cells: Array
) -> Array:
    """Write a row of `cells` for each list of an item's `places` in the log, and return the rows' lengths.

    `strengths` go by the baskets from the item to the other, with 0 in the middle. A row has its `kept`
    largest sums, when each is multiplied by its column's entry in `scales`.
    """
    items, weights, steps, gaps, signs = log
    reach = len(strengths) // 2
    bits = cells.view(np.float32)
    sums = np.zeros(len(scales))
    touched = np.empty(len(scales) + 1, np.int32)
    values = np.empty(len(scales), np.float32)
    lengths = np.zeros(len(offsets) - 1, np.int64)
    end = 0
    for row in range(len(lengths)):
        if offsets[row] == offsets[row + 1]:
            continue
        count = 0
        least = 0.0
        for place in places[offsets[row] : offsets[row + 1]]:
            own = np.float64(weights[place])
            if len(signs):
                own *= signs[place]
                least = max(least, _ROUNDING * own * own)
            for direction in (1, -1):
                distance = 0
                seconds = 0.0
                factor = own * strengths[reach]
                edge = place + (direction > 0)  # the row whose step is crossed next
                while edge < len(items):
                    if steps[np.uint64(edge)]:
                        distance += int(steps[edge])
                        if distance > reach:
                            break
                        seconds += gaps[edge]
                        nearness = 0.3 + 0.7 * math.exp(-abs(seconds) / _WEEK)
                        factor = own * strengths[reach + direction * distance] * nearness
                    other = np.uint64(edge - (direction < 0))
                    column = np.uint32(items[other])
                    touched[np.uint64(count)] = column
                    count += sums[column] == 0
                    sums[column] = sums[column] + factor * weights[other] + _TRACE
                    edge += direction
        item = items[places[offsets[row]]]
        found = 0
        for column in touched[:count]:
            value = np.float32(sums[column])
            sums[column] = 0
            if column != item and (abs(value) if len(signs) else value) > least:
                touched[found] = column
                values[found] = value
                found += 1
        _prune(touched[:found], values[:found], scales, kept)
        for place in range(found):
            if values[place] != 0:
                cells[end, 0] = touched[place]
                bits[end, 1] = values[place]
                end += 1
                lengths[row] += 1
    return lengths


@njit()
def _prune(columns: Array, values: Array, scales: Array, kept: int) -> None:
    """Set all but the `kept` largest scaled values to 0. Of equal ones, the lowest columns stay."""
    if len(columns) <= kept:
        return
    # An update adds few cells to a full row, and then a heap of the weakest is the smaller one.
    sign = 1 if 2 * kept < len(columns) else -1
    size = kept if sign > 0 else len(columns) - kept
    best = np.full((1, size), -np.inf, np.float32)
    found = np.zeros((1, size), np.int32)
    for place in range(len(columns) - 1, -1, -1):  # a sorted group's lowest columns come last, and win ties
        column = columns[place]
        score = np.float32(sign) * (values[place] * scales[column])
        if score > best[0, 0] or (score == best[0, 0] and sign * column < found[0, 0]):
            replace_worst(best, found, 0, size, score, np.int32(sign * column))
    for place, column in enumerate(columns):
        score = np.float32(sign) * (values[place] * scales[column])
        is_in_heap = score > best[0, 0] or (score == best[0, 0] and sign * column <= found[0, 0])
        if is_in_heap != (sign > 0):
            values[place] = 0


@njit(nogil=True, cache=True, includes=[top_k.__file__], error_model="numpy")
def correct_rows(
    stored: Array,
    spans: Array,
    added: Array,
    offsets: Array,
    row_scales: Array,
    scales: Array,
    kept: int,
    cells: Array,
    out_sums: Array,
    in_sums: Array,
) -> Array:
    """Add a list of the `added` cells to each row that `spans` has of the `stored` ones, and prune it again.

    It writes to `cells` all the corrections that the row then needs: for each column that differs from the
    row's own cells, the old value negated and the new value. If that is no shorter, it writes the whole row.
    It returns, for each row, the cells written, or -1 if nothing has changed, and whether they are the whole.
    `out_sums` become the rows' scaled sums, and the changes are added to the columns' `in_sums`.
    """
    stored_bits = stored.view(np.float32)
    added_bits = added.view(np.float32)
    bits = cells.view(np.float32)
    slots = np.zeros(len(scales), np.int32)  # each column's place in the row, from 1
    written = np.zeros((len(spans), 2), np.int64)
    end = 0
    for row in range(len(spans)):
        bounds = (
            (spans[row, 0], spans[row, 1]),
            (spans[row, 2], spans[row, 3]),
            (offsets[row], offsets[row + 1]),
        )
        most = 0
        for start, stop in bounds:
            most += stop - start
        columns = np.empty(most, np.int32)
        layers = np.zeros((most, 3))
        count = 0
        for layer in range(3):
            for cell in range(bounds[layer][0], bounds[layer][1]):
                column = added[cell, 0] if layer == 2 else stored[cell, 0]
                if not slots[column]:
                    columns[count] = column
                    count += 1
                    slots[column] = count
                layers[slots[column] - 1, layer] += (
                    added_bits[cell, 1] if layer == 2 else stored_bits[cell, 1]
                )
        values = np.zeros(count, np.float32)
        for place in range(count):
            slots[columns[place]] = 0
            present = layers[place, 0] + layers[place, 1]
            if present + layers[place, 2] > _ROUNDING * present:
                values[place] = present + layers[place, 2]
        _prune(columns[:count], values, scales, kept)

        whole = 0
        corrections = 0
        has_changed = False
        for place in range(count):
            value = values[place]
            change = value - np.float32(layers[place, 0] + layers[place, 1])
            if change != 0:
                has_changed = True
                in_sums[columns[place]] += row_scales[row] * change
            if value != 0:
                whole += 1
                out_sums[row] += value * scales[columns[place]]
            if value != layers[place, 0]:
                corrections += int(value != 0) + int(layers[place, 0] != 0)
        if not has_changed:
            written[row, 0] = -1
            continue
        is_whole = whole <= corrections
        written[row, 0] = min(whole, corrections)
        written[row, 1] = is_whole
        for place in range(count):
            own = np.float32(0 if is_whole else layers[place, 0])
            for value in (-own, values[place]):
                if value != 0 and values[place] != own:
                    cells[end, 0] = columns[place]
                    bits[end, 1] = value
                    end += 1
    return written
