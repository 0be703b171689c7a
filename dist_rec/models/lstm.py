"""A bidirectional LSTM over packed sequences of rows of a table.

A GPU runs it in cuDNN. On a CPU torch has no fused kernel for packed input, so the recurrence and its
gradient are written out here, which also allows three savings: each distinct row is projected once,
both directions advance in one batched product, and tanh x is taken as 2 sigmoid(2x) - 1, at a third
of the cost.

Tensor names end in their shapes: N sequences at this step, H hidden units, G = 4H gate inputs.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dist_rec.data.packing import Packed
from dist_rec.data.ragged import offsets_of, spans
from dist_rec.models.buffers import empty_rows, gather_rows


class BiLstm(nn.LSTM):
    def __init__(self, inputs: int, dim: int) -> None:
        super().__init__(inputs, dim, bidirectional=True)

    def states(self, table: Tensor, layout: Packed) -> Tensor:
        """Both directions' states at each cell, whose input is the row of `table` that it names."""
        rows = table.index_select(0, layout.distinct).float()
        # Autocast may give cuDNN's LSTM float16, in which these small gradients would vanish.
        with torch.autocast(rows.device.type, enabled=False):
            return self.cpu_states(rows, layout) if rows.is_cpu else self.library_states(rows, layout)

    def library_states(self, rows: Tensor, layout: Packed) -> Tensor:
        return self(PackedSequence(rows.index_select(0, layout.values), torch.tensor(layout.widths)))[0].data

    def cpu_states(self, rows: Tensor, layout: Packed) -> Tensor:
        def both(name: str) -> Tensor:
            return torch.stack([getattr(self, f"{name}_l0"), getattr(self, f"{name}_l0_reverse")])

        # The gates are input, forget, candidate, output; the candidate's tanh needs its input doubled.
        scale_G = torch.tensor([1.0, 1.0, 2.0, 1.0]).repeat_interleave(self.hidden_size)
        bias_G2 = (both("bias_ih") * scale_G + both("bias_hh") * scale_G).flatten()
        projected = F.linear(rows, (both("weight_ih") * scale_G[:, None]).flatten(0, 1), bias_G2)
        recurrent_2GH = both("weight_hh") * scale_G[:, None]
        return _Recurrence.apply(projected.view(-1, len(scale_G)), recurrent_2GH, layout)


class _Recurrence(torch.autograd.Function):
    """Buffers hold a [2, N, ...] block for each step: the forward direction, then the reversed sequences.

    Row 2r + d of `projected` is distinct row r for direction d. The cell state is kept doubled, ready
    for its own sigmoid.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, recurrent_2GH: Tensor, layout: Packed) -> Tensor:
        widths, size = layout.widths, recurrent_2GH.shape[2]
        ahead = spans(2 * offsets_of(np.array(widths))[:-1], np.array(widths))
        behind = (ahead + np.repeat(widths, widths))[layout.mirror.numpy()]
        slots = torch.from_numpy(np.stack([ahead, behind], 1).ravel())  # of each cell's two directions
        inputs = torch.empty_like(slots)
        inputs[slots] = (2 * layout.values[:, None] + torch.arange(2)).flatten()

        gates = empty_rows(len(slots), 4 * size)
        candidates, cells, squashed, hidden = (empty_rows(len(slots), size) for _ in range(4))
        recurrent_2HG = recurrent_2GH.transpose(1, 2).contiguous()
        minus_one, minus_two = torch.tensor(-1.0), torch.tensor(-2.0)
        before = None
        for rows, gates_2NG, candidate, cell, squash, state in zip(
            inputs.split([2 * width for width in widths]),
            *(_blocks(buffer, widths) for buffer in (gates, candidates, cells, squashed, hidden)),
            strict=True,
        ):
            width = len(rows) // 2
            torch.index_select(projected, 0, rows, out=gates_2NG.view(len(rows), -1))
            if before:
                gates_2NG.baddbmm_(before[0][:, :width], recurrent_2HG)
            admit, forget, half, emit = gates_2NG.sigmoid_().chunk(4, 2)
            torch.mul(admit, torch.add(minus_two, half, alpha=4, out=candidate), out=cell)
            if before:
                cell.addcmul_(forget, before[1][:, :width])
            torch.add(minus_one, torch.sigmoid(cell, out=squash), alpha=2, out=squash)
            before = torch.mul(emit, squash, out=state), cell
        ctx.widths, ctx.distinct = widths, len(projected)
        ctx.save_for_backward(recurrent_2GH, slots, inputs, gates, candidates, cells, squashed, hidden)
        return gather_rows(hidden, slots).view(-1, 2 * size)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        """Overwrites the saved gates with their gradients, so it can run only once."""
        recurrent_2GH, slots, inputs, gates, *others = ctx.saved_tensors
        widths, size = ctx.widths, recurrent_2GH.shape[2]
        by_slot = torch.empty_like(slots).index_put_((slots,), torch.arange(len(slots)))
        d_hidden = gather_rows(grads[0].reshape(-1, size), by_slot)
        gate, d_state, candidate, cell, squash, state = (
            _blocks(b, widths) for b in (gates, d_hidden, *others)
        )
        d_recurrent_2GH = torch.zeros_like(recurrent_2GH)
        scratch = gates.new_empty(2 * widths[0], 4 * size)
        zero, carried = torch.tensor(0.0), None
        for step, width in reversed(list(enumerate(widths))):
            admit, forget, _, emit = gate[step].chunk(4, 2)
            d_gates_2NG = scratch[: 2 * width].view(2, width, -1)
            d_admit, d_forget, d_half, d_emit = d_gates_2NG.chunk(4, 2)
            torch.mul(d_state[step], squash[step], out=d_emit)
            d_cell = torch.ops.aten.tanh_backward(
                torch.addcmul(zero, d_state[step], emit, value=0.5), squash[step]
            )
            if carried is not None:
                d_cell[:, : carried.shape[1]].add_(carried)
            torch.mul(d_cell, candidate[step], out=d_admit)
            torch.addcmul(zero, d_cell, admit, value=4, out=d_half)
            torch.mul(d_cell, cell[step - 1][:, :width] if step else zero, out=d_forget)
            carried = d_cell.mul_(forget)
            torch.ops.aten.sigmoid_backward.grad_input(d_gates_2NG, gate[step], grad_input=gate[step])
            if step:
                d_state[step - 1][:, :width].add_(torch.bmm(gate[step], recurrent_2GH))
                d_recurrent_2GH.baddbmm_(gate[step].transpose(1, 2), state[step - 1][:, :width])
        starts = torch.from_numpy(offsets_of(np.bincount(inputs.numpy(), minlength=ctx.distinct))[:-1])
        return F.embedding_bag(inputs.argsort(stable=True), gates, starts, mode="sum"), d_recurrent_2GH, None


def _blocks(buffer: Tensor, widths: list[int]) -> list[Tensor]:
    return [block.view(2, -1, buffer.shape[1]) for block in buffer.split([2 * width for width in widths])]
