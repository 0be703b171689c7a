"""The parts of `tafa_next`'s user vectors, straight from its tables. `TwoTowerNetwork.queries` is their twin.

Each user is computed alone, so a vector has the same bits in any batch. A table holds float32, or the bits of
bfloat16 as int16. One that a model lacks has no column, and a mask that it lacks is empty.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "cache": True,
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
}
_SHORTEST = 1e-2  # as in `unit`
_NORM_EPSILON = 1e-5
_MINUTES, _EVENT, _SIGN, _VERDICTS = 1, 2, 3, 4  # columns of `details`


class SetTables(NamedTuple):
    """What encodes a user's set of items. A projection is [inputs, outputs]."""

    free: Array
    has_rows: Array  # which items' `free` rows count
    text: Array
    catalogue: Array
    projections: Array  # those of the items' text, of their catalogue entries, and of the user's text
    neighbours: Array


class SequenceTables(NamedTuple):
    """The transformer. A layer is [inputs + 1, outputs], with its bias last. A norm is [2, width]."""

    free: Array
    has_rows: Array
    catalogue: Array
    from_catalogue: Array
    events: Array
    verdicts: Array
    gaps: Array
    by_rows: Array
    by_time: Array
    norms: Array  # before the attention, before the feed-forward layers, and last
    queries: Array
    keys: Array  # [heads, a head's width, width]
    values: Array  # a layer for each head
    attended: Array
    widened: Array
    narrowed: Array


def _number(cell: Any) -> Any:
    return (np.int32(cell) << 16).view(np.float32) if isinstance(cell, np.int16) else cell


@overload(_number, strict=False)
def _compiled_number(cell: Any) -> Any:
    if cell == types.int16:
        return lambda cell: np.int32(np.int32(cell) << 16).view(np.float32)
    return lambda cell: cell


@njit(**_OPTIONS)
def _add(total: Array, weight: np.float32, row: Array) -> None:
    for column in range(len(row)):
        total[column] += weight * _number(row[column])


@njit(**_OPTIONS)
def _add_product(total: Array, vector: Array, matrix: Array) -> None:
    """Add `vector @ matrix[: len(vector)]`. Four rows at a time spare most of the stores."""
    whole = len(vector) // 4 * 4
    for row in range(0, whole, 4):
        a = _number(vector[row])
        b = _number(vector[row + 1])
        c = _number(vector[row + 2])
        d = _number(vector[row + 3])
        for column in range(len(total)):
            total[column] += (a * matrix[row, column] + b * matrix[row + 1, column]) + (
                c * matrix[row + 2, column] + d * matrix[row + 3, column]
            )
    for row in range(whole, len(vector)):
        _add(total, _number(vector[row]), matrix[row])


@njit(**_OPTIONS)
def _dot(left: Array, right: Array) -> np.float32:
    total = np.float32(0)
    for column in range(len(left)):
        total += left[column] * right[column]
    return total


@njit(**_OPTIONS)
def _add_unit(total: Array, weight: float, vector: Array) -> None:
    _add(total, np.float32(weight / max(np.sqrt(_dot(vector, vector)), _SHORTEST)), vector)


@njit(**_OPTIONS)
def encode_sets(
    tables: SetTables,
    items: Array,
    offsets: Array,
    weights: Array,
    text_sums: Array,
    temperature: float,
    starts: Array,
    vectors: Array,
) -> None:
    """Add all parts but `sequence` to `vectors`. `starts` are the columns of `neighbours`, `text`, biases."""
    texts = tables.text.shape[1]
    contents = texts + tables.catalogue.shape[1]
    summed = np.empty(tables.free.shape[1], np.float32)
    content = np.empty(len(tables.projections), np.float32)
    near = np.empty(tables.neighbours.shape[1], np.float32)
    for user in range(len(vectors)):
        summed[:] = 0
        content[:] = 0
        near[:] = 0
        for row in range(offsets[user], offsets[user + 1]):
            item = items[row]
            if not 0 <= item < len(tables.free):
                raise IndexError("a user has an item that the model lacks")
            if not weights[row]:
                continue
            if not len(tables.has_rows) or tables.has_rows[item]:
                _add(summed, weights[row], tables.free[item])
            _add(content, weights[row], tables.text[item])
            _add(content[texts:], weights[row], tables.catalogue[item])
            _add(near, weights[row], tables.neighbours[item])
        # The projections are linear, so each is applied once, to the sum.
        _add(content[contents:], np.float32(1), text_sums[user])
        has_text = _dot(text_sums[user], text_sums[user]) != 0
        _add_product(summed, content if has_text else content[:contents], tables.projections)
        vector = vectors[user]
        _add_unit(vector, 1 / temperature, summed)
        _add(vector[starts[0] :], np.float32(1 / max(_dot(near, near) ** 0.25, 1e-12)), near)
        if starts[1] < starts[2]:
            _add_unit(vector[starts[1] :], 1.0, text_sums[user])
        vector[starts[2] :] = 1


@njit(**_OPTIONS)
def are_finite(vectors: Array) -> bool:
    cells = vectors.ravel()
    return _dot(cells, cells) < np.inf


@njit(nogil=True, cache=True)
def _span(minutes: np.float32, spans: int) -> int:
    return min(int(np.log2(max(minutes, np.float32(0)) + np.float32(1))), spans - 1)


