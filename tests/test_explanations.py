"""Explanations against their definitions, and the report."""

import base64
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import dist_rec
from dist_rec import DistRecError, load
from dist_rec.analysis import curves
from dist_rec.analysis.audience import even_groups, same_group_shares
from dist_rec.analysis.figures import Chart, Point
from dist_rec.analysis.item_explanations import _laid_over
from dist_rec.data.demo import demo_reviews
from dist_rec.data.text.vocabulary import Vocabulary
from tests.helpers import exported_lists, metrics, model_files, run, snapshot

USER, ITEM = "listener-0007", "jazz-03"


def history_of(reviews_file):
    rows = pq.read_table(reviews_file, filters=[("user_id", "=", USER)])
    return rows.sort_by("timestamp").to_pylist()


@pytest.mark.parametrize("fixture", ["trained", "ranker"])
def test_an_items_effect_is_the_fall_of_the_score_without_it(request, fixture, reviews_file):
    model, rows = load(request.getfixturevalue(fixture)), history_of(reviews_file)
    explained = model.explain(USER, ITEM)

    def score(history):
        return model.recommend_new(history, allow=[ITEM]).to_list()[0]["score"]

    falls = {row["item_id"]: score(rows) - score([other for other in rows if other != row]) for row in rows}
    assert {driver.item_id: driver.effect for driver in explained.drivers} == pytest.approx(falls, abs=1e-5)
    assert explained.drivers[0].item_id == max(falls, key=falls.get)
    assert explained.score == pytest.approx(score(rows), abs=1e-5)
    assert bool(explained.reviews) == (fixture == "trained")
    assert model.explain(rows, ITEM).reviews == explained.reviews


def test_attention_is_that_of_a_review_by_review_encoder(trained, reviews_file):
    model = load(trained)
    explained, tafa, known = model.explain(USER, ITEM), model._server.model, model._bundle.vocabulary.ids
    encoder, rows, summaries = tafa.reviews, history_of(reviews_file), []

    def attend(attention, states, context=0):
        return attention.score((attention.hidden(states) + context).tanh()).flatten().softmax(0)

    assert [review.text for review in explained.reviews] == [row["text"] for row in rows][
        -len(explained.reviews) :
    ]
    for review in explained.reviews:
        ids = torch.tensor([known[review.text[word.start : word.end].lower()] for word in review.words])
        states = encoder.word_lstm(encoder.words[ids])[0]
        weights = attend(encoder.word_attention, states)
        assert [word.attention for word in review.words] == pytest.approx(weights.tolist(), abs=1e-5)
        assert "".join(text for text, _ in review.pieces()) == review.text
        summaries.append(weights @ states)
    liked = [model._items.one(row["item_id"]) for row in rows if row["rating"] > 3]
    context = encoder.early_fusion((tafa.preference.weight[liked].sum(0) + tafa.preference.bias).relu())
    weights = attend(encoder.review_attention, encoder.review_lstm(torch.stack(summaries))[0], context)
    assert [review.attention for review in explained.reviews] == pytest.approx(weights.tolist(), abs=1e-5)


def test_weights_land_on_the_words_as_they_were_written():
    text, words = (
        "The <b class='amp'>AMP</b>,amp! 好的 caf&eacute; amp",
        Vocabulary(["amp", "好", "café"], [2] * 3),
    )
    found = _laid_over(text, np.array([0.1, 0.2, 0.3, 0.4]), words)
    assert [(text[w.start : w.end], w.attention) for w in found] == [
        ("AMP", 0.1),
        ("amp", 0.2),
        ("好", 0.3),
        ("caf&eacute;", 0.4),
    ]


def test_a_known_users_reviews_come_from_the_data_that_was_trained_on(
    trained, prepared, prepared_articles, tmp_path
):
    moved = shutil.copytree(trained / "model", tmp_path / "model")
    file = model_files(moved) / "_manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"prepared": str(tmp_path / "gone")}))
    for data, message in (
        (None, "give data="),
        (prepared_articles, "not the data that this model was trained on"),
    ):
        with pytest.raises(DistRecError, match=message):
            load(moved).explain(USER, ITEM, data=data)
    assert load(moved).explain(USER, ITEM, data=prepared) == load(trained).explain(USER, ITEM)
    run("report", f"run={moved}", f"out={tmp_path / 'report.html'}")
    assert "Not shown: explanations" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("fixture", ["trained_polar", "trained_hybrid"])
