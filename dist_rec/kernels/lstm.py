"""One direction of an LSTM and its gradient for a CPU, compiled by Numba.

A tile of sequences goes through all its steps, so that its gates stay in cache between the matrix product
and the activations.

The gates are input, forget, candidate and output. All four are stored as a tanh: the caller halves the
inputs of the three sigmoids, and sigmoid x = (1 + tanh(x / 2)) / 2. It also pads the units to `LANES`.
"""

from typing import NamedTuple

from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit
from dist_rec.kernels.products import multiply
from dist_rec.kernels.simd import LANES, Floats, load, prefetch, store
from dist_rec.kernels.tile_math import INLINED, KERNEL, TILE, add_to, clear, tanh

SAVED = 5  # numbers for a unit of a cell: the gates, and the memory that they met


class Cells(NamedTuple):
    """A lane's part of the work. In the reverse direction, the cells are those of the reversed sequences."""

    tiles: Array  # the first sequence of each of its tiles
    starts: Array  # each step's first cell
    rows: Array  # each cell's row of the inputs
    places: Array  # each cell's row of the output
    column: int  # where this direction begins in a row of the output


@njit(**KERNEL)
def project(inputs: Array, incoming: Array, table: Array) -> None:
    for low in range(0, len(inputs), TILE):
        high = low + TILE
        multiply(table[low:high], inputs[low:high], incoming, False, table[high : high + TILE])


@njit(**KERNEL)
def project_backward(
    inputs: Array, incoming_T: Array, d_table: Array, d_inputs: Array, d_incoming: Array
) -> None:
    """Fill `d_inputs`, and add to `d_incoming`."""
    for low in range(0, len(inputs), TILE):
        high = low + TILE
        d_tile = d_table[low:high]
        multiply(d_inputs[low:high], d_tile, incoming_T, False, d_table[high : high + TILE])
        multiply(d_incoming, inputs[low:high].T, d_tile, True, d_inputs[high : high + TILE])


@njit(**KERNEL)
def forward(
    cells: Cells, recurrent: Array, table: Array, saved: Array, out: Array, gates: Array, units: Array
) -> None:
    """Fill `out`, and `saved` unless that is empty. It works in `gates` and `units`, a tile of rows each."""
    tiles, starts, rows, places, column = cells
    size = len(recurrent)
    for tile in range(len(tiles)):
        clear(gates)
        clear(units)  # the state, and then the memory
        for step in range(len(starts) - 1):
            low = starts[step] + tiles[tile]
            count = min(TILE, starts[step + 1] - low)
            if count <= 0:
                break
            next_low = min(starts[step + 1] + tiles[tile], len(rows) - count)
            kept = saved[low : low + count]
            if step:
                multiply(gates[:count], units, recurrent, False, kept)
            activated = kept if len(kept) else gates
            for at in range(count):
                row = rows[low + at]
                next_row = rows[next_low + at]
                for n in range(0, 4 * size, LANES):
                    prefetch(table, next_row, n)
                    store(activated, at, n, tanh(load(gates, at, n, LANES) + load(table, row, n, LANES)))
            for at in range(count):
                place = places[low + at]
                next_place = places[next_low + at]
                for n in range(0, size, LANES):
                    prefetch(out, next_place, column + n)
                    admit, forget, candidate, emit = _gates(activated, at, n, size)
                    before = load(units, at, size + n, LANES)
                    if len(kept):
                        store(kept, at, 4 * size + n, before)
                    after = _remembered(admit, forget, candidate, before)
                    hidden = (0.5 + 0.5 * emit) * tanh(after)
                    store(units, at, n, hidden)
                    store(units, at, size + n, after)
                    store(out, place, column + n, hidden)


@njit(**INLINED)
def _gates(activated: Array, at: int, n: int, size: int) -> tuple[Floats, Floats, Floats, Floats]:
    return (
        load(activated, at, n, LANES),
        load(activated, at, size + n, LANES),
        load(activated, at, 2 * size + n, LANES),
        load(activated, at, 3 * size + n, LANES),
    )


@njit(**INLINED)
def _remembered(admit: Floats, forget: Floats, candidate: Floats, before: Floats) -> Floats:
    return 0.5 * ((admit * candidate + candidate) + (forget * before + before))


@njit(**KERNEL)
def backward(
    cells: Cells,
    recurrent_T: Array,
    saved: Array,
    d_out: Array,
    d_table: Array,
    d_recurrent_T: Array,
    d_gates: Array,
    d_later_gates: Array,
    states: Array,
    d_units: Array,
) -> None:
    """Add to `d_table` and `d_recurrent_T`. It works in the last four, a tile of rows each.

    The states are worked out again, which is cheaper than fetching them.
    """
    tiles, starts, rows, places, column = cells
    size = recurrent_T.shape[1]
    for tile in range(len(tiles)):
        clear(d_units)
        going_on = 0  # sequences that have a later step
        for step in range(len(starts) - 2, -1, -1):
            low = starts[step] + tiles[tile]
            count = min(TILE, starts[step + 1] - low)
            if count <= 0:
                continue
            earlier = starts[max(0, step - 1)] + tiles[tile]
            for at in range(count):
                row = rows[low + at]
                place = places[low + at]
                earlier_row = rows[earlier + at]
                earlier_place = places[earlier + at]
                for n in range(0, size, LANES):
                    for part in range(4):
                        prefetch(d_table, earlier_row, part * size + n)
                    prefetch(d_out, earlier_place, column + n)
                    admit, forget, candidate, emit = _gates(saved, low + at, n, size)
                    before = load(saved, low + at, 4 * size + n, LANES)
                    squashed = tanh(_remembered(admit, forget, candidate, before))
                    store(states, at, n, (0.5 + 0.5 * emit) * squashed)

                    d_hidden = 0.5 * (load(d_out, place, column + n, LANES) + load(d_units, at, n, LANES))
                    d_squashed = d_hidden * emit + d_hidden
                    d_memory = load(d_units, at, size + n, LANES) + d_squashed * (1 - squashed * squashed)
                    d_half = 0.5 * d_memory
                    store(d_units, at, size + n, d_half * forget + d_half)
                    _pass_back(d_half * candidate, admit, d_gates, at, d_table, row, n)
                    _pass_back(d_half * before, forget, d_gates, at, d_table, row, size + n)
                    _pass_back(d_half * admit + d_half, candidate, d_gates, at, d_table, row, 2 * size + n)
                    _pass_back(d_hidden * squashed, emit, d_gates, at, d_table, row, 3 * size + n)
            middle = earlier + count // 2  # each product fetches half of the earlier step
            multiply(d_recurrent_T, d_later_gates.T, states[:going_on], True, saved[earlier:middle])
            if step:
                multiply(d_units[:count], d_gates, recurrent_T, False, saved[middle : earlier + count])
            d_gates, d_later_gates = d_later_gates, d_gates
            going_on = count


@njit(**INLINED)
def _pass_back(
    d_activated: Floats, activated: Floats, d_gates: Array, at: int, d_table: Array, row: int, column: int
) -> None:
    """Through a gate's tanh, to both of its terms."""
    slope = d_activated * (1 - activated * activated)
    store(d_gates, at, column, slope)
    add_to(d_table, row, column, slope)
