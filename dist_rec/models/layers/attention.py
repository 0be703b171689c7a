"""Additive attention over the steps of packed sequences: softmax(w2 tanh(W1 x + b1) + b2), then the sum."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.data.packing import Packed


class Attention(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        # b2 is left out: a softmax does not see a constant.
        self.hidden, self.score = nn.Linear(dim, dim), nn.Linear(dim, 1, bias=False)

    def forward(self, states: Tensor, layout: Packed, context: Tensor | None = None) -> Tensor:
        """A vector for each sequence. `context` adds a term for each sequence inside the tanh."""
        if context is None and states.is_cpu and not torch.is_autocast_enabled("cpu"):
            return _CpuAttention.apply(
                states, self.hidden.weight, self.hidden.bias, self.score.weight[0], layout
            )
        weighted = self.weights(states, layout, context)[:, None] * states
        return states.new_zeros(layout.widths[0], states.shape[1]).index_add(0, layout.columns, weighted)

    def of_padded(self, states: Tensor, lengths: Tensor, context: Tensor | None = None) -> Tensor:
        """`forward` for [steps, sequences, dim]. An empty sequence gives zero."""
        hidden = self.hidden(states) if context is None else self.hidden(states) + context
        beyond = torch.arange(len(states), device=states.device)[:, None] >= lengths.clamp(min=1)
        scores = self.score(hidden.tanh()).squeeze(2).float().masked_fill(beyond, -torch.inf)
        return ((scores.softmax(0) * (lengths > 0))[..., None] * states).sum(0)

    def weights(self, states: Tensor, layout: Packed, context: Tensor | None = None) -> Tensor:
        hidden = self.hidden(states)
        if context is not None:
            hidden = hidden + context.index_select(0, layout.columns)
        return _softmax(self.score(hidden.tanh()).flatten().float(), layout)


def _softmax(scores: Tensor, layout: Packed) -> Tensor:
    steps, sequences = len(layout.widths), layout.widths[0]
    grid = scores.new_full((steps * sequences,), -torch.inf).index_copy(0, layout.grid, scores)
    return grid.view(steps, sequences).softmax(0).flatten().index_select(0, layout.grid)


def _empty_like(states: Tensor) -> Tensor:
    """NumPy asks Linux for huge pages and torch does not; faulting in small ones is slow."""
    return torch.from_numpy(np.empty(states.shape, np.float32))


class _CpuAttention(torch.autograd.Function):
    """The same with two cell-sized buffers where autograd makes ten, and tanh x as 2 sigmoid(2x) - 1."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, layout: Packed) -> Tensor:
        hidden = torch.addmm(2 * b1, states, 2 * w1.T, out=_empty_like(states)).sigmoid_()
        weights, cells = _softmax(hidden @ (2 * w2), layout), layout.by_sequence
        pooled = F.embedding_bag(cells, states, layout.starts, mode="sum", per_sample_weights=weights[cells])
        ctx.save_for_backward(states, w1, w2, hidden, weights, pooled, layout.columns)
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
        """Overwrites `hidden`, so it can run only once."""
        states, w1, w2, hidden, weights, pooled, columns = ctx.saved_tensors
        spread = torch.index_select(grads[0], 0, columns, out=_empty_like(states))
        d_weights = torch.bmm(spread.unsqueeze(1), states.unsqueeze(2)).flatten()
        d_scores = weights * (d_weights - (grads[0] * pooled).sum(1)[columns])
        d_w2 = 2 * d_scores @ hidden
        # Short of the factor 4 w2 for each unit, which is cheaper to apply to the small matrices.
        d_hidden = torch.ops.aten.sigmoid_backward.grad_input(d_scores[:, None], hidden, grad_input=hidden)
        factor = 4 * w2[:, None]
        d_states = spread.mul_(weights[:, None]).addmm_(d_hidden, factor * w1)
        return d_states, factor * (d_hidden.T @ states), 4 * w2 * d_hidden.sum(0), d_w2, None
