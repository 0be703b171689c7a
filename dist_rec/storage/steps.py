"""Work in pieces, here or on a cluster, that a rerun does not repeat."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, Protocol, TypeVar

from dist_rec.core.console import Advance, progress, say
from dist_rec.core.cores import fit_array_pools, usable_cores
from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.storage.locks import lock_output
from dist_rec.storage.publishing import publish_folder
from dist_rec.storage.storage import REQUESTS_AT_ONCE, Location, require_visible
from dist_rec.storage.temporary import remove_unless_locked

S = TypeVar("S")
T = TypeVar("T")
_MOST_AT_ONCE = 4  # in one process; each piece holds a shard in memory
_ABANDONED_SECONDS = 24 * 3600


class Resources(NamedTuple):
    """What a piece of work may use."""

    device: str
    threads: int


class Executor(Protocol):
    def run(self, work: Callable[[S, Resources], T], inputs: Sequence[S], on_device: bool) -> Iterator[T]:
        """Call `work` on each input, in any order, and yield each call's result as it ends.

        A worker keeps its one copy of `work` from call to call. Only `on_device` work gets a GPU.
        """


@dataclass(frozen=True)
class ThisProcess:
    device: Callable[[], str] = lambda: "cpu"  # called only for work on it, since settling it imports torch
    threads: int | None = None

    def run(self, work: Callable[[S, Resources], T], inputs: Sequence[S], on_device: bool) -> Iterator[T]:
        fit_array_pools()
        cores = self.threads or usable_cores()
        lanes = 1 if on_device else min(cores, len(inputs), _MOST_AT_ONCE)
        resources = Resources(self.device() if on_device else "cpu", cores // lanes)
        if lanes == 1:
            yield from map(work, inputs, repeat(resources))
            return
        with ThreadPoolExecutor(lanes) as threads:
            yield from threads.map(work, inputs, repeat(resources))


@dataclass(frozen=True)
class Steps:
    """Each piece leaves a note of its result in `folder`, after its files. It must be safe to do twice."""

    folder: Location
    executor: Executor
    advance: Advance

    def each(
        self,
        label: str,
        work: Callable[[S, Resources], Any],
        inputs: Sequence[S],
        on_device: bool = False,
        turn: int | None = None,
    ) -> list[Any]:
        """The results, which JSON must be able to hold, in the order of the inputs.

        A step that has many rounds numbers them by `turn`.
        """
        folder = self.folder / "done" / (label if turn is None else f"{label} {turn}")
        notes = [folder / f"{number}.json" for number in range(len(inputs))]
        finished = set(folder.children())
        pending = [(note, one) for note, one in zip(notes, inputs, strict=True) if note not in finished]
        skipped = len(inputs) - len(pending)
        if skipped and (pending or turn is None):
            say(f"{label}: {skipped:,} of {len(inputs):,} already done")
        if pending:
            self.advance(label, skipped, len(inputs))
            noted = partial(_noted, work, self.folder / "begun")
            for done, _ in enumerate(self.executor.run(noted, pending, on_device), skipped + 1):
                self.advance(label, done, len(inputs))
        return read_each(Location.read_json, notes)

    def once(self, label: str, work: Callable[[Resources], Any], on_device: bool = False) -> Any:
        return self.each(label, lambda _, resources: work(resources), [None], on_device)[0]

    def publish(self, result: Location, out: Location) -> None:
        """Put a finished file or folder in the place of `out`. No note outlives the files that it is of."""
        if out.is_local:  # the files are moved; on a store they are copied
            (self.folder / "done").delete()
        if result.is_folder():
            publish_folder(result, out)
        elif out.is_local:
            result.move_to(out)
        else:
            result.copy_to(out)
        (self.folder / "done").delete()


def discard(scratch: Location) -> None:
    """Delete files that only finished steps read. On a store, another command may still be at those."""
    if scratch.is_local:
        scratch.delete()


def read_each(read: Callable[[Location], S], files: Sequence[Location]) -> list[S]:
    """A store is slow to answer, so it is asked for several files at once."""
    if all(file.is_local for file in files):
        return list(map(read, files))
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        return list(threads.map(read, files))


def _noted(
    work: Callable[[S, Resources], Any], begun: Location, piece: tuple[Location, S], resources: Resources
) -> None:
    require_visible(begun)
    piece[0].write_json(work(piece[1], resources))


@contextmanager
def steps_towards(out: Location, key: str, executor: Executor) -> Iterator[Steps]:
    """Steps in a hidden folder beside `out`. It outlives the block only if the same `key` can go on there."""
    with lock_output(staging := out.staging()):
        for other in staging.children():
            # A store has no lock, so there the steps under another key may be those of a running command.
            if other.name != key and (staging.is_local or _is_abandoned(other)):
                other.delete()
        (staging / key / "begun").write_bytes(b"")
        try:
            with progress() as advance:
                yield Steps(staging / key, executor, advance)
        except DistRecError as error:
            if not isinstance(error, Interrupted):
                _remove_steps(staging, key)
            raise
        _remove_steps(staging, key)


def _remove_steps(staging: Location, key: str) -> None:
    (staging / key).delete()
    if staging.is_local or not staging.listing():
        staging.delete()


def remove_finished_steps(out: Location, key: str) -> None:
    """For an `out` that is complete: a command may have been killed just after it published."""
    if out.is_local:
        remove_unless_locked(out.staging().uri)
        return
    with suppress(OSError):  # a reader may lack the right to delete
        if (out.staging() / key).exists():
            _remove_steps(out.staging(), key)


def remove_abandoned_steps(folder: Location) -> None:
    """For a folder whose outputs we name: steps towards a name that is never asked for again stay there."""
    for child in folder.children():
        if child.name.startswith(".") and child.name.endswith(".partial") and child.is_folder():
            with suppress(OSError):
                if not _is_abandoned(child):
                    continue
                if child.is_local:
                    remove_unless_locked(child.uri)
                else:
                    child.delete()


def _is_abandoned(folder: Location) -> bool:
    latest = max((info.mtime_ns for info in folder.listing().values()), default=0)
    return time.time() - latest / 1e9 > _ABANDONED_SECONDS
