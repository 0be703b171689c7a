"""A moving average of the weights. It is what gets validated and saved; training never sees it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dist_rec.io.tensors import Weights
from dist_rec.models.layers.rows import sparse_tables

_BLOCK_CELLS = 2**22


class WeightAverage:
    """With `decay` 0 it keeps nothing and changes nothing.

    A row of a sparse table is constant between the steps that touch it, so its average catches up only
    then. `clock` adds up the logarithms of the steps' decays, and a row's stamp is when it last caught up.
    """

    def __init__(self, model: torch.nn.Module, decay: float, saved: Weights) -> None:
        self.decay, tables = decay, sparse_tables(model) if decay else {}
        frozen = {
            name for name, weight in model.named_parameters() if not weight.requires_grad
        } - tables.keys()
        state = model.state_dict() if decay else {}
        self.live = {
            name: value for name, value in state.items() if value.is_floating_point() and name not in frozen
        }
        self.values = {
            name: saved.get(name, value).to(value.device, copy=True) for name, value in self.live.items()
        }
        self.clock = saved["clock"].item() if "clock" in saved else 0.0
        self.stamps = {
            name: saved.get(f"{name}.stamps", torch.zeros(len(table.weight), dtype=torch.float64)).to(
                table.weight.device, copy=True
            )
            for name, table in tables.items()
        }

    def tensors(self) -> Weights:
        stamps = {f"{name}.stamps": value for name, value in self.stamps.items()}
        return self.values | stamps | {"clock": torch.tensor(self.clock, dtype=torch.float64)}

    def catch_up(self, name: str, rows: Tensor) -> None:
        """Call this before these rows of a sparse table change."""
        if name in self.stamps:
            kept = (self.clock - self.stamps[name][rows]).exp().float()[:, None]
            live, old = (tensors[name].index_select(0, rows) for tensors in (self.live, self.values))
            self.values[name].index_copy_(0, rows, live.lerp_(old, kept))
            self.stamps[name].index_fill_(0, rows, self.clock)

    def update(self, steps_done: int) -> None:
        # At first the window is about the last tenth of training, so the random start soon leaves it.
        decay = min(self.decay, steps_done / (steps_done + 9))
        self.clock += math.log(decay or 1)
        for name, value in self.values.items():
            if name not in self.stamps:
                value.lerp_(self.live[name], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        for name, stamps in self.stamps.items():
            for rows in torch.arange(len(stamps), device=stamps.device).split(2**14):
                self.catch_up(name, rows)
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, value in self.values.items():
            for one, other in zip(
                *(t.view(-1).split(_BLOCK_CELLS) for t in (value, self.live[name])), strict=True
            ):
                held = one.clone()
                one.copy_(other)
                other.copy_(held)
