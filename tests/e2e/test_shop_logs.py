"""Generated shop logs with the usual accidents, through training, updates and erasure."""

import shutil

import numpy as np
import pytest

from dist_rec import load
from dist_rec.data.interactions.recency import end_of_log
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests import event_logs
from tests.event_logs import DAY, DURABLES, STAPLES, START
from tests.helpers import SMALL_NEXT, metrics, run, write_csv

ORDERS = event_logs.orders(users=40, days=84)
END = ORDERS[-1]["timestamp"]
YEAR_2100 = 4_102_444_800
MISDATED = {"user_id": "late", "item_id": STAPLES[0], "timestamp": YEAR_2100, "basket_id": "x", "quantity": 1}


def scores(results):
    return {row["item_id"]: row["score"] for row in results.to_list()}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("misdated")
    log = event_logs.write(folder / "log.parquet", [*ORDERS, MISDATED])
    profiles = write_csv(folder / "users.csv", [{"user_id": f"u{n}", "plan": "ab"[n % 2]} for n in range(41)])
    run(
        "train",
        "tafa_next",
        f"data={log}",
        f"profiles={profiles}",
        *SMALL_NEXT,
        "epochs=1",
        f"out={folder}/run",
    )
    return folder / "run"


@pytest.mark.parametrize(
    ("days", "end"),
    [
        ([], -np.inf),
        ([-np.inf, 3, np.nan], 3),
        ([*range(100), 250], 250),
        ([*range(100), 400, 401, 9000], 99),
        ([*range(100), *range(400, 410)], 409),
    ],
)
def test_a_few_times_after_a_long_pause_are_not_the_end_of_a_log(days, end):
    assert end_of_log(np.array(days, float) * DAY) == end * DAY


def test_one_misdated_order_makes_no_one_elses_habits_old(shop):
    assert Bundle.open(Location.of(shop)).signals()["habits"]["now"] == END
    model = load(shop)
    for user, latest in ("u1", END), ("late", YEAR_2100):
        dated = [{"item_id": STAPLES[1], "timestamp": latest + 1}]
        assert scores(model.recommend_new([STAPLES[1]], user=user)) == scores(
            model.recommend_new(dated, user=user)
        )


def test_a_user_with_a_profile_and_no_row_may_complete_a_cart(shop):
    model = load(shop)
    assert scores(model.complete(STAPLES[:1], "u40", unknown="fail")) == scores(model.complete(STAPLES[:1]))


def test_orders_without_times_teach_repeats_by_their_counts_alone(tmp_path):
    rows = [{name: cell for name, cell in row.items() if name != "timestamp"} for row in ORDERS]
    run("prepare", f"data={event_logs.write(tmp_path / 'log.parquet', rows)}", f"out={tmp_path}/data")
    run("train", "tafa_next", f"data={tmp_path}/data", *SMALL_NEXT, "epochs=1", f"out={tmp_path}/run")
    run("train", "personal_top", f"data={tmp_path}/data", "refit=false", f"out={tmp_path}/top")
    ours, theirs = (metrics(tmp_path / name)["test"]["ndcg@10"]["mean"] for name in ("run", "top"))
    assert ours > 1.1 * theirs

    model = load(tmp_path / "run")
    own = [row for row in rows if row["user_id"] == "u1"]
    known = scores(model.recommend("u1"))
    assert set(list(known)[:4]) == set(event_logs.habits("u1"))
    for history in own, own[::-1]:
        assert scores(model.recommend_new(history)) == pytest.approx(known, abs=2e-3)

    dated = [row for row in event_logs.orders(users=40, days=91) if row["timestamp"] > START + 84 * DAY]
    run("update", f"run={tmp_path}/run", f"data={event_logs.write(tmp_path / 'new.parquet', dated)}")
    assert set(scores(load(tmp_path / "run").recommend("u1", 4))) == set(event_logs.habits("u1"))


def test_an_erased_user_leaves_the_votes_the_baskets_and_the_cohorts(shop, tmp_path):
    def sizes():
        bundle = Bundle.open(Location.of(tmp_path / "run"))
        signals = bundle.signals()
        baskets, lifts = map(bundle.stored, ("baskets", "lifts"))
        lines = signals["votes"]["items"], baskets["items"]
        return np.array([*map(len, (*lines, signals["lifts"]["members.values"], lifts["members.values"]))])

    shutil.copytree(shop, tmp_path / "run")
    before = sizes()
    run(
        "update",
        f"run={tmp_path}/run",
        f"remove_users={write_csv(tmp_path / 'ids.csv', [{'user_id': 'u7'}])}",
    )
    lines = sum(row["user_id"] == "u7" and row["quantity"] > 0 for row in ORDERS)
    assert (before - sizes()).tolist() == [lines, lines, 1, 1]


def test_an_update_of_sessions_may_bring_several_new_kinds_of_event(tmp_path):
    rows = [row | {"event": "view"} for row in event_logs.sessions(260)]
    earlier = [row for row in rows if row["timestamp"] < START + 200 * 3600]
    kinds = ["view", "add_to_cart", "purchase"]
    later = [row | {"event": kinds[place % 3]} for place, row in enumerate(rows[len(earlier) :])]
    log = event_logs.write(tmp_path / "log.parquet", earlier)
    run("train", "personal_top", f"data={log}", f"out={tmp_path}/run")
    assert metrics(tmp_path / "run")["targets"]["event_by_event"]
    run("update", f"run={tmp_path}/run", f"data={event_logs.write(tmp_path / 'new.parquet', later)}")
    assert later[0]["item_id"] in scores(load(tmp_path / "run").recommend(later[0]["user_id"]))


def visits(user, *sessions):
    """Return rows with a day for each session, which is given as pairs of an event and an item."""
    return [
        {"user_id": user, "item_id": item, "event": event, "session_id": f"{user}-{day}"}
        | {"timestamp": START + day * DAY + step}
        for day, session in enumerate(sessions)
        for step, (event, item) in enumerate(session)
    ]


def test_an_item_that_left_the_cart_is_listed_again_after_that_session(tmp_path):
    item, other = DURABLES[:2]
    emptied = [("cart", item), ("remove_from_cart", item), ("view", other)]
    later = [("view", other)]
    logs = {
        "just now": visits("just now", emptied),
        "earlier": visits("earlier", emptied, later),
        "returned": visits("returned", [("purchase", item), ("return", item)], emptied, later),
        "disliked": visits("disliked", [("dislike", item)], emptied, later),
    }
    rows = [row | {"split": "train"} for log in logs.values() for row in log]
    for user in logs:
        rows.append(visits(user, [], [], [], [("purchase", item)])[0] | {"split": "valid"})
    newcomer = visits("new", [("view", other)])[0] | {"split": "valid"}
    log = event_logs.write(tmp_path / "log.parquet", [*rows, newcomer])
    run("train", "popular", f"data={log}", "seen=keep", "refit=false", f"out={tmp_path}/scored")
    assert metrics(tmp_path / "scored")["valid"]["ndcg"]["n"] == 2  # the newcomer, and `earlier`

    log = event_logs.write(tmp_path / "earlier.parquet", rows[: -len(logs)])
    run("train", "popular", f"data={log}", "seen=keep", f"out={tmp_path}/served")
    model = load(tmp_path / "served")
    for user, history in logs.items():
        for results in model.recommend(user), model.recommend_new(history):
            assert (item in scores(results)) == (user == "earlier"), user
    assert item not in scores(model.recommend("earlier", seen="hide"))
