"""What the articles nearest to a query link to. The search is exact and on the host."""

import numpy as np
import torch
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import scaled_rows, strongest

MOST_LINKS = 256  # of one article; it bounds the work that a much-cited one causes
_BLOCK_SCORES = 2**22


def query_blocks(queries: np.ndarray, articles: int) -> list[np.ndarray]:
    """So few at a time that their similarities to all articles fit in memory."""
    size = max(1, _BLOCK_SCORES // articles)
    return np.split(queries, range(size, len(queries), size))


def nearest(similarities: np.ndarray, among: np.ndarray, count: int) -> csr_array:
    """Each row's `count` nearest of the numbered articles, with how far each exceeds the next nearest.

    So an article that only just gets in weighs next to nothing, and rounding cannot change a score much.
    """
    rows, width = similarities.shape
    padded = torch.from_numpy(np.pad(similarities[:, among], ((0, 0), (0, 1))))
    values, places = (part.numpy() for part in padded.topk(min(count, len(among)) + 1))
    margins = (values - values[:, -1:].clip(min=0)).clip(min=0)
    owners, ranks = np.nonzero(margins)
    return csr_array((margins[owners, ranks], (owners, among[places[owners, ranks]])), shape=(rows, width))


def voters(margins: csr_array, power: float, weights: np.ndarray | None = None) -> csr_array:
    """The weights of a query's `nearest`, which add up to 1. `weights` are the articles' own."""
    shares = margins.copy()
    shares.data **= np.float32(power)
    if weights is not None:
        shares.data *= weights[shares.indices]
    return scaled_rows(shares, 1 / shares.sum(1).clip(min=1e-30))


def at(scores: csr_array, listed: Ragged) -> np.ndarray:
    """Each row's entries in its listed columns."""
    if not len(listed.values):
        return np.zeros(0, np.float32)
    scores.sum_duplicates()  # which sorts them for a binary search
    return scores[listed.owners, listed.values]


def best_of(scores: csr_array, count: int, is_allowed: np.ndarray | None, excluded: Ragged) -> Ragged:
    """The columns of each row's `count` largest entries that may be listed."""
    cells = Ragged(scores.indices, scores.indptr)
    keep = ~excluded.contains(cells.owners, cells.values)
    if is_allowed is not None:
        keep &= is_allowed[cells.values]
    kept = cells.where(keep)
    best = strongest(csr_array((scores.data[keep], kept.values, kept.offsets), shape=scores.shape), count)
    return Ragged(best.indices.astype(np.int64), best.indptr.astype(np.int64))


def by_query(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, Ragged, np.ndarray]:
    """The distinct queries of some pairs, each one's articles, and where each pair stands among those."""
    queries, rows = np.unique(left, return_inverse=True)
    order = np.argsort(rows, kind="stable")
    return queries, Ragged.from_lengths(right[order], np.bincount(rows)), np.argsort(order)
