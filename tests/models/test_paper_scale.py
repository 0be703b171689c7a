"""What the papers' models do differently on large data, each against what they do on small data."""

import json
from collections import Counter
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from scipy.sparse import csr_array

import dist_rec
from benchmarks import planted
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import unit_rows
from dist_rec.models.bundle import Bundle
from dist_rec.models.polar_hybrid import neighbours, phrases, tables
from dist_rec.models.polar_hybrid import task as hybrid_task
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.decoder import Head
from dist_rec.parallel import row_blocks
from dist_rec.parallel.world import World
from dist_rec.search import shortlist_index, word_index
from dist_rec.search.self_join import nearest_rows
from dist_rec.storage import spilling
from dist_rec.storage.storage import Location
from dist_rec.training.saving import save_bundle
from tests.helpers import leave_process_group, metrics, run, task_for

ARTICLES = 3000
SMALL = ["model.dim=32", "model.stand_ins=3", "model.cnn_share=0", "epochs=1", "refit=false", "device=cpu"]


def use_small_blocks(patch):
    patch.setattr(row_blocks, "_BLOCK_ROWS", 700)
    patch.setattr(tables, "_BLOCK", 900)
    patch.setattr(phrases, "_ARTICLE_BITS", 9)
    patch.setattr(phrases, "_COUNTED_AT_ONCE", 5000)
    patch.setattr(spilling, "_MOST_IN_MEMORY", 20_000)


def search_approximately(patch):
    use_small_blocks(patch)
    patch.setattr(word_index, "_FEW_ARTICLES", 500)
    patch.setattr(word_index, "_LEAST_BUDGET", 256)
    patch.setattr(word_index, "_BLOCK_CELLS", 5000)
    patch.setattr(shortlist_index, "FEWEST_CODED", 500)
    patch.setattr(shortlist_index, "_FEWEST_CELLS", 0)
    patch.setattr(hybrid_task, "_MOST_EXACT", 0)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """About half of the articles have links."""
    folder = tmp_path_factory.mktemp("planted")
    planted.write_articles(folder, ARTICLES, judged=800, words=16)
    run(
        "prepare",
        f"data={folder / 'articles'}",
        f"vectors={folder / 'vectors.bin'}",
        f"out={folder / 'data'}",
    )
    return folder / "data"


