"""Work of the host that goes on beside a GPU's, and may have collectives of its own."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import TypeVar

import torch
import torch.distributed as dist

from dist_rec.core.devices import on_side_stream
from dist_rec.parallel.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class _HostWorld(World):
    is_abandoned: Event = field(default_factory=Event)

    def gather(self, value: T) -> list[T]:
        """Work that nobody waits for ends here. One of several ranks goes on, or the others would hang."""
        if self.size == 1 and self.is_abandoned.is_set():
            raise CancelledError
        return super().gather(value)


@contextmanager
def in_background(world: World, work: Callable[[World], T]) -> Iterator[Future[T]]:
    """Run `work` on a thread while the block runs. It has ended when the block has. Every rank calls this.

    It is given a world of the same ranks whose collectives go over gloo, so that they need no order with the
    block's. Its failure is raised by the future, or else at the end of the block.
    """
    group = dist.new_group(backend="gloo") if world.size > 1 else None
    hosts = _HostWorld(torch.device("cpu"), world.rank, world.size, group)
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(on_side_stream(world.device, torch.no_grad()(partial(work, hosts))))
        try:
            yield future
            future.result()
        finally:
            hosts.is_abandoned.set()
    if group is not None:
        dist.destroy_process_group(group)
