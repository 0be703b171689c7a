"""Data sets and vectors by name, against a local server that stands in for the publishers."""

import base64
import gzip
import hashlib
import io
import json
import os
import stat
import threading
import traceback
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow.parquet as pq
import pytest

from dist_rec.core.errors import DistRecError
from dist_rec.data.read.downloads import SHA256, data_file
from dist_rec.storage.readers import usual_mode
from tests.helpers import manifest, prepared_rows, run

REVIEWS = [
    {"reviewerID": f"u{n}", "asin": "a", "overall": 5, "reviewText": "swing" if n < 2 else "other"}
    for n in range(5)
]
AMAZON = "/reviews_Digital_Music_5.json.gz"


@pytest.fixture
def server(tmp_path, monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("glove.6B.50d.txt", "swing 1 2\nelse 3 4\n")
    content = {
        AMAZON: gzip.compress("\n".join(map(json.dumps, REVIEWS)).encode()),
        "/glove.6B.zip": archive.getvalue(),
    }
    monkeypatch.setitem(SHA256, "glove.6B.zip", hashlib.sha256(archive.getvalue()).hexdigest())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.asked.append(self.path)
            httpd.login = self.headers["Authorization"]
            self.path = self.path.partition("?")[0]
            if httpd.statuses:
                self.send_response(httpd.statuses.pop(0))
                self.send_header("Retry-After", str(httpd.retry_after))
                return self.end_headers()
            if self.path not in content:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content[self.path]) + httpd.missing))
            self.end_headers()
            return self.wfile.write(content[self.path])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.asked, httpd.missing = [], 0
        httpd.statuses, httpd.retry_after, httpd.pauses = [], 0, []
        monkeypatch.setattr("dist_rec.data.read.downloads.sleep", httpd.pauses.append)
        threading.Thread(target=httpd.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("DIST_REC_MIRROR", f"http://127.0.0.1:{httpd.server_port}")
        monkeypatch.setenv("DIST_REC_DOWNLOADS", str(tmp_path / "downloads"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield httpd
        httpd.shutdown()


def test_named_data_and_vectors_download_once(server, tmp_path):
    for out in "one", "other":
        run("prepare", "data=amazon_digital_music", "vectors=glove.6B.50d", f"out={tmp_path / out}")
    assert server.asked == [AMAZON, "/glove.6B.zip"]
    assert len(prepared_rows(tmp_path / "other")) == 5
    assert pq.read_table(tmp_path / "other" / "vocabulary.parquet")["vector"].to_pylist() == [[1, 2]]


def test_a_broken_download_is_not_kept(server, refused, tmp_path):
    assert "404" in refused("prepare", "data=amazon_cds")
    assert not server.pauses
    server.missing = 100
    assert "cannot download" in refused("prepare", "data=amazon_digital_music")
    assert server.asked.count(AMAZON) == 6 and not list((tmp_path / "downloads").iterdir())


@pytest.mark.parametrize("retry_after", [0, 30])
def test_a_throttled_download_is_retried_with_backoff(server, retry_after):
    server.statuses, server.retry_after = [429, 503, 500], retry_after
    assert gzip.decompress(data_file("amazon_digital_music").read_bytes()).count(b"reviewerID") == 5
    first, second, third = server.pauses
    assert (first == second == third == 30) if retry_after else (1 <= first < second < third <= 6)


def test_a_damaged_download_is_fetched_again(server, refused, tmp_path):
    file = data_file("amazon_digital_music")
    file.write_bytes(file.read_bytes()[:-20])
    words = "prepare", "data=amazon_digital_music", f"out={tmp_path / 'out'}"
    assert "was damaged, so it was removed" in refused(*words)
    run(*words)
    assert len(prepared_rows(tmp_path / "out")) == 5


def test_an_archive_that_is_not_the_pinned_one_is_not_unpacked(server, refused, tmp_path, monkeypatch):
    monkeypatch.setitem(SHA256, "glove.6B.zip", "0" * 64)
    assert "is not the published file" in refused("prepare", "data=demo", "vectors=glove.6B.50d")
    assert not list((tmp_path / "downloads").iterdir())


def test_a_download_is_as_readable_as_any_new_file(server):
    assert stat.S_IMODE(os.stat(data_file("amazon_digital_music").uri).st_mode) == usual_mode()


def test_a_mirrors_password_and_signature_are_sent_and_never_shown(server, monkeypatch, capsys):
    address = f"127.0.0.1:{server.server_port}"
    monkeypatch.setenv("DIST_REC_MIRROR", f"http://reader:hunter2%2F@{address}/?pass=hunter3")
    server.statuses = [503]
    data_file("amazon_digital_music")
    assert server.asked[-1] == f"{AMAZON}?pass=hunter3"
    assert base64.b64decode(server.login.removeprefix("Basic ")) == b"reader:hunter2/"
    with pytest.raises(DistRecError, match="404") as raised:
        data_file("amazon_cds")
    shown = "".join([*capsys.readouterr(), *traceback.format_exception(raised.value)])
    assert address in shown and "hunter" not in shown


def test_one_year_of_yelps_reviews_is_kept(tmp_path, refused):
    dates = ["2012-12-31 23:59:59", "2013-01-01 00:00:00", "2013-12-31 23:59:59", "2015-01-01 00:00:00"]
    rows = [{"user_id": "u", "business_id": str(n), "stars": 5, "date": date} for n, date in enumerate(dates)]
    (tmp_path / "review.json").write_text("\n".join(map(json.dumps, rows)))
    run("prepare", f"data={tmp_path / 'review.json'}", "year=2013", f"out={tmp_path / 'out'}")
    assert [row["item_id"] for row in prepared_rows(tmp_path / "out")] == ["1", "2"]
    assert manifest(tmp_path / "out")["report"]["dropped: not of 2013"] == 2
    assert "year=2014" in refused("prepare", f"data={tmp_path / 'review.json'}", "year=2014")
