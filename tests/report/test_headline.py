"""The opening of a report, against what `train`, `evaluate` and `export` say of the same rows."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dist_rec import load
from dist_rec.data.catalogue.table import KIND, Catalogue
from dist_rec.data.demo.reviews_and_articles import demo_articles
from dist_rec.data.demo.shop import shop_catalogue, shop_events
from dist_rec.evaluation.baselines import GRIDS
from dist_rec.evaluation.sampling import spread
from dist_rec.report.headline.summary import System, comparison
from tests.helpers import ROOT, exported_lists, manifest, metrics, model_files, reported, run, write_csv

SPLIT = "valid_from=2024-09-01", "test_from=2024-11-01"
TEST_FROM = 1_730_419_200


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A refitted model. Its log has shoppers who first come in the test rows, and products launched then."""
    folder, events = tmp_path_factory.mktemp("shop"), shop_events(shoppers=150, products_per_department=15)
    is_late_comer = pc.field("user_id") < "shopper-0020"
    pq.write_table(
        events.filter(~is_late_comer | (pc.field("timestamp") >= TEST_FROM)), folder / "log.parquet"
    )
    pq.write_table(shop_catalogue(15), folder / "items.parquet")
    words = f"data={folder}/log.parquet", f"items={folder}/items.parquet", *SPLIT
    run("prepare", *words, f"out={folder}/prepared")
    run("train", "ease", f"data={folder}/prepared", f"out={folder}/run")
    return folder


@pytest.fixture(scope="module")
def report(shop, tmp_path_factory):
    return reported(shop / "run", tmp_path_factory.mktemp("report"))


def table(figure):
    return {label: dict(zip(figure["header"][1:], cells, strict=True)) for label, *cells in figure["rows"]}


def evaluated(folder, tmp_path):
    run("evaluate", f"run={folder}", f"out={tmp_path / 'scores.json'}")
    return json.loads((tmp_path / "scores.json").read_text())["test"]


def test_the_page_opens_with_the_answer_and_its_dates(report):
    page, figures = report
    opening = page.text[page.text.index("Is it good?") : page.text.index("Against the baselines")]
    assert "what is popular now" in opening and "rp3beta" in opening
    assert "from 2024-11-01 to 2024-12-31, and the training rows from 2024-01-01 to 2024-08-31" in opening
    assert list(figures)[:4] == ["headline", "repeats", "groups", "examples"]
    assert page.text.index("The papers' figures") < page.text.index("TAFA's figure")


def test_a_refitted_run_is_judged_by_the_model_that_it_tested(shop, report, tmp_path):
    expected, own = evaluated(shop / "run", tmp_path), table(report[1]["headline"])["ease"]
    assert own["NDCG@10"] == pytest.approx(expected["ndcg@10"])
    assert own["NDCG@10"] == pytest.approx(metrics(shop / "run")["test"]["ndcg@10"])
    assert own["coverage"] == expected["coverage"]["mean"]
    assert own["diversity"] == pytest.approx(expected["catalogue_diversity"]["mean"])
    groups = table(report[1]["groups"])
    assert len(groups) == 4
    for label, cells in groups.items():
        assert cells["ease"] == pytest.approx(expected[f"{label.replace(' ', '_')}_ndcg@10"])


@pytest.mark.parametrize("name", ["recent_popular", "rp3beta"])
def test_a_baseline_is_the_trained_one_that_validates_best(shop, report, tmp_path, name):
    results = []
    for number, settings in enumerate(GRIDS[name]):
        words = [f"model.{key}={value}" for key, value in settings.items()]
        run("train", name, f"data={shop}/prepared", *words, f"out={tmp_path}/{number}")
        results.append(metrics(tmp_path / str(number)))
    best = max(results, key=lambda result: result["valid"]["ndcg"]["mean"])
    assert len({result["test"]["ndcg@10"]["mean"] for result in results}) > 2
    assert table(report[1]["headline"])[name]["NDCG@10"] == pytest.approx(best["test"]["ndcg@10"])


