"""The CPU time and test score of the default `train tafa_next`, to a saved model, in two checkouts.

python -m benchmarks.training_time CHECKOUT [--sets beauty,beer,retail] [--sides other,this] [key=value ...]

Each side runs on one thread with its kernels compiled, and prepares the data itself. Beauty and toys are
scored by the tested model. The other sets train on a copy without the test rows, and are scored by the
refitted model. A rerun skips what `--runs` holds, so delete its `this` folder after a change of code.
"""

import argparse
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

THIS = Path(__file__).parents[1]
SHARED = THIS.parent / "shared"
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")}
WARM_UP_USERS = 400

Figures = dict[str, Any]


@dataclass(frozen=True)
class Data:
    folder: str
    scorer: tuple[str, ...]  # the scorer's mode, and its words after the files
    metric: str
    keys: tuple[str, ...] = ()
    keeps_test_rows: bool = False


SETS = {
    "beauty": Data("next", ("items",), "ndcg@10", keeps_test_rows=True),
    "toys": Data("next", ("items",), "ndcg@10", keeps_test_rows=True),
    "beer": Data("next", ("items", "3.95"), "ndcg", ("positive_above=3.95",)),
    "retail": Data("shop", ("log",), "ndcg@10"),
    "brands": Data("shop", ("log", "purchase"), "ndcg@10"),
}


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, help="the code to compare with")
    parser.add_argument("keys", nargs="*", metavar="key=value", help="these go to this side's training")
    parser.add_argument("--sets", default="beauty,beer,retail", help=f"any of {', '.join(SETS)}")
    parser.add_argument("--sides", default="other,this", help="the sides to run, if they are missing")
    parser.add_argument("--minutes", type=float, help="stop a training after this much CPU time")
    parser.add_argument("--shared", type=Path, default=SHARED, help="has data/ and bin/score.py")
    parser.add_argument("--runs", type=Path, default=Path("runs/training_time"), help="default: %(default)s")
    return parser.parse_intermixed_args(words)


def children_seconds() -> float:
    return sum(os.times()[2:4])


def run(checkout: Path, scratch: Path, words: list[str], minutes: float | None = None) -> bool:
    """Run a command of the checkout, and return whether it ended within the CPU time."""
    environment = os.environ | ONE_THREAD
    environment |= {"PYTHONPATH": str(checkout.resolve()), "DIST_REC_STORAGE": str(scratch / "storage")}
    limit: Callable[[], None] | None = None
    if minutes:
        limit = partial(resource.setrlimit, resource.RLIMIT_CPU, (round(60 * minutes),) * 2)
    with open(scratch / "log", "w") as log:
        command = [sys.executable, "-m", f"dist_rec.{words[0]}", *words[1:]]
        status = subprocess.call(
            command, cwd=scratch, env=environment, stdout=log, stderr=log, preexec_fn=limit
        )
    if status and not (minutes and status == -signal.SIGKILL):
        raise SystemExit((scratch / "log").read_text())
    return not status


def training_words(name: str, source: Path, checkout: Path) -> list[str]:
    tables = {"items": source.with_stem(f"{name}_items")}
    if (checkout / "dist_rec/data/profiles").is_dir():
        tables["profiles"] = source.with_stem(f"{name}_users")
    files = [f"{key}={file}" for key, file in tables.items() if file.exists()]
    return ["train", "tafa_next", *files, *SETS[name].keys]


def measure(
    name: str, checkout: Path, keys: list[str], scratch: Path, options: argparse.Namespace
) -> Figures:
    data = SETS[name]
    source = options.shared.resolve() / f"data/{data.folder}/{name}.parquet"
    words = [*training_words(name, source, checkout), *keys]
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    rows = duckdb.read_parquet(str(source))
    if not data.keeps_test_rows:
        rows = rows.filter("split <> 'test'")
    rows.write_parquet(str(scratch / "rows.parquet"))
    users = f"SELECT DISTINCT user_id FROM rows ORDER BY md5(user_id) LIMIT {WARM_UP_USERS}"
    duckdb.sql(f"FROM rows WHERE user_id IN ({users})").write_parquet(str(scratch / "few.parquet"))
    run(checkout, scratch, [*words, "data=few.parquet", "out=warm_up", "epochs=1"])

    start = children_seconds()
    has_ended = run(checkout, scratch, [*words, "data=rows.parquet", "out=run"], options.minutes)
    figures = {"seconds": children_seconds() - start, "log": (scratch / "log").read_text()}
    print(f"{name} in {checkout}: {figures['seconds']:.0f} s", file=sys.stderr)
    if not has_ended:
        return figures

    scored = ["run=run/tested", "split=test"] if data.keeps_test_rows else ["run=run"]
    run(checkout, scratch, ["export", *scored, "k=50", "out=lists.parquet"])
    mode, *last = data.scorer
    command = [sys.executable, options.shared / "bin/score.py", mode, scratch / "lists.parquet", source]
    scores = json.loads(subprocess.run([*command, *last], check=True, stdout=subprocess.PIPE).stdout)
    return figures | {"score": scores[data.metric]["mean"]}


def figures_of(side: str, name: str, options: argparse.Namespace) -> Figures | None:
    file = options.runs / side / f"{name}.json"
    if not file.exists() and side in options.sides.split(","):
        checkout, keys = (THIS, options.keys) if side == "this" else (options.checkout, [])
        figures = measure(name, checkout, keys, file.with_suffix("").resolve(), options)
        file.write_text(json.dumps(figures))
    return json.loads(file.read_text()) if file.exists() else None


def describe(figures: Figures | None) -> str:
    if figures is None:
        return f"{'not run':>20}"
    if "score" not in figures:
        return f"{figures['seconds']:8.0f} s   stopped"
    return f"{figures['seconds']:8.0f} s{figures['score']:10.4f}"


def main(options: argparse.Namespace) -> None:
    if not (options.shared / "data/next").is_dir():
        print(f"skipped: the real data and its scorer are not in {options.shared}")
        return
    print(f"{'CPU time, test score':22}{'the other':>20}{'this':>20}")
    for name in options.sets.split(","):
        other = figures_of("other", name, options)
        this = figures_of("this", name, options)
        line = f"{f'{name}, {SETS[name].metric}':22}{describe(other)}{describe(this)}"
        if other and this and "score" in this:
            bound = "" if "score" in other else "at least "
            line += f"   {bound}{other['seconds'] / this['seconds']:.1f} times as fast"
        print(line, flush=True)


if __name__ == "__main__":
    main(parse(sys.argv[1:]))
