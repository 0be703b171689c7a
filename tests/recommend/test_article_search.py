"""What a search of articles serves, on a generated journal: clicks, dates, new papers and feeds."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dist_rec import DistRecError, fit, load
from dist_rec.core.ragged import Ragged
from dist_rec.recommend.articles import Feedback
from dist_rec.recommend.older import Older
from dist_rec.recommend.query import Query
from dist_rec.recommend.rules import ListRules
from dist_rec.search.torch_index import TorchIndex
from tests import journal
from tests.helpers import FIXTURES, exported_lists, manifest, metrics, run, write_csv

TABLES = journal.tables()
PAPERS = {row["article_id"]: row for row in TABLES["articles"]}
QUERIES = [name for name, row in PAPERS.items() if row["year"] == 2020 and len(row["references"]) > 2]
# The queries are held-out ones, whose answers a refitted model would know.
TESTED = {"refit": False, "device": "cpu"}
SMALL = {"epochs": 4, "vector_dim": 8, "lr": 0.02, "batch_size": 128, **TESTED}
HYBRID = {"dim": 16, "negatives": 32, "cnn_share": 0.03}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fit(
        "polar_hybrid", TABLES, out=tmp_path_factory.mktemp("run"), older_by="year", model=HYBRID, **SMALL
    )


@pytest.fixture(scope="module")
def tfidf():
    return fit("tfidf", TABLES, **TESTED)


@pytest.fixture(scope="module")
def neighbour_links():
    return fit("neighbour_links", TABLES, older_by="year", **TESTED)


def listed(results):
    return results.table["article_id"].to_pylist()


def ndcg(found, wanted):
    gains = 1 / np.log2(np.arange(10) + 2)
    return gains[: len(found)] @ [name in wanted for name in found] / gains[: len(wanted)].sum()


def mean_ndcg(model, queries=QUERIES):
    rows = model.related(queries, older_by="year").to_list()
    lists = {query: [row["article_id"] for row in rows if row["query_id"] == query] for query in queries}
    return np.mean([ndcg(found, PAPERS[query]["references"]) for query, found in lists.items()])


def text_of(name):
    return f"{PAPERS[name]['title']} {PAPERS[name]['abstract']}"


def test_it_beats_the_baselines_and_reports_what_it_serves(model, neighbour_links, tfidf):
    assert mean_ndcg(model) > 2 * max(mean_ndcg(neighbour_links), mean_ndcg(tfidf))
    everyone = [name for name, row in PAPERS.items() if row["year"] == 2020]
    for one in model, neighbour_links:
        assert one.metrics["test"]["corpus_ndcg@10"]["mean"] == pytest.approx(
            mean_ndcg(one, everyone), abs=2e-3
        )
    assert {record["goal"] for record in metrics(Path(model.path).parent)["history"]} == {"corpus_ndcg@10"}
    assert "corpus_ndcg@10" in tfidf.metrics["test"]


def test_each_table_says_what_it_was_scored_against(model, tfidf, trained_polar, prepared_articles, capsys):
    def printed(*words):
        capsys.readouterr()
        run(*words)
        return capsys.readouterr().out

    searched = printed("evaluate", f"run={model.path}")
    assert "Scored against a search of all 1,080 articles, kept to those older" in searched
    listed = printed("evaluate", f"run={model.path}", "scope=candidates")
    assert "negatives drawn at random for 108 lists" in listed and "corpus_" not in listed
    assert "Scored against a search of all 1,080 articles.\n" in printed(
        "evaluate", f"run={tfidf.path}", "scope=corpus"
    )
    assert "Scored against each list's own judged articles." in printed("evaluate", f"run={trained_polar}")
    assert "negatives drawn at random" in printed("train", "bm25", "data=demo", "scope=candidates")
    both = printed("train", "bm25", f"data={prepared_articles}", "scope=corpus")
    assert "corpus_* is scored against a search" in both and "The rest is scored against each list's" in both


def test_a_run_that_a_release_began_by_its_candidates_goes_on_by_them(tmp_path):
    words = "train", "neighbour_links", "data=demo", f"out={tmp_path}"
    run(*words, "scope=candidates")
    began = manifest(tmp_path)
    began["identity"]["scope"] = "auto"
    (tmp_path / "_manifest.json").write_text(json.dumps(began))
    (tmp_path / "metrics.json").unlink()
    run(*words)
    assert metrics(tmp_path)["scope"] == "candidates"


def test_a_genuine_click_helps_and_stray_ones_do_no_harm(model):
    rng, scores = np.random.default_rng(0), []
    for query in QUERIES[:40]:
        click, *wanted = rng.permutation(PAPERS[query]["references"]).tolist()
        others = [name for name in PAPERS if name.split("-")[0] != query.split("-")[0]]
        strays = rng.choice(others, 50).tolist()
        sets = [], [click], strays[:1], strays, dict.fromkeys(strays[:3], 1000)
        found = (model.related(query, support=one, deny=click, older_by="year") for one in sets)
        scores.append([ndcg(listed(results), wanted) for results in found])
    plain, genuine, *stray = np.mean(scores, axis=0)
    assert genuine > plain and min(stray) > 0.97 * plain


def test_the_dial_scales_each_clicks_effect(model):
    query, (click, article, *_) = QUERIES[0], PAPERS[QUERIES[0]]["references"]
    effects = [
        model.explain(query, article, support=[click], personalisation=n).support[0].effect for n in (0, 1, 3)
    ]
    assert effects[0] == 0 and effects[2] == pytest.approx(3 * effects[1]) and effects[1] > 0
    off = load(model.path, personalisation=0).related(query, support=[click])
    assert off.to_list() == model.related(query, deny=click).to_list()
    with pytest.raises(DistRecError, match="personalisation=-1"):
        model.related(query, personalisation=-1)


def test_a_dislike_lowers_what_is_near_it_and_keeps_the_topic(model):
    for query in QUERIES[:5]:
        topic, strand, _ = query.split("-")
        twins = [name for name in PAPERS if name.startswith(topic) and f"-{strand}-" not in name][40:]
        assert (
            min(model.explain(query, twin, support={twins[0]: 0}).support[0].effect for twin in twins[1:9])
            < 0
        )
        assert all(
            name.startswith(f"{topic}-") for name in listed(model.related(query, support={twins[0]: 0}))
        )


def test_a_model_of_the_release_is_not_led_astray_by_a_click():
    stored = load(FIXTURES / "v1/polar_hybrid", device="cpu")
    plain = listed(stored.related("climate-012", 20))
    ids = listed(stored.related("climate-012", 1000))
    kept = [
        len(set(listed(stored.related("climate-012", 5, support=[name]))) & set(plain[:5]))
        for name in ids[-30:]
    ]
    assert np.mean(kept) > 4.8
    assert stored.explain("climate-012", plain[1], support=[plain[0]]).support[0].effect > 0


def test_papers_without_links_get_their_share(model, tfidf):
    def of_2019(names):
        return [name for name in names if PAPERS[name]["year"] == 2019]

    wanted = [name for query in QUERIES for name in PAPERS[query]["references"]]
    found = listed(model.related(QUERIES, older_by="year"))
    assert len(of_2019(found)) / len(found) > 0.7 * len(of_2019(wanted)) / len(wanted)

    def hits(one):
        rows = one.related(QUERIES, 20, older_by="year").to_list()
        return len(
            of_2019(
                row["article_id"]
                for row in rows
                if row["article_id"] in PAPERS[row["query_id"]]["references"]
            )
        )

    assert hits(model) >= hits(tfidf)


def test_the_reranker_reads_authors_and_never_the_references(model):
    rows = model.related(QUERIES, 5, older_by="year").to_list()
    assert (
        np.mean([PAPERS[row["query_id"]]["authors"] == PAPERS[row["article_id"]]["authors"] for row in rows])
        > 0.4
    )
    with pytest.raises(DistRecError, match="no column 'references'"):
        model.related(QUERIES[0], show="references")


@pytest.mark.parametrize("seed", range(4))
def test_a_search_among_older_articles_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    vectors, dates = rng.normal(size=(300, 4)).astype(np.float32), rng.integers(40, size=300).astype(float)
    dates[rng.random(300) < 0.1] = np.nan
    queries = rng.integers(300, size=50)
    index = TorchIndex(torch.from_numpy(vectors))
    found = Older.than(dates, queries).search(index, vectors[queries], 7, Ragged.singles(queries))
    for row, query in enumerate(queries):
        older = [
            n for n in np.argsort(-vectors @ vectors[query]) if dates[n] < np.nan_to_num(dates[query], nan=99)
        ]
        assert found[row].tolist() == older[:7]


def test_older_by_means_the_same_in_export_and_the_api(model, tmp_path, refused):
    queries = list(PAPERS)[100::97]
    file = write_csv(tmp_path / "q.csv", [{"query_id": name} for name in queries])
    run(
        "export",
        f"run={model.path}",
        f"queries={file}",
        "older_by=year",
        "k=8",
        f"out={tmp_path}/top.parquet",
    )
    exported = exported_lists(tmp_path / "top.parquet", "query_id", "article_id")
    assert queries[0] not in exported and len(exported) == len(queries) - 1
    for query, names in exported.items():
        year = PAPERS[query]["year"]
        assert names == listed(model.related(query, 8, older_by="year"))
        assert names == listed(model.related(query, 8, where={"year": {"max": year - 1}}))
        among = listed(model.related(query, 99, candidates=queries, older_by="year"))
        assert set(among) == {name for name in queries if PAPERS[name]["year"] < year}
    assert "holds list, not dates" in refused("export", f"run={model.path}", "older_by=authors")


@pytest.mark.parametrize("name", ["model", "tfidf"])
def test_a_feed_follows_the_clicks_alone(name, request, tmp_path):
    one = request.getfixturevalue(name)
    liked = [name for name in PAPERS if name.startswith("t3-")][20:24]
    users = {"fan": dict.fromkeys([*liked, "t0-s0-0"], 1), "critic": {liked[0]: 0}, "lost": {"nothing": 1}}
    rows = [{"user_id": u, "article_id": a, "label": label} for u in users for a, label in users[u].items()]
    run(
        "export",
        f"run={one.path}",
        f"feedback={write_csv(tmp_path / 'f.csv', rows)}",
        "k=10",
        f"out={tmp_path}/f.parquet",
    )
    feeds = exported_lists(tmp_path / "f.parquet", "user_id", "article_id")
    assert feeds == {user: listed(one.feed(clicks)) for user, clicks in users.items()}
    assert sum(name.startswith("t3-") for name in feeds["fan"]) >= 8 and not set(feeds["fan"]) & set(liked)
    cited = [row["article_id"] for row in TABLES["train"]]
    assert cited.count(feeds["lost"][0]) == max(map(cited.count, set(cited)))
    assert one.feed(users["lost"]).unknown == ["nothing"]
    assert {row["year"] for row in one.feed(liked, where={"year": 2020}, show="year").to_list()} == {2020}


def test_a_text_is_explained_with_the_score_that_it_was_served(model, neighbour_links):
    text, clicks = text_of(QUERIES[0]), PAPERS[QUERIES[0]]["references"][:2]
    for one in model, neighbour_links:
        for row in one.related_to_text(text, 3, support=clicks).to_list():
            explained = one.explain_text(text, row["article_id"], support=clicks)
            assert explained.score == pytest.approx(row["score"], abs=1e-4) and explained.query_id is None
    explained = model.explain_text(text, clicks[0])
    assert sum(explained.parts.values()) == pytest.approx(explained.query_score, abs=1e-4)
    assert explained.parts["reranker"] and explained.parts["cnn"] == 0
    assert explained.query_words[0] == text.split()[0] and "the text" in explained.to_html()


def test_neighbour_links_equals_its_plain_twin(neighbour_links, tfidf):
    query = QUERIES[0]
    cosines = {row["article_id"]: row["score"] for row in tfidf.related(query, 2000).to_list()}
    citing = [name for name in cosines if PAPERS[name]["year"] < 2019 and PAPERS[name]["references"]]
    deviation = np.std([row["year"] for row in PAPERS.values()])
    weights = {
        n: (cosines[n] - cosines[citing[50]]) * 0.5 ** ((2020 - PAPERS[n]["year"]) / deviation)
        for n in citing[:50]
    }
    for row in neighbour_links.related(query, 20).to_list():
        votes = sum(
            weight for name, weight in weights.items() if row["article_id"] in PAPERS[name]["references"]
        )
        assert row["score"] == pytest.approx(
            cosines[row["article_id"]] + 0.5 * votes / sum(weights.values()), abs=1e-4
        )


@pytest.mark.parametrize("count", [1, 40])
def test_the_neighbours_votes_and_proposals_equal_their_plain_twin(model, count):
    """One query is searched for through codes, and forty by a matrix product."""
    network, rng = model._engine.model, np.random.default_rng(count)
    encoded = network.encoded(model._engine.corpus)
    scoring, articles, everything = network.scoring_of(encoded), encoded.articles, np.arange(len(PAPERS))
    links, allowed = articles.tables.links.toarray(), rng.random(len(PAPERS)) < 0.7
    queries = rng.permutation(len(PAPERS))[:count]
    by_text = articles.own[queries] @ articles.own.T
    by_text += sum((matrix[queries] @ matrix.T).toarray() for matrix in (articles.words, articles.phrases))

    def margins(scores, among):
        scores = np.where(among & (everything != queries[:, None]), scores, 0).clip(min=0)
        return (scores - np.sort(scores)[:, -101, None]).clip(min=0)

    votes = []
    for scores in by_text, articles.embedding[queries] @ articles.embedding.T:
        leads = margins(scores, links.any(1))
        for weights in leads * 0.25**encoded.columns.ages, leads**3:
            votes.append(weights / weights.sum(1, keepdims=True) @ links)
    features = scoring.features(queries.repeat(len(PAPERS)), np.tile(everything, count))
    found = features[:, len(scoring.similarities) :][:, :4].T
    assert np.abs(found - np.arcsinh(50 * np.reshape(votes, (4, -1)))).max() < 1e-3

    excluded = Ragged.singles(np.mean(votes, 0).argmax(1))
    is_eligible = allowed & (everything != excluded.values[:, None])
    plain = np.mean(votes, 0), margins(by_text, ~links.any(0) & ~links.any(1))
    for lists, scores, most in zip(
        scoring.proposals(queries, allowed, excluded), plain, (100, 30), strict=True
    ):
        for row, eligible in enumerate(scores * is_eligible):
            best = np.sort(eligible[eligible > 0])[::-1][:most]
            assert len(best) and eligible[lists[row]] == pytest.approx(best, abs=1e-5)


def test_queries_of_every_kind_get_together_what_they_get_alone(model):
    engine, rules = model._engine, ListRules(allowed=np.arange(len(PAPERS)) % 3 > 0, personalisation=2)
    near = engine.rank([Query(item=5)]).items[0]
    clicks = Feedback(near[:3], np.array([1, 0, 1], np.float32))
    queries = [
        Query(item=5),
        Query(history=clicks),
        Query(item=engine.text_query(text_of(QUERIES[0]))),
        Query(item=9, excluded=np.arange(500)),
        Query(item=5, history=clicks),
        Query(),
        Query(item=engine.text_query(text_of(QUERIES[1]))),
        Query(item=5, history=clicks, rules=rules),
        Query(item=7, k=3, candidates=near),
        Query(item=5, k=3, candidates=near[:0]),
    ]
    together = engine.rank(queries)
    assert together.items.lengths.tolist() == [10] * 8 + [3, 0]
    for row, query in enumerate(queries):
        alone, found = engine.rank([query]), together.take(np.array([row]))
        assert found.items.values.tolist() == alone.items.values.tolist()
        assert found.scores == pytest.approx(alone.scores, abs=1e-4)
    assert together.items[3].min() >= 500 and rules.allowed[together.items[7]].all()


def test_unknown_candidates_and_a_missing_query_are_reported(model):
    query, known = QUERIES[:2]
    for call, first in (model.related, query), (model.related_to_text, text_of(query)):
        results = call(first, candidates=iter([known, "nothing"]))
        assert listed(results) == [known] and results.unknown == ["nothing"]
        with pytest.raises(DistRecError, match="1 articles are unknown, such as 'nothing'"):
            call(first, candidates=[known, "nothing"], unknown="fail")
    with pytest.warns(UserWarning, match="got no article"):
        assert not model.related(None)


def test_feedback_that_matches_no_query_is_reported(model, tmp_path, capsys):
    queries = write_csv(tmp_path / "q.csv", [{"query_id": QUERIES[0], "user_id": "Anne"}])
    clicks = write_csv(tmp_path / "f.csv", [{"user_id": "ann", "article_id": QUERIES[1]}])
    run("export", f"run={model.path}", f"queries={queries}", f"feedback={clicks}", f"out={tmp_path}/top.csv")
    assert (
        "matches no query's user: it has users such as 'ann', and the queries such as 'Anne'"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize("name", ["model", "tfidf", "neighbour_links"])
def test_new_articles_join_a_saved_model(name, request, tmp_path, capsys):
    before = load(shutil.copytree(request.getfixturevalue(name).path, tmp_path / "model"))
    twin = PAPERS[QUERIES[0]]
    rows = [
        twin | {"article_id": "new", "year": 2021, "authors": "Novice", "shelf": 1},
        {"article_id": "blank"},
    ]
    rows = [dict.fromkeys(rows[0]) | row | {"references": None} for row in rows]
    file = write_csv(tmp_path / "new.csv", rows)
    run("update", f"run={before.path}", f"items={file}")
    said = capsys.readouterr().err
    assert (
        "2 articles are new" in said
        and "no column shelf" in said
        and "1 of the new articles have no word" in said
    )
    after = load(before.path)
    assert after.version != before.version and not after.metrics["test"]
    assert "new" in listed(after.related_to_text(text_of(QUERIES[0]), 20))
    assert all(name[:3] == QUERIES[0][:3] for name in listed(after.related("new", 5, support=["blank"])))
    [row] = after.related(QUERIES[0], where={"year": 2021}, show=["authors"]).to_list()
    assert (row["article_id"], row["authors"]) == ("new", ["Novice"])
    assert mean_ndcg(after) == pytest.approx(mean_ndcg(before), abs=0.01)
    assert after.update(items=file).version == after.version
    with pytest.raises(DistRecError, match="year holds numbers, and 'soon' cannot"):
        after.update(items=[{"article_id": "later", "title": "topic0word0", "year": "soon"}])
    assert load(before.path).version == after.version


def test_articles_without_any_link_train_on_their_text(tfidf, refused, tmp_path):
    rows = [{key: row[key] for key in ("article_id", "title", "abstract")} for row in PAPERS.values()]
    file = write_csv(tmp_path / "papers.csv", rows)
    alone = fit("polar_hybrid", file, model={"dim": 16, "negatives": 32}, **SMALL)

    def on_topic(one):
        found = one.related(QUERIES, 40).to_list()
        return np.mean([row["article_id"].split("-")[0] == row["query_id"].split("-")[0] for row in found])

    assert on_topic(alone) >= on_topic(tfidf) > 0.9
    assert all(name.startswith("t3-") for name in listed(alone.feed(["t3-s0-9"])))
    assert "polar_hybrid can learn from the text alone" in refused(
        "train", "polar", f"data={file}", "vector_dim=8"
    )
