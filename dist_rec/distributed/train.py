"""Running a function on every rank of a Ray Train worker group."""

import logging
import os
import uuid
from collections.abc import Callable
from typing import TypeVar

import ray.train
import ray.train.torch
import torch

from dist_rec.distributed.cluster import Placement
from dist_rec.distributed.relay import relayed
from dist_rec.errors import DistRecError, actionable
from dist_rec.storage import Location
from dist_rec.training.loop import Observer
from dist_rec.training.world import World

T = TypeVar("T")


def run_on_workers(
    work: Callable[[World, Observer], T],
    workers: int,
    placement: Placement,
    scratch: Location,
    observer: Observer,
) -> T:
    """Return the first rank's result. Ray Train keeps its own notes in `scratch`, removed afterwards.

    `work` checkpoints for itself. Ray Train's checkpoints cost a second each and resume by name
    whatever the config, so they are not used.
    """
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    with relayed(observer) as relay:

        def rank() -> T:
            torch.set_num_threads(placement.cpus)
            return work(World.current(ray.train.torch.get_device()), relay)

        trainer = ray.train.torch.TorchTrainer(
            rank,
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=placement.gpus > 0, resources_per_worker=placement.resources
            ),
            torch_config=ray.train.torch.TorchConfig(backend="nccl" if placement.gpus else "gloo"),
            run_config=ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=scratch.uri),
        )
        try:
            return trainer.fit().return_value
        except ray.train.TrainingFailedError as error:
            raise _cause(error) from error
        finally:
            scratch.delete()


def _cause(error: Exception) -> Exception:
    """The failure that users can act on, if a worker had one; the other ranks only lost their peer."""
    failures = list(getattr(error, "worker_failures", {}).values())
    for problem in filter(None, map(actionable, failures)):
        return problem
    if any(hasattr(failure, "health_check_failure") for failure in failures):
        return DistRecError("a worker was killed or ran out of memory; run the same command to resume")
    return error
