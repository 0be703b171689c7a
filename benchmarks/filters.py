"""What a new filter costs in the Python API, and the recall of approximate search under it.

python -m benchmarks.filters [out=RUN] [index=exact,auto,ivf,ivfpq,hnsw]

It fits `wrmf` on a generated log of 200,000 items, or loads the one that an earlier call left in RUN.
A hundred users get a top 10 under one filter, and then under a hundred that the model has not met.
Times are the process's CPU time, and the median of three rounds.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import pyarrow as pa

import dist_rec

ITEMS = 200_000
USERS = 20_000
ROWS = 1_500_000
TOPICS = 400
CALLS = 100
ROUNDS = 3
Where = dict[str, Any]

# The filters of a family pass about equally many items. Users keep to topics, which brands and prices ignore.
FAMILIES: dict[str, Callable[[int], Where]] = {
    "all brands but one": lambda n: {"brand": {"not": f"brand {n}"}},
    "half of the prices": lambda n: {"price": {"min": n, "max": n + 500}},
    "a tenth of the prices": lambda n: {"price": {"min": n, "max": n + 100}},
    "half of the topics": lambda n: {"topic": {"min": n / 2, "max": n / 2 + TOPICS / 2}},
    "one brand of 400": lambda n: {"brand": f"brand {n}"},
}


def fit_generated(out: str) -> None:
    rng = np.random.default_rng(0)
    items = np.concatenate([np.arange(ITEMS), (ITEMS * rng.random(ROWS - ITEMS) ** 2).astype(int)])
    topics = (items + rng.integers(3, size=ROWS)) % TOPICS
    users = topics + TOPICS * rng.integers(USERS // TOPICS, size=ROWS)
    catalogue = {
        "item_id": np.arange(ITEMS),
        "brand": [f"brand {number}" for number in rng.integers(400, size=ITEMS)],
        "price": rng.random(ITEMS) * 1000,
        "topic": np.arange(ITEMS) % TOPICS,
    }
    rows = pa.table({"user_id": users, "item_id": items})
    dist_rec.fit(
        "wrmf",
        rows,
        items=pa.table(catalogue),
        out=out,
        device="cpu",
        model={"dim": 64, "l2": 3, "iterations": 4},
    )


def timed_lists(model: dist_rec.ItemRecommender, filters: list[Where]) -> tuple[float, list[pa.Table]]:
    """Return the milliseconds of a call, and the lists. Each filter goes with another user."""
    start = process_time()
    found = [model.recommend(str(user), 10, where=where) for user, where in enumerate(filters)]
    return 1000 * (process_time() - start) / len(filters), [results.table for results in found]


def recall(found: list[pa.Table], exact: list[pa.Table]) -> float:
    shares = [
        np.isin(truth["item_id"].to_pylist(), ours["item_id"].to_pylist()).mean()
        for ours, truth in zip(found, exact, strict=True)
    ]
    return float(np.mean(shares))


def main(words: list[str], scratch: str) -> None:
    keys = dict(word.split("=") for word in words)
    out = keys.get("out", f"{scratch}/run")
    if not Path(out, "metrics.json").exists():
        fit_generated(out)
    exact = dist_rec.ItemRecommender(out, device="cpu", index="exact")
    for kind in keys.get("index", "exact,auto").split(","):
        model = dist_rec.ItemRecommender(out, device="cpu", index=kind)
        model.recommend("0")
        print(f"index={kind}: {timed_lists(model, [{}] * CALLS)[0]:.2f} ms without a filter")
        for name, family in FAMILIES.items():
            one = [family(ROUNDS * CALLS)] * CALLS
            timed_lists(model, one)
            filters = [family(number) for number in range(ROUNDS * CALLS)]
            same = []
            distinct = []
            recalls = []
            for start in range(ROUNDS):
                same.append(timed_lists(model, one)[0])
                milliseconds, found = timed_lists(model, filters[start::ROUNDS])
                distinct.append(milliseconds)
                recalls.append(recall(found, timed_lists(exact, filters[start::ROUNDS])[1]))
            print(
                f"  {name:<24}one filter {np.median(same):.2f} ms, a hundred {np.median(distinct):.2f} ms, "
                f"ratio {np.median(distinct) / np.median(same):.2f}, recall@10 {np.mean(recalls):.3f}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], temporary)
