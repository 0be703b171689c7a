"""The GPU tests, and the time that `tafa`, `polar` and `tafa_next` take to train and to export on one GPU.

python -m benchmarks.gpu [--out runs/gpu.json] [--size 1] [--minutes 9.5] [--skip-tests]

The data is generated, so nothing is downloaded. Each step is a process of its own, and the figures are saved
after each. What the steps print goes to a `.log` file beside them.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.generated import write_articles, write_reviews, write_word_vectors

ROOT = Path(__file__).parents[1]
REVIEWS = 200_000  # by a tenth as many users, of a tenth as many items
ARTICLES = 2_000
EPOCHS = 3  # the first also compiles and warms up
MODELS = {"tafa": "reviews", "polar": "articles", "tafa_next": "reviews"}


class Session:
    """Runs the steps within a time limit, and keeps their figures in the file `out`."""

    def __init__(self, out: Path, minutes: float, scratch: Path) -> None:
        self.out = out
        self.log = out.with_suffix(".log")
        self.scratch = scratch
        self.deadline = monotonic() + 60 * minutes
        self.steps: dict[str, dict[str, Any]] = {}
        self.machine = {
            "gpu": torch.cuda.get_device_name(),
            "gpus": torch.cuda.device_count(),
            "cuda": torch.version.cuda,  # None if the device is simulated
            "cpus": os.cpu_count(),
            "python": platform.python_version(),
            "torch": torch.__version__,
        }
        out.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")

    def run(self, name: str, words: list[str], share: float = 1.0) -> bool:
        """Run `python -m WORDS` for at most `share` of the time that is left, and say if it succeeded."""
        environment = os.environ | {"DIST_REC_STORAGE": str(self.scratch / "storage"), "RAY_ADDRESS": ""}
        start = monotonic()
        with self.log.open("a") as log:
            print("\n$ python -m", *words, file=log, flush=True)
            try:
                ended = subprocess.run(
                    [sys.executable, "-m", *words],
                    cwd=ROOT,
                    env=environment,
                    stdout=log,
                    stderr=log,
                    timeout=share * (self.deadline - start),
                )
                status = "failed" if ended.returncode else "ok"
            except subprocess.TimeoutExpired:
                status = "out of time"
        self.steps[name] = {"status": status, "seconds": round(monotonic() - start, 2)}
        return status == "ok"

    def record(self, name: str, figures: dict[str, Any]) -> None:
        self.steps[name] |= figures
        self.out.write_text(json.dumps({"machine": self.machine, "steps": self.steps}, indent=2) + "\n")
        print(f"{name:<18}{described(self.steps[name])}", flush=True)


def described(figures: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in figures.items())


def run_tests(session: Session) -> None:
    """They get at most half of the time, so that the timings are never crowded out."""
    report = session.scratch / "tests.xml"
    files = f"--junitxml={report}", f"--basetemp={session.scratch / 'tests'}"
    session.run("tests", ["pytest", "-m", "gpu", "-q", *files], share=0.5)
    counts = {}
    if report.exists():
        suite = ElementTree.parse(report).getroot()[0]
        counts = {key: int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped")}
    session.record("tests", counts)


def prepare(session: Session, size: float) -> None:
    scratch = session.scratch
    vectors = write_word_vectors(scratch / "vectors.txt")
    rows = {"reviews": round(REVIEWS * size), "articles": round(ARTICLES * size)}
    for kind, write in ("reviews", write_reviews), ("articles", write_articles):
        keys = f"data={write(scratch / f'raw_{kind}', rows[kind])}", f"out={scratch / kind}"
        session.run(f"prepare {kind}", ["dist_rec.prepare", *keys, f"vectors={vectors}"])
        session.record(f"prepare {kind}", {"generated": rows[kind]})


def train_and_export(session: Session, model: str) -> None:
    run = session.scratch / model
    keys = f"data={session.scratch / MODELS[model]}", f"epochs={EPOCHS}", "patience=null", "refit=false"
    if not session.run(f"train {model}", ["dist_rec.train", model, *keys, "device=cuda", f"out={run}"]):
        session.record(f"train {model}", {})
        return
    history = json.loads((run / "metrics.json").read_text())["history"]
    figures = {
        "epoch_seconds": np.diff([epoch["seconds"] for epoch in history], prepend=0).round(2).tolist(),
        "losses": [round(epoch["loss"], 4) for epoch in history],
    }
    session.record(f"train {model}", figures)
    lists = session.scratch / f"{model}.parquet"
    keys = f"run={run}", "k=50", "index=torch", "device=cuda"
    exported = session.run(f"export {model}", ["dist_rec.export", *keys, f"out={lists}"])
    session.record(f"export {model}", {"rows": pq.read_metadata(lists).num_rows} if exported else {})


def time_second_stage(session: Session) -> None:
    figures = session.scratch / "second_stage.json"
    words = ["benchmarks.second_stage", str(session.scratch / "tafa_next"), str(figures)]
    has_run = session.run("second stage", words)
    session.record("second stage", json.loads(figures.read_text()) if has_run else {})


def main(arguments: list[str], scratch: Path) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"), help="the file of figures")
    parser.add_argument("--size", type=float, default=1.0, help="a factor of the generated data's size")
    parser.add_argument("--minutes", type=float, default=9.5, help="steps are stopped after this long in all")
    parser.add_argument("--skip-tests", action="store_true", help="only take the timings")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no CUDA device")
    session = Session(options.out, options.minutes, scratch)
    print(described(session.machine), flush=True)
    if not options.skip_tests:
        run_tests(session)
    prepare(session, options.size)
    for model in MODELS:
        train_and_export(session, model)
    time_second_stage(session)
    print(f"the figures are in {session.out}")
    if unfinished := [name for name, step in session.steps.items() if step["status"] != "ok"]:
        raise SystemExit(f"not ok: {', '.join(unfinished)}; see {session.log}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], Path(temporary))
