"""Every stage of `tafa_next` on a generated log, on a cluster of four one-core nodes on this machine.

usage: python -m benchmarks.cluster FOLDER ROWS [COMMAND ...] [kill=COMMAND,...] [key=value ...]

The commands are `prepare`, `train`, `export`, `update` and `serve`, and by default all. Each uses what the
earlier ones left in FOLDER, which needs about 1 GB for a million rows. `kill=` names those during which a
node is lost. Other keys go to `train`, which runs one epoch without a refit.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.generated import taste_of, write_events, write_later_events
from benchmarks.metered_cluster import MeteredCluster, Stage, metered_cluster

COMMANDS = "prepare", "train", "export", "update", "serve"
NODES = 4
EXPORTED_USERS = 100_000
REQUESTS = 2000
FIRST_ANSWER = """
import sys, time
import dist_rec.api.items, numba

start = time.perf_counter()
model = dist_rec.load(sys.argv[1], device="cpu")
model.recommend(sys.argv[2], 10)
print(f"loading and a first answer: {time.perf_counter() - start:.2f} s")
times = []
for user in sys.argv[3:]:
    start = time.process_time()
    model.recommend(user, 10)
    times.append(time.process_time() - start)
print(f"one call: a median of {1000 * sorted(times)[len(times) // 2]:.2f} ms")
"""


def some_users(rows: int, count: int) -> list[str]:
    numbers = np.random.default_rng(0).permutation(rows // 10)[:count]
    return [f"user-{number}" for number in numbers]


def taste_share(users: list[str], items: list[str]) -> str:
    share = np.mean([taste_of(user) == taste_of(item) for user, item in zip(users, items, strict=True)])
    return f"{share:.1%} of the listed items are of their user's planted taste"


class Run:
    def __init__(self, folder: Path, rows: int, killed: list[str], keys: list[str]) -> None:
        self.folder = folder
        self.rows = rows
        self.killed = killed
        self.keys = keys
        self.run = folder / "run"

    def _command(self, cluster: MeteredCluster, name: str, *words: str, later: tuple = ()) -> None:
        log = self.folder / f"{name.replace(' ', '_')}.log"
        for stage in cluster.run(name, words, log, later, kills=words[0] in self.killed):
            print(stage, flush=True)

    def prepare(self, cluster: MeteredCluster) -> None:
        write_events(self.folder / "raw", self.rows)
        shutil.rmtree(self.folder / "prepared", ignore_errors=True)
        self._command(
            cluster, "prepare", "prepare", f"data={self.folder / 'raw'}", f"out={self.folder / 'prepared'}"
        )

    def train(self, cluster: MeteredCluster) -> None:
        shutil.rmtree(self.run, ignore_errors=True)
        later = (
            ("an epoch's steps", lambda said: "suit this data" in said),
            ("counting and validation", lambda _: (self.run / "checkpoints/scratch").exists()),
            ("the re-ranker and the test", lambda said: "epoch   1" in said),
            ("saving", lambda _: (self.run / "model/versions").exists()),
        )
        words = [f"data={self.folder / 'prepared'}", f"out={self.run}", f"workers={NODES}", *self.keys]
        self._command(
            cluster, "statistics", "train", "tafa_next", "epochs=1", "refit=false", *words, later=later
        )
        test = json.loads((self.run / "metrics.json").read_text())["test"]["ndcg"]
        print(f"test NDCG {test['mean']:.4f} +/- {test['ci95']:.4f}, of {test['n']:,} users")

    def export(self, cluster: MeteredCluster) -> None:
        users = self.folder / "users.parquet"
        out = self.folder / "top.parquet"
        out.unlink(missing_ok=True)
        pq.write_table(pa.table({"user_id": some_users(self.rows, EXPORTED_USERS)}), users)
        self._command(cluster, "export", "export", f"run={self.run}", f"users={users}", f"out={out}", "k=10")
        print(taste_share(*pq.read_table(out, columns=["user_id", "item_id"]).to_pydict().values()))

    def update(self, cluster: MeteredCluster) -> None:
        """The first one takes in the rows that were held out too, so it counts all rows again."""
        for day, name in enumerate(["an update that counts all rows", "an update of 2,000 rows"]):
            rows = write_later_events(self.folder / f"day{day}.parquet", self.rows, day=day)
            before = _files(self.run)
            self._command(cluster, name, "update", f"run={self.run}", f"data={rows}")
            written = sum(size for file, size in _files(self.run).items() if file not in before)
            print(f"it left {written / 1e6:,.1f} MB of new files", flush=True)

    def serve(self) -> None:
        users = some_users(self.rows, REQUESTS)
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, "-c", FIRST_ANSWER, self.run, *users], check=True, env=one_thread)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        server = psutil.Popen([sys.executable, "-m", "dist_rec.serve", f"run={self.run}", f"port={port}"])
        stage = Stage(f"serve, and {REQUESTS:,} requests")
        try:
            while server.poll() is None and _answer(port, users[0]) is None:
                for process in server, *server.children():
                    stage.note_memory(process)
                time.sleep(0.5)
            lists = [_answer(port, user) or [] for user in users]
            for process in server, *server.children():
                stage.note_memory(process)
                stage.cpu[process.pid] = sum(process.cpu_times()[:2])
        finally:
            server.terminate()
            server.wait()
        print(stage)
        pairs = [(user, item) for user, items in zip(users, lists, strict=True) for item in items]
        print(f"{sum(map(bool, lists)):,} answered; {taste_share(*map(list, zip(*pairs, strict=True)))}")


def _answer(port: int, user: str) -> list[str] | None:
    body = json.dumps({"user_id": user, "k": 10}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/recommend", body, {"content-type": "application/json"}
    )
    with suppress(OSError), urllib.request.urlopen(request) as response:
        return [item["item_id"] for item in json.load(response)["items"]]
    return None


def _files(folder: Path) -> dict[tuple[int, int], int]:
    """Return the sizes of the files. One that versions share counts once, and is never new."""
    found = (file.stat() for file in folder.rglob("*") if file.is_file())
    return {(file.st_ino, file.st_mtime_ns): file.st_size for file in found}


def main(folder: str, rows: str, *words: str) -> None:
    commands = [word for word in words if word in COMMANDS] or list(COMMANDS)
    killed = next((word.removeprefix("kill=").split(",") for word in words if word.startswith("kill=")), [])
    keys = [word for word in words if "=" in word and not word.startswith("kill=")]
    run = Run(Path(folder).resolve() / rows, int(rows), killed, keys)
    if on_ray := [command for command in commands if command != "serve"]:
        with metered_cluster(NODES) as cluster:
            for command in on_ray:
                getattr(run, command)(cluster)
    if "serve" in commands:
        run.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
