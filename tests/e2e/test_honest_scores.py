"""By default, a score says how well later rows are predicted, and the saved model knows every row."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import dist_rec
from dist_rec.commands.command import model_command_config
from dist_rec.config import TrainConfig
from dist_rec.data.demo.reviews_and_articles import demo_articles
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import Prepared, Sizes
from dist_rec.models import MODELS
from dist_rec.storage.storage import Location
from tests.helpers import ROOT, exported_lists, metrics, reported, run, write_csv

START = 1_700_000_000


def orders(seed):
    """Generated: each order has five lines, and customers mostly buy their usual items again."""
    rng = np.random.default_rng(seed)
    usual = [rng.choice(60, 6, replace=False) for _ in range(30)]
    rows = []
    for order in range(301):
        user = rng.integers(30)
        items = {*rng.choice(usual[user], 4, replace=False), rng.integers(60)}
        rows += [{"user_id": f"u{user}", "item_id": f"i{i}", "timestamp": START + 60 * order} for i in items]
    return rows


def prepare(rows, folder, *words):
    source = write_csv(folder / "rows.csv", rows)
    run("prepare", f"data={source}", f"out={folder / 'data'}", "vectors=none", *words)
    return Prepared.open(Location.of(folder / "data"))


def scored_pairs(data, split):
    [users] = data.shards("users").read()
    wanted = Targets().wanted(Histories.from_table(users), split)
    user_ids = users["user_id"].take(wanted.owners).to_pylist()
    return set(zip(user_ids, data.table("items")["item_id"].take(wanted.values).to_pylist(), strict=True))


def first_times(rows):
    return {(row["user_id"], row["item_id"]): row["timestamp"] for row in reversed(rows)}


@pytest.mark.parametrize("seed", range(3))
def test_the_scored_rows_are_first_purchases_after_a_cut_between_two_orders(seed, tmp_path):
    rows = orders(seed)
    data = prepare(rows, tmp_path)
    valid_from, test_from = (rows[tenths * len(rows) // 10]["timestamp"] for tenths in (8, 9))
    first = first_times(rows)
    assert scored_pairs(data, "test") == {pair for pair, time in first.items() if time >= test_from}
    assert scored_pairs(data, "valid") == {
        pair for pair, time in first.items() if valid_from <= time < test_from
    }


def test_leaving_the_last_out_never_tests_an_item_that_was_bought_before(tmp_path):
    rows = [{"user_id": "u", "item_id": item, "timestamp": START + n} for n, item in enumerate("abcda")]
    data = prepare(rows, tmp_path, "split_by=leave_last_out")
    assert scored_pairs(data, "valid") == {("u", "c")}
    assert scored_pairs(data, "test") == {("u", "d")}


def test_a_later_rating_in_a_given_split_reaches_the_served_model(tmp_path):
    rows = [("a", 5, "train"), ("b", 5, "train"), ("c", 5, "valid"), ("a", 1, "test")]
    rows = [
        {"user_id": "u", "item_id": item, "rating": rating, "split": split, "timestamp": START + n}
        for n, (item, rating, split) in enumerate(rows)
    ]
    items = prepare(rows, tmp_path).table("items").to_pydict()
    assert (items["train_positives"], items["all_positives"]) == ([1, 1, 0], [0, 1, 1])


def test_validation_rows_that_a_given_split_lacks_are_the_newest_of_training(tmp_path):
    rows = [
        {
            "user_id": f"u{n % 7}",
            "item_id": f"i{n}",
            "timestamp": START + n,
            "split": "train" if n < 100 else "test",
        }
        for n in range(120)
    ]
    assert {item for _, item in scored_pairs(prepare(rows, tmp_path), "valid")} == {
        f"i{n}" for n in range(90, 100)
    }


def test_rows_that_share_the_date_of_an_import_are_not_divided_by_user(tmp_path):
    rows = [{"user_id": f"u{n % 10}", "item_id": f"i{n}", "timestamp": START + (n == 0)} for n in range(400)]
    data = prepare(rows, tmp_path)
    assert data.sizes.users == data.sizes.all_users == 10


@pytest.mark.parametrize(
    ("columns", "words", "method"),
    [
        (["timestamp"], [], "time"),
        ([], [], "random"),
        (["timestamp", "split"], [], "column"),
        (["timestamp"], ["split_by=paper"], "random"),
        (["timestamp", "split"], ["split_by=paper"], "column"),
    ],
)
def test_how_rows_are_held_out(columns, words, method, tmp_path):
    rows = [row | {"split": "test" if n % 9 == 0 else "train"} for n, row in enumerate(orders(0))]
    rows = [{name: row[name] for name in ("user_id", "item_id", *columns)} for row in rows]
    assert prepare(rows, tmp_path, *words).split_method == method


def test_a_papers_preset_takes_only_prepared_data_that_suits_its_protocol(prepared, tmp_path, refused):
    words = "train", "tafa_base", "preset=tafa_paper", "epochs=1", "model.encoder_dim=4", "device=cpu"
    run(*words, f"data={prepared}", f"out={tmp_path / 'run'}")
    assert metrics(tmp_path / "run")["hide"] == "train_positives"
    by_time = prepare(orders(0), tmp_path).folder
    assert "for split_by=paper, give the raw data" in refused(*words, f"data={by_time}")


def test_the_papers_jobs_and_presets_name_their_protocols():
    for job in ROOT.glob("jobs/tafa_*.sh"):
        assert "split_by=paper hide=train_positives" in job.read_text(), job
    for job in ROOT.glob("jobs/polar_*.sh"):
        assert "scope=candidates" in job.read_text(), job
    for preset in (file.stem for file in ROOT.glob("configs/preset/*")):
        model = preset.partition("_")[0]
        config = model_command_config(TrainConfig, [model, f"preset={preset}"])
        if model == "tafa":
            assert (config.split_by, config.hide) == ("paper", "train_positives")
        else:
            assert config.scope == "candidates"


def test_every_model_is_refitted():
    assert all(model_command_config(TrainConfig, [name]).refit for name in MODELS)


def test_the_saved_model_knows_the_newest_rows_and_is_scored_as_it_was_without_them(tmp_path, capsys):
    rows = orders(1)
    end = rows[-1]["timestamp"]
    rows += [{"user_id": f"u{n}", "item_id": "launched", "timestamp": end + n} for n in range(29)]
    out = tmp_path / "run"
    run("train", "popular", f"data={write_csv(tmp_path / 'rows.csv', rows)}", f"out={out}")
    header, *_, note = capsys.readouterr().out.splitlines()[:-1]
    assert header.split()[::2] == ["test", "valid,", header.split()[-1]] and "optimistic" in header
    assert "Quote the test scores" in note
    assert dist_rec.load(out).recommend("u29", 1).to_list()[0]["item_id"] == "launched"

    run("evaluate", f"run={out}", f"out={tmp_path / 'scores.json'}")
    assert json.loads((tmp_path / "scores.json").read_text())["test"]["ndcg"] == pytest.approx(
        metrics(out)["test"]["ndcg"]
    )
    run("export", f"run={out}", "split=test", "k=10", f"out={tmp_path / 'top.parquet'}")
    assert not any("launched" in items for items in exported_lists(tmp_path / "top.parquet").values())


@pytest.fixture(scope="module")
def cited(tmp_path_factory):
    """Generated articles whose only links are their references."""
    folder, tables = tmp_path_factory.mktemp("cited"), demo_articles(articles=360)
    pq.write_table(tables["articles"], folder / "articles.parquet")
    pq.write_table(tables["train"].select(["query_id", "article_id"]), folder / "train.parquet")
    return folder


def test_lists_of_only_positives_are_scored_by_a_search_and_never_on_drawn_negatives(cited, tmp_path):
    out = tmp_path / "run"
    run("train", "tfidf", f"data={cited}", f"out={out}")
    results = metrics(out)
    assert all(name.startswith("corpus_") for name in results["test"])
    assert results["history"][0]["goal"] == "corpus_ndcg@10"

    def evaluated(*words):
        run("evaluate", f"run={out}", f"out={tmp_path / 'scores.json'}", *words)
        found = json.loads((tmp_path / "scores.json").read_text())["test"]
        return {name: estimate["mean"] for name, estimate in found.items()}

    searched = results["test"]["corpus_ndcg@10"]["mean"]
    assert evaluated() == pytest.approx({name: found["mean"] for name, found in results["test"].items()})
    assert evaluated("scope=corpus")["ndcg@10"] == pytest.approx(searched)
    assert evaluated("scope=candidates")["ndcg@10"] > 3 * searched


def test_a_model_that_was_trained_on_drawn_negatives_is_still_reported_by_a_search(cited, tmp_path):
    run("train", "bm25", f"data={cited}", f"out={tmp_path / 'run'}", "scope=candidates")
    page, _ = reported(tmp_path / "run", tmp_path)
    assert "against a search of all 360 articles" in page.text


def test_judgments_that_mostly_have_one_label_are_not_scored_as_lists(cited, tmp_path, refused):
    run("train", "tfidf", f"data={cited}", f"out={tmp_path / 'run'}")
    rows = [row | {"label": 1} for row in pq.read_table(cited / "train.parquet").to_pylist()[:30]]
    rows[0]["label"] = 0
    judgments = write_csv(tmp_path / "judgments.csv", rows)
    assert "9 of the 10 lists" in refused("evaluate", f"run={tmp_path / 'run'}", f"judgments={judgments}")


@pytest.mark.parametrize("name", ["tafa_rank", "tafa_next"])
def test_the_temperature_follows_the_catalogue(name):
    config = model_command_config(TrainConfig, [name]).model
    assert config.temperature_for(Sizes(items=1000)) == 0.2
    assert config.temperature_for(Sizes(items=50_000)) == 0.1


@pytest.mark.parametrize(
    "words", [["train", "popular"], ["tune", "popular"], ["prepare"], ["compare", "models=[ease]"]]
)
def test_a_command_that_has_lost_its_data_writes_no_demo_model(words, tmp_path, refused):
    assert "data= is not" in refused(*words, f"out={tmp_path / 'shop'}")
    assert not (tmp_path / "shop").exists()


def test_only_a_bare_call_trains_on_the_demo_data(tmp_path, capsys):
    with pytest.raises(dist_rec.DistRecError, match="data= is not"):
        dist_rec.fit("popular", out=tmp_path / "shop")
    assert dist_rec.fit("popular").recommend("listener-0007").to_list()
    assert "generated demo data" in capsys.readouterr().err
