"""Searches that run in the command's own process. tests/distributed has those on Ray."""

import pytest

from dist_rec.commands.tune.grid import Ledger
from dist_rec.storage.storage import Location
from tests.helpers import metrics, run, run_until_killed

ray = pytest.importorskip("ray")


def scores(out):
    return [(entry["values"], entry["score"]) for entry in Ledger(Location.of(out)).entries()]


def test_a_killed_search_ends_as_an_unbroken_one(prepared, tmp_path, capsys):
    words = "tune", "rp3beta", f"data={prepared}", "trials=5", "refit=false"
    in_third_trial = "'0002' in args[1].uri and 'ray.tune' not in sys.modules"
    run_until_killed("dist_rec.commands.tune.trial:fit", in_third_trial, *words, f"out={tmp_path}/killed")
    run(*words, f"out={tmp_path}/killed")
    assert "3 trials to run, in this process" in capsys.readouterr().err
    run(*words, f"out={tmp_path}/unbroken")
    assert scores(tmp_path / "killed") == scores(tmp_path / "unbroken")
    best = max(score for _, score in scores(tmp_path / "killed"))
    assert metrics(tmp_path / "killed")["valid"]["ndcg"]["mean"] == pytest.approx(best)


def test_spent_minutes_allow_only_the_defaults_until_they_are_raised(prepared, tmp_path):
    words = "tune", "ease", f"data={prepared}", f"out={tmp_path}", "trials=3", "refit=false"
    for minutes, trials in (1e-6, 1), (1e-6, 1), (10, 3):
        run(*words, f"minutes={minutes}")
        assert len(scores(tmp_path)) == trials and scores(tmp_path)[0][0] == {"model.l2": 300}


def test_a_comparison_of_quick_models_starts_no_ray(prepared, tmp_path, monkeypatch):
    monkeypatch.delattr(ray, "init")
    run("compare", f"data={prepared}", f"out={tmp_path}", "models=[popular,ease]", "trials=2")
    assert len(scores(tmp_path / "ease" / "tuned")) == 2