def test_the_examples_are_exported_lists_with_titles_reasons_and_hits(shop, report, tmp_path):
    run("export", f"run={shop}/run/tested", "split=test", "k=6", f"out={tmp_path}/top.parquet")
    lists, log = exported_lists(tmp_path / "top.parquet"), pq.read_table(shop / "log.parquet").to_pylist()
    titles = {row["item_id"]: row["title"] for row in pq.read_table(shop / "items.parquet").to_pylist()}
    examples = report[1]["examples"]["lists"]
    assert len(examples) == 3
    for example in examples:
        user = example["heading"].partition(": ")[2]
        own = [row for row in log if row["user_id"] == user]
        reasons = {f"because of {titles[row['item_id']]}" for row in own if row["timestamp"] < TEST_FROM}
        targets = metrics(shop / "run")["targets"]["events"]
        liked = {row["item_id"] for row in own if row["timestamp"] >= TEST_FROM and row["event"] in targets}
        liked -= {row["item_id"] for row in own if row["event"] == "dislike"}
        assert [entry["id"] for entry in example["entries"]] == lists[user]
        for entry in example["entries"]:
            assert (entry["title"], entry["is_hit"]) == (titles[entry["id"]], entry["id"] in liked)
            assert entry["title"] in report[0].text
            if f"because of {entry['title']}" in reasons:
                assert entry["reason"].startswith("again: in their history")
            else:
                assert entry["reason"].removesuffix(" (not liked)") in reasons


@pytest.fixture(params=["refitted", "not refitted"])
def folder(request, shop, tmp_path):
    """A copy of the shop's run."""
    folder = shutil.copytree(shop / "run", tmp_path / "run")
    if request.param == "not refitted":
        run("train", "ease", f"data={shop}/prepared", f"out={folder}", "refit=false")
        assert not (folder / "tested").exists()
    return folder


def test_an_updated_run_keeps_its_answer_and_adds_its_running_scores(folder, report, tmp_path):
    listed = load(folder).recommend("shopper-0100", 1).to_list()[0]["item_id"]
    rows = [{"user_id": "shopper-0100", "item_id": listed, "event": "purchase", "timestamp": 1_750_000_000}]
    run("update", f"run={folder}", f"data={write_csv(tmp_path / 'new.csv', rows)}", "keep=1")
    figures = reported(folder, tmp_path)[1]
    assert figures["headline"] == report[1]["headline"]
    [(_, new_rows, users, score, version)] = figures["updates"]["rows"]
    assert (new_rows, users, score["mean"], version) == (1, 1, 1, load(folder).version)


def test_a_removed_user_is_in_no_later_report(folder, report, tmp_path):
    quoted = report[1]["examples"]["lists"][0]["heading"].partition(": ")[2]
    load(folder).update(remove_users=[quoted])
    assert quoted not in reported(folder, tmp_path)[0].text and not (folder / "tested").exists()


def test_the_data_of_an_update_may_be_given(ranker, tmp_path):
    folder = shutil.copytree(ranker, tmp_path / "run")
    row = {"user_id": "newcomer", "item_id": "jazz-01", "rating": 5, "timestamp": 1_700_000_000}
    load(folder).update([row], epochs=0)
    data = manifest(model_files(folder / "model"))["prepared"]
    assert "explanation" in reported(folder, tmp_path, f"data={data}")[1]


def test_new_articles_do_not_change_the_answer(prepared_articles, tmp_path):
    run("train", "bm25", f"data={prepared_articles}", "scope=corpus", f"out={tmp_path}/run")
    before = reported(tmp_path / "run", tmp_path)[1]["headline"]
    copies = [
        row | {"article_id": f"new {n}"} for n, row in enumerate(demo_articles(180)["articles"].to_pylist())
    ]
    load(tmp_path / "run").update(items=copies, keep=1)
    assert reported(tmp_path / "run", tmp_path)[1]["headline"] == before


