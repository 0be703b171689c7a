"""An inverted index that can be added to: the newest lists of each item, or of each user."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit


class Postings(NamedTuple):
    """A key's lists are a chain of those that updates added, and then a run of those of the full count.

    Both are newest first. A list that has been replaced stays in them, and has the weight 0.
    """

    offsets: Array  # int64: the run of key `k` is `runs[offsets[k]:offsets[k + 1]]`
    runs: Array  # int32
    heads: Array  # int32: each key's first link, or -1
    links: Array  # int32 [links, 2]: a list, and the next link or -1


@njit(inline="always")
def read_newest(postings: Postings, key: int, weights: Array, found: Array) -> int:
    """Fill `found` with the key's newest lists, as far as it has any. Return how many that is."""
    count = 0
    link = postings.heads[key]
    while link >= 0 and count < len(found):
        found[count] = postings.links[link, 0]
        count += weights[found[count]] > 0
        link = postings.links[link, 1]
    for number in postings.runs[postings.offsets[key] : postings.offsets[key + 1]]:
        if count == len(found):
            break
        found[count] = number
        count += weights[number] > 0
    return count


@njit(nogil=True, cache=True)
def newest_lists(postings: Postings, keys: Array, counts: Array, weights: Array) -> tuple[Array, Array]:
    """Return the values and the offsets of up to `counts[i]` lists of each `keys[i]`, newest first."""
    found = np.empty(counts.sum(), np.int64)
    offsets = np.zeros(len(keys) + 1, np.int64)
    for place, key in enumerate(keys):
        start = offsets[place]
        offsets[place + 1] = start + read_newest(postings, key, weights, found[start : start + counts[place]])
    return found[: offsets[-1]], offsets
