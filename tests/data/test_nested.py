"""Nested records, lists and histories in one cell give the rows that a flat file would have."""

import csv
import json
import random
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_rec
from dist_rec.core.errors import DistRecError
from dist_rec.data.read.text_lists import likely_separator
from tests.data.test_containers import read
from tests.helpers import run

FORMATS = "jsonl", "parquet", "csv"


def saved(folder, records, suffix="jsonl", name="a"):
    """In CSV, a nested value is JSON in one cell, as warehouses export it."""
    file = folder / f"{name}.{suffix}"
    keys = list(dict.fromkeys(key for record in records for key in record))
    if suffix == "parquet":
        pq.write_table(pa.table({key: [record.get(key) for record in records] for key in keys}), file)
    elif suffix == "csv":
        with file.open("w", newline="") as out:
            writer = csv.DictWriter(out, keys)
            writer.writeheader()
            for record in records:
                writer.writerow(
                    {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in record.items()}
                )
    else:
        file.write_text("\n".join(map(json.dumps, records)))
    return file


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_entries_of_a_list_equal_the_flat_rows(tmp_path, suffix):
    rng = random.Random(0)
    orders = [
        {
            "customer": {"id": rng.randrange(9), "e/mail~": "x"},
            "order_id": number,
            "refunds": [{"quantity": 7}] * rng.randrange(3),
            "lines": [{"sku": f"s{rng.randrange(9)}", "quantity": n + 1} for n in range(rng.randrange(4))],
        }
        for number in range(40)
    ]
    flat = [
        {"user_id": order["customer"]["id"], "order_id": order["order_id"], **line}
        for order in orders
        for line in order["lines"] or [{"sku": None}]
    ]
    columns = "user_id, item_id, quantity, basket_id"
    expected = read(saved(tmp_path, flat, "csv", "flat"), columns)
    file = saved(tmp_path, orders, suffix)
    assert read(file, columns) == expected
    assert read(file, columns, columns={"item_id": "lines.sku", "user_id": "customer.id"}) == expected


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("given", [{}, {"item_id": "properties.products.product_id"}])
def test_a_view_has_one_product_and_an_order_a_list(tmp_path, suffix, given):
    products = [{"product_id": "a", "quantity": 2}, {"product_id": "b", "quantity": 3}]
    events = [
        {"userId": "ann", "event": "view", "properties": {"product_id": "c", "quantity": 1}},
        {"userId": "bob", "event": "order", "properties": {"products": products, "quantity": 5}},
    ]
    rows = read(saved(tmp_path, events, suffix), "user_id, item_id, event, quantity", columns=given)
    assert [row[:3] for row in rows] == [("ann", "c", "view"), ("bob", "a", "order"), ("bob", "b", "order")]
    assert [row[3] for row in rows] == ["1", "2", "3"]


def test_files_of_a_stream_need_not_each_have_an_item(tmp_path):
    saved(tmp_path, [{"userId": "ann", "properties": {"url": "/"}}], name="1")
    saved(tmp_path, [{"userId": "bob", "properties": {"product_id": "a"}}], name="2")
    saved(tmp_path, [{"userId": "cy", "properties": {"products": [{"product_id": "b"}]}}], name="3")
    saved(tmp_path, [{"userId": "di", "item_id": "c"}], name="4")
    assert read(tmp_path, "user_id, item_id") == [("ann", None), ("bob", "a"), ("cy", "b"), ("di", "c")]


def test_lists_within_lists_and_a_lone_record_in_place_of_one(tmp_path):
    orders = [{"user_id": 1, "lines": [{"sku": "a"}, {"sku": "b"}]}, {"user_id": 2, "lines": [{"sku": "c"}]}]
    expected = [("1", "a"), ("1", "b"), ("2", "c")]
    assert read(saved(tmp_path, [{"orders": orders}]), "user_id, item_id") == expected
    orders[1]["lines"] = {"sku": "c"}
    assert read(saved(tmp_path, orders), "user_id, item_id") == expected


def test_values_that_are_wrapped_in_their_types(tmp_path):
    record = {"user_id": {"$oid": "5f1"}, "item_id": "a", "timestamp": {"$date": {"$numberLong": "170"}}}
    assert read(saved(tmp_path, [record]), "user_id, timestamp") == [("5f1", "170")]


def test_what_describes_the_user_or_the_item_is_not_the_rows(tmp_path):
    product = {"id": "a", "rating": 2.5, "quantity": 3}
    file = saved(tmp_path, [{"user": {"id": 1, "created_at": "2020-01-01"}, "product": product}])
    assert read(file, "user_id, item_id, rating, timestamp, quantity") == [("1", "a", None, None, "3")]
    assert read(file, "rating", columns={"rating": "product.rating"}) == [("2.5",)]


def test_a_key_that_names_a_record_is_told_its_fields(tmp_path):
    file = saved(tmp_path, [{"user_id": 1, "visits": [{"at": 5, "sku": "a"}]}])
    with pytest.raises(DistRecError, match=r"as columns\.item_id=visits\.sku$"):
        read(file, columns={"item_id": "visits"})
    assert read(file, "item_id", columns={"item_id": "visits.sku"}) == [("a",)]


