"""The bidirectional LSTM and its gradient for a CPU, compiled by Numba.

A lane takes a tile of sequences in one direction through all their steps, so that the tile's gates stay in
cache between the matrix product and the activations. Lanes alternate between the directions. Arrays are
[direction, cell, ...], and the cells of direction 1 are those of the reversed sequences.

The gates are input, forget, candidate and output. All four are stored as a tanh: the caller halves the
inputs of the three sigmoids, and sigmoid x = (1 + tanh(x / 2)) / 2. It also pads the units to `LANES`.
"""

from typing import NamedTuple

import numpy as np
from numba import prange
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit
from dist_rec.kernels.simd import LANES, Floats, load, prefetch, store
from dist_rec.kernels.tile_math import KERNEL, PARALLEL, TILE, WIDE, multiply, tanh

SAVED = 5  # numbers for a unit of a cell: the gates, and the memory that they met


class Cells(NamedTuple):
    starts: Array  # each step's first cell
    rows: Array  # [direction, cell]: its row of the inputs
    places: Array  # [direction, cell]: its row of the output


@njit(**PARALLEL)
def forward(
    inputs: Array,
    incoming: Array,
    recurrent: Array,
    cells: Cells,
    projected: Array,
    saved: Array,
    out: Array,
    gates: Array,
    units: Array,
) -> None:
    """Fill `projected`, `out`, and `saved` unless that is empty.

    Each lane works in its own `gates`, [2, TILE, gate], and `units`, [3, TILE, unit].
    """
    for lane in prange(len(gates)):
        _project(np.int64(lane), len(gates), inputs, incoming, projected)
    for lane in prange(len(gates)):
        _forward(np.int64(lane), recurrent, cells, projected, saved, out, gates, units)


@njit(**PARALLEL)
def backward(
    inputs: Array,
    incoming_T: Array,
    recurrent_T: Array,
    cells: Cells,
    saved: Array,
    d_out: Array,
    d_projected: Array,
    d_inputs: Array,
    d_incoming: Array,
    d_recurrent: Array,
    gates: Array,
    units: Array,
) -> None:
    """Fill the gradients. `d_inputs` has a row for each direction, and the others for each lane.

    So no sum depends on timing.
    """
    for lane in prange(len(gates)):
        _backward(np.int64(lane), recurrent_T, cells, saved, d_out, d_projected, d_recurrent, gates, units)
    for lane in prange(len(gates)):
        _project_backward(np.int64(lane), inputs, incoming_T, d_projected, d_inputs, d_incoming)


