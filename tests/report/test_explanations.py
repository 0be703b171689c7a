"""Explanations against their definitions."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from dist_rec import DistRecError, load
from dist_rec.data.text.vocabulary import Vocabulary
from dist_rec.report.item_explanations import _laid_over
from tests.helpers import model_files, run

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
    explained, tafa, known = model.explain(USER, ITEM), model._saved.model, model._bundle.vocabulary.ids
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
    polar, combined = model._engine.model.matching_network, explained.matrices["combined"]
    assert combined.shape == (len(explained.query_words), len(explained.article_words))
    tile = torch.zeros(1, polar.terms, polar.terms)
    tile[0, : combined.shape[0], : combined.shape[1]] = torch.from_numpy(combined)
    read = polar.cnn.head(polar.cnn.features(tile, polar.cnn.folded()).flatten(1)).item()
    pair = (np.array([model._items.one(name)]) for name in ("climate-012", best["article_id"]))
    assert read == pytest.approx(polar.score_pairs(model._engine.corpus, *pair).item(), abs=1e-4)
    assert sum(explained.parts.values() or [read]) == pytest.approx(explained.query_score, abs=1e-4)
    same = np.equal.outer(explained.query_words, explained.article_words)
    assert same.any() and explained.matrices["matching"][same] == pytest.approx(1, abs=1e-5)
