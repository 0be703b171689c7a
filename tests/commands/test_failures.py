"""One machine's failures: real kills, and a disk that is really full."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from dist_rec.commands.command import model_command_config
from dist_rec.commands.export import job
from dist_rec.commands.export.run import export
from dist_rec.commands.train.run import train
from dist_rec.config import ExportConfig, PrepareConfig, TrainConfig
from dist_rec.core.errors import Interrupted
from dist_rec.data.interactions.prepare import reading as review_reading
from dist_rec.data.prepare import sources
from dist_rec.data.prepare.sources import locate, prepare
from dist_rec.storage.storage import Location
from tests.helpers import SMALL_RANK, exported_lists, run, run_until_killed, same_weights, snapshot

SAMPLED = [*SMALL_RANK, "model.negatives=20", "batch_size=6", "epochs=2", "checkpoint_minutes=0"]


@pytest.fixture(scope="module")
def unbroken(prepared, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run("train", "tafa_rank", f"data={prepared}", f"out={out}", *SAMPLED)
    return out


def test_a_kill_in_the_middle_of_a_checkpoint_loses_only_that_one(prepared, unbroken, tmp_path, capsys):
    words = "train", "tafa_rank", f"data={prepared}", f"out={tmp_path}", *SAMPLED
    half_written = "args[0].uri.endswith('epoch-000001-step-000000020/average.safetensors')"
    run_until_killed("dist_rec.training.checkpoints:write_tensors", half_written, *words)
    assert len(list(tmp_path.glob("checkpoints/epoch-*"))) == 2 and not (tmp_path / "model").exists()
    run(*words)
    assert "resuming after epoch 1, step 10" in capsys.readouterr().err
    assert same_weights(tmp_path, unbroken)
    assert snapshot(tmp_path / "checkpoints").keys() == snapshot(unbroken / "checkpoints").keys()


@pytest.fixture
def small_disk(tmp_path):
    """A folder on a disk of its own, and a way to change that disk's size."""
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")

    def leave(free):
        size = shutil.disk_usage(disk).used + free
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)

    yield disk, leave
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("room", [0, 0.4, 0.7])
def test_a_full_disk_stops_training_with_one_line_and_it_goes_on_later(
    prepared, unbroken, small_disk, refused, room
):
    disk, leave = small_disk
    words = "train", "tafa_rank", f"data={prepared}", f"out={disk / 'run'}", *SAMPLED
    run(*words, "epochs=1")
    before = snapshot(disk / "run" / "checkpoints"), snapshot(disk / "run" / "model")
    checkpoint_bytes = sum(len(content) for name, content in before[0].items() if name.startswith("epoch-"))
    leave(int(room * checkpoint_bytes))  # for part of the next checkpoint
    assert "No space left on device" in refused(*words)
    assert (snapshot(disk / "run" / "checkpoints"), snapshot(disk / "run" / "model")) == before
    leave(2**23)
    run(*words)
    assert same_weights(disk / "run", unbroken)


@pytest.mark.parametrize("name", ["top.csv", "shards"])
def test_a_full_disk_leaves_the_earlier_export_whole(ranker, small_disk, refused, name):
    disk, leave = small_disk
    words = "export", f"run={ranker}", f"out={disk / name}"
    run(*words, "k=1")
    before = snapshot(disk)
    leave(12_000)
    assert "No space left on device" in refused(*words)
    assert {file: content for file, content in snapshot(disk).items() if ".partial" not in file} == before
    leave(2**23)
    run(*words)
    assert [path.name for path in disk.iterdir() if path.suffix != ".dist_rec"] == [name]


