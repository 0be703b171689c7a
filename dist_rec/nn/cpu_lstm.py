"""The kernels of `kernels/lstm.py` as a function of torch's. Each distinct input row is projected only once.

Lanes alternate between the two directions. Each has its own sums, so no result depends on timing.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor, nn

from dist_rec.core.packing import Packed
from dist_rec.core.ragged import offsets_of
from dist_rec.kernels import lstm as kernels
from dist_rec.kernels.lanes import in_lanes, share_of
from dist_rec.kernels.simd import LANES
from dist_rec.kernels.tile_math import TILE, aligned, aligned_copy, aligned_zeros, as_array

_HEADROOM = 1.125  # of spare memory, so that it holds most later batches too
_HALVED = np.array([0.5, 0.5, 1, 0.5], np.float32)[:, None, None]  # the gates that are sigmoids


def lstm_states(lstm: nn.LSTM, rows: Tensor, layout: Packed, spare: list[Array]) -> Tensor:
    """`spare` keeps the largest array from step to step, since Linux takes long to hand out a new one."""
    size = lstm.hidden_size
    states = _Lstm.apply(layout, spare if torch.is_grad_enabled() else None, rows, *lstm.parameters())
    return states.unflatten(1, (2, -1))[..., :size].flatten(1) if size % LANES else states


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: Packed, spare: list[Array] | None, rows: Tensor, *weights: Tensor
    ) -> Tensor:
        """Without `spare`, nothing is saved for a gradient."""
        directions = _Direction(*weights[:4]), _Direction(*weights[4:])
        gates, size = directions[0].recurrent.shape
        count = len(layout.values)
        cells = _cells_of_lanes(layout, size)
        lanes = len(cells)
        inputs = np.ones((len(rows), rows.shape[1] + 1), np.float32)  # the last column meets the bias
        inputs[:, :-1] = as_array(rows)
        out = aligned(count, 2 * size)
        # The gradient overwrites `tables`, and needs one for each lane.
        kept_cells, kept_tables = (0, 2) if spare is None else (count, lanes)
        shapes = (2, kept_cells, kernels.SAVED * size), (kept_tables, len(rows), gates)
        sizes = [math.prod(shape) for shape in shapes]
        room = _room_for(sum(sizes), spare or [])
        saved, tables = map(np.reshape, np.split(room, np.cumsum(sizes)), shapes)

        def project(lane: int) -> None:
            part = share_of(len(inputs), lane // 2, lanes // 2)
            incoming = directions[lane % 2].incoming[:, : inputs.shape[1]]
            kernels.project(inputs[part], aligned_copy(incoming.T), tables[lane % 2, part])

        def run(lane: int) -> None:
            side = lane % 2
            recurrent = aligned_copy(directions[side].recurrent.T)
            scratch = aligned(TILE, gates + LANES), aligned(TILE, 2 * size + LANES)
            kernels.forward(cells[lane], recurrent, tables[side], saved[side], out, *scratch)

        _one_after_the_other(project, run, lanes)
        ctx.arrays = (directions, inputs, cells, saved, tables, room)
        ctx.spare = spare
        return torch.from_numpy(out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Gives up what was saved, so it can run only once."""
        directions, inputs, cells, saved, d_tables, room = ctx.arrays
        del ctx.arrays
        gates, size = directions[0].recurrent.shape
        lanes = len(cells)
        dim = inputs.shape[1] - 1
        d_out = as_array(grads[0])
        d_inputs = aligned(2, len(inputs), dim + -dim % LANES)
        d_incoming = aligned_zeros(lanes, dim + 1, gates)
        d_recurrent = aligned_zeros(lanes, gates, size)

        def run(lane: int) -> None:
            side = lane % 2
            d_tables[lane].fill(0)
            given = cells[lane], directions[side].recurrent, saved[side], d_out
            # A row is a cache line longer, so that the cells of a column do not evict each other.
            scratch = *aligned(2, TILE, gates + LANES), aligned(TILE, size), aligned(TILE, 2 * size + LANES)
            kernels.backward(*given, d_tables[lane], d_recurrent[lane], *scratch)

        def project(lane: int) -> None:
            side = lane % 2
            part = share_of(len(inputs), lane // 2, lanes // 2)
            d_table = d_tables[side, part]
            for other in range(side + 2, lanes, 2):
                d_table += d_tables[other, part]
            incoming = aligned_copy(directions[side].incoming[:, : d_inputs.shape[2]])
            kernels.project_backward(inputs[part], incoming, d_table, d_inputs[side, part], d_incoming[lane])

        _one_after_the_other(run, project, lanes)
        ctx.spare[:] = [room]
        gradients = [d_inputs[0, :, :dim] + d_inputs[1, :, :dim]]
        for side, direction in enumerate(directions):
            gradients += direction.gradients(d_incoming[side::2].sum(0).T, d_recurrent[side::2].sum(0))
        return None, None, *map(torch.from_numpy, gradients)


class _Direction:
    """A direction's weights as [gate, input], scaled and padded as the kernels expect.

    The bias follows the columns of `incoming`. Padding units have no weights, so their state stays 0.
    """

    def __init__(self, incoming: Tensor, recurrent: Tensor, bias: Tensor, other_bias: Tensor) -> None:
        self.units = units = recurrent.shape[1]
        dim = incoming.shape[1]
        size = units + -units % LANES
        self.incoming = aligned_zeros(4 * size, dim + LANES)
        self.recurrent = aligned_zeros(4 * size, size)
        parts = (
            (incoming, self.incoming[:, :dim]),
            (bias + other_bias, self.incoming[:, dim : dim + 1]),
            (recurrent, self.recurrent[:, :units]),
        )
        for weight, padded in parts:
            np.multiply(as_array(weight).reshape(4, units, -1), _HALVED, out=self._by_gate(padded))

    def gradients(self, d_incoming: Array, d_recurrent: Array) -> list[Array]:
        """Return those of torch's four weights."""
        parts = d_incoming[:, :-1], d_recurrent[:, : self.units], d_incoming[:, -1:]
        incoming, recurrent, bias = (
            np.multiply(self._by_gate(part), _HALVED, order="C").reshape(4 * self.units, -1) for part in parts
        )
        return [incoming, recurrent, bias.flatten(), bias.flatten()]

    def _by_gate(self, padded: Array) -> Array:
        return padded.reshape(4, -1, padded.shape[1])[:, : self.units]


def _cells_of_lanes(layout: Packed, size: int) -> list[kernels.Cells]:
    tiles = np.arange(0, layout.widths[0], TILE)
    pairs = max(1, min(len(tiles), torch.get_num_threads() // 2))
    starts = offsets_of(np.array(layout.widths))
    rows = layout.values.numpy()
    mirror = layout.mirror.numpy()
    directions = (rows, np.arange(len(rows)), 0), (rows[mirror], mirror, size)
    return [
        kernels.Cells(tiles[pair::pairs].copy(), starts, *direction)
        for pair in range(pairs)
        for direction in directions
    ]


def _one_after_the_other(first: Callable[[int], object], second: Callable[[int], object], lanes: int) -> None:
    """A lane that has its direction to itself need not wait for the other one in between."""
    if lanes == 2:
        in_lanes(lambda lane: [work(lane) for work in (first, second)], lanes)
    else:
        in_lanes(first, lanes)
        in_lanes(second, lanes)


def _room_for(floats: int, spare: list[Array]) -> Array:
    room = spare.pop() if spare else aligned(0)
    return room if len(room) >= floats else aligned(int(_HEADROOM * floats))
