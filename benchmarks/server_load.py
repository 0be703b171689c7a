"""`serve` under the load generator wrk, which must be on the PATH and shares the cores.

usage: python -m benchmarks.server_load RUN [PART ...] [--against CHECKOUT RUN] [--seconds 3]

It asks for known users, and for users with a visit of ten events and a filter: as fast as it answers, at half
of that rate, and under overload. `--against` compares another checkout, which serves a RUN of its own.
The parts add:

  plain     a FastAPI route round `recommend`
  single    `workers=1`
  ray       one replica on Ray Serve
  swaps     twenty new versions and a damaged one, under load
"""

import argparse
import json
import os
import random
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pyarrow.compute as pc

from benchmarks.fixed_rate import WARM_SECONDS, offer
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Base, publish

ROOT = Path(__file__).parents[1]
CONNECTIONS = 64
MANY_CONNECTIONS = 2560  # ten times the places of two workers
POOL = 4000  # connections from which a fixed rate is offered
SWAPS = 20
BODIES = 4000
# wrk sends a connection's next request when the last is answered. With a `rate`, it waits for the next free
# time of a Poisson schedule. So the rate is offered whatever the answers, unless no connection is free.
SCRIPT = """
local requests, last = {}, 0
wrk.method, wrk.headers["content-type"] = "POST", "application/json"
function init(args)
  for body in io.lines(args[1]) do requests[#requests + 1] = wrk.format(nil, nil, nil, body) end
  local rate = tonumber(args[2])
  if rate == 0 then delay = nil return end
  local ffi = require("ffi")
  ffi.cdef("int gettimeofday(long *time, void *zone);")
  local time, due = ffi.new("long[2]"), nil
  function delay()
    ffi.C.gettimeofday(time, nil)
    local now = tonumber(time[0]) + tonumber(time[1]) / 1e6
    due = (due or now) - math.log(1 - math.random()) / rate
    return math.max(0, math.floor(1000 * (due - now)))
  end
end
function request()
  last = last % #requests + 1
  return requests[last]
end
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
        failed = f"{self.refused / self.seconds:,.0f} refused a second, {self.broken:,.0f} broken"
        return f"{self.rate:7,.0f} a second, {times}; {failed}"


@dataclass
class Server:
    port: int
    process: psutil.Process
    folder: Path
    seconds: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start_load(
        self, bodies: str, connections: int, seconds: int, rate: float = 0
    ) -> subprocess.Popen[str]:
        options = f"-c{connections}", f"-d{seconds}s", "--timeout=20s", f"--script={self.folder}/load.lua"
        arguments = f"{self.url}/v1/recommend", "--", str(self.folder / bodies), str(rate)
        return subprocess.Popen(["wrk", "-t1", *options, *arguments], stdout=subprocess.PIPE, text=True)

    def load(self, title: str, bodies: str, connections: int = CONNECTIONS, rate: float = 0) -> Load:
        before = self.cpu_seconds()
        load = finished(self.start_load(bodies, connections, self.seconds, rate))
        spent = self.cpu_seconds() - before
        answers = max(1, load.requests - load.refused)
        shares = [f"{name} {1000 * seconds / answers:.2f}" for name, seconds in spent.most_common(3)]
        show(title, f"{load}; ms of CPU an answer: {', '.join(shares)}")
        self.get("/openapi.json")
        time.sleep(load.slowest / 1000)  # for the requests that wrk has left behind
        return load

    def overload(self, capacity: Load) -> None:
        """Connections take a while to open and to fill the queue, so the server's own counts are read."""
        wrk = self.start_load("known", MANY_CONNECTIONS, self.seconds + WARM_SECONDS + 1)
        time.sleep(WARM_SECONDS)
        before = self.statuses()
        start = time.perf_counter()
        health = 0.0
        while (asked := time.perf_counter()) < start + self.seconds:
            self.get("/health")
            health = max(health, time.perf_counter() - asked)
            time.sleep(0.1)
        counts = self.statuses() - before
        seconds = time.perf_counter() - start
        load = finished(wrk)
        answered = counts["200"] / seconds
        rest = f"{counts['503'] / seconds:,.0f} refused a second, {load.broken:,.0f} broken"
        show(
            f"{MANY_CONNECTIONS:,} connections, retrying at once",
            f"{share(answered, capacity)}; {rest}; slowest /health {1000 * health:,.0f} ms",
        )
        time.sleep(1)

    def offer(self, capacity: Load, times: int) -> None:
        bodies = (self.folder / "known").read_bytes().splitlines()
        found = offer(self.port, bodies, times * capacity.rate, self.seconds, POOL)
        answered, refused, unsent = (len(found[status]) / self.seconds for status in ("200", "503", "unsent"))
        slowest = [1000 * max(found[status], default=0) for status in ("200", "503")]
        show(
            f"offered {times} times its capacity",
            f"{share(answered, capacity)}; {refused:,.0f} refused and {unsent:,.0f} unsent a second; "
            f"slowest answer {slowest[0]:,.0f} ms, and refusal {slowest[1]:,.0f} ms",
        )
        time.sleep(1)

    def get(self, path: str) -> str:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path) as answer:
            return answer.read().decode()

    def statuses(self) -> Counter[str]:
        start = 'dist_rec_requests_total{route="/v1/recommend",status="'
        lines = [line.removeprefix(start) for line in self.get("/metrics").splitlines() if start in line]
        return Counter({line[:3]: float(line.split()[-1]) for line in lines})

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> Counter[str]:
        """Return them by the processes' names, which tell Ray's proxy from its replica."""
        seconds: Counter[str] = Counter()
        for process in self.processes():
            with suppress(psutil.Error):
                seconds[process.name()[:17]] += sum(process.cpu_times()[:2])
        return seconds

    def mebibytes(self) -> float:
        """Return the memory of all its processes, in which a shared page counts once."""
        return sum(process.memory_full_info().pss for process in self.processes()) / 2**20


