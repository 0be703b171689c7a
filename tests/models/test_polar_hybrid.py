"""`polar_hybrid`: its episodes, its scores against plain twins, what it may not see, and dislikes."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.models.polar_hybrid.tables import unlinked_articles
from dist_rec.models.polar_hybrid.task.click_fit import _examples
from dist_rec.models.polar_hybrid.task.episodes import EpisodeLists
from dist_rec.recommend.articles import ArticleEngine, queries_of
from tests.helpers import exported_lists, metrics, run, saved_items, task_for, weights, write_csv

SMALL = ["model.dim=16", "model.negatives=16", "batch_size=32", "epochs=2", "refit=false", "device=cpu"]


@pytest.fixture(scope="module")
def hybrid(prepared_articles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    run("train", "polar_hybrid", f"data={prepared_articles}", f"out={folder}", *SMALL)
    return folder


@pytest.fixture(scope="module")
def task(prepared_articles):
    return task_for("polar_hybrid", prepared_articles, *SMALL)


@pytest.mark.parametrize("with_feedback", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_an_episode_never_holds_its_answer_or_counts_a_positive_against_it(task, seed, with_feedback):
    lists = Lists.from_table(next(task.training.in_order()))
    library = lists.articles.union(Ragged.from_lengths(lists.queries, np.ones(len(lists), int)))
    library = library.union(lists.support)
    lists = replace(lists, support=library, support_labels=np.ones(len(library.values), np.float32))
    lists = lists.with_support(with_feedback)
    episodes = EpisodeLists(lists, Ragged.empty(len(lists)), task.world.device)
    rows = torch.arange(len(lists))
    generator = torch.Generator().manual_seed(seed)
    triples = episodes.triples(rows, 0, task.sampler, generator)
    support, weights = episodes.support(rows, triples, 0.5, 0.5, generator)
    candidates = torch.cat([*triples.articles[1:], torch.randint(182, (50,), generator=generator)])
    masked = episodes.masked(rows, candidates, triples.worse_labels)
    assert 0.3 < weights.any(1).float().mean() < 0.7 and support.shape[1] == 3
    for n, (query, answer) in enumerate(triples.articles[:2].T.tolist()):
        source = set(lists.support[n] if with_feedback else lists.articles[n])
        assert set(support[n, weights[n] != 0].tolist()) <= source - {query, answer}
        known = {query, *lists.articles[n], *lists.support[n]}
        assert masked[n].tolist() == [c in known and m != n for m, c in enumerate(candidates.tolist())]


def test_each_score_equals_its_plain_twin(task):
    model, corpus, count = task.model.eval(), task.corpus, len(task.corpus)

    def unit(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9)

    counts = np.array([np.bincount(corpus[n], minlength=model.sizes.words + 1) for n in range(count)])
    often, documents = np.where(counts, 1 + np.log(counts.clip(1)), 0), (counts > 0).sum(0)
    words = unit(often * (np.log((1 + count) / (1 + documents)) + 1))
    own = unit(often * np.log(count / documents.clip(1)) ** 0.5 @ model.encoder.words.detach().numpy())
    links, groups = np.zeros((count, count)), []
    for row in pa.concat_tables(task.data.shards("train").read()).to_pylist():
        links[row["query"], row["articles"]] += 1
        groups.append(np.isin(range(count), [row["query"], *row["articles"], *row["support"]]))
    linked, cited = np.sign(links + links.T), links.sum(0)
    members = unit((np.array(groups) * np.sum(groups, axis=1, keepdims=True) ** -0.25).T)
    embedding = unit(own + unit(linked @ own))
    pairs = [Counter(pairwise(corpus[n].tolist())) for n in range(count)]
    having = Counter(chain(*pairs))
    shared = [pair for pair, articles in having.items() if articles > 1]
    rarity = np.log((1 + count) / (1 + np.array([having[pair] for pair in shared]))) + 1
    phrases = unit(np.array([[1 + np.log(n[p]) if p in n else 0 for p in shared] for n in pairs]) * rarity)
    plain = {
        "phrases": np.sqrt(phrases @ phrases.T),
        "embedding": embedding @ embedding.T,
        "own_embedding": own @ own.T,
        "lexical": words @ words.T,
        "borrowed_words": words @ unit(unit(linked @ words) + words / 2).T,
        "together": np.sqrt(members @ members.T),
        "popularity": np.tile(np.log1p(cited), (count, 1)),
        "unlinked": np.tile(cited == 0, (count, 1)),
    }
    left, right = np.random.default_rng(0).integers(count, size=(2, 600))
    found = {
        part: score(left, right) for part, score in model.scoring_of(model.encoded(corpus)).parts.items()
    }
    assert set(found) == {*plain, "cnn"}
    for part, matrix in plain.items():
        assert found[part] * 1.0 == pytest.approx(matrix[left, right] * 1.0, abs=1e-4), part
    total = sum(weight * found[part] for part, weight in model.described_blend()["listed_query"].items())
    assert model.score_pairs(corpus, left, right).numpy() == pytest.approx(total, abs=1e-4)


def test_an_article_without_links_borrows_those_nearest_to_it(prepared_articles):
    task = task_for("polar_hybrid", prepared_articles, *SMALL, "model.stand_ins=5", "model.blend=false")
    model, alone = task.model.eval(), unlinked_articles(task.graph)
    before, own = model.encoded(task.corpus).articles.tables.linked, model.own_vectors(task.corpus).numpy()
    task.finish()
    tables = model.encoded(task.corpus).articles.tables
    added, cosines = (tables.linked - before).toarray(), own @ own.T - 9 * np.eye(len(own))
    worded = alone[task.corpus.lengths[alone] > 0]
    assert 0 < len(worded) < len(alone) and np.flatnonzero(added.any(1)).tolist() == worded.tolist()
    assert all(set(np.flatnonzero(added[n])) == set(np.argsort(cosines[n])[-5:]) for n in worded)
    assert tables.groups[worded].power(2).sum(1) == pytest.approx(1, abs=1e-5)


def test_candidates_come_from_the_embedding_and_from_the_words(task):
    model, lists = task.model.eval(), Lists.from_table(next(task.held_out("test").in_order()))
    engine = ArticleEngine.of_model(model, task.corpus, torch.device("cpu"))
    sources = engine.sources()
    dense, lexical, both = (
        ArticleEngine(engine.scorer, part, 5).ranked_candidates(queries_of(lists, 5)).items
        for part in (sources[:1], sources[1:], sources)
    )
    assert all(set(both[n]) == {*dense[n], *lexical[n]} for n in range(len(lists)))
    assert len(both.values) > max(len(dense.values), len(lexical.values))


def test_a_liked_article_lifts_its_neighbours_and_a_disliked_one_lowers_them(hybrid, tmp_path):
    ids = saved_items(hybrid)["article_id"].to_pylist()
    users, top = ("fan", "stranger", "critic"), tmp_path / "top.parquet"
    pairs = [{"query_id": "empty", "user_id": user, "article_id": id} for user in users for id in ids]
    clicks = [
        {"user_id": user, "article_id": "climate-030", "label": int(user == "fan")} for user in users[::2]
    ]
    files = (
        f"candidates={write_csv(tmp_path / 'c.csv', pairs)}",
        f"feedback={write_csv(tmp_path / 'f.csv', clicks)}",
    )
    run("export", f"run={hybrid}", f"out={top}", "k=999", *files)
    lists = exported_lists(top, "user_id", "article_id")
    fan, stranger, critic = (
        np.mean([n for n, id in enumerate(lists[u]) if id.startswith("climate")]) for u in users
    )
    assert fan + 10 < stranger < critic - 10


def test_a_corpus_search_has_its_own_blend_and_finds_the_positives(hybrid, tmp_path):
    blends = metrics(hybrid)["blend"]
    assert blends["searched_query"] != blends["listed_query"] != blends["listed_support"]
    assert blends["listed_support"]["popularity"] == blends["searched_support"]["unlinked"] == 0
    run("evaluate", f"run={hybrid}", "scope=corpus", "pool=20", f"out={tmp_path / 'found.json'}")
    assert json.loads((tmp_path / "found.json").read_text())["test"]["recall@10"]["mean"] > 0.4


def test_held_out_judgments_and_their_users_feedback_reach_no_weight(article_folder, tmp_path):
    """One user is in both train and test, and their feedback names what test asks of them."""
    user = pq.read_table(article_folder / "train.parquet")["user_id"][0].as_py()

    def trained(name, answer):
        folder = shutil.copytree(article_folder, tmp_path / name)
        judged = {"query_id": "unknown", "article_id": answer, "user_id": user, "label": 1}
        stranger = {"article_id": answer, "user_id": "author-000", "label": 1}  # of the validation rows
        for table, rows in ("test", [judged]), ("feedback", [judged, stranger]):
            old = pq.read_table(folder / f"{table}.parquet")
            pq.write_table(
                pa.concat_tables([old, pa.Table.from_pylist(rows, old.schema)]), folder / f"{table}.parquet"
            )
        run(
            "train",
            "polar_hybrid",
            f"data={folder}",
            f"out={folder / 'run'}",
            *SMALL,
            "epochs=1",
            "vector_dim=8",
        )
        return weights(folder / "run")

    one, other = trained("one", "climate-012"), trained("other", "genetics-003")
    changed = {name.partition(".")[0] for name in one if not torch.equal(one[name], other[name])}
    assert changed <= {"blend", "click_weights"}


def test_a_training_list_keeps_a_stretch_of_a_long_feedback(article_folder, tmp_path):
    folder = shutil.copytree(article_folder, tmp_path / "articles")
    user = pq.read_table(folder / "train.parquet")["user_id"][0].as_py()
    ids = pq.read_table(folder / "articles.parquet")["article_id"].to_pylist()
    rows = [{"user_id": user, "article_id": id, "label": n % 2} for n, id in enumerate(ids)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "feedback.parquet")
    run("prepare", f"data={folder}", f"out={tmp_path / 'out'}", "vector_dim=8")
    names = pq.read_table(tmp_path / "out/items.parquet")["article_id"].to_pylist()
    [row] = [row for row in pq.read_table(tmp_path / "out/train").to_pylist() if row["support"]]
    assert row["user_id"] == user and len(row["support"]) == 32
    assert row["support_labels"] == [ids.index(names[number]) % 2 for number in row["support"]]


@pytest.mark.parametrize(
    ("switch", "gone"),
    [
        ("cnn_share=0", {"cnn"}),
        ("lexical=false", {"lexical", "borrowed_words", "phrases"}),
        ("links=false", {"own_embedding", "borrowed_words", "together", "popularity", "unlinked"}),
        ("blend=false", set()),
        ("rerank=false", set()),
        ("episodes=0 model.stand_ins=0", set()),
    ],
)
def test_every_part_can_be_switched_off(prepared_articles, hybrid, tmp_path, switch, gone):
    run(
        "train",
        "polar_hybrid",
        f"data={prepared_articles}",
        f"out={tmp_path}",
        *SMALL,
        *f"model.{switch}".split(),
    )
    parts, every = (set(metrics(out)["blend"]["listed_query"]) for out in (tmp_path, hybrid))
    assert every - parts == gone and metrics(tmp_path)["test"]["one_shot_ndcg@3"]["mean"] > 0.6
    run("export", f"run={tmp_path}", f"out={tmp_path / 'top.parquet'}", "k=3", "pool=5")
    assert len(exported_lists(tmp_path / "top.parquet", "query_id", "article_id")) == 182


def test_sentence_vectors_are_made_once_and_the_model_needs_no_encoder(
    article_folder, word_encoder, tmp_path
):
    from dist_rec.data.text import sentences

    encoder = shutil.copytree(word_encoder, tmp_path / "encoder")
    words = f"data={article_folder}", f"encoder={encoder}", "vector_dim=8"
    run("prepare", *words, f"out={tmp_path / 'first'}")
    sentences._load.cache_clear()
    run("prepare", *words, "split_seed=1", f"out={tmp_path / 'second'}")
    assert sentences._load.cache_info().misses == 0
    shutil.rmtree(encoder)
    run("train", "polar_hybrid", f"data={tmp_path / 'second'}", f"out={tmp_path / 'run'}", *SMALL)
    results = metrics(tmp_path / "run")
    assert "sentences" in results["blend"]["listed_query"] and results["test"]["ndcg@3"]["mean"] > 0.6
    run("evaluate", f"run={tmp_path / 'run'}", f"out={tmp_path / 'test.json'}")
    found = json.loads((tmp_path / "test.json").read_text())["test"]
    assert found == {name: pytest.approx(value) for name, value in results["test"].items()}


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """A model of random words and random positives, one to a query, whose negatives had to be drawn."""
    folder, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    articles = [
        {"article_id": n, "title": " ".join(f"w{w}" for w in rng.integers(200, size=8))} for n in range(2000)
    ]
    write_csv(folder / "articles.csv", articles)
    write_csv(folder / "train.csv", [{"query_id": n, "article_id": rng.integers(2000)} for n in range(1500)])
    words = *SMALL, "epochs=1", "batch_size=256", "model.cnn_share=0", "vector_dim=8", "scope=candidates"
    run("train", "polar_hybrid", f"data={folder}", f"out={folder / 'run'}", *words)
    return metrics(folder / "run")


def test_drawn_negatives_cannot_be_told_from_positives_by_their_links(noise):
    assert noise["test"]["ndcg@3"]["mean"] < 0.18  # a random order scores 0.11
    assert noise["blend"]["listed_query"]["unlinked"] == noise["blend"]["listed_query"]["popularity"] == 0


def test_feedback_keeps_its_effect_where_validation_has_no_support_set_to_fit(noise):
    for candidates, share in ("listed", 1), ("searched", 0.5):
        query, support = (noise["blend"][f"{candidates}_{use}"]["embedding"] for use in ("query", "support"))
        assert support == pytest.approx(share * query) and query > 0


def test_a_sample_of_rivals_stands_for_all_of_a_lists_candidates(task):
    """With only the best rivals, a low positive would make any noise in the scores look like a gain."""
    model, candidates = task.model.eval(), Ragged.from_lists([list(range(180)), list(range(20))])
    positives = Ragged.from_lists([[170], [3]])
    lists = Lists(np.array([181, 181]), positives, np.ones(2), Ragged.empty(2), np.zeros(0, np.float32))
    scoring = model.scoring_of(model.encoded(task.corpus))
    found = _examples(scoring, lists, candidates, np.zeros(200, np.float32), 1, 0.5, is_feed=False)
    assert np.bincount(found.owners, found.rivals) == pytest.approx([179, 19], rel=0.05)
    assert len(found.owners) < 90 and found.gains.sum() == 2
