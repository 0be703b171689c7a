"""The Python API, against the commands and the raw rows."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_rec
from dist_rec import DistRecError, load
from dist_rec.data.demo.reviews_and_articles import demo_articles, demo_reviews
from dist_rec.data.prepared import vector_column
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests.helpers import ROOT, exported_lists, run, saved_items, saved_users, write_csv


def listed(results, column="item_id"):
    return results.table[column].to_pylist()


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    printed = capsys.readouterr().out
    assert printed.count("listener-0007") == 5 and "jazz-" in printed and "Driver(" in printed


def test_the_public_names_are_these():
    assert all(getattr(dist_rec, name).__name__ == name for name in dir(dist_rec)) and len(dir(dist_rec)) == 8


def test_a_moved_model_serves_without_ray_or_its_data(ranker, tmp_path):
    model = shutil.copytree(ranker / "model", tmp_path / "moved")
    code = f"""
import sys
sys.modules.update(ray=None, duckdb=None)
import dist_rec
model = dist_rec.load({str(model)!r})
history = [dict(item_id="jazz-01", text="swing")]
print(len(model.recommend("listener-0003")), len(model.recommend_new(history)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "10 10\n"


def test_a_path_a_frame_and_an_arrow_table_train_one_model(tmp_path):
    table = demo_reviews(users=40, albums_per_genre=5)
    pq.write_table(table, tmp_path / "reviews.parquet")
    frame = table.to_pandas().rename(columns={"user_id": "who"}).sample(frac=1, random_state=0)
    settings = {"epochs": 2, "model": {"dim": 8}, "device": "cpu"}
    models = [
        dist_rec.fit("tafa_rank", tmp_path / "reviews.parquet", out=tmp_path / "run", **settings),
        dist_rec.fit("tafa_rank", frame, columns={"user_id": "who"}, **settings),
        dist_rec.fit("tafa_rank", table, **settings),
    ]
    first, *others = (model.recommend(["listener-0003", "listener-0009"]) for model in models)
    assert others == [first, first] and len({model.path for model in models}) == 3
    assert models[0].metrics["test"]["ndcg"]["n"] > 0 and first.to_pandas().shape == (20, 4)


def test_tables_of_articles_train_a_model():
    model = dist_rec.fit("bm25", demo_articles(articles=90))
    assert {
        name.split("-")[0]
        for name in listed(model.related_to_text("Quasar redshift orbit halo", 3), "article_id")
    } == {"astronomy"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: dist_rec.fit("tafa_rank", epoch=3), "the nearest is 'epochs'"),
        (lambda model: dist_rec.fit("tafa_rank", model={"dim": 0}), "model.dim=0: must be at least 1"),
        (lambda model: dist_rec.fit("tafa_rank", [1, 2]), "cannot take reviews as a table"),
        (lambda model: dist_rec.fit("polar", {"articles": [], "links": []}), "maps these names to tables"),
        (lambda model: dist_rec.ArticleRecommender(model.path), "a model of reviews, not articles"),
        (lambda model: load(model.path, pool=3), "not a setting of this model"),
        (lambda model: model.recommend(b"u1"), "must be text or an integer"),
        (lambda model: model.recommend(pa.table({"a": [1], "b": [2]})), "give one column of ids"),
        (lambda model: load(model.path, index="annoy"), "must be one of"),
        (lambda model: model.recommend("listener-0003", k=0), "from 1 to 100,000"),
        (lambda model: model.recommend([7.5]), "must be text or an integer"),
        (lambda model: model.recommend("listener-0003", exclude=["jazz-01"]), "use deny"),
        (
            lambda model: model.recommend(["listener-0003", "x"], unknown="fail"),
            "1 users are unknown, such as 'x'",
        ),
        (lambda model: model.recommend_new([{"text": "swing"}]), "has no column item_id"),
        (
            lambda model: model.recommend_new([{"item_id": "jazz-01", "rating": "good"}]),
            "cannot read the history",
        ),
        (lambda model: model.explain("listener-0003", "x"), "does not know the item 'x'"),
    ],
)
def test_mistakes_raise_our_error(ranker, call, message):
    with pytest.raises(DistRecError, match=re.escape(message)):
        call(load(ranker))


def test_recommend_gives_the_exports_lists_in_the_order_asked(ranker, tmp_path):
    run("export", f"run={ranker}", f"out={tmp_path / 'top.parquet'}", "k=4")
    lists, model = exported_lists(tmp_path / "top.parquet"), load(ranker)
    popular_now = [("all_recent", "descending"), ("all_positives", "descending")]
    items = saved_items(ranker).sort_by(popular_now)
    found = model.recommend(["listener-0090", "nobody", "listener-0002", "listener-0090"], 4)
    assert listed(found) == [
        *lists["listener-0090"],
        *items["item_id"].to_pylist()[:4],
        *lists["listener-0002"],
    ]
    assert found.unknown == ["nobody"] and "1 unknown ids" in repr(found)
    assert set(listed(model.recommend(["nobody", "listener-0002"], unknown="skip"), "user_id")) == {
        "listener-0002"
    }
    assert len(model.recommend([])) == 0


def test_a_history_may_be_ids_and_its_unknown_items_are_reported(ranker):
    model = load(ranker)
    found = model.recommend_new(["jazz-00", "jazz-01", "jazz-01", "jazz-02", "gone"], 5)
    assert found.unknown == ["gone"] and sum(item.startswith("jazz") for item in listed(found)) >= 3
    assert not {"jazz-00", "jazz-01", "jazz-02"} & set(listed(found))
    assert listed(model.recommend_new([], 5)) == listed(model.recommend("nobody", 5))


