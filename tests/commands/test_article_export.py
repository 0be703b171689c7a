"""`export` and `evaluate` for article models, checked against the plain POLAR and the raw files."""

import json
import math
import statistics
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.plain_polar import PlainPolar
from dist_rec.models.bundle import Bundle
from dist_rec.models.first_stage import stored_corpus
from dist_rec.storage.storage import Location
from tests.helpers import (
    SMALL_POLAR,
    exported_lists,
    manifest,
    metrics,
    model_files,
    run,
    same_weights,
    write_csv,
)


@pytest.fixture(scope="module")
def c(trained_polar):
    """The plain model's score of a pair of ids."""
    bundle = Bundle.open(Location.of(trained_polar))
    plain, corpus = PlainPolar(bundle.model()).eval(), stored_corpus(bundle.stored("articles"))
    number = {name: n for n, name in enumerate(bundle.table("items")["article_id"].to_pylist())}
    return lambda left, right: plain.score_pairs(
        corpus, np.array([number[left]]), np.array([number[right]])
    ).item()


@pytest.fixture
def export(trained_polar, tmp_path):
    def call(*words):
        run("export", f"run={trained_polar}", f"out={tmp_path / 'top.parquet'}", *words)
        return tmp_path / "top.parquet"

    return call


@pytest.fixture
def evaluate(trained_polar, tmp_path):
    def call(*words):
        run("evaluate", f"run={trained_polar}", f"out={tmp_path / 'metrics.json'}", *words)
        [found] = json.loads((tmp_path / "metrics.json").read_text()).values()
        return {name: estimate["mean"] for name, estimate in found.items()}

    return call


def labels_in(file):
    labels = defaultdict(dict)
    for row in pq.read_table(file).to_pylist():
        labels[row["query_id"]][row["article_id"]] = row["label"]
    return labels


def mean_ndcg(lists, labels, k):
    def dcg(gains):
        return sum(gain / math.log2(place + 2) for place, gain in enumerate(gains[:k]))

    return statistics.fmean(
        dcg([label.get(article, 0) for article in lists[query]]) / dcg(sorted(label.values(), reverse=True))
        for query, label in labels.items()
    )


def ranked(path):
    return exported_lists(path, "query_id", "article_id")


def test_training_learns_the_planted_topics(trained_polar):
    assert metrics(trained_polar)["test"]["ndcg@3"]["mean"] > 0.6  # a random order scores 0.25


def test_scores_follow_the_one_shot_formula(export, c, tmp_path, capsys):
    query, listed = "astronomy-000", ["genetics-003", "climate-012", "empty", "unknown"]
    support = {"genetics-004": 1, "economics-006": 0, "robotics-009": -0.5}
    users = ["007", "no feedback", ""]
    rows = [
        {"query_id": query, "article_id": a, "user_id": user} for user in users for a in [*listed, "gone"]
    ]
    clicks = [
        {"user_id": "007", "article_id": a, "label": label} for a, label in (support | {"gone": 1}).items()
    ]
    candidates = f"candidates={write_csv(tmp_path / 'candidates.csv', rows)}"

    def scores(*words):
        return {
            (r["user_id"], r["article_id"]): r["score"] for r in pq.read_table(export(*words)).to_pylist()
        }

    plain = {(user or None, article): c(query, article) for user in users for article in listed}
    assert scores(candidates) == pytest.approx(plain, abs=1e-4)
    personal = {("007", a): c(query, a) + sum(c(s, a) * y for s, y in support.items()) / 3 for a in listed}
    assert scores(candidates, f"feedback={write_csv(tmp_path / 'clicks.csv', clicks)}") == pytest.approx(
        plain | personal, abs=1e-4
    )
    printed = capsys.readouterr().err
    assert "3 candidates rows dropped: unknown article" in printed
    assert "1 feedback rows dropped: unknown article" in printed


def test_evaluate_agrees_with_the_exports_and_with_training(export, evaluate, article_folder, trained_polar):
    test, feedback = article_folder / "test.parquet", f"feedback={article_folder / 'feedback.parquet'}"
    expected = {}
    for prefix, words in ("", []), ("one_shot_", [feedback]):
        lists = ranked(export(f"candidates={test}", *words))
        expected |= {f"{prefix}ndcg@{k}": mean_ndcg(lists, labels_in(test), k) for k in (1, 3, 5, 10)}
    assert evaluate() == evaluate(f"judgments={test}", feedback) == pytest.approx(expected)
    assert {name: found["mean"] for name, found in metrics(trained_polar)["test"].items()} == pytest.approx(
        expected
    )


def test_graded_labels_are_gains_and_are_divided_without_feedback(export, evaluate, article_folder, tmp_path):
    rows = pq.read_table(article_folder / "test.parquet").to_pylist()
    graded = [row | {"label": row["label"] * (1 + number % 3)} for number, row in enumerate(rows)]
    file = write_csv(tmp_path / "graded.csv", graded)
    labels = defaultdict(dict)
    for row in graded:
        labels[row["query_id"]][row["article_id"]] = row["label"]
    found = evaluate(f"judgments={file}")
    assert found["ndcg@5"] == pytest.approx(mean_ndcg(ranked(export(f"candidates={file}")), labels, 5))
    assert len({found["ndcg@5"], found["no_support_ndcg@5"], found["one_shot_ndcg@5"]}) == 3