def test_a_pairs_terms_add_up_and_its_matrix_is_what_the_cnn_reads(request, fixture):
    model, support = (
        load(request.getfixturevalue(fixture)),
        {"climate-030": 1, "genetics-003": 1, "robotics-009": 0},
    )
    [best] = model.related("climate-012", 1, support=support).to_list()
    explained = model.explain("climate-012", best["article_id"], support=support)
    assert (
        explained.score == pytest.approx(best["score"], abs=1e-4)
        and explained.support[0].article_id == "climate-030"
    )
    polar, combined = model._server.model.matching_network, explained.matrices["combined"]
    assert combined.shape == (len(explained.query_words), len(explained.article_words))
    tile = torch.zeros(1, polar.terms, polar.terms)
    tile[0, : combined.shape[0], : combined.shape[1]] = torch.from_numpy(combined)
    read = polar.cnn.head(polar.cnn.features(tile, polar.cnn.folded()).flatten(1)).item()
    pair = (np.array([model._items.one(name)]) for name in ("climate-012", best["article_id"]))
    assert read == pytest.approx(polar.score_pairs(model._server.corpus, *pair).item(), abs=1e-4)
    assert sum(explained.parts.values() or [read]) == pytest.approx(explained.query_score, abs=1e-4)
    same = np.equal.outer(explained.query_words, explained.article_words)
    assert same.any() and explained.matrices["matching"][same] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_same_group_retrieval_is_its_definition(seed):
    rng = np.random.default_rng(seed)
    vectors, activity = rng.normal(size=(200, 4)).astype(np.float32), rng.integers(1, 9, 200)
    groups = even_groups(activity, 10)
    assert (
        np.bincount(groups).tolist() == [20] * 10
        and (np.diff(activity[np.argsort(groups, kind="stable")].reshape(10, 20).mean(1)) >= 0).all()
    )
    nearest = np.argsort(np.linalg.norm(vectors[:, None] - vectors, axis=2), axis=1)[:, 1:11]
    assert same_group_shares(vectors, groups) == pytest.approx((groups[nearest] == groups[:, None]).mean(1))


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [
            value for name, value in attributes if name in ("src", "href") or name.startswith("on")
        ]

    def handle_data(self, data):
        self.text += data


def reported(folder, tmp_path):
    run("report", f"run={folder}", f"out={tmp_path / 'report.html'}")
    figures = json.loads((tmp_path / "report.json").read_text())["figures"]
    return Page(tmp_path / "report.html"), {figure["key"]: figure for figure in figures}


def test_a_report_stands_alone_and_its_numbers_are_the_runs(trained, tmp_path):
    page, figures = reported(trained, tmp_path)
    assert len(page.links) == 7 and all(link.startswith("data:image/svg") for link in page.links)
    assert figures.keys() >= {"metrics", "loss", "by_popularity", "same_group", "explanation", "long_reviews"}
    assert [point["y"] for point in figures["validation"]["points"]] == [
        r["score"] for r in metrics(trained)["history"]
    ]
    assert f"{metrics(trained)['test']['ndcg']['mean']:.4f}" in page.text
    by_group = [point["y"] for point in figures["by_activity"]["points"]]
    assert np.mean(by_group) == pytest.approx(metrics(trained)["test"]["ndcg"]["mean"], abs=0.02)
    run("export", f"run={trained}", f"out={tmp_path / 'top.parquet'}", "k=10", "split=test")
    counts = {
        row["item_id"]: row["train_positives"]
        for row in pq.read_table(model_files(trained) / "items.parquet").to_pylist()
    }
    listed = [counts[item] for top in exported_lists(tmp_path / "top.parquet").values() for item in top]
    assert figures["lists"]["rows"][0][1:3] == pytest.approx([np.median(listed), np.mean(listed)])
    assert sum(point["y"] for point in figures["popularity"]["points"]) == pytest.approx(1)


