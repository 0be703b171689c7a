"""The learning rate of each step, how long to wait for a gain, and clipping by the norm of all gradients."""

import math
from collections.abc import Iterable

import torch

from dist_rec.config import TrainConfig
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import RowGradient

_FEWEST_STEPS = 32  # in which a model's score can be expected to move


def fewest_epochs(steps_in_an_epoch: int) -> int:
    return math.ceil(_FEWEST_STEPS / max(1, steps_in_an_epoch))


def patience(config: TrainConfig, best_epoch: int, least: int) -> float:
    """Return the epochs to wait for a gain. With `patience=0` that ends at epochs 2, 4, 8, 12, 18 and 27."""
    if config.patience is None:
        return math.inf
    return config.patience or max(least, min(best_epoch, 4), best_epoch // 2)


def learning_rate(config: TrainConfig, step: int, steps_in_an_epoch: int) -> float:
    """`step` counts from 0. A decay begins after the warm-up, and would reach 0 just after `epochs`."""
    if step < config.warmup_steps:
        return config.lr * (step + 1) / config.warmup_steps
    done = (step - config.warmup_steps) / max(1, config.epochs * steps_in_an_epoch - config.warmup_steps)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * factors[config.lr_schedule]


@torch.no_grad()
def clip_gradients(
    model: torch.nn.Module, sparse: Iterable[RowGradient], partition: Partition, most: float
) -> None:
    """Scale the gradients down to a norm of `most`. Sparse ones are spread over the ranks of `partition`."""
    sparse = list(sparse)
    dense = [weight.grad for weight in model.parameters() if weight.grad is not None]
    squared = torch.nn.utils.get_total_norm(dense).square()
    if sparse:
        own = torch.stack(
            [(gradient.values.square().sum(1) * gradient.is_first).sum() for gradient in sparse]
        )
        squared = partition.total(own).sum() + squared
    scale = (most / (squared.sqrt() + 1e-6)).clamp(max=1)
    for values in dense + [gradient.values for gradient in sparse]:
        values.mul_(scale)
