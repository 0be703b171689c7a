"""Updates that add to a large model, one after another, with a rollback and an erasure among them."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from dist_rec import load
from dist_rec.commands.update.held_data import data_of
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.interactions.prepare import joining, user_index
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests import taproom
from tests.data.test_added_counts import ids_in
from tests.helpers import SMALL_NEXT, run, write_csv

GONE = "forget-me-please"


def check(folder):
    """The version has the users of its data, and lists for them."""
    bundle = Bundle.open(Location.of(folder))
    data = data_of(bundle)
    numbers = np.arange(data.sizes.all_users)
    saved = bundle.users().histories(numbers)
    prepared = Histories.from_table(data.users_numbered(numbers, HISTORY_COLUMNS))
    ids = data.user_ids().to_pylist()
    assert bundle.ids("users").to_pylist() == ids
    assert bundle.users().ids.numbers(data.user_ids()).to_pylist() == numbers.tolist()
    assert np.array_equal(saved.items.offsets, prepared.items.offsets)
    assert np.array_equal(saved.items.values, prepared.items.values)
    assert bundle.users().summary.all_rows.item() == len(prepared.liked)
    assert len(load(folder).recommend([ids[0], ids[-1]], 3).to_list()) == 6
    return bundle.manifest["rows_since_count"]


def names_user(file, user):
    if file.suffix == ".parquet":
        return user in str(pq.read_table(file).to_pydict())
    return user in ids_in(file) if file.suffix == ".blocks" else user.encode() in file.read_bytes()


def test_every_version_has_the_users_of_its_data(tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "storage"))
    monkeypatch.setattr(joining, "_ALWAYS_COUNTED_ROWS", 0)
    monkeypatch.setattr(user_index, "_LARGE_ROWS", 0)
    monkeypatch.setattr("dist_rec.parallel.array_writing.SMALL_BYTES", 512)
    log = [
        row
        | {"text": f"a fine {row['item_id'].split('-')[0]}"}
        | ({"user_id": GONE} if row["user_id"] == "u7" else {})
        for row in sorted(taproom.log(200), key=lambda row: row["timestamp"])
    ]
    entries = taproom.catalogue()
    profiles = [{"user_id": name, "country": "ab"[len(name) % 2]} for name in {row["user_id"] for row in log}]

    def given(key, rows):
        return f"{key}={write_csv(tmp_path / f'{key}-{len(list(tmp_path.iterdir()))}.csv', rows)}"

    def update(*words):
        run("update", f"run={folder}", "force=true", *words)
        return check(folder)

    def rows_of(*users):
        return given("data", [log.pop() | {"user_id": user} for user in users])

    folder = tmp_path / "run"
    files = given("data", log[:-20]), given("items", entries), given("profiles", profiles)
    run("train", "tafa_next", *SMALL_NEXT, *files, "epochs=1", "shard_rows=300", f"out={folder}")
    assert update(rows_of(GONE, "first")) == 2
    assert (
        update(
            given(
                "items", [entries[0] | {"item_id": "unsold"}, entries[9] | {"item_id": entries[1]["item_id"]}]
            )
        )
        == 2
    )
    assert update(rows_of("first", "second"), given("profiles", [{"user_id": "third", "country": "a"}])) == 4
    assert update("version=previous", "discard_rows=true") == 2
    folder = Path(shutil.move(folder, tmp_path / "moved"))
    new_items = [
        log.pop() | {"user_id": user, "item_id": item}
        for user, item in ((GONE, "unsold"), ("third", "unlisted"))
    ]
    assert update(given("data", new_items)) == 4
    assert update(given("remove_users", [{"user_id": GONE}])) == 0
    assert update(rows_of(GONE, "third", "fourth")) == 2
    files = [file for place in (folder, tmp_path / "storage") for file in place.rglob("*") if file.is_file()]
    assert not [file for file in files if names_user(file, GONE)]
