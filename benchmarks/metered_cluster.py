"""A Ray cluster of one-core nodes on this machine, whose processes' CPU time and memory are recorded."""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

DRIVER = "driver"
_POLL_SECONDS = 0.5
_OBJECT_STORE_BYTES = 10**8  # no data passes through it
_CPU_BEFORE_A_KILL = 8  # seconds that a node's workers have spent on the command


@dataclass
class Stage:
    name: str
    cpu: Counter[Any] = field(default_factory=Counter)  # seconds of each node's workers, and of the driver
    private: int = 0  # the most bytes that one process held, without the files that it has mapped
    resident: int = 0  # and with them

    def __str__(self) -> str:
        total = sum(self.cpu.values())
        busiest = max(self.cpu.values(), default=0) / max(total, 1e-9)
        memory = f"{self.private / 1e9:.2f} GB, with mapped files {self.resident / 1e9:.2f}"
        return f"{self.name:<34}{total:7.0f} CPU s  busiest {busiest:4.0%}  {memory}"

    def note_memory(self, process: psutil.Process) -> None:
        memory = process.memory_info()
        self.private = max(self.private, memory.rss - memory.shared)
        self.resident = max(self.resident, memory.rss)


# The name of a later stage of a command, and what tells from the command's output that it has begun.
Start = tuple[str, Callable[[str], bool]]


class MeteredCluster:
    """Ray's own daemons are not counted, since their time follows the clock and not the work."""

    def __init__(self, cluster: Any, nodes: int) -> None:
        self._cluster = cluster
        self._nodes = [self._new_node() for _ in range(nodes)]
        self._spent: dict[psutil.Process, float] = {}

    def _new_node(self) -> Any:
        return self._cluster.add_node(num_cpus=1, object_store_memory=_OBJECT_STORE_BYTES)

    def run(
        self, name: str, words: Sequence[str], log: Path, later: Sequence[Start] = (), kills: bool = False
    ) -> list[Stage]:
        """Run a command as a job would. If it `kills`, one node is lost on the way, and then replaced."""
        self._read(Stage("between commands"), None)
        stages = [Stage(name)]
        pending = list(later)
        command = [sys.executable, "-m", "dist_rec", *words]
        variables = os.environ | {"RAY_ADDRESS": self._cluster.address}
        with log.open("w") as output:
            driver = psutil.Popen(command, env=variables, stdout=output, stderr=subprocess.STDOUT)
            while driver.poll() is None:
                self._read(stages[-1], driver)
                if pending and pending[0][1](log.read_text()):
                    stages.append(Stage(pending.pop(0)[0]))
                if kills and stages[-1].cpu[0] > _CPU_BEFORE_A_KILL:
                    self._cluster.remove_node(self._nodes[0], allow_graceful=False)
                    self._nodes[0] = self._new_node()
                    stages[-1].name += ", a node killed"
                    kills = False
                time.sleep(_POLL_SECONDS)
        if driver.returncode:
            raise SystemExit(log.read_text())
        return stages

    def _read(self, stage: Stage, driver: psutil.Process | None) -> None:
        owners: list[tuple[Any, psutil.Process]] = [(DRIVER, driver)] if driver else []
        for owner, node in [(DRIVER, self._cluster.head_node), *enumerate(self._nodes)]:
            raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
            owners += [(owner, child) for child in raylet.children()]
        for owner, process in owners:
            with suppress(psutil.Error):
                if process is driver or process.name().startswith("ray::"):
                    spent = sum(process.cpu_times()[:2])
                    stage.cpu[owner] += spent - self._spent.get(process, 0)
                    self._spent[process] = spent
                    stage.note_memory(process)


@contextmanager
def metered_cluster(nodes: int) -> Iterator[MeteredCluster]:
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # short: Ray's socket paths live under it
        os.environ |= {"RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0"}
        from ray.cluster_utils import Cluster

        head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
        cluster = Cluster(True, head_node_args=head)
        try:
            yield MeteredCluster(cluster, nodes)
        finally:
            cluster.shutdown()
