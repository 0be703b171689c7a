"""The CPU time of one call of the Python API on a saved article model, on one thread.

usage: python -m benchmarks.article_latency RUN [CHECKOUT]

CHECKOUT is the source of a release that can open the run. The two then take turns at the same calls, and
their lists are compared.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import dist_rec
from dist_rec.models.bundle import Bundle
from dist_rec.models.first_stage import stored_corpus
from dist_rec.storage.storage import Location

CALLS = 100
ROUNDS = 5
CLICKS = 20
BATCH = 256

Call = tuple[str, Any, dict[str, Any]]  # a method, its first argument and its keywords
# It uses only documented calls, so any release can run it.
WORKER = """
import json, sys, time, dist_rec
model = dist_rec.load(sys.argv[1], device="cpu")
for line in sys.stdin:
    answers = []
    for method, first, keys in json.loads(line):
        start = time.process_time()
        table = getattr(model, method)(first, **keys).table
        seconds = time.process_time() - start
        answers.append([seconds, table["article_id"].to_pylist(), table["score"].to_pylist()])
    print(json.dumps(answers), flush=True)
"""


def calls_of(run: str) -> dict[str, list[Call]]:
    model = dist_rec.ArticleRecommender(run)
    bundle = Bundle.open(Location.of(run))
    ids = bundle.ids("items").to_pylist()
    corpus = stored_corpus(bundle.stored("articles"))
    rng = np.random.default_rng(0)
    calls: dict[str, list[Call]] = {}
    for number in rng.choice(np.flatnonzero(corpus.lengths), CALLS).tolist():
        text = " ".join(bundle.vocabulary.words[word - 1] for word in corpus[number])
        # Clicks on the query's own topic cost most, since none of them can be passed over.
        clicks = model.related(ids[number], CLICKS).table["article_id"].to_pylist()
        kinds: dict[str, Call] = {
            "related": ("related", ids[number], {}),
            f"related, {CLICKS} clicks": ("related", ids[number], {"support": clicks}),
            "related_to_text": ("related_to_text", text, {}),
            f"related_to_text, {CLICKS} clicks": ("related_to_text", text, {"support": clicks}),
            f"feed of {CLICKS} clicks": ("feed", clicks, {}),
        }
        for name, call in kinds.items():
            calls.setdefault(name, []).append(call)
    calls[f"related, {BATCH} articles"] = [
        ("related", rng.choice(ids, BATCH).tolist(), {}) for _ in range(ROUNDS)
    ]
    print(f"one call for a top 10, of {len(ids):,} articles")
    return calls


def start_worker(run: str, checkout: Path) -> "subprocess.Popen[str]":
    variables = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", WORKER, run if "://" in run else os.path.abspath(run)]
    return subprocess.Popen(
        command, cwd=checkout, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def ask(worker: "subprocess.Popen[str]", calls: list[Call]) -> list[Any]:
    assert worker.stdin and worker.stdout
    print(json.dumps(calls), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main(run: str, checkout: str | None = None) -> None:
    checkouts = [Path(dist_rec.__file__).parents[1], *([Path(checkout).resolve()] if checkout else [])]
    workers = [start_worker(run, folder) for folder in checkouts]
    for name, calls in calls_of(run).items():
        answers: list[list[Any]] = [[] for _ in workers]
        for worker in workers:
            ask(worker, calls[-1:])  # it opens the indexes and compiles the kernels
        for turn in range(ROUNDS):
            for worker, own in zip(workers, answers, strict=True):
                own += ask(worker, calls[turn::ROUNDS])
        times = [[1000 * seconds for seconds, _, _ in own] for own in answers]
        median, slow = np.percentile(times[0], [50, 99])
        line = f"  {name:<28}median {median:.1f} ms, 99th percentile {slow:.1f} ms"
        if checkout:
            before = np.median(times[1])
            pairs = list(zip(*answers, strict=True))
            same = sum(ours[1] == theirs[1] for ours, theirs in pairs)
            gap = max(np.abs(np.subtract(ours[2], theirs[2])).max() for ours, theirs in pairs)
            line += f"; the release {before:.1f} ms, so {before / median:.1f} times as fast"
            line += f"; {same} of {len(pairs)} answers equal, scores within {gap:.0e}"
        print(line, flush=True)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    main(*sys.argv[1:])
