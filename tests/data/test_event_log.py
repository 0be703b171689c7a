"""Baskets, sessions, quantities and repeats, in a file, in an update and in a request."""

import random
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest

from dist_rec import fit
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.interactions.prepare.joining import Changes
from dist_rec.data.prepared import Prepared
from dist_rec.recommend.history_rows import as_histories
from dist_rec.storage.storage import Location
from tests import event_logs
from tests.data.test_events import DAY, START, table
from tests.helpers import FIXTURES, run, write_csv


@pytest.fixture
def prepare(tmp_path):
    calls = iter(range(100))

    def call(rows, *words, other_file=()):
        folder = tmp_path / f"in-{next(calls)}"
        folder.mkdir()
        for name, own in ("a.csv", rows), ("b.csv", other_file):
            if own:
                write_csv(folder / name, own)
        run("prepare", f"data={folder}", f"out={folder}-out", "vectors=none", *words)
        return Prepared.open(Location.of(f"{folder}-out"))

    return call


def histories(data):
    return Histories.from_table(pa.concat_tables(data.shards("users").read()))


def named(data, lists):
    return sorted(data.catalogue().ids.take(lists.values).to_pylist())


def training(rows):
    """Every row trains, and another user validates."""
    return [row | {"split": "train"} for row in rows] + [rows[0] | {"user_id": "held", "split": "valid"}]


def slow_orders(users=40, seed=0):
    """Generated orders of three lines, which are entered hours apart and so overlap."""
    rng = random.Random(seed)
    return [
        {"user_id": f"u{user}", "item_id": f"i{item}", "timestamp": time + line * 20_000 + user}
        | {"order_id": f"{user}-{order}"}
        for user in range(users)
        for order, time in enumerate(range(START, START + 150_000, 30_000))
        for line, item in enumerate(rng.sample(range(12), 3))
    ]


def baskets_of(users):
    found = defaultdict(list)
    for row, basket in enumerate(zip(users.items.owners, users.baskets, strict=True)):
        found[basket].append(row)
    return list(found.values())


RETURNS = """
    u partly 1 3 -
    u partly 2 -1 -
    u fully 1 2 -
    u fully 2 -2 -
    u stepwise 1 2 -
    u stepwise 2 -1 -
    u stepwise 3 -1 -
    u again 1 1 -
    u again 2 -1 -
    u again 3 1 -
    u twice 1 1 -
    u twice 2 1 -
    u twice 3 -1 -
    u older 1 -5 -
    u older 2 2 -
    u older 3 -1 -
    u weighed 1 0.1 -
    u weighed 2 0.2 -
    u weighed 3 -0.3 -
    u nothing 1 0 -
    u refund 1 3 purchase
    u refund 2 1 refund
    u unsaid 1 3 purchase
    u unsaid 2 - refund
    u viewed 1 0 view"""


def test_only_a_return_of_all_that_was_bought_is_a_dislike_and_a_quantity_is_no_weight(prepare):
    data = prepare(training(table(RETURNS, "timestamp", "Qty", "event")))
    users = histories(data).through("train")
    assert named(data, users.disliked(None)) == ["fully", "stepwise", "unsaid", "weighed"]
    assert named(data, users.positives) == ["again", "older", "partly", "refund", "twice", "viewed"]
    assert set(users.weights[users.events < 0]) == {1}


def test_a_held_out_return_is_no_dislike_before_its_split(prepare):
    data = prepare(table("u a 1 1 train \n u a 2 -1 valid \n u a 3 1 test", "timestamp", "quantity", "split"))
    assert [named(data, histories(data).disliked(split)) for split in ("valid", "test", None)] == [
        [],
        ["a"],
        [],
    ]


@pytest.mark.parametrize(
    "words",
    [
        "split_by=time",
        "valid_from=2024-01-02 test_from=2024-01-02T12:00",
        "split_by=leave_last_out",
        "split_by=random",
        "columns.timestamp=null",
    ],
)
def test_no_split_cuts_a_basket(prepare, words):
    users = histories(prepare(slow_orders(), *words.split()))
    baskets = baskets_of(users)
    assert set(users.splits) == {0, 1, 2}
    assert all(rows == list(range(rows[0], rows[0] + 3)) for rows in baskets)
    assert all(len(set(users.splits[rows])) == 1 for rows in baskets)
    assert not (np.diff(users.times)[np.diff(users.items.owners) == 0] < 0).any()


