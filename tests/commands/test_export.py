"""`export` and `evaluate`, checked from the raw rows."""

import json
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict

import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.plain_tafa import PlainTafa, plain_batch, plain_layout
from dist_rec.data.interactions.histories import Histories
from dist_rec.evaluation.items import ITEM_METRICS
from tests.helpers import (
    SMALL_TAFA,
    exported_lists,
    metrics,
    model_files,
    plain_item_metrics,
    run,
    snapshot,
    task_for,
    weights,
    write_csv,
)


def items_of(reviews_file, keep):
    items = defaultdict(set)
    for row in filter(keep, pq.read_table(reviews_file).to_pylist()):
        items[row["user_id"]].add(row["item_id"])
    return items


def evaluated(trained, tmp_path, *words):
    run("evaluate", f"run={trained}", f"out={tmp_path / 'metrics.json'}", *words)
    [found] = json.loads((tmp_path / "metrics.json").read_text()).values()
    return {name: found[name]["mean"] for name in ITEM_METRICS}


def mean_metrics(lists, wanted):
    rows = [plain_item_metrics(lists[user], liked) for user, liked in wanted.items()]
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


@pytest.fixture(scope="module")
def plain_scores(prepared, trained):
    return plain_scores_through("train", prepared, trained)


def plain_scores_through(last_split, prepared, trained):
    """Every user's score for every item, from the plain model with the trained weights."""
    task = task_for("tafa", prepared, *SMALL_TAFA)
    plain = PlainTafa(task.model.config, task.data.sizes, task.data.item_counts()).eval()
    plain.load_state_dict(plain_layout(weights(trained)))
    users, items = pq.read_table(prepared / "users"), task.data.table("items")["item_id"].to_pylist()
    with torch.no_grad():
        scores = plain.scores(
            plain_batch(Histories.from_table(users).through(last_split), plain.config, plain.sizes)
        )
    return {
        user: dict(zip(items, row, strict=True))
        for user, row in zip(users["user_id"].to_pylist(), scores.tolist(), strict=True)
    }


@pytest.mark.parametrize("index", ["torch", "faiss"])
@pytest.mark.parametrize(("k", "split"), [(7, "null"), (7, "test"), (1000, "null")])
def test_the_export_is_the_plain_models_best_unseen_items(
    prepared, trained, reviews_file, tmp_path, index, k, split
):
    """A served user is read with all their rows, and one who is scored on a random split is not."""
    pytest.importorskip(index)
    plain_scores = plain_scores_through("train" if split == "test" else "test", prepared, trained)
    run(
        "export",
        f"run={trained}",
        f"out={tmp_path / 'top.parquet'}",
        f"k={k}",
        f"split={split}",
        f"index={index}",
    )
    lists, seen = (
        exported_lists(tmp_path / "top.parquet"),
        items_of(reviews_file, lambda row: row["split"] != split),
    )
    assert lists.keys() == plain_scores.keys()
    for user, scores in plain_scores.items():
        best = sorted((score for item, score in scores.items() if item not in seen[user]), reverse=True)[:k]
        assert not seen[user] & set(lists[user])
        assert [scores[item] for item in lists[user]] == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("split", ["valid", "test"])
def test_evaluate_agrees_with_the_export_and_with_training(trained, reviews_file, tmp_path, split):
    run("export", f"run={trained}", f"out={tmp_path / 'top.parquet'}", f"split={split}")
    wanted = items_of(reviews_file, lambda row: row["split"] == split and row["rating"] > 3)
    expected = pytest.approx(mean_metrics(exported_lists(tmp_path / "top.parquet"), wanted))
    assert evaluated(trained, tmp_path, f"split={split}") == expected
    assert {name: estimate["mean"] for name, estimate in metrics(trained)[split].items()} == expected


def test_the_papers_protocol_hides_only_training_positives(trained, reviews_file, plain_scores, tmp_path):
    hidden = items_of(reviews_file, lambda row: row["split"] == "train" and row["rating"] > 3)
    lists = {u: sorted(s.keys() - hidden[u], key=s.get, reverse=True) for u, s in plain_scores.items()}
    wanted = items_of(reviews_file, lambda row: row["split"] == "test" and row["rating"] > 3)
    assert evaluated(trained, tmp_path, "hide=train_positives") == pytest.approx(
        mean_metrics(lists, wanted), abs=1e-3
    )


