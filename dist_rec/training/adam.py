"""Adam for dense weights, and for the rows of sparse tables that a step touched. Moments go by name."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from dist_rec.parallel.tables import RowGradient, sparse_tables
from dist_rec.storage.tensors import Weights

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
    """torch's fused Adam, or AdamW in a group with `decoupled_weight_decay`.

    It calls the function that `torch.optim.Adam` wraps: the class imports a compiler, which adds two seconds
    to every run.
    """

    def __init__(self, model: torch.nn.Module, saved: Weights, groups: list[dict[str, Any]]) -> None:
        self.groups = groups
        self.names = {weight: name for name, weight in model.named_parameters()}
        self.moments = {
            key: saved.get(key, blank).to(weight.device, copy=True)
            for group in self.groups
            for weight in group["params"]
            for part, blank in zip(_PARTS, [torch.zeros_like(weight)] * 2 + [torch.zeros(())], strict=True)
            for key in [f"{self.names[weight]}.{part}"]
        }

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for group in self.groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            means, squares, steps = (
                [self.moments[f"{self.names[w]}.{part}"] for w in weights] for part in _PARTS
            )
            rate, decay = lr * group.get("lr_scale", 1), group.get("weight_decay", 0)
            tensors = weights, [weight.grad for weight in weights], means, squares, list[Tensor](), steps
            decoupled = group.get("decoupled_weight_decay", False)
            adam(
                *tensors,
                fused=True,
                lr=rate,
                weight_decay=decay,
                decoupled_weight_decay=decoupled,
                **_SETTINGS,
            )


class RowAdam:
    """Adam without momentum and with one second moment for a row, so it keeps 8 bytes a row.

    A row that a step does not touch has a zero gradient, as it would under dense Adam. Its moment decays
    all the same, but catches up only at the row's next touch: `stamps` says when the last one was.
    """

    def __init__(self, model: torch.nn.Module, saved: Weights, steps_done: int) -> None:
        self.tables = sparse_tables(model)
        self.moments: Weights = {}
        for name, table in self.tables.items():
            rows, device = len(table.weight), table.weight.device
            squares = saved.get(f"{name}.square", torch.zeros(rows))
            stamps = saved.get(f"{name}.stamps", torch.full((rows,), steps_done, dtype=torch.int32))
            self.moments[f"{name}.square"] = squares.to(device, copy=True)
            self.moments[f"{name}.stamps"] = stamps.to(device, copy=True)

    @torch.no_grad()
    def step(self, name: str, gradient: RowGradient, lr: float, number: int) -> Tensor:
        """Update some rows of one table, and return their change. `number` counts the steps from 1."""
        rows, beta = gradient.rows, _BETAS[1]
        squares, stamps = self.moments[f"{name}.square"], self.moments[f"{name}.stamps"]
        fresh = torch.linalg.vector_norm(gradient.values, dim=1).square_() / gradient.values.shape[1]
        square = (squares[rows] * beta ** (number - stamps[rows])).add_(fresh, alpha=1 - beta)
        squares.index_copy_(0, rows, square)
        stamps.index_fill_(0, rows, number)
        rates = -lr / square.div(1 - beta**number).sqrt_().add_(_EPSILON)
        change = gradient.values * rates[:, None]
        weight = self.tables[name].weight
        weight.index_copy_(0, rows, weight.index_select(0, rows).add_(change))
        return change