def test_leave_last_out_holds_out_the_rows_of_one_time_together_unless_they_are_reviews(prepare):
    rows = [{"user_id": "u", "item_id": item, "timestamp": item // 2} for item in range(8)]
    assert histories(prepare(rows, "split_by=leave_last_out")).splits.tolist() == [0, 0, 0, 0, 1, 1, 2, 2]
    rated = prepare([row | {"rating": 5} for row in rows], "split_by=leave_last_out")
    assert sorted(histories(rated).splits) == [0, 0, 0, 0, 0, 0, 1, 2]


def test_the_numbers_of_baskets_and_sessions(prepare):
    text = (
        "u a - - - \n u b - - - \n u c 1 - s \n u d 1 - s \n u e 2 x s \n u f 3 x s \n u g 4 - t \n u h 5 - -"
    )
    data = prepare(training(table(text, "timestamp", "invoice", "session")))
    users = histories(data).through("train")
    assert users.baskets.tolist() == [0, 1, 2, 2, 3, 3, 4, 5]
    assert users.sessions.tolist() == [0, 1, 2, 2, 2, 2, 3, 4]
    assert users.quantities.tolist() == [1] * 8


def test_earlier_formats_get_baskets_from_their_times_and_list_no_repeats():
    for version in "v1", "v2":
        data = Prepared.open(Location.of(FIXTURES / version / "reviews"))
        users = histories(data)
        same_user = np.diff(users.items.owners) == 0
        assert np.array_equal(np.diff(users.baskets)[same_user], np.diff(users.times)[same_user] != 0)
        assert np.array_equal(users.own_weights, users.weights) and not data.sizes.lists_repeats


def test_a_session_is_the_user_if_there_is_none(prepare, refused, tmp_path):
    rows = [{"session_id": row.pop("user_id")} | row for row in event_logs.sessions(400)]
    data = prepare(rows)
    assert data.sizes.all_users == data.manifest["report"]["sessions"] == 400
    assert data.sizes.anonymous and data.sizes.lists_repeats and data.scorable("valid")
    unique = write_csv(tmp_path / "unique.csv", [row | {"session_id": n} for n, row in enumerate(rows)])
    assert "every row has another value" in refused("prepare", f"data={unique}")


@pytest.mark.parametrize(
    "junk", [lambda n: n % 3, lambda n: n, lambda n: "shop"], ids=["line", "row", "same"]
)
def test_an_id_that_is_no_basket_is_not_read(prepare, refused, tmp_path, junk):
    rows = [
        row | {"timestamp": START + n // 3 * DAY, "order_id": junk(n)} for n, row in enumerate(slow_orders())
    ]
    data = prepare(rows)
    assert any("'order_id' is not read as the basket_id" in note for note in data.manifest["notes"])
    assert data.fingerprint == prepare(rows, "columns.basket_id=null").fingerprint
    source = write_csv(tmp_path / "named.csv", rows)
    assert "cannot be the basket_id" in refused("prepare", f"data={source}", "columns.basket_id=order_id")


def test_an_export_that_is_given_twice_counts_once_and_two_lines_of_an_order_twice(prepare):
    rows = sorted(slow_orders(), key=lambda row: row["timestamp"])
    rows.insert(200, rows[200])
    once = prepare(rows)
    assert once.manifest["report"]["rows kept"] == len(rows)
    assert prepare(rows[:300] + rows[150:]).fingerprint == once.fingerprint
    assert prepare(rows[:205], other_file=rows[195:]).fingerprint == once.fingerprint


def test_repeats_are_listed_where_users_come_back_to_items_and_never_for_reviews(prepare):
    rows = event_logs.orders(60)
    data = prepare(rows)
    assert data.sizes.lists_repeats and not data.sizes.anonymous and 2 < data.sizes.mean_basket < 4
    users = histories(data).through("train", repeats=True)
    is_new = users.times >= np.quantile(users.times, 0.9, method="inverted_cdf")
    pairs = list(zip(users.items.owners, users.items.values, strict=True))
    older = {pair for pair, new in zip(pairs, is_new, strict=True) if not new}
    wanted = {pair for pair, new in zip(pairs, is_new & users.liked, strict=True) if new}
    assert data.sizes.repeat_share == pytest.approx(len(wanted & older) / len(wanted))
    assert prepare([row | {"description": f"a {row['item_id']}"} for row in rows]).sizes.lists_repeats
    assert not prepare([row | {"rating": 5} for row in rows]).sizes.lists_repeats
    assert not prepare([row | {"review": f"take {n}"} for n, row in enumerate(rows)]).sizes.lists_repeats


def test_an_update_continues_a_basket_and_knows_its_rows_with_or_without_their_ids(prepare, tmp_path):
    def add(data, name, rows):
        files = [Location.of(write_csv(tmp_path / f"{name}.csv", rows))]
        return add_rows(data, files, Location.of(tmp_path / name), changes=Changes(validates_anew=True))

    rows = slow_orders(220)
    late = [row for row in rows if row["order_id"].endswith("-4")][1:]
    data = add(prepare([row for row in rows if row not in late]), "late", late + rows[:9])
    users = histories(data)
    assert {len(basket) for basket in baskets_of(users)} == {3} and len(users.liked) == len(rows)
    assert all(len(set(users.splits[basket])) == 1 for basket in baskets_of(users))
    held_out = users.items.where(users.splits == 1)
    assert users.before("valid").contains(held_out.owners, held_out.values).any()
    bare = [{name: cell for name, cell in row.items() if name != "order_id"} for row in rows]
    assert add(data, "bare", bare).manifest["report"]["new rows"] == 0


def test_baskets_and_returns_are_carried_to_a_model_that_is_trained_anew(tmp_path):
    rows = [row | {"quantity": (2, 2, -1, 1)[n % 4]} for n, row in enumerate(slow_orders(10))]
    earlier = [row for n, row in enumerate(rows) if n % 15 < 10]
    model = fit("popular", earlier, out=tmp_path).update(rows, force=True)
    again = fit("popular", earlier, out=tmp_path, epochs=5)
    columns = ["user_id", "items", "liked", "times", "own_times", "basket_keys", "quantities"]
    updated, carried = (
        next(Prepared.open(one._bundle.prepared).shards("users").read(columns)).to_pylist()
        for one in (model, again)
    )
    assert carried == updated and sum(len(user["items"]) for user in carried) == len(rows)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    returns = [
        row | {"timestamp": START + int(row["timestamp"])}
        for row in table(RETURNS, "timestamp", "quantity", "event")
    ]
    rows = [row | {"quantity": "2", "event": ""} for row in slow_orders()] + [
        row | {"order_id": ""} for row in returns
    ]
    folder = tmp_path_factory.mktemp("shop")
    return rows, fit("personal_top", write_csv(folder / "log.csv", rows), out=folder / "run", repeats="sum")


def of_request(model, rows):
    return as_histories(model._saved, model._history_rows(rows)[0])[0]


@pytest.mark.parametrize("user", ["u", "u3"])
def test_a_request_reads_rows_as_a_file_does(shop, user):
    rows, model = shop
    given = of_request(model, [row for row in rows[::-1] if row["user_id"] == user])
    data = Prepared.open(model._bundle.prepared)
    stored = histories(data).take(np.array([data.user_ids().to_pylist().index(user)]))
    for name in "liked", "times", "own_weights", "baskets", "sessions", "quantities":
        assert getattr(given, name).tolist() == getattr(stored, name).tolist()
    assert given.items.values.tolist() == stored.items.values.tolist()
    assert given.disliked(None).values.tolist() == stored.disliked(None).values.tolist()


def test_undated_rows_of_a_request_come_in_the_given_order(shop):
    model = shop[1]
    ids = model._bundle.catalogue.ids
    plain = of_request(model, ["i5", "i1", "i5", "i2"])
    assert ids.take(plain.items.values).to_pylist() == ["i5", "i1", "i5", "i2"]
    assert plain.baskets.tolist() == [0, 1, 2, 3]
    ordered = of_request(model, {"item_id": ["i5", "i1", "i3", "i2"], "basket_id": ["z", None, "z", "a"]})
    assert ids.take(ordered.items.values).to_pylist() == ["i5", "i3", "i1", "i2"]
    assert ordered.baskets.tolist() == [0, 0, 1, 2]


def test_a_visit_that_is_stored_already_is_no_repeat_and_a_return_counts_against_stored_rows(shop):
    rows, model = shop
    own = [row for row in rows if row["user_id"] == "u3"]
    listed = model.recommend("u3", k=5).to_list()
    assert model.recommend_new(own[-6:], user="u3", k=5).to_list() == listed
    item = listed[0]["item_id"]
    bought = 2 * sum(row["item_id"] == item for row in own)
    for quantity, stays in (1 - bought, True), (-bought, False):
        found = model.recommend_new([{"item_id": item, "quantity": quantity}], user="u3", k=30, seen="keep")
        assert (item in [row["item_id"] for row in found.to_list()]) == stays
