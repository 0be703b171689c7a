"""Reaching a Ray cluster, and knowing what it can ever hold."""

import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import ray
from omegaconf import OmegaConf

from dist_rec.config import DeviceOptions
from dist_rec.core.credentials import keys_for_child_processes, require_workers_have_keys
from dist_rec.core.errors import DistRecError
from dist_rec.storage.storage import storage_root

Options = TypeVar("Options", bound=DeviceOptions)
_LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"  # `ray up` leaves it on the head node
_MOST_CPUS_BESIDE_A_GPU = 8
_GPU_SHARES = 1.0, 0.5, 0.25


@contextmanager
def connected() -> Iterator[None]:
    """Join the cluster that RAY_ADDRESS names, or run a private one for the length of the block."""
    storage_root()  # its URL may hold keys too
    if ray.is_initialized() or os.environ.get("RAY_ADDRESS"):
        require_workers_have_keys()
    if ray.is_initialized():
        yield
        return
    with keys_for_child_processes():
        _connect()
        try:
            yield
        finally:
            ray.shutdown()


def _connect() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Workers' progress and errors come back through us; their raw logs stay in Ray's session folder.
    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if os.environ.get("RAY_ADDRESS"):
            ray.init(**quiet)
        else:
            cpus = max(2, int(ray._private.utils.get_num_cpus()))  # two workers may share one core
            ray.init("local", num_cpus=cpus, include_dashboard=False, **quiet)
    except ConnectionError as error:
        raise DistRecError(f"cannot reach Ray at {os.environ.get('RAY_ADDRESS')}: {error}") from None