def test_feedback_that_holds_the_answers_does_not_flatter_the_evaluation(evaluate, article_folder, tmp_path):
    test = article_folder / "test.parquet"
    answers = [row for row in pq.read_table(test).to_pylist() if row["label"]]
    found = evaluate(f"judgments={test}", f"feedback={write_csv(tmp_path / 'answers.csv', answers)}")
    assert found["one_shot_ndcg@3"] == found["ndcg@3"]


@pytest.mark.parametrize("index", ["torch", "faiss"])
def test_a_search_with_a_full_pool_is_brute_force_less_the_query_and_support(
    export, c, article_folder, tmp_path, index
):
    pytest.importorskip(index)
    support = {"genetics-004": 1, "astronomy-018": 0}
    queries = write_csv(
        tmp_path / "queries.csv", [{"query_id": q, "user_id": "u"} for q in ("astronomy-000", "empty")]
    )
    clicks = write_csv(
        tmp_path / "clicks.csv", [{"user_id": "u", "article_id": a, "label": y} for a, y in support.items()]
    )
    lists = ranked(export(f"queries={queries}", f"feedback={clicks}", "k=500", f"index={index}"))
    everything = set(pq.read_table(article_folder / "articles.parquet")["article_id"].to_pylist())
    for query in "astronomy-000", "empty":
        assert sorted(lists[query]) == sorted(everything - support.keys() - {query})
        scores = [c(query, article) + c("genetics-004", article) / 2 for article in lists[query]]
        assert scores == pytest.approx(sorted(scores, reverse=True), abs=1e-4)


def test_the_support_set_brings_candidates_of_its_own(export, tmp_path):
    queries = write_csv(tmp_path / "queries.csv", [{"query_id": "astronomy-000", "user_id": "u"}])
    clicks = write_csv(tmp_path / "clicks.csv", [{"user_id": "u", "article_id": "genetics-004", "label": 5}])

    def fields(*words):
        listed = ranked(export(f"queries={queries}", "k=5", "pool=5", *words))["astronomy-000"]
        return {article.partition("-")[0] for article in listed}

    assert "genetics" not in fields() and "genetics" in fields(f"feedback={clicks}")


def test_by_default_every_article_is_a_query(export):
    path = export("k=3", "pool=10")
    lists = ranked(path)
    assert len(lists) == 182 and all(
        len(listed) == 3 and query not in listed for query, listed in lists.items()
    )
    assert pq.read_table(path)["user_id"].null_count == 182 * 3


def test_corpus_metrics_agree_with_the_export(export, evaluate, article_folder):
    test = article_folder / "test.parquet"
    wanted = {q: {a for a, label in labels.items() if label} for q, labels in labels_in(test).items()}
    lists, found = ranked(export(f"queries={test}", "k=20", "pool=20")), evaluate("scope=corpus", "pool=20")

    def recall(k):
        return statistics.fmean(len(wanted[q] & set(lists[q][:k])) / len(wanted[q]) for q in wanted)

    assert found["ndcg@10"] == pytest.approx(mean_ndcg(lists, labels_in(test), 10))
    assert (found["recall@10"], found["candidate_recall"]) == pytest.approx((recall(10), recall(20)))
    assert found["candidate_recall"] > 0.33  # 20 of 181 at random would find 0.11


def test_resuming_and_refitting(prepared_articles, trained_polar, tmp_path):
    words = "train", "polar", f"data={prepared_articles}", f"out={tmp_path}", *SMALL_POLAR
    run(*words, "epochs=1"), run(*words)
    assert same_weights(tmp_path, trained_polar)
    run(*words, "refit=true")
    assert manifest(model_files(tmp_path))["refitted"] and not same_weights(tmp_path, trained_polar)
    assert same_weights(tmp_path / "tested", trained_polar)


def test_keys_that_do_not_fit_are_refused(trained, trained_polar, article_folder, refused):
    test = article_folder / "test.parquet"
    assert "queries= is for models of articles" in refused("export", f"run={trained}", f"queries={test}")
    assert "hide= is for models of reviews" in refused(
        "evaluate", f"run={trained_polar}", "hide=train_positives"
    )
    assert "any order of them would score 1" in refused(
        "evaluate", f"run={trained_polar}", f"judgments={article_folder / 'train.parquet'}"
    )
    assert "not both" in refused("export", f"run={trained_polar}", f"queries={test}", f"candidates={test}")
    assert "exclude= needs" in refused("export", f"run={trained_polar}", f"exclude={test}")
    assert "no column query_id" in refused(
        "export", f"run={trained_polar}", f"queries={article_folder / 'feedback.parquet'}"
    )
