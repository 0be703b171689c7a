"""Prepared data in segments, against the same data written at once."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec import fit
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.interactions.prepare.joining import Changes
from dist_rec.data.prepared import Prepared
from dist_rec.storage.shards import Share
from dist_rec.storage.storage import Location
from tests.helpers import run, write_csv
from tests.live_runs import GONE, MONDAY, OLD, pairs, served_pairs, traces

START = 1_704_067_200
WORDS = ["crisp", "mellow", "salty", "smoky", "tangy", "sweet", "bitter", "fresh"]


def generated_log(seed, users=400):
    """Orders with returns, whose lines are a minute apart. Every user writes the word `grocery`."""
    rng = random.Random(seed)
    rows = []
    for user in range(users):
        for order in range(rng.randint(1, 3)):
            time = START + rng.randrange(10**6) * 10
            for line in range(rng.randint(1, 3)):
                row = {
                    "user_id": f"u{user}",
                    "item_id": f"i{rng.randrange(60)}",
                    "timestamp": time + 60 * line,
                }
                row |= {"order_id": f"o{user}-{order}", "quantity": rng.choice([1, 1, 2, 3, -1])}
                rows.append(row | {"text": f"grocery {rng.choice(WORDS)}"})
    return rows


def prepared(folder, rows, *words):
    run(
        "prepare",
        f"data={write_csv(folder.with_suffix('.csv'), rows)}",
        f"out={folder}",
        "vector_dim=2",
        *words,
    )
    return Prepared.open(Location.of(folder))


def added(earlier, folder, rows=(), **changes):
    files = [Location.of(write_csv(folder.with_suffix(".csv"), rows))] if rows else []
    return add_rows(earlier, files, Location.of(folder), changes=Changes(force=True, **changes))


def users_of(data):
    return pa.concat_tables(data.shards("users").read())


def files_of(data):
    return {name: Path(data.folder.uri, "users", name).read_bytes() for name, _ in data.shards("users").parts}


def erasing(of, *ids):
    return Erasures("salt").with_ids(of, ids, [])


def assert_reads_alike(one, other):
    assert users_of(one).to_pylist() == users_of(other).to_pylist()
    for table in "items", "vocabulary":
        assert one.table(table).equals(other.table(table))
    for key in "sizes", "positives", "user_span", "report":
        assert one.manifest[key] == other.manifest[key]


@pytest.mark.parametrize(("seed", "rule"), [(0, "strongest"), (1, "sum")])
def test_any_run_of_updates_and_erasures_reads_as_if_every_user_had_been_written_again(seed, rule, tmp_path):
    rng = random.Random(seed)
    log = generated_log(seed)
    rng.shuffle(log)
    new, stored = log[:90], log[90:]
    # Data of one shard is always written whole.
    in_segments = prepared(tmp_path / "segments", stored, f"repeats={rule}", "shard_rows=300")
    at_once = prepared(tmp_path / "whole", stored, f"repeats={rule}")
    first_files = files_of(in_segments)
    gone = []
    counts = []
    for step, rows in enumerate([new[:80], new[78:85], [], new[85:]]):
        if not rows:
            gone += [new[0]["user_id"], new[84]["user_id"], rng.choice(stored)["user_id"]]
        changes = {"erased": erasing("users", *gone), "validates_anew": step >= seed}
        in_segments = added(in_segments, tmp_path / f"segments-{step}", rows, **changes)
        at_once = added(at_once, tmp_path / f"whole-{step}", rows, **changes)
        assert "segments" not in at_once.manifest
        assert_reads_alike(in_segments, at_once)
        counts.append(len(in_segments.manifest["segments"]))
        ids = pq.read_table(Path(in_segments.folder.uri, "users"), columns=["user_id"])["user_id"]
        assert not set(gone) & set(ids.to_pylist())
    assert counts == [2, 3, 3, 3]  # the last update takes in the small segment before it
    for name, content in first_files.items():
        held = pq.read_table(pa.BufferReader(content), columns=["user_id"])["user_id"].to_pylist()
        assert (files_of(in_segments)[name] == content) == set(gone).isdisjoint(held)

    users, whole = in_segments.shards("users"), users_of(at_once)
    rows = np.array(rng.choices(range(users.rows), k=40))
    assert users.take(rows).to_pylist() == whole.take(rows).to_pylist()
    shares = [table for rank in range(3) for table in Share(users, ["user", "items"], rank, 3).in_order()]
    assert pa.concat_tables(shares).to_pylist() == whole.select(["user", "items"]).to_pylist()


def by_ids(data):
    """Each row with its basket, and each item's standing row. The rows of a basket have no order."""
    users = Histories.from_table(users_of(data))
    user_ids = data.user_ids().take(users.items.owners).to_pylist()
    item_ids = data.catalogue().ids.take(users.items.values).to_pylist()
    columns = user_ids, item_ids, users.times, users.baskets, users.quantities, users.liked
    return sorted(zip(*columns, users.weights, users.replaced, strict=True))


def test_a_log_added_in_segments_is_the_log_prepared_at_once(tmp_path):
    log = [row | {"split": "train"} for row in generated_log(2)]
    held_out = [log[0] | {"user_id": "held", "split": "valid"}]
    random.Random(0).shuffle(log)  # so that the lines of an order arrive apart
    data = prepared(tmp_path / "first", log[90:] + held_out, "shard_rows=300")
    for step, rows in enumerate([log[10:100], log[:14]]):
        data = added(data, tmp_path / f"step-{step}", rows)
        assert len(data.manifest["segments"]) == step + 2
    assert by_ids(data) == by_ids(prepared(tmp_path / "whole", log + held_out))

    same = added(data, tmp_path / "same", log[:14])
    assert same.fingerprint == data.fingerprint and files_of(same) == files_of(data)

    # Outdated histories hold the item too.
    without = added(data, tmp_path / "without", erased=erasing("items", log[0]["item_id"]))
    number = data.catalogue().ids.to_pylist().index(log[0]["item_id"])
    assert number not in Histories.from_table(pq.read_table(tmp_path / "without" / "users")).items.values
    assert "segments" not in without.manifest


def test_a_model_trains_on_segments_and_an_erasure_leaves_no_trace_in_them(tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "storage"))
    settings = {"epochs": 1, "refit": False, "device": "cpu", "shard_rows": 120, "model": {"dim": 4}}
    model = fit("cdae", OLD, out=tmp_path / "run", **settings).update(MONDAY[:3], force=True)
    assert traces(tmp_path / "run")
    model = model.update(remove_users=[GONE])
    assert len(Prepared.open(model._bundle.prepared).manifest["segments"]) == 2
    assert not traces(tmp_path) and served_pairs(model.path) == pairs(OLD, MONDAY[:3], without=[GONE])