@dataclass(frozen=True)
class Nodes:
    """A type of node, and the most of them that there can be."""

    cpus: float
    gpus: float
    count: int = 1
    replaced: bool = False  # an autoscaler starts another when one is lost

    @classmethod
    def of(cls, node: dict[str, Any]) -> "Nodes":
        """An entry of `ray.nodes()`."""
        return cls(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))

    def hold(self, cpus: int, gpus: float) -> int:
        if 0 < gpus < 1:  # a share cannot straddle two GPUs
            by_gpus = self.gpus * int(1 / gpus + 1e-9)
        else:
            by_gpus = self.gpus // gpus if gpus else math.inf
        return self.count * int(min(self.cpus // cpus, by_gpus))


@dataclass(frozen=True)
class Placement:
    """What each worker reserves, and how many such workers the cluster can hold at once."""

    device: str
    cpus: int
    gpus: float
    slots: int
    replaced: bool = field(default=False, compare=False)
    wait_minutes: float | None = field(default=None, compare=False)

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, **({"GPU": self.gpus} if self.gpus else {})}


def launcher_nodes(config: dict[str, Any]) -> list[Nodes]:
    """The autoscaler's maximum, from a launcher config. Empty if that does not say."""
    nodes = []
    for name, kind in config.get("available_node_types", {}).items():
        resources = kind.get("resources", {})
        most = config.get("max_workers", 2)  # the launcher's own default
        count = min(kind.get("max_workers", most), most) + (name == config.get("head_node_type"))
        if "CPU" in resources:
            nodes.append(Nodes(resources["CPU"], resources.get("GPU", 0), count, replaced=True))
    return nodes


def declared_nodes(text: str) -> list[Nodes]:
    """From DIST_REC_NODES. KubeRay tells a job nothing of the workers that it could start."""
    try:
        nodes = [
            Nodes(float(n["CPU"]), float(n.get("GPU", 0)), int(n["count"]), True) for n in json.loads(text)
        ]
    except (ValueError, KeyError, TypeError):
        nodes = []
    if not nodes:
        raise DistRecError(f'DIST_REC_NODES={text}: write it as [{{"CPU": 32, "GPU": 4, "count": 8}}]')
    return nodes


def cluster_nodes() -> list[Nodes]:
    launcher = Path(_LAUNCHER_CONFIG).expanduser()
    if os.environ.get("RAY_ADDRESS") and (declared := os.environ.get("DIST_REC_NODES")):
        return declared_nodes(declared)
    if os.environ.get("RAY_ADDRESS") and launcher.exists():
        config: Any = OmegaConf.to_container(OmegaConf.load(launcher))
        if nodes := launcher_nodes(config):
            return nodes
    return [Nodes.of(node) for node in ray.nodes() if node["Alive"]]


def place(options: DeviceOptions, workers: int, nodes: list[Nodes], wanted: int | None = None) -> Placement:
    """Size the workers of one run, sharing the cores out among `wanted` workers in all.

    Ray would wait for ever for workers that it cannot place, so those are refused here.
    """
    all_cpus = sum(kind.cpus * kind.count for kind in nodes)
    all_gpus = sum(kind.gpus * kind.count for kind in nodes)
    device = options.wanted_device()
    gpus = float(options.gpus_per_worker or device == "cuda" or (device == "auto" and all_gpus > 0))
    if gpus > 1 and not gpus.is_integer():
        raise DistRecError(f"gpus_per_worker={gpus:g}: above 1 it must be a whole number")
    if 0 < gpus < 1 and workers > 1:
        raise DistRecError(
            f"gpus_per_worker={gpus:g} with workers={workers}: NCCL needs a GPU for each worker"
        )

    def slots(cpus: int) -> int:
        return sum(kind.hold(cpus, gpus) for kind in nodes)

    cpus = options.cpus_per_worker
    if cpus is None:
        most = _MOST_CPUS_BESIDE_A_GPU if gpus else int(max(kind.cpus for kind in nodes))
        # Beside GPUs, take no more cores than leaves every GPU usable.
        enough = slots(1) if gpus else min(wanted or workers, slots(1))
        cpus = next((count for count in range(most, 1, -1) if slots(count) >= enough > 0), 1)
    if slots(cpus) < workers:
        raise DistRecError(
            f"workers={workers}, each with {cpus} CPU and {gpus:g} GPU, can never be placed: the cluster "
            f"holds at most {slots(cpus)} ({all_cpus:g} CPUs and {all_gpus:g} GPUs in all)"
        )
    device = "cuda" if gpus else "cpu"
    return Placement(device, cpus, gpus, slots(cpus), nodes[0].replaced, options.wait_minutes)


def without_gpus(options: Options, nodes: list[Nodes], wanted: int, fits_head: bool) -> Options:
    """The options for `wanted` workers that need no GPU, sized to start no GPU node for its cores.

    Where the only other node is a head that is too small for the work, they share one GPU node.
    """
    options = replace(options, device="cpu", gpus_per_worker=None)
    if options.cpus_per_worker or not any(kind.gpus and kind.replaced for kind in nodes):
        return options
    plain = [kind for kind in nodes if not kind.gpus and kind.hold(1, 0)]
    if sum(kind.count for kind in plain) < (1 if fits_head else 2):
        plain = [replace(max(nodes, key=lambda kind: kind.cpus), count=1)]
    return replace(options, cpus_per_worker=place(options, 1, plain, wanted).cpus)


def sharing_gpus(options: Options, nodes: list[Nodes], wanted: int) -> Options:
    """The options for `wanted` small workers, each with the largest share of a GPU that lets all run at once.

    They are fitted on the GPUs that are there or, where nodes start on demand, on those of one node.
    """
    if options.gpus_per_worker is not None or options.device == "cpu" or not any(k.gpus for k in nodes):
        return options
    if nodes[0].replaced:
        nodes = [replace(max(nodes, key=lambda kind: kind.gpus), count=1)]

    def at_once(share: float) -> int:
        return min(wanted, sum(kind.hold(options.cpus_per_worker or 1, share) for kind in nodes))

    return replace(options, gpus_per_worker=max(_GPU_SHARES, key=at_once))  # a tie goes to the larger share
