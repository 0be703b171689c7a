"""Article folders to prepared data, and the triples drawn from it."""

from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.data.demo.reviews_and_articles import demo_articles
from dist_rec.training.triples import PopularitySampler, TrainingLists
from tests.helpers import manifest, metrics, model_files, run, write_csv


@pytest.fixture(scope="module")
def tables():
    return {name: table.to_pylist() for name, table in demo_articles(articles=90).items()}


@pytest.fixture
def write_folder(tmp_path):
    def call(name, tables):
        (tmp_path / name).mkdir()
        for table, rows in tables.items():
            write_csv(tmp_path / name / f"{table}.csv", rows)
        return tmp_path / name

    return call


@pytest.fixture
def prepare(write_folder, tmp_path):
    def call(name, tables, *words):
        run(
            "prepare",
            f"data={write_folder(name, tables)}",
            f"out={tmp_path / f'{name}.out'}",
            "vector_dim=4",
            *words,
        )
        return tmp_path / f"{name}.out"

    return call


def judged(folder, split):
    """(query, user, article) -> label, by id."""
    ids = pq.read_table(folder / "items.parquet")["article_id"].to_pylist()
    return {
        (ids[row["query"]], row["user_id"], ids[article]): label
        for row in pq.read_table(folder / split).to_pylist()
        for article, label in zip(row["articles"], row["labels"], strict=True)
    }


def test_given_splits_are_kept_as_they_are(article_folder, prepared_articles):
    for split in "train", "valid", "test":
        given = pq.read_table(article_folder / f"{split}.parquet").to_pylist()
        assert judged(prepared_articles, split) == {
            (r["query_id"], r["user_id"], r["article_id"]): r["label"] for r in given
        }
    assert len(manifest(prepared_articles)["shards"]["train"]) > 1


def test_without_held_out_files_whole_queries_are_held_out_and_given_negatives(tables, prepare):
    out = prepare("plain", tables)
    train, given = judged(out, "train"), {(r["query_id"], r["article_id"]) for r in tables["train"]}
    trained_queries, trained_pairs = {query for query, _, _ in train}, {(q, a) for q, _, a in train}
    for split, count in ("test", 9), ("valid", 8):
        held = judged(out, split)
        sizes = Counter(query for query, _, _ in held)
        assert len(sizes) == count and min(sizes.values()) > 10 and not sizes.keys() & trained_queries
        assert all(
            label == ((query, article) in given) and query != article
            for (query, _, article), label in held.items()
        )
        assert not {(article, query) for (query, _, article), label in held.items() if label} & trained_pairs


def test_held_out_pairs_leave_training_and_known_positives_are_never_drawn_as_negatives(tables, prepare):
    test = tables["train"][:90:3]
    disliked = test[0] | {"article_id": "climate-012", "label": 0}
    out = prepare("by pair", tables | {"test": [*test, disliked]})
    train, held = judged(out, "train"), judged(out, "test")
    sizes = Counter(query for query, _, _ in held)
    assert sizes.pop(disliked["query_id"]) == 2 and min(sizes.values()) > 10
    assert not train.keys() & held.keys()


def test_the_order_of_rows_does_not_matter(tables, prepare):
    backwards = {name: rows[::-1] for name, rows in tables.items()}
    assert (
        manifest(prepare("one", tables))["fingerprint"]
        == manifest(prepare("other", backwards))["fingerprint"]
    )


def test_rows_that_name_unknown_articles_are_counted(tables, prepare, capsys):
    stray = tables["train"][0]
    train = [*tables["train"], stray | {"article_id": "gone"}, stray | {"query_id": "gone"}, stray]
    feedback = [*tables["feedback"], tables["feedback"][0] | {"article_id": "gone"}]
    out = prepare("stray", tables | {"train": train, "feedback": feedback})
    printed = " ".join(capsys.readouterr().err.split())
    assert "train rows dropped: unknown article 2 train rows dropped: repeats 1" in printed
    assert "feedback rows dropped: unknown article 1" in printed
    assert manifest(out)["fingerprint"] == manifest(prepare("clean", tables))["fingerprint"]


