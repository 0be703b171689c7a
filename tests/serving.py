"""A real server on loopback, for the tests of `serve`."""

import shutil
import socket
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx

from dist_rec.config import ServeConfig
from dist_rec.server import scheduling
from dist_rec.server.app import new_app
from dist_rec.server.running import http_server
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Base, publish
from tests.helpers import manifest, model_files


@contextmanager
def server(run, token=None, quick_wait=600, quick_turn=600, **keys):
    """Yields a client of it. No request waits too long, or a pause of this process would fail a test."""
    switch_interval = sys.getswitchinterval()
    config = ServeConfig(run=str(run), device="cpu", cpus_per_worker=1, poll_seconds=0.02, **keys)
    with patch.multiple(scheduling, _QUICK_WAIT=quick_wait, _QUICK_TURN=quick_turn):
        running = http_server(new_app(config, token), config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=running.run, args=[[listener]])
        thread.start()
        try:
            with client_of(listener.getsockname()[1], token) as client:
                yield client
        finally:
            running.should_exit = True
            thread.join()
            sys.setswitchinterval(switch_interval)


def client_of(port, token=None):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=60)


def publish_copy(model, damaged=None):
    """The current version once more, as a new one."""
    source = model_files(model)
    draft = Location.of(model) / "versions" / Base.of(Location.of(model)).name
    shutil.copytree(source, draft.uri)
    if damaged:
        file = next(Path(draft.uri).rglob(damaged))
        file.write_bytes(file.read_bytes()[:100] + bytes(200) + file.read_bytes()[300:])
    publish(Location.of(model), draft, manifest(source))
    return draft.name


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if found := condition():
                return found
        except httpx.TransportError:
            pass
        assert time.monotonic() < deadline
        time.sleep(0.03)
