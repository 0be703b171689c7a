"""Asking each live node a question."""

import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_rec.core.errors import Interrupted
from dist_rec.distributed.cluster import Nodes, Placement
from dist_rec.storage.storage import Location, not_shared

T = TypeVar("T")


def _ask(question: Callable[[], T], nodes: Iterable[dict[str, Any]]) -> list[tuple[dict[str, Any], T]]:
    """The answers of the nodes that give one. For a lost node this waits until Ray has noticed."""
    task, answers = ray.remote(num_cpus=0, max_retries=0)(question), []
    calls = [
        (
            node,
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)).remote(),
        )
        for node in nodes
        if node["Alive"]
    ]
    for node, call in calls:
        with suppress(ray.exceptions.RayError):
            answers.append((node, ray.get(call)))
    return answers


def room_left(placement: Placement) -> int:
    """The workers that the cluster can still hold. Ray lists a killed node as alive for some seconds."""
    if placement.replaced:
        return placement.slots
    answering = (Nodes.of(node) for node, _ in _ask(lambda: None, ray.nodes()))
    if not (room := sum(node.hold(placement.cpus, placement.gpus) for node in answering)):
        raise Interrupted("no node is left that holds a worker; the same command goes on once one is")
    return room


def require_shared(inputs: Iterable[Location], outputs: Iterable[Location]) -> None:
    """Refuse a local path that another node does not see. An output is tried with a file beside it."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    if not others:
        return
    with ExitStack() as probes:
        places = {place.uri: place for place in inputs if place.is_local}
        for out in filter(lambda place: place.is_local, outputs):
            folder = out.parent
            while not folder.exists():
                folder = folder.parent
            probe = (out if out.is_folder() else folder) / f".{uuid.uuid4().hex[:8]}.partial"
            probe.write_bytes(b"")
            probes.callback(probe.delete)
            places[probe.uri] = out
        # A path may lead into a zip file or a workbook, which only its own `exists` knows.
        asked = {path: out if out.uri == path else Location(path) for path, out in places.items()}
        for node, unseen in _ask(lambda: [path for path in asked if not asked[path].exists()], others):
            if unseen:
                raise not_shared(places[unseen[0]], node["NodeManagerHostname"])
