"""Logs whose headers alone would mislead: the cells decide, or the command stops with keys that work."""

import random
import re
import shlex

import pytest

import dist_rec
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.event_names import USUAL
from dist_rec.data.interactions.events import event_key
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.headers import naming
from dist_rec.storage.storage import Location
from tests.helpers import manifest, prepared_rows, prepared_users, run, write_csv

START = 1_700_000_000


def log(count=60, **columns):
    """Generated rows of 12 users and 10 items. A column is a list that repeats, or a function of the row."""
    rows = [
        {
            "user_id": f"u{n % 12}",
            "item_id": f"i{(n % 12 + 3 * (n // 12)) % 10}",
            "timestamp": START + 999 * n,
        }
        for n in range(count)
    ]
    for n, row in enumerate(rows):
        for header, cells in columns.items():
            if cells is None:
                del row[header]
            else:
                row[header] = cells(n) if callable(cells) else cells[n % len(cells)]
    return rows


@pytest.fixture
def prepare(tmp_path):
    def call(rows, *keys):
        source = write_csv(tmp_path / "log.csv", rows) if isinstance(rows, list) else rows
        run("prepare", f"data={source}", f"out={tmp_path / 'out'}", "vectors=none", *keys)
        return tmp_path / "out"

    return call


@pytest.fixture
def stops(tmp_path, refused):
    return lambda rows: refused("prepare", f"data={write_csv(tmp_path / 'log.csv', rows)}", "vectors=none")


@pytest.fixture
def update(tmp_path):
    def call(folder, rows):
        file = Location.of(write_csv(tmp_path / "new.csv", rows))
        add_rows(Prepared.open(Location.of(folder)), [file], Location.of(tmp_path / "next"))
        return tmp_path / "next"

    return call


def advised(message):
    """The keys that a message gives, as a shell would pass them on."""
    return [shlex.split(key)[0] for key in re.findall(r"'[\w.]+=[^']+'|[\w.]+=[\w-]+", message)]


def ids(folder, column):
    return {row[column] for row in prepared_rows(folder)}


