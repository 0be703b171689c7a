"""The users, items or articles whose vectors have the highest cosine with a given one's."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array, hstack, vstack

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, unit_rows
from dist_rec.data.catalogue.similarity import catalogue_features
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.partition import Partition
from dist_rec.recommend.filling import NewItems, fill_lists
from dist_rec.recommend.newcomers import FEW_ROWS, fitted_rows
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.searching import Searching, own_rows
from dist_rec.search.backends import torch_index
from dist_rec.search.faiss_index import has_faiss
from dist_rec.search.ranking import Index, Mask, Ranking
from dist_rec.search.score_index import ScoreIndex, sparse_index
from dist_rec.search.shortlist_index import is_worth_an_index

_SHORTEST = 1e-12


def neighbour_lists(of: str) -> pa.Schema:
    owner = f"{of.removesuffix('s')}_id"
    return pa.schema(
        {owner: pa.string(), "neighbour_id": pa.string(), "rank": pa.int32(), "score": pa.float32()}
    )


def catalogue_of(bundle: Bundle, of: str) -> Catalogue:
    """Of the users there are only ids."""
    return Catalogue(pa.table({"user_id": bundle.ids(of)})) if of == "users" else bundle.catalogue


class UnitRows:
    """Some columns of a matrix that may be mapped, with each row scaled to length 1. It holds no copy."""

    def __init__(self, matrix: np.ndarray, columns: np.ndarray) -> None:
        self._matrix = matrix
        self._columns = columns
        self.lengths = np.empty(len(matrix), np.float32)
        for block in Partition(len(matrix)).own_blocks():
            rows = matrix[block].take(columns, axis=1)
            self.lengths[block] = np.sqrt(np.einsum("ij,ij->i", rows, rows))

    def __len__(self) -> int:
        return len(self._matrix)

    def __getitem__(self, numbers: np.ndarray | slice) -> np.ndarray:
        rows = self._matrix[numbers].take(self._columns, axis=1)
        rows /= self.lengths[numbers, None].clip(min=_SHORTEST)
        return rows

    def products(self, queries: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(queries), self._matrix.shape[1]), np.float32)
        padded[:, self._columns] = queries
        return padded @ self._matrix.T / self.lengths.clip(min=_SHORTEST)


class Neighbours:
    """Where a vector says nothing, the catalogue stands in. If none says anything, so do shared positives."""

    def __init__(self, bundle: Bundle, of: str, searching: Searching) -> None:
        self.bundle = bundle
        self.of = of
        self.catalogue = catalogue_of(bundle, of)
        self.searching = searching
        vectors = bundle.vectors(of)
        # Biases say nothing of similarity.
        columns = np.arange(vectors.shape[1]) if of == "articles" else bundle.vector_layout.taste_columns
        self.vectors = UnitRows(vectors, columns)
        self.has_tastes = len(columns) > 0
        self.has_features = not self.has_tastes or (of == "items" and bool(self.catalogue.kinds))
        self.by_vector = np.zeros(len(self.catalogue), bool)
        self.by_vector[: len(self.vectors)] = self.vectors.lengths > 0 if self.has_features else True
        is_auto = searching.backend == "auto" and searching.device.type == "cpu"
        is_large = is_worth_an_index(len(vectors), len(columns))
        self._in_place = is_auto and is_large and not searching.kept_in
        if is_auto and not is_large and has_faiss():
            self.searching = replace(searching, backend="faiss")
        if self._in_place:
            self._index = self._exact_index
        elif self.has_tastes:
            rows = self.vectors[:]
            self._index = self.searching.open(rows, lambda: own_rows(rows))

    def rank(
        self, numbers: np.ndarray, rules: ListRules, k: int, denied: np.ndarray | None = None
    ) -> Ranking:
        """Return the `k` nearest allowed neighbours of each of the numbered ones."""
        allowed = rules.allowed
        excluded = Ragged.singles(numbers)
        if not len(numbers):
            return Ranking.in_order(excluded)
        if denied is not None and len(denied):
            excluded = excluded.union(Ragged.repeated(denied, len(numbers)))

        def best(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            return self._nearest(numbers[rows], depth, left_out, allowed)

        def new(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            is_wanted = self.is_new if allowed is None else self.is_new & allowed
            if self.has_features:
                return self._feature_index.search(self.features[numbers[rows]], depth, left_out, is_wanted)
            return self._exact_index.search(self.vectors[numbers[rows]], depth, left_out, is_wanted)

        new_items = None
        if rules.new_share or len(self.vectors) < len(self.catalogue):
            new_items = NewItems(new, lambda: self.is_new, rules.new_places(k))
        return fill_lists(best, k, excluded, len(self.catalogue), rules.quotas, new_items)

    def _nearest(self, numbers: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        found = []
        if len(rows := np.flatnonzero(self.by_vector[numbers])):
            queries = self.vectors[numbers[rows]]
            found.append((rows, self._index.search(queries, k, excluded.take(rows), allowed)))
        if len(rows := np.flatnonzero(~self.by_vector[numbers])):
            features = self.features[numbers[rows]]
            found.append((rows, self._feature_index.search(features, k, excluded.take(rows), allowed)))
        return Ranking.merged(found)

    @cached_property
    def _feature_index(self) -> Index:
        return sparse_index(self.features)

    @cached_property
    def _exact_index(self) -> Index:
        if self._in_place:  # a few calls do not repay a copy of a large catalogue's vectors
            return ScoreIndex(self.vectors.products, len(self.vectors))
        return torch_index(torch.from_numpy(self.vectors[:]), self.searching.device)

    @cached_property
    def features(self) -> csr_array:
        """A sparse unit row for each, to compare those without a vector by."""
        parts = [catalogue_features(self.catalogue)]
        if not self.has_tastes:
            positives = self._positives()
            parts.append(unit_rows(positives if self.of == "users" else positives.T.tocsr()))
        return unit_rows(hstack(parts, format="csr"))

    @cached_property
    def is_new(self) -> np.ndarray:
        return fitted_rows(self.bundle.users(), len(self.catalogue)) < FEW_ROWS

    def _positives(self) -> csr_array:
        last_split = self.bundle.query_rows.served
        items = len(self.bundle.catalogue)
        blocks = map(Histories.from_table, self.bundle.shards("users").read(HISTORY_COLUMNS))
        return vstack([counts_matrix(users.through(last_split).positives, items) for users in blocks], "csr")
