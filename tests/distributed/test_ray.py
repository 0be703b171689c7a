"""Ray Train and Ray Tune on an embedded cluster, which these tests share."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec.models.bundle import Bundle
from dist_rec.models.first_stage import stored_corpus
from dist_rec.storage.storage import Location
from tests.helpers import (
    SMALL_POLAR,
    SMALL_TAFA,
    exported_lists,
    metrics,
    run,
    same_weights,
    saved_users,
    snapshot,
)

pytestmark = pytest.mark.ray
ray = pytest.importorskip("ray")


@pytest.fixture(scope="module", autouse=True)
def cluster(storage):
    from dist_rec.distributed.cluster import connected

    with connected():
        yield


def leaderboard(out):
    with open(out / "leaderboard.csv") as file:
        return list(csv.DictReader(file))


def test_two_workers_train_refit_and_save_every_user_once(prepared, trained, experiment, tmp_path, capsys):
    out = tmp_path / "run"
    words = "train", "tafa", f"data={prepared}", f"out={out}", *SMALL_TAFA, "epochs=12"
    run(*words, "workers=2", "refit=true", f"mlflow={experiment.name}")
    assert "epoch  12" in capsys.readouterr().err
    [tracked] = experiment.runs()  # one rank speaks for both
    assert len(experiment.client.get_metric_history(tracked.info.run_id, "train/loss")) == 12
    results = metrics(out)
    assert (results["world_size"], results["epochs_run"]) == (2, 12)
    assert results["valid"]["ndcg"]["mean"] == pytest.approx(
        metrics(trained)["valid"]["ndcg"]["mean"], rel=0.15
    )
    assert saved_users(out)["user_id"] == pq.read_table(prepared / "users")["user_id"]
    run("export", f"run={out}", f"out={tmp_path / 'top.parquet'}")
    assert len(exported_lists(tmp_path / "top.parquet")) == 150

    run(*words)  # one process scores the checkpoint from before the refit as the two ranks did
    for split in "valid", "test":
        assert metrics(out)[split] == {name: pytest.approx(value) for name, value in results[split].items()}


@pytest.mark.slow
def test_a_nan_on_two_workers_is_one_line(prepared, refused, tmp_path):
    words = "train", "tafa_base", f"data={prepared}", f"out={tmp_path}", *SMALL_TAFA, "workers=2", "lr=1e30"
    assert "NaN or infinite in epoch 1" in refused(*words)


@pytest.mark.parametrize("verb", ["train", "tune"])
def test_too_many_workers_are_refused_before_anything_is_written(refused, tmp_path, verb):
    assert "can never be placed" in refused(
        verb, "tafa", "data=demo", f"out={tmp_path / 'run'}", "workers=9999"
    )
    assert not snapshot(tmp_path)


def test_tune_keeps_the_best_trial_stops_weak_ones_and_resumes(prepared, experiment, tmp_path, capsys):
    out, fixed = tmp_path / "run", [*SMALL_TAFA, "model.l2=1", "epochs=6"]
    grid = (
        "search.lr=[0.01,1e-7,2e-7,3e-7,4e-7,1e30]",
        "grace_epochs=2",
        f"cpus_per_worker={ray.cluster_resources()['CPU']:.0f}",
    )
    words = (
        "tune",
        "tafa_base_nce",
        f"data={prepared}",
        f"out={out}",
        *fixed,
        *grid,
        f"mlflow={experiment.name}",
    )
    run(*words, "trials=2")
    first = snapshot(out / "trials" / "0000")
    run(*words, "trials=null")
    assert "4 trials to run" in capsys.readouterr().err and snapshot(out / "trials" / "0000") == first

    board = leaderboard(out)
    assert (len(board), board[0]["lr"], board[0]["status"]) == (6, "0.01", "complete")
    assert board[-1]["status"].startswith("failed")
    assert metrics(out)["valid"]["ndcg"]["mean"] == pytest.approx(float(board[0]["valid_ndcg"]), abs=1e-4)
    assert len(list(out.glob("trials/*/checkpoints"))) == 1
    *trials, search = sorted(experiment.runs(), key=lambda found: "best_trial" in found.data.tags)
    assert [trial.data.tags["mlflow.parentRunId"] for trial in trials] == [search.info.run_id] * 6
    tracked = {trial.data.params["lr"]: trial for trial in trials}
    assert tracked[board[-1]["lr"]].info.status == "FAILED" and search.data.tags["best_trial"] == "0"
    for row in board[:-1]:
        trial = tracked[row["lr"]]
        assert trial.data.metrics["final/valid/ndcg"] == pytest.approx(float(row["valid_ndcg"]), abs=1e-4)
        assert len(experiment.client.get_metric_history(trial.info.run_id, "train/loss")) == int(
            row["epochs"]
        )
    run("report", f"run={out}", f"out={tmp_path / 'report.html'}")
    figures = {
        figure["key"]: figure for figure in json.loads((tmp_path / "report.json").read_text())["figures"]
    }
    swept = {point["x"]: point["y"] for point in figures["tafa_base_nce.lr"]["points"]}
    assert swept == {
        float(row["lr"]): pytest.approx(float(row["valid_ndcg"]), abs=1e-4) for row in board[:-1]
    }
    run("train", "tafa_base_nce", f"data={prepared}", f"out={tmp_path / 'direct'}", *fixed)
    assert metrics(out)["test"] == {
        n: pytest.approx(m) for n, m in metrics(tmp_path / "direct")["test"].items()
    }


@pytest.mark.slow
def test_asha_cuts_trials_of_two_workers_without_deadlock(prepared, tmp_path):
    fixed = *SMALL_TAFA, "model.l2=1", "epochs=6", "grace_epochs=3", "workers=2", "search.lr=[0.01,1e-7]"
    run("tune", "tafa", f"data={prepared}", f"out={tmp_path}", *fixed)
    found = [(row["lr"], row["status"], row["epochs"]) for row in leaderboard(tmp_path)]
    assert found == [("0.01", "complete", "6"), ("1e-07", "cut short", "3")]
    assert metrics(tmp_path)["world_size"] == 2


def test_a_slow_search_moves_to_ray_and_scores_the_same(prepared, tmp_path, capsys, monkeypatch):
    words = "tune", "ease", f"data={prepared}", "search.model.l2=[10,100,300]", "refit=false"
    run(*words, f"out={tmp_path}/here")
    assert "at a time" not in capsys.readouterr().err
    monkeypatch.setattr("dist_rec.commands.tune.run._RAY_START_SECONDS", 0)
    run(*words, f"out={tmp_path}/moved")
    assert "2 trials to run, 2 at a time" in capsys.readouterr().err
    here, moved = (
        {row["model.l2"]: row["valid_ndcg"] for row in leaderboard(tmp_path / name)}
        for name in ("here", "moved")
    )
    assert here == moved and len(here) == 3


def test_a_spent_time_budget_still_leaves_a_model(prepared, tmp_path):
    one_at_a_time = f"cpus_per_worker={ray.cluster_resources()['CPU']:.0f}"
    run("tune", "tafa", f"data={prepared}", f"out={tmp_path}", *SMALL_TAFA, "minutes=0.0001", one_at_a_time)
    assert [(row["epochs"], row["status"]) for row in leaderboard(tmp_path)] == [("1", "cut short")]
    run("train", "tafa", f"data={prepared}", f"out={tmp_path / 'direct'}", *SMALL_TAFA, "epochs=1")
    assert same_weights(tmp_path, tmp_path / "direct")


def test_polar_on_two_workers_saves_the_model_that_both_ranks_scored(prepared_articles, tmp_path):
    out = tmp_path / "run"
    run(
        "train",
        "polar",
        f"data={prepared_articles}",
        f"out={out}",
        *SMALL_POLAR,
        "workers=2",
        "batch_size=15",
    )
    results = metrics(out)
    assert results["world_size"] == 2 and results["test"]["ndcg@3"]["mean"] > 0.6
    run("evaluate", f"run={out}", f"out={tmp_path / 'one.json'}")
    alone = json.loads((tmp_path / "one.json").read_text())["test"]
    assert alone == {name: pytest.approx(estimate) for name, estimate in results["test"].items()}
    saved = stored_corpus(Bundle.open(Location.of(out)).stored("articles")).to_arrow(pa.int32())
    assert saved.to_pylist() == pq.read_table(prepared_articles / "articles")["tokens"].to_pylist()


def test_compare_tables_what_finished_and_resumes(prepared, refused, tmp_path, capsys, monkeypatch):
    from dist_rec.commands.compare import run as comparing

    def failing(config, tune=comparing.tune):
        if config.name == "ease":
            raise RuntimeError("no luck")
        return tune(config)

    words = (
        "compare",
        f"data={prepared}",
        f"out={tmp_path}",
        "models=[popular,ease,autorec]",
        "trials=2",
        "epochs=3",
        "seeds=2",
    )
    with monkeypatch.context() as patch:
        patch.setattr(comparing, "tune", failing)
        assert "ease failed; the table has the other models" in refused(*words)
    assert "ease failed: no luck" in (tmp_path / "results.md").read_text()
    before = snapshot(tmp_path / "autorec")

    run(*words)
    assert snapshot(tmp_path / "autorec") == before and "Holm" in capsys.readouterr().out
    with open(tmp_path / "results.csv") as file:
        rows = {row["model"]: row for row in csv.DictReader(file)}
    assert [(rows[name]["trials"], rows[name]["seeds"]) for name in ("popular", "ease", "autorec")] == [
        ("1", "1"),
        ("2", "1"),
        ("2", "2"),
    ]
    seeds = [metrics(path.parent)["test"]["ndcg"]["mean"] for path in tmp_path.glob("autorec/*/metrics.json")]
    assert len(set(seeds)) == 2 and float(rows["autorec"]["ndcg"]) == pytest.approx(sum(seeds) / 2)
    assert next(iter(rows.values()))["p"] == "" and float(rows["popular"]["p"]) < 0.05
    assert float(rows["popular"]["coverage"]) < float(rows["ease"]["coverage"])
    assert float(rows["popular"]["popularity"]) > float(rows["ease"]["popularity"])
    assert float(rows["popular"]["novelty"]) < float(rows["ease"]["novelty"])

    run("report", f"run={tmp_path}", f"out={tmp_path / 'report.html'}")
    figures = {
        figure["key"]: figure for figure in json.loads((tmp_path / "report.json").read_text())["figures"]
    }
    assert {
        model: ndcg for _, model, ndcg, _ in (point.values() for point in figures["models"]["points"])
    } == {name: pytest.approx(float(row["ndcg"])) for name, row in rows.items()}
    assert {point["series"] for point in figures["popularity"]["points"]} == rows.keys()