@njit(**KERNEL)
def _project(lane: int, lanes: int, inputs: Array, incoming: Array, projected: Array) -> None:
    side = lane % 2
    for low in range(lane // 2 * TILE, len(inputs), lanes // 2 * TILE):
        high = low + TILE
        multiply(
            projected[side, low:high],
            inputs[low:high],
            incoming[side],
            False,
            projected[side, high : high + TILE],
        )


@njit(**KERNEL)
def _project_backward(
    lane: int, inputs: Array, incoming_T: Array, d_projected: Array, d_inputs: Array, d_incoming: Array
) -> None:
    side, lanes = lane % 2, len(d_projected)
    d_incoming[lane].fill(0)
    for low in range(lane // 2 * TILE, len(inputs), lanes // 2 * TILE):
        high = low + TILE
        d_tile, ahead = d_projected[side, low:high], d_projected[side, high : high + TILE]
        for other in range(side + 2, lanes, 2):
            part = d_projected[other, low:high]
            for row in range(len(d_tile)):
                for n in range(0, d_tile.shape[1], LANES):
                    store(d_tile, row, n, load(d_tile, row, n, LANES) + load(part, row, n, LANES))
        multiply(d_inputs[side, low:high], d_tile, incoming_T[side], False, ahead)
        multiply(d_incoming[lane], inputs[low:high].T, d_tile, True, ahead[:0])


@njit(**KERNEL)
def _forward(
    lane: int,
    recurrent: Array,
    cells: Cells,
    projected: Array,
    saved: Array,
    out: Array,
    gates: Array,
    units: Array,
) -> None:
    side, size, starts = lane % 2, recurrent.shape[1], cells.starts
    rows, places, table = cells.rows[side], cells.places[side], projected[side]
    gate, state, memory = gates[lane, 0], units[lane, 0], units[lane, 1]
    for first in range(lane // 2 * TILE, starts[1], len(gates) // 2 * TILE):
        gate.fill(0)
        memory.fill(0)
        for step in range(len(starts) - 1):
            low = starts[step] + first
            count = min(TILE, starts[step + 1] - low)
            if count <= 0:
                break
            kept = saved[side, low : low + count]
            if step:
                multiply(gate[:count], state[:count], recurrent[side], False, kept)
            activated = kept if len(kept) else gate
            for at in range(count):
                row, later = rows[low + at], rows[min(starts[step + 1] + first + at, len(rows) - 1)]
                for n in range(0, 4 * size, WIDE):
                    for line in range(0, WIDE, LANES):
                        prefetch(table, later, n + line)
                    store(activated, at, n, tanh(load(gate, at, n, WIDE) + load(table, row, n, WIDE)))
            for at in range(count):
                place, later = places[low + at], places[min(starts[step + 1] + first + at, len(rows) - 1)]
                for n in range(0, size, LANES):
                    prefetch(out, later, side * size + n)
                    admit, forget, candidate, emit = _gates(activated, at, n, size)
                    before = load(memory, at, n, LANES)
                    if len(kept):
                        store(kept, at, 4 * size + n, before)
                    after = _remembered(admit, forget, candidate, before)
                    hidden = (0.5 + 0.5 * emit) * tanh(after)
                    store(memory, at, n, after)
                    store(state, at, n, hidden)
                    store(out, place, side * size + n, hidden)


@njit(inline="always")
def _gates(activated: Array, at: int, n: int, size: int) -> tuple[Floats, Floats, Floats, Floats]:
    return (
        load(activated, at, n, LANES),
        load(activated, at, size + n, LANES),
        load(activated, at, 2 * size + n, LANES),
        load(activated, at, 3 * size + n, LANES),
    )


@njit(inline="always")
def _remembered(admit: Floats, forget: Floats, candidate: Floats, before: Floats) -> Floats:
    return 0.5 * ((admit * candidate + candidate) + (forget * before + before))


@njit(**KERNEL)
def _backward(
    lane: int,
    recurrent_T: Array,
    cells: Cells,
    saved: Array,
    d_out: Array,
    d_projected: Array,
    d_recurrent: Array,
    gates: Array,
    units: Array,
) -> None:
    """The states are worked out again, which is cheaper than fetching them."""
    side, size, starts = lane % 2, recurrent_T.shape[2], cells.starts
    rows, places, d_table = cells.rows[side], cells.places[side], d_projected[lane]
    state, d_state, d_memory = units[lane, 0], units[lane, 1], units[lane, 2]
    d_table.fill(0)
    d_recurrent[lane].fill(0)
    for first in range(lane // 2 * TILE, starts[1], len(gates) // 2 * TILE):
        d_state.fill(0)
        d_memory.fill(0)
        going_on = 0  # sequences that have a later step
        for step in range(len(starts) - 2, -1, -1):
            low, earlier = starts[step] + first, starts[max(0, step - 1)] + first
            count = min(TILE, starts[step + 1] - low)
            if count <= 0:
                continue
            kept, d_gate = saved[side, low : low + count], gates[lane, step % 2]
            for at in range(count):
                row, place = rows[low + at], places[low + at]
                earlier_row, earlier_place = rows[earlier + at], places[earlier + at]
                for n in range(0, size, LANES):
                    for part in range(4):
                        prefetch(d_table, earlier_row, part * size + n)
                    prefetch(d_out, earlier_place, side * size + n)
                    admit, forget, candidate, emit = _gates(kept, at, n, size)
                    before = load(kept, at, 4 * size + n, LANES)
                    squashed = tanh(_remembered(admit, forget, candidate, before))
                    store(state, at, n, (0.5 + 0.5 * emit) * squashed)

                    d_hidden = 0.5 * (
                        load(d_out, place, side * size + n, LANES) + load(d_state, at, n, LANES)
                    )
                    d_squashed = d_hidden * emit + d_hidden
                    d_half = 0.5 * (load(d_memory, at, n, LANES) + d_squashed * (1 - squashed * squashed))
                    store(d_memory, at, n, d_half * forget + d_half)
                    _pass_back(d_half * candidate, admit, d_gate, at, d_table, row, n)
                    _pass_back(d_half * before, forget, d_gate, at, d_table, row, size + n)
                    _pass_back(d_half * admit + d_half, candidate, d_gate, at, d_table, row, 2 * size + n)
                    _pass_back(d_hidden * squashed, emit, d_gate, at, d_table, row, 3 * size + n)
            ahead, d_later = saved[side, earlier : earlier + count], gates[lane, 1 - step % 2]
            multiply(d_recurrent[lane], state[:going_on].T, d_later[:going_on], True, ahead[: count // 2])
            if step:
                multiply(d_state[:count], d_gate[:count], recurrent_T[side], False, ahead[count // 2 :])
            going_on = count


@njit(inline="always")
def _pass_back(
    d_activated: Floats, activated: Floats, d_gate: Array, at: int, d_table: Array, row: int, column: int
) -> None:
    """Through a gate's tanh, to both of its terms."""
    slope = d_activated * (1 - activated * activated)
    store(d_gate, at, column, slope)
    store(d_table, row, column, load(d_table, row, column, LANES) + slope)