def test_a_parquet_map_has_fields(tmp_path):
    properties = pa.array([[("product_id", "a")], [("url", "/")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"user_id": [1, 2], "properties": properties}), tmp_path / "a.parquet")
    assert read(tmp_path, "user_id, item_id") == [("1", "a"), ("2", None)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_columns_of_lists_run_side_by_side(tmp_path, suffix):
    users = [
        {"user_id": "ann", "item_id": [3, 1], "rating": [5, 2]},
        {"user_id": "bob", "item_id": [1], "rating": [4]},
    ]
    columns = "user_id, item_id, rating"
    assert read(saved(tmp_path, users, suffix), columns) == [
        ("ann", "1", "2"),
        ("ann", "3", "5"),
        ("bob", "1", "4"),
    ]
    users[0]["rating"] = [5]
    with pytest.raises(DistRecError, match=r"differ in length.*columns\.rating=null"):
        read(file := saved(tmp_path, users, suffix), columns)
    assert len(read(file, columns, columns={"rating": None})) == 3


def test_a_rating_that_is_a_record_is_not_passed_over(tmp_path):
    file = saved(tmp_path, [{"user_id": 1, "item_id": 2, "rating": {"of_five": 1}}])
    with pytest.raises(DistRecError, match="name one of its fields"):
        read(file)
    assert read(file, "rating", columns={"rating": "rating.of_five"}) == [("1",)]


def test_ids_in_two_lists_stop_with_the_key_for_each(tmp_path):
    event = {"user_id": 1, "sku": None, "bought": [{"sku": "a"}], "offered": [{"sku": "b"}]}
    with pytest.raises(DistRecError) as error:
        read(file := saved(tmp_path, [event]))
    advised = re.findall(r"columns\.item_id=(\S+)", str(error.value))
    assert [read(file, "item_id", columns={"item_id": one}) for one in advised] == [[("a",)], [("b",)]]


@pytest.mark.parametrize(
    "cell", ["[7, 8, 9]", "['7', '8', '9']", "[ 7  8\n 9]", "['7' '8' '9']", "{7,8,9}", "(7, 8, 9,)"]
)
def test_a_history_in_brackets(tmp_path, cell):
    rows = [{"user_id": "ann", "item_id": cell}, {"user_id": "bob", "item_id": "[]"}]
    expected = [("ann", "7"), ("ann", "8"), ("ann", "9"), ("bob", None)]
    assert read(saved(tmp_path, rows, "csv"), "user_id, item_id") == expected


@pytest.mark.parametrize("cell", ["[1 2 ... 9]", "[{'sku': 'a'}]", "[[1, 2], [3]]", "{'a': 5, 'b': 1}"])
def test_a_cell_that_is_no_plain_list_is_refused(tmp_path, cell):
    with pytest.raises(DistRecError, match="is not a whole list"):
        read(saved(tmp_path, [{"user_id": "ann", "item_id": cell}], "csv"))


def test_a_history_between_separators_needs_a_key_that_an_update_remembers(refused, tmp_path):
    rng = random.Random(0)
    histories = {f"u{user}": [f"N{item}" for item in rng.sample(range(9), 3)] for user in range(12)}
    rows = [
        {
            "user_id": user,
            "item_id": " ".join(items),
            "rating": "5 4 1",
            "timestamp": "2024-03-01 08:00:00 UTC",
        }
        for user, items in histories.items()
    ]
    words = "train", "popular", f"data={saved(tmp_path, rows, 'csv')}", f"out={tmp_path / 'run'}"
    each, whole = re.findall(r"item_separator=\w+", refused(*words))
    assert len(read(tmp_path / "a.csv", "item_id", item_separator=whole.partition("=")[2])) == 12
    assert read(tmp_path / "a.csv", "user_id, item_id, rating", item_separator="space") == sorted(
        (user, *pair) for user, items in histories.items() for pair in zip(items, "541", strict=True)
    )
    run(*words, each)
    new = saved(tmp_path, [rows[0] | {"user_id": "new"}], "csv", "new")
    run("update", f"run={tmp_path / 'run'}", f"data={new}")
    listed = dist_rec.load(tmp_path / "run").recommend_new([], k=50)
    assert set(listed.table["item_id"].to_pylist()) == {f"N{item}" for item in range(9)}


@pytest.mark.parametrize(
    "form", ["{} {}", "{}|{}", "Shirt, size {}, colour {}", "The {} of {}", "{{{}-{}}}", "EU {} {}"]
)
def test_names_and_compound_ids_are_no_lists(form):
    rng = random.Random(0)
    assert not likely_separator([form.format(rng.randrange(30), rng.randrange(30)) for _ in range(200)])


def test_a_catalogue_of_variants_and_a_log_from_python(tmp_path):
    products = [
        {"title": "Amp", "tags": ["x", "y"], "variants": [{"sku": "a", "price": 1}, {"sku": "b", "price": 2}]}
    ]
    orders = pd.DataFrame(
        {"user_id": ["ann", "bob"], "lines": [[{"sku": "a"}, {"sku": "b"}], [{"sku": "b"}]]}
    )
    dist_rec.fit("popular", orders, items=saved(tmp_path, products), out=tmp_path / "run")
    entries = (
        pq.read_table(next((tmp_path / "run").rglob("catalogue.parquet"))).sort_by("item_id").to_pydict()
    )
    assert (entries["title"], entries["tags"]) == (["Amp"] * 2, [["x", "y"]] * 2)
    assert entries["variants.price"] == [1, 2]
