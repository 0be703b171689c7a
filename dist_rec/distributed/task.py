"""Running one function where the cluster's GPUs are."""

from collections.abc import Callable
from typing import TypeVar

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dist_rec.core.devices import local_device
from dist_rec.core.observer import Observer
from dist_rec.distributed.cluster import Placement
from dist_rec.distributed.executor import result_of
from dist_rec.distributed.relay import relayed
from dist_rec.distributed.waiting import POLL_SECONDS, is_placed, requested, wait_for
from dist_rec.parallel.world import World
from dist_rec.storage.host_files import leaving_no_copies

T = TypeVar("T")


def run_on_one_worker(work: Callable[[World, Observer], T], placement: Placement, observer: Observer) -> T:
    wait = wait_for(1, placement, observer.on_message)
    with relayed(observer) as relay, requested(1, placement) as group:

        def task() -> T:
            torch.set_num_threads(placement.cpus)
            with leaving_no_copies():
                return work(World(local_device(placement.device)), relay)

        in_group = PlacementGroupSchedulingStrategy(group)
        remote = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus, scheduling_strategy=in_group)
        call = remote(task).remote()
        while not ray.wait([call], timeout=POLL_SECONDS)[0]:
            wait.update(waiting=not is_placed(group))
        return result_of(call)
