"""Rows added to prepared data."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from dist_rec.core.errors import DistRecError
from dist_rec.data.demo.reviews_and_articles import demo_reviews
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.matrices import positives_matrix
from dist_rec.data.prepare import texts
from dist_rec.data.prepared import Prepared
from dist_rec.data.views import TrainingData
from dist_rec.storage.storage import Location
from tests.data.test_events import DATES, histories, random_log, signed
from tests.helpers import ROOT, manifest, prepared_rows, prepared_users, run, snapshot, task_for, write_csv


@pytest.fixture
def prepare(tmp_path):
    def call(name, rows, *words):
        run("prepare", f"data={write_csv(tmp_path / f'{name}.csv', rows)}", f"out={tmp_path / name}", *words)
        return tmp_path / name

    return call


@pytest.fixture
def add(tmp_path):
    def call(name, earlier, rows, **keys):
        files = [Location.of(write_csv(tmp_path / f"{name}.csv", rows))]
        add_rows(Prepared.open(Location.of(earlier)), files, Location.of(tmp_path / name), **keys)
        return tmp_path / name

    return call


def numbered(folder):
    tables = (
        prepared_users(folder),
        pq.read_table(folder / "items.parquet"),
        pq.read_table(folder / "vocabulary.parquet"),
    )
    return [
        table[column].to_pylist()
        for table, column in zip(tables, ("user_id", "item_id", "word"), strict=True)
    ]


def assert_numbers_only_grew(earlier, later):
    for old, new in zip(numbered(earlier), numbered(later), strict=True):
        assert new[: len(old)] == old and len(set(new)) == len(new)
    assert histories(later).numbers.tolist() == list(range(len(numbered(later)[0])))


def reviews(users, item="jazz-new", text="theremin swing", **cells):
    row = {"item_id": item, "rating": 5, "timestamp": 1_650_000_000, "text": text} | cells
    return [{"user_id": user} | row for user in users]


def test_old_users_items_words_and_rows_stay_and_the_same_rows_again_change_nothing(prepare, add):
    rows = demo_reviews(users=20, albums_per_genre=2).to_pylist()
    earlier = prepare("earlier", rows, "vector_dim=4", "shard_rows=60")
    before, new = snapshot(earlier), reviews(["listener-0003", "a-newcomer"], "a-record")
    once = add("once", earlier, new + rows[:30])
    assert_numbers_only_grew(earlier, once)
    assert [ids[-1] for ids in numbered(once)] == ["a-newcomer", "a-record", "theremin"]
    added = [row for row in prepared_rows(once) if row["item_id"] == "a-record"]
    assert [(row["split"], row["words"]) for row in added] == [("train", ["theremin", "swing"])] * 2
    assert [row for row in prepared_rows(once) if row not in added] == prepared_rows(earlier)
    users = histories(once)
    assert all((np.diff(users.items.with_values(users.times)[n]) >= 0).all() for n in range(len(users)))
    old, grown = (Prepared.open(Location.of(folder)).word_vectors() for folder in (earlier, once))
    assert np.array_equal(grown[:-1], old) and grown[-1].any()

    assert manifest(once)["report"]["dropped: in the data already"] == 30
    assert manifest(add("twice", once, new))["fingerprint"] == manifest(once)["fingerprint"]
    assert snapshot(earlier) == before


@pytest.mark.parametrize("rule", ["strongest", "log", "keep"])
def test_a_log_added_in_parts_weighs_as_the_whole_does(prepare, add, rule):
    log = [row | {"split": "train"} for row in random_log(len(rule), users=12)]
    log += log[:20]  # equal rows, which are real repeats
    late = [
        row for row in log if row["user_id"] == "u0" or row["event"] == "cart" or row["timestamp"] % 7 == 0
    ]
    held_out = [log[0] | {"user_id": "held", "split": "valid", "event": "view"}]
    earlier = prepare("earlier", [row for row in log if row not in late] + held_out, f"repeats={rule}")
    once = add("once", earlier, late)
    assert signed(once) == pytest.approx(signed(prepare("whole", log + held_out, f"repeats={rule}")))
    assert_numbers_only_grew(earlier, once)
    assert manifest(once)["events"] == [*manifest(earlier)["events"], {"name": "cart", "weight": 3}]
    assert manifest(add("twice", once, late))["fingerprint"] == manifest(once)["fingerprint"]


def test_training_reaches_new_users_and_held_out_rows_stay_held_out(prepare, add):
    log = random_log(0)
    last = max(log, key=lambda row: row["timestamp"]) | {"event": "view", "rating": ""}
    earlier = prepare("earlier", [*log, last | {"user_id": "held"}], *DATES)
    bought = last | {"event": "purchase", "timestamp": last["timestamp"] + 9}
    new = [bought | {"user_id": "held"}, bought | {"user_id": "new"}, bought | {"item_id": "new"}]
    later = add("later", earlier, new)
    assert signed(later)["held", last["item_id"]] == 5
    assert signed(later, "train").keys() - signed(earlier, "train").keys() == {
        ("new", last["item_id"]),
        (last["user_id"], "new"),
    }
    data = TrainingData.of(Prepared.open(Location.of(later)))
    assert (data.user_count, data.user_span, task_for("cdae", later).training.total) == (9, 10, 10)
    assert np.diff(positives_matrix(data).indptr)[-2:].tolist() == [0, 1]
    assert manifest(earlier)["test_rows_are_later"] and not data.test_rows_are_later
    assert manifest(add("tested", earlier, new, split="test"))["test_rows_are_later"]


def test_format_1_takes_rows_and_keeps_its_order(add):
    earlier = ROOT / "tests/fixtures/v1/reviews"
    user = numbered(earlier)[0][0]
    later = add("later", earlier, reviews([user, "newcomer"], text=""))
    assert_numbers_only_grew(earlier, later)
    assert [row for row in prepared_rows(later) if row["item_id"] != "jazz-new"] == prepared_rows(earlier)
    assert [row["item_id"] for row in prepared_rows(later) if row["user_id"] == user][-1] == "jazz-new"
    assert manifest(later)["version"] == 3


def test_items_of_the_catalogue_keep_their_numbers(prepare, add, tmp_path):
    def listed(folder):
        data = Prepared.open(Location.of(folder))
        assert data.sizes.items + data.sizes.items_without_rows == len(data.catalogue())
        return [tuple(row.values()) for row in data.catalogue().table.to_pylist()], data.sizes.items

    items = write_csv(tmp_path / "items.csv", [{"item_id": name, "title": name * 2} for name in "mxyz"])
    earlier = prepare("earlier", reviews("uv", "m", ""), f"items={items}")
    entries = [(name, name * 2) for name in "mxyz"]
    assert listed(add("listed", earlier, reviews("u", "y", ""))) == (entries, 3)
    assert listed(add("unlisted", earlier, reviews("u", "a", ""))) == ([*entries, ("a", None)], 5)
    write_csv(items, [{"item_id": name, "title": name} for name in "bmyz"])
    replaced = add("replaced", earlier, reviews("w", "m", ""), catalogue=[Location.of(items)])
    assert listed(replaced) == ([("m", "m"), ("x", "xx"), ("y", "y"), ("z", "z"), ("b", "b")], 1)


def test_only_new_texts_go_to_the_sentence_encoder(prepare, add, word_encoder, monkeypatch):
    rows = demo_reviews(users=6, albums_per_genre=2).to_pylist()
    earlier = prepare("earlier", rows, "vectors=none", f"encoder={word_encoder}", "device=cpu")
    encoded, encode = [], texts.sentence_vectors
    monkeypatch.setattr(texts, "sentence_vectors", lambda *a: encoded.extend(a[1].to_pylist()) or encode(*a))
    later = histories(add("later", earlier, reviews(["newcomer"], text=rows[0]["text"])))
    old = histories(earlier)
    assert encoded == [rows[0]["text"]] and np.array_equal(later.sentences[:-1], old.sentences)
    assert np.array_equal(later.sentences[-1], old.sentences[old.times == rows[0]["timestamp"]][0])


def test_a_bad_file_or_the_earlier_folder_as_out_is_refused(prepare, add, tmp_path):
    earlier = prepare("earlier", reviews("uv", text=""))
    with pytest.raises(DistRecError, match="rating 'good' is not a number"):
        add("bad", earlier, reviews("w", rating="good"))
    with pytest.raises(DistRecError, match="give another folder"):
        add("earlier", earlier, reviews("w"))
    assert not (tmp_path / "bad").exists()
