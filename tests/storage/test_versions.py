"""Models are published as versions that never change, and a loaded one does not depend on its files."""

import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from dist_rec import DistRecError, fit, load
from dist_rec.commands.export import job
from dist_rec.models.bundle import Bundle
from dist_rec.storage import shards
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import KEPT_VERSIONS, current_version, kept_versions
from dist_rec.training import saving
from dist_rec.training.saving import save_bundle
from tests.helpers import (
    FIXTURES,
    SMALL_RANK,
    exported_lists,
    model_files,
    run,
    snapshot,
    task_for,
)

FORMAT_1 = FIXTURES / "v1" / "tafa_rank"
USERS = ["listener-0003", "listener-0021"]


class Killed(BaseException):
    """No `except Exception` cleans up after it."""


def answers(model):
    """Between them they read the users, the items and the weights."""
    return model.recommend(USERS).to_list(), model.recommend_new(["jazz-01"]).to_list()


@pytest.fixture(scope="module")
def tasks(prepared):
    """Two models of one shape, so that a mixture of their files would open without complaint."""
    return [task_for("autorec", prepared, "model.dim=4", f"seed={seed}") for seed in (0, 1)]


@pytest.fixture(scope="module")
def saved(tasks, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("saved") for _ in tasks]
    for task, folder in zip(tasks, folders, strict=True):
        save_bundle(task, Location.of(folder))
    return folders


@pytest.fixture(scope="module")
def expected(saved):
    first, second = (answers(load(folder)) for folder in saved)
    assert first[0] != second[0] and first[1] != second[1]
    return first, second


def test_the_last_few_versions_are_kept_unchanged_and_each_can_be_loaded(tasks, expected, tmp_path):
    model, written = Location.of(tmp_path / "model"), {}
    for number in range(KEPT_VERSIONS + 2):
        save_bundle(tasks[number % 2], model)
        version = current_version(model)
        written[version.name] = number, snapshot(version.folder.uri)
    moved = Path(shutil.move(model.uri, tmp_path / "moved"))
    kept = list(written)[-KEPT_VERSIONS:]
    assert kept_versions(Location.of(moved)) == kept == sorted(os.listdir(moved / "versions"))
    assert load(moved).version == kept[-1]
    for name in kept:
        number, files = written[name]
        earlier = load(moved / "versions" / name)
        assert snapshot(moved / "versions" / name) == files
        assert (earlier.version, answers(earlier)) == (name, expected[number % 2])


def overwrite_in_place(folder):
    for file in folder.rglob("*.*"):
        with open(file, "r+b") as stream:
            stream.write(bytes(file.stat().st_size))


def cut_short(folder):
    for file in folder.rglob("*.*"):
        os.truncate(file, 0)


@pytest.mark.parametrize("harm", [overwrite_in_place, cut_short, shutil.rmtree])
@pytest.mark.parametrize("fixture", ["ranker", "trained_hybrid"])
def test_no_call_of_a_loaded_model_depends_on_its_files(fixture, harm, request, tmp_path):
    def every_call(model):
        if fixture == "trained_hybrid":
            found = [model.related("climate-012"), model.related_to_text("glacier rain")]
            return [
                *found,
                model.similar_articles("climate-012"),
                model.explain("climate-012", "empty").score,
            ]
        history = [{"item_id": "jazz-01", "text": "swing"}]
        found = [model.recommend([*USERS, "nobody"]), model.recommend_new(history)]
        found += [model.similar_users(USERS), model.similar_items("jazz-01")]
        return [*found, model.explain(USERS[0], "jazz-03"), model.metrics]

    original = request.getfixturevalue(fixture)
    model = load(copy := shutil.copytree(original / "model", tmp_path / "model"))
    harm(copy)
    assert every_call(model) == every_call(load(original))


