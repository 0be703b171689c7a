"""Showing a run's progress on the console and in TensorBoard."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from dist_rec.core.console import Advance, progress, say
from dist_rec.core.observer import Observer
from dist_rec.storage.storage import Location, match_inputs
from dist_rec.storage.temporary import temporary_folder

EpochLog = Callable[[Mapping[str, Any]], None]


class ConsoleObserver:
    def __init__(self, advance: Advance) -> None:
        self.advance = advance

    def on_message(self, message: str) -> None:
        say(message)

    def on_progress(self, label: str, done: int, total: int) -> None:
        self.advance(label, done, total)

    def on_epoch(self, record: dict[str, Any]) -> bool:
        line = f"epoch {record['epoch']:>3}  loss {record['loss']:<9.5g}" if "loss" in record else "fitted"
        line += f"  {record['seconds']:6.1f} s"
        if "score" in record:
            line += f"  valid {record['goal']} {record['score']:.4f}"
            if "recall" in record:
                scored = record["valid"][record["goal"]]
                line += f" +/- {scored['ci95']:.4f} (n={scored['n']:,}, search recall {record['recall']:.3f})"
            if record["epoch"] == record["best_epoch"]:
                line += "  best"
        say(line)
        return True


@contextmanager
def console_observer() -> Iterator[ConsoleObserver]:
    with progress() as advance:
        yield ConsoleObserver(advance)


def counted(tables: Iterable[pa.Table], label: str, total: int, observer: Observer) -> Iterator[pa.Table]:
    """Pass blocks through, reporting the rows that are done."""
    done = 0
    for table in tables:
        yield table
        done += len(table)
        observer.on_progress(label, done, total)


def metric_means(prefix: str, metrics: Mapping[str, Any]) -> dict[str, float]:
    """Under names that TensorBoard and MLflow take."""
    return {f"{prefix}/{name.replace('@', '_at_')}": estimate["mean"] for name, estimate in metrics.items()}


def epoch_scalars(record: Mapping[str, Any]) -> dict[str, float]:
    """An epoch's points on the learning curves."""
    stage = "refit" if record["refit"] else "train"
    loss = {f"{stage}/loss": record["loss"]} if "loss" in record else {}
    return loss | metric_means("valid", record.get("valid", {}))


class Logged:
    """An observer that also passes each epoch to some `logs`."""

    def __init__(self, inner: Observer, *logs: EpochLog) -> None:
        self.inner = inner
        self.logs = logs

    def on_message(self, message: str) -> None:
        self.inner.on_message(message)

    def on_progress(self, label: str, done: int, total: int) -> None:
        self.inner.on_progress(label, done, total)

    def on_epoch(self, record: dict[str, Any]) -> bool:
        for log in self.logs:
            log(record)
        return self.inner.on_epoch(record)


@contextmanager
def tensorboard(folder: Location) -> Iterator[EpochLog]:
    """Writes events. An object store cannot be appended to, so it gets them at the end."""
    from tensorboardX import SummaryWriter

    def log(record: Mapping[str, Any]) -> None:
        for name, value in epoch_scalars(record).items():
            writer.add_scalar(name, value, record["epoch"])
        writer.flush()

    with temporary_folder() as scratch:
        try:
            with SummaryWriter(folder.uri if folder.is_local else scratch) as writer:
                match_inputs(folder)
                yield log
        finally:
            Location.of(scratch).copy_folder_to(folder)
