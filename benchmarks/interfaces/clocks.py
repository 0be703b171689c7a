"""The CPU seconds of a program with all its processes, of a call, and of a server's answer."""

import http.client
import json
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.interfaces.features import EXAMPLES

_ROUND = 10  # calls between two readings of the clock


def _used_by_family(process: psutil.Process) -> dict[int, float]:
    used = {}
    with suppress(psutil.Error):
        for member in process, *process.children(recursive=True):
            used[member.pid] = sum(member.cpu_times()[:2])
    return used


def _used_by_ended_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def program_seconds(arguments: list[str], folder: Path) -> float:
    """Run Python. The system credits nobody with the time of Ray's workers, so that is sampled."""
    before = _used_by_ended_children()
    sampled: dict[int, float] = {}
    with tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=said, stderr=said)
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            sampled |= _used_by_family(watched)
            time.sleep(0.25)
        if process.returncode:
            said.seek(0)
            raise SystemExit(f"{' '.join(arguments)} failed:\n{said.read()}")
    return max(_used_by_ended_children() - before, sum(sampled.values()))


def work_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def call_seconds(
    call: Callable[[int], object], clock: Callable[[], float] = time.process_time, least: float = 0.05
) -> float:
    """Return the mean over the examples, after one call that builds what is built once."""
    call(0)
    start = clock()
    calls = 0
    while clock() - start < least:
        for example in range(calls, calls + _ROUND):
            call(example % EXAMPLES)
        calls += _ROUND
    return (clock() - start) / calls


class Server:
    """One client asks, and waits for each answer."""

    def __init__(self, process: psutil.Process, port: int) -> None:
        self.process = process
        self.connection = http.client.HTTPConnection("127.0.0.1", port)

    def used(self) -> float:
        return sum(_used_by_family(self.process).values())

    def ask(self, route: str, body: dict[str, Any] | None = None) -> None:
        method, path = route.split()
        self.connection.request(method, path, body and json.dumps(body), {"content-type": "application/json"})
        answer = self.connection.getresponse()
        content = answer.read()
        if answer.status != 200:
            raise SystemExit(f"{route} answered {answer.status}: {content.decode()}")

    def request_seconds(self, route: str, body: Callable[[int], dict[str, Any] | None]) -> float:
        """Another process's clock moves in steps of 10 ms, so this takes longer than a call's timing."""
        return call_seconds(lambda example: self.ask(route, body(example)), self.used, least=0.15)


@contextmanager
def serving(run: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [sys.executable, "-m", "dist_rec", "serve", f"run={run}", f"port={port}"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(psutil.Process(process.pid), port)
            while not _is_ready(server):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(words)} failed")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def _is_ready(server: Server) -> bool:
    try:
        server.ask("GET /health")
    except OSError:
        server.connection.close()
        return False
    return True
