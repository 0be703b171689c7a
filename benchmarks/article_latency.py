"""One call of the Python API on a saved article model.

usage: python -m benchmarks.article_latency RUN
"""

import sys
from functools import partial

import numpy as np

import dist_rec
from benchmarks.timing import seconds
from dist_rec.data.matrices import read_corpus
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location

CALLS, CLICKS = 100, 20


def main(run: str) -> None:
    model, bundle = dist_rec.ArticleRecommender(run), Bundle.open(Location.of(run))
    ids, corpus, words = (
        bundle.ids("items").to_pylist(),
        read_corpus(bundle.shards("articles")),
        bundle.vocabulary.words,
    )
    times: dict[str, list[float]] = {}
    for number in np.random.default_rng(0).choice(np.flatnonzero(corpus.lengths), CALLS).tolist():
        text = " ".join(words[word - 1] for word in corpus[number])
        # Clicks on the query's own topic cost most, since none of them can be passed over.
        clicks = model.related(ids[number], CLICKS).table["article_id"].to_pylist()
        calls = {
            "related": partial(model.related, clicks[0]),
            "related_to_text": partial(model.related_to_text, text),
            f"the same with {CLICKS} clicks": partial(model.related_to_text, text, support=clicks),
            f"feed of {CLICKS} clicks": partial(model.feed, clicks),
        }
        for name, call in calls.items():
            times.setdefault(name, []).append(1000 * seconds(call))
    print(f"one call for a top 10, of {len(ids):,} articles")
    for name, (_, *others) in times.items():
        median, slow = np.percentile(others, [50, 99])
        print(f"  {name:<28}median {median:.1f} ms, 99th percentile {slow:.1f} ms")


if __name__ == "__main__":
    main(sys.argv[1])
