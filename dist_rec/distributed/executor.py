"""Pieces of work dealt out to a pool of Ray actors.

Actors, not tasks: one keeps its GPU and what it has loaded from piece to piece.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ray

from dist_rec.config import DeviceOptions
from dist_rec.distributed.cluster import Placement, cluster_nodes, place
from dist_rec.distributed.nodes import room_left
from dist_rec.errors import Interrupted, actionable, first_line
from dist_rec.io.steps import Resources

S = TypeVar("S")
_RESTARTS = 3  # of each actor
_PATIENCE_SECONDS = 60  # after which it is checked that a node is left to wait for


class _Worker:
    def __init__(self, work: Callable[[Any, Resources], None], resources: Resources) -> None:
        self.work, self.resources = work, resources

    def ready(self) -> bool:
        return False

    def run(self, piece: Any) -> bool:
        self.work(piece, self.resources)
        return True


@dataclass(frozen=True)
class ClusterExecutor:
    options: DeviceOptions

    def run(
        self, work: Callable[[S, Resources], None], inputs: Sequence[S], on_device: bool
    ) -> Iterator[None]:
        placement = self._place(len(inputs), on_device)
        actor_class = ray.remote(_Worker).options(
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            max_restarts=_RESTARTS,
            max_task_retries=_RESTARTS,
            scheduling_strategy="SPREAD",
        )
        resources = Resources(placement.device, placement.cpus)
        workers = [actor_class.remote(work, resources) for _ in range(min(placement.slots, len(inputs)))]
        # A piece goes only to an actor that has started, so none waits for a node that is still booting.
        busy, waiting, left = {one.ready.remote(): one for one in workers}, deque(inputs), len(inputs)
        try:
            while left:
                if not (ended := ray.wait(list(busy), timeout=_PATIENCE_SECONDS)[0]):
                    room_left(placement)
                    continue
                one, worked = busy.pop(ended[0]), result_of(ended[0])
                if waiting:
                    busy[one.run.remote(waiting.popleft())] = one
                else:
                    ray.kill(one)  # an actor whose node was lost may be waiting for its place
                if worked:
                    left -= 1
                    yield
        finally:
            for one in workers:
                ray.kill(one)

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