@pytest.mark.parametrize("of", ["users", "items", "articles"])
def test_neighbours_are_the_highest_cosines(ranker, trained_polar, tmp_path, of):
    folder = trained_polar if of == "articles" else ranker
    if of == "articles":
        stored = {"vector": vector_column(Bundle.open(Location.of(folder)).vectors(of))}
    else:
        stored = saved_items(folder) if of == "items" else saved_users(folder)
    ids = (stored if of == "users" else saved_items(folder))[f"{of[:-1]}_id"].to_pylist()
    vectors = np.array(stored["vector"].to_pylist())
    if of != "articles":
        vectors = vectors[:, :-2]  # trend and popularity are biases, and say nothing of likeness
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    cosines = vectors @ vectors.T - 9 * np.eye(len(ids))
    run("export", f"run={folder}", f"out={tmp_path / 'near.parquet'}", "what=neighbours", f"of={of}", "k=3")
    exported = pq.read_table(tmp_path / "near.parquet")
    assert exported["score"].to_numpy() == pytest.approx(-np.sort(-cosines)[:, :3].ravel(), abs=1e-5)
    pairs = [[ids.index(name) for name in column.to_pylist()] for column in exported.columns[:2]]
    assert exported["score"].to_numpy() == pytest.approx(cosines[*pairs], abs=1e-5)
    found = getattr(load(folder), f"similar_{of}")([ids[4], "gone"], 3)
    assert listed(found, "neighbour_id") == exported["neighbour_id"].to_pylist()[12:15] and found.unknown == [
        "gone"
    ]


@pytest.mark.parametrize("fixture", ["trained_polar", "trained_hybrid"])
def test_related_gives_the_exports_lists(request, fixture, tmp_path):
    folder, support = request.getfixturevalue(fixture), {"climate-030": 1, "genetics-003": 0}
    queries = write_csv(tmp_path / "q.csv", [{"query_id": "climate-012", "user_id": "u"}])
    clicks = write_csv(
        tmp_path / "f.csv", [{"user_id": "u", "article_id": a, "label": n} for a, n in support.items()]
    )
    run(
        "export",
        f"run={folder}",
        f"out={tmp_path / 'top.parquet'}",
        f"queries={queries}",
        f"feedback={clicks}",
        "k=6",
    )
    model, exported = load(folder), pq.read_table(tmp_path / "top.parquet")
    found = model.related(["climate-012", "gone"], 6, support=support)
    assert listed(found, "article_id") == exported["article_id"].to_pylist() and found.unknown == ["gone"]
    assert listed(found, "score") == pytest.approx(exported["score"].to_pylist(), abs=1e-5)
    given = ["genetics-004", "climate-013", "climate-031"]
    assert set(listed(model.related("climate-012", candidates=given, deny="climate-013"), "article_id")) == {
        given[0],
        given[2],
    }


@pytest.mark.parametrize("fixture", ["trained_polar", "trained_hybrid"])
def test_an_articles_own_text_scores_as_that_article_does(request, fixture, article_folder):
    """For `polar_hybrid` only roughly, since the text borrows the links that the article has."""
    folder = request.getfixturevalue(fixture)
    articles = pq.read_table(article_folder / "articles.parquet").to_pylist()
    model, row = load(folder), articles[0]
    text, others = f"{row['title']}\n{row['abstract']}", [other["article_id"] for other in articles[1:40]]
    by_id, by_text = (
        model.related(row["article_id"], 39, candidates=others),
        model.related_to_text(text, 39, candidates=others),
    )
    scores = [dict(zip(listed(r, "article_id"), listed(r, "score"), strict=True)) for r in (by_id, by_text)]
    if fixture == "trained_polar":
        assert scores[1] == pytest.approx(scores[0], abs=1e-4)
    assert np.corrcoef([[side[name] for name in others] for side in scores])[0, 1] > 0.7
    assert row["article_id"] in listed(model.related_to_text(text, 10), "article_id")
    with pytest.raises(DistRecError, match="no word that the model knows"):
        model.related_to_text("zyx")


def test_ids_may_come_as_pandas_holds_them(ranker, trained_polar):
    model, user = load(ranker), "listener-0003"
    first, *rest = listed(model.recommend(user, 4))
    frame = pd.DataFrame({"user_id": [user], "item_id": [first]}, index=[7])
    assert listed(model.recommend(frame[["user_id"]], 3, deny=frame[["item_id"]])) == rest
    assert (
        listed(model.recommend([user, None, np.nan], 3, exclude=frame.groupby("user_id").item_id.apply(list)))
        == rest
    )
    assert model.recommend_new({"item_id": first, "timestamp": ""}) == model.recommend_new([first])
    articles, liked = load(trained_polar), ["climate-030", "genetics-003"]
    forms = liked, iter(liked), pd.Series(liked), pd.Series(1, liked)
    results = [articles.related("climate-012", 3, support=form) for form in forms]
    assert results == results[:1] * 4 and results[0] != articles.related("climate-012", 3)


def test_fit_keeps_a_rate_that_it_is_given(prepared, tmp_path):
    dist_rec.fit("tafa_rank", prepared, out=tmp_path, epochs=1, lr=0.01, model={"dim": 4, "text_dim": 4})
    assert "scale_batch: false" in (tmp_path / "config.yaml").read_text()
