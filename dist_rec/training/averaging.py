"""A moving average of the weights. It is what gets validated and saved; training never sees it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from dist_rec.parallel.tables import read_rows, sparse_tables
from dist_rec.storage.tensors import Weights

_BLOCK_CELLS = 2**22


class WeightAverage:
    """With `decay` 0 it keeps nothing and changes nothing.

    Of a sparse table it keeps the average less the live weight. Half precision is enough for that offset,
    where it would lose the small steps of the average itself. Between the steps that touch a row, its
    offset only shrinks, so it catches up only then: `clock` adds up the logarithms of the steps' decays,
    and a row's stamp is the clock at its last touch.
    """

    def __init__(self, model: torch.nn.Module, decay: float, saved: Weights) -> None:
        self.decay = decay
        self.tables = sparse_tables(model) if decay else {}
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        state = model.state_dict() if decay else {}
        self.live = {
            name: value for name, value in state.items() if value.is_floating_point() and name not in frozen
        }
        self.values = {
            name: saved.get(name, value).to(value.device, copy=True) for name, value in self.live.items()
        }
        self.clock = saved["clock"].item() if "clock" in saved else 0.0
        self.offsets: Weights = {}
        self.stamps: Weights = {}
        for name, table in self.tables.items():
            weight = table.weight.detach()
            self.offsets[name] = torch.zeros_like(weight, dtype=torch.float16)
            if f"{name}.offset" in saved:
                self.offsets[name].copy_(saved[f"{name}.offset"])
            stamps = saved.get(f"{name}.stamps", torch.full((len(weight),), self.clock, dtype=torch.float64))
            self.stamps[name] = stamps.to(weight.device, copy=True)

    def tensors(self) -> Weights:
        offsets = {f"{name}.offset": value for name, value in self.offsets.items()}
        stamps = {f"{name}.stamps": value for name, value in self.stamps.items()}
        return self.values | offsets | stamps | {"clock": torch.tensor(self.clock, dtype=torch.float64)}

    def _offsets_now(self, name: str, rows: Tensor | slice) -> Tensor:
        kept = (self.clock - self.stamps[name][rows]).exp().float()
        return read_rows(self.offsets[name], rows).mul_(kept[:, None])

    def follow(self, name: str, rows: Tensor, change: Tensor) -> None:
        """These rows of a sparse table have just changed."""
        if name in self.tables:
            self.offsets[name].index_copy_(0, rows, self._offsets_now(name, rows).sub_(change).half())
            self.stamps[name].index_fill_(0, rows, self.clock)

    def update(self, steps_done: int) -> None:
        # At first the window is about the last tenth of training, so the random start soon leaves it.
        decay = min(self.decay, steps_done / (steps_done + 9))
        self.clock += math.log(decay or 1)
        for name, value in self.values.items():
            value.lerp_(self.live[name], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A sparse table's `weight` stays the live one. Its rows are shifted as they are read."""
        for name, table in self.tables.items():
            table.shift = partial(self._offsets_now, name)
        self._swap()
        try:
            yield
        finally:
            self._swap()
            for table in self.tables.values():
                table.shift = None

    def _swap(self) -> None:
        for name, value in self.values.items():
            for one, other in zip(
                *(t.view(-1).split(_BLOCK_CELLS) for t in (value, self.live[name])), strict=True
            ):
                held = one.clone()
                one.copy_(other)
                other.copy_(held)
