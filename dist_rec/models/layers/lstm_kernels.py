"""The LSTM recurrence and its gradient for a CPU, compiled by Numba.

A thread takes a tile of sequences in one direction through all their steps, so that the tile's gates
stay in cache between the matrix product and the activations. Arrays are [direction, cell, ...], and the
cells of direction 1 are those of the reversed sequences. `starts` is each step's first cell.

The gates are input, forget, candidate and output. All four are stored as a tanh, in one loop: the caller
halves the inputs of the three sigmoids, and sigmoid x = (1 + tanh(x / 2)) / 2.
"""

import numpy as np
from numba import prange
from numpy import float32 as f32
from numpy import ndarray as Array

from dist_rec.compiled import FAST_MATH, njit

_TILE = 128
_ONE, _HALF, _SATURATED = f32(1), f32(0.5), f32(9)


@njit(inline="always", **FAST_MATH)
def _tanh(x: f32) -> f32:
    """Lambert's continued fraction at x / 2, doubled. It is good to 3e-7 and, unlike libm's, vectorises."""
    x = _HALF * (-_SATURATED if x < -_SATURATED else _SATURATED if x > _SATURATED else x)
    s = x * x
    odd = x * (f32(34459425) + s * (f32(4729725) + s * (f32(135135) + s * (f32(990) + s))))
    even = f32(34459425) + s * (f32(16216200) + s * (f32(945945) + s * (f32(13860) + s * f32(45))))
    return f32(2) * odd * even / (even * even + odd * odd)


@njit(inline="always", **FAST_MATH)
def _quarters(gate: Array, size: int) -> tuple[Array, Array, Array, Array]:
    return gate[:size], gate[size : 2 * size], gate[2 * size : 3 * size], gate[3 * size :]


@njit(**FAST_MATH)
def _cell(gate: Array, projected: Array, before: Array, cell: Array, state: Array, out: Array) -> None:
    size = len(cell)
    for n in range(4 * size):
        gate[n] = _tanh(gate[n] + projected[n])
    admit, forget, candidate, emit = _quarters(gate, size)
    for n in range(size):
        cell[n] = _HALF * ((_ONE + admit[n]) * candidate[n] + (_ONE + forget[n]) * before[n])
    for n in range(size):
        out[n] = state[n] = _HALF * (_ONE + emit[n]) * _tanh(cell[n])


@njit(**FAST_MATH)
def _cell_gradient(
    gate: Array, before: Array, cell: Array, d_out: Array, d_state: Array, d_cell: Array, d_gate: Array
) -> None:
    """`d_state` and `d_cell` come from the next step; `d_cell` is left as the previous step needs it."""
    size = len(cell)
    admit, forget, candidate, emit = _quarters(gate, size)
    d_admit, d_forget, d_candidate, d_emit = _quarters(d_gate, size)
    for n in range(size):
        squashed, d_hidden = _tanh(cell[n]), _HALF * (d_out[n] + d_state[n])
        d_emit[n] = d_hidden * squashed
        d_cell[n] = _HALF * (d_cell[n] + d_hidden * (_ONE + emit[n]) * (_ONE - squashed * squashed))
    for n in range(size):
        d_admit[n], d_forget[n] = d_cell[n] * candidate[n], d_cell[n] * before[n]
    for n in range(size):
        d_candidate[n] = d_cell[n] * (_ONE + admit[n])
        d_cell[n] *= _ONE + forget[n]
    for n in range(4 * size):
        d_gate[n] *= _ONE - gate[n] * gate[n]


@njit(**FAST_MATH)
def _add(total: Array, part: Array) -> None:
    for n in range(len(total)):
        total[n] += part[n]


@njit(parallel=True, **FAST_MATH)
def forward(
    projected: Array,
    recurrent: Array,
    layout: tuple[Array, ...],
    saved: tuple[Array, ...],
    out: Array,
    lanes: int,
) -> None:
    """Fill `saved` and `out`, which is [cell, direction, unit]. Lanes alternate between the directions."""
    (values, mirror, starts), (gates, cells, hidden) = layout, saved
    zeros = np.zeros(recurrent.shape[1], f32)
    for lane in prange(lanes):
        side = np.int64(lane) % 2
        gate, cell, state = gates[side], cells[side], hidden[side]
        for first in range(np.int64(lane) // 2 * _TILE, starts[1], lanes // 2 * _TILE):
            for step in range(len(starts) - 1):
                low, last = starts[step] + first, starts[step - 1] + first
                count = min(_TILE, starts[step + 1] - low)
                if count <= 0:
                    break
                if step:
                    np.dot(state[last : last + count], recurrent[side], gate[low : low + count])
                else:
                    gate[low : low + count].fill(0)
                for row in range(count):
                    at, before = low + row, cell[last + row] if step else zeros
                    place = mirror[at] if side else at
                    _cell(
                        gate[at],
                        projected[side, values[place]],
                        before,
                        cell[at],
                        state[at],
                        out[place, side],
                    )


@njit(parallel=True, **FAST_MATH)
def backward(
    recurrent: Array,
    layout: tuple[Array, ...],
    saved: tuple[Array, ...],
    d_out: Array,
    d_projected: Array,
    d_recurrent: Array,
) -> None:
    """Add to the two gradients. Each lane has a row of its own in them, so no sum depends on timing."""
    (values, mirror, starts), (gates, cells, hidden) = layout, saved
    lanes, size = len(d_recurrent), recurrent.shape[1]
    zeros = np.zeros(size, f32)
    for lane in prange(lanes):
        side = np.int64(lane) % 2
        gate, cell, transposed = gates[side], cells[side], np.ascontiguousarray(recurrent[side].T)
        d_gate, product = np.empty((_TILE, 4 * size), f32), np.empty((size, 4 * size), f32)
        for first in range(np.int64(lane) // 2 * _TILE, starts[1], lanes // 2 * _TILE):
            d_state, d_cell = np.zeros((_TILE, size), f32), np.zeros((_TILE, size), f32)
            for step in range(len(starts) - 2, -1, -1):
                low, last = starts[step] + first, starts[step - 1] + first
                count = min(_TILE, starts[step + 1] - low)
                for row in range(count):
                    at, before = low + row, cell[last + row] if step else zeros
                    place = mirror[at] if side else at
                    _cell_gradient(
                        gate[at], before, cell[at], d_out[place, side], d_state[row], d_cell[row], d_gate[row]
                    )
                    _add(d_projected[lane, values[place]], d_gate[row])
                if step and count > 0:
                    np.dot(d_gate[:count], transposed, d_state[:count])
                    np.dot(hidden[side, last : last + count].T, d_gate[:count], product)
                    _add(d_recurrent[lane].reshape(-1), product.reshape(-1))
