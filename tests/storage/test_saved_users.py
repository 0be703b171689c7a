"""A model's `users/` reads like its prepared data, however many ranks and updates have written it."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

from dist_rec import load
from dist_rec.api import item_base, values
from dist_rec.commands.export import job
from dist_rec.commands.update.held_data import data_of
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.interactions.recency import end_of_log
from dist_rec.data.interactions.user_summary import UserSummary
from dist_rec.data.views import TrainingData
from dist_rec.models.bundle import Bundle
from dist_rec.models.saved_users import SavedUsers, row_arrays
from dist_rec.parallel import array_writing
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import Share
from dist_rec.storage.storage import Location
from dist_rec.training import user_files
from dist_rec.training.increment import Increment
from dist_rec.training.user_files import UserWriter
from tests import taproom
from tests.helpers import SMALL_RANK, exported_lists, leave_process_group, prepared_users, run, write_csv

CPU = torch.device("cpu")
LOG = [
    row | {"text": f"a fine {row['item_id'].split('-')[0]} on day {row['timestamp'] // 86_400 % 7}"}
    for row in sorted(taproom.log(200), key=lambda row: row["timestamp"])
]
NEWCOMERS = [row | {"user_id": f"Newcomer {number}"} for number, row in enumerate(LOG[-4:])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A RUN, and its version from before an update of a few rows."""
    folder = tmp_path_factory.mktemp("users")
    data = f"data={write_csv(folder / 'old.csv', LOG[:-12])}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array_writing, "SMALL_BYTES", 0)  # so that these few rows are shared and patched
        run("train", "tafa_rank", *SMALL_RANK, data, "epochs=2", "refit=true", f"out={folder}/run")
        # The first update makes training rows of the held-out ones, and so changes most users.
        run(
            "update",
            f"run={folder}/run",
            f"data={write_csv(folder / 'first.csv', LOG[-12:-10])}",
            "force=true",
        )
        shutil.copytree(folder / "run", folder / "before")
        new = write_csv(folder / "new.csv", [*LOG[-10:-4], *NEWCOMERS])
        run("update", f"run={folder}/run", f"data={new}", "force=true")
    return folder


def bundles(folder):
    return [Bundle.open(Location.of(folder / name)) for name in ("before", "run")]


def assert_as_prepared(saved, bundle):
    table = pa.concat_tables(data_of(bundle).shards("users").read())
    users = Histories.from_table(table)
    order = np.random.default_rng(0).permutation(len(users))
    for rows, found in (
        (order, saved.histories(order)),
        (order, Histories.from_table(saved.take(order))),
        (order[:9], Histories.from_table(saved.select(order[:9], HISTORY_COLUMNS))),
        (order[:1], saved.histories(order[:1])),
        (np.sort(order), Histories.from_table(pa.concat_tables(saved.read()))),
    ):
        # No split of a refitted model is scored, so it need not follow rows that become training rows.
        expected = users.take(rows).through("test")
        np.testing.assert_equal(found.through("test").items.offsets, expected.items.offsets)
        np.testing.assert_equal(
            *(row_arrays(one) | {"splits": 0} for one in (found.through("test"), expected))
        )
        np.testing.assert_equal(found.numbers, rows)
    assert saved.ids.texts.to_pylist() == table["user_id"].to_pylist()
    assert saved.ids.numbers(table["user_id"]).to_pylist() == list(range(len(table)))
    read = users.through("test")
    assert saved.vectors is None
    assert saved.text_sums.any() and np.array_equal(saved.text_sums, bundle.model().text_sums(read))
    summary = saved.summary
    assert np.array_equal(summary.fitted_rows, np.bincount(read.items.values))
    assert np.array_equal(
        summary.fitted_positives, np.bincount(read.positives.values, None, bundle.sizes.items)
    )
    assert (summary.all_rows, summary.end_of_log) == (len(users.liked), users.times.max())


def test_an_update_appends_the_changed_users_and_leaves_no_vector_stale(folder):
    before, after = bundles(folder)
    for bundle in before, after:
        assert_as_prepared(bundle.users(), bundle)
        users = Histories.from_table(prepared_users(data_of(bundle).folder.uri)).through("test")
        assert bundle.vectors("users") == pytest.approx(bundle.model().user_vectors(users), abs=1e-5)
    earlier = before.stored("users").entries
    entries = after.stored("users").entries
    changed = data_of(after).changed_users()
    assert len(changed) <= 12 and entries["offsets"].shape[0] == earlier["offsets"].shape[0] + len(changed)
    for name in "items", "times", "id_bytes", "id_keys", "places", "text_sum.test":
        assert entries[name].parts[0] == earlier[name].parts[0]
    assert after.users().ids.case_counts and not before.users().ids.case_counts


def writer(folder, name, world):
    before, after = bundles(folder)
    rows = [TrainingData.of(data_of(bundle)) for bundle in (before, after)]
    increment = Increment(before, *rows, rows[1].changed_users())
    return UserWriter(Location.of(folder / name), after.model(), world, ["test"], "test"), increment


