"""What is a hit and what is hidden, on generated logs, against plain twins and exported lists."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from statistics import fmean

import pytest

from dist_rec import load
from dist_rec.evaluation.items import ITEM_METRICS
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests import event_logs
from tests.event_logs import DAY, START
from tests.helpers import ROOT, exported_lists, manifest, metrics, plain_item_metrics, reported, run, task_for

SCORER = ROOT.parent / "shared" / "bin" / "score.py"
LAST_DAY = 112


def with_splits(rows):
    def split(row):
        day = (row["timestamp"] - START) // DAY
        return "train" if day < 84 else "valid" if day < 98 else "test"

    return [row | {"split": split(row)} for row in rows]


# The users u1, u10 to u19 and so on first come in the test rows.
ORDERS = [
    row
    for row in with_splits(event_logs.orders(users=120))
    if row["split"] == "test" or not row["user_id"].startswith("u1")
]
FUNNEL = with_splits(event_logs.funnel(users=200))


def trained(folder, rows):
    event_logs.write(folder / "log.parquet", rows)
    run("prepare", f"data={folder}/log.parquet", f"out={folder}/prepared", "shard_rows=1500")
    run("train", "rp3beta", f"data={folder}/prepared", f"out={folder}/run")
    return folder


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("orders"), ORDERS)


@pytest.fixture(scope="module")
def funnel(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("funnel"), FUNNEL)


def evaluated(folder, *words):
    run("evaluate", f"run={folder}/run", f"out={folder}/scores.json", *words)
    return json.loads((folder / "scores.json").read_text())


def exported(folder, *words):
    run("export", f"run={folder}/run", "split=test", f"out={folder}/top.parquet", *words)
    return exported_lists(folder / "top.parquet")


def items_by_user(rows):
    found = defaultdict(set)
    for row in rows:
        found[row["user_id"]].add(row["item_id"])
    return found


OWN = items_by_user(row for row in ORDERS if row["split"] != "test")
RETURNED = items_by_user(row for row in ORDERS if row["quantity"] < 0)
BOUGHT = {
    user: items - RETURNED[user]
    for user, items in items_by_user(row for row in ORDERS if row["split"] == "test").items()
}


def plain_mean(lists, wanted, name):
    return fmean(
        plain_item_metrics(lists.get(user, []), items)[name] for user, items in wanted.items() if items
    )


@pytest.mark.parametrize("seen", ["auto", "hide", "only"])
def test_the_scores_are_those_of_the_exported_lists(orders, seen):
    lists = exported(orders, f"seen={seen}")
    wanted = {
        user: {"auto": items, "hide": items - OWN[user], "only": items & OWN[user]}[seen]
        for user, items in BOUGHT.items()
    }
    found = evaluated(orders, f"seen={seen}")["test"]
    for name in ITEM_METRICS:
        assert found[name]["mean"] == pytest.approx(plain_mean(lists, wanted, name)), name
        if seen == "auto":
            assert metrics(orders / "run")["test"][name] == pytest.approx(found[name]), name


def test_a_user_who_first_comes_in_the_test_rows_is_scored_on_the_list_for_unknown_users(orders):
    for_unknown = [row["item_id"] for row in load(orders / "run/tested").recommend("nobody", 50).to_list()]
    lists = exported(orders)
    assert not OWN["u10"] and lists["u10"] == lists["u11"]
    assert len(set(lists["u10"][:20]) & set(for_unknown[:20])) > 10  # it counts the training rows alone
    assert evaluated(orders)["test"]["new_users_ndcg"]["mean"] > 0.1


def test_repeats_and_other_items_are_scored_apart_and_beside_personal_top(orders, capsys):
    lists = exported(orders)
    found = evaluated(orders)
    scored = {user: items for user, items in BOUGHT.items() if items}
    expected = {
        "repeat_ndcg@10": plain_mean(lists, {user: scored[user] & OWN[user] for user in scored}, "ndcg@10"),
        "explore_ndcg@10": plain_mean(lists, {user: scored[user] - OWN[user] for user in scored}, "ndcg@10"),
        "listed_repeats": fmean(len(OWN[user].intersection(lists[user][:10])) / 10 for user in scored),
        "wanted_repeats": fmean(len(OWN[user] & items) / len(items) for user, items in scored.items()),
    }
    assert {name: found["test"][name]["mean"] for name in expected} == pytest.approx(expected)
    lead = found["test"]["ndcg"]["mean"] - found["personal_top"]["ndcg"]["mean"]
    assert found["run_less_personal_top"]["ndcg"]["mean"] == pytest.approx(lead)
    assert "run - personal_top" in capsys.readouterr().out
    assert list(evaluated(orders, "seen=hide")) == ["test"]


def test_another_systems_lists_keep_their_repeats(orders):
    exported(orders)
    found = evaluated(orders, f"lists={orders}/top.parquet")
    assert found["test"]["ndcg"] == pytest.approx(found["run"]["ndcg"]) and "personal_top" in found


def test_the_report_claims_no_win_over_the_popular_items_while_a_simple_baseline_is_better(orders, tmp_path):
    run(
        "train",
        "rp3beta",
        f"data={orders}/prepared",
        "model.neighbours=3",
        "refit=false",
        f"out={tmp_path}/run",
    )
    figures = reported(tmp_path / "run", tmp_path)[1]
    scores = {name: ndcg["mean"] for name, ndcg, *_ in figures["headline"]["rows"]}
    assert scores["recent_popular"] < scores["rp3beta"] < scores["personal_top"]
    [answer] = json.loads((tmp_path / "report.json").read_text())["answer"]
    assert f"worse than the strongest simple baseline, {max(scores, key=scores.get)}" in answer
    assert [row[0] for row in figures["repeats"]["rows"]] == list(scores)


@pytest.mark.skipif(not SCORER.exists(), reason="the independent scorer is not here")
@pytest.mark.parametrize(("mode", "seen"), [("log", "auto"), ("new", "hide")])
def test_an_independent_scorer_agrees(funnel, mode, seen):
    exported(funnel, f"seen={seen}")
    words = sys.executable, SCORER, mode, funnel / "top.parquet", funnel / "log.parquet", "purchase"
    theirs = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
    ours = evaluated(funnel, f"seen={seen}")["test"]
    assert len(theirs) == 5
    for name, estimate in theirs.items():
        assert {key: ours[name][key] for key in estimate} == pytest.approx(estimate, abs=1e-4), name


def test_purchases_are_the_default_target_and_an_update_keeps_it(funnel, tmp_path):
    expected = {"events": ["purchase"], "seen": "keep", "event_by_event": False}
    results = metrics(funnel / "run")
    buyers = {row["user_id"] for row in FUNNEL if (row["event"], row["split"]) == ("purchase", "test")}
    assert results["targets"] == expected and results["test"]["ndcg"]["n"] == len(buyers)
    assert "purchase" in results["scored_against"]

    folder = shutil.copytree(funnel / "run", tmp_path / "run")
    bought = next(row for row in FUNNEL if row["event"] == "purchase")
    later = {"timestamp": START + (LAST_DAY + 1) * DAY, "session_id": "later"}
    rows = [bought | later, bought | later | {"user_id": "u199", "event": "click"}]
    load(folder).update([{key: row[key] for key in row if key != "split"} for row in rows])
    assert Bundle.open(Location.of(folder)).targets.record() == expected
    [update] = json.loads((folder / "updates.json").read_text())
    assert update["served"]["ndcg"]["n"] == 1  # the repeated purchase, and not the click


def test_too_few_purchases_are_joined_by_the_next_strongest_event(tmp_path):
    rows = [row for row in FUNNEL if row["event"] != "purchase" or row["user_id"] < "u12"]
    run("prepare", f"data={event_logs.write(tmp_path / 'log.parquet', rows)}", f"out={tmp_path}/prepared")
    assert task_for("popular", tmp_path / "prepared").targets.events == ("purchase", "cart")


@pytest.mark.parametrize(
    ("target", "events"),
    [("Purchase", ("purchase",)), ("[CART, purchase]", ("purchase", "cart")), ("all", ())],
)
def test_targets_are_named_as_events_are(funnel, target, events):
    assert task_for("popular", funnel / "prepared", f"target={target}").targets.events == events


def test_a_target_that_cannot_be_met_is_refused(funnel, orders, tmp_path, refused):
    train = "train", "popular", f"out={tmp_path}/run"
    assert "some of" in refused(*train, f"data={funnel}/prepared", "target=order")
    assert "has no events" in refused(*train, f"data={orders}/prepared", "target=click")
    assert task_for("popular", orders / "prepared", "target=purchase").targets.events == ()
    assert "seen=keep" in refused("evaluate", f"run={orders}/run", "hide=train_positives", "seen=keep")
    rows = [row for row in FUNNEL if row["event"] != "cart" or row["split"] == "train"]
    log = event_logs.write(tmp_path / "log.parquet", rows)
    assert "no validation row is a hit" in refused(*train, f"data={log}", "target=cart")
    run(*train, f"data={log}")
    assert "no test row is a hit" in refused("evaluate", f"run={tmp_path}/run", "target=cart")


def test_the_papers_protocol_scores_new_items_and_does_not_change_the_lists(orders, tmp_path):
    run("train", "rp3beta", f"data={orders}/prepared", "hide=train_positives", f"out={tmp_path}/run")
    expected = evaluated(orders, "hide=train_positives")["test"]["ndcg"]
    assert metrics(tmp_path / "run")["test"]["ndcg"] == pytest.approx(expected)
    assert expected["mean"] < evaluated(orders, "seen=hide")["test"]["ndcg"]["mean"]


def test_a_run_that_began_before_the_key_existed_goes_on_with_every_event(funnel, tmp_path):
    words = "train", "popular", f"data={funnel}/prepared", f"out={tmp_path}/run"
    run(*words, "target=all")
    began = manifest(tmp_path / "run")
    del began["identity"]["target"], began["identity"]["seen"]
    (tmp_path / "run/_manifest.json").write_text(json.dumps(began))
    (tmp_path / "run/metrics.json").unlink()
    run(*words)
    assert metrics(tmp_path / "run")["targets"]["events"] == []


@pytest.mark.ray
@pytest.mark.slow
def test_a_comparison_follows_the_target_and_is_joined_by_personal_top(funnel, tmp_path):
    words = "compare", f"data={funnel}/prepared", "models=[rp3beta]", "trials=1", f"out={tmp_path}"
    run(*words)
    run(*words)
    table = json.loads((tmp_path / "results.json").read_text())
    rows = {row["model"]: row for row in table["rows"]}
    assert set(rows) == {"rp3beta", "personal_top"} and "purchase" in table["method"]
    expected = evaluated(funnel)["test"]
    for name in "ndcg", "repeat_ndcg@10", "explore_ndcg@10", "listed_repeats":
        assert (rows["rp3beta"][name], rows["rp3beta"][f"{name}_ci95"]) == pytest.approx(
            (expected[name]["mean"], expected[name]["ci95"])
        )
    assert "repeats" in reported(tmp_path, tmp_path / "rp3beta")[1]
