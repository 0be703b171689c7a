"""Which of a user's rows a query reads, when it is scored and when it is served."""

import json

import pytest

from dist_rec import load
from tests.helpers import exported_lists, metrics, run, write_csv

ITEMS = 60


def walk(user):
    """Generated: every user steps round one ring of items, so the last item gives the next away."""
    return [f"i{(user + step) % ITEMS}" for step in range(4)]


ROWS = [
    {"user_id": f"u{user}", "item_id": item, "timestamp": 1_700_000_000 + step}
    for user in range(ITEMS)
    for step, item in enumerate(walk(user))
]
MODELS = {"rp3beta": [], "tafa_rank": ["model.dim=16", "epochs=2", "device=cpu"]}  # by history; by vectors


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    data = write_csv(tmp_path_factory.mktemp("walks") / "rows.csv", ROWS)

    def call(name, split_by):
        out = data.parent / f"{name}_{split_by}"
        if not out.exists():
            run(
                "train",
                name,
                f"data={data}",
                f"split_by={split_by}",
                f"out={out}",
                "refit=false",
                *MODELS[name],
            )
        return out

    return call


def scores(results):
    return {row["item_id"]: row["score"] for row in results.to_list()}


def test_leave_last_out_predicts_one_step_ahead(train, tmp_path):
    """Training sees two steps of each walk, so a score reaches only an item's neighbours on the ring."""
    model = train("rp3beta", "leave_last_out")
    run("evaluate", f"run={model}", f"out={tmp_path / 'test.json'}")
    for found in metrics(model)["test"], json.loads((tmp_path / "test.json").read_text())["test"]:
        assert (found["recall@5"]["mean"], found["recall@5"]["n"]) == (1, ITEMS)
    two_ahead = load(model).recommend_new(walk(7)[:2], k=ITEMS)
    assert scores(two_ahead)[walk(7)[3]] == 0


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("split, rows", [("valid", 2), ("test", 3)])
def test_a_scored_query_reads_the_rows_before_its_split_and_no_others(train, tmp_path, name, split, rows):
    model, top = train(name, "leave_last_out"), tmp_path / "top.jsonl"
    run("export", f"run={model}", f"split={split}", f"k={ITEMS}", f"out={top}")
    listed = [row for row in map(json.loads, top.read_text().splitlines()) if row["user_id"] == "u7"]
    expected = scores(load(model).recommend_new(walk(7)[:rows], k=ITEMS))
    assert {row["item_id"]: row["score"] for row in listed} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("split_by", ["leave_last_out", "random"])
def test_a_served_user_is_read_with_all_their_rows(train, tmp_path, name, split_by):
    model = load(folder := train(name, split_by))
    run("export", f"run={folder}", "k=1", f"out={tmp_path / 'top.parquet'}")
    exported = exported_lists(tmp_path / "top.parquet")
    for user in range(0, ITEMS, 7):
        expected = scores(model.recommend_new(walk(user), k=ITEMS))
        assert scores(model.recommend(f"u{user}", k=ITEMS)) == pytest.approx(expected, abs=1e-5)
        assert expected[exported[f"u{user}"][0]] == pytest.approx(max(expected.values()), abs=1e-5)
