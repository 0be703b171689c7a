"""A query's nearest articles among some, by their texts or by their embeddings."""

from typing import Protocol

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.kernels.pair_products import dense_products, sparse_products
from dist_rec.models.link_votes import Voters, query_blocks
from dist_rec.models.polar_hybrid.representations import Representations
from dist_rec.search.host_index import HostIndex
from dist_rec.search.ranking import Ranking
from dist_rec.search.selection import best_listed
from dist_rec.search.word_index import WordIndex, is_large

_NEIGHBOURS = 100


class Neighbours(Protocol):
    def nearest(self, queries: Representations, numbers: np.ndarray) -> Voters:
        """An article is not its own neighbour."""


def neighbours_among(articles: Representations, is_member: np.ndarray, by_text: bool) -> Neighbours:
    """By text, the score is the sum of all cosines that no link has a part in."""
    kind = _AmongMany if is_large(int(is_member.sum())) else _AmongFew
    return kind(articles, is_member, by_text)


class _AmongFew:
    """The search is exact. It copies the members' rows, since a scan that skips rows is much slower."""

    def __init__(self, articles: Representations, is_member: np.ndarray, by_text: bool) -> None:
        self.articles = articles
        self.by_text = by_text
        self.members = np.flatnonzero(is_member)
        self.places = np.where(is_member, is_member.cumsum() - 1, -1)
        self.index = HostIndex(self._vectors(articles, self.members))
        matrices = articles.sparse_texts if by_text else {}
        self.word_indexes = {name: WordIndex(matrix[self.members]) for name, matrix in matrices.items()}

    def _vectors(self, texts: Representations, numbers: np.ndarray) -> np.ndarray:
        return texts.text_vectors(numbers) if self.by_text else texts.embedding[numbers]

    def nearest(self, queries: Representations, numbers: np.ndarray) -> Voters:
        blocks = query_blocks(numbers, len(self.members))
        return Voters.joined([self._nearest(queries, block) for block in blocks])

    def _nearest(self, queries: Representations, numbers: np.ndarray) -> Voters:
        excluded = Ragged.empty(len(numbers))
        if queries is self.articles:
            excluded = Ragged.singles(self.places[numbers]).where(self.places[numbers] >= 0)
        added = np.zeros((len(numbers), len(self.members)), np.float32) if self.word_indexes else None
        for name, index in self.word_indexes.items():
            assert added is not None
            index.add_products(queries.rows[name], numbers, added)
        found, scores = self.index.search(
            self._vectors(queries, numbers), _NEIGHBOURS + 1, excluded, added=added
        )
        return Voters.by_margin(Ranking(found.with_values(self.members[found.values]), scores), _NEIGHBOURS)


class _AmongMany:
    """Each index of the corpus proposes members, which are then scored exactly."""

    def __init__(self, articles: Representations, is_member: np.ndarray, by_text: bool) -> None:
        self.articles = articles
        self.is_member = is_member
        self.by_text = by_text

    def nearest(self, queries: Representations, numbers: np.ndarray) -> Voters:
        articles = self.articles
        itself = Ragged.singles(numbers) if queries is articles else Ragged.empty(len(numbers))
        wanted = _NEIGHBOURS + 1, itself, self.is_member
        if not self.by_text:
            nearest = articles.embedding_index.search(queries.embedding[numbers], *wanted)
            return Voters.by_margin(nearest, _NEIGHBOURS)
        found = [articles.own_index.search(queries.own[numbers], *wanted).items]
        scorers = [dense_products(queries.own, articles.own)]
        if queries.sentences is not None and articles.sentences is not None:
            scorers.append(dense_products(queries.sentences, articles.sentences))
        for name, matrix in queries.sparse_texts.items():
            found.append(articles.word_indexes[name].matches(matrix[numbers], *wanted).items)
            scorers.append(sparse_products(queries.rows[name], articles.rows[name], matrix.shape[1]))
        proposed = Ragged.union(*found)
        scores = np.sum([score(numbers[proposed.owners], proposed.values) for score in scorers], axis=0)
        return Voters.by_margin(best_listed(proposed, scores, _NEIGHBOURS + 1), _NEIGHBOURS)
