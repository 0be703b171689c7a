"""One call of the Python API on a saved item model.

usage: python -m benchmarks.latency RUN
"""

import sys

import numpy as np

import dist_rec
from benchmarks.timing import seconds
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location


def main(folder: str) -> None:
    model, rng = dist_rec.ItemRecommender(folder), np.random.default_rng(0)
    bundle = Bundle.open(Location.of(folder))
    users, items = bundle.ids("users").to_pylist(), bundle.ids("items").to_pylist()
    history = [
        {"item_id": str(item), "text": "a fine and bitter taste " * 10} for item in rng.choice(items, 20)
    ]
    calls = {
        "recommend": lambda: model.recommend(users[rng.integers(len(users))]),
        "recommend_new, 20 reviews": lambda: model.recommend_new(history),
    }
    print(f"one call for a top 10, of {len(items):,} items")
    for name, call in calls.items():
        first, *others = (1000 * seconds(call) for _ in range(500))
        print(
            f"  {name:<28}median {np.median(others):.1f} ms, "
            f"99th percentile {np.percentile(others, 99):.1f} ms, first {first:.0f} ms"
        )


if __name__ == "__main__":
    main(sys.argv[1])
