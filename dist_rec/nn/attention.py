"""Additive attention over the steps of packed sequences: softmax(w2 tanh(W1 x + b1) + b2), then the sum."""

import torch
from torch import Tensor, nn

from dist_rec.core.packing import Packed
from dist_rec.kernels.compiled import can_run_vector_kernels


class Attention(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        # b2 is left out: a softmax does not see a constant.
        self.hidden = nn.Linear(dim, dim)
        self.score = nn.Linear(dim, 1, bias=False)

    def forward(self, states: Tensor, layout: Packed, context: Tensor | None = None) -> Tensor:
        """A vector for each sequence. `context` adds a term for each sequence inside the tanh."""
        is_plain_cpu = states.is_cpu and not torch.is_autocast_enabled("cpu")
        if is_plain_cpu and can_run_vector_kernels():
            from dist_rec.kernels.attention import attended

            bias = self.hidden.bias[None] if context is None else self.hidden.bias + context
            return attended(states, self.hidden.weight, bias, self.score.weight, layout)
        return self.library_sums(states, layout, context)

    def library_sums(self, states: Tensor, layout: Packed, context: Tensor | None = None) -> Tensor:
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
        return layout.softmax(self.score(hidden.tanh()).flatten().float())
