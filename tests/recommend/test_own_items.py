"""`seen`, dislikes, `rank` and `explain` on logs with repeats, against plain twins."""

import random
from datetime import UTC, datetime

import pytest

import dist_rec
from dist_rec.core.errors import DistRecError
from dist_rec.recommend import given_items
from dist_rec.recommend.engine import Engine
from tests import event_logs
from tests.helpers import exported_lists, run
from tests.recommend.order_log import ITEMS, NAMES, NEVER_SOLD, ORDERS, OWN, RETURNED, RETURNERS
from tests.serving import server

USERS = RETURNERS[:6]


def ids(results):
    return results.table["item_id"].to_pylist()


def scores(results):
    return {row["item_id"]: row["score"] for row in results.to_list()}


def never_rise(results):
    found = [row["score"] for row in results.to_list() if row["score"] is not None]
    return found == sorted(found, reverse=True)


@pytest.mark.parametrize("name", NAMES)
def test_each_value_of_seen_lists_its_items_and_never_a_returned_one(order_models, name):
    model = order_models[name]
    for user in USERS:
        lists = {seen: model.recommend(user, len(ITEMS), seen=seen) for seen in ("hide", "keep", "only")}
        kept = OWN[user] - RETURNED[user]
        assert set(ids(lists["hide"])) == set(ITEMS) - OWN[user]
        assert set(ids(lists["keep"])) == set(ITEMS) - RETURNED[user]
        assert model.recommend(user, len(ITEMS)) == lists["keep"]
        expected = {item: score for item, score in scores(lists["keep"]).items() if item in kept}
        assert scores(lists["only"]) == pytest.approx(expected, abs=2e-4) and never_rise(lists["only"])
    assert not len(model.recommend("nobody", seen="only"))


def test_auto_hides_a_users_own_items_on_reviews(ranker):
    model = dist_rec.load(ranker, device="cpu")
    assert model.recommend("listener-0007", 96) == model.recommend("listener-0007", 96, seen="hide")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("user", [None, USERS[0]])
def test_a_dislike_in_a_request_holds_too_even_of_an_item_without_rows(order_models, name, user):
    bought = [event_logs.STAPLES[0], NEVER_SOLD[0]]
    disliked = [min(OWN[USERS[0]] - RETURNED[USERS[0]]), NEVER_SOLD[1]]
    history = [{"item_id": item, "event": "purchase"} for item in bought]
    history += [{"item_id": item, "event": "dislike"} for item in disliked]
    own = {*bought, *OWN[user]} - {*disliked, *RETURNED[user]}
    model = order_models[name]
    assert set(ids(model.recommend_new(history, len(ITEMS), user=user, seen="only"))) == own
    listed = set(ids(model.recommend_new(history, len(ITEMS), user=user)))
    assert listed == set(ITEMS) - {*disliked, *RETURNED[user]}
    assert set(ids(model.rank(user, [*disliked, *bought], history=history))[2:]) == set(disliked)


def test_a_return_in_an_update_holds_until_the_item_is_bought_again(tmp_path):
    user = USERS[0]
    item = min(OWN[user] & set(event_logs.STAPLES))
    row = {"user_id": user, "item_id": item, "basket_id": "late", "timestamp": ORDERS[-1]["timestamp"] + 60}
    model = dist_rec.fit("popular", ORDERS, out=tmp_path / "run", device="cpu")
    model = model.update([row | {"quantity": -999}])
    assert not any(item in ids(model.recommend(user, 999, seen=seen)) for seen in ("auto", "keep", "only"))
    model = model.update([row | {"quantity": 1, "basket_id": "later", "timestamp": row["timestamp"] + 60}])
    assert item in ids(model.recommend(user, 999, seen="only"))


