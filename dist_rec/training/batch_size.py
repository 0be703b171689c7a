"""Growing the batch and the rate with the data and the workers. docs/speed.md has the measurements."""

from collections.abc import Iterator
from dataclasses import replace

from dist_rec.config import TrainConfig
from dist_rec.training.task import Task

_LEAST_STEPS = 10  # in an epoch; with fewer, a larger batch saves no more steps
_MOST_RATE_SCALE = 4
_LEAST_BUSY_SHARE = 4  # a worker with less than a quarter of a full batch mostly waits


def batch_scale(task: Task) -> int:
    """A power of two: enough to fill every worker, as far as the data has steps for it."""
    config = task.config
    if not config.scale_batch:
        return 1
    wanted = task.world.size * task.full_batch
    most = min(wanted, task.training.total // _LEAST_STEPS) // config.batch_size
    return 2 ** max(0, most.bit_length() - 1)


def scaled(config: TrainConfig, scale: int) -> TrainConfig:
    """Adam's rate grows with the root of the batch."""
    if scale == 1:
        return config
    rate = config.lr * min(scale**0.5, _MOST_RATE_SCALE)
    return replace(config, batch_size=config.batch_size * scale, lr=rate, scale_batch=False)


def batch_advice(task: Task, scale: int) -> Iterator[str]:
    config, workers = task.config, task.world.size
    if scale > 1:
        yield f"batch_size={config.batch_size} and lr={config.lr:.3g} suit this data and these workers"
    examples = min(config.batch_size, task.training.total)
    useful = max(1, examples * _LEAST_BUSY_SHARE // task.full_batch)
    if workers > useful:
        rest = "only spread the item tables" if task.sharding.names else "mostly wait"
        busy = f"at most {useful} of the {workers} workers busy"
        yield f"steps of {examples:,} examples keep {busy}; more {rest}"
