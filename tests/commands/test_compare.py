"""Presets and single models' keys in a comparison, and a paper's experiments. None of these starts Ray."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dist_rec.commands.compare.entries import Entry
from dist_rec.commands.compare.table import Result
from dist_rec.commands.reproduce.claims import judged
from dist_rec.commands.reproduce.papers import PAPERS, Claim
from dist_rec.commands.train.resuming import with_defaults_as_begun
from dist_rec.commands.train.runs import open_run
from dist_rec.commands.tune.grid import Ledger
from dist_rec.config import CompareConfig
from dist_rec.config.composition import compose_config
from dist_rec.data.prepared import Prepared
from dist_rec.storage.storage import Location
from tests.helpers import metrics, run, write_csv

pytest.importorskip("ray")


def tried(folder):
    return [entry["values"] for entry in Ledger(Location.of(folder)).entries()]


def test_a_models_own_keys_reach_it_alone_and_the_table_names_them(prepared, tmp_path):
    own = "ease.search.model.l2=[7,70,700]", "ease.trials=3", "rp3beta.model.beta=0.123"
    run("compare", f"data={prepared}", f"out={tmp_path}", "models=[ease,rp3beta]", "trials=2", *own)
    assert sorted(point["model.l2"] for point in tried(tmp_path / "ease/tuned")) == [7, 70, 700]
    assert len(tried(tmp_path / "rp3beta/tuned")) == 2
    assert "beta: 0.123" in (tmp_path / "rp3beta/tuned/config.yaml").read_text()
    assert "rp3beta has model.beta=0.123." in json.loads((tmp_path / "results.json").read_text())["method"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("ease.hide=train_positives", "all models of a comparison share that key"),
        ("ease.columns.user_id=who", "all models of a comparison share that key"),
        ("rp3beta.trials=1", "rp3beta is not among the models"),
        ("ease.model.l3=1", "the nearest is 'model.l2'"),
        ("models=[tafa_papr]", "the nearest is 'tafa_paper'"),
    ],
)
def test_a_key_that_cannot_be_one_models_is_refused_before_any_search(
    prepared, tmp_path, refused, word, message
):
    assert message in refused("compare", f"data={prepared}", f"out={tmp_path}", "models=[ease]", word)
    assert not (tmp_path / "ease").exists()


def test_a_preset_keeps_its_model_and_takes_the_comparisons_protocol(prepared):
    data, config = Prepared.open(Location.of(prepared)), compose_config(CompareConfig, ["epochs=3"])
    entry = Entry.of("tafa_paper", ["tafa_paper.lr=0.5", "tafa.lr=0.7"])
    search = entry.search(config, data, "unwritten")
    assert (search.name, search.model.layers, search.lr, search.epochs) == ("tafa", 2, 0.5, 3)
    assert (search.split_by, search.hide) == ("auto", "seen")
    assert "hide=train_positives" in entry.overruled(config, data)
    assert not Entry.of("tafa").overruled(config, data)


def test_a_search_that_began_before_its_model_gained_a_key_goes_on_without_it(prepared, tmp_path):
    data = Prepared.open(Location.of(prepared))
    config = replace(Entry.of("cml").alone(), out=str(tmp_path))
    with open_run("tune", config, data):
        manifest = json.loads((tmp_path / "_manifest.json").read_text())
    del manifest["identity"]["model.l2"], manifest["identity"]["search.model.l2"]
    (tmp_path / "_manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "metrics.json").write_text("{}")
    resumed = with_defaults_as_begun("tune", config, [], data)
    with open_run("tune", resumed, data):
        assert resumed.search.keys() == config.search.keys() - {"model.l2"}


def test_each_claim_gets_its_verdict():
    rng = np.random.default_rng(0)
    base = rng.random((2, 400))
    shifts = {"high": 0.1, "low": 0, "twin": 0}
    values = {name: base + shift + rng.normal(0, 0.05, base.shape) for name, shift in shifts.items()}
    results = {name: Result({"ndcg": own, "other": own - 1}, {}, 0, 1, {}) for name, own in values.items()}
    pairs = [("high", "low"), ("low", "high"), ("twin", "low"), ("high", "absent")]
    claims = [Claim("", *pair, "ndcg") for pair in pairs]
    claims.append(Claim("", "low", "low", "ndcg", ("absent", "other")))
    verdicts = [row[-1] for row in judged(claims, results).rows]
    assert verdicts == ["holds", "does not hold", "open", "untested", "holds"]


@pytest.mark.parametrize("paper", PAPERS.values(), ids=PAPERS)
def test_a_papers_claims_and_sweeps_are_of_its_models(paper):
    assert {label for claim in paper.claims for label in claim[1:3]} | {*paper.with_text} <= {*paper.models}
    assert all(key in Entry.of(label).alone().search for label, key in paper.sweeps.items())


def test_a_paper_is_reproduced_under_its_protocol_and_resumes(tmp_path, monkeypatch, capsys):
    paper = PAPERS["tafa"]._replace(
        models=("popular", "rp3beta", "gate"),
        sweeps={"rp3beta": "model.beta"},
        claims=(Claim("mine", "rp3beta", "popular", "ndcg"), Claim("mine", "gate", "popular", "ndcg")),
    )
    monkeypatch.setitem(PAPERS, "tafa", paper)
    monkeypatch.setattr("dist_rec.commands.tune.trial_hardware.starts_here", lambda *_: True)
    rng = np.random.default_rng(0)
    tastes = [(user, 20 * (user % 5) + item) for user in range(200) for item in rng.choice(20, 10, False)]
    rows = [
        {"user_id": user, "item_id": item, "timestamp": 1.7e9 + rng.integers(10**7)} for user, item in tastes
    ]
    out = tmp_path / "out"
    words = "reproduce", "tafa", f"data={write_csv(tmp_path / 'rows.csv', rows)}", f"out={out}", "trials=2"
    run(*words, "rp3beta.search.model.beta=[0,0.2,0.4]")
    figures = {figure["key"]: figure for figure in json.loads((out / "paper.json").read_text())["figures"]}
    assert [row[-1] for row in figures["claims"]["rows"]] == ["holds", "untested"]
    assert figures["comparison"]["header"][1:4] == ["r_precision", "ndcg", "precision@5"]
    best = metrics(out / "rp3beta/tuned")
    assert best["hide"] == "train_positives" and not best["refitted"] and not (out / "gate").exists()
    [sweep] = out.glob("rp3beta/sweep-*")
    assert sorted(tried(sweep), key=str) == [{"model.beta": value} for value in (0, 0.2, 0.4)]
    assert "random" in capsys.readouterr().out
    run(*words, "rp3beta.search.model.beta=[0,0.2,0.4]")
    assert "trials to run" not in capsys.readouterr().err
