"""Showing a run's progress on the console and in TensorBoard."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from dist_rec.console import Advance, progress, say
from dist_rec.io.storage import Location
from dist_rec.io.temporary import temporary_folder
from dist_rec.observer import Observer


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
            line += "  best" * (record["epoch"] == record["best_epoch"])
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


class Logged:
    """An observer that also writes each epoch to TensorBoard."""

    def __init__(self, inner: Observer, writer: Any) -> None:
        self.inner, self.writer = inner, writer

    def on_message(self, message: str) -> None:
        self.inner.on_message(message)

    def on_progress(self, label: str, done: int, total: int) -> None:
        self.inner.on_progress(label, done, total)

    def on_epoch(self, record: dict[str, Any]) -> bool:
        if "loss" in record:
            stage = "refit" if record["refit"] else "train"
            self.writer.add_scalar(f"{stage}/loss", record["loss"], record["epoch"])
        for name, estimate in record.get("valid", {}).items():
            self.writer.add_scalar(f"valid/{name.replace('@', '_at_')}", estimate["mean"], record["epoch"])
        self.writer.flush()
        return self.inner.on_epoch(record)


@contextmanager
def tensorboard(folder: Location) -> Iterator[Any]:
    """A writer of events. An object store cannot be appended to, so it gets them at the end."""
    from tensorboardX import SummaryWriter

    with temporary_folder() as scratch:
        try:
            with SummaryWriter(folder.uri if folder.is_local else scratch) as writer:
                yield writer
        finally:
            Location.of(scratch).copy_folder_to(folder)
