"""Writing checkpoints on a thread, while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from time import monotonic

import torch

from dist_rec.parallel.world import World
from dist_rec.storage.tensors import Weights
from dist_rec.training.checkpoints import Checkpoints, Position, Sharding

_MOST_COPIED_BYTES = 2**29  # on a CPU, a larger state is written at once: a copy would double the memory
_TRAINING_TO_WRITING = 4  # an epoch's end gets a checkpoint after this many times what the last one took


class CheckpointWriter:
    """Every rank calls each method. A failure on the thread is raised by the next call.

    A sharded checkpoint is complete only when all ranks have written their rows. They learn that in
    `poll` or `wait`, since a collective must not run on the thread.
    """

    def __init__(self, checkpoints: Checkpoints, sharding: Sharding, world: World) -> None:
        self._checkpoints = checkpoints
        self._sharding = sharding
        self._world = world
        self.writes = world.leads or bool(sharding.names)
        self.saved_at = monotonic()
        self._seconds = 0.0  # that the last checkpoint took
        self._best: tuple[int, Weights] | None = None  # until the next checkpoint, which first needs it
        self._incomplete: Position | None = None
        self._pending: Future[None] | None = None

    @property
    def is_worthwhile(self) -> bool:
        """Whether this rank has trained for long enough that another checkpoint adds little."""
        return not self._is_busy and monotonic() - self.saved_at >= _TRAINING_TO_WRITING * self._seconds

    @property
    def _is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def keep_best(self, epoch: int, weights: Callable[[], Weights]) -> None:
        """`weights` makes a copy on the host."""
        if self.writes:
            self._best = None  # so that two are never held
            self._best = epoch, weights()

    def save(self, position: Position, sets: dict[str, Weights]) -> None:
        self.wait()
        started = self.saved_at = monotonic()
        if not self.writes:
            return
        size = sum(value.nbytes for tensors in sets.values() for value in tensors.values())
        at_once = self._world.device.type == "cpu" and size > _MOST_COPIED_BYTES
        if not at_once:
            sets = {name: host_copy(tensors) for name, tensors in sets.items()}
        position, best, self._best = deepcopy(position), self._best, None
        if self._sharding.names:
            self._incomplete = position

        def write() -> None:
            if best:
                self._checkpoints.save_best(*best, self._sharding)
            self._checkpoints.write(position, sets, self._sharding)
            if not self._sharding.names:
                self._checkpoints.complete(position)
            self._seconds = monotonic() - started

        self._start(write)
        if at_once:
            self._join()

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


def host_copy(tensors: Weights) -> Weights:
    return {name: value.detach().to(torch.device("cpu"), copy=True) for name, value in tensors.items()}
