"""Updates of large data, which add to its counts and look its users up, against those that read it all."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.prepare import joining, user_index
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.interactions.prepare.joining import Changes
from dist_rec.data.views import TrainingData
from dist_rec.storage.blocks import _unpacked
from dist_rec.storage.layers import add_layer, layer_files, read_layers
from dist_rec.storage.storage import Location
from tests.data.test_segments import START, added, erasing, generated_log, prepared, users_of
from tests.helpers import write_csv

LATER = START + 2 * 10**7


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(joining, "_ALWAYS_COUNTED_ROWS", 0)
    monkeypatch.setattr(joining, "_MOST_UNCOUNTED", 1)
    monkeypatch.setattr(user_index, "_LARGE_ROWS", 0)
    monkeypatch.setattr(user_index, "_FILE_USERS", 250)
    monkeypatch.setattr(user_index, "_BLOCK_ENTRIES", 8)
    monkeypatch.setattr("dist_rec.storage.shards._BLOCK_ENTRIES", 8)
    monkeypatch.setattr("dist_rec.storage.shards._FEW", 2)
    return monkeypatch


def later_rows(seed, users):
    rng = random.Random(seed)
    row = {"timestamp": LATER + seed, "quantity": 1, "text": "grocery crisp"}
    return [
        row | {"user_id": f"u{n}", "item_id": f"i{rng.randrange(64)}", "order_id": f"n{seed}"} for n in users
    ]


def refitted_rows(data):
    users = TrainingData.of(data, refit=True).histories(users_of(data))
    columns = (users.items.with_values(values) for values in (users.items.values, users.weights, users.times))
    return list(zip(*(lists.to_arrow(pa.float64()).to_pylist() for lists in columns), strict=True))


def test_adding_to_the_counts_equals_counting_everything(as_if_large, tmp_path):
    first = prepared(tmp_path / "first", generated_log(0, 600), "repeats=sum", "shard_rows=500")
    since = first.manifest["tally"]["limits"]["since"]
    data = counted = first
    held_out = []
    for step, users in enumerate([range(0, 700, 3), [*range(590, 612)] * 2, [3, 601]]):
        earlier = data
        rows = later_rows(step, users)
        data = added(data, tmp_path / f"added-{step}", rows, validates_anew=True)
        with as_if_large.context() as patch:
            patch.setattr(joining, "_MOST_UNCOUNTED", 0)
            counted = added(counted, tmp_path / f"counted-{step}", rows, validates_anew=True)
        assert users_of(data).equals(users_of(counted))
        lasting = [name for name in counted.table("items").column_names if "recent" not in name]
        assert data.table("items", lasting).equals(counted.table("items", lasting))
        for key in "positives", "user_span", "highest_rating":
            assert data.manifest[key] == counted.manifest[key]
        typical = {"typical_reviews": first.sizes.typical_reviews, "typical_words": first.sizes.typical_words}
        assert data.manifest["sizes"] == counted.manifest["sizes"] | typical
        of_words = {"training reviews with a known word": 0, "known words in training reviews": 0}
        assert data.manifest["report"] | of_words == counted.manifest["report"] | of_words

        everyone = Histories.from_table(users_of(data)).through("test")
        recent = np.bincount(
            everyone.items.values, everyone.liked & (everyone.times >= since), data.sizes.items
        )
        assert data.table("items")["all_recent"].to_pylist() == recent.tolist()
        before, after = refitted_rows(earlier), refitted_rows(data)
        differing = {user for user, rows in enumerate(after) if before[user : user + 1] != [rows]}
        assert (
            differing | set(held_out)
            <= set(data.changed_users())
            <= differing | set(held_out) | spanning(earlier)
        )
        held_out = np.flatnonzero([max(splits) for splits in users_of(data)["splits"].to_pylist()])
        assert len(held_out) or step

    for name in (
        "items.parquet",
        "users/part-00000.parquet",
        "lookup/part-00000.blocks",
        "lookup/ids-00000.blocks",
    ):
        assert Path(data.folder.uri, name).samefile(Path(first.folder.uri, name))
    numbers = np.array(random.Random(0).choices(range(data.sizes.all_users), k=40))
    whole = users_of(data)
    assert data.users_numbered(numbers, whole.column_names).equals(whole.take(numbers))


def test_a_training_after_an_erasure_does_not_make_its_first_update_change_everyone(tmp_path):
    first = prepared(tmp_path / "first", generated_log(0, 100))
    erased = erasing("users", "u7")
    trained = added(first, tmp_path / "trained", erased=erased)
    updated = added(trained, tmp_path / "updated", later_rows(0, [3]), validates_anew=True, erased=erased)
    assert len(updated.changed_users()) <= 1 + len(spanning(trained)) < len(trained.table("held_out_users"))


def spanning(data):
    users = data.table("held_out_users")
    return set(users.filter(users["spans"])["user"].to_pylist())


def test_the_index_finds_other_forms_of_ids_and_an_erasure_by_partition_clears_it(as_if_large, tmp_path):
    def checked(name, spelling):
        rows = [row | {"user_id": spelling(row["user_id"])} for row in later_rows(0, range(5, 12))]
        file = Location.of(write_csv(tmp_path / f"{name}.csv", rows))
        return add_rows(first, [file], Location.of(tmp_path / name), changes=Changes(validates_anew=True))

    first = prepared(tmp_path / "first", generated_log(1, 300), "shard_rows=300")
    data = checked("plain", str)
    assert checked("capitals", str.upper).fingerprint == data.fingerprint
    for spelling in "shop/{}".format, lambda name: f"customer-{name[1:]}":
        with pytest.raises(DistRecError, match="known one in another form"):
            checked("renamed", spelling)

    changes = {"validates_anew": True, "erased": erasing("users", "u7", "u250")}
    whole = added(data, tmp_path / "whole", later_rows(1, [7, 8, 900]), **changes)
    with as_if_large.context() as patch:
        patch.setattr(joining, "partition_count", lambda rows: 2)
        erased = added(data, tmp_path / "erased", later_rows(1, [7, 8, 900]), **changes)
    assert erased.manifest | {"key": 0} == whole.manifest | {"key": 0}
    ids = [ids_in(file) for file in (erased.folder / "lookup").files()]
    assert set().union(*ids) == set(erased.user_ids().to_pylist()) and not {"u7", "u250"} & set().union(*ids)
    # The erasure is met, so the next update need not look for it again.
    again = added(erased, tmp_path / "again", later_rows(2, [250, 8]), **changes)
    assert again.manifest["report"]["new rows"] == 1 and "item_held_out.parquet" in again.manifest["files"]


def ids_in(file):
    reader = pa.ipc.open_file(file.read_bytes())
    schema, _, *blocks = (_unpacked(reader.get_batch(n)) for n in range(reader.num_record_batches))
    batches = (pa.ipc.read_record_batch(block, pa.ipc.read_schema(schema)) for block in blocks)
    return {name for batch in batches for name in batch["user_id"].to_pylist()}


def test_a_cancelled_order_in_an_update_counts_as_in_the_whole_log(tmp_path):
    def order(user, item, day, status):
        row = {"user_id": user, "item_id": item, "timestamp": START + day * 86_400}
        return row | {"order_id": f"{user}{day}", "status": status, "split": "train"}

    def rows_of(data):
        users = Histories.from_table(users_of(data))
        ids = data.user_ids().take(users.items.owners), data.catalogue().ids.take(users.items.values)
        return sorted(
            zip(*(one.to_pylist() for one in ids), users.times, users.liked, users.replaced, strict=True)
        )

    old = [order("a", "x", 0, "paid"), order("b", "x", 0, "cancelled"), order("c", "x", 0, "paid")]
    old += [order("d", "x", 0, "failed"), order("held", "x", 0, "paid") | {"split": "valid"}]
    new = [order("a", "x", 1, "cancelled"), order("a", "y", 1, "cancelled"), order("b", "x", 1, "paid")]
    new += [order("c", "x", 0, "cancelled"), order("d", "x", 1, "cancelled")]
    updated = rows_of(added(prepared(tmp_path / "old", old), tmp_path / "new", new))
    assert updated == rows_of(prepared(tmp_path / "whole", old + new))
    assert [row[:2] for row in updated if not row[3]] == [("a", "y"), ("c", "x"), ("d", "x")]


def test_a_table_in_layers_has_few_files_and_every_row(tmp_path):
    for step in range(20):
        earlier = layer_files(Location.of(tmp_path / str(step - 1)), "log")
        add_layer(earlier, Location.of(tmp_path / str(step)), "log", pa.table({"step": [step]}))
    layers = read_layers(Location.of(tmp_path / "19"), "log")
    assert pa.concat_tables(layers)["step"].to_pylist() == list(range(20)) and len(layers) <= 4
