"""One call of the Python API on a saved item model, and with a release's checkout how much faster it is.

usage: python -m benchmarks.latency RUN [CHECKOUT]

Each version answers in a process of its own, and they take turns. Times are CPU time on one thread.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from time import process_time

import numpy as np

ROUNDS = 8
CALLS = 50  # of each kind in a round
LONG_HISTORY = 1300
EXPLAINING = f"explain, {LONG_HISTORY:,} ids"  # once in a round


def answer_rounds(folder: str) -> None:
    """Time a round for each line of input. It uses only public calls, which a release has too."""
    import dist_rec

    model = dist_rec.load(folder, device="cpu")
    users, long_history = json.loads(input())
    items = long_history[:20]
    rng = np.random.default_rng(0)
    history = [{"item_id": item, "text": "a fine and bitter taste " * 10} for item in items]
    calls = {
        "recommend": lambda user: model.recommend(user),
        "recommend, to_list": lambda user: model.recommend(user).to_list(),
        "recommend, table": lambda user: model.recommend(user).table,
        "recommend_new, 20 ids": lambda user: model.recommend_new(items),
        "recommend_new, 20 reviews": lambda user: model.recommend_new(history),
        "a visit of 2 ids": lambda user: model.recommend_new(items[:2], user=user),
        EXPLAINING: lambda user: model.explain(long_history[1:], long_history[0]),
    }
    for _ in sys.stdin:
        times = defaultdict(list)
        for name, call in calls.items():
            for user in rng.integers(len(users), size=1 if name == EXPLAINING else CALLS):
                began = process_time()
                call(users[user])
                times[name].append(1000 * (process_time() - began))
        print(json.dumps(times), flush=True)


def _started(folder: str, checkout: Path, ids: list[list[str]]) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__, "--answer", folder]
    child = subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    print(json.dumps(ids), file=child.stdin, flush=True)
    return child


def _round(child: subprocess.Popen[str]) -> dict[str, list[float]]:
    assert child.stdout
    print(file=child.stdin, flush=True)
    return json.loads(child.stdout.readline())


def main(folder: str, release: str | None = None) -> None:
    from dist_rec.models.bundle import Bundle
    from dist_rec.storage.storage import Location

    bundle = Bundle.open(Location.of(folder))
    items = bundle.ids("items").to_pylist()
    drawn = np.random.default_rng(0).permutation(items)[: LONG_HISTORY + 1]
    ids = [bundle.ids("users").to_pylist(), drawn.tolist()]
    checkouts = [Path(__file__).parents[1], *([Path(release).resolve()] if release else [])]
    children = [_started(folder, checkout, ids) for checkout in checkouts]
    for child in children:  # the first round opens the index and loads the kernels
        _round(child)
    rounds = [[_round(child) for child in children] for _ in range(ROUNDS)]
    for child in children:
        child.communicate()

    print(f"one call for a top 10, of {len(items):,} items")
    for name in rounds[0][0]:
        own, *others = (np.concatenate([times[name] for times in side]) for side in zip(*rounds, strict=True))
        line = f"  {name:<28}median {np.median(own):.2f} ms, 99th percentile {np.percentile(own, 99):.2f} ms"
        for theirs in others:
            ratio = np.median(theirs) / np.median(own)
            line += f"; the release {np.median(theirs):.2f} ms, {ratio:.1f} times that"
        print(line)


if __name__ == "__main__":
    if sys.argv[1] == "--answer":
        answer_rounds(sys.argv[2])
    else:
        main(*sys.argv[1:])
