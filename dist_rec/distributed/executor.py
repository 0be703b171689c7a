"""Pieces of work dealt out to a pool of Ray actors.

Actors, not tasks: one keeps its GPU and what it has loaded from piece to piece.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import ray

from dist_rec.config import DeviceOptions
from dist_rec.core.console import say
from dist_rec.core.errors import Interrupted, actionable, first_line
from dist_rec.distributed.cluster import Placement, cluster_nodes, place
from dist_rec.distributed.waiting import POLL_SECONDS, is_alive, wait_for
from dist_rec.storage.steps import Resources

S = TypeVar("S")
T = TypeVar("T")
_RESTARTS = 3  # of each actor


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
        unready = set(busy)
        waiting, left = deque(inputs), len(inputs)
        try:
            while left:
                ended, _ = ray.wait(list(busy), timeout=POLL_SECONDS)
                if not ended:
                    alive = {call: is_alive(one) for call, one in busy.items()}
                    if not all(alive[call] for call in busy.keys() - unready):
                        self.close()  # an actor whose node was lost may be waiting for an idle one's place
                    wait.update(waiting=not any(alive.values()))
                    continue
                wait.update(waiting=False)
                results = result_of(ended[0])
                one = busy.pop(ended[0])
                if waiting:
                    busy[one.run.remote(stored_work, waiting.popleft(), resources)] = one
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
        actor_class = ray.remote(_Worker).options(
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            max_restarts=_RESTARTS,
            max_task_retries=_RESTARTS,
            scheduling_strategy="SPREAD",
        )
        return workers + [actor_class.remote() for _ in range(count - len(workers))]

    def _place(self, pieces: int, on_device: bool) -> Placement:
        options = self.options if on_device else replace(self.options, device="cpu", gpus_per_worker=None)
        nodes = cluster_nodes()
        placement = place(options, 1, nodes, wanted=pieces)
        if placement.gpus or options.cpus_per_worker or not placement.replaced:
            return placement
        # Work that fits the head, which is the smallest node, must not start a GPU node for its cores.
        smallest = int(min(kind.cpus for kind in nodes if kind.cpus >= 1))
        return place(replace(options, cpus_per_worker=max(1, smallest // pieces)), 1, nodes)


def result_of(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if problem := actionable(error.cause):
            raise problem from None
        raise
    except ray.exceptions.RayError as error:
        raise Interrupted(
            f"workers were killed or ran out of memory, again and again ({first_line(error)[:200]}); "
            "the same command goes on from here"
        ) from error
