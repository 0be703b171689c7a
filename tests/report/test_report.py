"""The report's page, and the papers' figures in it."""

import base64
import re

import numpy as np
import pyarrow as pa
import pytest

import dist_rec
from dist_rec.data.demo.reviews_and_articles import demo_reviews
from dist_rec.report import curves
from dist_rec.report.audience import even_groups, same_group_shares
from dist_rec.report.figures import Chart, Point
from tests.helpers import exported_lists, metrics, reported, run, saved_items, snapshot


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
    counts = {row["item_id"]: row["train_positives"] for row in saved_items(trained).to_pylist()}
    listed = [counts[item] for top in exported_lists(tmp_path / "top.parquet").values() for item in top]
    assert figures["lists"]["rows"][0][1:3] == pytest.approx([np.median(listed), np.mean(listed)])
    assert sum(point["y"] for point in figures["popularity"]["points"]) == pytest.approx(1)


def test_markup_in_reviews_titles_and_ids_shows_as_text(tmp_path):
    rows = demo_reviews(users=30, albums_per_genre=4).to_pylist()
    script = "<script>alert('x')</script>"
    rows = [
        row | {"text": f"{script} {row['text']}", "item_id": f"<img src=x onerror=a> {row['item_id']}"}
        for row in rows
    ]
    settings = {"epochs": 1, "vector_dim": 4, "model": {"encoder_dim": 4, "lstm_dim": 2, "fusion_dim": 4}}
    ids = sorted({row["item_id"] for row in rows})
    items = [{"item_id": id_, "title": "<a href=x>Title</a>", "genre": "<b onclick=a>"} for id_ in ids[::2]]
    dist_rec.fit("tafa", pa.Table.from_pylist(rows), items=items, out=tmp_path / "run", **settings)
    page, _ = reported(tmp_path / "run", tmp_path)
    assert all(text in page.text for text in (script, "<img src=x onerror=a>", "<a href=x>", "<b onclick=a>"))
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
