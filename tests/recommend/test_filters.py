"""Business rules, file formats and approximate indexes."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dist_rec import load
from dist_rec.core.ragged import Ragged
from dist_rec.recommend import searching
from dist_rec.recommend.searching import Searching, described
from tests.helpers import exported_lists, manifest, run, saved_items, snapshot, write_csv

faiss = pytest.importorskip("faiss")


def ids_file(path, column, ids):
    return write_csv(path, [{column: name} for name in ids])


@pytest.fixture(scope="module")
def walker(prepared, tmp_path_factory):
    run("train", "ease", f"data={prepared}", f"out={(out := tmp_path_factory.mktemp('ease'))}", "model.l2=30")
    return out


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("fixture", "index"), [("ranker", "torch"), ("ranker", "faiss"), ("walker", "auto")])
def test_filtered_lists_are_the_whole_ranking_with_the_rest_struck_out(
    request, fixture, index, seed, tmp_path, capsys
):
    folder, rng = request.getfixturevalue(fixture), np.random.default_rng(seed)
    model, items = (
        load(folder, index=index),
        saved_items(folder)["item_id"].to_pylist(),
    )
    users = [f"listener-{n:04d}" for n in rng.permutation(np.arange(3, 150))[:12]] + ["nobody"]
    allow, deny = ([*rng.permutation(items)[:count].tolist(), "gone"] for count in (8 + 40 * seed, 20))
    exclude = {user: rng.permutation(items)[:30].tolist() for user in users[::2]}
    expected = {}
    for user in users:
        ranking = model.recommend(user, 1000).table["item_id"].to_pylist()
        expected[user] = [i for i in ranking if i in allow and i not in deny + exclude.get(user, [])][:7]
    files = [
        f"{key}={ids_file(tmp_path / f'{key}.csv', column, ids)}"
        for key, column, ids in (
            ("users", "user_id", users),
            ("allow", "item_id", allow),
            ("deny", "item_id", deny),
        )
    ]
    pairs = write_csv(
        tmp_path / "pairs.csv", [{"user_id": u, "item_id": i} for u in exclude for i in exclude[u]]
    )
    run(
        "export",
        f"run={folder}",
        f"out={tmp_path / 'top.parquet'}",
        "k=7",
        f"index={index}",
        f"exclude={pairs}",
        *files,
    )
    said = capsys.readouterr().err
    assert "1 unknown users got the popular items" in said and "1 ids in allow= are unknown" in said
    pq.write_table(
        model.recommend(users, 7, allow=allow, deny=deny, exclude=exclude).table, tmp_path / "api.parquet"
    )
    for name in "top", "api":
        found = exported_lists(tmp_path / f"{name}.parquet")
        # Equal counts of popularity may fall either side of a list's end.
        assert len(found.pop("nobody", [])) == len(expected["nobody"])
        assert found == {user: listed for user, listed in expected.items() if listed and user != "nobody"}


def test_the_policies_for_unknown_users(ranker, refused, tmp_path, capsys):
    (tmp_path / "users.txt").write_text("nobody\nlistener-0004\n")
    words = "export", f"run={ranker}", f"out={tmp_path / 'top'}", f"users={tmp_path / 'users.txt'}"
    assert "1 users are unknown, such as 'nobody'" in refused(*words, "unknown=fail")
    assert snapshot(tmp_path).keys() == {"users.txt"}
    run(*words, "unknown=skip")
    assert exported_lists(tmp_path / "top").keys() == {"listener-0004"}
    assert manifest(tmp_path / "top")["report"] == {"unknown users were skipped": 1}
    (tmp_path / "users.txt").write_text("nobody\n")
    run(*words, "unknown=skip")
    assert pq.read_table(tmp_path / "top").num_rows == 0
    pairs = write_csv(tmp_path / "pairs.csv", [{"user_id": "somebody", "item_id": "jazz-01"}])
    (tmp_path / "empty.csv").touch()
    run(*words, f"exclude={pairs}", f"deny={tmp_path / 'empty.csv'}")
    assert manifest(tmp_path / "top")["report"]["rows of exclude= name no user who is served"] == 1
    assert "leave none of" in refused(*words, f"allow={tmp_path / 'users.txt'}")


def test_articles_take_the_same_filters(trained_hybrid, refused, tmp_path):
    ids = saved_items(trained_hybrid)["article_id"].to_pylist()
    allow = sorted(name for name in ids if name.startswith("genetics"))[:8]
    queries = write_csv(
        tmp_path / "q.csv",
        [
            {"query_id": q, "user_id": u}
            for q, u in (("climate-012", "a"), ("climate-012", "b"), ("gone", "c"))
        ],
    )
    words = "export", f"run={trained_hybrid}", f"out={tmp_path / 'top.parquet'}", f"queries={queries}", "k=7"
    words += (
        f"allow={ids_file(tmp_path / 'a.csv', 'article_id', allow)}",
        f"deny={ids_file(tmp_path / 'd.csv', 'article_id', allow[:1])}",
    )
    run(*words, f"exclude={write_csv(tmp_path / 'e.csv', [{'user_id': 'b', 'article_id': allow[1]}])}")
    lists = exported_lists(tmp_path / "top.parquet", "user_id", "article_id")
    assert {user: sorted(listed) for user, listed in lists.items()} == {"a": allow[1:], "b": allow[2:]}
    assert "1 articles are unknown, such as 'gone'" in refused(*words, "unknown=fail")


ODD_IDS = ["007", "7", "NA", "null", "1e5", "9007199254740992", "9007199254740993", "-5", 'a,"b"\nc', "é好"]
FORMULAS = ["=1+1", "+a", "-a", "@a", "'a"]


def test_ids_survive_every_format_and_a_formula_stays_text_in_csv(tmp_path, monkeypatch):
    monkeypatch.setattr("dist_rec.commands.export.job.PART_LISTS", 4)
    ids = ODD_IDS + FORMULAS
    rows = write_csv(tmp_path / "rows.csv", [{"user_id": name, "item_id": name} for name in ids])
    run("train", "popular", f"data={rows}", f"out={tmp_path / 'run'}")
    for name, *words in (
        ["a.parquet"],
        ["a.jsonl"],
        ["a.jsonl"],
        ["a.csv"],
        ["a.csv"],
        ["b.csv", "spreadsheet=false"],
    ):
        run("export", f"run={tmp_path / 'run'}", f"out={tmp_path / name}", *words)
    exact = pq.read_table(tmp_path / "a.parquet").to_pylist()
    assert sorted((r["user_id"], r["item_id"]) for r in exact) == sorted(
        (u, i) for u in ids for i in ids if u != i
    )
    assert [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()] == exact
    for name, prefix in ("a.csv", "'"), ("b.csv", ""):
        with open(tmp_path / name, newline="") as file:
            assert [(r["user_id"], r["item_id"]) for r in csv.DictReader(file)] == [
                tuple(prefix * (r[key] in FORMULAS) + r[key] for key in ("user_id", "item_id")) for r in exact
            ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["out=mine.csv"], "is not an export"),
        (["out=mine.jsonl"], "is not an export"),
        (["out=top.xlsx"], "give a .parquet, .csv or .jsonl"),
        (["out=top.csv", "format=jsonl"], "contradicts"),
        (["out=top.csv", "what=embeddings"], "give a folder"),
        (["of=users"], "goes with what=neighbours"),
        (["what=neighbours", "of=articles"], "vectors of items and users"),
        (["what=neighbours", "exclude=mine.csv"], "does not go with what=neighbours"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(ranker, refused, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").write_text("user_id,item_id,rank,score\n")
    (tmp_path / "mine.jsonl").write_text('{"user_id":"a","item_id":"b"}\n')
    before = snapshot(tmp_path)
    assert message in refused("export", f"run={ranker}", *words) and snapshot(tmp_path) == before


@pytest.mark.parametrize("word", ["index=ivf", "what=neighbours", "what=embeddings"])
def test_a_model_without_vectors_says_so(walker, refused, word):
    assert "ease scores without vectors" in refused("export", f"run={walker}", word)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["ivf", "ivfpq", "hnsw"])
def test_an_approximate_index_reaches_its_target_and_keeps_every_rule(kind, device):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(30, 12)) * np.geomspace(3, 0.3, 12)
    items, queries = (
        (centres[rng.integers(30, size=n)] + rng.normal(size=(n, 12))).astype(np.float32) for n in (3000, 900)
    )
    scores = queries @ items.T
    excluded = [
        np.argsort(-row)[:n]
        for row, n in zip(scores, [2999, 2980, 2500, *rng.integers(9, size=897)], strict=True)
    ]
    lists, way = Ragged.from_lists(excluded), Searching(kind, 0.9, 20, torch.device(device))
    index = way.open(items, lambda: (queries[300:], lists.take(np.arange(300, 900))))
    for allowed in np.arange(3000) % 3 > 0, None:
        found = index.search(queries[:300], 20, lists.take(np.arange(300)), allowed)
        recalls = []
        for user, row in enumerate(scores[:300]):
            left = np.setdiff1d(np.arange(3000) if allowed is None else allowed.nonzero(), excluded[user])
            listed, best = found.items[user], left[np.argsort(-row[left])[:20]]
            assert len(set(listed)) == len(listed) == len(best) and set(listed) <= set(left)
            assert found.items.with_values(found.scores)[user] == pytest.approx(
                np.sort(row[listed])[::-1], abs=2e-3
            )
            recalls.append(np.isin(best, listed).mean() if len(best) else 1)
        assert np.mean(recalls) > 0.88
    assert way.facts["recall"] == pytest.approx(np.mean(recalls), abs=0.03)
    assert kind == "hnsw" or way.facts["settings"]["nprobe"] < way.facts["settings"]["nlist"] / 2


@pytest.mark.parametrize("kind", ["ivf", "hnsw"])
def test_an_approximate_index_finds_the_items_behind_the_popular_ones(kind):
    rng = np.random.default_rng(0)
    items, queries = (rng.normal(size=(n, 16)).astype(np.float32) for n in (3000, 400))
    items[:, -1], queries[:, -1] = 20 + 4 * rng.exponential(size=3000), 1
    way = Searching(kind, 0.9, 50, torch.device("cpu"))
    built = way.open(items, lambda: (queries, Ragged.empty(400))).cpu
    found = built.search(queries, 50)[1]
    assert (faiss.deserialize_index(faiss.serialize_index(built)).search(queries, 50)[1] == found).all()
    best = np.argsort(-queries @ items.T)[:, :50]
    assert np.mean([np.isin(*pair).mean() for pair in zip(best, found, strict=True)]) > 0.88


@pytest.mark.parametrize("recall, missed", [(0.9, True), (0.95, False)])
def test_a_missed_recall_target_is_called_missed(recall, missed):
    facts = {"vectors": 5000, "searched_by": "hnsw", "settings": {}, "k": 5, "target": 0.95, "recall": recall}
    assert ("missed" in described(facts)) == missed


def test_an_index_whose_cells_hold_fewer_than_k_items_has_the_recall_by_itself():
    rng = np.random.default_rng(0)
    items, queries = (rng.normal(size=(n, 8)).astype(np.float32) for n in (2000, 400))
    way = Searching("ivf", 0.9, 200, torch.device("cpu"))
    found = way.open(items, lambda: (queries, Ragged.empty(400))).cpu.search(queries, 200)[1]
    best = np.argsort(-queries @ items.T)[:, :200]
    recall = np.mean([np.isin(*pair).mean() for pair in zip(best, found, strict=True)])
    assert recall > 0.88 and way.facts["recall"] == pytest.approx(recall, abs=0.02)


@pytest.mark.parametrize("index", ["auto", "ivf"])
def test_exported_embeddings_and_their_index_serve_elsewhere(ranker, tmp_path, monkeypatch, capsys, index):
    monkeypatch.setattr(searching, "FEWEST_ITEMS", 0)
    for name, what in ("top.parquet", "top_k"), ("vectors", "embeddings"):
        run(
            "export",
            f"run={ranker}",
            f"out={tmp_path / name}",
            f"what={what}",
            f"index={index}",
            "k=5",
            "recall=0.99",
        )
        assert ("recall@5" in capsys.readouterr().err) == (index == "ivf")
    users, items = (pq.read_table(tmp_path / "vectors" / name) for name in ("users", "items.parquet"))
    found = faiss.read_index(str(tmp_path / "vectors/index.faiss")).search(
        np.array(users["vector"].to_pylist(), np.float32), 40
    )[1]
    lists, kept = exported_lists(tmp_path / "top.parquet"), []
    for user, numbers in zip(users["user_id"].to_pylist(), found, strict=True):
        kept += [
            name in items["item_id"].take(pa.array(numbers[numbers >= 0])).to_pylist() for name in lists[user]
        ]
    assert len(kept) == 750 and np.mean(kept) > 0.97


def test_an_exported_coded_index_rescores_as_the_measured_one_did(tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"user_id": n % 300, "item_id": n if n < 1200 else rng.integers(1200)} for n in range(6000)]
    words = "model.dim=7", "model.l2=1", "model.iterations=2"
    run("train", "wrmf", f"data={write_csv(tmp_path / 'a.csv', rows)}", f"out={tmp_path / 'run'}", *words)
    run(
        "export",
        f"run={tmp_path / 'run'}",
        f"out={tmp_path / 'out'}",
        "what=embeddings",
        "index=ivfpq",
        "k=10",
    )
    users, items = (
        np.array(pq.read_table(tmp_path / "out" / name)["vector"].to_pylist(), np.float32)
        for name in ("users", "items.parquet")
    )
    scores, found = faiss.read_index(str(tmp_path / "out/index.faiss")).search(users, 10)
    assert scores == pytest.approx(np.take_along_axis(users @ items.T, found, 1), abs=1e-5)
    assert (scores >= np.sort(users @ items.T)[:, [-10]] - 1e-6).mean() > 0.92
