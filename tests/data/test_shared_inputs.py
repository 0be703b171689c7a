"""Generated files in the shapes that shops' tools export. They lie outside the repository, in ../shared."""

import json
import re
import shlex
from contextlib import chdir

import pandas as pd
import pyarrow.compute as pc
import pytest

from dist_rec import load
from dist_rec.commands.main import main
from dist_rec.core.ragged import one_chunk
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests.conftest import SHARED

INPUTS = SHARED / "inputs"
pytestmark = pytest.mark.skipif(
    not INPUTS.is_dir(), reason="the generated exports in ../shared/inputs are absent"
)


class Trial:
    """Commands that run in the folder of the inputs, and what they stored."""

    def __init__(self, out, capsys):
        self.out = out
        self.capsys = capsys

    def attempt(self, line):
        """Return the command's error, or None if it succeeds."""
        self.capsys.readouterr()
        with chdir(INPUTS):
            status = main(shlex.split(line))
        return self.capsys.readouterr().err.splitlines()[-1] if status else None

    def error(self, keys, model="popular"):
        return self.attempt(f"train {model} out={self.out} replace=true data={keys}")

    def rows(self, keys):
        assert self.error(keys) is None
        return self.stored_rows()

    def update(self, file):
        assert self.error("update/base.csv") is None
        return self.attempt(f"update run={self.out} data=update/{file}")

    @property
    def data(self):
        return Prepared.open(Location.of(Bundle.open(Location.of(self.out / "model")).manifest["prepared"]))

    def stored_rows(self):
        data = self.data
        events = {number: event["name"] for number, event in enumerate(data.manifest["events"])}
        frames = []
        for users in data.shards("users").read():
            items = one_chunk(users["items"])
            columns = {
                name: one_chunk(users[name]).flatten() for name in ("times", "liked", "weights", "events")
            }
            columns["user"] = users["user_id"].take(pc.list_parent_indices(items))
            columns["item"] = data.catalogue().ids.take(items.flatten())
            frames.append(pd.DataFrame({name: values.to_pandas() for name, values in columns.items()}))
        rows = pd.concat(frames, ignore_index=True)
        return rows.assign(events=rows["events"].map(events))

    def listed(self, **rules):
        return [row["item_id"] for row in load(self.out).recommend("nobody", 100, **rules).to_list()]

    def weights(self):
        return {
            re.sub(r"\W|_", "", event["name"]).lower(): event["weight"]
            for event in self.data.manifest["events"]
        }


@pytest.fixture
def trial(tmp_path, capsys):
    return Trial(tmp_path / "run", capsys)


def file(name, **options):
    return pd.read_csv(INPUTS / name, dtype=str, **options)


def moments(times, **options):
    return sorted(pd.to_datetime(times, utc=True, **options).dropna())


def stored_moments(rows):
    return moments(rows["times"], unit="s") if rows["times"].dtype.kind in "fi" else moments(rows["times"])


def clean_moments():
    return moments(file("clean.csv")["timestamp"].astype(int), unit="s")


def advised(message, key):
    return re.findall(rf"'{key}=[^']*'|\"{key}=[^\"]*\"|{key}=\S*[^\s,;.)]", message)


@pytest.mark.parametrize(
    "keys",
    [
        "clean.csv",
        "orders.xlsx",
        "events.csv.zip",
        "zones.csv",
        "zones.csv 'date_format=%Y-%m-%d %H:%M:%S %z'",
        "compact_time.csv",
        "date_and_time.csv",
        "order_date.csv",
        "mixpanel.jsonl",
        "segment_nested.jsonl columns.item_id=properties.product_id",
        "otto.jsonl columns.item_id=events.aid",
        "otto_flat.csv columns.user_id=session columns.item_id=aid",
    ],
)
def test_every_form_of_the_clean_log_has_its_rows_and_times(trial, keys):
    rows = trial.rows(keys)
    assert (rows["user"].nunique(), rows["item"].nunique()) == (16, 14)
    assert stored_moments(rows) == clean_moments()


def test_a_list_of_records_gives_a_row_for_each(trial):
    rows = trial.rows("ga4_nested.jsonl columns.item_id=items.item_id")
    given = pd.DataFrame(map(json.loads, (INPUTS / "ga4_nested.jsonl").read_text().splitlines()))
    given = given[given["event_name"] != "view_item_list"]  # what was only shown is no interaction
    assert (rows["user"].nunique(), rows["item"].nunique()) == (16, 14)
    assert stored_moments(rows) == moments(given["event_timestamp"].astype(int), unit="us")


def test_a_list_of_records_that_is_named_as_the_item_is_read_or_its_path_is_advised(trial):
    if error := trial.error("otto.jsonl columns.item_id=events"):
        assert "events.aid" in error
    else:
        assert trial.stored_rows()["item"].nunique() == 14


