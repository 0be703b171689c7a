"""A real server on loopback, for the tests of `serve`."""

import socket
import sys
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import uvicorn

from dist_rec.config import ServeConfig
from dist_rec.server import batching
from dist_rec.server.app import new_app


@contextmanager
def server(run, token=None, **keys):
    """Yields a client of it. No request waits too long, or a pause of this process would fail a test."""
    switch_interval = sys.getswitchinterval()
    app = new_app(
        ServeConfig(run=str(run), device="cpu", cpus_per_worker=1, poll_seconds=0.02, **keys), token
    )
    running = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener, patch.object(batching, "_LONGEST_WAIT", 600):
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
