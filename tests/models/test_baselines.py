"""Baselines against their definitions, or against another library."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from dist_rec.core.errors import CannotFit
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import item_documents, item_word_counts, positives_matrix
from dist_rec.data.prepared import Prepared, Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.baselines.items.item_item import Ease, EaseConfig
from dist_rec.search.score_index import ScoreIndex
from dist_rec.storage.storage import Location
from tests.helpers import prepared_rows, task_for


def fitted(name, folder, *words):
    task = task_for(name, folder, *words)
    task.model.fit(task.data, seed=0)
    return task


@pytest.fixture(scope="module")
def data(prepared):
    return TrainingData.of(Prepared.open(Location.of(prepared)))


@pytest.fixture(scope="module")
def positives(data):
    return positives_matrix(data)


def test_whole_data_views_hold_exactly_the_training_rows(prepared, data, positives):
    rows = [row for row in prepared_rows(prepared) if row["split"] == "train"]
    ids, words = (
        data.table("items")["item_id"].to_pylist(),
        [None, *data.table("vocabulary")["word"].to_pylist()],
    )
    assert positives.sum(0).tolist() == [
        sum(r["liked"] for r in rows if r["item_id"] == item) for item in ids
    ]
    texts = [[words.index(w) for row in rows if row["item_id"] == item for w in row["words"]] for item in ids]
    documents = item_documents(data, words=30)
    assert [documents[n].tolist() for n in range(len(ids))] == [text[:30] for text in texts]
    assert (item_word_counts(data) != counts_matrix(Ragged.from_lists(texts), len(words))).nnz == 0


def test_ease_is_a_ridge_regression_of_each_item_on_the_others(prepared, positives):
    x, scores = (
        positives.toarray().astype(float),
        fitted("ease", prepared, "model.l2=7").model.scores_of(positives),
    )
    active = x.any(1)
    for item in 0, 17, 95:
        others = np.delete(x, item, 1)
        weights = np.linalg.solve(others.T @ others + 7 * np.eye(95), others.T @ x[:, item])
        assert scores[active, item].numpy() == pytest.approx((others @ weights)[active], abs=1e-5)
    assert scores[~active].tolist() == [x.sum(0).tolist()]  # the user without a positive


def test_ease_with_text_adds_scikit_learns_tf_idf_gram_matrix(prepared, data, positives):
    text = pytest.importorskip("sklearn.feature_extraction.text")
    words = text.TfidfTransformer(sublinear_tf=True).fit_transform(item_word_counts(data)).toarray()
    inverse = np.linalg.inv((positives.T @ positives).toarray() + 5 * words @ words.T + 7 * np.eye(96))
    model = fitted("ease_text", prepared, "model.l2=7", "model.text_weight=5").model
    assert model.weights.numpy() == pytest.approx(np.eye(96) - inverse / inverse.diagonal(), abs=1e-5)


def test_ease_refuses_a_huge_catalogue_before_it_reads_or_allocates():
    with pytest.raises(CannotFit, match="EASE on 5,000,000 items needs 372,529 GiB"):
        Ease(EaseConfig(), Sizes(users=1, items=5_000_000)).solve(None)


@pytest.mark.parametrize("neighbours", [96, 4])
def test_rp3beta_is_a_three_step_walk(prepared, positives, neighbours):
    x = positives.toarray().astype(float)
    to_items, to_users = ((m / np.maximum(m.sum(1, keepdims=True), 1)) ** 0.7 for m in (x, x.T))
    walk = to_users @ to_items / np.maximum(x.sum(0), 1) ** 0.3 * (1 - np.eye(96))
    model = fitted(
        "rp3beta", prepared, "model.alpha=0.7", "model.beta=0.3", f"model.neighbours={neighbours}"
    ).model
    found = model.products(counts_matrix(Ragged.from_lists([[n] for n in range(96)]), 96)).numpy()
    assert found[found > 0] == pytest.approx(walk[found > 0], rel=1e-5)
    assert found.sum(1) == pytest.approx(np.sort(walk)[:, -neighbours:].sum(1), rel=1e-5)


@pytest.mark.parametrize("weight", [-0.5, 0, 10])
def test_wrmf_treats_a_positive_as_liked_with_confidence_one_plus_weight(prepared, positives, weight):
    pytest.importorskip("implicit")
    model = fitted(
        "wrmf", prepared, "model.dim=3", "model.l2=1", f"model.weight={weight}", "model.iterations=60"
    ).model
    users, x = model.users[:, :-1].double().numpy(), positives.toarray()
    for item in 0, 50:
        weighted = users.T * (1 + weight * x[:, item])
        expected = np.linalg.solve(weighted @ users + np.eye(3), weighted @ x[:, item])
        assert model.items[item, :-1].numpy() == pytest.approx(expected, abs=2e-3)


def test_tarmf_solves_each_users_weighted_least_squares(prepared, positives):
    task = task_for("tarmf", prepared, "model.dim=4", "model.l2=2", "model.weight=3")
    items, prior = task.model.items.detach().normal_(), torch.randn(150, 4)
    users = task.model.solve(
        task.batch(pa.concat_tables(task.everyone.in_order()), None), prior
    ).requires_grad_()
    x = torch.from_numpy(positives.toarray())
    (((1 + 3 * x) * (x - users @ items.T).square()).sum() + 2 * (users - prior).square().sum()).backward()
    assert users.grad.abs().max() < 1e-3


def test_cmls_inner_product_orders_items_by_distance(prepared):
    task = task_for("cml", prepared, "model.dim=4")
    model, table = task.model.requires_grad_(False), pa.concat_tables(task.everyone.in_order())
    model.users.uniform_(-0.4, 0.4), model.items.uniform_(-0.4, 0.4)
    scores = model.queries(model.batch(Histories.from_table(table), None)) @ model.item_matrix().T
    torch.testing.assert_close(
        scores, model.users.square().sum(1, keepdim=True) - torch.cdist(model.users, model.items) ** 2
    )


def test_tf_idf_equals_scikit_learns_and_bm25_its_formula(prepared_articles):
    text = pytest.importorskip("sklearn.feature_extraction.text")
    left, right = np.random.default_rng(0).integers(182, size=(2, 300))
    task = fitted("tfidf", prepared_articles)
    counts = counts_matrix(task.corpus, task.data.sizes.words + 1).toarray()
    vectors = text.TfidfTransformer(sublinear_tf=True).fit_transform(counts).toarray()
    assert task.model.score_pairs(task.corpus, left, right).numpy() == pytest.approx(
        (vectors[left] * vectors[right]).sum(1), abs=1e-6
    )

    documents, lengths = (counts > 0).sum(0), counts.sum(1, keepdims=True)
    saturated = counts * 2.2 / (counts + 1.2 * (0.25 + 0.75 * lengths / lengths.mean()))
    expected = (
        counts[left] * saturated[right] * np.log(1 + (182 - documents + 0.5) / (documents + 0.5))
    ).sum(1)
    assert fitted("bm25", prepared_articles).model.score_pairs(
        task.corpus, left, right
    ).numpy() == pytest.approx(expected, rel=1e-5)


def test_wmd_equals_gensims(prepared_articles):
    pytest.importorskip("ot")
    from gensim.models import KeyedVectors

    task = fitted("wmd", prepared_articles)
    vectors = KeyedVectors(16)
    vectors.add_vectors([str(n) for n in range(len(task.model.words))], task.model.words.numpy())
    left, right = np.flatnonzero(task.corpus.lengths)[:20].reshape(2, 10)
    words = [list(map(str, task.corpus[n])) for n in range(182)]
    expected = [2 - vectors.wmdistance(words[a], words[b]) for a, b in zip(left, right, strict=True)]
    assert task.model.score_pairs(task.corpus, left, right).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["mvlstm", "duet", "drmm", "matchpyramid"])
def test_a_matchers_score_does_not_depend_on_its_batch(prepared_articles, name):
    task = task_for(name, prepared_articles)
    left, right = np.random.default_rng(0).integers(182, size=(2, 12))
    left[0] = right[1] = np.argmin(task.corpus.lengths)
    score = task.model.eval().scorer(task.corpus).query
    assert score(left, right) == pytest.approx([score(left[[n]], right[[n]])[0] for n in range(12)], abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_searching_sparse_queries_equals_brute_force(seed, monkeypatch):
    monkeypatch.setattr("dist_rec.search.score_index._BLOCK_SCORES", 100)
    rng = np.random.default_rng(seed)
    weights, k = rng.random((30, 30), np.float32), int(rng.integers(1, 40))
    histories = Ragged.from_lists([rng.permutation(30)[: rng.integers(1, 31)] for _ in range(10)])
    queries = counts_matrix(histories, 30)
    found = ScoreIndex(lambda block: torch.from_numpy(block @ weights), 30).search(queries, k, histories)
    for user, scores in enumerate(queries @ weights):
        assert found.items[user].tolist() == [n for n in np.argsort(-scores) if n not in histories[user]][:k]