def test_only_means_what_was_bought_where_purchases_are_the_target(tmp_path):
    rows = event_logs.funnel(users=60)
    model = dist_rec.fit("popular", rows, out=tmp_path / "run", device="cpu", target="purchase")
    for user in "u1", "u2", "u3":
        bought = {row["item_id"] for row in rows if (row["user_id"], row["event"]) == (user, "purchase")}
        assert set(ids(model.recommend(user, 99, seen="only"))) == bought
    assert ids(model.recommend_new([rows[0]["item_id"]], seen="only")) == [rows[0]["item_id"]]


@pytest.mark.parametrize("name", NAMES)
def test_only_and_rank_follow_the_other_rules_without_a_search(order_models, name, monkeypatch):
    model = order_models[name]
    rng = random.Random(0)
    cases = []
    for user in USERS:
        rules = {
            "where": {"aisle": rng.sample(event_logs.AISLES, 5)},
            "max_per": {"aisle": rng.randint(2, 9)},
            "deny": rng.sample(sorted(OWN[user]), 2),
            # A search orders the other models' new items by their catalogue entries.
            "new_share": rng.choice([0, 0.5]) if name == "tafa_next" else 0,
        }
        kept = sorted(OWN[user] - RETURNED[user])
        cases.append((user, kept, rules, ids(model.recommend(user, 6, allow=kept, seen="keep", **rules))))
    monkeypatch.setattr(Engine, "_lists", None)
    for user, kept, rules, expected in cases:
        assert ids(model.recommend(user, 6, seen="only", **rules)) == expected
        assert ids(model.rank(user, kept, 6, **rules)) == expected


@pytest.mark.parametrize("name", NAMES)
def test_rank_returns_every_item_with_the_disliked_and_then_the_unknown_last(order_models, name):
    model = order_models[name]
    for user in *USERS, "nobody":
        given = ["what", *random.Random(user).sample(ITEMS, 150), *RETURNED[user], *OWN[user], "else"]
        ranked = model.rank(user, given, show="aisle")
        assert sorted(ids(ranked)) == sorted(set(given)) and never_rise(ranked)
        assert ranked.table["rank"].to_pylist() == list(range(1, len(ranked) + 1))
        assert ranked.unknown == [user] * (user == "nobody") + ["what", "else"]
        last = {"user_id": user, "item_id": "else", "rank": len(ranked), "score": None, "aisle": None}
        assert ranked.to_list()[-1] == last
        others = len(ranked) - len(RETURNED[user]) - 2
        assert set(ids(ranked)[others:-2]) == RETURNED[user]
        served = scores(model.recommend(user, len(ITEMS), seen="keep"))
        sold = {row["item_id"] for row in ORDERS}.intersection(ids(ranked)[:others])
        assert {item: scores(ranked)[item] for item in sold} == pytest.approx(
            {item: served[item] for item in sold}, abs=2e-4
        )


@pytest.mark.parametrize("name", ["rp3beta", "tafa_next"])
def test_many_users_are_ranked_as_each_is_alone(order_models, name, monkeypatch):
    model = order_models[name]
    lists = {user: [*OWN[user], f"unknown to {user}"] for user in (*USERS, "nobody")}
    alone = [row for user, items in lists.items() for row in model.rank(user, items).to_list()]
    monkeypatch.setattr(given_items, "_BLOCK_PAIRS", 20)
    together = model.rank(list(lists), lists).to_list()
    assert together == [row | {"score": pytest.approx(row["score"], abs=2e-4)} for row in alone]
    assert len(model.rank(USERS, ITEMS[:5])) == 5 * len(USERS)
    assert not len(model.rank(USERS, [])) and not len(model.rank([], ITEMS))


