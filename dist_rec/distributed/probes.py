"""A process on every live node, and on new nodes of each type that the autoscaler has not started."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_rec.core.console import say
from dist_rec.core.errors import NoWorkers
from dist_rec.distributed.autoscaler import Autoscaler
from dist_rec.distributed.cluster import Nodes, cluster_nodes
from dist_rec.distributed.waiting import POLL_SECONDS, Wait, why_waiting

T = TypeVar("T")
_CALL_SECONDS = 300
_NODES_OF_A_TYPE = 2  # so that they can try a collective


@dataclass(frozen=True)
class Probe:
    actor: Any
    address: str  # the node's, with the start of its id, since one host may run several
    size: str
    has_gpu: bool

    def rendezvous(self) -> str:
        """A free port on this node, at which a process group can meet."""
        return ray.get(self.actor.rendezvous.remote())


def nodes_to_start(kinds: list[Nodes], alive: list[Nodes], use_gpus: bool) -> list[Nodes]:
    """One entry for each node that is needed beside those alive."""
    missing = []
    for kind in kinds:
        if kind.replaced and kind.cpus and (use_gpus or not kind.gpus):
            up = sum((node.cpus, node.gpus) == (kind.cpus, kind.gpus) for node in alive)
            missing += [kind] * (min(_NODES_OF_A_TYPE, kind.count) - up)
    return missing


def _actor_class() -> Any:
    """A local class is sent by value, so it also starts on a node that lacks dist_rec."""

    class Caller:
        def node(self) -> str:
            return ray.get_runtime_context().get_node_id()

        def rendezvous(self) -> str:
            with socket.socket() as free:
                free.bind(("", 0))
                return f"tcp://{ray.util.get_node_ip_address()}:{free.getsockname()[1]}"

        def call(self, function: Callable[[], T]) -> T:
            return function()

    # After a check that crashed its process, the next ones still run.
    return ray.remote(max_restarts=-1)(Caller)


@contextmanager
def probing(use_gpus: bool, wait_minutes: float | None) -> Iterator[tuple[list[Probe], str | None]]:
    """Yield the probes that started in time, and why the others did not."""
    caller, autoscaler = _actor_class(), Autoscaler()
    alive = [node for node in ray.nodes() if node["Alive"]]
    actors = [
        caller.options(
            num_cpus=0,
            num_gpus=min(1, Nodes.of(node).gpus) if use_gpus else 0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote()
        for node in alive
    ]
    new = nodes_to_start(cluster_nodes(), [Nodes.of(node) for node in alive], use_gpus)
    if new:
        say(f"asking the autoscaler for more nodes: {'; '.join(map(_size, new))}")
    # Asking for all that a type has selects that type, and a node for each request.
    elsewhere = {"ray.io/node-id": f"!in({','.join(node['NodeID'] for node in alive)})"}
    actors += [
        caller.options(num_cpus=kind.cpus, num_gpus=kind.gpus, label_selector=elsewhere).remote()
        for kind in new
    ]
    try:
        wait = Wait(
            "the nodes to check", lambda: why_waiting(autoscaler, enough_nodes=not new), wait_minutes, say
        )
        yield _started(actors, wait, use_gpus)
    finally:
        for actor in actors:
            ray.kill(actor)


def _started(actors: list[Any], wait: Wait, use_gpus: bool) -> tuple[list[Probe], str | None]:
    calls = [actor.node.options(max_task_retries=-1).remote() for actor in actors]
    missing = None
    try:
        wait.update(waiting=True)
        while len(ready := ray.wait(calls, num_returns=len(calls), timeout=POLL_SECONDS)[0]) < len(calls):
            wait.update(waiting=True)
        wait.update(waiting=False)
    except NoWorkers:
        missing = (
            f"{len(calls) - len(ready)} of {len(calls)} did not come within wait_minutes: {wait.reason()}"
        )
    nodes = {node["NodeID"]: node for node in ray.nodes()}
    probes = []
    for actor, call in zip(actors, calls, strict=True):
        if call not in ready:
            ray.kill(actor)  # or its node might yet be started, for nothing
        elif isinstance(node_id := _outcome(call), Exception):
            missing = missing or f"a node could not start a process: {node_id}"
        else:
            kind = Nodes.of(nodes[node_id])
            address = f"{nodes[node_id]['NodeManagerAddress']}/{node_id[:6]}"
            probes.append(Probe(actor, address, _size(kind), use_gpus and kind.gpus > 0))
    return probes, missing


def call_each(probes: Sequence[Probe], functions: Sequence[Callable[[], T]]) -> list[T | Exception]:
    """Call a function on each probe, all at once. A call that fails, crashes or hangs gives its error."""
    restarted = [probe.actor.node.options(max_task_retries=-1).remote() for probe in probes]
    ray.wait(restarted, num_returns=len(restarted), timeout=_CALL_SECONDS)
    calls = [probe.actor.call.remote(function) for probe, function in zip(probes, functions, strict=True)]
    start = time.monotonic()
    while late := ray.wait(calls, num_returns=len(calls), timeout=_CALL_SECONDS / 5)[1]:
        if (waited := time.monotonic() - start) >= _CALL_SECONDS:
            break
        say(f"{len(late)} of the nodes have not answered after {waited:.0f} s")
    results: list[T | Exception] = []
    for probe, call in zip(probes, calls, strict=True):
        if call in late:
            ray.kill(probe.actor, no_restart=False)
        results.append(TimeoutError(f"no answer in {_CALL_SECONDS} s") if call in late else _outcome(call))
    return results


def _outcome(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        return error.cause
    except ray.exceptions.RayError:
        return RuntimeError("its process died, or its node was lost")


def _size(kind: Nodes) -> str:
    return f"{kind.cpus:g} CPU" + (f", {kind.gpus:g} GPU" if kind.gpus else "")
