"""Two gloo ranks against one, through the product's loop."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from dist_rec.commands.command import model_command_config
from dist_rec.commands.train.worker import fit, fit_and_save
from dist_rec.config import TrainConfig
from dist_rec.core.devices import on_device
from dist_rec.data.prepared import Prepared
from dist_rec.models import MODELS
from dist_rec.models.base import Trained
from dist_rec.models.tafa_next import statistics
from dist_rec.parallel.world import World
from dist_rec.storage.shards import write_part
from dist_rec.storage.storage import MANIFEST, Location
from dist_rec.storage.tensors import write_tensors
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from tests.helpers import (
    SMALL_TAFA,
    Quiet,
    leave_process_group,
    manifest,
    run,
    saved_users,
    task_for,
    write_csv,
)

# How 41 users, the last of whom wrote nothing, are divided between two ranks.
DIVISIONS = {"even": 20, "uneven": 3, "one rank has no review": 40, "one rank has no user": 41}


def gradients_and_metrics(prepared, folder, world):
    task = task_for("tafa", prepared, *SMALL_TAFA, "model.dropout=0", "precision=fp32", world=world)
    loop = Loop(task, Checkpoints(Location.of(folder / "none")), Quiet())
    users = pa.concat_tables(task.data.shards("users").read())
    silent = users["user_id"].to_pylist().index("listener-0001")
    users = users.take([*[n for n in range(41) if n != silent][:40], silent])
    gradients = {}
    for division, cut in DIVISIONS.items():
        mine = users if world.size == 1 else (users[:cut], users[cut:])[world.rank]
        loop.backward(next(on_device([task.batch(mine, None)], world.device)), len(users))
        gradients |= {
            f"{division}: {name}": w.grad.cpu().clone() for name, w in task.model.named_parameters()
        }
    return gradients, task.evaluate("test")


def keep_gradients(prepared, folder, world):
    gradients, metrics = gradients_and_metrics(prepared, folder, world)
    write_tensors(Location.of(folder / f"{world.rank}.safetensors"), gradients)
    (folder / f"{world.rank}.json").write_text(json.dumps(metrics))


def nccl_main(rank, prepared, folder):
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.set_device(device := torch.device("cuda", rank))
    dist.init_process_group("nccl", f"file://{folder / 'rendezvous'}", rank=rank, world_size=2)
    keep_gradients(prepared, folder, World.current(device))
    leave_process_group()


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def kept(request, prepared, tmp_path_factory):
    if request.param == "gloo":
        return request.getfixturevalue("both_ranks")
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    torch.multiprocessing.spawn(nccl_main, (prepared, folder := tmp_path_factory.mktemp("nccl")), nprocs=2)
    return folder


def test_two_ranks_give_one_ranks_gradient_and_metrics(prepared, kept):
    gradients, metrics = gradients_and_metrics(prepared, kept, World(torch.device("cpu")))
    for rank in range(2):
        found = safetensors.torch.load_file(kept / f"{rank}.safetensors")
        torch.testing.assert_close(found, gradients, rtol=1e-3, atol=1e-8)
        assert json.loads((kept / f"{rank}.json").read_text()) == {
            n: pytest.approx(m) for n, m in metrics.items()
        }


SAMPLED = "model.negatives=20", "model.tied=false", "model.nce=0.01"


def both_ranks_main(rank, folders, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'rendezvous'}", rank=rank, world_size=2)
    world, out = World.current(torch.device("cpu")), Location.of(folder)
    cases = {
        name: (name,)
        for name, kind in MODELS.items()
        if issubclass(kind, Trained) or name in ("rp3beta", "bm25")
    }
    for case, (name, *words) in (cases | {"sampled": ("tafa_rank", *SAMPLED)}).items():
        task = task_for(name, folders[MODELS[name].kind], "batch_size=64", *words, world=world)
        assert fit(task, out / case, Quiet(), epochs=1).epoch == 1
        task.finish()
        replicated = {
            key: value for key, value in task.model.tensors().items() if not task.sharding.holds(key)
        }
        write_tensors(out / f"{case}-{rank}.safetensors", replicated)
    for case in FEW_USERS:
        config = model_command_config(TrainConfig, ["tafa_rank", "epochs=2", "model.negatives=2"])
        (out / case / MANIFEST).write_json({})
        results = fit_and_save(config, Prepared.open(Location.of(folders[case])), out / case, world, Quiet())
        (out / case / f"{rank}.json").write_json(results)
    keep_gradients(folders["reviews"], folder, world)
    statistics._TEXT_BLOCK_CELLS = 2000
    write_tensors(
        out / f"blocks.{rank}", task_for("tafa_rank", folders["reviews"], world=world).model.text.state_dict()
    )
    leave_process_group()


FEW_USERS = {"one shard": [10], "shards of 1 and 9": [1, 9], "fewer users than workers": [1]}


@pytest.fixture(scope="module")
def both_ranks(prepared, prepared_articles, tmp_path_factory):
    folder, folders = tmp_path_factory.mktemp("ranks"), {"reviews": prepared, "articles": prepared_articles}
    for case, sizes in FEW_USERS.items():
        rows = [
            {"user_id": user, "item_id": (user + n) % 9, "split": split}
            for user in range(sum(sizes))
            for n, split in enumerate(["train", "train", "train", "valid", "test"])
        ]
        folders[case] = data = folder / f"{case}, prepared"
        run("prepare", f"data={write_csv(folder / 'rows.csv', rows)}", f"out={data}")
        users, starts = pq.read_table(data / "users"), np.cumsum([0, *sizes])
        parts = [
            write_part(Location.of(data / "users"), f"part-{n:05d}.parquet", users.slice(starts[n], size))
            for n, size in enumerate(sizes)
        ]
        (data / MANIFEST).write_text(json.dumps(manifest(data) | {"shards": {"users": parts}}))
    torch.multiprocessing.spawn(both_ranks_main, (folders, folder), nprocs=2)
    return folder


def test_every_model_ends_an_epoch_the_same_on_both_ranks(both_ranks):
    firsts = list(both_ranks.glob("*-0.safetensors"))
    assert len(firsts) == 3 + sum(issubclass(kind, Trained) for kind in MODELS.values())
    for first in firsts:
        second = first.with_name(first.name.replace("-0.", "-1."))
        assert first.read_bytes() == second.read_bytes(), first.name


def test_two_ranks_find_the_statistics_that_one_does(prepared, both_ranks, monkeypatch):
    both = safetensors.torch.load_file(both_ranks / "tafa_rank-0.safetensors")
    alone = task_for("tafa_rank", prepared).model.tensors()
    for left, right in (
        ("statistics.neighbour_inputs", "statistics.neighbour_inputs"),
        ("text.words", "text.items"),
    ):
        torch.testing.assert_close(*(side[left] @ side[right].T for side in (both, alone)), atol=2e-3, rtol=0)
    monkeypatch.setattr(statistics, "_TEXT_BLOCK_CELLS", 2000)
    in_blocks = task_for("tafa_rank", prepared).model.text.state_dict()
    torch.testing.assert_close(safetensors.torch.load_file(both_ranks / "blocks.1"), dict(in_blocks))
    alike = [(items @ items.T).flatten() for items in (in_blocks["items"], alone["text.items"])]
    assert 0.8 < np.corrcoef(*alike)[0, 1] < 0.9999


@pytest.mark.parametrize("case", FEW_USERS)
def test_uneven_shards_and_idle_ranks_evaluate_each_user_once(both_ranks, case):
    users = sum(FEW_USERS[case])
    for rank in range(2):
        results = json.loads((both_ranks / case / f"{rank}.json").read_text())
        assert (results["epochs_run"], results["valid"]["ndcg"]["n"], results["test"]["ndcg"]["n"]) == (
            2,
            users,
            users,
        )
    assert saved_users(both_ranks / case)["user"].to_pylist() == list(range(users))
