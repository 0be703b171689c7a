"""Running one function where the cluster's GPUs are."""

from collections.abc import Callable
from typing import TypeVar

import ray
import torch

from dist_rec.devices import local_device
from dist_rec.distributed.cluster import Placement
from dist_rec.distributed.executor import result_of
from dist_rec.distributed.relay import relayed
from dist_rec.observer import Observer
from dist_rec.training.world import World

T = TypeVar("T")


def run_on_one_worker(work: Callable[[World, Observer], T], placement: Placement, observer: Observer) -> T:
    with relayed(observer) as relay:

        def task() -> T:
            torch.set_num_threads(placement.cpus)
            return work(World(local_device(placement.device)), relay)

        return result_of(ray.remote(task).options(num_cpus=placement.cpus, num_gpus=placement.gpus).remote())
