"""One pass each for what `vocabulary.py` does to the words of a shard, compiled by Numba."""

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit


@njit(nogil=True, cache=True)
def known_ids(tokens: Array, offsets: Array, ids: Array, most: int) -> tuple[Array, Array]:
    """The first `most` of each text's `ids[token]` that are not 0, and the texts' offsets."""
    known, ends = np.empty(len(tokens) + 1, np.int32), np.zeros(len(offsets), np.int64)
    for text in range(len(offsets) - 1):
        count = ends[text]
        for token in tokens[offsets[text] : offsets[text + 1]]:
            known[count] = ids[token]
            count += known[count] > 0  # a branch here would often be mispredicted
        ends[text + 1] = min(count, ends[text] + most)
    return known[: ends[-1]], ends


@njit(nogil=True, cache=True)
def count_documents(tokens: Array, offsets: Array, texts: Array, documents: Array, words: int) -> Array:
    """In how many documents each word stands. The texts of one document must be neighbours."""
    counts, last = np.zeros(words, np.int64), np.full(words, -1, np.int32)
    for place in range(len(texts)):
        document = documents[place]
        for token in tokens[offsets[texts[place]] : offsets[texts[place] + 1]]:
            counts[token] += last[token] != document
            last[token] = document
    return counts