@pytest.mark.parametrize("layers", [1, 2])
def test_a_head_gives_many_users_the_distances_and_gradients_of_their_whole_outputs(layers):
    torch.manual_seed(0)
    head = Head(12, 90, layers)
    fused = torch.randn(300, 12, requires_grad=True)
    positives = ItemBags.of(Ragged.from_lists([torch.randperm(90)[: n % 7].tolist() for n in range(300)]))
    targets = torch.rand(len(positives.items))
    rows = torch.zeros(300, 90).index_put((positives.users, positives.items), targets)
    plain = (head.out(head.hidden(fused)) - rows).norm(dim=1)
    found = head(fused, positives, targets)
    torch.testing.assert_close(found, plain)
    gradients = (torch.autograd.grad(each.sum(), [fused, *head.parameters()]) for each in (found, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_phrases_that_are_counted_in_blocks_equal_a_plain_count(monkeypatch):
    use_small_blocks(monkeypatch)
    rng = np.random.default_rng(0)
    texts = [rng.integers(1, 150, rng.integers(20)).tolist() for _ in range(2000)]
    having = Counter(chain.from_iterable(set(pairwise(text)) for text in texts))
    counted = phrases.Phrases.counted(Ragged.from_lists(texts))
    pairs = [divmod(key, 2**24) for key in counted.keys[:-1].tolist()]
    assert pairs == sorted(pair for pair, count in having.items() if count > 1)
    assert counted.documents[:-1].tolist() == [having[pair] for pair in pairs]


@pytest.mark.parametrize("allowed_share", [1, 0.7, 0.01])
def test_a_search_by_the_rarest_words_keeps_the_rules_and_finds_most(monkeypatch, allowed_share):
    search_approximately(monkeypatch)
    rng = np.random.default_rng(0)
    is_used = rng.random((ARTICLES, 400)) < np.repeat([0.5, 0.01], [20, 380])
    is_used[0, 20:] = is_used[1] = False  # one has only common words, and one has none
    weights = is_used * np.repeat([0.3, 3], [20, 380]) * (1 + rng.random(is_used.shape))
    matrix = unit_rows(csr_array(weights.astype(np.float32)))
    built = word_index.WordIndex(matrix)
    assert built.effort.budget < built.effort.exact_from and built.effort.recall >= 0.95

    index = word_index.WordIndex(matrix, stored=built.arrays())
    allowed = rng.random(ARTICLES) < allowed_share
    products = (matrix[:200] @ matrix.T).toarray()
    found, scores = index.search(matrix[:200], 20, Ragged.singles(np.arange(200)), allowed)
    assert (
        (found.lengths == 20).all() and allowed[found.values].all() and (found.values != found.owners).all()
    )
    assert scores == pytest.approx(products[found.owners, found.values], abs=1e-6)
    np.fill_diagonal(products, 0)
    bars = np.sort(products * allowed)[:, -20]
    assert np.mean(scores >= bars[found.owners] - 1e-6) > 0.95


def test_a_join_by_cells_has_the_recall_that_it_says():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(ARTICLES, 12)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors[0] = 0
    is_asked = np.arange(ARTICLES) % 2 == 0
    nearest, recall = nearest_rows(vectors, is_asked, 5, row_blocks.ALONE)
    assert (nearest[~is_asked] == -1).all() and (nearest[0] == -1).all()
    truth = np.argsort(vectors @ vectors.T - 9 * np.eye(ARTICLES))[:, -5:]
    found = np.mean([np.isin(truth[row], nearest[row]) for row in range(2, ARTICLES, 2)])
    assert recall >= 0.9 and found == pytest.approx(recall, abs=0.03)


def finished(corpus, world=None):
    task = task_for("polar_hybrid", corpus, *SMALL, "model.blend=false", world=world)
    task.finish()
    return task


def test_tables_that_are_made_in_blocks_and_mapped_equal_those_made_at_once(corpus, monkeypatch):
    def scores(task):
        scoring = task.model.scoring_of(task.model.encoded(task.corpus))
        left = np.arange(20).repeat(ARTICLES)
        return [score(left, np.tile(np.arange(ARTICLES), 20)) for score in scoring.parts.values()]

    at_once = scores(finished(corpus))
    use_small_blocks(monkeypatch)
    assert np.allclose(scores(finished(corpus)), at_once, atol=1e-5)


@pytest.mark.parametrize("by_text", [True, False])
def test_neighbours_among_many_are_nearly_the_exact_ones(corpus, monkeypatch, by_text):
    search_approximately(monkeypatch)
    task = finished(corpus)
    articles = task.model.encoded(task.corpus).articles
    is_member = np.arange(ARTICLES) % 3 > 0
    exact, approximate = np.zeros((2, 50, ARTICLES))
    for kind, weights in (neighbours._AmongFew, exact), (neighbours._AmongMany, approximate):
        voters = kind(articles, is_member, by_text).nearest(articles, np.arange(50))
        np.put_along_axis(weights, voters.articles, voters.weights, 1)
    assert not approximate[:, ~is_member].any() and not approximate.diagonal().any()
    assert np.abs(approximate - exact).sum() < 0.1 * exact.sum()


def save_on_two_ranks(rank, corpus, folder):
    torch.set_num_threads(1)
    search_approximately(pytest.MonkeyPatch())
    dist.init_process_group("gloo", f"file://{folder / 'rendezvous'}", rank=rank, world_size=2)
    save_bundle(finished(corpus, World.current(torch.device("cpu"))), Location.of(folder / "two"))
    leave_process_group()


def test_two_ranks_save_the_corpus_that_one_does(corpus, monkeypatch, tmp_path):
    torch.multiprocessing.spawn(save_on_two_ranks, (corpus, tmp_path), nprocs=2)
    search_approximately(monkeypatch)
    save_bundle(finished(corpus), Location.of(tmp_path / "one"))
    for folder in "articles", "weights":
        one, two = (Bundle.open(Location.of(tmp_path / name)).stored(folder) for name in ("one", "two"))
        assert list(one) == list(two)
        for name in one:
            assert name.startswith("own_index") or np.allclose(one[name], two[name], atol=1e-5), name


@pytest.mark.parametrize(
    "words", [["polar_hybrid"], ["polar_hybrid", "model.links=false"], ["bm25"]], ids=str
)
def test_a_large_corpus_is_served_as_it_was_tested_and_takes_new_articles(
    corpus, monkeypatch, tmp_path, words
):
    search_approximately(monkeypatch)
    out = tmp_path / "run"
    keys = SMALL if words[0] == "polar_hybrid" else ["refit=false"]
    run("train", *words, f"data={corpus}", f"out={out}", *keys)
    run("evaluate", f"run={out}", f"out={tmp_path / 'test.json'}")
    found = json.loads((tmp_path / "test.json").read_text())["test"]
    assert found == {name: pytest.approx(value) for name, value in metrics(out)["test"].items()}

    text = pq.read_table(corpus.parent / "articles/articles.parquet")["abstract"][7].as_py()
    pq.write_table(pa.table({"article_id": [ARTICLES + 7], "abstract": [text]}), tmp_path / "new.parquet")
    run("update", f"run={out}", f"items={tmp_path / 'new.parquet'}")
    model = dist_rec.load(out, device="cpu")
    assert ("phrase_keys" in model._bundle.stored("articles")) == (words[0] == "polar_hybrid")
    topics = planted.article_topics(ARTICLES)
    answers = [model.related(ARTICLES + 7), model.related_to_text(text), model.feed([7, 7 + topics])]
    if words[0] == "polar_hybrid":
        assert {int(row["neighbour_id"]) % topics for row in model.similar_articles(7).to_list()} == {
            7 % topics
        }
    for results in answers:
        assert {int(row["article_id"]) % topics for row in results.to_list()} == {7 % topics}
