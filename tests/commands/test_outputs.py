"""What a command does to `out=` and its surroundings: it loses nothing there, and leaves nothing."""

import json
import os
import pkgutil
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec.config import PrepareConfig
from dist_rec.core.errors import Interrupted
from dist_rec.data.prepare import sources
from dist_rec.data.prepare.sources import locate
from dist_rec.storage.manifest import holds, write_manifest
from dist_rec.storage.steps import Steps, ThisProcess, steps_towards
from dist_rec.storage.storage import Location
from dist_rec.storage.temporary import temporary_folder
from tests.helpers import manifest, run, run_until_killed, snapshot, write_csv

ROWS = [{"user_id": f"u{user}", "item_id": f"i{(user + n) % 9}"} for user in range(12) for n in range(5)]


@pytest.fixture
def likes(tmp_path):
    (tmp_path / "data").mkdir()
    return write_csv(tmp_path / "data" / "likes.csv", ROWS)


@pytest.fixture(scope="module")
def popular(prepared, tmp_path_factory):
    out = tmp_path_factory.mktemp("popular")
    run("train", "popular", f"data={prepared}", f"out={out}", "device=cpu")
    return out


@pytest.fixture(params=["export", "prepare"])
def command(request, popular, likes):
    """The words of a command that writes a folder. Each number gives another result."""
    if request.param == "export":
        return lambda number: ("export", f"run={popular}", f"k={number}")
    return lambda number: ("prepare", f"data={likes}", f"split_seed={number}")


@pytest.fixture
def meanwhile(monkeypatch):
    """Have something happen during the next command, once its first step is done."""

    def schedule(event):
        real = Steps.each

        def each(*arguments, **options):
            monkeypatch.setattr(Steps, "each", real)
            results = real(*arguments, **options)
            event()
            return results

        monkeypatch.setattr(Steps, "each", each)

    return schedule


def publish(out, key, files, before=lambda: None):
    with steps_towards(out, key, ThisProcess()) as steps:
        for name, content in files.items():
            (steps.folder / "result" / name).write_bytes(content)
        before()
        write_manifest(steps.folder / "result", "export", {})
        steps.publish(steps.folder / "result", out)


def contents(out):
    return {name: content for name, content in snapshot(out.uri).items() if name != "_manifest.json"}


@pytest.mark.parametrize("replacing", [False, True])
def test_files_that_arrive_during_a_command_survive(command, meanwhile, tmp_path, replacing):
    out = Location.of(tmp_path / "out")
    run(*command(2), f"out={tmp_path / 'alone'}")
    if replacing:
        run(*command(1), f"out={out}")
    arrivals = {"notes.txt": b"1", "users/mine.csv": b"2", "users/part-00099.parquet": b"3"}
    meanwhile(lambda: [(out / name).write_bytes(content) for name, content in arrivals.items()])
    run(*command(2), f"out={out}")
    assert snapshot(out.uri) == snapshot(tmp_path / "alone") | arrivals


def test_a_run_that_finishes_in_the_same_out_survives(command, meanwhile, likes, tmp_path, refused):
    out, finished = tmp_path / "out", {}

    def train():
        run("train", "popular", f"data={likes}", f"out={out}", "device=cpu")
        finished.update(snapshot(out))

    meanwhile(train)
    assert "has put its run folder" in refused(*command(1), f"out={out}")
    assert snapshot(out) == finished and sorted(os.listdir(tmp_path)) == ["data", "out"]


def test_a_file_that_arrives_under_the_name_of_an_export_survives(popular, meanwhile, tmp_path, refused):
    meanwhile(lambda: (tmp_path / "top.csv").write_text("mine"))
    assert "is not an export" in refused("export", f"run={popular}", f"out={tmp_path / 'top.csv'}")
    assert snapshot(tmp_path) == {"top.csv": b"mine"}


def test_publishing_replaces_our_files_and_no_others(store):
    out = store / "out"
    publish(out, "first", {"a": b"1", "old/b": b"1"})
    publish(out, "second", {"a": b"2"}, lambda: (out / "mine").write_bytes(b"mine"))
    assert contents(out) == {"a": b"2", "mine": b"mine"}
    with pytest.raises(Interrupted, match="mine is not ours to replace"):
        publish(out, "third", {"mine": b"3"})
    assert contents(out) == {"a": b"2", "mine": b"mine"} and holds(out, "export")


def test_on_a_store_two_commands_keep_their_own_steps(bucket):
    out = Location.of(f"{bucket}/two_commands/out")
    publish(out, "slow", {"a": b"slow", "b": b"slow"}, lambda: publish(out, "quick", {"c": b"quick"}))
    assert contents(out) == {"a": b"slow", "b": b"slow"} and out.parent.children() == [out]