def test_a_table_with_a_transaction_log_has_only_its_live_rows(trial):
    rows = trial.rows("delta")
    assert len(rows) == 80 and "recalled" not in set(rows["item"]) and "erased" not in set(rows["user"])


@pytest.mark.parametrize(
    ("model", "keys", "word"),
    [
        ("popular", "clean.csv items=merchant_feed.xml", "XML"),
        ("tfidf", "library.bib", "BibTeX"),
        ("popular", "excel_sci_ids.csv", "lost digits"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_its_cause(trial, model, keys, word):
    assert word in trial.error(keys, model)


def test_an_order_lines_own_number_is_no_item(trial):
    error = trial.error("order_lines.csv")
    assert "product_id" in error and "sku" in error
    for key in advised(error, r"columns\.item_id"):
        assert trial.rows(f"order_lines.csv {key}")["item"].nunique() == (
            80 if key.endswith("=item_id") else 14
        )


@pytest.mark.parametrize(
    ("keys", "item"),
    [("gorse_feedback.jsonl", "hated"), ("returns.csv", "FAULTY"), ("segment_flat.csv", "faulty")],
)
def test_what_everyone_disliked_or_sent_back_is_not_top(trial, keys, item):
    trial.rows(keys)
    assert item not in trial.listed()[:5]


def test_standard_event_names_have_their_weights(trial):
    trial.rows("segment_flat.csv")
    names = ("productviewed", "productadded", "ordercompleted", "orderrefunded")
    assert [trial.weights()[name] for name in names] == [1, 3, 5, -1]


def test_event_names_under_another_header_are_events(trial):
    trial.rows("otto_flat.csv columns.user_id=session columns.item_id=aid")
    weights = trial.weights()
    assert weights["clicks"] < weights["carts"] < weights["orders"]


@pytest.mark.parametrize("repeats", ["", "repeats=sum"])
@pytest.mark.parametrize(("split", "weight"), [("", 24), ("test_from=2024-03-24", 23)])
def test_one_return_of_many_leaves_a_like(trial, repeats, split, weight):
    """By default the returns fall into a later split than the purchases, whose weight they must not reach."""
    rows = trial.rows(f"partial_returns.csv columns.weight=Quantity {repeats} {split}")
    liked = rows[(rows["item"] == "STAPLE") & rows["liked"]]
    assert liked["weights"].tolist() == [weight] * 16 and not trial.data.sizes.disliked
    assert trial.listed()[0] == "STAPLE"


@pytest.mark.parametrize(("name", "users"), [("placeholder_users.csv", 16), ("woo/orders.csv", 10)])
def test_placeholders_are_no_users(trial, name, users):
    rows = trial.rows(name)
    assert (rows["user"].nunique(), len(rows)) == (users, 5 * users)


@pytest.mark.parametrize("keys", ["", "columns.user_id=[user_id,user_pseudo_id]"])
def test_rows_with_only_an_anonymous_id_are_kept(trial, keys):
    rows = trial.rows(f"ga4_flat.csv {keys}")
    given = file("ga4_flat.csv")
    given = given[(given["item_id"] != "(not set)") & (given["event_name"] != "view_item_list")]  # only shown
    assert "(not set)" not in trial.listed() and rows["user"].nunique() == 16
    assert stored_moments(rows) == moments(given["event_timestamp"].astype(int), unit="us")


def test_a_rating_that_means_unrated_stops_the_training(trial):
    key = advised(trial.error("goodreads_interactions.csv"), "unrated")[0]
    rows = trial.rows(f"goodreads_interactions.csv {key}")
    assert (~rows["liked"]).sum() == file("goodreads_interactions.csv")["rating"].isin(["1", "2", "3"]).sum()


def test_the_number_of_an_order_puts_a_users_baskets_in_order(trial):
    given = file("instacart_joined.csv").rename(columns={"user_id": "user", "product_id": "item"})
    rows = trial.rows("instacart_joined.csv").merge(given, on=["user", "item"])
    assert len(rows) == 80 and rows["times"].notna().all()
    for _, own in rows.groupby("user"):
        assert own["times"].rank(method="dense").equals(own["order_number"].astype(int).rank(method="dense"))


def test_a_time_is_preferred_to_the_day_of_its_folder(trial):
    assert stored_moments(trial.rows("hive")) == moments(pd.read_parquet(INPUTS / "hive")["event_time"])


def test_an_offset_may_follow_a_space(trial):
    rows = trial.rows("shopify/orders_export.csv columns.user_id=Email 'columns.item_id=Lineitem sku'")
    assert set(stored_moments(rows)) == set(moments(file("shopify/orders_export.csv")["Created at"]))


def test_days_may_come_first(trial):
    expected = moments(file("dayfirst_guess.csv")["InvoiceDate"], format="%d.%m.%Y %H:%M")
    assert stored_moments(trial.rows("dayfirst_guess.csv")) == expected


def test_one_bad_time_leaves_the_others(trial):
    assert len(stored_moments(trial.rows("zero_date.csv"))) == 79


def test_a_weight_may_have_a_separator_of_thousands(trial):
    assert trial.rows("weight_thousands.csv")["weights"].max() >= 1250.5


def test_a_spreadsheets_error_is_a_missing_weight_or_stops_the_training(trial):
    error = trial.error("weight_error_cell.csv")
    assert "#DIV/0!" in error if error else "weight" in trial.data.manifest["headers"]


def test_a_bracketed_history_is_a_row_for_each_item(trial):
    rows = trial.rows("sequences.csv")
    assert (len(rows), rows["item"].nunique()) == (80, 14)


def test_a_history_with_spaces_stops_until_its_separator_is_given(trial):
    keys = "mind/behaviors.tsv columns.user_id=1 columns.item_id=3"
    assert trial.error(keys)
    rows = trial.rows(f"{keys} item_separator=space date_format=%m/%d/%Y")
    assert len(rows) == 48 and rows["item"].str.fullmatch(r"N1\d\d").all()


def test_an_abstract_under_a_longer_header_is_read(trial):
    assert trial.error("zotero.csv columns.article_id=Key", "tfidf") is None
    assert trial.data.manifest["headers"]["abstract"] == ["Abstract Note"]


@pytest.mark.parametrize("name", ["swapped.csv", "lost_zeros.csv", "float_ids.csv"])
def test_an_update_invents_no_user_or_item(trial, name):
    error = trial.update(name)
    assert error or name != "swapped.csv"
    rows = trial.stored_rows()
    base = file("update/base.csv")
    assert (set(rows["user"]), set(rows["item"])) == (set(base["user_id"]), set(base["item_id"]))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("serial.csv", "date_format=spreadsheet"),
        ("renamed.csv", "columns.event=action columns.timestamp=when"),
    ],
)
def test_an_update_that_is_written_otherwise_is_read_rightly_or_names_the_key(trial, name, keys):
    if error := trial.update(name):
        assert any(key.partition("=")[0] + "=" in error for key in keys.split())
        assert trial.attempt(f"update run={trial.out} data=update/{name} {keys}") is None
    rows = trial.stored_rows()
    assert [moment.strftime("%Y-%m") for moment in stored_moments(rows)] == ["2024-03"] * 80 + [
        "2024-04"
    ] * 16
    assert (~rows["liked"]).sum() == (16 if name == "renamed.csv" else 0)


@pytest.mark.parametrize("keys", ["", "columns.item_id=[id,book_id]"])
def test_the_catalogues_id_is_the_column_that_joins(trial, keys):
    trial.rows(f"goodbooks/ratings.csv items=goodbooks/books.csv {keys}")
    catalogue = trial.data.catalogue()
    books = file("goodbooks/books.csv")
    titles = zip(catalogue.ids.to_pylist(), catalogue.column("title").to_pylist(), strict=True)
    assert dict(titles) == dict(zip(books["id"], books["title"], strict=True))


def test_variants_have_their_products_values(trial):
    keys = "columns.user_id=Email 'columns.item_id=[Lineitem sku,Variant SKU]'"
    trial.rows(f"shopify/orders_export.csv items=shopify/products_export.csv {keys}")
    assert len(trial.listed(where={"Vendor": "Maker 0"})) == 6
    assert len(trial.listed(max_per={"Vendor": 1})) == 3
    assert trial.data.catalogue().kinds["Tags"] == "list"


def test_tags_with_commas_are_a_list(trial):
    trial.rows("woo/orders_known.csv items=woo/products.csv")
    products = file("woo/products.csv")
    for tag in "cotton", "summer":
        assert set(trial.listed(where={"Tags": tag})) == set(
            products["ID"][products["Tags"].str.contains(tag)]
        )


@pytest.mark.parametrize(
    ("keys", "genres"), [("", "column_2"), ("item_columns.item_id=0 item_columns.genres=2", "genres")]
)
def test_a_catalogue_without_a_header_is_read(trial, keys, genres):
    places = "columns.user_id=0 columns.item_id=1 columns.rating=2 columns.timestamp=3"
    trial.rows(f"ml1m/ratings.dat items=ml1m/movies.dat encoding=latin-1 {places} {keys}")
    assert set(trial.listed(where={genres: "Action"})) == {"3", "6", "9", "12"}


def test_prices_with_a_currency_are_numbers(trial):
    trial.rows("clean.csv items=merchant_feed.tsv")
    assert set(trial.listed(where={"price": {"max": 12}})) == {"p0", "p1", "p2"}
