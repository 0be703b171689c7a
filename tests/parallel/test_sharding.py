"""`tafa_rank` and `tafa_next` with their item tables sharded over four ranks, against one rank."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

from dist_rec import load
from dist_rec.commands.command import model_command_config
from dist_rec.commands.train.worker import fit_and_save
from dist_rec.config import TrainConfig
from dist_rec.data.prepared import Prepared
from dist_rec.parallel.world import World
from dist_rec.storage.storage import MANIFEST, Location
from dist_rec.storage.tensors import read_tensors, write_tensors
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from tests.helpers import (
    SMALL_RANK,
    Quiet,
    leave_process_group,
    same_weights,
    saved_users,
    task_for,
)

ALONE = World(torch.device("cpu"))
SAMPLED = [*SMALL_RANK, "model.negatives=20", "model.tied=false", "model.nce=0.01", "precision=fp32"]
# Nothing is hidden and a step holds every user, so that only the sharding can make ranks differ from one.
EXACT = [*SAMPLED, "model.hidden=0", "model.text_only=0", "batch_size=150", "epochs=2", "clip_norm=5"]
RANDOM = [*SAMPLED, "epochs=3", "patience=null", "checkpoint_minutes=0"]
NEXT = [*EXACT, "model.sequence_dim=8", "model.catalogue_dim=4", "model.dropout=0", "model.temperature=0.2"]
CUTS = [0, 3, 3, 30, 41]  # of 41 users among the ranks; one rank has none


def gradients(prepared, folder, world):
    """Of the dense weights and of this rank's rows, with the size of all that it holds for its items."""
    task = task_for("tafa_rank", prepared, *EXACT, world=world)
    loop = Loop(task, Checkpoints(Location.of(folder / "none")), Quiet())
    users = pa.concat_tables(task.data.shards("users").read())[:41]
    mine = users if world.size == 1 else users[CUTS[world.rank] : CUTS[world.rank + 1]]
    batch = task.batch(mine, np.random.default_rng(0))
    loop.backward(batch, len(users))
    found = {name: weight.grad for name, weight in task.model.named_parameters() if weight.grad is not None}
    sparse = task.row_gradients(batch)
    for name, table in loop.row_optimizer.tables.items():
        found[name] = torch.zeros_like(table.weight).index_copy(0, sparse[table].rows, sparse[table].values)
    state = task.model.tensors() | loop.average.tensors(), loop.row_optimizer.moments
    tables = [value for part in state for value in part.values() if value.shape[:1] in ((96,), (24,))]
    return found | {"bytes": torch.tensor(sum(table.nbytes for table in tables))}


def train(prepared, out, words, world, observer=None, name="tafa_rank"):
    config, run = model_command_config(TrainConfig, [name, *words]), Location.of(out)
    if world.leads:
        (run / MANIFEST).write_json({})
    world.barrier()
    results = fit_and_save(config, Prepared.open(Location.of(prepared)), run, world, observer or Quiet())
    if world.leads:
        (out / "results.json").write_text(json.dumps(results))


class Killing(Quiet):
    def on_epoch(self, record):
        if record["epoch"] == 2:
            os.kill(os.getpid(), 9)
        return True


def four_ranks_main(rank, prepared, catalogued, folder, phase):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / phase}", rank=rank, world_size=4)
    world = World.current(torch.device("cpu"))
    if phase == "first":
        write_tensors(Location.of(folder / f"gradients.{rank}"), gradients(prepared, folder, world))
        train(prepared, folder / "exact", EXACT, world)
        train(prepared, folder / "unbroken", RANDOM, world)
        train(prepared, folder / "killed", RANDOM, world, Killing())
    else:
        train(prepared, folder / "killed", RANDOM, world)
        train(prepared, folder / "begun alone", EXACT, world)
        train(catalogued, folder / "next", NEXT, world, name="tafa_next")
    leave_process_group()


@pytest.fixture(scope="module")
def four_ranks(prepared, catalogued, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    # Ranks forked from one server import the package once, not four times.
    torch.multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
    options = {"nprocs": 4, "start_method": "forkserver"}
    with pytest.raises(
        (torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException)
    ):
        torch.multiprocessing.start_processes(
            four_ranks_main, (prepared, catalogued, folder, "first"), **options
        )
    assert (folder / "unbroken/results.json").exists() and not (folder / "killed/results.json").exists()
    shutil.copytree(folder / "killed", folder / "as killed")
    train(prepared, folder / "begun alone", [*EXACT, "epochs=1"], ALONE)
    shutil.rmtree(folder / "begun alone/model")  # or the four ranks would save theirs beside it
    torch.multiprocessing.start_processes(
        four_ranks_main, (prepared, catalogued, folder, "second"), **options
    )
    return folder


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_each_rank_holds_its_share_and_the_gradients_are_one_ranks(prepared, four_ranks):
    alone = gradients(prepared, four_ranks, ALONE)
    ranks = [read_tensors(Location.of(four_ranks / f"gradients.{rank}")) for rank in range(4)]
    whole = alone.pop("bytes")
    assert all(found["bytes"] <= 0.35 * whole for found in ranks)
    assert len(alone) == 5
    for name, expected in alone.items():
        found = torch.cat([rank[name] for rank in ranks]) if name.endswith(".weight") else ranks[3][name]
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=2e-3 * expected.abs().max())


