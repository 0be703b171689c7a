"""`audience` and `export what=audience`, against a plain twin."""

import math
from collections import defaultdict

import numpy as np
import pytest

import dist_rec
from dist_rec.api import audiences as api_audiences
from dist_rec.commands.export import audiences as export_audiences
from dist_rec.commands.export import job
from dist_rec.core.errors import DistRecError
from dist_rec.recommend import audience
from tests import event_logs
from tests.helpers import exported_lists, run
from tests.recommend.order_log import EVERYONE, ITEMS, NEVER_SOLD, ORDERS, OWN, RETURNED, RETURNERS

ASKED = sorted({*event_logs.STAPLES[::12], *(min(RETURNED[user]) for user in RETURNERS[:3])})


def by_item(results):
    lists = defaultdict(dict)
    for row in results.to_list():
        lists[row["item_id"]][row["user_id"]] = row["score"]
    return lists


def plain_activity(user):
    times = np.array([row["timestamp"] for row in ORDERS])
    own = [row["timestamp"] for row in ORDERS if row["user_id"] == user and row["quantity"] > 0]
    return sum(0.25 ** (times > time).mean() for time in own)


def plain_scores(model, user):
    """Return the user's score for each asked item: the log of its share of their list, times activity."""
    weight = math.exp if model.name == "tafa_next" else lambda score: max(score, 0)
    sold = [item for item in ITEMS if model.name == "tafa_next" or item not in event_logs.PAGES]
    total = sum(weight(row["score"]) for row in model.recommend(user, 100, allow=sold).to_list())
    activity = plain_activity(user)
    return {
        row["item_id"]: math.log(max(weight(row["score"]) / total, 1e-9) * activity)
        for row in model.rank(user, ASKED).to_list()
    }


@pytest.mark.parametrize("name", ["personal_top", "wrmf", "tafa_next"])
def test_an_audience_equals_a_plain_twin_under_each_value_of_seen(order_models, name, monkeypatch):
    monkeypatch.setattr(audience, "_BLOCK_PAIRS", 40)
    monkeypatch.setattr(audience, "_MOST_SHORTLISTED", 1000)
    model = order_models[name]
    plain = {user: plain_scores(model, user) for user in EVERYONE}
    for seen in "auto", "hide", "only":
        found = by_item(model.audience(ASKED, len(EVERYONE), seen=seen))
        for item in ASKED:
            owners = {user for user in EVERYONE if item in OWN[user]}
            eligible = {"auto": set(EVERYONE), "hide": set(EVERYONE) - owners, "only": owners}[seen]
            expected = {user: plain[user][item] for user in eligible if item not in RETURNED[user]}
            assert found[item] == pytest.approx(expected, abs=0.01)
            assert list(found[item].values()) == sorted(found[item].values(), reverse=True)
    if name != "tafa_next":  # whose second stage is given a shortlist
        longer = by_item(model.audience(ASKED, len(EVERYONE)))
        assert {item: list(users) for item, users in by_item(model.audience(ASKED, 3)).items()} == {
            item: list(users)[:3] for item, users in longer.items()
        }


def test_a_shortlist_holds_every_earlier_buyer(order_models):
    model = order_models["tafa_next"]
    buyers = by_item(model.audience(ASKED, 2, seen="only"))
    for item, users in by_item(model.audience(ASKED, 2)).items():
        assert len(users) == 2 and max(users.values()) >= max(buyers[item].values(), default=-99) - 1e-3


def test_the_rules_choose_the_users_and_the_items(order_models):
    model = order_models["personal_top"]
    item = event_logs.STAPLES[0]
    first, second, third = by_item(model.audience(item, 3))[item]
    found = model.audience(
        [item, "nothing", event_logs.STAPLES[-1]],
        users=[third, second, first, "nobody"],
        exclude={first: [item]},
        where={"aisle": "bakery"},
        show="aisle",
    )
    assert found.table.drop_columns("score").to_pylist() == [
        {"item_id": item, "user_id": user, "rank": rank, "aisle": "bakery"}
        for rank, user in enumerate([second, third], 1)
    ]
    assert found.unknown == ["nothing", "nobody"]
    assert not len(model.audience([])) and not len(model.audience(item, users=[]))
    with pytest.raises(DistRecError, match="1 items are unknown"):
        model.audience("nothing", unknown="fail")


def test_an_item_without_a_score_gets_the_most_active_users(order_models):
    found = by_item(order_models["personal_top"].audience(NEVER_SOLD[0], 1))
    assert list(found[NEVER_SOLD[0]]) == [max(EVERYONE, key=plain_activity)]


@pytest.mark.parametrize(("name", "seen"), [("rp3beta", "auto"), ("tafa_next", "auto"), ("wrmf", "only")])
def test_an_export_in_parts_gives_the_audiences_of_python(order_models, name, seen, tmp_path, monkeypatch):
    for module in audience, api_audiences, export_audiences:
        monkeypatch.setattr(module, "BLOCK_USERS", 16)
    monkeypatch.setattr(export_audiences, "_MOST_USER_PARTS", 3)
    monkeypatch.setattr(job, "PART_LISTS", 4)
    model = dist_rec.load(order_models[name].path, device="cpu")
    items = [*ASKED, NEVER_SOLD[0]]
    first = next(iter(by_item(model.audience(ASKED[0], seen=seen))[ASKED[0]]))
    (tmp_path / "allow.csv").write_text("\n".join(["item_id", *items]))
    (tmp_path / "users.csv").write_text("\n".join(["user_id", "nobody", first, *EVERYONE[5:]]))
    (tmp_path / "exclude.csv").write_text(f"user_id,item_id\n{first},{ASKED[0]}")
    files = [f"{key}={tmp_path / key}.csv" for key in ("allow", "users", "exclude")]
    out = tmp_path / "audience.parquet"
    run(
        "export",
        f"run={model.path}",
        "what=audience",
        *files,
        "k=5",
        f"seen={seen}",
        f"out={out}",
        "device=cpu",
    )
    expected = model.audience(items, 5, users=[first, *EVERYONE[5:]], exclude={first: ASKED[0]}, seen=seen)
    exported = exported_lists(out, "item_id", "user_id")
    assert exported == {item: list(users) for item, users in by_item(expected).items()}
    assert first not in exported[ASKED[0]]


def test_an_export_for_a_split_reads_none_of_its_rows(tmp_path):
    rows = [
        {
            "user_id": user,
            "item_id": item,
            "timestamp": event_logs.START + day * event_logs.DAY,
            "split": split,
        }
        for user, item, days, split in [
            ("007", "a", range(3), "train"),
            ("7.5", "a", [1], "train"),
            ("7.5", "b", [4], "valid"),
            ("7.5", "a", range(5, 20), "test"),
            ("late", "a", range(5, 20), "test"),
        ]
        for day in days
    ]
    model = dist_rec.fit("personal_top", rows, out=tmp_path / "run", device="cpu")
    out = tmp_path / "audience.parquet"
    run("export", f"run={model.path}", "what=audience", "split=test", "seen=keep", f"out={out}", "device=cpu")
    assert exported_lists(out, "item_id", "user_id")["a"] == ["007", "7.5"]


def test_keys_that_mean_nothing_for_an_audience_are_refused(order_models, refused):
    words = "export", f"run={order_models['popular'].path}", "what=audience"
    assert "max_per does not go with" in refused(*words, "max_per.aisle=1")
    assert "unknown=popular" in refused(*words, "unknown=popular")
