"""A bidirectional LSTM over packed sequences of rows of a table.

A GPU runs it in cuDNN. On a CPU torch has no fused kernel for packed input, so `cpu_lstm` runs it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dist_rec.core.devices import without_tf32
from dist_rec.core.packing import Packed
from dist_rec.kernels.compiled import can_run_vector_kernels


class BiLstm(nn.LSTM):
    def __init__(self, inputs: int, dim: int) -> None:
        super().__init__(inputs, dim, bidirectional=True)
        self._spare: list[np.ndarray] = []  # memory that one step of training leaves to the next

    def states(self, table: Tensor, layout: Packed) -> Tensor:
        """Both directions' states at each cell, whose input is the row of `table` that it names."""
        rows = table.index_select(0, layout.distinct).float()
        # Autocast may give cuDNN's LSTM float16, in which these small gradients would vanish.
        with torch.autocast(rows.device.type, enabled=False):
            if rows.is_cpu and can_run_vector_kernels():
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
        from dist_rec.nn.cpu_lstm import lstm_states

        return lstm_states(self, rows, layout, self._spare)

    def train(self, mode: bool = True) -> Self:
        self._spare.clear()
        return super().train(mode)
