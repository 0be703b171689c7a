"""The checks of an update's rows, and its copies, edits and repeats, on a generated log."""

import hashlib
import random
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from dist_rec import DistRecError, fit, load
from dist_rec.commands.update.track_record import TrackRecord
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.interactions.prepare.joining import Changes
from dist_rec.data.prepared import Prepared
from dist_rec.storage.storage import Location
from tests.helpers import run, write_csv

START = 1_700_000_000
DAY = 86_400


def log(days, users=range(100, 220), chance=0.5):
    """Each user keeps to one of eight shelves of 25 items. Ids are numbers, and the items' are padded."""
    rows = []
    for day in days:
        rng = random.Random(day)
        for user in users:
            if rng.random() < chance:
                item = f"{500 + user % 8 * 25 + rng.randrange(25):04d}"
                rating = rng.choice([1, 2, 3, 4, 4, 4, 5, 5, 5, 5])
                time = START + day * DAY + rng.randrange(DAY)
                rows.append({"user_id": str(user), "item_id": item, "rating": rating, "timestamp": time})
    return rows


OLD = log(range(16))
NEW = log([16, 17])


def changed(column, change, rows=NEW):
    return [row | {column: change(row[column])} for row in rows]


def without(column, rows=NEW):
    return [{name: cell for name, cell in row.items() if name != column} for row in rows]


def shuffled(rows=NEW):
    items = random.Random(0).sample([row["item_id"] for row in rows], len(rows))
    return [row | {"item_id": item} for row, item in zip(rows, items, strict=True)]


def hashed(name):
    return hashlib.md5(name.encode()).hexdigest()


def prepare(folder, rows, *words):
    run("prepare", f"data={write_csv(folder / 'old.csv', rows)}", f"out={folder / 'old'}", *words)
    return Prepared.open(Location.of(folder / "old"))


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("checks"), OLD)


@pytest.fixture
def add(tmp_path):
    def call(earlier, *tables, items=(), **changes):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        files = [Location.of(write_csv(folder / f"{n}.csv", rows)) for n, rows in enumerate(tables)]
        listed = [Location.of(write_csv(folder / "items.csv", items))] if items else []
        return add_rows(
            earlier, files, Location.of(folder / "data"), "train", listed, None, Changes(**changes)
        )

    return call


def new_rows(data):
    return data.manifest["report"]["new rows"]