def test_markup_in_reviews_and_ids_shows_as_text(tmp_path):
    rows = demo_reviews(users=30, albums_per_genre=4).to_pylist()
    script = "<script>alert('x')</script>"
    rows = [
        row | {"text": f"{script} {row['text']}", "item_id": f"<img src=x onerror=a> {row['item_id']}"}
        for row in rows
    ]
    settings = {"epochs": 1, "vector_dim": 4, "model": {"encoder_dim": 4, "lstm_dim": 2, "fusion_dim": 4}}
    dist_rec.fit("tafa", pa.Table.from_pylist(rows), out=tmp_path / "run", **settings)
    page, _ = reported(tmp_path / "run", tmp_path)
    assert script in page.text and "<img src=x onerror=a>" in page.text
    assert "script" not in page.tags and all(link.startswith("data:") for link in page.links)


def test_an_article_report_has_the_case_study_and_the_weights(trained_polar, tmp_path):
    page, figures = reported(trained_polar, tmp_path)
    assert figures["explanation"]["explanations"][0]["matrices"].keys() == {
        "matching",
        "local",
        "global",
        "combined",
    }
    [(_, highest, lowest, *_), _] = figures["weights"]["rows"]
    assert 1 <= lowest < highest <= 2 and "the alpha and beta curves" in page.text


def test_the_papers_figures_appear_when_a_comparison_or_a_search_allows_them():
    names = {"tafa": 0.3, "tafa_base": 0.1, "wrmf": 0.4, "polar_glo": 0.5, "polar_loc": 0.6}
    rows = [{"model": name, "ndcg@3": score, "ndcg@3_ci95": 0.01} for name, score in names.items()]
    _, ablation, weights = curves.compared(rows, ["ndcg@3"], "ndcg@3")
    assert [point[1:3] for point in ablation.points] == [("tafa_base", 0.1), ("tafa", 0.3)]
    assert [(point.series, point.y) for point in weights.points] == [("polar_loc", 0.6), ("polar_glo", 0.5)]
    trials = [
        {"values": {"model.fusion_dim": dim, "lr": score}, "score": score, "goal": "ndcg"}
        | {"valid": {f"recall@{k}": {"mean": score * k, "ci95": 0} for k in (5, 20, 50)}}
        for dim, score in ((256, 3), (32, 2), (256, 1))
    ]
    [sweep] = curves.sweeps("tafa", trials, only_the_papers=True)
    assert [point[:3] for point in sweep.points[:2]] == [("recall@5", 32, 10), ("recall@5", 256, 15)]
    assert sweep.image().startswith("data:") and len(sweep.points) == 6


@pytest.mark.parametrize(
    ("model", "key", "theirs"),
    [
        ("polar", "alpha", True),
        ("polar_glo", "beta", True),
        ("rp3beta", "alpha", False),
        ("vaecf", "beta", False),
    ],
)
def test_a_sweep_is_a_papers_only_for_that_papers_model(model, key, theirs):
    trials = [
        {"values": {f"model.{key}": value}, "score": value, "goal": "ndcg"}
        | {"valid": {"ndcg": {"mean": value, "ci95": 0}}}
        for value in (1, 0.5)
    ]
    [sweep] = curves.sweeps(model, trials)
    assert ("POLAR" in sweep.note) == theirs == bool(curves.sweeps(model, trials, only_the_papers=True))


def test_a_model_keeps_its_name_and_colour_in_every_chart_of_a_comparison():
    models = ["ease", "wrmf", "tafa"]

    def drawn(*names):
        chart = Chart("", "", "", "lines", "", "", [Point(name, x, x) for name in names for x in (1, 2)])
        svg = base64.b64decode(chart.image(models).partition(",")[2]).decode()
        legend = svg.partition('id="legend_1"')[2]
        return {name: colour for colour, name in re.findall(r"stroke: (#\w+).*?>(\w+)</text>", legend, re.S)}

    colours = drawn(*models)
    assert list(colours) == models and len(set(colours.values())) == 3
    assert drawn("tafa") == {"tafa": colours["tafa"]}
    assert drawn("tafa", "ease") == {name: colours[name] for name in ("tafa", "ease")}


def test_a_report_replaces_only_a_report(trained, refused, tmp_path):
    (tmp_path / "metrics.json").write_text("{}")
    assert "is not a report" in refused("report", f"run={trained}", f"out={tmp_path / 'metrics.html'}")
    assert snapshot(tmp_path) == {"metrics.json": b"{}"}