def test_on_a_store_a_publisher_waits_for_one_that_has_begun(bucket, monkeypatch):
    out, copying, waiting = Location.of(f"{bucket}/turns/out"), threading.Event(), threading.Event()

    def copy_to(self, target, real=Location.copy_to):
        if "/first/" in self.uri:
            copying.set()
            assert waiting.wait(30)
        real(self, target)

    monkeypatch.setattr(Location, "copy_to", copy_to)
    monkeypatch.setattr("dist_rec.storage.publishing.say", lambda message: waiting.set())
    monkeypatch.setattr("dist_rec.storage.publishing._POLL_SECONDS", 0.05)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(publish, out, "first", {"a": b"1", "b": b"1"})
        publish(out, "second", {"a": b"2"}, lambda: copying.wait(30))
        first.result()
    assert contents(out) == {"a": b"2"}


def test_a_replacement_that_was_cut_short_is_finished_by_the_next_command(command, tmp_path, monkeypatch):
    def move(source, target, real=Location.move_to):
        real(source, target)
        if "/result/" in source.uri and "/result/" not in target.uri:
            raise KeyboardInterrupt

    out = tmp_path / "out"
    run(*command(1), f"out={out}")
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Location, "move_to", move)
        run(*command(2), f"out={out}")
    assert not (out / "_manifest.json").exists()
    for folder in out, tmp_path / "alone":
        run(*command(3), f"out={folder}")
    assert snapshot(out) == snapshot(tmp_path / "alone")


def test_an_output_whose_manifest_lists_no_files_is_replaced_with_its_drafts(command, tmp_path):
    out = tmp_path / "out"
    run(*command(1), f"out={out}")
    earlier = {key: value for key, value in manifest(out).items() if key != "files"}
    (out / "_manifest.json").write_text(json.dumps(earlier))
    (out / "held_out_users.parquet").unlink(missing_ok=True)  # no folder without a list of files had one
    Location.of(out / "users" / ".part-00000.parquet.0123abcd.partial").write_bytes(b"half")
    for folder in out, tmp_path / "alone":
        run(*command(2), f"out={folder}")
    assert snapshot(out) == snapshot(tmp_path / "alone")


def test_a_kill_while_a_shard_is_written_leaves_no_draft(likes, tmp_path):
    words, out = ("prepare", f"data={likes}"), tmp_path / "out"
    in_a_shard = "'user_id' in args[0].column_names"
    run_until_killed("pyarrow.parquet:write_table", in_a_shard, *words, f"out={out}")
    assert list(tmp_path.glob(".out.partial/*/result/*/.part-*.partial"))
    for folder in out, out, tmp_path / "alone":
        run(*words, f"out={folder}")
    assert snapshot(out) == snapshot(tmp_path / "alone")
    assert sorted(os.listdir(tmp_path)) == ["alone", "data", "out"]


def test_the_temporary_folder_of_a_killed_command_goes_with_the_next(likes, tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    words = "prepare", f"data={likes}", f"out={tmp_path / 'out'}"
    with temporary_folder() as in_use:
        run_until_killed("dist_rec.data.read.workspace:Workspace", "True", *words)
        assert len(os.listdir(scratch)) == 2
        run(*words)
        assert list(scratch.iterdir()) == [Path(in_use)]
    assert not os.listdir(scratch)


def test_what_kills_left_in_the_cache_and_in_a_run_is_removed(likes, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "storage"))
    cache, out = tmp_path / "storage" / "prepared", tmp_path / "run"
    old, recent = cache / ".old.partial" / "old" / "begun", cache / ".recent.partial" / "recent" / "begun"
    for file in old, recent:
        Location.of(file).write_bytes(b"")
    os.utime(old, (0, 0))
    words = "train", "popular", f"data={likes}", f"out={out}", "device=cpu"
    run(*words)
    [entry] = cache.glob("[!.]*")
    draft, running_export = out / ".metrics.json.0123abcd.partial", out / ".top.partial/.a.0123abcd.partial"
    for file in draft, running_export, cache / f".{entry.name}.partial" / entry.name / "begun":
        Location.of(file).write_bytes(b"")
    run(*words)
    assert sorted(os.listdir(cache)) == [".recent.partial", entry.name]
    assert running_export.exists() and not draft.exists()