DAMAGED = {
    "prefix": (changed("item_id", "SKU-{}".format), "'SKU-05.*' for '05"),
    "prefix on some": (NEW[30:] + changed("item_id", "eu{}".format, NEW[:30]), "'eu05.*' for '05"),
    "prefix and lost zeros": (changed("item_id", lambda name: f"p/{int(name)}", NEW[:5]), "another form"),
    "user suffix": (changed("user_id", "{}@shop".format), "unknown user_id .* '10.@shop'"),
    "hashed items": (changed("item_id", hashed), "100% of them are of unknown items"),
    "swapped": ([row | {"user_id": row["item_id"], "item_id": row["user_id"]} for row in NEW[:3]], "swapped"),
    "thumbs": (changed("rating", lambda stars: int(stars > 3)), "run from 0 to 1, .* from 1 to 5"),
    "thumbs up alone": (changed("rating", lambda stars: 1), "0% of their ratings are likes"),
    "out of ten": (changed("rating", lambda stars: 2 * stars), "run from 2 to 10"),
    "no ratings": (without("rating", NEW[:2]), "columns.rating="),
    "half the ratings": (NEW[60:] + changed("rating", lambda stars: "", NEW[:60]), "fill the blank"),
    "renamed times": ([row | {"xyz": 1} for row in without("timestamp")], r"timestamp= \(not read: xyz"),
    "days": (changed("timestamp", lambda time: time // DAY), "1970-01-01 in Unix time.*date_format="),
    "2100": ([*NEW, NEW[0] | {"timestamp": 4_102_444_800}], "1 of them .* future, such as 2100-01-01"),
    "shuffled": (shuffled(), "seem shuffled"),
    "sorted alone": (
        [
            row | {"item_id": item}
            for row, item in zip(NEW, sorted(row["item_id"] for row in NEW), strict=True)
        ],
        "seem shuffled",
    ),
    "shuffled in a full export": (OLD + shuffled(), "seem shuffled"),
}
SOUND = {
    "one dislike": [NEW[0] | {"rating": 1}],
    "backfill": log([-900, -899]),
    "new users": changed("user_id", hashed),
    "users numbered like items": log([16, 17], range(500, 620)),
    "launch": NEW + [row | {"item_id": hashed(row["item_id"])} for row in NEW * 3],
    "guests": changed("user_id", lambda name: f"guest{int(name) * 3 // 2 - 135}"),
    "launch alone": [row | {"item_id": f"new-{500 + n % 60}"} for n, row in enumerate(NEW)],
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_rows_are_refused_with_their_cause(earlier, add, name):
    rows, cause = DAMAGED[name]
    with pytest.raises(DistRecError, match=f"not added: .*{cause}.*force=true"):
        add(earlier, rows)


@pytest.mark.parametrize("name", SOUND)
def test_unusual_but_sound_rows_are_added(earlier, add, name):
    assert new_rows(add(earlier, SOUND[name]))


def test_force_or_a_catalogue_vouches_for_unknown_items(earlier, add):
    rows = changed("item_id", hashed)
    entries = [{"item_id": name, "title": "new"} for name in {row["item_id"] for row in rows}]
    for data in add(earlier, rows, force=True), add(earlier, rows, items=entries):
        assert data.sizes.items == earlier.sizes.items + len(entries)


def test_other_spellings_are_read_as_the_known_ids(earlier, add):
    rows = [*NEW, NEW[0] | {"user_id": "999", "item_id": "0007"}]
    respelled = changed("user_id", "{}.0".format, changed("item_id", int, rows))
    assert add(earlier, respelled).manifest["fingerprint"] == add(earlier, rows).manifest["fingerprint"]


def test_a_row_needs_only_the_cells_that_rows_of_its_kind_had(tmp_path, add):
    views = [row | {"event": "view", "rating": "", "weight": 1 + n % 5} for n, row in enumerate(OLD[::2])]
    earlier = prepare(tmp_path, views + [row | {"event": "purchase", "weight": 1} for row in OLD[1::2]])
    day = [row | {"event": "view", "weight": 2} for row in without("rating")]
    assert new_rows(add(earlier, day))
    for rows, cause in [
        (without("event", day), "columns.event="),
        (without("weight", day), "columns.weight="),
        (changed("weight", lambda seconds: 1000 * seconds, day), "times the earlier ones"),
    ]:
        with pytest.raises(DistRecError, match=cause):
            add(earlier, rows)


def test_an_edited_text_replaces_the_old_one_for_good(tmp_path, add):
    rows = [row | {"text": "fine tune"} for row in log([0], range(8), 1)]
    first = [rows[0] | {"user_id": "late"}]
    edits = [row | {"text": "tune"} for row in (rows[0], *first)]
    edited = add(add(prepare(tmp_path, rows, "vectors=none", "repeats=keep"), first), edits + rows[1:])
    users = pq.read_table(Path(edited.folder.uri) / "users").to_pylist()
    texts = {user["user_id"]: user["texts"] for user in users}
    assert (new_rows(edited), edited.manifest["report"]["rows kept"]) == (2, 9)
    assert [texts[user] for user in ("0", "late", "1")] == [["tune"], ["tune"], ["fine tune"]]
    assert not new_rows(add(edited, first)) and not new_rows(add(edited, without("text", edits)))


def test_untimed_repeats_count_unless_they_were_sent_before(tmp_path, add):
    def weight(data):
        users = pq.read_table(Path(data.folder.uri) / "users", filters=[("user_id", "=", "0")])
        return max(users["weights"][0].as_py())

    rows = without("rating", without("timestamp", log([0], range(8), 1)))
    monday, tuesday = rows[:2], rows[:3]
    once = add(prepare(tmp_path, rows, "repeats=sum"), monday)
    assert weight(once) == 2
    for again in monday, monday[::-1], rows + monday:
        assert not new_rows(add(once, again))
    assert weight(add(once, monday, tuesday)) == 3


def test_a_collapse_of_the_served_score_stops_the_update(tmp_path):
    """Users without a taste of their own pass the check of the rows, whatever they choose."""

    def day(number, items):
        rng = random.Random(number)
        time = START + number * DAY
        return [{"user_id": user, "item_id": rng.choice(items), "timestamp": time} for user in range(60)]

    hits = range(12)
    rare = [{"user_id": f"r{item}", "item_id": item, "timestamp": START} for item in range(12, 400)]
    model = fit("popular", rare + day(0, hits) + day(1, hits), out=tmp_path).update(day(2, hits))
    with pytest.raises(DistRecError, match=r"not published: on the new rows of 60 known users.*last updates"):
        model.update(day(3, range(12, 400)))
    assert load(tmp_path).version == model.version != model.update(day(3, hits)).version


def test_the_track_record_objects_to_a_collapse_and_not_to_a_bad_day():
    record = TrackRecord([{"served": 0.2, "variance": 0.04, "popular": 0.1}], tested=None)
    popular = np.tile([0.0, 0.4], 100)
    assert "against NDCG 0.2000" in record.objection(popular / 20, popular / 20)
    assert "0.2000 for the popular items" in record.objection(popular / 3, popular)
    assert record.objection(popular / 3, popular / 3) is None
    assert record.objection(np.zeros(20), np.zeros(20))
    rare_hits = TrackRecord([{"served": 0.02, "variance": 0.02, "popular": 0.01}], tested=None)
    assert rare_hits.objection(np.zeros(100), np.zeros(100)) is None
    assert "training" in TrackRecord([], tested={"mean": 0.2, "ci95": 0.01, "n": 500}).objection(
        np.zeros(200), popular
    )


def test_a_model_that_learns_its_users_is_validated(tmp_path):
    model = fit("cml", OLD, out=tmp_path, epochs=10, lr=0.05, device="cpu", model={"dim": 8})
    with pytest.raises(DistRecError, match="not published: on "):
        model.update(NEW, lr=1e-9)
    assert model.update(NEW).version != model.version
