"""A head without CPUs and two worker nodes, with real kills. The last test takes a node away for good."""

import io
import json
import os
import re
import signal
import tempfile
import time
from contextlib import chdir, redirect_stderr, suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from dist_rec.commands.command import model_command_config
from dist_rec.commands.evaluate import user_parts
from dist_rec.commands.export import job
from dist_rec.commands.observers import ConsoleObserver
from dist_rec.commands.train.worker import fit_and_save
from dist_rec.config import TrainConfig
from dist_rec.data.prepared import Prepared
from dist_rec.parallel.world import World
from dist_rec.storage.storage import MANIFEST, Location
from tests.helpers import (
    SMALL_RANK,
    Quiet,
    metrics,
    run,
    run_until_killed,
    same_weights,
    snapshot,
)

pytestmark = pytest.mark.ray
ray = pytest.importorskip("ray")

TRAIN = ["train", "tafa_rank", *SMALL_RANK, "model.negatives=20", "batch_size=6", "epochs=3", "workers=2"]
TRAIN += ["checkpoint_minutes=0"]


@pytest.fixture(scope="module", autouse=True)
def cluster(bucket, prepared, ranker, tmp_path_factory):
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(prefix="ray") as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", scratch)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        noticing = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        nodes = Cluster(
            True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": noticing}
        )
        try:
            for _ in range(2):
                with chdir(tmp_path_factory.mktemp("node")):
                    nodes.add_node(num_cpus=1)
            patch.setenv("RAY_ADDRESS", nodes.address)
            ray.init(log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def unbroken_main(rank, prepared, out):
    torch.distributed.init_process_group("gloo", f"file://{out / 'rendezvous'}", rank=rank, world_size=2)
    config, data = model_command_config(TrainConfig, TRAIN[1:]), Prepared.open(Location.of(prepared))
    results = fit_and_save(config, data, Location.of(out), World.current(torch.device("cpu")), Quiet())
    Location.of(out / "metrics.json").write_json(results)

    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    with World.current(torch.device("cpu")).waiting_for_first():
        if rank == 0:
            time.sleep(1)
            (out / "fitted").touch()
    (out / f"rank {rank} waited").write_text(str((out / "fitted").exists()))


@pytest.fixture(scope="module")
def unbroken(prepared, tmp_path_factory):
    """Two ranks without Ray, which takes longer to start them than they train."""
    (out := tmp_path_factory.mktemp("unbroken")).joinpath(MANIFEST).write_text("{}")
    torch.multiprocessing.spawn(unbroken_main, (prepared, out), nprocs=2)
    return out


def living(class_name):
    return [
        actor
        for actor in ray._private.state.actors().values()
        if actor["State"] == "ALIVE" and actor["ActorClassName"].endswith(class_name)
    ]


def kill_a_training_node(cluster):
    """With its worker: that would outlive its raylet by up to a second, and could finish a short run."""
    node = next(iter(cluster.worker_nodes))
    [worker] = (actor for actor in living("RayTrainWorker") if actor["Address"]["NodeID"] == node.node_id)
    cluster.remove_node(node, allow_graceful=False)
    with suppress(ProcessLookupError):
        os.kill(worker["Pid"], signal.SIGKILL)


def after_second_epoch(monkeypatch, action):
    """The workers wait for the driver's answer there, so the run cannot end first.

    That epoch's checkpoint is still being written, so the epoch may be reported again. It acts only once.
    """
    actions = [action]

    def on_epoch(self, record, real=ConsoleObserver.on_epoch):
        if record["epoch"] == 2 and actions:
            actions.pop()()
        return real(self, record)

    monkeypatch.setattr(ConsoleObserver, "on_epoch", on_epoch)


def test_a_path_that_only_the_driver_sees_is_refused_at_once(
    prepared, ranker, refused, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    private = "/proc/self/cwd"  # each node was started in a folder of its own
    (tmp_path / "mine.csv").write_text("user_id,item_id\na,b\n")
    commands = [
        ("train", "tafa_rank", f"data={prepared}", f"out={private}/run"),
        ("prepare", f"data={private}/mine.csv"),
        ("export", f"run={ranker}", f"out={private}/top.parquet"),
    ]
    for words in commands:
        assert f"does not see {private}/" in refused(*words)
    assert snapshot(tmp_path).keys() == {"mine.csv"}


def test_ranks_wait_for_a_fit_that_outlasts_their_collectives_timeout(unbroken):
    assert (unbroken / "rank 1 waited").read_text() == "True"


GPU_NODES_THAT_NEVER_COME = '[{"CPU": 1, "count": 2}, {"CPU": 48, "GPU": 4, "count": 8}]'


@pytest.mark.parametrize("verb", ["train", "tune", "export", "evaluate"])
def test_a_command_whose_nodes_never_come_says_why_and_gives_up(
    verb, prepared, ranker, refused, tmp_path, monkeypatch
):
    from dist_rec.distributed import waiting
    from dist_rec.distributed.stopwatch import Stopwatch

    def refusing(self, *args, real=waiting.Wait.__init__):
        """The autoscaler's part: the line that Ray logs when the cloud refuses a launch."""
        real(self, *args)
        with open(Path(ray._private.worker._global_node.get_logs_dir_path()) / "monitor.log", "a") as log:
            print(f"INFO -- Failed to launch 1 nodes of type gpu: VcpuLimitExceeded for {verb}", file=log)

    def stopped(self, running, real=Stopwatch.update):
        real(self, running)
        assert self.seconds == 0

    monkeypatch.setattr(waiting.Wait, "__init__", refusing)
    monkeypatch.setattr(Stopwatch, "update", stopped)
    monkeypatch.setenv("DIST_REC_NODES", GPU_NODES_THAT_NEVER_COME)
    trains = verb in ("train", "tune")
    words = ("tafa", f"data={prepared}", f"out={tmp_path}") if trains else (f"run={ranker}",)
    error = refused(verb, *words, "wait_minutes=0.01")
    assert "waiting for a worker with 8 CPU and 1 GPU" in error
    assert f"VcpuLimitExceeded for {verb}. Ask the cloud for a higher quota" in error
    deadline = time.monotonic() + 60  # a request that is left behind would still start a node
    while any(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()) or any(
        actor["State"] == "PENDING_CREATION" for actor in ray._private.state.actors().values()
    ):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_doctor_checks_every_node_and_adds_up_between_them(bucket, capsys):
    run("doctor", f"out={bucket}/root")
    report = capsys.readouterr().out
    assert re.search(r"^nodes \S+, \S+ \(1 CPU\)\n  ok +versions", report, re.MULTILINE)
    assert report.count("wrote, listed, read and deleted") == 2 and "gloo adds up over 3 nodes" in report
    assert not Location.of(f"{bucket}/root").children()


def test_the_nodes_prepare_on_a_store_what_one_process_does(
    bucket, reviews_file, word_encoder, tmp_path, monkeypatch
):
    words = "prepare", f"data={reviews_file}", f"encoder={word_encoder}", "vectors=none", "shard_rows=700"
    with monkeypatch.context() as patch:
        patch.setenv("DIST_REC_STORAGE", f"{bucket}/storage")
        patch.setattr("dist_rec.data.read.workspace.Workspace.__init__", None)  # the driver reads no row
        patch.setattr("dist_rec.data.text.sentences._load", None)
        run(*words, f"out={bucket}/spread")
    monkeypatch.delenv("RAY_ADDRESS")
    run(*words, f"out={tmp_path / 'here'}")
    assert snapshot(f"{bucket}/spread") == snapshot(tmp_path / "here")


def test_the_nodes_export_what_one_process_does_though_a_worker_is_killed(
    bucket, ranker, tmp_path, monkeypatch
):
    from dist_rec.distributed.executor import ClusterExecutor

    def killing(*args, real=ClusterExecutor.run):
        for done, result in enumerate(real(*args)):
            if done == 1:
                os.kill(living("_Worker")[0]["Pid"], signal.SIGKILL)
            yield result

    monkeypatch.setattr(job, "PART_LISTS", 10)
    scoring = "evaluate", f"run={ranker}", "cpus_per_worker=1"
    monkeypatch.setattr(user_parts, "PART_USERS", 20)
    words = "export", f"run={ranker}", "k=5", "format=csv", "cpus_per_worker=1"  # threads change the rounding
    with monkeypatch.context() as patch:
        patch.setattr(ClusterExecutor, "run", killing)
        patch.setattr("dist_rec.models.bundle.Bundle.users", None)  # the driver reads no user
        run(*words, f"out={bucket}/lists")
        run(*scoring, f"out={bucket}/scores.json")
    monkeypatch.delenv("RAY_ADDRESS")
    run(*scoring, f"out={bucket}/here.json")
    assert Location.of(f"{bucket}/scores.json").read_json() == Location.of(f"{bucket}/here.json").read_json()
    run(*words, f"out={tmp_path / 'here'}")
    assert snapshot(f"{bucket}/lists") == snapshot(tmp_path / "here") and len(snapshot(tmp_path)) == 16


@pytest.fixture(scope="module")
def twice_killed(bucket, prepared):
    """A run on the store loses its driver inside the first epoch, and then a worker after the second."""
    words = *TRAIN, f"data={prepared}", f"out={bucket}/run"
    # Step 10's checkpoint is sure to be complete only once step 20's has begun.
    run_until_killed("dist_rec.commands.observers:ConsoleObserver.on_progress", "args[2] == 25", *words)
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(said := io.StringIO()):
        after_second_epoch(patch, lambda: os.kill(living("RayTrainWorker")[0]["Pid"], signal.SIGKILL))
        run(*words)
    return Location.of(f"{bucket}/run"), said.getvalue()


def test_the_same_command_goes_on_after_a_killed_driver(twice_killed):
    assert re.search(r"resuming after epoch (0, step [12]0|1)\n", twice_killed[1].partition("restarting")[0])


def test_a_killed_worker_is_restarted_from_the_last_checkpoint(twice_killed):
    assert re.search(r"resuming after epoch (1, step 20|2)\n", twice_killed[1].partition("restarting")[2])
    assert (twice_killed[0] / "metrics.json").read_json()["world_size"] == 2


def test_a_killed_and_resumed_run_ends_with_an_unbroken_ones_weights(twice_killed, unbroken):
    assert same_weights(twice_killed[0], unbroken)


@pytest.mark.slow
def test_a_killed_tune_keeps_its_finished_trials(prepared, tmp_path, capsys):
    words = "tune", "rp3beta", f"data={prepared}", f"out={tmp_path}", "trials=6"
    run_until_killed("dist_rec.commands.tune.search:say", "args[0].startswith('[2/6]')", *words)
    entries = {file: file.read_bytes() for file in tmp_path.glob("trials/*/trial.json")}
    finished = {file: content for file, content in entries.items() if "status" in json.loads(content)}
    assert 2 <= len(finished) < 6
    run(*words)
    assert all(file.read_bytes() == content for file, content in finished.items())
    assert len((tmp_path / "leaderboard.csv").read_text().splitlines()) == 7 and metrics(tmp_path)["test"]


@pytest.mark.slow
def test_a_killed_node_leaves_the_others_to_finish(
    cluster, prepared, unbroken, tmp_path, monkeypatch, capsys
):
    after_second_epoch(monkeypatch, lambda: kill_a_training_node(cluster))
    run(*TRAIN, f"data={prepared}", f"out={tmp_path}")
    assert "the nodes that are left hold 1 of the 2 workers" in capsys.readouterr().err
    found, expected = metrics(tmp_path), metrics(unbroken)
    assert (found["world_size"], found["epochs_run"]) == (1, 3)
    assert found["history"][0]["loss"] == expected["history"][0]["loss"]
    assert found["test"]["ndcg"] == pytest.approx(expected["test"]["ndcg"], rel=0.1)

    from dist_rec.distributed.cluster import Placement
    from dist_rec.distributed.waiting import await_room

    # A trial that was sized before the loss does not wait for the node either.
    assert not await_room(2, Placement("cpu", cpus=1, gpus=0, slots=2), print)
