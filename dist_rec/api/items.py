"""A saved item model, in Python."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Literal, cast

import numpy as np
import pyarrow as pa

from dist_rec.analysis.item_explanations import ItemExplanation, explain_item, training_data
from dist_rec.api.base import Recommender
from dist_rec.api.forking import fork_safe
from dist_rec.api.history_values import as_seconds, as_weights
from dist_rec.api.values import (
    Id,
    Ids,
    Numbering,
    Results,
    Rows,
    as_id,
    as_ids,
    as_mapping,
    as_table,
    checked_k,
)
from dist_rec.data.ragged import Ragged
from dist_rec.data.read.columns import Columns
from dist_rec.errors import DistRecError, first_line
from dist_rec.models.base import ItemModel
from dist_rec.serving.items import ITEM_LISTS, ItemServer
from dist_rec.serving.newcomers import new_user, with_vector

_HISTORY = Columns(("item_id",), ("rating", "timestamp", "text", "event", "weight"))
_BLOCK_USERS = 2048


class ItemRecommender(Recommender):
    """Recommends items to users. `load` and `fit` return one for a model of reviews."""

    _kind, _noun = "reviews", "item"

    @fork_safe
    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        device: str = "auto",
        index: str = "auto",
        recall: float = 0.95,
        popularity: float | None = None,
    ) -> None:
        super().__init__(run, device=device, index=index, recall=recall, popularity=popularity)
        self._server = ItemServer(self._bundle, self._searching, popularity)
        self._users = Numbering(self._bundle.ids("users"), "user")
        self._on_cpu = cast(ItemModel, self._bundle.model())

    @fork_safe
    def recommend(
        self,
        users: Ids,
        k: int = 10,
        *,
        allow: Ids | None = None,
        deny: Ids | None = None,
        exclude: Mapping[Id, Ids] | None = None,
        unknown: Literal["popular", "skip", "fail"] = "popular",
    ) -> Results:
        """The top `k` items of one user or several, without any that they have.

        `exclude` maps users to further items that each must not get.
        """
        ids, k = list(dict.fromkeys(as_ids(users))), checked_k(k)
        strangers = self._users.unknown(ids, unknown, ("popular", "skip", "fail"))
        if unknown == "skip":
            ids = [name for name in ids if name in self._users.places]
        own = as_mapping(
            exclude, "exclude must map users to their items; for items that nobody may get, use deny"
        )
        allowed, denied = self._filter(allow, deny)
        search, lists = self._kept(allowed, self._server.search), [ITEM_LISTS.empty_table()]
        for start in range(0, len(ids), _BLOCK_USERS):
            block = ids[start : start + _BLOCK_USERS]
            excluded = [np.concatenate([denied, self._items.known(own.get(name, ()))]) for name in block]
            requests = {
                "user_id": pa.array(block, pa.string()),
                "user": pa.array([self._users.places.get(name) for name in block], pa.int32()),
                "excluded": pa.array(excluded, pa.list_(pa.int64())),
            }
            lists.append(self._server.serve(pa.table(requests), search, allowed, k))
        return Results(pa.concat_tables(lists), strangers)

    @fork_safe
    def recommend_new(
        self, history: Rows, k: int = 10, *, allow: Ids | None = None, deny: Ids | None = None
    ) -> Results:
        """The top `k` items of a user whom the model has not seen, without retraining.

        `history` is their item ids, or rows with `item_id` and any of `rating`, `timestamp`, `text`, `event`
        and `weight`. Unknown items are passed over, and listed in the result's `unknown`.
        """
        user, strangers = self._new_user(history)
        allowed, denied = self._filter(allow, deny)
        excluded = Ragged.from_arrow(user["items"]).union(Ragged.from_lists([denied.tolist()]))
        found = self._kept(allowed, self._server.search)(
            with_vector(self._server.model, user), checked_k(k), excluded
        )
        return Results(self._server.listed(user["user_id"], found), strangers)

    @fork_safe
    def similar_users(self, users: Ids, k: int = 10, *, unknown: Literal["skip", "fail"] = "skip") -> Results:
        """Each user's `k` nearest users, by the cosine of their vectors."""
        return self._similar("users", self._users, users, k, unknown)

    @fork_safe
    def similar_items(self, items: Ids, k: int = 10, *, unknown: Literal["skip", "fail"] = "skip") -> Results:
        """Each item's `k` nearest items, by the cosine of their vectors."""
        return self._similar("items", self._items, items, k, unknown)

    @fork_safe
    def explain(
        self, user: Id | Rows, item: Id, *, data: str | os.PathLike[str] | None = None
    ) -> ItemExplanation:
        """What drove an item's score for a known user, or for a history as `recommend_new` takes it.

        A model that reads reviews takes a known user's from the prepared data: where that was in
        training, or else at `data`.
        """
        if not isinstance(user, str | Integral):
            row = self._new_user(user)[0]
        else:
            shards = self._server.users
            if self._on_cpu.reads_text:
                shards = training_data(self._bundle, None if data is None else os.fspath(data)).shards(
                    "users"
                )
            row = shards.take(np.array([self._users.one(str(user))]))
        return explain_item(self._server, self._on_cpu, row, self._items.one(item))

    def _new_user(self, history: Rows) -> tuple[pa.Table, list[str]]:
        if isinstance(history, Mapping) and isinstance(history.get("item_id"), str | int):
            history = [history]
        is_table = hasattr(history, "columns") or isinstance(history, Mapping)
        if not is_table and not (
            isinstance(history, list | tuple) and history and isinstance(history[0], Mapping)
        ):
            history = {"item_id": pa.array(as_ids(history), pa.string())}
        table = as_table(history, "the history")
        named = {
            column: name for column, name in self._bundle.options["columns"].items() if isinstance(name, str)
        }
        columns = {name: table[place] for name, place in _HISTORY.match(table.column_names, named).items()}
        if missing := _HISTORY.missing(columns):
            raise DistRecError(f"the history has no column {missing}")
        ids, blank = (
            [as_id(name) for name in columns["item_id"].to_pylist()],
            pa.nulls(len(table), pa.float64()),
        )
        try:
            rows = pa.table(
                {
                    "item": pa.array([self._items.places.get(name or "") for name in ids], pa.int32()),
                    "rating": columns.get("rating", blank).cast(pa.float64()),
                    "time": as_seconds(columns.get("timestamp", blank)),
                    "event": columns.get("event", blank).cast(pa.string()),
                    "weight": as_weights(columns.get("weight", blank)),
                    "text": columns.get("text", blank).cast(pa.large_string()),
                }
            )
        except (pa.ArrowException, ValueError) as error:
            raise DistRecError(f"cannot read the history: {first_line(error)}") from error
        user = new_user(self._bundle, self._server.model, rows.filter(rows["item"].is_valid()))
        return user, self._items.unknown(dict.fromkeys(filter(None, ids)), "skip")
