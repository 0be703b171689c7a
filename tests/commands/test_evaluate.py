"""`evaluate`: another system's lists, what lists are made of, and groups, each against a plain twin."""

import json
import math
import random
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import combinations
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import ttest_rel

from dist_rec.commands.evaluate import user_parts
from dist_rec.commands.evaluate.run import record_scores
from dist_rec.config import EvaluateConfig
from dist_rec.evaluation import breakdown
from dist_rec.evaluation.items import ITEM_METRICS
from dist_rec.models.bundle import Bundle
from dist_rec.storage.steps import ThisProcess
from dist_rec.storage.storage import Location
from tests.helpers import exported_lists, plain_item_metrics, run, write_csv

ITEMS = [f"i{number}" for number in range(70)]


def generated_rows():
    """Users from u40 on and items from i60 on have no training row."""
    rng, rows = random.Random(0), []
    for user in range(48):
        for place, item in enumerate(rng.sample(range(70), 12)):
            split = "train" if place < 8 and user < 40 and item < 60 else "valid" if place < 2 else "test"
            rating = 2 if place == 5 else 5
            rows.append({"user_id": f"u{user}", "item_id": f"i{item}", "rating": rating, "split": split})
    return rows


def items_by_user(keep):
    found = defaultdict(set)
    for row in filter(keep, ROWS):
        found[row["user_id"]].add(row["item_id"])
    return found