def three_ranks_main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'rendezvous'}", rank=rank, world_size=3)
    own, increment = writer(folder, "appended", World.current(CPU))
    assert own.append(increment)
    own, increment = writer(folder, "whole", World.current(CPU))
    # The middle rank has no user.
    share = Share(increment.after.shards("users"), own.model.user_columns, rank // 2, 2)
    own.write((table, {}) for table in (() if rank == 1 else share.in_order()))
    leave_process_group()


def test_three_ranks_write_and_append_as_one_does(folder):
    torch.multiprocessing.spawn(three_ranks_main, (folder,), nprocs=3)
    for name in "appended", "whole":
        arrays = StoredArrays.open(Location.of(folder / name))
        assert_as_prepared(SavedUsers(arrays.folder, arrays, "test"), bundles(folder)[1])


def test_nothing_is_appended_to_many_superseded_rows_or_to_another_text_space(folder, monkeypatch):
    own, increment = writer(folder, "unfit", World(CPU))
    with monkeypatch.context() as patch:
        patch.setattr(user_files, "MOST_SUPERSEDED", 0.001)
        assert not own.append(increment)
    own.model.text.words.data[1] += 1
    assert not own.append(increment) and not own.folder.exists()


def test_an_erasure_leaves_no_superseded_row_or_id(folder, tmp_path):
    own = shutil.copytree(folder / "run", tmp_path / "run")
    erased = load(own).update(remove_users=["Newcomer 1", LOG[-12]["user_id"]], force=True)
    bundle = Bundle.open(Location.of(erased.path))
    assert_as_prepared(bundle.users(), bundle)
    arrays = bundle.stored("users")
    assert len(arrays["items"]) == arrays["all_rows"][0] and b"Newcomer 1" not in arrays["id_bytes"].tobytes()


def test_the_stored_index_gives_the_same_lists_and_each_request_reads_only_its_users(folder, monkeypatch):
    asked = ["Newcomer 2", "newcomer 2", f" {LOG[0]['user_id']}", LOG[0]["user_id"].upper(), "nobody"]
    expected = load(folder / "run").recommend(asked)
    monkeypatch.setattr(values, "FEW_IDS", 0)
    monkeypatch.setattr(item_base, "HELD_USERS", 0)
    model = load(folder / "run")
    read = []
    histories = SavedUsers.histories
    monkeypatch.setattr(SavedUsers, "histories", lambda *given: read.extend(given[1]) or histories(*given))
    monkeypatch.setattr(SavedUsers, "take", None)
    assert model.recommend(asked) == expected and len(expected.unknown) == 3
    model.recommend_new([LOG[0]["item_id"]], user="Newcomer 2", new_share=0.2)
    assert len(read) == 3


@pytest.mark.parametrize("misdated", [0, 1, 10, 11, 12, 60])
def test_the_summary_finds_the_end_of_the_log_in_any_blocks(prepared, misdated):
    rng = np.random.default_rng(misdated)
    users = Histories.from_table(prepared_users(prepared)).take(np.arange(200) % 150)
    last = 1e9 + rng.random(200) * 9e7
    last[:misdated] += 2e8 + 1e8 * (np.arange(misdated) % 2)
    users.times[:] = last[users.items.owners]
    summary = UserSummary.empty(1000)
    for block in np.array_split(rng.permutation(200), 7):
        own = UserSummary.empty(1000)
        own.count(users.take(block), "test")
        summary.add(own)
    assert summary.end_of_log == end_of_log(np.sort(last))
    summary.count(users, "test", -1)
    assert summary.end_of_log is None and not summary.fitted_rows.any()


def test_an_export_finds_named_users_by_the_index_as_by_a_table_of_all(folder, tmp_path, monkeypatch, capsys):
    named = [row["user_id"] for row in LOG[:40]] + [" Newcomer 1", "Newcomer 1", "NEWCOMER 2", "'Newcomer 3"]
    users = write_csv(tmp_path / "users.csv", [{"user_id": name} for name in named])
    idle = write_csv(tmp_path / "exclude.csv", [{"user_id": "Newcomer 0", "item_id": LOG[0]["item_id"]}])
    words = "export", f"run={folder}/run", f"users={users}", "k=3"
    run(*words, f"exclude={idle}", f"out={tmp_path}/by_table.parquet")
    told = [line for line in capsys.readouterr().err.splitlines() if str(users) in line]
    monkeypatch.setattr(job, "_FEW_LISTS", 4)
    monkeypatch.setattr(job, "_LEAST_PART", 4)
    monkeypatch.setattr(job, "list_all_users", None)
    run(*words, f"out={tmp_path}/by_index.parquet")
    assert [line for line in capsys.readouterr().err.splitlines() if str(users) in line] == told
    assert len(told) == 2
    assert exported_lists(tmp_path / "by_index.parquet") == exported_lists(tmp_path / "by_table.parquet")