def test_a_killed_prepare_skips_its_finished_shards(reviews_file, prepared, tmp_path, capsys):
    out = tmp_path / "prepared"
    words = (
        "prepare",
        f"data={reviews_file}",
        f"out={out}",
        "vector_dim=8",
        "shard_rows=700",
        "cpus_per_worker=1",
    )
    run_until_killed("dist_rec.data.prepare.texts:write_part", "args[1] == 'part-00002.parquet'", *words)
    assert not out.exists()
    run(*words)
    assert "writing shards: 2 of 3 already done" in capsys.readouterr().err
    assert snapshot(out) == snapshot(prepared) and list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_export_skips_its_finished_parts_unless_a_key_changed(
    ranker, tmp_path, monkeypatch, refused, capsys, changed
):
    def failing(file, *rest, real=job.write_lists):
        if file.name == "part-00002.parquet":
            raise Interrupted("the network is down")
        return real(file, *rest)

    words, k = ("export", f"run={ranker}", f"out={tmp_path / 'top.parquet'}"), 6 if changed else 5
    run("export", f"run={ranker}", f"out={tmp_path / 'whole.parquet'}", f"k={k}")
    monkeypatch.setattr(job, "PART_LISTS", 40)
    with monkeypatch.context() as patch:
        patch.setattr(job, "write_lists", failing)
        assert "the network is down" in refused(*words, "k=5")
    assert not (tmp_path / "top.parquet").exists()
    run(*words, f"k={k}")
    assert ("2 of 4 already done" in capsys.readouterr().err) != changed
    assert exported_lists(tmp_path / "top.parquet") == exported_lists(tmp_path / "whole.parquet")


def test_two_commands_may_prepare_one_source_at_once(reviews_file, tmp_path, monkeypatch):
    build, builds = sources._build, []
    monkeypatch.setattr(sources, "_build", lambda *given: builds.append(given) or build(*given))
    source, out = locate(PrepareConfig(data=str(reviews_file), vectors="none")), Location.of(tmp_path / "out")
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(prepare, [source] * 2, [out] * 2)
    assert one == other and pq.read_table(tmp_path / "out" / "users").num_rows == 150
    assert len(builds) == 1 and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_run_that_is_started_twice_trains_once(prepared, unbroken, tmp_path, capsys):
    words = ["tafa_rank", f"data={prepared}", f"out={tmp_path}", *SAMPLED]
    config = model_command_config(TrainConfig, [*words, "cpus_per_worker=1"])  # threads change the rounding
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(train, [config] * 2)
    assert one == other and same_weights(tmp_path, unbroken)
    assert capsys.readouterr().err.count("training tafa_rank in") == 1


def test_two_exports_to_one_place_leave_one_of_them_whole(ranker, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "PART_LISTS", 10)
    configs = [ExportConfig(run=str(ranker), out=str(tmp_path / "top"), k=k, device="cpu") for k in (3, 4)]
    with ThreadPoolExecutor(2) as threads:
        assert [done.rows for done in threads.map(export, configs)] == [450, 600]
    assert pq.read_table(tmp_path / "top").num_rows in (450, 600)
    assert [path.name for path in tmp_path.iterdir()] == ["top"]


@pytest.mark.parametrize(
    "file, column", [("items.parquet", "train_recent_weight"), ("users/part-00000.parquet", "liked")]
)
def test_prepared_data_that_lost_a_column_is_refused(prepared, refused, tmp_path, file, column):
    data = shutil.copytree(prepared, tmp_path / "data")
    pq.write_table(pq.read_table(data / file).drop_columns(column), data / file)
    said = refused("train", "tafa_rank", f"data={data}", f"out={tmp_path / 'run'}", *SAMPLED)
    assert f"cannot read {data / file}: it has no column {column}" in said


def test_many_tasks_and_chunks_prepare_the_bytes_that_one_does(reviews_file, prepared, tmp_path, monkeypatch):
    rows = pq.read_table(reviews_file)
    (tmp_path / "files").mkdir()
    for number in range(4):
        pq.write_table(rows.take(list(range(number, len(rows), 4))), tmp_path / "files" / f"{number}.parquet")
    monkeypatch.setattr("dist_rec.data.read.files._GROUP_BYTES", 1)
    monkeypatch.setattr(review_reading, "_CHUNK_BYTES", 20_000)
    monkeypatch.setattr("dist_rec.data.read.tables._BLOCK_ROWS", 100)
    monkeypatch.setattr("dist_rec.storage.scratch._BATCH_ROWS", 16)
    monkeypatch.setattr("dist_rec.data.text.tokens._WORTH_COMPILING", 0)
    run("prepare", f"data={tmp_path / 'files'}", f"out={tmp_path / 'out'}", "vector_dim=8", "shard_rows=700")
    assert snapshot(tmp_path / "out") | {"_manifest.json": 0} == snapshot(prepared) | {"_manifest.json": 0}
