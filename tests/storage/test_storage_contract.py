"""What every kind of storage must do alike: a local folder, S3 and GCS."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pyarrow as pa
import pytest
import torch

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.storage.filesystems import _opened_filesystem
from dist_rec.storage.manifest import claim, holds, write_manifest
from dist_rec.storage.storage import Location, resolve_output
from dist_rec.training.checkpoints import Checkpoints, Position
from tests.helpers import run, snapshot


def names(locations):
    return [location.name for location in locations]


def test_what_is_absent(store):
    absent = store / "absent"
    assert not absent.exists() and not absent.is_folder()
    assert absent.children() == absent.files() == [] and not holds(absent, "run")
    absent.delete()
    with pytest.raises(DistRecError, match="no such file"):
        absent.read_bytes()
    with pytest.raises(DistRecError, match="absent: no such file"):
        absent.share_to(store / "shared")


def test_listing_and_deleting(store):
    for name in "a/deep/er/1", "a/2", "ab/3", "a.txt":
        (store / name).write_bytes(name.encode())
    assert names(store.children()) == ["a", "a.txt", "ab"]
    assert names((store / "a").children()) == ["2", "deep"]
    assert (store / "a").sizes() == {"2": 3, "deep/er/1": 11}
    assert (store / "a" / "deep").is_folder() and not (store / "a.txt").is_folder()
    (store / "a").delete()
    assert not (store / "a").exists() and snapshot(store.uri) == {"a.txt": b"a.txt", "ab/3": b"ab/3"}


@pytest.mark.parametrize("name", ["day=1/é ü.csv", "${x}[1]+,&.csv"])
def test_odd_names(store, name):
    (store / name).write_bytes(b"content")
    assert snapshot(store.uri) == {name: b"content"}
    (store / name).delete()
    assert not store.files()


@pytest.mark.parametrize("most_copied", [0, 100])
def test_a_write_replaces_a_file_whole_or_leaves_it(store, monkeypatch, most_copied):
    monkeypatch.setattr("dist_rec.storage.storage._MOST_COPIED_BYTES", most_copied)
    old, new = store / "old", store / "new"
    old.write_bytes(b"")
    stamp = old.stamp()
    old.write_bytes(b"whole")
    for file in old, new:
        with pytest.raises(KeyError), file.writing() as stream:
            stream.write(b"half")
            raise KeyError
    assert snapshot(store.uri) == {"old": b"whole"} and old.stamp() != stamp


def test_tables_copies_and_moves(store, tmp_path):
    table, disk = pa.table({"id": ["a", "é"], "count": [1, 2]}), Location.of(tmp_path)
    (disk / "up" / "in" / "table.parquet").write_table(table)
    write_manifest(disk / "up", "run", {})
    for source, target in pairwise([disk / "up", store / "one", store / "two", disk / "down"]):
        source.copy_folder_to(target)
    assert snapshot(tmp_path / "down") == snapshot(tmp_path / "up") and holds(store / "two", "run")
    file, moved = store / "two" / "in" / "table.parquet", store / "two" / "moved.parquet"
    file.move_to(moved)
    assert not file.exists() and moved.read_table(["count"]) == table.select(["count"])
    assert moved.digest() == (disk / "up" / "in" / "table.parquet").digest()


def test_only_an_empty_folder_or_our_own_may_be_claimed(store):
    claim(store / "new", "export")
    (store / "ours" / "part").write_bytes(b"")
    write_manifest(store / "ours", "export", {})
    claim(store / "ours", "export")
    with pytest.raises(DistRecError, match="holds other files"):
        claim(store / "ours", "run")
    (store / "ours" / "below" / "mine").write_bytes(b"")
    with pytest.raises(DistRecError, match=r"holds other files \(below/mine\)"):
        claim(store / "ours", "export")


def test_the_latest_complete_checkpoint_is_found(store):
    checkpoints = Checkpoints(store / "checkpoints")
    for epoch in 1, 2:
        checkpoints.save(Position(epoch=epoch), {"weights": {"w": torch.tensor([epoch])}})
    (checkpoints.folder / "epoch-000003-step-000000000" / "weights.safetensors").write_bytes(b"half")
    assert checkpoints.position().epoch == 2 and checkpoints.read("weights")["w"].tolist() == [2]
    assert len(checkpoints.folder.children()) == 2


@pytest.fixture
def throttling(request, monkeypatch):
    """A store of one object, which answers its first requests with 503 as S3 and GCS do when throttling."""
    content = b"content"
    metadata = b'{"bucket": "throttled", "name": "object", "size": "7", "generation": "1"}'
    slow_down = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            refusing = len(server.asked) <= server.refusals
            body = slow_down if refusing else metadata if self.path.startswith("/storage/") else content
            self.send_response(503 if refusing else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.refusals = [], 0
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
        for name, value in (settings | {"REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("dist_rec.storage.filesystems._S3_ATTEMPTS", 3)
        monkeypatch.setattr("dist_rec.storage.filesystems._GCS_RETRY_SECONDS", 3)
        _opened_filesystem.cache_clear()
        server.file = Location.of(f"{request.param}://throttled/object")
        server.file.resolve()
        server.asked.clear()
        yield server
        _opened_filesystem.cache_clear()
        server.shutdown()


@pytest.mark.parametrize("throttling", ["s3", "gs"], indirect=True)
def test_a_throttled_request_is_sent_again(throttling):
    throttling.refusals = 1
    assert throttling.file.info().size == 7 and len(throttling.asked) >= 2


@pytest.mark.parametrize("throttling", ["s3", "gs"], indirect=True)
def test_retries_back_off_and_end(throttling):
    """Without backoff, pyarrow asks S3 about thirty times in six seconds."""
    throttling.refusals = 1000
    with pytest.raises(Interrupted, match="cannot read"):
        throttling.file.read_bytes()
    assert 2 <= len(throttling.asked) <= 5


@pytest.mark.ray
@pytest.mark.slow
def test_tuning_gives_the_same_lists_on_every_store(prepared, bucket, gcs_bucket, tmp_path):
    from dist_rec.distributed.cluster import connected

    roots = [Location.of(root) / "contract_tune" for root in (tmp_path, bucket, gcs_bucket)]
    with connected():
        for root in roots:
            grid = "search.model.l2=[10,300]", "model.dim=8", "epochs=1", "device=cpu", "refit=false"
            run("tune", "autorec", f"data={prepared}", f"out={root}/run", *grid)
            run("export", f"run={root}/run", f"out={root}/top.csv", "k=3")
            assert (root / "run" / "leaderboard.csv").read_bytes().count(b"complete") == 2
            assert [name for name in root.listing() if "/." in f"/{name}"] == [".top.csv.dist_rec"]
    assert len({(root / "top.csv").read_bytes() for root in roots}) == 1


def test_in_any_job_a_relative_out_counts_from_the_storage_root(storage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_manifest(Location.of("earlier"), "run", {})
    assert resolve_output("runs/new").uri == f"{tmp_path}/runs/new"
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert resolve_output("runs/new").uri == f"{storage}/runs/new"
    assert resolve_output("earlier").uri == f"{tmp_path}/earlier"
    assert resolve_output("/mounted/run").uri == "/mounted/run"
