"""What a row means: the same in a file, in an update and in a history."""

import random
from collections import defaultdict
from dataclasses import asdict
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from dist_rec import fit
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions import event_names
from dist_rec.data.interactions.events import click_label, event_weights
from dist_rec.data.interactions.histories import SPLITS
from dist_rec.recommend.history_rows import encode_histories
from dist_rec.recommend.query import Query
from dist_rec.recommend.row_meanings import RowMeanings
from tests.data.test_events import DATES, DAY, START, signed, split_of, table
from tests.helpers import run, write_csv

# One item's rows in the order of time, as `event`, `event*weight` or a rating, and the weight that results.
STORIES = {
    "refunded": -1,
    "purchase Order_Cancelled view": -1,
    "subscribe unsubscribe": -1,
    "unsubscribed subscribed": 3,
    "view report_spam view": -1,
    "return*-2": -2,
    "purchase purchase*-1": -5,
    "purchase refund purchase": 5,
    "5 returned": -1,
    "2 purchase": -1,
    "view add_to_cart remove_from_cart": -1,
    "Product_Added*4 Checkout_Started Product_Removed": -1,
    "cart remove_from_cart view": 1,
    "cart remove_from_cart cart": 3,
    "cart remove_from_cart purchase": 5,
    "purchase cart remove_from_cart*9": 5,
    "favorite cart remove_from_cart": 3,
    "add_to_wishlist cart remove_from_wishlist": 3,
    "like unlike": -1,
    "view view_item_list": 1,
    "view purchase*0": 1,
}


def rows_of(user, steps=slice(None)):
    return [
        {
            "user_id": user,
            "item_id": story,
            "timestamp": START + place,
            "rating": int(name) if name.isdigit() else None,
            "event": None if name.isdigit() else name,
            "weight": float(weight) if weight else None,
        }
        for story in STORIES
        for place, step in list(enumerate(story.split()))[steps]
        for name, _, weight in [step.partition("*")]
    ]


def by_item(model, rows):
    ids = model._bundle.ids("items").take(rows.items.values).to_pylist()
    return dict(zip(ids, np.where(rows.liked, rows.weights, -rows.weights), strict=True))


def stored(model, user):
    return model._engine.users.histories(np.array([model._users.one(user)]))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The user `whole` has every row, and `begun` has each item's first row."""
    rows = [row | {"split": "train"} for row in rows_of("whole") + rows_of("begun", slice(1))]
    rows += [rows[0] | {"user_id": "held", "event": "view", "split": "valid"}]
    return fit("popular", rows, out=tmp_path_factory.mktemp("meaning"), refit=False)


def test_in_a_file(model):
    assert by_item(model, stored(model, "whole")) == STORIES


def test_in_a_history_and_in_a_visit(model):
    new = Query(history=model._history_rows(rows_of("new")[::-1])[0])
    visit = Query(model._users.one("begun"), model._history_rows(rows_of("begun", slice(1, None)))[0])
    users, _ = encode_histories(model._saved, model._engine._askers([new, visit]))
    assert [by_item(model, users.histories(np.array([row]))) for row in range(2)] == [STORIES] * 2


def random_histories(count):
    """They have repeats, returns, blank cells, an unknown item, and the times of stored rows."""
    rng = random.Random(0)
    cells = {
        "timestamp": [START, START + 1, (START + 50) * 1000, START + 0.5, float("nan")],
        "rating": [1, 4.5, float("nan")],
        "event": ["view", "purchase", "refund", "cart", "remove_from_cart", "impression", " "],
        "weight": [0, 2, -1.5],
        "quantity": [0, 1, 3, -1],
        "basket_id": ["a", "b", ""],
    }
    for _ in range(count):
        columns = rng.sample(sorted(cells), rng.randrange(len(cells)))
        yield [
            {"item_id": rng.choice([*list(STORIES)[:4], "gone"])}
            | {name: rng.choice([*cells[name], None]) for name in columns}
            for _ in range(rng.randrange(1, 8))
        ]


def test_dicts_mean_what_a_table_does_whatever_rows_came_before(model, monkeypatch):
    remembering = model._row_meanings
    monkeypatch.setattr("dist_rec.recommend.row_meanings._MOST_KINDS", 20)
    for history in random_histories(100):
        monkeypatch.setattr(model, "_row_meanings", RowMeanings(model._bundle.data))
        plain, unknown = model._history_rows(pa.Table.from_pylist(history))
        monkeypatch.setattr(model, "_row_meanings", remembering)
        np.testing.assert_equal(model._history_rows(history), (plain, unknown))


@pytest.mark.parametrize("reads_repeats", [False, True])
def test_histories_that_are_encoded_together_are_what_each_is_alone(model, monkeypatch, reads_repeats):
    monkeypatch.setattr(type(model._saved.model), "reads_repeats", reads_repeats)
    users = [model._users.one("whole"), None, model._users.one("begun")] * 20
    histories = (model._history_rows(history)[0] for history in random_histories(len(users)))
    askers = model._engine._askers(list(map(Query, users, histories)))
    together, numbers = encode_histories(model._saved, askers)
    for row, number in enumerate(numbers):
        alone, _ = encode_histories(model._saved, [askers[number]])
        np.testing.assert_equal(asdict(together.stored.take(np.array([row]))), asdict(alone.stored))


def test_in_an_update(model):
    updated = model.update(rows_of("begun", slice(1, None)) + rows_of("new"))
    assert by_item(updated, stored(updated, "begun")) == by_item(updated, stored(updated, "new")) == STORIES


