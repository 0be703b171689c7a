"""A secret in a URL is used or refused, and is in nothing that is printed, raised or written."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import dist_rec
from dist_rec.core.credentials import bucket_keys, forget_keys
from dist_rec.core.errors import DistRecError, masked
from dist_rec.storage.storage import Location
from tests.helpers import free_port, run

SECRET = "Zq7xW/k9Vb+Tr4mY="
PIECES = "Zq7xW", "k9Vb", "Tr4mY"
LOGIN = f"AKIDEXAMPLE:{SECRET}"


@pytest.fixture(autouse=True)
def no_keys_are_left():
    yield
    forget_keys()


def leaks(*places, text=""):
    """Return the names of the files that hold a piece of the secret, and the text if it does."""
    contents = {file.uri: file.read_bytes() for place in places for file in Location.of(str(place)).files()}
    contents[text] = text.encode()
    return [name for name, content in contents.items() if any(part.encode() in content for part in PIECES)]


def with_login(place):
    return str(place).replace("s3://", f"s3://{LOGIN}@")


@pytest.fixture
def remote(bucket, reviews_file, tmp_path):
    folder = Location.of(f"{bucket}/{tmp_path.name}")
    Location.of(reviews_file).copy_to(folder / "reviews.parquet")
    return folder


def test_commands_with_keys_in_their_urls_work_and_record_none(
    remote, experiment, mlflow_store, tmp_path, monkeypatch, capfd
):
    url = with_login(remote)
    monkeypatch.setenv("DIST_REC_STORAGE", f"{url}/storage")
    monkeypatch.setenv("THE_URL", url)
    (remote / "deny.csv").write_bytes(b"item_id\njazz-01\n")
    data = "data=${oc.env:THE_URL}/reviews.parquet"
    run("train", "popular", data, f"out={url}/run", f"mlflow={experiment.name}")
    run("export", f"run={url}/run", f"deny={url}/deny.csv", f"out={url}/lists")
    run("report", f"run={url}/run", f"out={tmp_path}/report.html", "sample=10")
    model = dist_rec.fit("popular", f"{url}/reviews.parquet", out=f"{url}/fitted")
    assert model.path == f"{remote}/fitted/model"
    assert experiment.runs()[0].data.params["data"] == f"{remote}/reviews.parquet"
    tracked = Path(mlflow_store.removeprefix("sqlite:///")).parent
    assert not leaks(remote, tmp_path, tracked, text="".join(capfd.readouterr()) + repr(model))


def test_requests_are_signed_with_the_keys_of_the_url(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            signatures.append(self.headers["Authorization"])
            self.send_response(200)
            self.send_header("Content-Length", "1")
            self.end_headers()

    signatures = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        assert Location.of("s3://AKIDEXAMPLE:a%2Fb@signed/file").exists()
        server.shutdown()
    assert "Credential=AKIDEXAMPLE/" in signatures[-1]
    assert bucket_keys("signed") == ("AKIDEXAMPLE", "a/b") and bucket_keys("other") is None


@pytest.mark.parametrize(
    "word",
    [
        f"data=s3://{LOGIN}@bucket/absent.csv",
        f"data=s3:/{LOGIN}@bucket/absent.csv",
        f"data='s3://{LOGIN}@bucket/unclosed",
        f"dta=s3://{LOGIN}@bucket/x",
        f"s3://{LOGIN}@bucket/x",
        f"epochs=s3://{LOGIN}@bucket/x",
        f"split_by=s3://{LOGIN}@bucket/x",
        f"preset=s3://{LOGIN}@bucket/x",
        "data=s3://key:Zq7xW@k9Vb/Tr4mY@bucket/x",
        f"data=https://{LOGIN}@localhost/x.csv",
        "data=https://Zq7xW@localhost/x.csv",
        "data=s3://bucket/x.csv?X-Amz-Credential=k9Vb&X-Amz-Signature=Zq7xW",
        f"mlflow=postgresql://{LOGIN}@localhost/db",
    ],
)
def test_no_error_or_traceback_shows_a_secret(word, bucket, monkeypatch, capfd):
    monkeypatch.setenv("DIST_REC_TRACEBACK", "1")
    with pytest.raises(DistRecError) as raised:
        run("train", "popular", word)
    assert not leaks(text="".join([*capfd.readouterr(), *traceback.format_exception(raised.value)]))


@pytest.mark.parametrize("scheme", ["http", "nosuchstore"])
def test_the_password_of_mlflows_address_is_not_shown(scheme, monkeypatch, capfd):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://me:Zq7xW@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(DistRecError, match="MLFLOW_TRACKING_URI") as raised:
        dist_rec.fit("popular", "demo", mlflow="down")
    assert not leaks(text="".join([*capfd.readouterr(), *traceback.format_exception(raised.value)]))


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/user=a@b.org/t=12:30/part-?.csv",
        "gs://anonymous@bucket/x",
        "http://host:5000/a@b and mail to me@example.org",
        "/encoders/small@0123",
    ],
)
def test_an_address_without_a_secret_is_left_alone(text):
    assert masked(text) == text and Location.of(text).uri == text


def test_a_secret_that_a_release_stored_is_neither_shown_nor_copied(remote, tmp_path, capfd):
    folder = tmp_path / "run"
    run("prepare", f"data={remote}/reviews.parquet", f"out={remote}/prepared", "vectors=none")
    run("train", "popular", f"data={remote}/prepared", f"out={folder}")
    old = [*Location.of(folder).files(), remote / "prepared" / "_manifest.json"]
    for file in old:
        if file.name.endswith(".json"):
            file.write_bytes(file.read_bytes().replace(b"s3://", b"s3://AKIDEXAMPLE:Zq7xW%2Fk9Vb@"))
    before = set(leaks(folder, remote))
    (tmp_path / "new.csv").write_text("user_id,item_id,rating\nlistener-0005,jazz-01,5\nnewcomer,jazz-02,5\n")
    run("report", f"run={folder}", f"out={tmp_path}/report.html", "sample=10")
    run("export", f"run={folder}", f"out={tmp_path}/lists")
    run("train", "popular", f"data={remote}/prepared", f"out={tmp_path}/other")
    run("update", f"run={folder}", f"data={tmp_path}/new.csv", "force=true")
    assert before and set(leaks(tmp_path, remote, text="".join(capfd.readouterr()))) <= before


def test_keys_are_not_sent_to_a_running_cluster(remote, refused, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{free_port()}")
    line = refused("prepare", f"data={with_login(remote)}/reviews.parquet")
    assert "AWS_SECRET_ACCESS_KEY" in line and not leaks(text=line)


@pytest.mark.ray
@pytest.mark.slow
def test_the_workers_of_a_private_ray_get_the_keys_and_its_files_do_not(remote):
    pytest.importorskip("ray")
    url = with_login(remote)
    words = ["tune", "autorec", f"data={url}/reviews.parquet", f"out={url}/run", "trials=2", "epochs=1"]
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # short: Ray's socket paths live under it
        keyless = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
        env = keyless | {"RAY_TMPDIR": scratch, "TMPDIR": scratch}
        done = subprocess.run(
            [sys.executable, "-m", "dist_rec", *words], env=env, capture_output=True, text=True, check=True
        )
        assert json.loads((remote / "run" / "metrics.json").read_bytes())["test"]
        assert not leaks(remote, scratch, text=done.stdout + done.stderr)
