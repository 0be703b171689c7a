"""Articles in each of the forms that `polar_hybrid` compares, and their similarities."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, rows_of
from dist_rec.models.pair_scorer import PairScorer
from dist_rec.models.polar_hybrid.tables import LinkTables
from dist_rec.nn.word_index import WordIndex
from dist_rec.search.host_index import HostIndex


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
    tables: LinkTables | None = None  # only the corpus has them

    def with_links(self, linked: csr_array, groups: csr_array, corpus: np.ndarray) -> "Representations":
        """Move each text's embedding towards its `linked` rows of the `corpus`'s own vectors."""
        return replace(self, embedding=_unit(self.own + _unit(linked @ corpus)), groups=groups)

    def with_tables(self, tables: LinkTables) -> "Representations":
        return replace(self.with_links(tables.linked, tables.groups, self.own), tables=tables)

    @property
    def lexicon(self) -> tuple[csr_array, csr_array] | None:
        if self.words is None:
            return None
        expanded = self.tables and self.tables.expanded
        return self.words, self.words if expanded is None else expanded

    @cached_property
    def own_index(self) -> HostIndex:
        return HostIndex(self.own)

    def text_vectors(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return vectors whose inner product is the sum of the dense cosines that no link has a part in."""
        return self.own[rows] if self.sentences is None else np.hstack([self.own[rows], self.sentences[rows]])

    @cached_property
    def _word_indexes(self) -> dict[str, WordIndex]:
        matrices = {"words": self.words, "phrases": self.phrases}
        return {name: WordIndex(matrix) for name, matrix in matrices.items() if matrix is not None}

    def lexical_scores(self, queries: "Representations", numbers: np.ndarray) -> np.ndarray:
        """Return [numbered queries, articles]: the cosine of their words plus that of their phrases."""
        scores = np.zeros((len(numbers), len(self.own)), np.float32)
        for name, index in self._word_indexes.items():
            index.add_products(queries.rows[name], numbers, scores)
        return scores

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