@pytest.mark.parametrize(
    "columns",
    [
        {"item_id": lambda n: 5000 + n},
        {"item_id": lambda n: 10 * (n % 3 + 1), "order_id": lambda n: n // 3, "user_id": lambda n: n // 6},
    ],
    ids=["running", "within orders"],
)
def test_an_item_id_that_numbers_lines_stops_with_the_other_header(stops, prepare, columns):
    rows = log(**columns, **{"Stock Code": lambda n: f"s{n % 7}"})
    keys = advised(stops(rows))
    assert keys == ["columns.item_id=Stock Code", "columns.item_id=item_id"]
    assert ids(prepare(rows, keys[0]), "item_id") == {f"s{n}" for n in range(7)}
    assert ids(prepare(rows, keys[1]), "item_id") == {str(row["item_id"]) for row in rows}


@pytest.mark.parametrize(
    ("header", "cells", "is_event"),
    [
        ("type", ["clicks", "carts", "orders"], True),
        ("FeedbackType", ["read", "star", "dislike"], True),
        ("what", ["Product Viewed", "Order Refunded"], True),
        ("Order Status", ["Delivered", "Shipped", "Cancelled"], True),
        ("type", ["watch", "ring", "necklace"], False),
        ("source", ["search", "cart"], False),
        ("account_status", ["active", "cancelled"], False),
        ("product_type", ["watch"], False),
        ("state", ["CA", "NY"], False),
        ("Action", [0, 1], False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_known_names_are_the_event_under_any_header(prepare, header, cells, is_event):
    assert manifest(prepare(log(**{header: cells})))["headers"].get("event") == (
        [header] if is_event else None
    )


def test_the_choice_does_not_depend_on_which_file_comes_first(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("dist_rec.data.read.files._GROUP_BYTES", 1)
    rows = log(what=lambda n: "view" if n < 30 else "dislike")
    (tmp_path / "rows").mkdir()
    for name, part in zip("ab", (rows[:30], rows[30:]), strict=True):
        write_csv(tmp_path / "rows" / f"{name}.csv", part)
    assert sum(row["liked"] for row in prepared_rows(prepare(tmp_path / "rows"))) == 30


def test_a_type_that_has_refunds_is_not_passed_over_for_its_unknown_names(stops):
    assert "events={regular:WEIGHT}" in stops(log(line_type=["regular", "regular", "refund"]))


def test_a_cancelled_order_takes_back_no_other_order(prepare):
    rows = log(status=["paid"])
    later = {"timestamp": START + 10**6, "status": "Cancelled"}
    rows += [rows[0] | later, rows[1] | later | {"item_id": "never-bought"}]
    disliked = [row["item_id"] for row in prepared_rows(prepare(rows)) if not row["liked"]]
    assert disliked == ["never-bought"]


def test_a_status_on_the_first_line_is_that_of_the_order(prepare):
    status = ["paid", "", "paid", "", "refunded", ""]
    rows = log(user_id=lambda n: n // 2, timestamp=lambda n: START + n // 2, **{"Payment Status": status})
    liked = {(row["user_id"], row["liked"]) for row in prepared_rows(prepare(rows))}
    assert liked == {(str(user), user % 3 != 2) for user in range(30)}


@pytest.mark.parametrize(
    ("columns", "keys", "likes"),
    [
        ({"event": ["purchase"], "status": ["paid", "paid", "refunded"]}, slice(1, 2), 40),
        ({"is_returned": ["False", "False", "True"]}, slice(2), 40),
        ({"clicked": [1, 0, 0]}, slice(2), 20),
        ({"Net Amount": ["9.50", "12.00", "-9.50"]}, slice(1), 40),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_column_that_may_turn_likes_around_stops_with_keys_for_both_readings(
    stops, prepare, columns, keys, likes
):
    advice = advised(stops(log(**columns)))
    assert sum(row["liked"] for row in prepared_rows(prepare(log(**columns), *advice[keys]))) == likes
    assert sum(row["liked"] for row in prepared_rows(prepare(log(**columns), advice[-1]))) == 60


def test_signed_counts_under_an_unknown_header_stop_the_command(prepare, refused, tmp_path):
    rows = log(Anzahl=[2, 1, -1], store_id=[1, 2, -1], offset=[0, 3, -1])
    message = refused("prepare", f"data={write_csv(tmp_path / 'signed.csv', rows)}", "vectors=none")
    assert "set columns.quantity=Anzahl;" in message
    assert sum(row["liked"] for row in prepared_rows(prepare(rows, "columns.quantity=Anzahl"))) == 40


def test_a_negative_count_is_a_return_under_any_header(prepare):
    assert sum(row["liked"] for row in prepared_rows(prepare(log(**{"Units Sold": [2, 1, -1]})))) == 40


@pytest.mark.parametrize(("repeats", "weight"), [("strongest", 20), ("sum", 23)])
def test_a_quantity_that_is_the_weight_loses_what_was_returned(prepare, repeats, weight):
    rows = [{"user_id": "u", "item_id": "a", "Qty": count} for count in (20, 4, -1)]
    rows += [{"user_id": "u", "item_id": "b", "Qty": count} for count in (24, -1)]
    rows = [row | {"timestamp": START + n, "split": "train"} for n, row in enumerate(rows)]
    [user] = prepared_users(prepare(rows, "columns.weight=Qty", f"repeats={repeats}")).to_pylist()
    cells = zip(user["liked"], user["weights"], user["replaced"], strict=True)
    assert [(liked, own) for liked, own, replaced in cells if replaced] == [(True, weight), (True, 23)]


@pytest.mark.parametrize(
    ("weight", "names"),
    [
        (5, "Order Completed, purchase-complete, checkout_completed, CompletePayment, Delivered"),
        (3, "Product Added, product_added_to_cart, begin_checkout, InitiateCheckout, Payment Info Entered"),
        (1, "Product Viewed, detail-page-view, ViewContent, select_item, Product Reviewed"),
        (0, "Products Searched, Product List Viewed, collection_viewed, home-page-view, screen_view"),
        (-1, "Order Refunded, Order Cancelled, product_removed_from_cart, remove-from-list, voided"),
    ],
)
def test_the_standard_names_of_trackers_are_known(weight, names):
    assert {USUAL[event_key(name)].weight for name in names.split(", ")} == {weight}


def test_placeholders_are_blank_and_like_named_users_and_items_are_not(prepare, capsys):
    odd = [("NULL", "i1"), ("\\N", "i2"), ("u1", "(not set)"), ("u2", "undefined"), ("NA", "0"), ("0", "NA")]
    odd += [("guest", f"i{n % 10}") for n in range(20)]
    out = prepare(log() + [{"user_id": user, "item_id": item, "timestamp": START} for user, item in odd])
    assert ids(out, "user_id") - {row["user_id"] for row in log()} == {"NA", "0"}
    assert ids(out, "item_id") - {row["item_id"] for row in log()} == {"NA", "0"}
    assert "22 rows have a placeholder as their user_id" in capsys.readouterr().err
    assert manifest(out)["report"]["dropped: no user or item id"] == 24


def test_an_update_remembers_the_guests_id_and_the_headers(prepare, update):
    columns = {"user_id": lambda n: n % 12 + 1 if n < 60 else 0, "kind": ["view", "buy"], "label": ["Decca"]}
    out = prepare(log(90, **columns))
    new = {"item_id": "i0", "timestamp": START + 10**5, "kind": "dislike", "label": "4"}
    after = update(out, [{"user_id": user} | new for user in (0, 77)])
    assert "0" not in ids(after, "user_id") and "rating" not in manifest(after)["headers"]
    assert [row["liked"] for row in prepared_rows(after) if row["user_id"] == "77"] == [False]


def test_an_update_with_renamed_headers_is_read_by_its_cells_or_stops(prepare, update):
    out = prepare(log(event_type=["view", "purchase"], qty=[1]))
    new = {"user_id": "new", "item_id": "i0", "timestamp": START + 10**5, "action": "dislike"}
    with pytest.raises(DistRecError, match=r"new headers \(n\); set columns.quantity=HEADER"):
        update(out, [new | {"n": 1}])
    after = update(out, [new | {"qty": 1}])
    assert [row["liked"] for row in prepared_rows(after) if row["user_id"] == "new"] == [False]


@pytest.mark.parametrize(
    ("header", "keys"), [("anonymousId", []), ("crumb", ["columns.user_id=[user_id,crumb]"])]
)
def test_an_anonymous_id_serves_where_the_user_has_none(prepare, header, keys):
    rows = log(user_id=["u0", "", "undefined"], **{header: ["a0", "a1", "a2"]})
    assert ids(prepare(rows, *keys), "user_id") == {"u0", "a1", "a2"}


def test_anonymous_ids_that_are_other_users_ids_stop(stops, prepare):
    rows = log(user_id=[1, 2, ""], visitor_id=[7, 8, 1])
    keys = advised(stops(rows))
    assert ids(prepare(rows, *keys[:2]), "user_id") == {"1", "7", "8"}
    assert ids(prepare(rows, keys[2]), "user_id") == {"1", "2"}


def test_a_common_rating_of_zero_stops_with_both_readings(stops, prepare):
    rows = log(rating=[0, 0, 1, 4, 5, 5])
    unrated, worst = advised(stops(rows))
    assert sum(row["liked"] for row in prepared_rows(prepare(rows, unrated))) == 50
    assert sum(row["liked"] for row in prepared_rows(prepare(rows, worst))) == 30


def test_numbers_in_two_spellings_stop_with_both_readings(stops, prepare):
    rows = log(item_id=["1", "01", "2", "02", "3", "03", "4"])
    same, different = advised(stops(rows))
    assert [len(ids(prepare(rows, key), "item_id")) for key in (same, different)] == [4, 7]


def test_ids_that_a_spreadsheet_rounded_stop(stops):
    assert "has lost digits" in stops(log(item_id=["5.01234E+12", "i1"]))


def test_order_numbers_order_each_users_baskets(prepare):
    rows = log(timestamp=None, order_number=lambda n: n // 12 + 1, order_id=lambda n: 900 - n)
    random.Random(0).shuffle(rows)
    for user in prepared_users(prepare(rows)).to_pylist():
        assert (user["times"], user["splits"]) == ([1, 2, 3, 4, 5], [0, 0, 0, 1, 2])


def test_the_summary_is_short_plain_text_and_its_rows_are_not_stored(prepare, capsys):
    out = prepare(log(user_id=lambda n: f"\x1b[2Jname{n % 12}", event=["view", "purchase"]))
    said = capsys.readouterr().err
    assert "times run from 2023-11-14 22:13:20 to" in said and "purchase 5, view 1" in said
    assert said.count("[2Jname") == 3 and "\x1b" not in said and len(said.splitlines()) <= 12
    assert "[2Jname" not in str(manifest(out))


@pytest.mark.parametrize("header", ["Qty (net)", "Qty, net", "qty/größe", "Qty: 'net' #"])
def test_the_advised_key_works_for_any_header(prepare, header):
    key = shlex.split(naming("quantity", header))[0]
    assert manifest(prepare(log(**{header: [1]}), key))["headers"]["quantity"] == [header]


def test_the_advised_weights_work_for_names_in_any_script(stops, prepare):
    rows = log(action=["view", "購入", "zurückgegeben"])
    key = advised(stops(rows))[0].replace("WEIGHT", "2")
    assert sorted(event["weight"] for event in manifest(prepare(rows, key))["events"]) == [1, 2, 2]


def test_a_history_may_have_its_events_under_another_header(prepare, tmp_path):
    data = prepare(log(event=["view", "purchase"]))
    run("train", "rp3beta", f"data={data}", f"out={tmp_path / 'run'}")
    model = dist_rec.load(tmp_path / "run")

    def scores(**cells):
        return model.recommend_new({"item_id": ["i1", "i2"], **cells}).to_list()

    events = ["view", "dislike"]
    assert scores(action=events) == scores(event=events) != scores()
