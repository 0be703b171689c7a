"""`lstm_kernels` as a function of torch's. Each distinct input row is projected only once."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.core.packing import Packed
from dist_rec.core.ragged import offsets_of
from dist_rec.kernels import lstm as lstm_kernels
from dist_rec.kernels.compiled import parallel_lanes
from dist_rec.kernels.simd import LANES
from dist_rec.kernels.tile_math import TILE, aligned, as_array

_HEADROOM = 1.125  # of spare memory, so that it holds most later batches too


def lstm_states(lstm: nn.LSTM, rows: Tensor, layout: Packed, spare: list[np.ndarray]) -> Tensor:
    """`spare` keeps the largest array from step to step, since Linux takes long to hand out a new one."""
    size = lstm.hidden_size
    padding = -size % LANES  # units without weights, whose state stays 0
    halved = torch.tensor([0.5, 0.5, 1.0, 0.5])[:, None, None]

    def both(name: str) -> Tensor:
        """[direction, gate, input], scaled and padded as the kernels expect."""
        pair = torch.stack([getattr(lstm, f"{name}_l0"), getattr(lstm, f"{name}_l0_reverse")])
        return _padded(pair.view(2, 4, size, -1) * halved, 0, padding).flatten(1, 2)

    incoming = torch.cat([both("weight_ih"), both("bias_ih") + both("bias_hh")], 2)
    recurrent = _padded(both("weight_hh"), padding)
    states = _Lstm.apply(rows, incoming, recurrent, layout, spare if torch.is_grad_enabled() else None)
    return states.unflatten(1, (2, -1))[..., :size].flatten(1) if padding else states


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, incoming: Tensor, recurrent: Tensor, layout: Packed, spare: list | None
    ) -> Tensor:
        """The last column of `incoming` is the bias. Without `spare`, nothing is saved for a gradient."""
        count, (_, gates, size) = len(layout.values), recurrent.shape
        places = np.stack([np.arange(count), layout.mirror.numpy()])
        cells = lstm_kernels.Cells(
            offsets_of(np.array(layout.widths)), layout.values.numpy().take(places), places
        )
        inputs = F.pad(rows.detach(), (0, 1), value=1.0).contiguous().numpy()
        lanes, out = parallel_lanes(), aligned(count, 2 * size)
        # The gradient overwrites `projected`, and needs a row of it for each lane.
        kept_cells, tables = (0, 2) if spare is None else (count, lanes)
        shapes = (2, kept_cells, lstm_kernels.SAVED * size), (tables, len(rows), gates)
        sizes = [math.prod(shape) for shape in shapes]
        room = _room_for(sum(sizes), spare or [])
        saved, projected = map(np.reshape, np.split(room, np.cumsum(sizes)), shapes)
        weights = as_array(incoming.mT), as_array(recurrent.mT)
        lstm_kernels.forward(inputs, *weights, cells, projected, saved, out, *_scratch(lanes, size))
        ctx.save_for_backward(incoming, recurrent)
        ctx.arrays = (inputs, cells, saved, projected, room)
        ctx.spare = spare
        return torch.from_numpy(out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Gives up what was saved, so it can run only once."""
        (incoming, recurrent), (inputs, cells, saved, d_projected, room) = ctx.saved_tensors, ctx.arrays
        lanes, dim, (_, gates, size) = len(d_projected), inputs.shape[1] - 1, recurrent.shape
        incoming_T = as_array(_padded(incoming[..., :dim], -dim % LANES))
        d_inputs = aligned(2, len(inputs), incoming_T.shape[2])
        d_weights = aligned(lanes, dim + 1, gates), aligned(lanes, size, gates)
        lstm_kernels.backward(
            inputs,
            incoming_T,
            as_array(recurrent),
            cells,
            saved,
            as_array(grads[0]),
            d_projected,
            d_inputs,
            *d_weights,
            *_scratch(lanes, size),
        )
        del ctx.arrays
        ctx.spare[:] = [room]
        d_incoming, d_recurrent = (
            torch.from_numpy(part).unflatten(0, (-1, 2)).sum(0).mT for part in d_weights
        )
        return torch.add(*torch.from_numpy(d_inputs)[..., :dim]), d_incoming, d_recurrent, None, None


def _padded(matrices: Tensor, columns: int, rows: int = 0) -> Tensor:
    return F.pad(matrices, (0, columns, 0, rows)) if columns or rows else matrices


def _room_for(floats: int, spare: list[np.ndarray]) -> np.ndarray:
    room = spare.pop() if spare else aligned(0)
    return room if len(room) >= floats else aligned(int(_HEADROOM * floats))


def _scratch(lanes: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    return aligned(lanes, 2, TILE, 4 * size), aligned(lanes, 3, TILE, size)
