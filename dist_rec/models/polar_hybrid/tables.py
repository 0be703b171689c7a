"""Sparse views of every article, from its words and from the training rows."""

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from dist_rec.data.matrices import counts_matrix, scaled_rows, strongest, unit_rows
from dist_rec.data.ragged import Ragged
from dist_rec.models.base import Statistics

_MOST_LINKS = 256  # of one article; it bounds the work that a much-cited one causes
_MOST_GROUPS = 512  # likewise; the smallest are kept
_BORROWED_WORDS = 200
_OWN_WORDS = 0.5  # their weight beside the borrowed ones
_GROUP_DAMPING = 0.25  # power of a group's size that its members' weights are divided by
_BLOCK = 2048


def tf_idf(corpus: Ragged, documents: np.ndarray, articles: int) -> csr_array:
    counts = counts_matrix(corpus, len(documents))
    rarity = np.log((1 + articles) / (1 + documents)) + 1
    counts.data = ((1 + np.log(counts.data)) * rarity[counts.indices]).astype(np.float32)
    return unit_rows(counts)


def neighbours(links: csr_array) -> csr_array:
    """Links in either direction, as 0 or 1. Articles are numbered at random, so a cut keeps a sample."""
    return strongest((links + links.T).tocsr(), _MOST_LINKS).sign()


def expanded(words: csr_array, linked: csr_array) -> csr_array:
    """Each article's TF-IDF, with the strongest words of the articles that it is linked to."""
    return unit_rows(_borrowed(linked, words, _BORROWED_WORDS) + _OWN_WORDS * words)


def _borrowed(linked: csr_array, rows: csr_array, count: int) -> csr_array:
    """For each article the sum of its linked articles' rows, cut to `count` entries and made a unit."""
    starts = range(0, linked.shape[0], _BLOCK)
    blocks = [strongest(linked[start : start + _BLOCK] @ rows, count) for start in starts]
    return unit_rows(vstack(blocks, format="csr"))


def memberships(groups: csr_array) -> csr_array:
    """Articles x groups. The product of two rows says how much they are found in the same groups."""
    damped = scaled_rows(groups, np.maximum(groups.sum(1), 1) ** -_GROUP_DAMPING)
    return unit_rows(strongest(damped.T.tocsr(), _MOST_GROUPS))


def with_borrowed_groups(groups: csr_array, stand_ins: csr_array) -> csr_array:
    """An article that is in no group takes those of its stand-ins."""
    return groups + borrowed_groups(groups, scaled_rows(stand_ins, np.diff(groups.indptr) == 0))


def borrowed_groups(groups: csr_array, stand_ins: csr_array) -> csr_array:
    return _borrowed(stand_ins, groups, _MOST_GROUPS)


def as_tensors(name: str, matrix: csr_array) -> dict[str, Tensor]:
    arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": matrix.shape}
    return {f"{name}_{part}": torch.tensor(array) for part, array in arrays.items()}


def as_matrix(statistics: Statistics, name: str) -> csr_array:
    *arrays, shape = (statistics.on_host(f"{name}_{part}") for part in ("data", "indices", "indptr", "shape"))
    return csr_array(tuple(arrays), shape=tuple(shape))
