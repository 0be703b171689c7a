"""Articles in each of the forms that `polar_hybrid` compares, and their similarities."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, rows_of
from dist_rec.models.first_stage import Arrays, coded
from dist_rec.models.pair_scorer import PairScorer
from dist_rec.models.polar_hybrid.tables import LinkTables
from dist_rec.parallel.row_blocks import ALONE, dense_rows, rows_in
from dist_rec.parallel.world import World
from dist_rec.search.host_index import HostIndex
from dist_rec.search.ranking import Index
from dist_rec.search.shortlist_index import ShortlistIndex
from dist_rec.search.word_index import WordIndex


@dataclass(frozen=True)
class Representations:
    """They are of the corpus, or of a text that is not in it. A form that the model does not use is None."""

    tokens: Ragged
    own: np.ndarray  # the trained vectors
    embedding: np.ndarray  # the same, moved towards those of the linked articles
    words: csr_array | None
    phrases: csr_array | None
    sentences: np.ndarray | None
    groups: csr_array | None = None
    # Only the corpus has the rest.
    tables: LinkTables | None = None
    word_indexes: dict[str, WordIndex] = field(default_factory=dict)  # by the names of `rows`
    own_codes: Arrays | None = None  # without codes, vectors are searched exactly
    embedding_codes: Arrays | None = None

    def with_links(
        self, linked: csr_array, groups: csr_array, corpus: np.ndarray, world: World = ALONE
    ) -> "Representations":
        """Move each text's embedding towards its `linked` rows of the `corpus`'s own vectors."""

        def moved(rows: slice) -> np.ndarray:
            return _unit(self.own[rows] + _unit(rows_in(linked, rows) @ corpus))

        embedding = dense_rows(len(self.own), moved, world)
        return replace(self, embedding=embedding, groups=groups, embedding_codes=None)

    def with_tables(self, tables: LinkTables, world: World = ALONE) -> "Representations":
        indexes = self.word_indexes
        if tables.expanded is not None:
            indexes = indexes | {"expanded": tables.word_index(indexes["words"].results)}
        linked = self.with_links(tables.linked, tables.groups, self.own, world)
        return replace(linked, tables=tables, word_indexes=indexes)

    def with_codes(self, world: World) -> "Representations":
        """Code the vectors of a large corpus, unless that is done. Every rank calls this."""
        own = self.own_codes or coded(self.own, world)
        embedding = (
            own if self.embedding is self.own else self.embedding_codes or coded(self.embedding, world)
        )
        return replace(self, own_codes=own, embedding_codes=embedding)

    @property
    def lexicon(self) -> WordIndex | None:
        return self.word_indexes.get("expanded") or self.word_indexes.get("words")

    @cached_property
    def own_index(self) -> Index:
        return _index(self.own, self.own_codes)

    @cached_property
    def embedding_index(self) -> Index:
        return _index(self.embedding, self.embedding_codes)

    def text_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return vectors whose inner product is the sum of the dense cosines that no link has a part in."""
        return self.own[rows] if self.sentences is None else np.hstack([self.own[rows], self.sentences[rows]])

    @property
    def sparse_texts(self) -> dict[str, csr_array]:
        """The sparse forms that no link has a part in."""
        matrices = {"words": self.words, "phrases": self.phrases}
        return {name: matrix for name, matrix in matrices.items() if matrix is not None}

    @cached_property
    def rows(self) -> dict[str, Rows]:
        """The sparse forms, for compiled loops."""
        matrices = {
            "words": self.words,
            "phrases": self.phrases,
            "groups": self.groups,
            "expanded": self.tables and self.tables.expanded,
        }
        return {name: rows_of(matrix) for name, matrix in matrices.items() if matrix is not None}

    def similarities(self, queries: "Representations") -> dict[str, PairScorer]:
        """Each scores pairs of one of the `queries` and one of these articles."""
        from dist_rec.kernels.pair_products import dense_products, sparse_products  # they load Numba

        scorers = {"embedding": dense_products(queries.embedding, self.embedding)}
        if self.tables is not None:
            scorers["own_embedding"] = dense_products(queries.own, self.own)
        if self.words is not None:
            width = self.words.shape[1]
            scorers["lexical"] = sparse_products(queries.rows["words"], self.rows["words"], width)
            if self.tables is not None:
                scorers["borrowed_words"] = sparse_products(
                    queries.rows["words"], self.rows["expanded"], width
                )
        if self.groups is not None:
            shared = sparse_products(queries.rows["groups"], self.rows["groups"], self.groups.shape[1])
            scorers["together"] = lambda left, right: np.sqrt(shared(left, right))
        if queries.sentences is not None and self.sentences is not None:
            scorers["sentences"] = dense_products(queries.sentences, self.sentences)
        if self.phrases is not None:
            common = sparse_products(queries.rows["phrases"], self.rows["phrases"], self.phrases.shape[1])
            scorers["phrases"] = lambda left, right: np.sqrt(common(left, right))
        return scorers

    def priors(self) -> dict[str, PairScorer]:
        """Return the scores that look at the candidate alone."""
        if self.tables is None:
            return {}
        counts = self.tables.counts
        return {
            "popularity": lambda left, right: np.log1p(counts[right]),
            "unlinked": lambda left, right: counts[right] == 0,
        }


def _index(vectors: np.ndarray, codes: Arrays | None) -> Index:
    return ShortlistIndex(codes, vectors) if codes else HostIndex(vectors)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def stacked(scorers: list[PairScorer], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return [pairs, scorers]."""
    scores = np.empty((len(left), len(scorers)), np.float32)
    for column, score in enumerate(scorers):
        scores[:, column] = score(left, right)
    return scores


def weighted_sum(scorers: dict[str, PairScorer], weights: dict[str, float]) -> PairScorer:
    terms = [(np.float32(weight), scorers[name]) for name, weight in weights.items() if weight]
    return lambda left, right: sum(
        (weight * score(left, right).astype(np.float32) for weight, score in terms),
        np.zeros(len(left), np.float32),
    )