def test_the_text_may_be_the_title_or_the_abstract_alone(tables, prepare):
    titles = [{"article_id": row["article_id"], "title": row["title"]} for row in tables["articles"]]
    chosen = prepare("chosen", tables, "article_text=title")
    assert (
        manifest(chosen)["fingerprint"]
        == manifest(prepare("titles", tables | {"articles": titles}))["fingerprint"]
    )
    assert manifest(chosen)["sizes"]["typical_words"] == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"articles": [{"article_id": "a", "body": "text"}]}, "no column title or abstract"),
        ({"train": [{"query_id": "x", "article_id": "y"}]}, "none of its 1 rows names known articles"),
        ({"train": [{"query_id": "x", "article_id": "y", "label": "good"}]}, "label 'good' is not a number"),
        (
            {"train": [{"query_id": "astronomy-000", "article_id": "astronomy-001", "label": 0}]},
            "label above 0",
        ),
        ({"feedback": [{"article_id": "astronomy-000"}]}, "no column user_id"),
    ],
)
def test_bad_folders_are_refused(tables, write_folder, refused, change, message):
    folder = write_folder("bad", {name: rows for name, rows in (tables | change).items() if rows})
    assert message in refused("prepare", f"data={folder}")


def test_a_model_refuses_the_other_kind_of_data(prepared, article_folder, refused):
    assert "trains on a folder with articles.*" in refused("train", "polar", f"data={prepared}")
    assert "trains on reviews" in refused("train", "tafa", f"data={article_folder}")


def test_graded_labels_without_users_or_feedback_train_and_are_divided(tables, write_folder, tmp_path):
    ids = [row["article_id"] for row in tables["articles"]]
    train = [
        {
            "query_id": ids[query],
            "article_id": ids[other],
            "label": (query % 18 == other % 18) + (query % 18 // 3 == other % 18 // 3),
        }
        for query in range(90)
        for other in range(query % 2, 90, 2)
        if other != query
    ]
    folder = write_folder("graded", {"articles": tables["articles"], "train": train})
    run("train", "polar", f"data={folder}", f"out={tmp_path / 'run'}", "vector_dim=8", "epochs=2")
    found = {name: estimate["mean"] for name, estimate in metrics(tmp_path / "run")["test"].items()}
    assert manifest(model_files(tmp_path / "run"))["sizes"]["grades"] == 2
    assert {"ndcg@3", "no_support_ndcg@3", "one_shot_ndcg@3"} <= found.keys() and found["ndcg@10"] > 0.4


def lists_of(queries, articles, labels):
    nothing = Ragged.from_lists([[] for _ in queries])
    return Lists(
        np.array(queries),
        Ragged.from_lists(articles),
        np.concatenate(labels, dtype=np.float32),
        nothing,
        np.zeros(0),
    )


def test_triples_prefer_judged_articles_and_otherwise_draw_by_popularity():
    count = 3000
    generator = torch.Generator().manual_seed(0)
    sampler = PopularitySampler(np.array([5, 5, 5, 1, 3, 0, 0, 0]), generator.device)

    def draw(articles, labels):
        lists = TrainingLists(lists_of([0], [articles], [labels]), Ragged.from_lists([[7]]), generator.device)
        triples = lists.triples(torch.zeros(count, dtype=torch.long), 0.5, sampler, generator)
        return *triples.articles[1:].tolist(), triples.worse_labels.tolist()

    assert set(zip(*draw([1, 2, 5], [2, 1, 0]), strict=True)) == {(1, 2, 1), (1, 5, 0), (2, 5, 0)}

    better, worse, _ = draw([1, 2], [1, 1])
    drawn = Counter(worse)
    assert set(better) == {1, 2} and not drawn.keys() & {0, 1, 2}
    assert drawn[7] / count == pytest.approx(0.55, abs=0.06) and drawn[4] > 1.5 * drawn[3] > 1.5 * drawn[6]


@pytest.mark.parametrize("seed", range(5))
def test_a_division_keeps_every_article_on_one_side_whatever_the_block(seed):
    rng = np.random.default_rng(seed)
    articles = [sorted(rng.permutation(50)[: rng.integers(1, 20)].tolist()) for _ in range(8)]
    labels = [rng.integers(0, 4, len(listed)) for listed in articles]
    divided, kept = lists_of(range(8), articles, labels).divided()
    assert np.array_equal(divided.labels, np.concatenate(labels)[kept]) and divided.support_labels.max() <= 1
    for n, listed in enumerate(articles):
        assert sorted([*divided.articles[n], *divided.support[n]]) == listed
        assert len(divided.support[n]) == round(len(listed) / 3)
        assert np.array_equal(
            lists_of([n], [listed], [labels[n]]).divided()[0].support[0], divided.support[n]
        )
