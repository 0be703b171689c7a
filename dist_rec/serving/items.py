"""Top-K lists of a saved item model."""

from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.data.histories import Histories
from dist_rec.data.prepared import vector_matrix
from dist_rec.data.ragged import Ragged, one_chunk
from dist_rec.models.base import HistoryModel, ItemModel
from dist_rec.retrieval.filters import Allowed, among
from dist_rec.retrieval.ranking import Ranking
from dist_rec.retrieval.torch_index import TorchIndex
from dist_rec.retrieval.users import UserSearch, by_history, by_vector
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.searching import SAMPLE_QUERIES, Searching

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

    @cached_property
    def ids(self) -> pa.Array:
        known = self.bundle.ids("items")
        return (
            pa.concat_arrays([known, one_chunk(self.new["item_id"]).cast(known.type)]) if self.new else known
        )

    @cached_property
    def counts(self) -> np.ndarray:
        """Each item's positives among the rows that the model saw."""
        column = "all_positives" if self.bundle.refitted else "train_positives"
        counts = self.bundle.table("items", [column])[column].to_numpy().astype(np.float32)
        return np.pad(counts, (0, len(self.ids) - len(counts)))

    @cached_property
    def vectors(self) -> np.ndarray:
        vectors = self.bundle.vectors("items")
        if self.new:
            vectors = np.concatenate([vectors, vector_matrix(self.new["vector"])])
        if self.popularity is not None:
            logs, known = np.log1p(self.counts), self.bundle.sizes.items
            logs[known:] = torch.from_numpy(logs[:known]).median()
            vectors[:, self.bundle.vector_layout.columns("popularity")] = self.popularity * logs[:, None]
        return vectors

    def search(self, allowed: Allowed) -> UserSearch:
        if not self.bundle.model_class.has_vectors:
            return by_history(cast(HistoryModel, self.model), self.last_split, allowed)
        return by_vector(self.searching.open(self.vectors, allowed, self.sample))

    def sample(self) -> tuple[np.ndarray, Ragged]:
        users = self.users.take(np.arange(min(SAMPLE_QUERIES, self.users.rows)))
        return vector_matrix(users["vector"]), Histories.from_table(users).items

    def serve(self, requests: pa.Table, search: UserSearch, allowed: Allowed, k: int) -> pa.Table:
        """Lists in the order of the `requests`: a `user_id`, its `user` number or null, and `excluded` items.

        A user without a number gets the popular items.
        """
        excluded, unknown = Ragged.from_arrow(requests["excluded"]), pc.is_null(requests["user"]).to_numpy()
        found = []
        if len(rows := np.flatnonzero(~unknown)):
            users = self.users.take(requests["user"].drop_null().to_numpy())
            seen = Histories.from_table(users).before(self.scored)
            found.append(
                (rows, search(users, k, seen.union(excluded.take(rows)) if excluded.values.size else seen))
            )
        if len(rows := np.flatnonzero(unknown)):
            popular = among(allowed, lambda items: TorchIndex(torch.from_numpy(self.counts[items, None])))
            found.append((rows, popular.search(np.ones((len(rows), 1), np.float32), k, excluded.take(rows))))
        lists = pa.concat_tables(
            [
                ITEM_LISTS.empty_table(),
                *(self.listed(requests["user_id"].take(rows), ranking) for rows, ranking in found),
            ]
        )
        if len(found) < 2:
            return lists
        return lists.take(
            np.argsort(np.concatenate([rows[r.items.owners] for rows, r in found]), kind="stable")
        )

    def listed(self, user_ids: pa.Array | pa.ChunkedArray, found: Ranking) -> pa.Table:
        columns = user_ids.take(found.items.owners), self.ids.take(found.items.values)
        return pa.table([*columns, found.ranks.astype(np.int32), found.scores], schema=ITEM_LISTS)
