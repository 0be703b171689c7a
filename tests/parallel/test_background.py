"""Counting and saving beside a GPU's work."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dist_rec import load
from dist_rec.commands.command import model_command_config
from dist_rec.commands.train.worker import fit_and_save
from dist_rec.config import TrainConfig
from dist_rec.core.errors import Interrupted
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.background import in_background
from dist_rec.parallel.world import World
from dist_rec.storage.storage import MANIFEST, Location
from dist_rec.training.checkpoints import Checkpoints
from tests.helpers import SMALL_NEXT, Quiet, leave_process_group

ALONE = World(torch.device("cpu"))


def test_the_work_runs_beside_the_block_and_its_failure_ends_it():
    has_entered = threading.Event()
    with in_background(ALONE, lambda hosts: has_entered.wait(60) and hosts.gather(3)) as future:
        has_entered.set()
    assert future.result() == [3]

    def fail(hosts):
        raise Interrupted("no space left")

    with pytest.raises(Interrupted, match="no space left"), in_background(ALONE, fail):
        pass


def test_a_failing_block_stops_the_work_and_does_not_outlive_it():
    def endless(hosts):
        while True:
            hosts.gather(None)

    with pytest.raises(KeyboardInterrupt), in_background(ALONE, endless) as future:
        raise KeyboardInterrupt
    assert future.done() and isinstance(future.exception(), CancelledError)


def train(data, out, world):
    config = model_command_config(TrainConfig, ["tafa_next", *SMALL_NEXT, "model.negatives=20", "epochs=1"])
    if world.leads:
        (Location.of(out) / MANIFEST).write_json({})
    world.barrier()
    fit_and_save(config, Prepared.open(Location.of(data)), Location.of(out), world, Quiet())


def rank_main(rank, data, folder):
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder / 'rendezvous'}", rank=rank, world_size=2)
    train(data, folder / "gpus", World.current(torch.device("cuda", rank)))
    leave_process_group()


@pytest.mark.gpu
def test_two_gpus_count_and_save_in_the_background_what_a_cpu_does(catalogued, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    torch.multiprocessing.spawn(rank_main, (catalogued, tmp_path), nprocs=2)
    for folder in "checkpoints", "checkpoints/refit/from-epoch-1":  # the last of each ended beside the saving
        assert Checkpoints(Location.of(tmp_path / "gpus" / folder)).position().epoch == 1
    train(catalogued, tmp_path / "cpu", ALONE)
    found, expected = (Bundle.open(Location.of(tmp_path / name)).model() for name in ("gpus", "cpu"))
    assert found.signals.keys() == expected.signals.keys()
    for name in found.feature_spec.tables:
        tables = (model.feature_store.table(name).matrix().toarray() for model in (found, expected))
        np.testing.assert_allclose(*tables, rtol=1e-4)
    assert len(load(tmp_path / "gpus", device="cpu").recommend("listener-0003", 5).table) == 5
