"""`serve` under the load generator wrk, which must be on the PATH.

usage: python -m benchmarks.server_load RUN [ray]

It is compared with a plain FastAPI wrapper, and then meets half of its capacity, ten times what may wait, and
twenty new versions and a damaged one. With `ray`, the same load also goes to one replica on Ray Serve.
"""

import json
import math
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dist_rec.config import ServeConfig
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Base, publish

SECONDS, CONNECTIONS, SWAPS = 5, 64, 20
# wrk sends a connection's next request when the last is answered. With a pause, its rate can be set.
SCRIPT = """
local users = {%s}
wrk.method, wrk.headers["content-type"] = "POST", "application/json"
function request() return wrk.format(nil, nil, nil, users[math.random(#users)]) end
%s
function done(summary, latency)
  local e = summary.errors
  print(summary.requests, e.status, e.connect + e.read + e.write + e.timeout, summary.duration / 1e6,
        latency:percentile(50) / 1000, latency:percentile(99) / 1000)
end
"""


class Load(NamedTuple):
    requests: float
    refused: float
    broken: float
    seconds: float
    median: float
    slowest: float

    @property
    def rate(self) -> float:
        return (self.requests - self.refused) / self.seconds

    def __str__(self) -> str:
        times = f"median {self.median:.1f} ms, 99th percentile {self.slowest:.1f} ms"
        return f"{self.rate:7,.0f} a second, {times}; {self.refused:,.0f} refused, {self.broken:,.0f} broken"


class Server(NamedTuple):
    url: str
    process: psutil.Process
    users: list[str]

    def start_load(
        self, folder: Path, connections: int, seconds: int, pause: float = 0
    ) -> subprocess.Popen[str]:
        bodies = ", ".join(f"[==[{json.dumps({'user_id': user})}]==]" for user in self.users)
        delay = f"function delay() return math.random(0, {math.ceil(2 * pause)}) end" if pause else ""
        (script := folder / "load.lua").write_text(SCRIPT % (bodies, delay))
        words = f"-c{connections}", f"-d{seconds}s", "--timeout", "20s", "-s", str(script)
        return subprocess.Popen(
            ["wrk", "-t1", *words, f"{self.url}/v1/recommend"], stdout=subprocess.PIPE, text=True
        )

    def load(self, folder: Path, connections: int = CONNECTIONS, pause: float = 0) -> Load:
        return finished(self.start_load(folder, connections, SECONDS, pause))

    def get(self, path: str) -> dict[str, str]:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path) as answer:
            return json.load(answer)


def finished(wrk: subprocess.Popen[str]) -> Load:
    return Load(*map(float, wrk.communicate()[0].splitlines()[-1].split()))


@contextmanager
def running(words: list[str], users: list[str], folder: Path) -> Iterator[Server]:
    """The last of the `words` is followed by the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [sys.executable, "-m", *words[:-1], f"{words[-1]}{port}"], stderr=subprocess.DEVNULL
    )
    try:
        server = Server(f"http://127.0.0.1:{port}", psutil.Process(process.pid), users)
        while process.poll() is None:
            with suppress(OSError):
                server.get("/openapi.json")
                break
            time.sleep(0.2)
        finished(server.start_load(folder, 8, 2))
        yield server
    finally:
        process.terminate()
        process.wait()


def measure(server: Server, folder: Path, title: str) -> Load:
    print(f"{title:<34}{(full := server.load(folder))}")
    pause = 1000 * CONNECTIONS / (full.rate / 2)
    half = server.load(folder, pause=pause - server.load(folder, pause=pause).median)
    print(f"{'  at half of that':<34}{half}", flush=True)
    return full


def swaps(server: Server, model: Path, folder: Path) -> None:
    wrk, memory = server.start_load(folder, 16, 3600), []
    for number in range(SWAPS + 1):
        bundle = Bundle.open(Location.of(model))
        draft = bundle.folder / "versions" / Base.of(bundle.folder).name
        shutil.copytree(bundle.version.folder.uri, draft.uri)
        if number == SWAPS:
            (draft / "weights/small.safetensors").write_bytes(b"damaged")
        publish(bundle.folder, draft, bundle.manifest)
        while draft.name not in server.get("/health").values():
            time.sleep(0.05)
        time.sleep(0.3)
        memory.append(server.process.memory_info().rss / 2**20)
    wrk.send_signal(2)
    print(f"{f'  with {SWAPS} swaps and a damaged one':<34}{finished(wrk)}")
    print(
        "  MiB after swaps 1, 5, 10, 15 and 20:",
        *(f"{memory[n]:,.0f}" for n in (0, 4, 9, 14, 19)),
        flush=True,
    )


def main(run: str, on_ray: bool, folder: Path) -> None:
    bundle = Bundle.open(Location.of(run))
    model, users = (
        shutil.copytree(bundle.folder.uri, folder / "model"),
        bundle.ids("users")[:2000].to_pylist(),
    )
    print(f"{bundle.manifest['name']}, {bundle.sizes.items:,} items, {CONNECTIONS} connections")
    with running(["benchmarks.plain_server", str(model), ""], users, folder) as server:
        print(f"{'plain FastAPI':<34}{(plain := server.load(folder))}", flush=True)
    words = ["dist_rec.serve", f"run={model}", "poll_seconds=0.2"]
    if on_ray:
        with running([*words, "replicas=1", "port="], users, folder) as server:
            measure(server, folder, "serve replicas=1, on Ray Serve")
            print(f"{'  ten times what may wait':<34}{server.load(folder, 10 * ServeConfig.max_waiting)}")
    with running([*words, "port="], users, folder) as server:
        ours = measure(server, folder, "serve")
        swaps(server, model, folder)
        print(f"{'  ten times what may wait':<34}{server.load(folder, 10 * ServeConfig.max_waiting)}")
    print(f"serve answers {ours.rate / plain.rate:.1f} times as many as plain FastAPI")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2:] == ["ray"], Path(scratch))
