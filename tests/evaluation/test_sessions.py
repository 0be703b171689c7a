"""Anonymous sessions are scored event by event, each event from those before it."""

import json
import shutil
from collections import defaultdict
from statistics import fmean

import numpy as np
import pyarrow as pa
import pytest

from dist_rec import DistRecError, load
from dist_rec.data.interactions.cases import MOST_CASES
from dist_rec.data.interactions.histories import Histories
from dist_rec.evaluation.tally import Tally, ci95
from tests import event_logs
from tests.helpers import metrics, plain_item_metrics, reported, run, task_for

TEST_FROM = 550
LOG = event_logs.sessions(900)


def number(row):
    return int(row["user_id"][1:])


ROWS = [
    row | {"split": "train" if number(row) < 500 else "valid" if number(row) < TEST_FROM else "test"}
    for row in LOG
    if number(row) < 600
]


def prepared_from(rows, folder, *words):
    folder.mkdir(exist_ok=True)
    run("prepare", f"data={event_logs.write(folder / 'log.parquet', rows)}", f"out={folder}/prepared", *words)
    return folder / "prepared"


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    return prepared_from(ROWS, tmp_path_factory.mktemp("sessions"), "shard_rows=700")


@pytest.fixture(scope="module")
def model(sessions):
    run("train", "rp3beta", f"data={sessions}", f"out={sessions.parent}/run")
    return sessions.parent / "run"


def cases_of(prepared, split="test"):
    task = task_for("popular", prepared)
    return pa.concat_tables(task.targets.cases(block, split) for block in task.everyone.in_order())


def by_session(rows):
    found = defaultdict(list)
    for row in rows:
        found[row["user_id"]].append(row)
    return found


@pytest.mark.parametrize("words", [["rp3beta"], ["wrmf", "model.dim=8", "model.l2=1", "model.iterations=3"]])
def test_a_case_scores_as_the_request_of_its_earlier_events_does(sessions, words, tmp_path):
    if words[0] == "wrmf":
        pytest.importorskip("implicit")
    run("train", *words, f"data={sessions}", "refit=false", f"out={tmp_path}/run")
    run("evaluate", f"run={tmp_path}/run", f"out={tmp_path}/scores.json")
    served = load(tmp_path / "run")
    values = []
    for rows in by_session(row for row in ROWS if row["split"] == "test").values():
        history = [{"item_id": row["item_id"], "timestamp": row["timestamp"]} for row in rows]
        for place in range(1, len(rows)):
            listed = [entry["item_id"] for entry in served.recommend_new(history[:place], 50).to_list()]
            values.append(plain_item_metrics(listed, {rows[place]["item_id"]}))
    for found in metrics(tmp_path / "run"), json.loads((tmp_path / "scores.json").read_text()):
        for name in "ndcg", "recall@20", "mrr@20":
            expected = len(values), pytest.approx(fmean(one[name] for one in values), abs=2e-3)
            assert (found["test"][name]["n"], found["test"][name]["mean"]) == expected


def test_no_case_shows_a_trace_of_its_answer_or_of_later_events(tmp_path):
    """Under `repeats=sum`, the stored weight of an item's row adds up its later repeats."""

    def first_cases(later, name):
        events = [("cart", "a"), ("view", "b"), *later]
        visit = [
            {"user_id": "x", "item_id": item, "event": event, "timestamp": 1_800_000_000 + n, "split": "test"}
            for n, (event, item) in enumerate(events)
        ]
        rows = [row | {"event": "view"} for row in ROWS if row["split"] != "test"]
        users = Histories.from_table(cases_of(prepared_from(rows + visit, tmp_path / name, "repeats=sum")))
        history = users.take(np.arange(2)).through("train")
        return history.items.lengths.tolist(), history.weights.tolist(), history.events.tolist()

    repeating = first_cases([("view", "a"), ("view", "b"), ("view", "a")], "repeating")
    assert repeating == first_cases([("view", "c"), ("view", "d"), ("view", "e")], "moving on")
    assert repeating[:2] == ([1, 2], [3, 3, 1])


def test_rows_of_one_moment_are_held_out_together_and_a_long_session_gives_few_cases(tmp_path):
    def row(user, item, time):
        return {"user_id": user, "item_id": item, "timestamp": 1_800_000_000 + time, "split": "test"}

    pages = event_logs.PAGES
    rows = [row for row in ROWS if row["split"] != "test"]
    rows += [row("tied", pages[n], n // 2) for n in range(4)]
    rows += [row("robot", pages[n % 50], n) for n in range(1000)]
    cases = by_session(cases_of(prepared_from(rows, tmp_path)).to_pylist())
    assert [case["splits"] for case in cases["tied"]] == [[0, 0, 2, 2]]
    lengths = [len(case["items"]) for case in cases["robot"]]
    assert len(lengths) == MOST_CASES and lengths[0] < 20 and lengths[-1] == 1000


def test_an_epoch_scores_about_valid_sample_cases(sessions):
    task = task_for("popular", sessions, "valid_sample=40")
    task.model.fit(task.data, seed=0)
    assert 40 <= task.validation()["valid"]["ndcg"]["n"] < 47 < task.evaluate("valid")["ndcg"]["n"]


def test_guests_who_order_once_are_scored_as_unknown_users(tmp_path):
    first_times = {user: rows[0]["timestamp"] for user, rows in by_session(ROWS).items()}
    rows = [row | {"timestamp": first_times[row["user_id"]]} for row in ROWS]
    task = task_for("popular", prepared_from(rows, tmp_path))
    task.model.fit(task.data, seed=0)
    assert not task.targets.event_by_event and task.validation()["valid"]["ndcg"]["n"] == 50


def test_copies_of_a_session_do_not_narrow_the_interval():
    values = np.random.default_rng(0).random(200)
    tally = Tally()
    for part in np.split(np.arange(200), 2):
        tally.add({"ndcg": values[part].repeat(5)}, part.repeat(5))
    assert tally.metrics()["ndcg"]["ci95"] == pytest.approx(ci95(values))
    assert ci95(values) == pytest.approx(1.96 * values.std() / 200**0.5)


def test_the_report_scores_the_same_cases_beside_session_knn(model, tmp_path, refused):
    page, figures = reported(model, tmp_path)
    scores = {name: ndcg for name, ndcg, *_ in figures["headline"]["rows"]}
    assert scores["rp3beta"] == pytest.approx(metrics(model)["test"]["ndcg@10"])
    assert scores["session_knn"]["mean"] > 2 * scores["recent_popular"]["mean"]
    assert "events of 50 sessions" in page.text
    lists = event_logs.write(tmp_path / "lists.parquet", [{"user_id": "s599", "item_id": "pets-page-1"}])
    assert "one after each event" in refused("evaluate", f"run={model}", f"lists={lists}")


def test_an_update_is_judged_on_the_events_of_its_new_sessions(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "run")
    rows = [row for row in LOG if number(row) >= 600]
    pages = np.random.default_rng(0).permutation([row["item_id"] for row in rows]).tolist()
    with pytest.raises(DistRecError):
        load(folder).update([row | {"item_id": page} for row, page in zip(rows, pages, strict=True)])
    load(folder).update(rows)
    update = json.loads((folder / "updates.json").read_text())[-1]
    assert update["served"]["ndcg"]["n"] == len(rows) - 300
    assert update["served"]["ndcg"]["mean"] == pytest.approx(metrics(model)["test"]["ndcg"]["mean"], rel=0.2)
    assert update["validation"]["track_record"] and update["validation"]["new_rows"]["users"] >= 20