def test_only_a_rule_or_k_leaves_out_an_item_of_rank(order_models):
    model = order_models["rp3beta"]
    user = USERS[0]
    own = min(OWN[user] - RETURNED[user])
    other = min(set(event_logs.STAPLES) - OWN[user])
    given = ["x", "y", own, other]

    def listed(**keys):
        return set(ids(model.rank(user, given, **keys)))

    assert listed(seen="hide") == {"x", "y", other} and listed(seen="only") == {own}
    assert listed(k=3) == {"x", own, other} and len(listed(k=1)) == 1
    assert listed(deny=["x", own]) == {"y", other} and listed(allow=["x", own]) == {"x", own}
    assert listed(where={"aisle": event_logs.AISLES}) == {own, other}
    with pytest.raises(DistRecError, match="2 items are unknown"):
        listed(unknown="fail")
    with pytest.raises(DistRecError, match="goes with one user"):
        model.rank(USERS, given, history=[own])


def test_rank_takes_a_removed_item_for_unknown(tmp_path):
    gone, kept = event_logs.STAPLES[:2]
    model = dist_rec.fit("popular", ORDERS, out=tmp_path / "run", device="cpu").update(remove_items=[gone])
    ranked = model.rank(USERS[0], [gone, kept])
    assert ids(ranked) == [kept, gone] and ranked.unknown == [gone]


@pytest.mark.parametrize(("seen", "index"), [("auto", "auto"), ("only", "ivf"), ("hide", "faiss")])
def test_an_export_takes_seen_as_python_does(order_models, tmp_path, seen, index):
    model = order_models["wrmf"]
    out = tmp_path / "top.parquet"
    run("export", f"run={model.path}", f"seen={seen}", f"index={index}", "k=8", f"out={out}", "device=cpu")
    exported = exported_lists(out)
    assert all(exported[user] == ids(model.recommend(user, 8, seen=seen)) for user in USERS)


@pytest.mark.parametrize("name", NAMES)
def test_a_repeat_is_explained_by_the_users_own_orders(order_models, name):
    model = order_models[name]
    user = USERS[0]
    rows = [row for row in ORDERS if row["user_id"] == user]
    staple = min(event_logs.habits(user))
    times = [row["timestamp"] for row in rows if row["item_id"] == staple]
    last = datetime.fromtimestamp(times[-1], UTC)
    second_line = next(row for row in rows if row["item_id"] == staple)
    for asker in user, [*rows, second_line]:
        explained = model.explain(asker, staple)
        assert explained.earlier == [("purchase", len(times), last)]
        assert explained.repeat == f"bought {len(times)} times, last on {last:%Y-%m-%d}"
        assert sorted(driver.item_id for driver in explained.drivers) == sorted(OWN[user])
        assert explained.repeat in explained.to_html()
    if name != "wrmf":  # it solves for the user anew
        assert model.explain(user, staple).score == pytest.approx(
            scores(model.rank(user, staple))[staple], abs=2e-4
        )
    returned = model.explain(user, min(RETURNED[user]))
    assert [event[:2] for event in returned.earlier] == [("return", 1), ("purchase", 1)]
    assert model.explain(user, min(set(event_logs.STAPLES) - OWN[user])).repeat is None


def test_the_server_ranks_and_takes_seen_as_python_does(order_models):
    model = order_models["tafa_next"]
    user = USERS[0]
    given = ["what", *sorted(OWN[user]), *NEVER_SOLD]
    with server(model.path) as client:
        answer = client.post("/v1/rank", json={"user_id": user, "items": given, "show": "aisle"}).json()
        assert answer["items"] == model.rank(user, given, show="aisle").to_list()
        assert answer["unknown"] == ["what"]
        history = [{"item_id": given[1], "event": "dislike"}, {"item_id": given[2]}]
        answer = client.post("/v1/rank", json={"history": history, "items": given}).json()
        assert answer["items"] == model.rank(None, given, history=history).to_list()
        answer = client.post("/v1/recommend", json={"user_id": user, "seen": "only"}).json()
        assert answer["items"] == model.recommend(user, seen="only").to_list()
        answer = client.post("/v1/explain", json={"user": user, "item": given[1]}).json()
        assert answer["repeat"] == model.explain(user, given[1]).repeat and answer["earlier"][0]["times"]
        assert client.post("/v1/rank", json={"items": given}).status_code == 422
