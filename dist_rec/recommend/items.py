"""A saved item model's users and items, and its search."""

from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.catalogue.similarity import catalogue_features
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepare.format_1 import is_format_1
from dist_rec.data.prepared import vector_matrix
from dist_rec.models.bundle import Bundle
from dist_rec.models.item_scoring import HistoryModel, ItemModel, Reranked
from dist_rec.recommend.newcomers import FEW_ROWS, fitted_rows
from dist_rec.recommend.reranking import in_two_stages
from dist_rec.recommend.searching import SAMPLE_QUERIES, Searching
from dist_rec.recommend.user_search import UserSearch, by_history, by_vector
from dist_rec.search.filters import Allowed
from dist_rec.search.ranking import Index, Ranking

ITEM_LISTS = pa.schema(
    {"user_id": pa.string(), "item_id": pa.string(), "rank": pa.int32(), "score": pa.float32()}
)


class ItemServer:
    """It reads each part of the model when that is first needed."""

    def __init__(
        self,
        bundle: Bundle,
        searching: Searching,
        popularity: float | None = None,
        new: pa.Table | None = None,
        scored: str | None = None,
    ) -> None:
        """`new` has the `item_id` and `vector` of items to serve beside the model's own.

        With `scored`, the lists are for scoring that split: queries read none of its rows, and its items
        stay eligible.
        """
        self.bundle = bundle
        self.searching = searching
        self.popularity = popularity
        self.new = new
        self.scored = scored
        self.last_split = bundle.query_rows.last_split(scored)
        self.users = bundle.users(scored)

    @cached_property
    def model(self) -> ItemModel:
        return cast(ItemModel, self.bundle.model(self.searching.device))

    @property
    def scored_items(self) -> int:
        """The model scores the first so many items."""
        return self.bundle.sizes.items + (len(self.new) if self.new else 0)

    @cached_property
    def catalogue(self) -> Catalogue:
        catalogue, known = self.bundle.catalogue, self.bundle.sizes.items
        if not self.new:
            return catalogue
        new = one_chunk(self.new["item_id"]).cast(catalogue.ids.type)
        others = catalogue.ids[known:].filter(pc.invert(pc.is_in(catalogue.ids[known:], new)))
        return catalogue.of_items(pa.concat_arrays([catalogue.ids[:known], new, others]))

    @property
    def ids(self) -> pa.Array:
        return self.catalogue.ids

    @cached_property
    def counts(self) -> np.ndarray:
        """Each scored item's positives among the rows that the model was fitted on."""
        return self._counts("all_positives" if self.bundle.refitted else "train_positives")[
            : self.scored_items
        ]

    @property
    def knows_now(self) -> bool:
        """Whether unknown users get what is popular now. A model of format 1 keeps the lists that it gave."""
        return "query_rows" in self.bundle.manifest

    @cached_property
    def popular_now(self) -> list[np.ndarray]:
        """What orders the items for an unknown user: the weight of their recent positives, then of all."""
        if not self.knows_now:
            return [np.pad(self.counts, (0, len(self.ids) - self.scored_items))]
        rows = "train" if self.scored else "all"
        if is_format_1(self.bundle.manifest["data"]["fingerprint"]):
            recent, ever = self._counts(f"{rows}_recent"), self._counts(f"{rows}_positives")
        else:
            recent, ever = self._counts(f"{rows}_recent_weight"), self._counts(f"{rows}_weight")
        return [recent, ever] if recent.any() else [ever]

    def _counts(self, column: str) -> np.ndarray:
        counts = self.bundle.table("items", [column])[column].to_numpy().astype(np.float32)
        return np.pad(counts, (0, len(self.ids) - len(counts)))

    @cached_property
    def now(self) -> float | None:
        """The time of the latest row, if any has one."""
        tables = self.users.read(["items", "times"])
        return max(
            filter(None, (pc.max(pc.list_flatten(table["times"])).as_py() for table in tables)), default=None
        )

    @cached_property
    def fitted_rows(self) -> np.ndarray:
        return fitted_rows(self.bundle, len(self.ids))

    @cached_property
    def is_new(self) -> np.ndarray:
        return self.fitted_rows < FEW_ROWS

    @cached_property
    def features(self) -> csr_array:
        return catalogue_features(self.catalogue)

    @cached_property
    def appeal(self) -> np.ndarray:
        """Each item's likeness to those that are popular now."""
        taste = self.popular_now[0] @ self.features
        return self.features @ (taste / max(np.linalg.norm(taste), 1e-12))

    @property
    def embeds_catalogue(self) -> bool:
        """Whether the model can make an item's vector from the catalogue's words."""
        has_words = self.catalogue.named("text") and self.bundle.model_class.has_vectors
        return bool(has_words) and self.model.embeds_new_items

    @cached_property
    def median_popularity(self) -> float:
        """What an item without rows is given."""
        return torch.from_numpy(np.log1p(self.counts[: self.bundle.sizes.items])).median().item()

    @cached_property
    def vectors(self) -> np.ndarray:
        vectors = self.bundle.vectors("items")
        if self.new:
            vectors = np.concatenate([vectors, vector_matrix(self.new["vector"])])
        return vectors if self.popularity is None else self._set_popularity(vectors, self.popularity)

    def vectors_with(self, popularity: float | None) -> np.ndarray:
        if popularity is None or popularity == self.popularity:
            return self.vectors
        return self._set_popularity(self.vectors.copy(), popularity)

    def _set_popularity(self, vectors: np.ndarray, weight: float) -> np.ndarray:
        logs = np.log1p(self.counts)
        logs[self.bundle.sizes.items :] = self.median_popularity
        vectors[:, self.bundle.vector_layout.columns("popularity")] = weight * logs[:, None]
        return vectors

    def search(self, allowed: Allowed, popularity: float | None = None) -> UserSearch:
        """Of the items that the model scores, with no rule but `allowed`."""
        allowed = self.bundle.listable(allowed, self.ids[: self.scored_items])
        if not self.bundle.model_class.has_vectors:
            return by_history(cast(HistoryModel, self.model), self.last_split, allowed)
        vectors = self.vectors_with(popularity)
        return self.by_index(self.searching.open(vectors, allowed, self.sample), vectors, allowed)

    def by_index(self, index: Index, vectors: np.ndarray, allowed: Allowed) -> UserSearch:
        """`index` holds the `allowed` ones of the items' `vectors`."""
        if not self.reranks:
            return by_vector(index)
        return in_two_stages(cast(Reranked, self.model), index, vectors, allowed, self.last_split)

    @property
    def reranks(self) -> bool:
        return cast(type[ItemModel], self.bundle.model_class).may_rerank and self.model.reranks

    def sample(self) -> tuple[np.ndarray, Ragged]:
        users = self.users.take(np.arange(min(SAMPLE_QUERIES, self.users.rows)))
        return vector_matrix(users["vector"]), Histories.from_table(users).items

    def listed(self, user_ids: pa.Array | pa.ChunkedArray, found: Ranking) -> pa.Table:
        columns = user_ids.take(found.items.owners), self.ids.take(found.items.values)
        return pa.table([*columns, found.ranks.astype(np.int32), found.scores], schema=ITEM_LISTS)
