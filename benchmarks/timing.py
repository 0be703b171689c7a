"""Timing two ways of doing the same work, turn and turn about."""

from collections.abc import Callable
from time import perf_counter

import torch

from dist_rec.cli import model_command_config
from dist_rec.config import TrainConfig
from dist_rec.data.sources import locate, prepare
from dist_rec.models import model_class
from dist_rec.storage import storage_root
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from dist_rec.workflows.hardware import this_process
from dist_rec.workflows.observers import ConsoleObserver
from dist_rec.workflows.ranks import new_task


def fresh_loop(model: str, words: list[str]) -> Loop:
    """The product's own loop, set up by the keys of `train`. It writes no checkpoint."""
    config = model_command_config(TrainConfig, [model, *words, "checkpoint_minutes=1e9"])
    data = prepare(locate(config, model_class(model).kind))
    task = new_task(config, data, this_process(config))
    return Loop(task, Checkpoints(storage_root() / "no-checkpoints"), ConsoleObserver(lambda *_: None))


def compare(title: str, plain: Callable[[], object], tuned: Callable[[], object], rounds: int = 5) -> None:
    """Print the best times and their ratio. Warming up and other work on the machine only add time."""
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for taken, work in zip(times, (plain, tuned), strict=True):
            start = perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            taken.append(perf_counter() - start)
    slow, fast = map(min, times)
    where = (
        torch.cuda.get_device_name() if torch.cuda.is_initialized() else f"{torch.get_num_threads()} threads"
    )
    ratios = " ".join(f"{one / other:.1f}" for one, other in zip(*times, strict=True))
    print(f"{title} ({where}): plain {slow:.2f} s, tuned {fast:.2f} s, {slow / fast:.1f} times as fast")
    print(f"  round by round: {ratios}")