def test_an_unknown_event_stops_with_a_key_that_settles_it(model, refused, tmp_path):
    rows = table("u a view \n u b Zap! \n u c 4 \n u - no_item", "event")
    data = f"data={write_csv(tmp_path / 'log.csv', rows)}"
    key = refused("prepare", data).split("'")[1]
    assert key == "events={4:WEIGHT,Zap!:WEIGHT}"
    run("prepare", data, key.replace("WEIGHT", "-2"), f"out={tmp_path / 'out'}")
    assert signed(tmp_path / "out") == {("u", "a"): 1, ("u", "b"): -2, ("u", "c"): -2}
    history = [{"user_id": "whole", "item_id": "refunded", "event": "zap", "timestamp": START + 9}]
    for call in model.recommend_new, partial(model.explain, item="refunded"), model.update:
        with pytest.raises(DistRecError, match=r"events=\{zap:WEIGHT\}"):
            call(history)


def test_a_history_out_of_ten_is_refused_by_a_model_of_five_stars(model):
    history = {"item_id": ["refunded", "like unlike"]}
    with pytest.raises(DistRecError, match="the rating 9 is on another scale"):
        model.recommend_new(history | {"rating": [4, 9]})
    for ratings in [4, 5], [True, False]:
        assert len(model.recommend_new(history | {"rating": ratings}))


def test_without_times_an_update_that_empties_a_cart_leaves_a_like(tmp_path):
    rows = table("u a like \n u b cart \n v a view \n v b view", "event")
    model = fit("popular", rows, out=tmp_path).update(table("u a remove_cart \n u b remove_cart", "event"))
    assert by_item(model, stored(model, "u")) == {"a": 3, "b": -1}


def test_over_http(model):
    with pytest.importorskip("tests.serving").server(model.path) as client:
        answers = [
            client.post("/v1/recommend", json={"history": [{"item_id": "refunded", "event": event}]})
            for event in ("Order Refunded", "zap")
        ]
    assert [answer.status_code for answer in answers] == [200, 400] and "zap:WEIGHT" in answers[1].text


def test_too_many_kinds_of_event_are_not_all_likes(refused, tmp_path):
    rows = [{"user_id": "u", "item_id": n, "event": f"refund {n}"} for n in range(1001)]
    assert "columns.event=null" in refused("prepare", f"data={write_csv(tmp_path / 'log.csv', rows)}")


def test_a_feeds_rows_mean_the_same():
    rows = [("click", None), (None, None), ("reported", 2), ("return", -2), ("impression", 1), ("view", 0)]
    assert [click_label(*row) for row in rows] == [1, 1, 0, 0, None, None]
    with pytest.raises(DistRecError, match="zap"):
        click_label("zap", None)


@pytest.mark.parametrize(
    ("weight", "names"),
    [
        (5, "Order Completed, purchased, orders, bought, ORDER_PLACED"),
        (3, "Wishlist Product Added to Cart, begin_checkout, added to cart, add_payment_info, favourited"),
        (2, "Product Added to Wishlist, Product Shared, saved"),
        (1, "Product Viewed, view_item, select_item, page_view, Product Clicked, view_cart, played"),
        (0, "Product List Viewed, view_promotion, Products Searched, impressions"),
        (-1, "Order Refunded, canceled, cancelled, Product Removed from Wishlist, blocked, thumbs-down"),
    ],
)
def test_common_names_are_known(weight, names):
    assert set(event_weights(names.split(","), {}, "").values()) == {weight}


def test_no_spelling_has_two_meanings():
    for usual, names in event_names._NAMES.items():
        spellings = set().union(*map(event_names._spellings, names.split()))
        assert {event_names.USUAL[spelling] for spelling in spellings} == {usual}


def plain_weight(rows):
    """A user's rows of one item, replayed in the order of time."""
    bought = returned = carted = viewed = False
    for event in (row["event"] for row in sorted(rows, key=lambda row: row["timestamp"])):
        if event in ("purchase", "refund"):
            bought = event == "purchase"
            returned = not bought
        elif event == "view":
            viewed = True
        else:
            carted = event == "cart"
            viewed = viewed and carted
    return -1 if returned else 5 if bought else 3 if carted else 1 if viewed else -1


@pytest.mark.parametrize("rule", ["strongest", "keep"])
def test_each_split_reads_carts_and_returns_as_they_stood_at_its_end(tmp_path, rule):
    rng = random.Random(0)
    events = rng.choices(["view", "cart", "remove_from_cart", "purchase", "refund"], [4, 4, 4, 1, 1], k=900)
    times = rng.sample(range(START + 15 * DAY, START + 30 * DAY, 600), len(events))
    log = [
        {"user_id": f"u{rng.randrange(8)}", "item_id": f"i{rng.randrange(25)}", "event": e, "timestamp": time}
        for e, time in zip(events, times, strict=True)
    ]
    out = tmp_path / "out"
    run("prepare", f"data={write_csv(tmp_path / 'log.csv', log)}", f"out={out}", f"repeats={rule}", *DATES)
    for split, code in SPLITS.items():
        by_pair = defaultdict(list)
        for row in log:
            if split_of(row) <= code:
                by_pair[row["user_id"], row["item_id"]].append(row)
        assert signed(out, split) == {pair: plain_weight(rows) for pair, rows in by_pair.items()}


def test_a_row_too_long_to_read_is_never_dropped(refused, tmp_path):
    source = tmp_path / "log.csv"
    source.write_text(f"user_id,item_id,note\nu,a,\nu,b,{'x' * 34_000_000}\n\n")
    assert "line 3: a row is longer than" in refused("prepare", f"data={source}")
    source.unlink()
