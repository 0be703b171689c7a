"""Timing several implementations of the same work. A benchmark alternates between them."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from time import perf_counter
from typing import Any

import numpy as np
import torch

from dist_rec.commands.command import model_command_config
from dist_rec.commands.hardware import this_process
from dist_rec.commands.main import main as command
from dist_rec.commands.observers import ConsoleObserver
from dist_rec.commands.train.worker import new_task
from dist_rec.config import TrainConfig
from dist_rec.core.devices import local_device
from dist_rec.data.prepare.sources import locate, prepare
from dist_rec.models import model_class
from dist_rec.parallel.world import World
from dist_rec.storage.storage import storage_root
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from dist_rec.training.task import Task


class Silent:
    def on_message(self, message: str) -> None: ...

    def on_progress(self, label: str, done: int, total: int) -> None: ...

    def on_epoch(self, record: dict[str, Any]) -> bool:
        return True


def fresh_task(model: str, words: list[str], world: World | None = None) -> Task:
    """The product's own task, set up by the keys of `train`."""
    config = model_command_config(TrainConfig, [model, *words, "checkpoint_minutes=1e9"])
    kind = model_class(model)
    data = prepare(locate(config, kind.kind, kind.reads_word_vectors(config.model)))
    return new_task(config, data, world or this_process(config))


def loop_of(task: Task) -> Loop:
    """Its steps write no checkpoint."""
    return Loop(task, Checkpoints(storage_root() / "no-checkpoints"), ConsoleObserver(lambda *_: None))


def fresh_loop(model: str, words: list[str], world: World | None = None) -> Loop:
    return loop_of(fresh_task(model, words, world))


def synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    synchronise()
    return perf_counter() - start


def device_of(words: list[str]) -> torch.device:
    return local_device(next((word[7:] for word in words if word.startswith("device=")), "auto"))


def product_rate(device: torch.device) -> float:
    """The most float32 operations a second that torch or NumPy gets out of a large matrix product."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device)
    ways = [matrix] + ([matrix.numpy()] if device.type == "cpu" else [])
    return 2 * size**3 / min(seconds(lambda: way @ way) for way in ways for _ in range(4))  # noqa: B023


def compare(
    title: str, ways: dict[str, Callable[[], object]], rounds: int = 5, operations: float = 0
) -> dict[str, float]:
    """Print each way's best time against the first's. Warming up and other work only ever add time."""
    times = np.array([[seconds(work) for work in ways.values()] for _ in range(rounds)])
    on_gpu, best = torch.cuda.is_initialized(), times.min(0)
    print(f"{title} ({torch.cuda.get_device_name() if on_gpu else f'{torch.get_num_threads()} threads'})")
    rate = product_rate(torch.device("cuda" if on_gpu else "cpu")) if operations else 1
    for number, name in enumerate(ways):
        line = f"  {name:<28}{best[number]:8.2f} s"
        if number:
            ratios = times[:, 0] / times[:, number]
            line += f"  {best[0] / best[number]:5.2f} times as fast"
            line += f" (rounds {ratios.min():.1f} to {ratios.max():.1f})"
        if operations:
            line += f"  {operations / rate / best[number]:.0%} of the limit"
        print(line, flush=True)
    if operations:
        print(
            f"  {'arithmetic limit':<28}{operations / rate:8.2f} s  at {rate / 1e9:,.0f} GFLOP/s", flush=True
        )
    return dict(zip(ways, best.tolist(), strict=True))


def quietly(*words: str) -> None:
    """Run a command in this process, and show what it said only if it fails."""
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        status = command(words)
    if status:
        raise SystemExit(said.getvalue())
