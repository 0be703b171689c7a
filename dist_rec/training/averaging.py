"""A moving average of the weights. It is what gets validated and saved; training never sees it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dist_rec.training.checkpoints import Weights


class WeightAverage:
    """With `decay` 0 it keeps nothing and changes nothing."""

    def __init__(self, model: torch.nn.Module, decay: float, saved: Weights) -> None:
        self.decay = decay
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        state = model.state_dict() if decay else {}
        self.live = {
            name: value for name, value in state.items() if value.is_floating_point() and name not in frozen
        }
        self.values = {
            name: saved.get(name, value).to(value.device, copy=True) for name, value in self.live.items()
        }

    def update(self, steps_done: int) -> None:
        # At first the window is about the last tenth of training, so the random start soon leaves it.
        decay = min(self.decay, steps_done / (steps_done + 9))
        for name, value in self.values.items():
            value.lerp_(self.live[name], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, value in self.values.items():
            live = self.live[name].clone()
            self.live[name].copy_(value)
            value.copy_(live)
