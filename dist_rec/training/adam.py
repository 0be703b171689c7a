"""Adam for dense weights, and for the rows of sparse tables that a step touched. Moments go by name."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from dist_rec.io.tensors import Weights
from dist_rec.models.base import Trained
from dist_rec.models.layers.rows import sparse_tables
from dist_rec.training.world import World

_BETAS, _EPSILON = (0.9, 0.999), 1e-8  # torch's
_SETTINGS: dict[str, Any] = {
    "beta1": _BETAS[0],
    "beta2": _BETAS[1],
    "eps": _EPSILON,
    "amsgrad": False,
    "maximize": False,
}
_PARTS = "mean", "square", "steps"


class DenseAdam:
    """torch's fused step without its Optimizer class, which takes seconds to import a compiler."""

    def __init__(self, model: Trained, lr: float, saved: Weights) -> None:
        self.groups, self.lr = model.parameter_groups(), lr
        self.names = {weight: name for name, weight in model.named_parameters()}
        self.moments = {
            key: saved.get(key, blank).to(weight.device, copy=True)
            for group in self.groups
            for weight in group["params"]
            for part, blank in zip(_PARTS, [torch.zeros_like(weight)] * 2 + [torch.zeros(())], strict=True)
            for key in [f"{self.names[weight]}.{part}"]
        }

    @torch.no_grad()
    def step(self) -> None:
        for group in self.groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            means, squares, steps = (
                [self.moments[f"{self.names[w]}.{part}"] for w in weights] for part in _PARTS
            )
            rate, decay = self.lr * group.get("lr_scale", 1), group.get("weight_decay", 0)
            tensors = weights, [weight.grad for weight in weights], means, squares, list[Tensor](), steps
            adam(*tensors, fused=True, lr=rate, weight_decay=decay, **_SETTINGS)


class RowAdam:
    """It follows torch's SparseAdam: the moments of a row stand still while it is not touched."""

    def __init__(self, model: torch.nn.Module, lr: float, world: World, saved: Weights) -> None:
        self.tables, self.lr, self.world = sparse_tables(model), lr, world
        self.moments = {
            key: saved[key].to(world.device, copy=True) if key in saved else torch.zeros_like(table.weight)
            for name, table in self.tables.items()
            for key in (f"{name}.mean", f"{name}.square")
        }

    def gradients(self) -> dict[str, tuple[Tensor, Tensor]]:
        """For each table, the rows that any rank touched and their gradient, as DDP's mean over the ranks.

        The ranks gather each other's row numbers, then reduce just those rows. NCCL can do both, and as
        the ranks draw the same negatives, the bytes do not grow with their number.
        """
        found = {}
        for name, table in self.tables.items():
            assert table.touched is not None
            (numbers, rows), table.touched = table.touched, None
            slopes = torch.zeros_like(rows) if rows.grad is None else rows.grad
            if self.world.size > 1:
                mine, numbers = numbers, self.world.joined(numbers).unique()
                everyones = slopes.new_zeros(len(numbers), slopes.shape[1])
                everyones.index_copy_(0, torch.searchsorted(numbers, mine), slopes)
                slopes = self.world.add_up(everyones).div_(self.world.size)
            found[name] = numbers, slopes
        return found

    @torch.no_grad()
    def step(self, gradients: dict[str, tuple[Tensor, Tensor]], number: int) -> None:
        """`number` counts the steps from 1."""
        rate = self.lr * (1 - _BETAS[1] ** number) ** 0.5 / (1 - _BETAS[0] ** number)
        for name, (numbers, slopes) in gradients.items():
            means, squares = self.moments[f"{name}.mean"], self.moments[f"{name}.square"]
            mean = means.index_select(0, numbers).lerp_(slopes, 1 - _BETAS[0])
            square = (
                squares.index_select(0, numbers).mul_(_BETAS[1]).addcmul_(slopes, slopes, value=1 - _BETAS[1])
            )
            means.index_copy_(0, numbers, mean)
            squares.index_copy_(0, numbers, square)
            self.tables[name].weight.index_add_(
                0, numbers, mean.div_(square.sqrt_().add_(_EPSILON)), alpha=-rate
            )
