"""The two heads' layers, targets (equations 7 and 8) and errors (equations 9 and 10)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.nn.bags import ItemBags

_MANY_USERS = 256  # in a step


def nce_targets(counts: np.ndarray, users: int, form: str, root: float) -> Tensor:
    """The optimum of the NCE objective (equations 4 to 6) for a positive of each item."""
    seen = np.maximum(counts, 1).astype(np.float64)
    targets = np.log(counts.sum() / seen) if form == "paper" else np.log(users / seen**root).clip(min=0)
    return torch.from_numpy(targets).float()


class Head(nn.Module):
    def __init__(self, dim: int, items: int, layers: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(dim, dim), nn.ReLU()) if layers == 2 else nn.Identity()
        self.out = nn.Linear(dim, items)

    def forward(self, fused: Tensor, positives: ItemBags, targets: Tensor) -> Tensor:
        """Each user's distance from the row that holds `targets` at their positives and 0 elsewhere."""
        hidden = self.hidden(fused)
        is_large = len(hidden) >= max(_MANY_USERS, hidden.shape[1])
        if is_large and hidden.is_cpu and not torch.is_autocast_enabled("cpu"):
            return self._by_gram_matrix(hidden, positives, targets)
        residual = self.out(hidden).float()
        residual.view(-1).index_add_(0, positives.places(residual.shape[1]), targets, alpha=-1)
        return torch.linalg.vector_norm(residual, dim=1)

    def _by_gram_matrix(self, hidden: Tensor, positives: ItemBags, targets: Tensor) -> Tensor:
        """Expand the square, so that no users x items output is made. It needs float32 to cancel well."""
        weight = self.out.weight
        bias = self.out.bias
        squares = (torch.addmm(2 * (bias @ weight), hidden, _Gram.apply(weight)) * hidden).sum(1)
        products = weight.index_select(0, positives.items) * hidden.index_select(0, positives.users)
        outputs = products.sum(1) + bias.index_select(0, positives.items)
        squares = (squares + bias @ bias).index_add(0, positives.users, targets * (targets - 2 * outputs))
        return squares.clamp(min=1e-12).sqrt()

    def queries(self, fused: Tensor) -> Tensor:
        return nn.functional.pad(self.hidden(fused), (0, 1), value=1.0)

    def item_matrix(self) -> Tensor:
        return torch.cat([self.out.weight, self.out.bias.unsqueeze(1)], dim=1)


class _Gram(torch.autograd.Function):
    """The products of a matrix's columns. Its gradient takes one product, where autograd would make two."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return matrix.T @ matrix

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return ctx.saved_tensors[0] @ (grads[0] + grads[0].T)