def test_a_user_with_more_than_2048_items_and_one_with_all(tmp_path):
    counts = {"heavy": 2100, "everything": 2120, "light": 3}
    rows = [{"user_id": user, "item_id": item} for user, count in counts.items() for item in range(count)]
    run(
        "train",
        "tafa",
        f"data={write_csv(tmp_path / 'a.csv', rows)}",
        f"out={tmp_path / 'run'}",
        *SMALL_TAFA,
        "epochs=1",
    )
    pytest.importorskip("faiss")
    run("export", f"run={tmp_path / 'run'}", f"out={tmp_path / 'top.parquet'}", "index=faiss")
    lists = exported_lists(tmp_path / "top.parquet")
    assert set(lists["heavy"]) == set(map(str, range(2100, 2120)))
    assert len(lists["light"]) == 50 and "everything" not in lists


def test_a_moved_model_exports_shards_with_the_same_rows(trained, tmp_path, monkeypatch):
    run("export", f"run={trained}", f"out={tmp_path / 'top.parquet'}")
    monkeypatch.setattr("dist_rec.commands.export.job._PART_ROWS", 1000)
    monkeypatch.setattr("dist_rec.commands.export.job._BLOCK_ROWS", 400)
    shutil.copytree(trained / "model", tmp_path / "moved")
    for _ in range(2):
        run("export", f"run={tmp_path / 'moved'}", f"out={tmp_path / 'shards'}")
    assert len(list((tmp_path / "shards").glob("part-*"))) == 8
    assert exported_lists(tmp_path / "shards") == exported_lists(tmp_path / "top.parquet")


@pytest.mark.parametrize("damaged", ["_manifest.json", "items/small.safetensors", "users/small.safetensors"])
def test_a_damaged_model_is_named_and_the_earlier_export_survives(trained, refused, tmp_path, damaged):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    words = "export", f"run={model}", f"out={tmp_path / 'top.parquet'}"
    run(*words)
    file = model_files(model) / damaged
    file.write_bytes(file.read_bytes()[:-20])
    before = snapshot(tmp_path)
    assert f"cannot read {file}" in refused(*words)
    assert snapshot(tmp_path) == before


def test_a_newer_format_is_refused(trained, refused, tmp_path):
    file = shutil.copytree(trained / "model", tmp_path / "model") / "_manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    assert "has model format 99" in refused("evaluate", f"run={tmp_path / 'model'}")


def test_an_export_does_not_replace_other_files(trained, reviews_file, refused, tmp_path):
    mine = shutil.copy(reviews_file, tmp_path / "mine.parquet")
    assert "is not an export" in refused("export", f"run={trained}", f"out={mine}")
    assert "holds other files" in refused("export", f"run={trained}", f"out={tmp_path}")
    assert "not written by evaluate" in refused(
        "evaluate", f"run={trained}", f"out={trained / 'metrics.json'}"
    )
    assert snapshot(tmp_path) == {"mine.parquet": reviews_file.read_bytes()}


def test_on_real_reviews_evaluate_agrees_with_an_independent_scorer(shared, tmp_path):
    data, out, top = shared / "data/reviews/instruments.parquet", tmp_path / "run", tmp_path / "top.parquet"
    vectors = shared / "data/vectors/glove.6B.50d.subset.txt.gz"
    run("train", "tafa", f"data={data}", f"vectors={vectors}", f"out={out}", *SMALL_TAFA, "epochs=2")
    run("export", f"run={out}", f"out={top}", "split=test")
    scored = json.loads(
        subprocess.check_output([sys.executable, shared / "bin/score.py", "items", top, data])
    )
    ours = evaluated(out, tmp_path)
    shared_metrics = set(ITEM_METRICS) - {"mrr@20"}  # the scorer has that for logs only
    assert {name: ours[name] for name in shared_metrics} == pytest.approx(
        {name: scored[name]["mean"] for name in shared_metrics}, abs=1e-4
    )
    assert scored["ndcg"]["mean"] > 0.06  # a random order scores about 0.016


def test_the_manifest_of_embeddings_names_every_column_of_the_vectors(ranker, tmp_path):
    run("export", f"run={ranker}", f"out={tmp_path / 'vectors'}", "what=embeddings")
    parts = json.loads((tmp_path / "vectors/_manifest.json").read_text())["vector_parts"]
    [first, *_] = pq.read_table(tmp_path / "vectors/items.parquet")["vector"].to_pylist()
    columns = [part["start"] + step for part in parts for step in range(part["width"])]
    assert columns == list(range(len(first)))
    assert {part["name"]: part["bias"] for part in parts}["popularity"] and not parts[0]["bias"]
