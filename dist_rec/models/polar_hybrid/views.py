"""Articles in each of the forms that `polar_hybrid` compares, and their similarities."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, rows_of
from dist_rec.models.pair_scorer import PairScorer
from dist_rec.models.polar_hybrid.tables import LinkTables
from dist_rec.nn.word_index import WordIndex


@dataclass(frozen=True)
class Views:
    """Those of the corpus, or of a text that is not in it. A form that the model does not use is None."""

    tokens: Ragged
    own: np.ndarray
    embedding: np.ndarray
    words: csr_array | None
    phrases: csr_array | None
    sentences: np.ndarray | None
    groups: csr_array | None = None
    tables: LinkTables | None = None  # only the corpus has them
    own_cosines: np.ndarray | None = None  # only a text has them: to each article of the corpus

    def linked(self, linked: csr_array, groups: csr_array, corpus: np.ndarray) -> "Views":
        """With each text's embedding moved towards its `linked` rows of the `corpus`'s own vectors."""
        around = F.normalize(torch.from_numpy(linked @ corpus))
        return replace(
            self, embedding=F.normalize(torch.from_numpy(self.own) + around).numpy(), groups=groups
        )

    def with_tables(self, tables: LinkTables) -> "Views":
        return replace(self.linked(tables.linked, tables.groups, self.own), tables=tables)

    @property
    def lexicon(self) -> tuple[csr_array, csr_array] | None:
        if self.words is None:
            return None
        expanded = self.tables and self.tables.expanded
        return self.words, self.words if expanded is None else expanded

    @cached_property
    def _word_indexes(self) -> list[WordIndex]:
        return [WordIndex(matrix) for matrix in (self.words, self.phrases) if matrix is not None]

    def by_text(self, queries: "Views", rows: np.ndarray) -> np.ndarray:
        """[rows of the queries, articles]: the sum of the cosines that no link has a part in."""
        scores = (
            all_cosines(queries.own[rows], self.own)
            if queries.own_cosines is None
            else queries.own_cosines[rows]
        )
        for index, matrix in zip(self._word_indexes, (queries.words, queries.phrases), strict=False):
            assert matrix is not None
            scores += index.products(matrix[rows])
        if queries.sentences is not None and self.sentences is not None:
            scores += all_cosines(queries.sentences[rows], self.sentences)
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

    def similarities(self, queries: "Views") -> dict[str, PairScorer]:
        """Of pairs of one of the `queries` and one of these articles."""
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
        """The scores that look at the candidate alone."""
        if self.tables is None:
            return {}
        counts = self.tables.counts
        return {
            "popularity": lambda left, right: np.log1p(counts[right]),
            "unlinked": lambda left, right: counts[right] == 0,
        }


def all_cosines(queries: np.ndarray, articles: np.ndarray) -> np.ndarray:
    """Through torch, like the search. NumPy's own threads would spin beside torch's, and slow both."""
    return (torch.from_numpy(articles) @ torch.from_numpy(queries).T).T.contiguous().numpy()


def stacked(scorers: list[PairScorer], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """[pairs, scorers]."""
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
