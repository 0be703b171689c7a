"""The `serve` command, in one process and in several."""

import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

pytest.importorskip("fastapi")

import psutil
from prometheus_client.parser import text_string_to_metric_families

from dist_rec import fit
from dist_rec.server.peers import Peers, Status, combined
from tests.helpers import free_port
from tests.serving import client_of, eventually, publish_copy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")
WITHOUT_RAY = (
    "import runpy, sys; sys.modules['ray'] = None; runpy.run_module('dist_rec', run_name='__main__')"
)
FRESH = {"connection": "close"}  # so each request may reach another worker


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    rows = [{"user_id": user, "item_id": (user + step) % 20} for user in range(30) for step in range(8)]
    return fit("rp3beta", rows, out=tmp_path_factory.mktemp("workers"), device="cpu")


@contextmanager
def command(folder, log, *words):
    """Yield the process and a client, once it serves."""
    port = free_port()
    keys = f"run={folder}", f"port={port}", "device=cpu", "poll_seconds=0.05"
    with log.open("w") as said:
        process = psutil.Popen([sys.executable, "-c", WITHOUT_RAY, "serve", *keys, *words], stderr=said)
    try:
        eventually(lambda: "serving at" in log.read_text() or process.poll() is not None, 180)
        with client_of(port) as client:
            client.headers.update(FRESH)
            yield process, client
    finally:
        if process.is_running():
            process.terminate()
            process.wait(60)


def ask(client):
    return client.post("/v1/recommend", json={"user_id": 3}).json()


def series(client, name):
    families = list(text_string_to_metric_families(client.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return {",".join(sample.labels.values()): sample.value for sample in samples}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shared_folder(worker):
    return next(Path(file.path).parent for file in worker.open_files() if file.path.endswith(".db"))


def test_workers_act_as_one_server(model, tmp_path, refused):
    folder = shutil.copytree(model.path, tmp_path / "model")
    log = tmp_path / "log"
    with command(folder, log, "workers=2") as (process, client):
        workers = process.children()
        shared = shared_folder(workers[0])
        assert [ask(client)["items"] for _ in range(40)] == [model.recommend(3).to_list()] * 40
        eventually(lambda: series(client, "dist_rec_requests_total")["/v1/recommend,200"] == 40)
        eventually(lambda: series(client, "process_cpu_seconds_total").keys() == {"0", "1"})
        assert all(b"/v1/recommend" in (shared / f"counter_{n}.db").read_bytes() for n in (0, 1))
        assert "cannot listen" in refused("serve", f"run={folder}", f"port={client.base_url.port}")

        version = publish_copy(folder)
        eventually(lambda: client.get("/health").json()["version"] == version)
        assert {ask(client)["version"] for _ in range(20)} == {version}
        assert series(client, "dist_rec_model_info") == {f"rp3beta,{version}": 1}
        assert series(client, "dist_rec_versions_total") == {"taken": 1}

        workers[0].kill()
        eventually(lambda: "status -9, and is replaced" in log.read_text())
        assert ask(client)["version"] == version
        eventually(lambda: len(series(client, "process_cpu_seconds_total")) == 2)
        eventually(lambda: series(client, "dist_rec_requests_total")["/v1/recommend,200"] == 61)

        folder.rename(tmp_path / "away")
        workers[1].kill()
        eventually(lambda: "a worker could not start" in log.read_text())
        assert ask(client)["version"] == version

        eventually(lambda: len(process.children()) == 2)
        workers = process.children()
        process.terminate()
        assert process.wait(60) == 0
    assert all(map(has_ended, workers)) and not shared.exists()
    assert "Traceback" not in log.read_text()


def test_workers_end_when_their_supervisor_is_killed(model, tmp_path):
    with command(model.path, tmp_path / "log", "workers=2") as (process, _):
        workers = process.children()
        shared = shared_folder(workers[0])
        process.kill()
        process.wait()
        eventually(lambda: all(map(has_ended, workers)) and not shared.exists())


def test_one_worker_is_the_process_itself(model, tmp_path):
    with command(model.path, tmp_path / "log", "workers=1") as (process, client):
        assert ask(client)["items"] == model.recommend(3).to_list() and not process.children()
        process.terminate()
        assert process.wait(60) in (0, -signal.SIGTERM)


def test_a_model_that_cannot_be_loaded_is_told_of_once(tmp_path):
    words = "serve", f"run={tmp_path}/none", f"port={free_port()}", "device=cpu", "workers=2"
    ended = subprocess.run([sys.executable, "-c", WITHOUT_RAY, *words], capture_output=True, text=True)
    assert ended.returncode == 1 and re.fullmatch(r"error: run=\S+: no such folder\n", ended.stderr)


def test_any_worker_reports_the_version_and_the_faults_of_all(tmp_path):
    behind = Status(1, float("inf"), "old", 1.0, "new", None)
    ahead = Status(2, float("inf"), "new", 2.0, None, None)
    first = Peers(tmp_path, 0)
    second = Peers(tmp_path, 1)
    first.publish(behind)
    second.publish(ahead)
    assert combined([ahead, *second.others().values()]) == behind
    assert first.is_first() and not second.is_first()

    second.publish(ahead._replace(time=-100))
    assert "has not responded" in combined([behind, *first.others().values()]).fault
    first.withdraw()
    assert second.is_first()


def test_replicas_have_no_workers(model, refused):
    assert "replicas= counts" in refused("serve", f"run={model.path}", "workers=2", "replicas=1")