ROWS = generated_rows()
SEEN = items_by_user(lambda row: row["split"] != "test")
LIKED = items_by_user(lambda row: row["split"] == "train" and row["rating"] > 3)
WANTED = items_by_user(lambda row: row["split"] == "test" and row["rating"] > 3)
THEIRS = {
    user: random.Random(user).sample([item for item in ITEMS if item not in SEEN[user]], 55)
    for user in WANTED
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    brands = [{"item_id": item, "brand": f"b{int(item[1:]) % 4}"} for item in ITEMS]
    data, items = write_csv(folder / "rows.csv", ROWS), write_csv(folder / "items.csv", brands)
    run("train", "ease", f"data={data}", f"items={items}", f"out={folder / 'run'}", "shard_rows=200")
    return folder / "run"


@pytest.fixture(scope="module")
def ours(model):
    run("export", f"run={model}", f"out={model.parent / 'top.parquet'}", "split=test")
    return exported_lists(model.parent / "top.parquet")


@pytest.fixture
def evaluate(tmp_path):
    def call(model, *words):
        run("evaluate", f"run={model}", f"out={tmp_path / 'scores.json'}", *words)
        return json.loads((tmp_path / "scores.json").read_text())

    return call


def means(metrics):
    return {name: estimate["mean"] for name, estimate in metrics.items()}


def plain_values(lists):
    """Each metric's value for each user who has one."""
    fans = {item: {user for user in LIKED if item in LIKED[user]} for item in ITEMS}
    total = sum(map(len, fans.values()))
    trained = [row for row in ROWS if row["split"] == "train"]
    known = {row[key] for row in trained for key in ("user_id", "item_id")}
    values = defaultdict(dict)
    for user, wanted in WANTED.items():
        listed = lists.get(user, [])
        groups = {
            "": wanted,
            "known_users_" if user in known else "new_users_": wanted,
            "known_items_": wanted & known,
            "new_items_": wanted - known,
        }
        for prefix, items in groups.items():
            for name, value in plain_item_metrics(listed, items).items() if items else ():
                values[prefix + name][user] = value
        if top := [item for item in listed[:10] if item in ITEMS]:
            pairs = list(combinations(top, 2))
            values["novelty"][user] = fmean(-math.log2((len(fans[i]) + 1) / (total + 70)) for i in top)
            values["diversity"][user] = 1 - fmean(
                len(fans[a] & fans[b]) / math.sqrt(len(fans[a]) * len(fans[b]) or 1) for a, b in pairs
            )
            values["catalogue_diversity"][user] = fmean(int(a[1:]) % 4 != int(b[1:]) % 4 for a, b in pairs)
    return values


def plain_means(lists):
    covered = {item for user in WANTED for item in lists.get(user, [])[:10] if item in ITEMS}
    found = {name: fmean(values.values()) for name, values in plain_values(lists).items()}
    return pytest.approx(found | {"coverage": len(covered) / 70}, abs=1e-5)


def ranked_rows(lists):
    return [
        {"user_id": user, "item_id": item, "rank": rank}
        for user, items in lists.items()
        for rank, item in enumerate(items, 1)
    ]


def test_every_metric_equals_its_plain_twin_and_has_the_shape_of_the_others(model, ours, evaluate, capsys):
    [(split, metrics)] = evaluate(model).items()
    assert split == "test" and means(metrics) == plain_means(ours)
    assert all(list(estimate) == ["mean", "ci95", "n"] for estimate in metrics.values())
    assert (metrics["known_users_ndcg"]["n"], metrics["new_users_ndcg"]["n"]) == (40, 8)
    assert "new_items_recall@10" in capsys.readouterr().out


def test_diversity_is_measured_on_the_first_lists(model, evaluate, monkeypatch):
    monkeypatch.setattr(breakdown, "DIVERSITY_LISTS", 25)
    metrics = evaluate(model)["test"]
    assert (metrics["diversity"]["n"], metrics["novelty"]["n"]) == (25, 48)


def test_the_metrics_do_not_depend_on_the_parts_or_their_order(model, evaluate, monkeypatch, tmp_path):
    def backwards(executor, work, parts, on_device, real=ThisProcess.run):
        return real(executor, work, parts[::-1], on_device)

    lists = f"lists={write_csv(tmp_path / 'theirs.csv', ranked_rows(THEIRS))}"
    whole = [evaluate(model, *words) for words in (["seen=keep"], [lists])]
    asked = Bundle.open(Location.of(model)), EvaluateConfig(device="cpu")
    record = record_scores(*asked)
    monkeypatch.setattr(user_parts, "PART_USERS", 7)
    monkeypatch.setattr(ThisProcess, "run", backwards)
    merged = record_scores(*asked)
    assert (merged.values("ndcg") == record.values("ndcg")).all() and (merged.listed == record.listed).all()
    for expected, words in zip(whole, (["seen=keep"], [lists]), strict=True):
        found = evaluate(model, *words)
        assert found.keys() == expected.keys()
        for name in found.keys() - {"counts"}:
            assert found[name] == {key: pytest.approx(value) for key, value in expected[name].items()}


def test_given_lists_are_paired_with_the_runs(model, ours, evaluate, tmp_path):
    evaluate(model)  # either kind of file replaces the other
    found = evaluate(model, f"lists={write_csv(tmp_path / 'theirs.csv', ranked_rows(THEIRS))}")
    assert means(found["test"]) == plain_means(THEIRS) and found["run"] == evaluate(model)["test"]
    one, other = plain_values(THEIRS), plain_values(ours)
    for name in "ndcg", "recall@10", "novelty", "new_users_ndcg", "known_items_ndcg":
        test = ttest_rel(list(one[name].values()), list(other[name].values()))
        assert found["difference"][name]["p"] == pytest.approx(test.pvalue, rel=1e-4)
        assert (found["difference"][name]["mean"] > 0) == (test.statistic > 0)


@pytest.mark.parametrize("order", ["rank from 0", "rank before score", "score", "file"])
def test_lists_are_ordered_by_rank_or_score_or_the_file(model, evaluate, tmp_path, order):
    rows = []
    for row in ranked_rows(THEIRS):
        rank = row["rank"]
        columns = {
            "rank from 0": {"Position": rank - 1},
            "rank before score": {"rank": rank, "score": rank},
            "score": {"score": 20.5 - rank if rank < 55 else -math.inf},
            "file": {},
        }
        rows.append({"Customer ID": row["user_id"], "sku": row["item_id"], **columns[order]})
    if order != "file":
        random.Random(0).shuffle(rows)
    found = evaluate(model, f"lists={write_csv(tmp_path / 'theirs.csv', rows)}")
    assert means(found["test"]) == plain_means(THEIRS)


def test_faults_in_lists_are_counted_and_a_missing_user_scores_0(model, evaluate, tmp_path, capsys):
    scored = {user: items for user, items in THEIRS.items() if user not in ("u1", "u2")}
    scored |= {"u3": ["gone", *THEIRS["u3"]], "u6": THEIRS["u6"][:5]}
    given = scored | {
        "u4": [*SEEN["u4"], *THEIRS["u4"]],
        "u5": [THEIRS["u5"][0], "", *THEIRS["u5"]],
        "stranger": ITEMS[:3],
    }
    found = evaluate(model, f"lists={write_csv(tmp_path / 'theirs.csv', ranked_rows(given))}")
    assert means(found["test"]) == plain_means(scored) and found["test"]["ndcg"]["n"] == 48
    assert found["counts"] == {
        "rows read": sum(map(len, given.values())),
        "rows dropped: blank id": 1,
        "rows dropped: unknown user_id": 3,
        "rows dropped: repeats in a list": 1,
        "rows count as misses: unknown item_id": 1,
        "rows dropped: the user already has the item": len(SEEN["u4"]),
        "users have no list, and score 0": 2,
        "lists are shorter than the run's, which lowers the metrics that look further": 1,
    }
    assert "lists: 2 users have no list, and score 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "row, message",
    [
        ({"user_id": "7", "item_id": "i1"}, "has a known user_id; it has ids such as '7'"),
        ({"user_id": "u1", "item_id": "7"}, "has a known item_id"),
        ({"user_id": "u1", "item_id": "i1", "rank": "first"}, "data row 1: rank 'first' is not a number"),
        ({"user_id": "u1", "top": "i1"}, "has no column item_id"),
    ],
)
def test_lists_that_cannot_be_scored_get_one_line(model, tmp_path, refused, row, message):
    assert message in refused("evaluate", f"run={model}", f"lists={write_csv(tmp_path / 'a.csv', [row])}")


