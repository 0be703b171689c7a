"""Sparse representations of every article, from its words and from the training rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, grown, scaled_rows, strongest, unit_rows
from dist_rec.data.articles.graph import Graph
from dist_rec.models.link_votes import MOST_LINKS
from dist_rec.nn.stored_matrices import as_matrix, as_tensors
from dist_rec.search.host_index import HostIndex

_MOST_GROUPS = 512  # of one article; the smallest are kept
_BORROWED_WORDS = 200
_OWN_WORDS = 0.5  # their weight beside the borrowed ones
_GROUP_DAMPING = 0.25  # power of a group's size that its members' weights are divided by
_BLOCK = 2048


class LinkTables(NamedTuple):
    """Each has a row for every article."""

    counts: np.ndarray  # the training lists that call it a positive
    links: csr_array  # to its own positives
    linked: csr_array  # 0 or 1: its links in either direction, or else its stand-ins
    groups: csr_array  # the product of two rows says how much the articles are found in the same groups
    expanded: csr_array | None  # its TF-IDF, with the strongest words of those that it is linked to

    @classmethod
    def of(cls, graph: Graph, words: csr_array | None, stand_ins: csr_array | None = None) -> "LinkTables":
        """Articles are numbered at random, so a cut of their links keeps a sample."""
        linked = strongest((graph.links + graph.links.T).tocsr(), MOST_LINKS).sign()
        damped = scaled_rows(graph.groups, np.maximum(graph.groups.sum(1), 1) ** -_GROUP_DAMPING)
        groups = unit_rows(strongest(damped.T.tocsr(), _MOST_GROUPS))
        if stand_ins is not None:
            linked = linked + stand_ins
            groups = _with_borrowed_groups(groups, stand_ins)
        links = strongest(graph.links, MOST_LINKS).sign()
        counts = graph.links.sum(0).astype(np.int64)
        return cls(counts, links, linked, groups, None if words is None else _expanded(words, linked))

    def with_articles(self, words: csr_array | None, stand_ins: csr_array) -> "LinkTables":
        """`stand_ins` has a row for each new article. `words` and its columns cover all articles."""
        old = len(self.counts)
        count = stand_ins.shape[1]
        expanded = self.expanded
        if words is not None and expanded is not None:
            expanded = vstack([expanded, _expanded(words, stand_ins, words[old:])], "csr")
        return LinkTables(
            np.pad(self.counts, (0, count - old)),
            grown(self.links, count, count),
            vstack([grown(self.linked, old, count), stand_ins], "csr"),
            vstack([self.groups, borrowed_groups(grown(self.groups, count), stand_ins)], "csr"),
            expanded,
        )

    def without_links(self, numbers: np.ndarray) -> np.ndarray:
        """Return those of the articles that have stand-ins in place of links."""
        return numbers[(self.counts[numbers] == 0) & (np.diff(self.links.indptr)[numbers] == 0)]

    def with_stand_ins(self, numbers: np.ndarray, stand_ins: csr_array) -> "LinkTables":
        """Replace the stand-ins of these articles, and the groups that they borrow."""
        groups = _with_rows(self.groups, numbers, borrowed_groups(self.groups, stand_ins))
        return self._replace(linked=_with_rows(self.linked, numbers, stand_ins), groups=groups)

    def with_words(self, words: csr_array | None, rewritten: np.ndarray) -> "LinkTables":
        """Expand the `rewritten` articles again, and those that borrow their words."""
        if words is None or self.expanded is None or not len(rewritten):
            return self
        numbers = np.union1d(rewritten, self.linked[:, rewritten].nonzero()[0])
        rows = _expanded(words, self.linked[numbers], words[numbers])
        return self._replace(expanded=_with_rows(self.expanded, numbers, rows))

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"counts": torch.tensor(self.counts)}
        for name in self._fields[1:]:
            if (matrix := getattr(self, name)) is not None:
                tensors |= as_tensors(name, matrix)
        return tensors

    @classmethod
    def stored(cls, has: Callable[[str], bool], array: Callable[[str], np.ndarray]) -> "LinkTables":
        links, linked, groups = (as_matrix(array, name) for name in ("links", "linked", "groups"))
        expanded = as_matrix(array, "expanded") if has("expanded_data") else None
        return cls(array("counts"), links, linked, groups, expanded)


def _with_rows(matrix: csr_array, numbers: np.ndarray, rows: csr_array) -> csr_array:
    order = np.arange(matrix.shape[0])
    order[numbers] = len(order) + np.arange(len(numbers))
    return vstack([matrix, rows], "csr")[order]


def unlinked_articles(graph: Graph) -> np.ndarray:
    return np.flatnonzero(graph.links.sum(0) + graph.links.sum(1) == 0)


def stand_in_links(index: HostIndex, vectors: np.ndarray, count: int, excluded: Ragged) -> csr_array:
    """Link each vector to its `count` nearest articles. One without text is near to none."""
    nearest, cosines = index.search(vectors, count, excluded)
    return counts_matrix(nearest.where(cosines > 0), len(index.items))


def tf_idf(corpus: Ragged, documents: np.ndarray, articles: int) -> csr_array:
    counts = counts_matrix(corpus, len(documents))
    rarity = np.log((1 + articles) / (1 + documents[counts.indices])) + 1
    counts.data = ((1 + np.log(counts.data)) * rarity).astype(np.float32)
    return unit_rows(counts)


def borrowed_groups(groups: csr_array, stand_ins: csr_array) -> csr_array:
    return _borrowed(stand_ins, groups, _MOST_GROUPS)


def _with_borrowed_groups(groups: csr_array, stand_ins: csr_array) -> csr_array:
    """An article that is in no group takes those of its stand-ins."""
    return groups + borrowed_groups(groups, scaled_rows(stand_ins, np.diff(groups.indptr) == 0))


def _expanded(words: csr_array, linked: csr_array, own: csr_array | None = None) -> csr_array:
    return unit_rows(_borrowed(linked, words, _BORROWED_WORDS) + _OWN_WORDS * (words if own is None else own))


def _borrowed(linked: csr_array, rows: csr_array, count: int) -> csr_array:
    """For each article the sum of its linked articles' rows, cut to `count` entries and made a unit."""
    starts = range(0, linked.shape[0], _BLOCK)
    blocks = [strongest(linked[start : start + _BLOCK] @ rows, count) for start in starts]
    return unit_rows(vstack(blocks, format="csr"))
