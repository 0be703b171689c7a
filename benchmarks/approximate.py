"""Approximate search beside the faster exact one, at a target recall@50 of 0.95.

python -m benchmarks.approximate [run=RUN] [index=ivf,ivfpq,hnsw] [device=cuda]

Without a RUN, on a million generated vectors of 128 numbers around 2,000 centres. The recall is of other
queries than those that chose the settings.
"""

import sys
from functools import partial
from time import perf_counter

import numpy as np

from benchmarks.generated import clustered_vectors
from benchmarks.timing import compare, device_of
from dist_rec.core.ragged import Ragged
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.searching import SAMPLE_QUERIES, Searching
from dist_rec.search.approximate import recalls
from dist_rec.storage.storage import Location

K, QUERIES = 50, 4096


def main(words: list[str]) -> None:
    keys, count = dict(word.split("=") for word in words), SAMPLE_QUERIES + QUERIES
    if "run" in keys:
        bundle = Bundle.open(Location.of(keys["run"]))
        items, queries = bundle.vectors("items"), bundle.vectors("users")[:count]
        seen = Ragged.from_arrow(bundle.shards("users").take(np.arange(len(queries)))["items"])
    else:
        centres = (rng := np.random.default_rng(0)).standard_normal((2000, 128), np.float32)
        items, queries = (clustered_vectors(size, 128, rng, centres) for size in (10**6, count))
        seen = Ragged.empty(count)
    sample, timed = np.split(np.arange(len(queries)), [SAMPLE_QUERIES])
    ways, notes = {}, []
    for kind in "torch", *keys.get("index", "ivf,ivfpq").split(","):
        start, searching = perf_counter(), Searching(kind, 0.95, K, device_of(words))
        index = searching.open(items, lambda: (queries[sample], seen.take(sample)))
        built, ways[kind] = perf_counter() - start, partial(index.search, queries[timed], K, seen.take(timed))
        if kind == "torch":
            truth = ways[kind]()
        else:
            recall, facts = recalls(ways[kind](), truth).mean(), searching.facts
            notes.append(
                f"  {kind}: recall {recall:.3f} (reported {facts['recall']:.3f}), "
                f"{facts['settings']}, built in {built:.0f} s"
            )
    compare(f"top {K} of {len(items):,} items x {items.shape[1]} for {len(timed):,} queries", ways, rounds=2)
    print("\n".join(notes))


if __name__ == "__main__":
    main(sys.argv[1:])
