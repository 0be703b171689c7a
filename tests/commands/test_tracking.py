"""MLflow, against a real store in SQLite."""

import sys

import pyarrow.parquet as pq
import pytest

from tests.helpers import metrics, run, run_until_killed, same_weights, write_csv

SMALL = "autorec", "model.dim=4", "device=cpu"


@pytest.fixture
def train(prepared, tmp_path):
    return lambda *words: ("train", *SMALL, f"data={prepared}", f"out={tmp_path / 'run'}", *words)


def curve(client, found, key):
    return [(point.step, point.value) for point in client.get_metric_history(found.info.run_id, key)]


def test_a_run_has_its_settings_curves_and_final_metrics(experiment, train, reviews_file, tmp_path):
    rows = [row | {"event": "gefällt?"} for row in pq.read_table(reviews_file).to_pylist()]
    data = write_csv(tmp_path / "rows.csv", rows)
    run(*train("epochs=3", f"data={data}", "events={gefällt?:2}", f"mlflow={experiment.name}"))
    [found], results = experiment.runs(), metrics(tmp_path / "run")
    assert found.info.status == "FINISHED"
    assert found.data.params.items() >= {"name": "autorec", "model.dim": "4", "epochs": "3"}.items()
    history = results["history"]
    assert curve(experiment.client, found, "train/loss") == [(r["epoch"], r["loss"]) for r in history]
    assert curve(experiment.client, found, "valid/ndcg") == [(r["epoch"], r["score"]) for r in history]
    assert len(curve(experiment.client, found, "refit/loss")) == results["best_epoch"]
    for split in "valid", "test":
        assert found.data.metrics[f"final/{split}/ndcg_at_10"] == results[split]["ndcg@10"]["mean"]


def test_a_killed_and_extended_run_is_one_run_with_each_epoch_once(experiment, train, tmp_path):
    words = train(f"mlflow={experiment.name}")
    run_until_killed(
        "dist_rec.commands.train.tracking:MlflowTracker.epoch", "args[1]['epoch'] == 2", *words, "epochs=3"
    )
    assert [step for step, _ in curve(experiment.client, *experiment.runs(), "train/loss")] == [1, 2]
    for _ in range(2):
        run(*words, "epochs=4")
    [found] = experiment.runs()
    assert [step for step, _ in curve(experiment.client, found, "train/loss")] == [1, 2, 3, 4]
    assert len(curve(experiment.client, found, "final/test/ndcg")) == 1
    assert (found.data.params["epochs"], found.data.tags["resumed.epochs"]) == ("3", "4")


def test_a_finished_run_is_recorded_afterwards_and_again_if_its_record_was_deleted(
    experiment, prepared, capsys
):
    words = "train", *SMALL, f"data={prepared}", "epochs=2"  # without out=, so the key must not rename it
    run(*words)
    for _ in range(2):
        capsys.readouterr()
        run(*words, f"mlflow={experiment.name}")
        [found] = experiment.runs()
        assert "already finished" in capsys.readouterr().err
        assert len(curve(experiment.client, found, "train/loss")) == 2
        experiment.client.delete_run(found.info.run_id)


def test_a_store_that_fails_midway_costs_one_warning(
    experiment, train, prepared, tmp_path, monkeypatch, capsys
):
    real = type(experiment.client).log_batch

    def failing(self, run_id, metrics=(), **others):
        if metrics:
            raise ConnectionError("no answer")
        real(self, run_id, **others)

    words = train("epochs=3", f"mlflow={experiment.name}")
    with monkeypatch.context() as patch:
        patch.setattr(type(experiment.client), "log_batch", failing)
        run(*words)
    assert capsys.readouterr().err.count("warning: MLflow failed (no answer)") == 1
    run("train", *SMALL, f"data={prepared}", "epochs=3", f"out={tmp_path / 'plain'}")
    assert same_weights(tmp_path / "run", tmp_path / "plain")
    run(*words)
    assert len(curve(experiment.client, *experiment.runs(), "train/loss")) == 3


def test_a_run_that_diverges_is_marked_as_failed_and_its_successor_is_a_new_run(experiment, train, refused):
    assert "NaN" in refused(*train("lr=1e30", f"mlflow={experiment.name}"))
    assert [found.info.status for found in experiment.runs()] == ["FAILED"]
    run(*train("lr=0.01", "epochs=1", f"mlflow={experiment.name}"))
    rates = {found.info.status: float(found.data.params["lr"]) for found in experiment.runs()}
    assert rates == {"FAILED": 1e30, "FINISHED": 0.01}


@pytest.mark.parametrize("verb", ["train autorec", "tune autorec", "compare models=[ease]"])
def test_a_wrong_store_or_a_missing_library_is_named_before_any_work(
    experiment, refused, tmp_path, monkeypatch, verb
):
    words = *verb.split(), f"out={tmp_path / 'run'}", "mlflow=shop"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://")
    assert "check MLFLOW_TRACKING_URI" in refused(*words)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "its `mlflow` extra" in refused(*words) and not (tmp_path / "run").exists()


def test_a_job_does_not_record_in_its_own_folder(train, refused, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    assert "set MLFLOW_TRACKING_URI" in refused(*train("mlflow=lost"))
    assert not list(tmp_path.iterdir())