@njit(**_OPTIONS)
def _normalise(centred: Array, vector: Array, norm: Array) -> None:
    """Write the layer norm of `vector` to `centred`."""
    total = np.float32(0)
    for column in range(len(vector)):
        total += vector[column]
    mean = np.float32(total / len(vector))
    for column in range(len(vector)):
        centred[column] = vector[column] - mean
    scale = np.float32(1 / np.sqrt(_dot(centred, centred) / len(vector) + _NORM_EPSILON))
    for column in range(len(vector)):
        centred[column] = centred[column] * scale * norm[0, column] + norm[1, column]


@njit(**_OPTIONS)
def _layer(vector: Array, layer: Array) -> Array:
    result = np.zeros(layer.shape[1], np.float32)
    _add(result, np.float32(1), layer[-1])
    _add_product(result, vector, layer)
    return result


@njit(**_OPTIONS)
def _latest_baskets(
    tables: SequenceTables, items: Array, details: Array, baskets: Array
) -> tuple[Array, Array]:
    """Return the inputs and the minutes of one user's window of baskets, the latest first."""
    window = len(tables.by_rows)
    width = tables.free.shape[1]
    tokens = np.zeros((window, width), np.float32)
    minutes = np.zeros(window + 1, np.float32)  # the basket before the window sets the last gap
    vector = np.empty(width, np.float32)
    count = 0
    stop = len(items)
    while stop and count <= window:
        start = stop - 1
        while start and baskets[start - 1] == baskets[start]:
            start -= 1
        share = np.float32(1 / np.sqrt(stop - start))
        for row in range(start, stop):
            minutes[count] += details[row, _MINUTES]
            if count == window:
                continue
            if not 0 <= details[row, _EVENT] < len(tables.events):
                raise IndexError("a user has an event that the model lacks")
            vector[:] = 0
            if not len(tables.has_rows) or tables.has_rows[items[row]]:
                _add(vector, np.float32(1), tables.free[items[row]])
            _add_product(vector, tables.catalogue[items[row]], tables.from_catalogue)
            _add_unit(tokens[count], share * details[row, _SIGN] * np.sqrt(width), vector)
            _add(tokens[count], share, tables.events[int(details[row, _EVENT])])
            for verdict in range(len(tables.verdicts)):
                _add(tokens[count], share * details[row, _VERDICTS + verdict], tables.verdicts[verdict])
        minutes[count] /= np.float32(stop - start)
        count += 1
        stop = start
    spans = len(tables.by_time)
    for place in range(min(count, window)):
        gap = _span(minutes[place + 1] - minutes[place], spans) if place + 1 < count else spans
        _add(tokens[place], np.float32(1), tables.gaps[gap])
    return tokens[: min(count, window)], minutes


@njit(**_OPTIONS)
def _attended(tables: SequenceTables, tokens: Array, minutes: Array) -> Array:
    """As in `CausalBlock.latest`, the keys' weights go on the query and the values' on the weighted sum."""
    heads, head_width, width = tables.keys.shape
    normed = np.empty(tokens.shape, np.float32)
    for place in range(len(tokens)):
        _normalise(normed[place], tokens[place], tables.norms[0])
    queries = _layer(normed[0], tables.queries)
    attended = np.zeros(width, np.float32)
    logits = np.empty(len(tokens), np.float32)
    for head in range(heads):
        asked = np.zeros(width, np.float32)
        _add_product(asked, queries[head * head_width : (head + 1) * head_width], tables.keys[head])
        highest = np.float32(-np.inf)
        for place in range(len(tokens)):
            span = _span(minutes[place] - minutes[0], len(tables.by_time))
            bias = tables.by_time[span, head] + tables.by_rows[place, head]
            logits[place] = _dot(asked, normed[place]) / np.sqrt(head_width) + bias
            highest = max(highest, logits[place])
        total = np.float32(0)
        for place in range(len(tokens)):
            logits[place] = np.exp(logits[place] - highest)
            total += logits[place]
        pooled = np.zeros(width, np.float32)
        for place in range(len(tokens)):
            _add(pooled, logits[place] / total, normed[place])
        _add(attended[head * head_width :], np.float32(1), _layer(pooled, tables.values[head]))
    return _layer(attended, tables.attended)


@njit(**_OPTIONS)
def encode_sequences(
    tables: SequenceTables,
    items: Array,
    offsets: Array,
    details: Array,
    baskets: Array,
    temperature: float,
    start: int,
    vectors: Array,
) -> None:
    """Add the `sequence` part to `vectors`, from column `start`. `encode_sets` must have checked `items`."""
    normed = np.empty(tables.free.shape[1], np.float32)
    for user in range(len(vectors)):
        rows = slice(offsets[user], offsets[user + 1])
        tokens, minutes = _latest_baskets(tables, items[rows], details[rows], baskets[rows])
        if not len(tokens):
            continue
        state = _attended(tables, tokens, minutes)
        _add(state, np.float32(1), tokens[0])
        _normalise(normed, state, tables.norms[1])
        hidden = _layer(normed, tables.widened)
        for column in range(len(hidden)):
            if hidden[column] < 0:
                hidden[column] = 0
        _add(state, np.float32(1), _layer(hidden, tables.narrowed))
        _normalise(normed, state, tables.norms[2])
        _add_unit(vectors[user][start:], 1 / temperature, normed)