def test_an_article_models_own_lists_score_as_it_does(prepared_articles, article_folder, evaluate, tmp_path):
    model, judged, top = tmp_path / "run", article_folder / "test.parquet", tmp_path / "top.parquet"
    run("train", "tfidf", f"data={prepared_articles}", f"out={model}")
    for asked, scope in ("queries", "corpus"), ("candidates", "candidates"):
        run("export", f"run={model}", f"out={top}", f"{asked}={judged}")
        found = evaluate(model, f"judgments={judged}", f"lists={top}", f"scope={scope}")
        assert found["judgments"] == {name: found["run"][name] for name in found["judgments"]}
        assert {test["p"] for test in found["difference"].values()} == {1}
    rows = pq.read_table(top).to_pylist()
    lists = Counter(query for query, _ in {(row["query_id"], row["user_id"]) for row in rows})
    missing = rows[0]["query_id"]
    worst_first = [row | {"rank": -row["rank"]} for row in rows if row["query_id"] != missing]
    pq.write_table(pa.Table.from_pylist(worst_first), tmp_path / "theirs.parquet")
    found = evaluate(model, f"judgments={judged}", f"lists={tmp_path / 'theirs.parquet'}")
    assert found["difference"]["ndcg@3"]["mean"] < -0.3 and found["difference"]["ndcg@3"]["p"] < 0.01
    assert found["counts"]["queries have no list, and score 0"] == lists[missing]


def test_on_real_reviews_given_lists_score_as_an_independent_scorer_says(shared, evaluate, tmp_path):
    data, top = shared / "data/reviews/instruments.parquet", tmp_path / "top.parquet"
    for name in "popular", "rp3beta":
        run("train", name, f"data={data}", f"out={tmp_path / name}")
    run("export", f"run={tmp_path / 'rp3beta'}", f"out={top}", "split=test")
    rows = pq.read_table(top)
    pq.write_table(rows.slice(50 * 100), top)  # a hundred users have no list
    expected = json.loads(
        subprocess.check_output([sys.executable, shared / "bin/score.py", "items", top, data])
    )
    found = evaluate(tmp_path / "popular", f"lists={top}")
    assert found["counts"]["users have no list, and score 0"] > 10
    for name in set(ITEM_METRICS) - {"mrr@20"}:  # which it gives only for logs
        ours = {part: found["test"][name][part] for part in ("mean", "ci95")}
        assert ours == pytest.approx(expected[name], abs=1e-4)


def test_lists_that_hide_the_held_out_items_are_refused(tmp_path, evaluate, refused):
    rows = [{"user_id": n % 40, "item_id": n % 31, "timestamp": 1_700_000_000 + n} for n in range(600)]
    run("train", "rp3beta", f"data={write_csv(tmp_path / 'rows.csv', rows)}", f"out={tmp_path / 'run'}")
    run("export", f"run={tmp_path / 'run'}", f"out={tmp_path / 'today.csv'}")
    error = refused("evaluate", f"run={tmp_path / 'run'}", f"lists={tmp_path / 'today.csv'}")
    assert "their system has seen those rows" in error
    run("export", f"run={tmp_path / 'run'}", "split=test", f"out={tmp_path / 'then.csv'}")
    assert evaluate(tmp_path / "run", f"lists={tmp_path / 'then.csv'}")["difference"]["ndcg"]["mean"] == 0
