"""Where work runs: in this process, or on Ray. Ray and torch are imported only when they are needed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, TypeVar

from dist_rec.config import DeviceOptions, TrainConfig, UpdateConfig
from dist_rec.core.cores import fit_thread_pools
from dist_rec.storage.steps import Executor, ThisProcess
from dist_rec.storage.storage import Location

if TYPE_CHECKING:
    from dist_rec.core.observer import Observer
    from dist_rec.parallel.world import World

T = TypeVar("T")
Work = Callable[["World", "Observer"], T]
Launch = Callable[[Work[T], Location, "Observer"], T]  # the location is scratch space


def on_a_cluster() -> bool:
    """`ray job submit` sets RAY_ADDRESS, and so can a user."""
    return bool(os.environ.get("RAY_ADDRESS"))


def this_process(options: DeviceOptions) -> "World":
    import torch

    from dist_rec.core.devices import local_device
    from dist_rec.parallel.world import World

    fit_thread_pools()
    if options.cpus_per_worker:
        torch.set_num_threads(options.cpus_per_worker)
    return World(local_device(options.wanted_device()))


def require_shared(inputs: Sequence[Location], outputs: Sequence[Location]) -> None:
    """On a cluster, refuse paths that not every node sees."""
    if on_a_cluster():
        from dist_rec.distributed import cluster, nodes

        with cluster.connected():
            nodes.require_shared(inputs, outputs)


@contextmanager
def executor_for(
    options: DeviceOptions, inputs: Sequence[Location], outputs: Sequence[Location]
) -> Iterator[Executor]:
    if not on_a_cluster():
        yield ThisProcess(lambda: this_process(options).device.type, options.cpus_per_worker)
        return
    from dist_rec.distributed.cluster import connected
    from dist_rec.distributed.executor import ClusterExecutor

    with connected():
        require_shared(inputs, outputs)
        with closing(ClusterExecutor(options)) as executor:
            yield executor


@contextmanager
def launcher(config: TrainConfig | UpdateConfig) -> Iterator[Launch]:
    """Yield a function that runs work on every rank. Hardware that cannot be had is refused first."""
    workers = config.workers or 1
    if workers == 1 and not on_a_cluster():
        world = this_process(config)
        yield lambda work, scratch, observer: work(world, observer)
        return
    from dist_rec.distributed.cluster import cluster_nodes, connected, place
    from dist_rec.distributed.train import run_on_workers

    with connected():
        placement = place(config, workers, cluster_nodes())
        yield lambda work, scratch, observer: run_on_workers(
            work, workers, placement, config.restarts, scratch, observer
        )


def run_once(work: Work[T], options: DeviceOptions, inputs: Sequence[Location], observer: "Observer") -> T:
    """Run here, or in a job on one of the cluster's workers, since the driver's node may have no GPU."""
    if not on_a_cluster():
        return work(this_process(options), observer)
    from dist_rec.distributed.cluster import cluster_nodes, connected, place
    from dist_rec.distributed.task import run_on_one_worker

    with connected():
        require_shared(inputs, [])
        return run_on_one_worker(work, place(options, 1, cluster_nodes()), observer)