def test_a_model_of_format_1_that_was_split_in_time_is_called_so(tmp_path):
    text = reported(ROOT / "tests/fixtures/f729663/models/ease_last_out", tmp_path)[0].text
    assert "each user's latest" in text and "popular now" not in text


def test_a_model_that_was_moved_from_its_refitted_run_says_that_it_cannot_be_judged(shop, tmp_path):
    page, figures = reported(shutil.copytree(shop / "run/model", tmp_path / "moved"), tmp_path)
    assert "is not kept with it" in page.text and "headline" not in figures
    assert not any(
        entry["is_hit"] for example in figures["examples"]["lists"] for entry in example["entries"]
    )


def test_a_random_split_is_called_one(ranker, tmp_path):
    assert "mixed with the training rows" in reported(ranker, tmp_path)[0].text


def test_a_sample_keeps_its_share_of_new_users(shop, report, tmp_path):
    everyone, sample = (
        table(figures["groups"]) for figures in (report[1], reported(shop / "run", tmp_path, "sample=40")[1])
    )
    share = everyone["new users"]["lists"] / (
        everyone["new users"]["lists"] + everyone["known users"]["lists"]
    )
    assert sample["new users"]["lists"] == pytest.approx(40 * share, abs=1) and share > 0.05
    assert spread(3, 40).tolist() == [0, 1, 2]


@pytest.mark.parametrize("scope", ["candidates", "corpus"])
def test_an_article_model_is_set_beside_tfidf_under_its_own_scope(prepared_articles, tmp_path, scope):
    words, results = (f"data={prepared_articles}", f"scope={scope}"), []
    run("train", "bm25", *words, f"out={tmp_path}/run")
    for number, settings in enumerate(GRIDS["tfidf"]):
        run("train", "tfidf", *words, f"model.idf_power={settings['idf_power']}", f"out={tmp_path}/{number}")
        results.append(metrics(tmp_path / str(number)))
    goal = "corpus_ndcg@10" if scope == "corpus" else "ndcg@10"
    best = max(results, key=lambda result: result["valid"][goal]["mean"])
    figures = reported(tmp_path / "run", tmp_path)[1]
    found = {name: cells["NDCG@10"]["mean"] for name, cells in table(figures["headline"]).items()}
    assert found["bm25"] == pytest.approx(metrics(tmp_path / "run")["test"][goal]["mean"], abs=0.01)
    assert found["tfidf"] == pytest.approx(best["test"][goal]["mean"], abs=0.01)
    assert found["most linked"] < found["tfidf"]
    assert figures["examples"]["lists"][0]["entries"][0]["reason"].startswith("shares ")


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        ([0.3, 0.3] * 50, [0.2, 0.2] * 50, "is 50% (± 0%) better than theirs: NDCG@10 0.300 against 0.200"),
        ([0.0, 0.2] * 50, [0.2, 0.2] * 50, "is 50% (± 10%) worse than theirs"),
        ([1.0, 0.0, 0.0], [0.0, 0.5, 0.0], "is not clearly better or worse than theirs"),
        ([0.3, 0.2] * 50, [0.0, 0.0] * 50, "is better than theirs"),
    ],
)
def test_a_gap_is_called_one_only_if_it_is_no_chance(ours, theirs, said):
    systems = (System("ours", "theirs", {"ndcg@10": np.array(values)}, 0) for values in (ours, theirs))
    assert said in comparison(*systems)


def test_a_title_is_the_likeliest_text_column_or_else_the_id():
    def titles(**columns):
        fields = [pa.field(name, pa.string(), metadata={KIND: kind}) for name, (kind, _) in columns.items()]
        cells = [["a", "b"], *([value, None] for _, value in columns.values())]
        return Catalogue(pa.table(cells, schema=pa.schema([("id", pa.string()), *fields]))).titles(
            np.arange(2)
        )

    others = {"brand_name": ("category", "Acme"), "description": ("text", "Long")}
    assert titles() == ["a", "b"] and titles(**others) == ["Long", "b"]
    assert titles(**others, ProductName=("text", "Anvil")) == ["Anvil", "b"]
