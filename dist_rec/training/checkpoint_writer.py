"""Writing checkpoints on a thread, while training goes on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from time import monotonic

import torch

from dist_rec.core.devices import has_room, on_side_stream
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import RowTable, Table, read_rows
from dist_rec.parallel.world import World
from dist_rec.storage.tensors import Weights
from dist_rec.training.checkpoints import FILE_ROWS, Checkpoints, Position, Sharding, State

_MOST_COPIED_BYTES = 2**27  # on a CPU, a larger state is written at once: a copy would double the memory
_TRAINING_TO_WRITING = 4  # an epoch's end gets a checkpoint after this many times what the last one took


class CheckpointWriter:
    """Every rank calls each method. A failure on the thread is raised by the next call.

    A sharded checkpoint is complete only when all ranks have written their rows. They learn that in
    `poll` or `wait`, since a collective must not run on the thread.

    The thread writes from a copy. On a GPU with room that stays on the card, so training does not wait for
    its way to the host.
    """

    def __init__(self, checkpoints: Checkpoints, sharding: Sharding, world: World) -> None:
        self._checkpoints = checkpoints
        self._sharding = sharding
        self._world = world
        self.writes = world.leads or bool(sharding.names)
        self.saved_at = monotonic()
        self._seconds = 0.0  # that the last checkpoint took
        self._best: tuple[int, Weights] | None = None
        self._is_best_written = False  # it waits for the next checkpoint, which first needs it
        self._incomplete: Position | None = None
        self._pending: Future[None] | None = None

    @property
    def is_worthwhile(self) -> bool:
        """Whether this rank has trained for long enough that another checkpoint adds little."""
        return not self._is_busy and monotonic() - self.saved_at >= _TRAINING_TO_WRITING * self._seconds

    @property
    def _is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    @property
    def best(self) -> Weights | None:
        """The best epoch's weights, if this rank holds a copy."""
        return None if self._best is None else self._best[1]

    def keep_best(self, epoch: int, weights: State) -> None:
        self._best = None  # so that two are never held
        if self._world.any(self._is_too_large_to_copy([weights])):
            self.wait()  # completing an earlier checkpoint would delete these files
            if self.writes:
                self._checkpoints.save_best(epoch, weights, self._sharding)
        elif self.writes:
            self._best = epoch, self._copied({"best": weights})["best"]
            self._is_best_written = False

    def save(self, position: Position, sets: Mapping[str, State]) -> None:
        self.wait()
        started = self.saved_at = monotonic()
        if not self.writes:
            return
        at_once = self._is_too_large_to_copy(sets.values())
        if not at_once:
            sets = self._copied(sets)
        position = deepcopy(position)
        best = None if self._is_best_written else self._best
        self._is_best_written = True
        if self._sharding.names:
            self._incomplete = position

        def write() -> None:
            if best:
                self._checkpoints.save_best(*best, self._sharding)
            self._checkpoints.write(position, sets, self._sharding)
            if not self._sharding.names:
                self._checkpoints.complete(position)
            self._seconds = monotonic() - started

        self._start(on_side_stream(self._world.device, write))
        if at_once:
            self._join()

    def _is_too_large_to_copy(self, states: Iterable[State]) -> bool:
        return self._world.device.type == "cpu" and _bytes_of(states) > _MOST_COPIED_BYTES

    def _copied(self, sets: Mapping[str, State]) -> dict[str, Weights]:
        device = self._world.device
        if not has_room(device, _bytes_of(sets.values())):
            device = torch.device("cpu")
        return {name: {key: _copy(value, device) for key, value in own.items()} for name, own in sets.items()}

    def poll(self) -> None:
        """Complete a sharded checkpoint if all ranks have written theirs. It does not wait for them."""
        is_busy = self._is_busy
        if not is_busy:
            self._join()
        if self._incomplete and not self._world.any(is_busy):
            position, self._incomplete = self._incomplete, None
            if self._world.leads:
                self._start(lambda: self._checkpoints.complete(position))

    def wait(self) -> None:
        """Return when the last checkpoint is complete, and older ones are gone."""
        self._join()
        self.poll()
        self._join()
        self._world.barrier()

    @contextmanager
    def ending(self) -> Iterator[None]:
        """The last checkpoint is written while the block runs, and is complete when that has ended."""
        self._best = None
        try:
            yield
        except BaseException:
            self.abandon()
            raise
        self.wait()

    def abandon(self) -> None:
        """After a failure, on this rank alone: let a write end, so that nothing outlives the run."""
        if self._pending is not None:
            self._pending.exception()

    def _start(self, work: Callable[[], None]) -> None:
        thread = ThreadPoolExecutor(1)
        self._pending = thread.submit(work)
        thread.shutdown(wait=False)

    def _join(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()


def _bytes_of(states: Iterable[State]) -> int:
    tables = (table for state in states for table in state.values())
    return sum((table.weight if isinstance(table, RowTable) else table).nbytes for table in tables)


def _copy(table: Table, device: torch.device) -> torch.Tensor:
    if not isinstance(table, RowTable):
        return table.detach().to(table.device if table.is_cpu else device, copy=True)
    copy = torch.empty_like(table.weight, device=device)
    for rows in Partition(len(copy)).own_blocks(FILE_ROWS):
        copy[rows] = read_rows(table, rows)
    return copy