def test_a_loaded_model_holds_its_catalogue(tmp_path):
    rows = [{"user_id": user, "item_id": item, "split": "train"} for user, item in ("ax", "bx", "by")]
    model = fit("popular", rows, items=[{"item_id": "y", "title": "Blue"}], out=tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert [row["title"] for row in model.recommend("a", show=["title"]).to_list()] == ["Blue"]


def test_retraining_changes_only_the_models_that_are_loaded_afterwards(prepared, ranker, tmp_path):
    out = shutil.copytree(ranker, tmp_path / "run")
    model = load(out)
    run("train", "tafa_rank", f"data={prepared}", f"out={out}", "epochs=8", *SMALL_RANK, "refit=true")
    assert answers(model) == answers(load(ranker)) != answers(load(out))
    assert model.version < load(out).version and model.metrics == load(ranker).metrics


def test_a_model_can_be_copied_over_another_of_either_format(saved, expected, tmp_path):
    folder, loaded = tmp_path / "model", []
    sources = [saved[0], saved[1], FORMAT_1 / "model", saved[0]]
    for source in sources:
        loaded.append(load(shutil.copytree(source, folder, dirs_exist_ok=True)))
    assert list(map(answers, loaded)) == [*expected, answers(load(FORMAT_1)), expected[0]]


def test_a_folder_of_the_users_beside_the_versions_stays(tasks, expected, tmp_path):
    save_bundle(tasks[0], Location.of(tmp_path / "first"))
    folder = shutil.copytree(current_version(Location.of(tmp_path / "first")).folder.uri, tmp_path / "model")
    Location.of(folder / "index" / "items.faiss").write_bytes(b"theirs")
    save_bundle(tasks[1], Location.of(folder))
    assert sorted(os.listdir(folder)) == ["_manifest.json", "index", "versions"]
    assert answers(load(folder / "versions" / kept_versions(Location.of(folder))[0])) == expected[0]


def test_a_loaded_model_holds_nothing_that_only_scoring_reads(ranker):
    answers(model := load(ranker))
    users = model._bundle.stored("users")
    assert "text_sum.train" in users and "text_sum.train" not in users._arrays


def test_a_reader_in_a_loop_never_fails_and_never_gets_a_mixture(store, tasks, expected):
    # With one version kept, each publication deletes the files that the reader may be in the middle of.
    folder, done = store / "model", threading.Event()
    save_bundle(tasks[0], folder)

    def read():
        seen = {}
        while True:
            last = done.is_set()
            model = load(folder.uri)
            seen[model.version] = expected.index(answers(model))
            if last:
                return seen

    published = {current_version(folder).name: 0}
    with ThreadPoolExecutor(1) as thread:
        reader = thread.submit(read)
        try:
            for number in range(1, 12 if store.is_local else 4):
                save_bundle(tasks[number % 2], folder, keep=1)
                published[current_version(folder).name] = number % 2
        finally:
            done.set()
    assert reader.result().items() <= published.items() and max(published) in reader.result()


def test_a_load_whose_version_is_pruned_under_it_gets_the_next(tasks, expected, tmp_path, monkeypatch):
    folder, read_table = Location.of(tmp_path), Bundle.table
    save_bundle(tasks[0], folder)

    def publish_first(*args):
        monkeypatch.setattr(Bundle, "table", read_table)
        save_bundle(tasks[1], folder, keep=1)
        return read_table(*args)

    monkeypatch.setattr(Bundle, "table", publish_first)
    assert answers(load(tmp_path)) == expected[1]


def test_a_kill_leaves_the_old_model_and_the_next_publication_clears_up(store, tasks, expected, monkeypatch):
    def killed(*args):
        raise Killed

    folder = store / "model"
    save_bundle(tasks[0], folder)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(saving, "publish", killed)
        save_bundle(tasks[1], folder)
    assert answers(load(folder.uri)) == expected[0] and len((folder / "versions").children()) == 2
    save_bundle(tasks[1], folder)
    assert [version.name for version in (folder / "versions").children()] == kept_versions(folder)


@pytest.mark.parametrize("start", ["format 1", "format 2"])
def test_there_is_a_whole_model_between_any_two_steps(start, tasks, saved, expected, tmp_path, monkeypatch):
    folder = shutil.copytree(FORMAT_1 / "model" if start == "format 1" else saved[0], tmp_path / "model")
    whole, seen = [answers(load(folder)), expected[1]], []

    def checked(step):
        def call(*args, **kwargs):
            result = step(*args, **kwargs)
            seen.append(whole.index(answers(load(folder))))
            return result

        return call

    for name in "write_table", "write_json", "delete":
        monkeypatch.setattr(Location, name, checked(getattr(Location, name)))
    save_bundle(tasks[1], Location.of(folder), keep=1)
    assert seen == sorted(seen) and seen.count(0) > 3 and seen.count(1) > 1


def test_a_format_1_model_becomes_the_first_kept_version(store, tasks, expected):
    Location.of(FORMAT_1 / "model").copy_folder_to(folder := store / "model")
    before = load(FORMAT_1 / "model")
    save_bundle(tasks[0], folder)
    assert [entry.name for entry in folder.children()] == ["_manifest.json", "versions"]
    assert kept_versions(folder)[0] == before.version and answers(load(folder.uri)) == expected[0]
    assert answers(load((folder / "versions" / before.version).uri)) == answers(before)


def test_a_draft_that_another_command_swept_away_is_not_published(tasks, expected, tmp_path, monkeypatch):
    folder, write_arrays = Location.of(tmp_path), saving.write_arrays
    save_bundle(tasks[0], folder)

    def with_a_rival(*args, **options):
        monkeypatch.undo()
        save_bundle(tasks[0], folder)
        return write_arrays(*args, **options)

    monkeypatch.setattr(saving, "write_arrays", with_a_rival)
    with pytest.raises(DistRecError, match="does another command write there"):
        save_bundle(tasks[1], folder)
    assert answers(load(tmp_path)) == expected[0]


@pytest.mark.parametrize("publications", [KEPT_VERSIONS - 1, KEPT_VERSIONS])
def test_a_running_export_reads_one_version(publications, tasks, saved, refused, tmp_path, monkeypatch):
    folder, begin = shutil.copytree(saved[0], tmp_path / "model"), job.Job.write
    run("export", f"run={folder}", f"out={tmp_path / 'before.parquet'}")

    def publish_first(self, part, resources):
        for _ in range(publications if part == 0 else 0):
            save_bundle(tasks[1], Location.of(folder))
        return begin(self, part, resources)

    monkeypatch.setattr(job, "PART_LISTS", 64)
    monkeypatch.setattr(job.Job, "write", publish_first)
    words = "export", f"run={folder}", f"out={tmp_path / 'during.parquet'}"
    if publications < KEPT_VERSIONS:
        run(*words)
        assert exported_lists(tmp_path / "during.parquet") == exported_lists(tmp_path / "before.parquet")
    else:
        assert "was replaced or removed while in use" in refused(*words)


@pytest.mark.parametrize("seed", range(3))
def test_shards_give_any_rows_of_their_table(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_WINDOW_GROUPS", 2)
    rng, folder = np.random.default_rng(seed), Location.of(tmp_path)
    ends = np.cumsum([0, *rng.integers(1, 3000, 4)])
    table = pa.table({"row": np.arange(ends[-1])})
    parts = [shards.write_part(folder, f"{n}.parquet", table[ends[n] : ends[n + 1]]) for n in range(4)]
    stored = shards.Shards(folder, parts)
    rows = rng.integers(ends[-1], size=50)
    assert stored.take(rows) == table.take(rows)
    assert pa.concat_tables(stored.read(["row"])) == table


FORKING = """
import multiprocessing, sys, threading
import faiss, torch
import dist_rec

def answers():
    history = [dict(item_id="jazz-01", text="swing trumpet")]
    found = [items.recommend("listener-0003"), items.recommend_new(history)]
    found += [items.similar_users("listener-0003"), articles.related("climate-012")]
    found.append(items.recommend("listener-0003", allow=["jazz-05"]))
    torch.ones(2**20).sin()  # large enough for the thread pool, as a real catalogue's product is
    return [results.table.drop_columns("score") for results in found]

def check():
    assert answers() == expected

def keep_calling():
    while not done.is_set():
        for item in "jazz-01", "jazz-02":  # each filter builds an index, under a lock
            items.recommend("listener-0003", allow=[item])

torch.set_num_threads(2)
items = dist_rec.load(sys.argv[1], device="cpu", index="faiss")
articles = dist_rec.load(sys.argv[2], device="cpu")
expected, done = answers(), threading.Event()
threading.Thread(target=keep_calling).start()
children = [multiprocessing.get_context("fork").Process(target=check, daemon=True) for _ in range(3)]
for child in children:
    child.start()
done.set()
for child in children:
    child.join(30)
check()
print([child.exitcode for child in children], torch.get_num_threads())
"""


def test_a_loaded_model_works_after_a_fork(trained, trained_hybrid):
    """The parent has used the thread pools of torch, FAISS and Numba, and is in a call on another thread."""
    pytest.importorskip("faiss")
    command = [sys.executable, "-c", FORKING, trained, trained_hybrid]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert subprocess.check_output(command, env=environment, text=True, timeout=300) == "[0, 0, 0] 2\n"


@pytest.mark.parametrize(
    "damaged", ["weights/small.safetensors", "users/small.safetensors", "items/small.safetensors"]
)
def test_a_flipped_byte_in_a_model_is_refused(ranker, refused, tmp_path, damaged):
    for name, content in snapshot(model_files(ranker)).items():
        changed = bytearray(content)
        changed[len(changed) // 2] ^= name == damaged
        Location.of(tmp_path / "model" / name).write_bytes(changed)
    problem = f"cannot read {tmp_path / 'model' / damaged}"
    with pytest.raises(DistRecError, match=re.escape(problem)):
        load(tmp_path / "model")
    assert problem in refused("export", f"run={tmp_path / 'model'}", f"out={tmp_path / 'top.csv'}")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
