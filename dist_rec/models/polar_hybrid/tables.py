"""Sparse representations of every article, from its words and from the training rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, grown, scaled_rows, strongest, unit_rows
from dist_rec.data.articles.graph import Graph
from dist_rec.models.link_votes import MOST_LINKS
from dist_rec.nn.stored_matrices import as_matrix, as_tensors
from dist_rec.parallel.row_blocks import ALONE, narrowed, rows_in, sparse_rows
from dist_rec.parallel.world import World
from dist_rec.search.word_index import WordIndex

_MOST_GROUPS = 512  # of one article; the smallest are kept
_BORROWED_WORDS = 200
_OWN_WORDS = 0.5  # their weight beside the borrowed ones
_GROUP_DAMPING = 0.25  # power of a group's size that its members' weights are divided by
_BLOCK = 2048


@dataclass(frozen=True)
class LinkTables:
    """Each has a row for every article."""

    counts: np.ndarray  # the training lists that call it a positive
    links: csr_array  # to its own positives
    linked: csr_array  # 0 or 1: its links in either direction, or else its stand-ins
    groups: csr_array  # the product of two rows says how much the articles are found in the same groups
    expanded: csr_array | None  # its TF-IDF, with the strongest words of those that it is linked to
    _indexes: list[WordIndex] = field(default_factory=list, init=False)

    @classmethod
    def of(
        cls, graph: Graph, words: csr_array | None, stand_ins: csr_array | None = None, world: World = ALONE
    ) -> "LinkTables":
        """Articles are numbered at random, so a cut of their links keeps a sample."""
        count = graph.links.shape[0]
        links_in = graph.links.T.tocsr()
        memberships = scaled_rows(
            graph.groups, np.maximum(graph.groups.sum(1), 1) ** -_GROUP_DAMPING
        ).T.tocsr()

        def links(rows: slice) -> csr_array:
            return strongest(rows_in(graph.links, rows), MOST_LINKS).sign()

        def both_ways(rows: slice) -> csr_array:
            real = strongest(rows_in(graph.links, rows) + rows_in(links_in, rows), MOST_LINKS).sign()
            return real if stand_ins is None else real + rows_in(stand_ins, rows)

        def own_groups(rows: slice) -> csr_array:
            return unit_rows(strongest(rows_in(memberships, rows), _MOST_GROUPS))

        linked = sparse_rows(count, both_ways, world)
        groups = sparse_rows(count, own_groups, world)
        if stand_ins is not None:
            groups = _with_borrowed_groups(groups, stand_ins, world)
        expanded = None if words is None else _expanded(words, linked, words, world)
        return cls(
            graph.links.sum(0).astype(np.int64), sparse_rows(count, links, world), linked, groups, expanded
        )

    def word_index(self, words: csr_array) -> WordIndex:
        """Return the index of `expanded` for these queries. It is kept, as every validation asks for it."""
        assert self.expanded is not None
        if not self._indexes or self._indexes[0].queries is not words:
            self._indexes[:] = [WordIndex(self.expanded, words)]
        return self._indexes[0]

    def with_articles(self, words: csr_array | None, stand_ins: csr_array) -> "LinkTables":
        """`stand_ins` has a row for each new article. `words` and its columns cover all articles."""
        old = len(self.counts)
        count = stand_ins.shape[1]
        added = np.arange(old, count)
        groups = grown(self.groups, count)
        expanded = self.expanded
        if words is not None and expanded is not None:
            expanded = _with_rows(grown(expanded, count), added, _expanded(words, stand_ins, words[old:]))
        return LinkTables(
            np.pad(self.counts, (0, count - old)),
            grown(self.links, count, count),
            _with_rows(grown(self.linked, count, count), added, stand_ins),
            _with_rows(groups, added, borrowed_groups(groups, stand_ins)),
            expanded,
        )

    def without_links(self, numbers: np.ndarray) -> np.ndarray:
        """Return those of the articles that have stand-ins in place of links."""
        return numbers[(self.counts[numbers] == 0) & (np.diff(self.links.indptr)[numbers] == 0)]

    def with_stand_ins(self, numbers: np.ndarray, stand_ins: csr_array) -> "LinkTables":
        """Replace the stand-ins of these articles, and the groups that they borrow."""
        groups = _with_rows(self.groups, numbers, borrowed_groups(self.groups, stand_ins))
        return replace(self, linked=_with_rows(self.linked, numbers, stand_ins), groups=groups)

    def with_words(self, words: csr_array | None, rewritten: np.ndarray) -> "LinkTables":
        """Expand the `rewritten` articles again, and those that borrow their words."""
        if words is None or self.expanded is None or not len(rewritten):
            return self
        numbers = np.union1d(rewritten, self.linked[:, rewritten].nonzero()[0])
        rows = _expanded(words, self.linked[numbers], words[numbers])
        return replace(self, expanded=_with_rows(self.expanded, numbers, rows))

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"counts": torch.tensor(self.counts)}
        for name in "links", "linked", "groups", "expanded":
            if (matrix := getattr(self, name)) is not None:
                tensors |= as_tensors(name, matrix)
        return tensors

    @classmethod
    def stored(cls, has: Callable[[str], bool], array: Callable[[str], np.ndarray]) -> "LinkTables":
        links, linked, groups = (narrowed(as_matrix(array, name)) for name in ("links", "linked", "groups"))
        expanded = narrowed(as_matrix(array, "expanded")) if has("expanded_data") else None
        return cls(array("counts"), links, linked, groups, expanded)


def _with_rows(matrix: csr_array, numbers: np.ndarray, given: csr_array) -> csr_array:
    """Return the matrix with the `given` rows in place of the numbered ones."""

    def block(rows: slice) -> csr_array:
        within = np.flatnonzero((rows.start <= numbers) & (numbers < rows.stop))
        order = np.arange(rows.stop - rows.start)
        order[numbers[within] - rows.start] = len(order) + np.arange(len(within))
        return vstack([rows_in(matrix, rows), given[within]], "csr")[order]

    return sparse_rows(matrix.shape[0], block)


def unlinked_articles(graph: Graph) -> np.ndarray:
    return np.flatnonzero(graph.links.sum(0) + graph.links.sum(1) == 0)


def tf_idf(corpus: Ragged, documents: np.ndarray, articles: int) -> csr_array:
    counts = counts_matrix(corpus, len(documents))
    rarity = np.log((1 + articles) / (1 + documents[counts.indices])) + 1
    counts.data = ((1 + np.log(counts.data)) * rarity).astype(np.float32)
    return unit_rows(counts)


def borrowed_groups(groups: csr_array, stand_ins: csr_array) -> csr_array:
    def block(rows: slice) -> csr_array:
        return _borrowed(rows_in(stand_ins, rows), groups, _MOST_GROUPS)

    return sparse_rows(stand_ins.shape[0], block, size=_BLOCK)


def _with_borrowed_groups(groups: csr_array, stand_ins: csr_array, world: World) -> csr_array:
    """An article that is in no group takes those of its stand-ins."""

    def block(rows: slice) -> csr_array:
        own = rows_in(groups, rows)
        return own + borrowed_groups(groups, scaled_rows(rows_in(stand_ins, rows), np.diff(own.indptr) == 0))

    return sparse_rows(groups.shape[0], block, world)


def _expanded(words: csr_array, linked: csr_array, own: csr_array, world: World = ALONE) -> csr_array:
    """`linked` and `own` have a row for each article that is expanded."""

    def block(rows: slice) -> csr_array:
        borrowed = _borrowed(rows_in(linked, rows), words, _BORROWED_WORDS)
        return unit_rows(borrowed + _OWN_WORDS * rows_in(own, rows))

    return sparse_rows(linked.shape[0], block, world, _BLOCK)


def _borrowed(linked: csr_array, rows: csr_array, count: int) -> csr_array:
    """For each article the sum of its linked articles' rows, cut to `count` entries and made a unit."""
    sums = narrowed(linked) @ rows
    return unit_rows(strongest(sums, count) if np.diff(sums.indptr).max(initial=0) > count else sums)