def show(title: str, figures: str) -> None:
    print(f"  {title:<38}{figures}", flush=True)


def share(rate: float, capacity: Load) -> str:
    return f"{rate:7,.0f} a second, {rate / capacity.rate:.0%} of its capacity"


def finished(wrk: subprocess.Popen[str]) -> Load:
    return Load(*map(float, wrk.communicate()[0].splitlines()[-1].split()))


@contextmanager
def running(
    title: str, words: list[str], folder: Path, seconds: int, checkout: Path = ROOT
) -> Iterator[Server]:
    """`{port}` in the `words` stands for a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *(word.replace("{port}", str(port)) for word in words)]
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    with (log := folder / "log").open("w") as said:
        process = psutil.Popen(command, cwd=folder, env=variables, stderr=said)
    try:
        while "serving at" not in log.read_text():
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        server = Server(port, process, folder, seconds)
        time.sleep(0.5)  # it says so just before it accepts
        finished(server.start_load("known", 8, 1))
        print(f"{title}, in {server.mebibytes():,.0f} MiB", flush=True)
        yield server
    finally:
        process.terminate()
        process.wait()


def write_bodies(bundle: Bundle, folder: Path) -> None:
    """No two visits are alike. Each has one of four filters on a column of numbers, or else items to deny."""
    draws = random.Random(0)
    users = bundle.ids("users").to_pylist()
    items = bundle.ids("items").to_pylist()
    filters: list[dict[str, Any]] = [{"deny": draws.sample(items, 20)} for _ in range(4)]
    for name in bundle.catalogue.named("number")[:1]:
        limits = pc.quantile(bundle.catalogue.column(name), [0.2, 0.4, 0.6, 0.8]).to_pylist()
        filters = [{"where": {name: {"max": limit}}} for limit in limits]
    now = int(time.time())
    known = [{"user_id": draws.choice(users)} for _ in range(BODIES)]
    visits = []
    for user in known:
        events = [{"item_id": item, "timestamp": now + n} for n, item in enumerate(draws.sample(items, 10))]
        visits.append({**user, "history": events, **draws.choice(filters)})
    for name, bodies in ("known", known), ("visits", visits):
        (folder / name).write_text("\n".join(map(json.dumps, bodies)))
    (folder / "load.lua").write_text(SCRIPT)


def measure(server: Server) -> tuple[Load, Load, Load]:
    """Return the loads of known users, of half as many, and of visits."""
    known = server.load("known users", "known")
    half = server.load("at half of that", "known", rate=known.rate / 2)
    finished(server.start_load("visits", 8, 1))
    return known, half, server.load("with a visit and a filter", "visits")


def swaps(server: Server, model: Path) -> None:
    wrk = server.start_load("known", 16, 3600)
    memory = []
    for number in range(SWAPS + 1):
        bundle = Bundle.open(Location.of(model))
        draft = bundle.folder / "versions" / Base.of(bundle.folder).name
        shutil.copytree(bundle.version.folder.uri, draft.uri)
        if number == SWAPS:
            (draft / "weights/small.safetensors").write_bytes(b"damaged")
        publish(bundle.folder, draft, bundle.manifest)
        while draft.name not in server.get("/health"):
            time.sleep(0.05)
        time.sleep(0.3)
        memory.append(server.mebibytes())
    wrk.send_signal(2)
    show(f"with {SWAPS} swaps and a damaged one", str(finished(wrk)))
    print("  MiB after swaps 1, 5, 10, 15 and 20:", *(f"{memory[n]:,.0f}" for n in (0, 4, 9, 14, 19)))


def main(run: str, parts: list[str], against: list[str] | None, seconds: int, folder: Path) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2 * POOL), most_files))
    bundle = Bundle.open(Location.of(run))
    model = shutil.copytree(bundle.folder.uri, folder / "model")
    write_bodies(bundle, folder)
    print(f"{bundle.manifest['name']}, {bundle.sizes.items:,} items, {CONNECTIONS} connections")
    serve = ["dist_rec.serve", "port={port}", "poll_seconds=0.2"]
    if "plain" in parts:
        with running(
            "plain FastAPI", ["benchmarks.plain_server", str(model), "{port}"], folder, seconds
        ) as one:
            one.load("known users", "known")
    for part, key in ("single", "workers=1"), ("ray", "replicas=1"):
        if part in parts:
            with running(f"serve {key}", [*serve, f"run={model}", key], folder, seconds) as one:
                measure(one)
    if against:
        checkout, its_run = (Path(path).resolve() for path in against)
        with running(f"serve of {checkout}", [*serve, f"run={its_run}"], folder, seconds, checkout) as one:
            theirs = measure(one)
            one.overload(theirs[0])
    with running("serve", [*serve, f"run={model}"], folder, seconds) as server:
        known, half, visits = measure(server)
        if against:
            same = server.load("at the other's half", "known", rate=theirs[0].rate / 2)
        server.overload(known)
        for times in 2, 10:
            server.offer(known, times)
        if "swaps" in parts:
            swaps(server, model)
    if against:
        print(
            f"times as fast: known users {known.rate / theirs[0].rate:.1f}, "
            f"visits {visits.rate / theirs[2].rate:.1f}; the 99th percentile at half of each one's capacity "
            f"{theirs[1].slowest / half.slowest:.1f}, "
            f"and at the same rate {theirs[1].slowest / same.slowest:.1f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("run")
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--against", nargs=2)
    parser.add_argument("--seconds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.parts) - {"plain", "single", "ray", "swaps"}:
        parser.error(f"there is no part {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        main(given.run, given.parts, given.against, given.seconds, Path(scratch))
