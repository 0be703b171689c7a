"""A bidirectional LSTM over packed sequences of rows of a table.

A GPU runs it in cuDNN. On a CPU torch has no fused kernel for packed input, so `lstm_kernels` runs the
recurrence, and each distinct row is projected only once.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dist_rec.compiled import blas_pools, can_run_parallel_kernels
from dist_rec.data.packing import Packed
from dist_rec.data.ragged import offsets_of
from dist_rec.devices import without_tf32


class BiLstm(nn.LSTM):
    def __init__(self, inputs: int, dim: int) -> None:
        super().__init__(inputs, dim, bidirectional=True)

    def states(self, table: Tensor, layout: Packed) -> Tensor:
        """Both directions' states at each cell, whose input is the row of `table` that it names."""
        rows = table.index_select(0, layout.distinct).float()
        # Autocast may give cuDNN's LSTM float16, in which these small gradients would vanish.
        with torch.autocast(rows.device.type, enabled=False):
            if rows.is_cpu and can_run_parallel_kernels():
                return self.cpu_states(rows, layout)
            return self.library_states(rows, layout)

    def library_states(self, rows: Tensor, layout: Packed) -> Tensor:
        packed = PackedSequence(rows.index_select(0, layout.values), torch.tensor(layout.widths))
        with self._precision():
            return self(packed)[0].data

    def padded_states(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """The states of [steps, sequences, dim], with `lengths` on the device. Those of padding mean nothing.

        cuDNN reads lengths only from the host. Without them, the reverse direction would start in the
        padding, so it gets a second copy of each sequence, rolled to end at the last step. Both copies go
        through one call, which keeps the weights in cuDNN's buffer and the number of serial steps the same.
        """
        (steps, count, _), size = inputs.shape, self.hidden_size
        numbers = torch.arange(steps, device=inputs.device)[:, None]

        def rolled(values: Tensor, by: Tensor) -> Tensor:
            return values.gather(0, ((numbers + by) % steps)[..., None].expand_as(values))

        with torch.autocast(inputs.device.type, enabled=False), self._precision():
            states = self(torch.cat([inputs, rolled(inputs, lengths)], 1).float())[0]
        return torch.cat([states[:, :count, :size], rolled(states[:, count:, size:], -lengths)], 2)

    def _precision(self) -> AbstractContextManager[None]:
        return nullcontext() if self.training else without_tf32  # in training, `precision` decides

    def cpu_states(self, rows: Tensor, layout: Packed) -> Tensor:
        halved = torch.tensor([0.5, 0.5, 1.0, 0.5]).repeat_interleave(self.hidden_size)

        def both(name: str) -> Tensor:
            """[direction, input, gate], scaled as the kernels expect."""
            pair = torch.stack([getattr(self, f"{name}_l0"), getattr(self, f"{name}_l0_reverse")])
            return pair.view(2, len(halved), -1).mT * halved

        projected = torch.baddbmm(
            both("bias_ih") + both("bias_hh"), rows.expand(2, -1, -1), both("weight_ih")
        )
        return _Recurrence.apply(projected.contiguous(), both("weight_hh").contiguous(), layout)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, recurrent: Tensor, layout: Packed) -> Tensor:
        cells, size = len(layout.values), recurrent.shape[1]
        ctx.recurrent, ctx.projected_shape = recurrent.numpy(force=True), projected.shape[1:]
        ctx.layout = layout.values.numpy(), layout.mirror.numpy(), offsets_of(np.array(layout.widths))
        ctx.saved = tuple(np.empty((2, cells, width), np.float32) for width in (4 * size, size, size))
        out = np.empty((cells, 2, size), np.float32)
        with _kernels() as (kernels, lanes):
            kernels.forward(projected.numpy(force=True), ctx.recurrent, ctx.layout, ctx.saved, out, lanes)
        return torch.from_numpy(out.reshape(cells, -1))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        d_out = grads[0].contiguous().unflatten(1, (2, -1)).numpy()
        with _kernels() as (kernels, lanes):
            sums = [
                np.zeros((lanes, *shape), np.float32)
                for shape in (ctx.projected_shape, ctx.recurrent.shape[1:])
            ]
            kernels.backward(ctx.recurrent, ctx.layout, ctx.saved, d_out, *sums)
        del ctx.saved
        return *(reduce(torch.add, torch.from_numpy(part).split(2)) for part in sums), None


@contextmanager
def _kernels() -> Iterator[tuple[Any, int]]:
    """The kernels, set to use torch's number of threads, and how many lanes to divide the work into."""
    import numba

    from dist_rec.models.layers import lstm_kernels

    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # Numba may share torch's OpenMP, and resets its count when it starts
    with blas_pools().limit(limits=1):  # each lane calls BLAS for itself
        yield lstm_kernels, max(2, threads // 2 * 2)
