"""Every feature through the command line, Python and HTTP, beside the plain code that does the like.

usage: python -m benchmarks.interfaces DATA FOLDER [inputs=NAME,...] [rows=PATTERN,...]

  python -m benchmarks.interfaces data runs/interfaces
  python -m benchmarks.interfaces data runs/interfaces inputs=tafeng "rows=export*,http*"

DATA holds the real data of docs/results.md. FOLDER keeps the inputs and their models, so a row can be run
again alone. Times are CPU time on one thread. A command runs once, so run the benchmark twice after an
install, which leaves kernels to compile. A plain command is charged with starting Python and pandas.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.interfaces.articles import Articles
from benchmarks.interfaces.clocks import call_seconds, program_seconds, serving, work_seconds
from benchmarks.interfaces.features import Command
from benchmarks.interfaces.inputs import CORPORA, LOGS
from benchmarks.interfaces.items import Items
from dist_rec.core.console import aligned, say

# The commands whose output others read, and where they put it.
_KEPT = {"prepare": "prepared", "train": "run", "export embeddings": "vectors"}
_PLAIN_START = ["-c", "import pandas"]
_OTHER_ROUTES = "GET /health", "GET /v1/model", "GET /metrics"

IsWanted = Callable[[str], bool]


class Timing(NamedTuple):
    row: str
    ours: float
    plain: float

    def __str__(self) -> str:
        scale = 1000 if self.row.startswith(("python", "http")) else 1
        ratio = self.ours / self.plain
        return f"{_short(scale * self.ours)} / {_short(scale * self.plain)} = {_short(ratio)}"


def _short(number: float) -> str:
    return f"{number:.0f}" if number >= 9.95 else f"{number:.1f}" if number >= 0.995 else f"{number:.2f}"


def _run(command: Command, folder: Path) -> float:
    for name in "out", _KEPT.get(command.name, "out"):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / "out").mkdir()
    if command.name == "update":
        shutil.copytree(folder / "run", folder / "out/run")
    return program_seconds(["-m", "dist_rec", *command.words.split()], folder)


def _commands(subject: Items | Articles, is_wanted: IsWanted) -> Iterator[Timing]:
    folder = subject.folder
    commands = subject.commands()
    seconds = {
        command.name: _run(command, folder)
        for command in commands
        if command.name in _KEPT and (is_wanted(command.name) or not (folder / _KEPT[command.name]).exists())
    }
    subject.warm_up()
    start = program_seconds(_PLAIN_START, folder)
    programs = {
        "--help": ["-m", "dist_rec", "--help"],
        "load and a first call": ["-c", f"import dist_rec; dist_rec.load('run').{subject.first_call()}"],
    }
    for name in filter(is_wanted, programs):
        yield Timing(name, program_seconds(programs[name], folder), start)
    for command in commands:
        if is_wanted(command.name):
            ours = seconds.get(command.name) or _run(command, folder)
            yield Timing(command.name, ours, start + work_seconds(command.plain))


def _calls(subject: Items | Articles, is_wanted: IsWanted) -> Iterator[Timing]:
    """A route is set against its Python call, and one that has none against `/health`."""
    routed = [call for call in subject.calls() if call.route and is_wanted(f"http {call.name}")]
    calls = [call for call in subject.calls() if is_wanted(f"python {call.name}")]
    seconds = {}
    if calls or routed:
        import dist_rec

        model = dist_rec.load(subject.folder / "run")
        for name, call in {call.name: call for call in calls + routed}.items():
            seconds[name] = call_seconds(partial(call.call, model))
    for call in calls:
        yield Timing(f"python {call.name}", seconds[call.name], call_seconds(call.plain))
    others = [route for route in _OTHER_ROUTES if is_wanted(f"http {route.split()[1]}")]
    if not (routed or others or is_wanted("serve")):
        return
    with serving(subject.folder / "run") as server:
        yield Timing(
            "serve", server.used(), program_seconds(["-c", "import pandas, fastapi, uvicorn"], subject.folder)
        )
        for call in routed:
            assert call.route
            yield Timing(
                f"http {call.name}", server.request_seconds(call.route, call.body), seconds[call.name]
            )
        costs = {
            route: server.request_seconds(route, lambda example: None) for route in _OTHER_ROUTES if others
        }
        for route in others:
            yield Timing(f"http {route.split()[1]}", costs[route], costs[_OTHER_ROUTES[0]])


def main(data: Path, folder: Path, inputs: str = "", rows: str = "*") -> None:
    def is_wanted(row: str) -> bool:
        return any(fnmatch(row, pattern) for pattern in rows.split(","))

    os.environ["DIST_REC_STORAGE"] = str(folder / "storage")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])  # the commands run in another folder
    writers = LOGS | CORPORA
    names = inputs.split(",") if inputs else list(writers)
    table: dict[str, dict[str, Timing]] = {}
    for name in names:
        if not (folder / name).exists():
            (folder / name).mkdir(parents=True)
            writers[name](data, folder / name)
        subject = Items(folder / name) if name in LOGS else Articles(folder / name)
        for timings in _commands(subject, is_wanted), _calls(subject, is_wanted):
            for timing in timings:
                table.setdefault(timing.row, {})[name] = timing
                say(f"{name}, {timing.row}: {timing}")
    print("ours / plain = ratio, in CPU seconds, or milliseconds for python and http")
    in_order = sorted(table, key=lambda row: (row.startswith("http"), row.startswith("python")))
    print(
        aligned([["", *names], *([row, *(table[row].get(name, "") for name in names)] for row in in_order)])
    )


if __name__ == "__main__":
    keys = dict(word.split("=", 1) for word in sys.argv[3:])
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), **keys)
