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
from dist_rec.recommend.articles import own_rows
from dist_rec.recommend.filling import NewItems, fill_lists
from dist_rec.recommend.likeness import likeness_index
from dist_rec.recommend.newcomers import FEW_ROWS, fitted_rows
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.searching import Searching
from dist_rec.search.backends import torch_index
from dist_rec.search.faiss_index import has_faiss
from dist_rec.search.filters import Allowed, among, first_items, only
from dist_rec.search.ranking import Index, Ranking


def neighbour_lists(of: str) -> pa.Schema:
    owner = f"{of.removesuffix('s')}_id"
    return pa.schema(
        {owner: pa.string(), "neighbour_id": pa.string(), "rank": pa.int32(), "score": pa.float32()}
    )


def catalogue_of(bundle: Bundle, of: str) -> Catalogue:
    """Of the users there are only ids."""
    return Catalogue(pa.table({"user_id": bundle.ids(of)})) if of == "users" else bundle.catalogue


def taste_vectors(bundle: Bundle, of: str) -> np.ndarray:
    """The stored vectors without their biases, which say nothing of likeness."""
    vectors = bundle.vectors(of)
    return vectors if of == "articles" else vectors.take(bundle.vector_layout.taste_columns, axis=1)


class Neighbours:
    """Where a vector says nothing, the catalogue stands in. If none says anything, so do shared positives."""

    def __init__(self, bundle: Bundle, of: str, searching: Searching) -> None:
        self.bundle = bundle
        self.of = of
        self.catalogue = catalogue_of(bundle, of)
        self.vectors = taste_vectors(bundle, of)
        self.vectors /= np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors)).clip(min=1e-12)[:, None]
        self.has_tastes = self.vectors.shape[1] > 0
        self.has_features = not self.has_tastes or (of == "items" and bool(self.catalogue.kinds))
        self.by_vector = np.zeros(len(self.catalogue), bool)
        self.by_vector[: len(self.vectors)] = self.vectors.any(1) if self.has_features else True
        by_faiss = searching.backend == "auto" and searching.device.type == "cpu" and has_faiss()
        self.searching = replace(searching, backend="faiss") if by_faiss else searching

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
        return fitted_rows(self.bundle, len(self.catalogue)) < FEW_ROWS

    def _positives(self) -> csr_array:
        last_split, items = self.bundle.query_rows.served, len(self.bundle.catalogue)
        blocks = map(Histories.from_table, self.bundle.shards("users").read(HISTORY_COLUMNS))
        return vstack([counts_matrix(users.through(last_split).positives, items) for users in blocks], "csr")


class NeighbourSearch:
    """The searches of one set of allowed neighbours. All but that of the vectors open when first needed."""

    def __init__(self, space: Neighbours, allowed: Allowed) -> None:
        if space.of != "users":
            allowed = space.bundle.listable(allowed, space.catalogue.ids)
        self.space = space
        self.allowed = allowed
        if space.has_tastes:
            with_vectors = first_items(allowed, len(space.vectors))
            self._index = space.searching.open(space.vectors, with_vectors, lambda: own_rows(space.vectors))

    def serve(
        self, numbers: np.ndarray, rules: ListRules, k: int, denied: np.ndarray | None = None
    ) -> pa.Table:
        space, excluded = self.space, Ragged.singles(numbers)
        if not len(numbers):
            return rules.schema(neighbour_lists(space.of)).empty_table()
        if denied is not None and len(denied):
            excluded = excluded.union(Ragged.repeated(denied, len(numbers)))

        def best(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            return self._nearest(numbers[rows], depth, left_out)

        def new(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            queries = space.features if space.has_features else space.vectors
            return self._new_index.search(queries[numbers[rows]], depth, left_out)

        new_items = None
        if rules.new_share or len(space.vectors) < len(space.catalogue):
            new_items = NewItems(new, lambda: space.is_new, rules.new_places(k))
        found = fill_lists(best, k, excluded, len(space.catalogue), rules.quotas, new_items)
        ids = space.catalogue.ids
        columns = ids.take(numbers[found.items.owners]), ids.take(found.items.values)
        lists = pa.table(
            [*columns, found.ranks.astype(np.int32), found.scores], schema=neighbour_lists(space.of)
        )
        return rules.with_shown(lists, found.items.values)

    def _nearest(self, numbers: np.ndarray, k: int, excluded: Ragged) -> Ranking:
        space, found = self.space, []
        if len(rows := np.flatnonzero(space.by_vector[numbers])):
            left_out = excluded.where(excluded.values < len(space.vectors)).take(rows)
            found.append((rows, self._index.search(space.vectors[numbers[rows]], k, left_out)))
        if len(rows := np.flatnonzero(~space.by_vector[numbers])):
            queries = space.features[numbers[rows]]
            found.append((rows, self._feature_index.search(queries, k, excluded.take(rows))))
        return Ranking.merged(found)

    @cached_property
    def _feature_index(self) -> Index:
        return likeness_index(self.space.features, self.allowed)

    @cached_property
    def _new_index(self) -> Index:
        space = self.space
        new = only(self.allowed, space.is_new)
        if space.has_features:
            return likeness_index(space.features, new)
        device = space.searching.device
        return among(new, lambda items: torch_index(torch.from_numpy(space.vectors[items]), device))
