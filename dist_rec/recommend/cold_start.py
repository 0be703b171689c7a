"""Searches for where a model knows too little: those for unknown users, and those among new items."""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array, hstack

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, unit_rows
from dist_rec.data.catalogue.similarity import catalogue_features
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.newcomers import embedded_items
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.backends import torch_index
from dist_rec.search.fixed_order import FixedOrder
from dist_rec.search.ranking import Index, Mask, Ranking
from dist_rec.search.score_index import sparse_index

_COLD_SCORE_WEIGHT = 1e-3  # beside a user's own content similarity, so that it only settles ties


class ColdStart:
    """Each search opens when it is first needed, and then serves every filter."""

    def __init__(self, items: SavedItems) -> None:
        self.items = items

    def popular(
        self, lists: np.ndarray, k: int, excluded: Ragged, allowed: Mask, cohorts: Ragged | None = None
    ) -> Ranking:
        """With `cohorts`, each of the numbered lists has what is popular among users of its profile."""
        if cohorts is not None:
            return self.items.by_profile.search(cohorts.take(lists), k, excluded, allowed)
        return self._by_popularity.search(k, excluded, allowed)

    def new_for_unknown_users(self, lists: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        return self._by_cold_score.search(k, excluded, self.new_among(allowed))

    def new_among(self, allowed: Mask) -> np.ndarray:
        return self.items.is_new if allowed is None else self.items.is_new & allowed

    def by_content(
        self, users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask
    ) -> Ranking:
        """Rank the items by how alike their catalogue entries are to those of a user's positives."""
        liked = counts_matrix(users.histories(rows).positives, self._features.shape[0])
        tastes = unit_rows(liked @ self._features)
        weights = csr_array(np.full((len(rows), 1), _COLD_SCORE_WEIGHT, np.float32))
        return self._content_index.search(hstack([tastes, weights], format="csr"), k, excluded, allowed)

    @cached_property
    def exact_index(self) -> Index:
        """An exact index of the whole catalogue, with vectors from text for the items without rows."""
        items = self.items
        vectors = items.vectors
        if items.embeds_catalogue or len(items.ids) > len(vectors):
            vectors = vectors.take(np.arange(len(items.ids)), axis=0, mode="clip")
        elif not items.searching.approximate:
            return items.index()
        if items.embeds_catalogue:
            has_no_rows = items.fitted_rows == 0
            texts = items.catalogue.texts().filter(has_no_rows)
            vectors[has_no_rows] = embedded_items(items.bundle, items.model, texts)
            if (popularity := items.lacking_popularity) is not None:
                columns = items.bundle.vector_layout.columns("popularity")
                vectors[has_no_rows, columns] = np.quantile(popularity, 0.5, method="lower")
        return torch_index(torch.from_numpy(vectors), items.searching.device)

    @cached_property
    def _features(self) -> csr_array:
        return catalogue_features(self.items.catalogue)

    @cached_property
    def _cold_scores(self) -> np.ndarray:
        """An item's cold score is its content similarity to the items that are popular now."""
        taste = self.items.popular_now[0] @ self._features
        return self._features @ (taste / max(np.linalg.norm(taste), 1e-12))

    @cached_property
    def _content_index(self) -> Index:
        return sparse_index(hstack([self._features, csr_array(self._cold_scores[:, None])], format="csr"))

    @cached_property
    def _by_popularity(self) -> FixedOrder:
        return FixedOrder(*(weights[: self.items.scored_items] for weights in self.items.popular_now))

    @cached_property
    def _by_cold_score(self) -> FixedOrder:
        return FixedOrder(*self.items.popular_now, self._cold_scores)
