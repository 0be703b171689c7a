"""A table of which a training step reads, updates and exchanges only some rows."""

import torch
from torch import Tensor, nn


class RowTable(nn.Module):
    """Unless it is `sparse`, an ordinary parameter.

    A sparse one takes no gradient itself, so DDP and Adam pass it by. `rows` hands out a copy that does,
    and `training/adam.py` takes the gradient from there.
    """

    def __init__(self, values: Tensor, sparse: bool) -> None:
        super().__init__()
        self.weight, self.sparse = nn.Parameter(values, not sparse), sparse
        self.touched: tuple[Tensor, Tensor] | None = None  # this step's row numbers, and their copy

    def rows(self, numbers: Tensor | slice) -> Tensor:
        """In training a sparse table is read once a step, by distinct numbers."""
        if isinstance(numbers, slice):
            return self.weight if numbers == slice(None) else self.weight[numbers]
        rows = self.weight.index_select(0, numbers)
        if self.sparse and self.training and torch.is_grad_enabled():
            self.touched = numbers, rows.requires_grad_()
        return rows


def sparse_tables(model: nn.Module) -> dict[str, RowTable]:
    """By the name of their weight."""
    modules = model.named_modules()
    return {
        f"{name}.weight": table for name, table in modules if isinstance(table, RowTable) and table.sparse
    }