@pytest.mark.parametrize("name", ["exact", "begun alone"])
def test_a_sharded_run_scores_and_serves_as_one_rank_does(prepared, four_ranks, tmp_path, name):
    train(prepared, tmp_path, EXACT, ALONE)
    folders = tmp_path, four_ranks / name
    alone, sharded = map(results, folders)
    assert sharded["world_size"] == 4 and sharded["blend"] == pytest.approx(alone["blend"], abs=0.02)
    assert sharded["test"]["ndcg"] == pytest.approx(alone["test"]["ndcg"], abs=3e-3)
    users = saved_users(tmp_path)["user_id"].to_pylist()
    for ask in (lambda model: model.recommend(users, 5), lambda model: model.recommend_new(["jazz-03"], 5)):
        expected, found = (ask(load(folder / "model")).table for folder in folders)
        assert found["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=0.03)
        assert np.mean(found["item_id"].to_numpy() == expected["item_id"].to_numpy()) > 0.97


def test_tafa_next_sharded_scores_and_serves_as_on_one_rank(catalogued, four_ranks, tmp_path):
    train(catalogued, tmp_path, NEXT, ALONE, name="tafa_next")
    folders = tmp_path, four_ranks / "next"
    alone, sharded = map(results, folders)
    assert sharded["world_size"] == 4 and sharded["reranker"]["lists"] == alone["reranker"]["lists"] > 60
    assert sharded["blend"] == pytest.approx(alone["blend"], abs=0.02)
    assert sharded["test"]["ndcg"] == pytest.approx(alone["test"]["ndcg"], abs=0.02)
    expected, found = (
        load(folder / "model").recommend_new(["jazz-03"], 100).table.sort_by("item_id") for folder in folders
    )
    assert len(found) == 99 and np.corrcoef(found["score"], expected["score"])[0, 1] > 0.95


def test_a_killed_sharded_run_resumes_bit_for_bit(four_ranks):
    assert Checkpoints(Location.of(four_ranks / "as killed/checkpoints")).position().epoch in (1, 2)
    assert same_weights(four_ranks / "killed", four_ranks / "unbroken")
    assert len(list((four_ranks / "killed/checkpoints").glob("*/optimizer.rows-*"))) == 4


def test_a_sharded_checkpoint_resumes_on_one_rank(prepared, four_ranks, tmp_path):
    out = shutil.copytree(four_ranks / "as killed", tmp_path / "run")
    train(prepared, out, RANDOM, ALONE)
    resumed, unbroken = results(out), results(four_ranks / "unbroken")
    assert resumed["history"][0]["loss"] == unbroken["history"][0]["loss"] and resumed["epochs_run"] == 3
    assert resumed["history"][2]["loss"] == pytest.approx(unbroken["history"][2]["loss"], rel=0.15)
    assert resumed["valid"]["ndcg"]["mean"] == pytest.approx(unbroken["valid"]["ndcg"]["mean"], abs=0.02)


def test_a_run_that_began_with_the_whole_softmax_resumes_with_a_sampled_one(prepared, tmp_path):
    """The first release sampled only beyond 32,768 items, so its runs on fewer come back sampled."""
    train(prepared, tmp_path, [*RANDOM, "model.negatives=0", "epochs=2"], ALONE)
    before = results(tmp_path)
    train(prepared, tmp_path, RANDOM, ALONE)
    after = results(tmp_path)
    assert after["history"][:2] == before["history"] and after["epochs_run"] == 3
    assert after["history"][2]["score"] > 0.95 * before["history"][1]["score"]


def counted_main(rank, prepared, folder):
    import pretend_gpu

    torch.cuda.set_device(device := torch.device("cuda", rank))
    dist.init_process_group("nccl", f"file://{folder / 'rendezvous'}", rank=rank, world_size=2)
    world = World.current(device)
    train(prepared, folder / "exact", EXACT, world)
    train(prepared, folder / "next", NEXT, world, name="tafa_next")
    for name in "tafa_rank", "tafa_next":
        task = task_for(name, prepared, *SAMPLED, "precision=auto", world=world)
        loop = Loop(task, Checkpoints(Location.of(folder / "none")), Quiet())
        loop.train_epoch()
        batches = task.batches(1)
        loop.step(*next(batches))  # an epoch begins with one sync, to agree on its shapes
        with pretend_gpu.counting() as counts:
            loop.step(*next(batches))
        found = counts.copies_to_device, counts.syncs.total(), counts.collectives.total()
        assert found == (0, 0, 4), f"{name}: {counts}"
    leave_process_group()


def test_a_step_on_two_gpus_has_four_collectives_and_no_sync(catalogued, tmp_path, counting):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    torch.multiprocessing.spawn(counted_main, (catalogued, tmp_path), nprocs=2)
    train(catalogued, tmp_path / "alone", [*EXACT, "model.negatives=96"], ALONE)
    sharded, alone = (results(tmp_path / name)["test"]["ndcg"]["mean"] for name in ("exact", "alone"))
    assert sharded == pytest.approx(alone, abs=0.02)
