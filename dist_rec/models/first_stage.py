"""What proposes a query's candidates among the articles, and how a saved model holds it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dist_rec.config import RunOptions
from dist_rec.core.ragged import Ragged
from dist_rec.parallel.world import World
from dist_rec.search.shortlist_index import index_arrays, is_worth_an_index
from dist_rec.search.word_index import WordIndex

Arrays = Mapping[str, np.ndarray]
_SAMPLE_QUERIES = 1024


class FirstStage(NamedTuple):
    vectors: np.ndarray | None
    codes: Arrays | None  # those of the vectors' `ShortlistIndex`, if they are searched approximately
    lexicon: WordIndex | None


def coded(vectors: np.ndarray | None, world: World) -> Arrays | None:
    """Return the arrays of an index, if there are enough vectors for one. Every rank calls this."""
    if vectors is None or not is_worth_an_index(*vectors.shape):
        return None
    sample = np.sort(np.random.default_rng(0).permutation(len(vectors))[:_SAMPLE_QUERIES])
    return index_arrays(vectors, vectors[sample], Ragged.singles(sample), RunOptions.pool, world)


def stored_corpus(arrays: Arrays) -> Ragged:
    """Return the word ids in a saved model's folder `articles`."""
    return Ragged(arrays["tokens"], arrays["offsets"])


def prefixed(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    """Undo `prefixed`, and leave out the other arrays."""
    start = f"{prefix}."
    return {name.removeprefix(start): arrays[name] for name in arrays if name.startswith(start)}
