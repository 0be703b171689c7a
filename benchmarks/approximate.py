"""Approximate search beside exact search, at a target recall@50 of 0.95, in CPU time.

python -m benchmarks.approximate [run=RUN] [items=1000000] [width=640] [index=auto,ivf,ivfpq,hnsw]

Without a RUN, on generated vectors in tastes of fifty, with skewed popularity. `auto` is the sign codes,
however few the items are. The recall is of the search alone, for other queries than chose the settings.
"""

import sys
from collections.abc import Callable
from time import process_time

import numpy as np
import torch

from benchmarks.generated import TASTE_ITEMS
from dist_rec.core.ragged import Ragged
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.recommend.searching import SAMPLE_QUERIES, Searching
from dist_rec.search.approximate import recalls
from dist_rec.search.shortlist_index import index_arrays
from dist_rec.storage.storage import Location

K = 50
QUERIES = 512
SINGLE_QUERIES = 50
CPU = torch.device("cpu")


def generated(count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """An item's cosine with a user of its taste is about 0.4. The last column is its popularity."""
    rng = np.random.default_rng(0)
    tastes = rng.standard_normal((-(-count // TASTE_ITEMS), width), np.float32)
    items = rng.standard_normal((count, width), np.float32)
    for member in range(TASTE_ITEMS):
        items[member::TASTE_ITEMS] += 0.7 * tastes[: len(items[member::TASTE_ITEMS])]
    own = tastes[rng.integers(len(tastes), size=SAMPLE_QUERIES + QUERIES)]
    queries = (own + rng.standard_normal(own.shape, np.float32)) * np.float32(6 / width)
    items[:, -1] = 0.5 * rng.exponential(size=count)
    queries[:, -1] = 1
    return items, queries


def milliseconds(work: Callable[[], object]) -> float:
    start = process_time()
    work()
    return 1000 * (process_time() - start)


def measure(kind: str, items: np.ndarray, queries: np.ndarray, seen: Ragged, truths: list) -> None:
    """The first kind gives the `truths` for the others."""
    sample, timed = np.split(np.arange(len(queries)), [SAMPLE_QUERIES])
    typical = queries[sample], seen.take(sample)
    start = process_time()
    stored = index_arrays(items, *typical, K, World(CPU)) if kind == "auto" else None
    searching = Searching(kind, 0.95, K, CPU)
    index = searching.open(items, lambda: typical, stored)
    index.search(queries[:1], K, Ragged.empty(1))
    built = process_time() - start
    batch = milliseconds(lambda: truths.append(index.search(queries[timed], K, seen.take(timed))))
    singles = [(queries[[row]], K, seen.take(np.array([row]))) for row in timed[:SINGLE_QUERIES]]
    single = milliseconds(lambda: [index.search(*one) for one in singles])
    print(
        f"{kind:6} recall {recalls(truths[-1], truths[0]).mean():.3f} "
        f"(stated {searching.facts.get('recall', 1):.3f}), one query {single / len(singles):.2f} ms, "
        f"in a batch {batch / len(timed):.3f} ms, built in {built:.0f} s",
        searching.facts.get("settings", ""),
    )


def main(words: list[str]) -> None:
    keys = dict(word.split("=") for word in words)
    torch.set_num_threads(1)
    if "run" in keys:
        bundle = Bundle.open(Location.of(keys["run"]))
        users = np.arange(SAMPLE_QUERIES + QUERIES)
        items = bundle.vectors("items")
        queries = bundle.user_vectors(users)
        seen = Ragged.from_arrow(bundle.users().take(users)["items"])
    else:
        items, queries = generated(int(keys.get("items", 10**6)), int(keys.get("width", 640)))
        seen = Ragged.empty(len(queries))
    print(f"top {K} of {len(items):,} items x {items.shape[1]}")
    truths: list = []
    for kind in "exact", *keys.get("index", "auto").split(","):
        measure(kind, items, queries, seen, truths)


if __name__ == "__main__":
    main(sys.argv[1:])
