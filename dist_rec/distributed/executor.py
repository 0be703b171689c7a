"""Pieces of work dealt out to a pool of Ray actors.

Actors, not tasks: one keeps its GPU and what it has loaded from piece to piece.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import ray

from dist_rec.config import DeviceOptions
from dist_rec.core.console import say
from dist_rec.core.errors import Interrupted, actionable, first_line
from dist_rec.distributed.cluster import Placement, cluster_nodes, place
from dist_rec.distributed.waiting import POLL_SECONDS, is_alive, wait_for
from dist_rec.storage.host_files import leaving_no_copies
from dist_rec.storage.steps import Resources

S = TypeVar("S")
T = TypeVar("T")
_RETRIES = 3  # of each piece


class WorkerLost(Interrupted):
    """A worker or its node has ended, and not through an error of the work."""


class _Worker:
    def __init__(self) -> None:
        self.source: Any = None

    def ready(self) -> list[Any]:
        return []

    def run(self, stored_work: list[Any], piece: Any, resources: Resources) -> list[Any]:
        """The reference to the work comes in a list, or Ray would fetch a new copy for each piece."""
        if stored_work != self.source:
            self.work = ray.get(stored_work[0])
            self.source = stored_work
        with leaving_no_copies():
            return [self.work(piece, resources)]


class ClusterExecutor:
    """Keeps a CPU step's actors for the next, until `close`: one takes longer to start than a small step."""

    def __init__(self, options: DeviceOptions) -> None:
        self.options = options
        self.idle: list[Any] = []
        self.starting: list[Any] = []  # that the last step ended without
        self.idle_placement: Placement | None = None

    def run(self, work: Callable[[S, Resources], T], inputs: Sequence[S], on_device: bool) -> Iterator[T]:
        placement = self._place(len(inputs), on_device)
        resources = Resources(placement.device, placement.cpus)
        stored_work = [ray.put(work)]
        wait = wait_for(1, placement, say)
        # A piece goes only to an actor that has started, so none waits for a node that is still booting.
        busy = {one.ready.remote(): one for one in self._workers(placement, len(inputs))}
        given: dict[Any, int] = {}  # the piece that each call works on
        waiting = deque(range(len(inputs)))
        losses: Counter[int | None] = Counter()  # of each piece, and under None of workers that had none
        most_idle_losses = _RETRIES * len(busy)
        left = len(inputs)
        try:
            while left:
                ended, _ = ray.wait(list(busy), timeout=POLL_SECONDS)
                wait.update(waiting=not ended and not any(map(is_alive, busy.values())))
                if not ended:
                    continue
                piece = given.pop(ended[0], None)
                try:
                    results = result_of(ended[0])
                except WorkerLost:
                    # Ray's own retries go to the same actor, and are used up before it knows of a lost node.
                    losses[piece] += 1
                    if losses[piece] > (most_idle_losses if piece is None else _RETRIES):
                        raise
                    if piece is not None:
                        waiting.appendleft(piece)
                    ray.kill(busy.pop(ended[0]))
                    other = self.idle.pop() if self.idle else _new_worker(placement)
                    busy[other.ready.remote()] = other
                    continue
                one = busy.pop(ended[0])
                if waiting:
                    piece = waiting.popleft()
                    call = one.run.remote(stored_work, inputs[piece], resources)
                    busy[call] = one
                    given[call] = piece
                elif placement.gpus:
                    ray.kill(one)
                else:
                    self.idle.append(one)
                left -= len(results)
                yield from results
            if not placement.gpus:  # or one that starts slowly would miss every one of many short steps
                self.starting = list(busy.values())
                busy.clear()
        finally:
            for one in busy.values():
                ray.kill(one)

    def close(self) -> None:
        for actors in self.idle, self.starting:
            while actors:
                ray.kill(actors.pop())

    def _workers(self, placement: Placement, pieces: int) -> list[Any]:
        count = min(placement.slots, pieces)
        workers = []
        if placement == self.idle_placement:
            workers = [*filter(is_alive, self.idle), *self.starting][:count]
            self.starting = [one for one in self.starting if one not in workers]
            self.idle = [one for one in self.idle if one not in workers]
        self.close()
        self.idle_placement = placement
        return workers + [_new_worker(placement) for _ in range(count - len(workers))]

    def _place(self, pieces: int, on_device: bool) -> Placement:
        options = self.options if on_device else replace(self.options, device="cpu", gpus_per_worker=None)
        nodes = cluster_nodes()
        placement = place(options, 1, nodes, wanted=pieces)
        if placement.gpus or options.cpus_per_worker or not placement.replaced:
            return placement
        # Work that fits the head, which is the smallest node, must not start a GPU node for its cores.
        smallest = int(min(kind.cpus for kind in nodes if kind.cpus >= 1))
        return place(replace(options, cpus_per_worker=max(1, smallest // pieces)), 1, nodes)


def _new_worker(placement: Placement) -> Any:
    options = {"num_cpus": placement.cpus, "num_gpus": placement.gpus, "scheduling_strategy": "SPREAD"}
    return ray.remote(_Worker).options(**options).remote()


def result_of(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if problem := actionable(error.cause):
            raise problem from None
        raise
    except ray.exceptions.RayError as error:
        raise WorkerLost(
            f"workers were killed or ran out of memory, again and again ({first_line(error)[:200]}); "
            "the same command goes on from here"
        ) from error
