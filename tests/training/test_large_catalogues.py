"""A catalogue that counts as large: its index from training to updates, and the scores of samples."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

from benchmarks.generated import write_events, write_later_events
from dist_rec import load
from dist_rec.core.errors import DistRecError
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.search import shortlist_index
from dist_rec.search.sign_codes import SignCodes
from dist_rec.storage.storage import Location
from dist_rec.training import item_task
from tests.helpers import SMALL_NEXT, leave_process_group, run, task_for

CPU = torch.device("cpu")
ROWS = 60_000
WORDS = (
    *SMALL_NEXT,
    "model.dim=32",
    "model.negatives=64",
    "model.pool=50",
    "batch_size=512",
    "valid_sample=300",
)
USERS = [f"user-{number}" for number in range(1000, 1300)]


def count_as_large(patch):
    patch.setattr(shortlist_index, "FEWEST_CODED", 1000)
    patch.setattr(shortlist_index, "_FEWEST_CELLS", 0)
    patch.setattr("dist_rec.search.calibration._ITEMS_PER_PLACE", 2)
    patch.setattr("dist_rec.training.item_index._UNMEASURED_LENGTH", 200)
    patch.setattr("dist_rec.training.item_index._MEASURED_USERS", 200)
    patch.setattr("dist_rec.models.tafa_next.task._RERANKER_USERS", 400)
    patch.setattr("dist_rec.models.tafa_next.task._QUICK_RERANKER_USERS", 200)
    patch.setattr(item_task, "_MOST_SCORED_CASES", 1000)
    patch.setattr(item_task, "_SAMPLED_CASES", 700)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with pytest.MonkeyPatch.context() as patch:
        count_as_large(patch)
        run("prepare", f"data={write_events(folder / 'log', ROWS)}", f"out={folder}/prepared")
        run(
            "train",
            "tafa_next",
            f"data={folder}/prepared",
            *WORDS,
            "epochs=1",
            "refit=true",
            f"out={folder}/run",
        )
        yield folder


def recall(model, exact, **rules):
    found, wanted = (
        one.recommend(USERS, 50, **rules).table.select(["user_id", "item_id"]) for one in (model, exact)
    )
    return len(found.join(wanted, found.column_names, join_type="inner")) / len(wanted)


def test_the_scores_say_that_they_are_of_a_sample_and_of_an_approximate_search(folder, capsys):
    results = json.loads((folder / "run/metrics.json").read_text())
    how = results["scoring"]["test"]
    assert results["test"]["ndcg"]["n"] == 700 and how["sampled_users"] < how["users"] == ROWS // 10
    assert 0.95 <= how["recall"] <= 1 and 0.95 <= results["history"][0]["recall"] <= 1
    assert (
        f"The test scores are of a random {how['sampled_users']:,} of the 6,000" in results["scored_against"]
    )
    assert "of an approximate search" in results["scored_against"]
    # The saved model has the very index that was scored, and `evaluate` scores everyone.
    run("evaluate", f"run={folder}/run", f"out={folder}/all.json")
    assert f"shortlist={how['shortlist']}" in capsys.readouterr().err
    everyone = json.loads((folder / "all.json").read_text())["test"]["ndcg"]
    assert everyone["n"] > 1000
    assert results["test"]["ndcg"]["mean"] == pytest.approx(
        everyone["mean"], abs=results["test"]["ndcg"]["ci95"] * 1.5
    )


def test_a_sample_has_its_share_of_the_users_without_a_training_row(tmp_path, monkeypatch):
    """Only those users want the popular item, so a sample without them would find no hit."""
    rows = [(user, item, "train") for user in range(6000) for item in (0, 1 + user % 100)]
    rows += [(user, 200 + user % 100, "test") for user in range(0, 6000, 2)]
    rows += [(user, 300 + user % 100, "valid") for user in range(200)]
    rows += [(user, 0, "test") for user in range(6000, 7500)]
    table = pa.table(list(zip(*rows, strict=True)), ["user_id", "item_id", "split"])
    pq.write_table(table, tmp_path / "rows.parquet")
    run("prepare", f"data={tmp_path}/rows.parquet", f"out={tmp_path}/prepared")
    count_as_large(monkeypatch)
    task = task_for("popular", tmp_path / "prepared")
    users = np.concatenate([block["user"] for block in task.scored_users("test", quick=False).in_order()])
    assert len(np.unique(users)) == len(users) < 1500
    assert np.mean(users >= 6000) == pytest.approx(1500 / 7500, abs=0.005)
    run("train", "popular", f"data={tmp_path}/prepared", "refit=false", f"out={tmp_path}/run")
    ndcg = json.loads((tmp_path / "run/metrics.json").read_text())["test"]["ndcg"]
    assert ndcg["n"] == 700 and ndcg["mean"] == pytest.approx(1500 / 4500, abs=0.03)


def test_the_served_lists_have_the_stated_recall(folder):
    exact = load(folder / "run", index="exact")
    for target in 0.9, 0.99:
        model = load(folder / "run", recall=target)
        found = recall(model, exact)
        assert model.measured_recall >= target and found == pytest.approx(model.measured_recall, abs=0.02)
        assert recall(model, exact, popularity=0) >= target - 0.01
    assert exact.measured_recall is None


def test_similar_items_are_exact_without_a_copy_and_an_export_of_them_is_approximate(
    folder, tmp_path, capsys
):
    items = [f"item-{number}" for number in range(0, 2000, 50)]
    found, exact = (
        load(folder / "run", index=kind).similar_items(items, 5).table for kind in ("auto", "exact")
    )
    assert found["neighbour_id"] == exact["neighbour_id"]
    assert found["score"].to_numpy() == pytest.approx(exact["score"].to_numpy(), abs=1e-5)
    run("export", f"run={folder}/run", "what=neighbours", "k=5", f"out={tmp_path}/near.parquet")
    assert "sign codes" in capsys.readouterr().err
    pairs = exact.select(["item_id", "neighbour_id"])
    assert (
        len(pairs.join(pq.read_table(tmp_path / "near.parquet"), pairs.column_names, join_type="inner")) > 180
    )


def test_an_update_codes_the_changed_items_on_the_same_axes(folder, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run")
    earlier = Bundle.open(Location.of(tmp_path / "run"))
    before = earlier.stored("index").hold()
    old_vectors = earlier.vectors("items")
    later = write_later_events(tmp_path / "later.parquet", 2 * ROWS, rows=40)  # half of its items are new
    run("update", f"run={tmp_path}/run", f"data={later}")
    bundle = Bundle.open(Location.of(tmp_path / "run"))
    codes = SignCodes.restored(bundle.stored("index"))
    vectors = bundle.vectors("items")
    assert codes.count == len(vectors) > before["count"][0]
    assert np.array_equal(codes.axes.item_axes, before["item_axes"])
    anew = SignCodes.of(
        [(np.arange(codes.count), torch.tensor(vectors))], codes.count, codes.axes, World(CPU)
    )
    old = SignCodes.restored(before).decoded()
    is_kept = torch.from_numpy((vectors[: len(old)] == old_vectors).all(1))
    expected = anew.decoded()
    expected[: len(old)][is_kept] = old[is_kept]
    assert 0 < is_kept.sum() < len(old)
    assert torch.isclose(codes.decoded(), expected, rtol=0.01, atol=1e-4).float().mean(1).min() > 0.99
    assert recall(load(tmp_path / "run"), load(tmp_path / "run", index="exact")) > 0.94


def test_the_index_is_measured_again_once_the_catalogue_has_outgrown_it(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "run", tmp_path / "run")
    axes = []
    for day in range(2):
        later = write_later_events(tmp_path / f"{day}.parquet", 2 * ROWS, rows=40, day=day)
        run("update", f"run={tmp_path}/run", f"data={later}", "epochs=0")
        index = Bundle.open(Location.of(tmp_path / "run")).stored("index").hold()
        axes.append(index["item_axes"])
        if not day:
            growth = (index["count"][0] + 1) / index["measured_count"][0]
            monkeypatch.setattr("dist_rec.training.item_index._MOST_GROWTH", growth)
    assert "measured_count" not in index and not np.array_equal(*axes)


def test_a_damaged_index_is_refused(folder, tmp_path):
    shutil.copytree(folder / "run/model", tmp_path / "model")
    [file] = (tmp_path / "model").glob("versions/*/index/small.safetensors")
    file.write_bytes(file.read_bytes()[:-9] + b"something")
    with pytest.raises(DistRecError, match=r"small\.safetensors"):
        load(tmp_path / "model").recommend(USERS[0])


@torch.no_grad()
def searched(folder, world):
    """An untrained model is the same on any number of ranks, if nothing in it is measured."""
    words = *WORDS, "model.neighbour_dim=0", "model.rerank=false", "model.sequence_dim=0"
    task = task_for("tafa_next", folder / "prepared", *words, world=world)
    metrics = task.evaluate("test")
    sample = task.validation_sample(2000)
    return {
        "metrics": metrics["ndcg"],
        "scoring": task.scoring["test"],
        "blocks": task.item_index.current().codes.blocks.tolist(),
        "sample": sample.total,
        "own": sum(map(len, sample.in_order())),
    }


def on_a_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'rendezvous'}", rank=rank, world_size=3)
    count_as_large(pytest.MonkeyPatch())
    (folder / f"{rank}.json").write_text(json.dumps(searched(folder, World.current(CPU))))
    leave_process_group()


def test_three_ranks_have_the_sample_the_index_and_the_scores_of_one(folder):
    torch.multiprocessing.spawn(on_a_rank, (folder,), 3)
    alone = searched(folder, World(CPU))
    assert "shortlist" in alone["scoring"]
    for rank in range(3):
        found = json.loads((folder / f"{rank}.json").read_text())
        assert found["sample"] == alone["sample"] and abs(found["own"] - alone["sample"] / 3) <= 1
        assert found["scoring"] == pytest.approx(alone["scoring"], abs=1e-3)
        assert found["metrics"] == pytest.approx(alone["metrics"], abs=1e-4)
        assert np.mean(np.array(found["blocks"]) == np.array(alone["blocks"])) > 0.99
