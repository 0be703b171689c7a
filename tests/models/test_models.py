"""The contract that every MODEL keeps. A new entry in the table inherits these tests."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec import DistRecError, load
from dist_rec.models import MODELS
from dist_rec.models.base import Trained
from dist_rec.models.tafa.model import Tafa
from tests.helpers import exported_lists, metrics, run, same_weights, task_for, write_csv

# Small data needs small steps and light penalties.
WORDS = {
    "tafa_rank": ["model.dim=16", "model.text_dim=8"],
    "tafa_next": ["model.dim=16", "model.text_dim=8", "model.sequence_dim=16"],
    "recent_popular": ["model.half_life=1"],
    "personal_top": ["model.half_life=1"],
    "sasrec": ["model.dim=16", "model.length=20", "model.dropout=0.2", "lr=0.02"],
    "polar_hybrid": ["model.dim=16", "model.negatives=16"],
    "wrmf": ["model.dim=8", "model.l2=10", "model.weight=3"],
    "ease": ["model.l2=30"],
    "ease_text": ["model.l2=30", "model.text_weight=10"],
    "tarmf": ["model.dim=8", "model.lstm_dim=4", "model.l2=10", "model.weight=3"],
    "gate": ["model.dim=16", "model.confidence=3", "epochs=15"],
    "vaecf": ["model.hidden_dim=32", "model.dim=8", "lr=0.01"],
    "cml": ["model.dim=16", "lr=0.02"],
    "doc2vec": ["model.dim=16", "model.passes=60"],
    **{
        name: ["model.encoder_dim=24", "model.lstm_dim=6", "model.fusion_dim=16", "lr=0.01", "model.l2=1"]
        for name in MODELS
        if MODELS[name] is Tafa
    },
}
LIBRARIES = {"wrmf": "implicit", "wmd": "ot", "sentence_encoder": "sentence_transformers"}
TRAINED = [name for name, kind in MODELS.items() if issubclass(kind, Trained)]


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    pytest.importorskip(LIBRARIES.get(request.param, "torch"))
    return request.param


@pytest.fixture(scope="module")
def train(name, prepared, prepared_articles, request, tmp_path_factory):
    of_items = MODELS[name].kind == "reviews"
    words = [f"data={prepared if of_items else prepared_articles}", "device=cpu"]
    if name in TRAINED:
        words += ["batch_size=20", "epochs=8" if of_items else "epochs=4", "patience=null"]
    if name == "sentence_encoder":
        words.append(f"model.encoder={request.getfixturevalue('word_encoder')}")

    def call(*more, out=None):
        out = out or tmp_path_factory.mktemp(name)
        run("train", name, *words, *WORDS.get(name, []), *more, f"out={out}")
        return out

    return call


@pytest.fixture(scope="module")
def fitted(train):
    return train()


def test_it_beats_a_random_order(name, fitted):
    test = metrics(fitted)["test"]
    if MODELS[name].kind == "reviews":  # a random order scores about 0.17
        assert test["ndcg"]["mean"] > (0.2 if name.endswith(("popular", "_top")) else 0.27)
    else:  # a random order scores 0.25
        assert min(test["ndcg@3"]["mean"], test["one_shot_ndcg@3"]["mean"]) > 0.4


def test_the_saved_model_scores_as_the_live_one_did_and_exports(name, fitted, reviews_file, tmp_path):
    moved, top = shutil.copytree(fitted / "model", tmp_path / "moved"), tmp_path / "top.parquet"
    assert {path.suffix for path in moved.rglob("*.*")} <= {".json", ".parquet", ".safetensors", ".rows"}
    run("evaluate", f"run={fitted}", f"out={tmp_path / 'test.json'}")
    found = json.loads((tmp_path / "test.json").read_text())["test"]
    for key, value in metrics(fitted)["test"].items():
        assert found[key] == pytest.approx(value, abs=2e-3)
    if MODELS[name].kind == "reviews":
        run("export", f"run={moved}", f"out={top}", "k=5")
        lists = exported_lists(top)
        assert len(lists) == 150
        assert not any(
            row["item_id"] in lists[row["user_id"]] for row in pq.read_table(reviews_file).to_pylist()
        )
    else:
        queries = write_csv(
            tmp_path / "q.csv", [{"query_id": q, "user_id": "u"} for q in ("climate-012", "empty")]
        )
        clicks = write_csv(tmp_path / "f.csv", [{"user_id": "u", "article_id": "climate-030", "label": 1}])
        run(
            "export",
            f"run={moved}",
            f"out={top}",
            "k=5",
            "pool=20",
            f"queries={queries}",
            f"feedback={clicks}",
        )
        lists = exported_lists(top, "query_id", "article_id")
        assert not any({query, "climate-030"} & set(listed) for query, listed in lists.items())
    assert {len(listed) for listed in lists.values()} == {5}
    assert np.isfinite(pq.read_table(top)["score"].to_numpy()).all()


def test_it_resumes_to_the_same_weights_and_refits(name, train, fitted):
    again = train("epochs=1", "refit=false")
    assert same_weights(train("refit=false", out=again), fitted / "tested")
    if name not in TRAINED and MODELS[name].kind == "articles":
        return  # these never read a judgment, so a refit has nothing to add
    assert not same_weights(again, fitted)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_runs_in_mixed_precision(name, train, device):
    out = train("epochs=1", "precision=bf16", "refit=false", f"device={device}")
    assert metrics(out)["epochs_run"] == 1 and metrics(out)["test"]


@pytest.mark.parametrize("trained_name", TRAINED)
def test_a_rank_with_no_example_still_has_a_gradient_to_share(trained_name, prepared, prepared_articles):
    task = task_for(trained_name, prepared if MODELS[trained_name].kind == "reviews" else prepared_articles)
    if MODELS[trained_name].kind == "reviews":
        batch = task.batch(pa.concat_tables(task.training.in_order()).slice(0, 0), np.random.default_rng(0))
    else:
        task.training.pieces = []
        batch, _ = next(task.batches(0))
    loss = task.model(batch)
    loss.backward()
    gradients = [weight.grad for weight in task.model.parameters() if weight.grad is not None]
    assert loss.item() == 0 and gradients and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("needy", [name for name, kind in MODELS.items() if kind.needs_text])
def test_a_model_that_needs_text_says_so(needy, refused, tmp_path):
    data = write_csv(tmp_path / "pairs.csv", [{"user_id": n % 5, "item_id": n % 7} for n in range(30)])
    assert "needs review text" in refused("train", needy, f"data={data}", f"out={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_it_serves_what_it_has_not_seen_or_says_why_not(name, fitted, reviews_file):
    """A new user with all of a known user's rows, held-out ones too, gets their list."""
    model, kind = load(fitted), MODELS[name]
    if name == "doc2vec" or getattr(kind, "learns_users", False):
        with pytest.raises(DistRecError, match="learns a vector for each"):
            model.related_to_text("galaxy") if name == "doc2vec" else model.recommend_new(["jazz-01"])
    elif kind.kind == "articles":
        found = model.related_to_text(
            "glacier drought rain monsoon ocean", 5, support=["climate-012"], deny="climate-013"
        )
        ids = found.table["article_id"].to_pylist()
        assert sum(i.startswith("climate") for i in ids) >= 3 and not {"climate-012", "climate-013"} & set(
            ids
        )
        explained = model.explain("climate-014", "climate-032", support={"climate-012": 1})
        assert explained.score == pytest.approx(explained.query_score + explained.support[0].effect)
    else:
        for user in "listener-0001", "listener-0002", "listener-0040":
            rows = (
                pq.read_table(reviews_file, filters=[("user_id", "=", user)])
                .drop_columns("user_id")
                .to_pylist()
            )
            known = model.recommend(user).table
            new = model.recommend_new(rows[::-1]).table
            # Alternating least squares only approaches the solution that a new user gets.
            assert new["score"].to_pylist() == pytest.approx(
                known["score"].to_pylist(), abs=0.03 if name == "wrmf" else 1e-4
            )
            assert name == "wrmf" or new["item_id"] == known["item_id"]
            assert model.explain(user, known["item_id"][0].as_py()).score == pytest.approx(
                new["score"][0].as_py(), abs=1e-4
            )
