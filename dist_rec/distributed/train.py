"""Running a function on every rank of a Ray Train worker group, and again if workers are lost."""

import logging
import os
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

import ray.train
import ray.train.torch
import torch

from dist_rec.core.errors import Interrupted, actionable, first_line
from dist_rec.core.observer import Observer
from dist_rec.distributed.cluster import Placement
from dist_rec.distributed.nodes import room_left
from dist_rec.distributed.relay import relayed
from dist_rec.distributed.waiting import await_room
from dist_rec.parallel.world import World
from dist_rec.storage.host_files import leaving_no_copies
from dist_rec.storage.storage import Location, not_shared

T = TypeVar("T")
_HOUR = 3600


def run_on_workers(
    work: Callable[[World, Observer], T],
    workers: int,
    placement: Placement,
    restarts: int,
    scratch: Location,
    observer: Observer,
) -> T:
    """Return the first rank's result. Ray Train keeps its own notes in `scratch`, removed afterwards.

    `work` checkpoints for itself, so a restart only calls it again. Ray Train's checkpoints cost a second
    each and resume by name whatever the config, and its restarts wait for ever for a node that is gone.
    """
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    # One more process, whose news nobody reads.
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
    # A library's long call may hold the GIL, and so miss every health check. A dead worker is noticed anyway.
    os.environ.setdefault("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", str(7 * 24 * _HOUR))
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    losses: list[float] = []
    while True:
        try:
            # Ray Train cannot tell a node that is booting from one that will never come, so the wait is ours.
            if await_room(workers, placement, observer.on_message):
                return _attempt(work, workers, placement, scratch, observer)
        except ray.train.TrainingFailedError as error:
            failures = list(getattr(error, "worker_failures", {}).values())
            # If one rank met a problem that users can act on, the others only lost their peer.
            for problem in filter(None, map(actionable, failures)):
                raise problem from error
            if "Unable to set up cluster storage" in str(error):
                raise not_shared(scratch.parent, "of a worker") from error
            if type(getattr(error, "controller_failure", None)).__name__ == "WorkerGroupStartupTimeoutError":
                observer.on_message(f"the room for {workers} workers was lost before they started")
            elif len(losses := [*(at for at in losses if at > time.time() - _HOUR), time.time()]) > restarts:
                if not any(hasattr(failure, "health_check_failure") for failure in failures):
                    raise
                raise Interrupted(
                    f"a worker was killed or ran out of memory, with restarts={restarts} used up; "
                    "the same command goes on from the last checkpoint"
                ) from error
            else:
                observer.on_message(
                    f"a worker failed ({first_line((*failures, error)[0])[:120]}); restarting"
                )
        if (room := room_left(placement)) < workers:
            observer.on_message(f"the nodes that are left hold {room} of the {workers} workers")
            workers = room


def _attempt(
    work: Callable[[World, Observer], T],
    workers: int,
    placement: Placement,
    scratch: Location,
    observer: Observer,
) -> T:
    with relayed(observer) as relay:

        def rank() -> T:
            torch.set_num_threads(placement.cpus)
            with leaving_no_copies():
                return work(World.current(ray.train.torch.get_device()), relay)

        failing = ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
        filesystem, path = scratch.resolve()  # given only a URL, Ray would miss a stand-in for GCS
        trainer = ray.train.torch.TorchTrainer(
            rank,
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=placement.gpus > 0, resources_per_worker=placement.resources
            ),
            torch_config=ray.train.torch.TorchConfig(backend="nccl" if placement.gpus else "gloo"),
            run_config=ray.train.RunConfig(
                name=uuid.uuid4().hex,
                storage_path=path,
                storage_filesystem=filesystem,
                failure_config=failing,
            ),
        )
        try:
            return trainer.fit().return_value
        finally:
            scratch.delete()
