"""Waiting for workers aloud. Ray itself queues a request for ever, and says nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

from dist_rec.core.errors import NoWorkers
from dist_rec.distributed.autoscaler import Autoscaler
from dist_rec.distributed.cluster import Nodes, Placement
from dist_rec.distributed.nodes import room_left

POLL_SECONDS = 2
_QUIET_SECONDS = 15  # a worker takes some seconds to start even where there is room
_REPEAT_SECONDS = 60


class Wait:
    """Times a wait for workers, says why it lasts, and ends it at the limit. Its owner polls `update`.

    Work that has some of its workers is not waiting. It is told once if `new_failure` denies it the rest.
    """

    def __init__(
        self,
        what: str,
        reason: Callable[[], str],
        limit_minutes: float | None,
        say: Callable[[str], None],
        new_failure: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.what = what
        self.reason = reason
        self.limit_minutes = limit_minutes
        self.say = say
        self.since: float | None = None
        self.last_said: float | None = None
        self.new_failure = new_failure
        self.last_looked = monotonic()
        self.warned = False

    def update(self, waiting: bool) -> None:
        now = monotonic()
        if not waiting:
            if self.since is not None and self.last_said is not None:
                self.say(f"the wait for workers ended after {_duration(now - self.since)}")
                self.new_failure()  # those of the wait were said in it
                self.last_looked = now
            self.since = self.last_said = None
            self._mention_a_failure(now)
            return
        if self.since is None:
            self.since = now
        waited = now - self.since
        if self.limit_minutes is not None and waited >= 60 * self.limit_minutes:
            raise NoWorkers(
                f"gave up waiting for {self.what} after wait_minutes={self.limit_minutes:g}: "
                f"{self.reason()}. The same command goes on from here"
            )
        if waited >= _QUIET_SECONDS and (self.last_said is None or now - self.last_said >= _REPEAT_SECONDS):
            self.say(f"waiting {_duration(waited)} for {self.what}: {self.reason()}")
            self.last_said = now

    def _mention_a_failure(self, now: float) -> None:
        if now - self.last_looked < _REPEAT_SECONDS:
            return
        self.last_looked = now
        if (failure := self.new_failure()) and not self.warned:
            self.say(f"the work goes on, but the autoscaler cannot add nodes: {failure}")
            self.warned = True


def wait_for(workers: int, placement: Placement, say: Callable[[str], None]) -> Wait:
    """A wait for this many workers. Make it before they are asked for, so that it hears of a refusal."""
    autoscaler = Autoscaler()
    size = f"{placement.cpus} CPU" + (f" and {placement.gpus:g} GPU" if placement.gpus else "")
    what = f"a worker with {size}" if workers == 1 else f"{workers} workers with {size} each"

    def reason() -> str:
        room_left(placement)  # raises if no node is left and none can come
        return why_waiting(autoscaler, enough_nodes=_room_on_live_nodes(placement) >= workers)

    return Wait(what, reason, placement.wait_minutes, say, autoscaler.new_failure)


def why_waiting(autoscaler: Autoscaler, enough_nodes: bool) -> str:
    causes = []
    if starting := autoscaler.starting():
        causes.append(f"the autoscaler is starting nodes ({starting})")
    if failure := autoscaler.failure():
        causes.append(f"the autoscaler's last error was: {failure}")
    if causes:
        return "; ".join(causes)
    if enough_nodes:
        return "the nodes are busy with other work, or are still starting it. `ray status` shows their use"
    return (
        "too few nodes are up, and the autoscaler reports none starting. See `ray status`, or under KubeRay "
        "`kubectl describe pod`, and check that the launch file's `resources` or DIST_REC_NODES are true"
    )


@contextmanager
def requested(workers: int, placement: Placement) -> Iterator[PlacementGroup]:
    """Ask for room for the workers, which is what makes the autoscaler start nodes."""
    group = ray.util.placement_group([placement.resources] * workers)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def await_room(workers: int, placement: Placement, say: Callable[[str], None]) -> bool:
    """Wait until the workers would fit. False if nodes were lost that nothing will replace."""
    wait = wait_for(workers, placement, say)
    with requested(workers, placement) as group:
        wait.update(waiting=True)
        while not group.wait(POLL_SECONDS):
            if not placement.replaced and _room_on_live_nodes(placement) < workers:
                return False
            wait.update(waiting=True)
    wait.update(waiting=False)
    return True


def _room_on_live_nodes(placement: Placement) -> int:
    return sum(Nodes.of(node).hold(placement.cpus, placement.gpus) for node in ray.nodes() if node["Alive"])


def is_placed(group: PlacementGroup) -> bool:
    return placement_group_table(group)["state"] == "CREATED"


def job_holds_cpus() -> bool:
    """Whether any placement group of this job, such as a trial's or its workers', has its CPUs."""
    job = ray.get_runtime_context().get_job_id()  # a group's id ends with its job's
    return any(
        group["state"] == "CREATED" and any("CPU" in bundle for bundle in group["bundles"].values())
        for group_id, group in placement_group_table().items()
        if group_id.endswith(job)
    )


def is_alive(actor: Any) -> bool:
    """False while an actor waits for its place, at first or after losing its node."""
    return ray._private.state.actors(actor._actor_id.hex()).get("State") == "ALIVE"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
