"""What is made from a private file is as private, and what is made from a public one is as public."""

import os
import pickle
import shutil
import stat
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import dist_rec
from dist_rec.data.read.files import find_files
from dist_rec.storage.readers import command_scope
from dist_rec.storage.storage import Location
from tests.helpers import run


@pytest.fixture
def place(reviews_file, monkeypatch):
    """A folder that everyone may enter, unlike pytest's. It has a file of rows and the storage root."""
    earlier = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        monkeypatch.setenv("DIST_REC_STORAGE", f"{folder}/made/storage")
        os.mkdir(f"{folder}/in")
        shutil.copyfile(reviews_file, f"{folder}/in/rows.parquet")
        yield Path(folder)
    os.umask(earlier)


def files_in(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


def modes(folder):
    return {stat.S_IMODE(file.stat().st_mode) for file in files_in(folder)}


def train(place, name="run", *words):
    run("train", "rp3beta", f"data={place}/in/rows.parquet", f"out={place}/made/{name}", *words)
    return place / "made" / name


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_every_command_passes_the_mode_of_the_data_on(mode, place, capsys):
    source, made = place / "in" / "rows.parquet", place / "made"
    source.chmod(mode)
    if os.getuid() == 0:
        os.chown(source, -1, 4321)
    folder = train(place)
    assert ("rows.parquet is private" in capsys.readouterr().err) == (mode != 0o644)
    run("export", f"run={folder}", f"out={made}/lists")
    run("export", f"run={folder}", f"out={made}/top.csv")
    run("evaluate", f"run={folder}", f"out={made}/scores.json")
    if mode == 0o600:
        run("report", f"run={folder}", f"out={made}/report.html", "sample=10")
    rows = pq.read_table(source).drop_columns("split").slice(0, 3).to_pylist()
    dist_rec.load(folder).update([row | {"user_id": "newcomer"} for row in rows], force=True)
    assert modes(made) == {mode}
    if mode == 0o640:
        assert {file.stat().st_gid for file in files_in(made)} == {source.stat().st_gid}


def test_the_cache_follows_a_later_change_of_mode(place):
    for mode in 0o644, 0o600, 0o644:
        (place / "in" / "rows.parquet").chmod(mode)
        shutil.rmtree(place / "made" / "run", ignore_errors=True)
        train(place)
        assert modes(place / "made") == {mode}


def test_a_run_keeps_its_mode_when_the_cache_takes_another(place):
    (place / "in" / "rows.parquet").chmod(0o600)
    first = train(place, "first")
    (place / "in" / "rows.parquet").chmod(0o644)
    second = train(place, "second")
    assert (modes(first), modes(second)) == ({0o600}, {0o644})


def test_a_run_shares_no_file_with_prepared_data_even_after_an_erasure(place):
    (place / "nobody.csv").write_text("user_id\nnobody\n")
    run("prepare", f"data={place}/in/rows.parquet", f"out={place}/prepared", "shard_rows=200")
    words = "train", "popular", f"data={place}/prepared", f"out={place}/run"
    run(*words)
    assert {file.stat().st_nlink for file in files_in(place / "prepared")} == {1}
    run("update", f"run={place}/run", f"remove_users={place}/nobody.csv", "force=true")
    run(*words, "replace=true")
    assert {file.stat().st_nlink for file in files_in(place / "prepared")} == {1}


def test_any_private_input_counts_but_only_for_its_own_command(place):
    folder, users = train(place), place / "in" / "users.csv"
    users.write_text("user_id\nlistener-0005\n")
    users.chmod(0o600)
    run("export", f"run={folder}", f"users={users}", f"out={place}/theirs")
    run("export", f"run={folder}", f"out={place}/everyones")
    assert (modes(place / "theirs"), modes(place / "everyones")) == ({0o600}, {0o644})


def test_a_closed_folder_counts_unless_the_output_is_in_one_too(place):
    (place / "in").chmod(0o700)
    dist_rec.fit("popular", place / "in" / "rows.parquet", out=place / "in" / "run")
    assert modes(place / "made") == {0o600}
    place.chmod(0o700)
    assert modes(train(place)) == {0o644}


def test_an_access_list_is_passed_on_and_not_taken_for_the_groups_right(place):
    # The owner, user 4321, the group, the mask and the others, as Linux stores them.
    entries = (1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(place / "in" / "rows.parquet", "system.posix_acl_access", listed)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    train(place)
    assert {os.getxattr(file, "system.posix_acl_access") for file in files_in(place / "made")} == {listed}


def test_a_worker_learns_the_readers_from_the_location_that_it_is_sent(place):
    (place / "in" / "rows.parquet").chmod(0o600)
    with command_scope():
        find_files(Location.of(place / "in"))
        sent = pickle.dumps(Location.of(place / "made" / "part"))
    worker = "import pickle, sys; pickle.load(sys.stdin.buffer).write_bytes(b'')"
    subprocess.run([sys.executable, "-c", worker], input=sent, check=True)
    assert modes(place / "made") == {0o600}


@pytest.mark.ray
@pytest.mark.slow
def test_the_trials_of_a_search_keep_the_mode(place):
    (place / "in" / "rows.parquet").chmod(0o600)
    run("tune", "autorec", f"data={place}/in/rows.parquet", f"out={place}/made/run", "trials=2", "epochs=1")
    assert modes(place / "made") == {0o600}
