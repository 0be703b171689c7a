"""Where work runs: in this process, or on Ray. Ray is imported only when it is needed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from dist_rec.config import DeviceOptions
from dist_rec.storage import Location
from dist_rec.training.loop import Observer
from dist_rec.training.world import World, local_device

T = TypeVar("T")
Work = Callable[[World, Observer], T]
Launch = Callable[[Work[T], Location, Observer], T]  # the location is scratch space


def on_a_cluster() -> bool:
    """`ray job submit` sets RAY_ADDRESS, and so can a user."""
    return bool(os.environ.get("RAY_ADDRESS"))


def this_process(options: DeviceOptions) -> World:
    if options.cpus_per_worker:
        torch.set_num_threads(options.cpus_per_worker)
    return World(local_device(options.wanted_device()))


@contextmanager
def launcher(options: DeviceOptions, workers: int) -> Iterator[Launch]:
    """Yield a function that runs work on every rank. Hardware that cannot be had is refused first."""
    if workers == 1 and not on_a_cluster():
        world = this_process(options)
        yield lambda work, scratch, observer: work(world, observer)
        return
    from dist_rec.distributed.cluster import cluster_nodes, connected, place
    from dist_rec.distributed.train import run_on_workers

    with connected():
        placement = place(options, workers, cluster_nodes())
        yield lambda work, scratch, observer: run_on_workers(work, workers, placement, scratch, observer)


def run_once(work: Work[T], options: DeviceOptions, observer: Observer) -> T:
    """Run here, or in a job on one of the cluster's workers, since the driver's node may have no GPU."""
    if not on_a_cluster():
        return work(this_process(options), observer)
    from dist_rec.distributed.cluster import cluster_nodes, connected, place
    from dist_rec.distributed.task import run_on_one_worker

    with connected():
        return run_on_one_worker(work, place(options, 1, cluster_nodes()), observer)