def test_our_outputs_in_the_data_folder_are_not_read_as_data(likes, monkeypatch, capsys):
    folder = likes.parent
    monkeypatch.setenv("DIST_REC_STORAGE", str(folder / "storage"))
    patterns = folder, folder / "**" / "*", folder / "*"
    keys = [locate(PrepareConfig(data=str(pattern))).key for pattern in patterns]
    run("train", "popular", f"data={folder}", f"out={folder / 'runs' / 'a'}", "device=cpu")
    saved = f"run={folder / 'runs' / 'a'}"
    for name in "top.csv", "top.parquet", "top.jsonl", "shards":
        run("export", saved, f"out={folder / name}")
    run("evaluate", saved, f"out={folder / 'scores.json'}")
    run("report", saved, f"out={folder / 'report.html'}")
    Location.of(folder / "storage" / "sentences" / "block.parquet").write_table(pa.table({"vector": [1]}))
    assert [locate(PrepareConfig(data=str(pattern))).key for pattern in patterns] == keys
    assert "files that dist_rec wrote" in capsys.readouterr().err
    for named in "top.csv", "shards", "top.*":
        assert locate(PrepareConfig(data=str(folder / named))).tables["reviews"]


def test_an_export_into_the_folder_of_its_request_gives_the_same_lists_again(popular, tmp_path):
    write_csv(tmp_path / "sold_out.csv", [{"item_id": "jazz-01"}])
    words = "export", f"run={popular}", f"deny={tmp_path}", f"out={tmp_path / 'top.csv'}", "k=2"
    run(*words)
    first = snapshot(tmp_path)
    run(*words)
    assert snapshot(tmp_path) == first


@pytest.mark.parametrize("verb, module", [("evaluate", "score"), ("report", "render")])
def test_a_file_that_arrives_during_an_evaluation_survives(
    popular, tmp_path, monkeypatch, refused, verb, module
):
    real = pkgutil.resolve_name(f"dist_rec.commands.{verb}.run.{module}")

    def arriving(*arguments, **options):
        out.write_text('"mine"')
        return real(*arguments, **options)

    out = tmp_path / {"evaluate": "scores.json", "report": "report.html"}[verb]
    monkeypatch.setattr(f"dist_rec.commands.{verb}.run.{module}", arriving)
    assert "give another" in refused(verb, f"run={popular}", f"out={out}")
    assert snapshot(tmp_path) == {out.name: b'"mine"'}


def test_a_run_named_like_a_table_is_not_read_as_one(article_folder, popular, tmp_path):
    folder = shutil.copytree(article_folder, tmp_path / "articles")
    (folder / "test.parquet").unlink()
    before = locate(PrepareConfig(data=str(folder)))
    shutil.copytree(popular, folder / "train")
    run("evaluate", f"run={popular}", f"out={folder / 'test.json'}")
    assert locate(PrepareConfig(data=str(folder))) == before


def flip_a_byte(file, keep_time=False):
    times, content = (file.stat().st_atime_ns, file.stat().st_mtime_ns), bytearray(file.read_bytes())
    column = pq.read_metadata(file).row_group(0).column(0)
    content[column.data_page_offset + column.total_compressed_size - 1] ^= 0xFF
    file.write_bytes(content)
    if keep_time:
        os.utime(file, ns=times)


DAMAGE = {
    "missing": lambda entry: (entry / "items.parquet").unlink(),
    "cut": lambda entry: os.truncate(entry / "users" / "part-00000.parquet", 100),
    "rotten": lambda entry: flip_a_byte(entry / "users" / "part-00000.parquet", keep_time=True),
    "large and edited": lambda entry: flip_a_byte(entry / "items.parquet"),
    "empty manifest": lambda entry: (entry / "_manifest.json").write_text(""),
    "no manifest": lambda entry: (entry / "_manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_entry_is_rebuilt(likes, monkeypatch, damage):
    if damage.startswith("large"):
        monkeypatch.setattr("dist_rec.storage.integrity._ALWAYS_READ_BYTES", 0, raising=False)
    source = locate(PrepareConfig(data=str(likes)))
    entry = Path(sources.prepare(source).folder.uri)
    whole = snapshot(entry)
    DAMAGE[damage](entry)
    sources.prepare(source)
    assert snapshot(entry) == whole


def test_a_damaged_cache_entry_on_a_store_is_rebuilt(gcs_bucket, likes, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REC_STORAGE", f"{gcs_bucket}/damaged_cache")
    source = locate(PrepareConfig(data=str(likes)))
    file = sources.prepare(source).folder / "items.parquet"
    whole = file.read_bytes()
    (tmp_path / "copy").write_bytes(whole)
    flip_a_byte(tmp_path / "copy")
    file.write_bytes((tmp_path / "copy").read_bytes())
    sources.prepare(source)
    assert file.read_bytes() == whole
