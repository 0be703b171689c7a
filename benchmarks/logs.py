"""Default lists on real order logs and sessions, scored by a script that shares no code with the product.

python -m benchmarks.logs MODEL [MODEL ...] [key=value ...] [--sets retail,tafeng] [--split valid]

Each model trains on a copy of the log without its test rows. A session model never sees the test cases, and
ranks each from that case's history alone. A rerun skips what `--runs` holds, even if the code has changed.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.log_splits import write_sessions, write_shop
from benchmarks.timing import quietly
from dist_rec.storage.manifest import digest

SHARED = Path(__file__).parents[2] / "shared"
SHOPS = ("retail", "grocer", "tafeng", "brands")
SESSIONS = ("diginetica", "retailrocket")
TARGET_EVENTS = {"brands": ["purchase"]}
K = 20
COLUMNS = ("ndcg@10", "recall@10", "recall@20", "mrr@20", "new ndcg@10")

Figures = dict[str, Any]


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="+", metavar="MODEL or key=value", help="the keys go to training")
    parser.add_argument("--sets", default=",".join(SHOPS + SESSIONS), help="default: %(default)s")
    parser.add_argument("--split", default="test", choices=("test", "valid"), help="valid reads no test row")
    parser.add_argument("--cases", type=int, help="score only this many of the sessions' cases")
    parser.add_argument("--tune", action="store_true", help="run tune in place of train")
    parser.add_argument("--runs", type=Path, default=Path("runs/logs"), help="default: %(default)s")
    options = parser.parse_intermixed_args(words)
    options.sets = options.sets.split(",")
    options.models = [word for word in options.words if "=" not in word]
    options.keys = sorted(word for word in options.words if "=" in word)
    if unknown := set(options.sets) - {*SHOPS, *SESSIONS}:
        parser.error(f"unknown sets: {', '.join(sorted(unknown))}")
    if not options.models:
        parser.error("name a MODEL")
    return options


def kept(file: Path, work: Callable[[], Figures]) -> Figures:
    if not file.exists():
        file.write_text(json.dumps(work()))
    return json.loads(file.read_text())


def cpu_seconds(*words: str) -> float:
    """Run a command, and count this process and those of its children that end meanwhile."""
    start = sum(os.times()[:4])
    quietly(*words)
    return sum(os.times()[:4]) - start


def write_files(name: str, options: argparse.Namespace) -> tuple[Path, Path]:
    """Return the rows to train on, and the file that has the answers."""
    folder = options.runs / f"{name}-{options.split}"
    given = folder / "rows.parquet"
    is_sampled = name in SESSIONS and options.cases
    answers = folder / (f"answers-{options.cases}.parquet" if is_sampled else "answers.parquet")
    if not answers.exists():
        folder.mkdir(parents=True, exist_ok=True)
        drafts = folder / "rows.draft", folder / "answers.draft"
        if name in SHOPS:
            write_shop(SHARED / f"data/shop/{name}.parquet", options.split, *drafts)
        else:
            write_sessions(SHARED / f"data/sessions/{name}.parquet", options.split, options.cases, *drafts)
        if not given.exists():  # a new file would be prepared again
            drafts[0].rename(given)
        drafts[0].unlink(missing_ok=True)
        drafts[1].rename(answers)
    return given, answers


def train(name: str, model: str, given: Path, run: Path, options: argparse.Namespace) -> Figures:
    tables = {"items": f"{name}_items.parquet", "profiles": f"{name}_users.parquet"}
    files = {key: SHARED / "data/shop" / file for key, file in tables.items()}
    keys = {key: file for key, file in files.items() if file.exists()} | {"data": given, "out": run}
    keys |= dict(word.split("=", 1) for word in options.keys)
    words = "tune" if options.tune else "train", model, *(f"{key}={value}" for key, value in keys.items())
    return {"fit seconds": cpu_seconds(*words)}


def score(mode: str, lists: Path, answers: Path, name: str) -> Figures:
    command = [sys.executable, SHARED / "bin/score.py", mode, lists, answers, *TARGET_EVENTS.get(name, [])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def export(run: Path, out: Path, *keys: str) -> float:
    return cpu_seconds("export", f"run={run}", f"k={K}", f"out={out}", *keys)


def score_shop(name: str, run: Path, answers: Path) -> Figures:
    lists = run.parent / "lists.parquet"
    new_lists = run.parent / "new.parquet"
    seconds = export(run, lists)
    export(run, new_lists, "seen=hide")
    new = score("new", new_lists, answers, name)
    return score("log", lists, answers, name) | {"new ndcg@10": new["ndcg@10"], "list seconds": seconds}


def score_sessions(name: str, run: Path, answers: Path) -> Figures:
    histories = run.parent / "histories.parquet"
    rows = pq.read_table(answers, filters=pc.field("split") == "history")
    pq.write_table(rows.drop_columns("split"), histories)
    lists = run.parent / "lists.parquet"
    seconds = export(run, lists, f"histories={histories}")
    return score("log", lists, answers, name) | {"list seconds": seconds}


def measure(name: str, model: str, options: argparse.Namespace) -> Figures:
    given, answers = write_files(name, options)
    folder = given.parent / f"{model}-{digest([options.keys, options.tune])[:8]}"
    folder.mkdir(exist_ok=True)
    run = folder / "run"
    trained = kept(folder / "trained.json", partial(train, name, model, given, run, options))
    scoring = score_shop if name in SHOPS else score_sessions
    return trained | kept(folder / f"{answers.stem}.json", partial(scoring, name, run, answers))


def main(options: argparse.Namespace) -> None:
    if not (SHARED / "data/shop").is_dir():
        print(f"skipped: the real logs and their scorer are not in {SHARED}")
        return
    print(f"{options.split:14}{'':16}", *(f"{column:>13}" for column in (*COLUMNS, "CPU s: fit", "lists")))
    for name in options.sets:
        for model in options.models:
            figures = measure(name, model, options)
            cells = [f"{figures[column]['mean']:.4f}" if column in figures else "" for column in COLUMNS]
            cells += [f"{figures[column]:.0f}" for column in ("fit seconds", "list seconds")]
            print(f"{name:14}{model:16}", *(f"{cell:>13}" for cell in cells), flush=True)


if __name__ == "__main__":
    main(parse(sys.argv[1:]))
