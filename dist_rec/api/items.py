"""A saved item model, in Python."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from numbers import Integral, Real
from typing import Literal, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.api.base import Recommender
from dist_rec.api.forking import fork_safe
from dist_rec.api.history_values import as_seconds, as_weights
from dist_rec.api.values import (
    Id,
    Ids,
    Numbering,
    Results,
    Rows,
    Show,
    Where,
    as_id,
    as_ids,
    as_mapping,
    as_table,
    checked_k,
    history_columns,
)
from dist_rec.core.errors import DistRecError, first_line
from dist_rec.core.ragged import Ragged
from dist_rec.data.read.columns import Columns
from dist_rec.models.item_scoring import ItemModel
from dist_rec.recommend.items import ITEM_LISTS, ItemServer
from dist_rec.recommend.newcomers import new_user, visiting_user, with_vector
from dist_rec.recommend.opening import refuse_foreign_keys
from dist_rec.recommend.recommending import Recommending
from dist_rec.report.item_explanations import ItemExplanation, explain_item, training_data
from dist_rec.search.filters import Allowed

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
        numeric_ids: bool = False,
    ) -> None:
        super().__init__(
            run, device=device, index=index, recall=recall, popularity=popularity, numeric_ids=numeric_ids
        )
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
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
        new_share: float = 0.0,
        seen: Literal["hide", "keep"] = "hide",
        popularity: float | None = None,
    ) -> Results:
        """The top `k` items of one user or several, without any that they have.

        `exclude` maps users to further items that each must not get. `where`, `max_per` and `show` name
        columns of the catalogue, `new_share` keeps places for new items, and `seen="keep"` leaves the user's
        own items eligible. docs/catalogue.md describes them. `popularity` replaces that of `load`.
        """
        ids, k = list(dict.fromkeys(as_ids(users))), checked_k(k)
        strangers = self._users.unknown(ids, unknown, ("popular", "skip", "fail"))
        if unknown == "skip":
            ids = [name for name in ids if self._users.find(name) is not None]
        own, unexcluded = self._exclusions(ids, exclude, unknown)
        rules = self._rules(unknown, where=where, max_per=max_per, show=show, new_share=new_share, seen=seen)
        allowed, denied, unmatched = self._filter(rules, allow, deny, unknown)
        recommending = self._recommending(allowed, popularity)
        lists = []
        for start in range(0, len(ids), _BLOCK_USERS):
            block = ids[start : start + _BLOCK_USERS]
            excluded = [np.concatenate([denied, *own.get(name, ())]) for name in block]
            requests = {
                "user_id": pa.array(block, pa.string()),
                "user": pa.array([self._users.find(name) for name in block], pa.int32()),
                "excluded": pa.array(excluded, pa.list_(pa.int64())),
            }
            lists.append(recommending.serve(pa.table(requests), rules, k))
        table = pa.concat_tables(lists or [rules.schema(ITEM_LISTS).empty_table()])
        return Results.of(table, strangers, unmatched, unexcluded)

    @fork_safe
    def recommend_new(
        self,
        history: Rows,
        k: int = 10,
        *,
        allow: Ids | None = None,
        deny: Ids | None = None,
        unknown: Literal["skip", "fail"] = "skip",
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
        new_share: float = 0.0,
        seen: Literal["hide", "keep"] = "hide",
        popularity: float | None = None,
        user: Id | None = None,
    ) -> Results:
        """The top `k` items of a user whom the model has not seen, without retraining.

        `history` is their item ids, or rows with `item_id` and any of `rating`, `timestamp`, `text`, `event`
        and `weight`. Unknown items are passed over, and listed in the result's `unknown`. If the model knows
        the `user`, the history is their current visit, and follows the rows that they have.
        """
        server, k, name = self._server, checked_k(k), as_id(user)
        rows, ids = self._history_rows(history)
        strangers = self._items.unknown(ids, unknown)
        rules = self._rules(unknown, where=where, max_per=max_per, show=show, new_share=new_share, seen=seen)
        allowed, denied, unmatched = self._filter(rules, allow, deny, unknown)
        recommending = self._recommending(allowed, popularity)
        own = self._items.known(ids)
        unread = own[:0] if rules.keeps_seen else own[own >= server.scored_items]
        excluded = Ragged.repeated(np.union1d(denied, unread), 1)
        if (number := self._users.find(name)) is not None:
            stored = server.users.take(np.array([number]))
            visiting = visiting_user(self._bundle, server.model, stored, rows, server.now)
            found = recommending.for_users(visiting, rules, k, excluded)
        elif len((new := new_user(self._bundle, server.model, rows))["items"][0]) or not server.knows_now:
            found = recommending.for_users(with_vector(server.model, new), rules, k, excluded)
        else:
            found = recommending.for_strangers(rules, k, excluded)
        lists = recommending.listed(pa.array([name], pa.string()), found, rules)
        return Results.of(lists, strangers, unmatched)

    @fork_safe
    def similar_users(self, users: Ids, k: int = 10, *, unknown: Literal["skip", "fail"] = "skip") -> Results:
        """Each user's `k` nearest users, by the cosine of their vectors."""
        return self._similar("users", self._users, users, k, unknown, self._rules())

    @fork_safe
    def similar_items(
        self,
        items: Ids,
        k: int = 10,
        *,
        unknown: Literal["skip", "fail"] = "skip",
        allow: Ids | None = None,
        deny: Ids | None = None,
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
        new_share: float = 0.0,
    ) -> Results:
        """Each item's `k` nearest items, by the cosine of their vectors, under the rules of `recommend`."""
        rules = self._rules(unknown, where=where, max_per=max_per, show=show, new_share=new_share)
        return self._similar("items", self._items, items, k, unknown, rules, allow, deny)

    @fork_safe
    def explain(
        self, user: Id | Rows, item: Id, *, data: str | os.PathLike[str] | None = None
    ) -> ItemExplanation:
        """What drove an item's score for a known user, or for a history as `recommend_new` takes it.

        A model that reads reviews takes a known user's from the prepared data: where that was in
        training, or else at `data`.
        """
        if self._items.one(item) >= self._server.scored_items:
            raise DistRecError(f"the item {item!r} has no rows, so the model has no score of it to explain")
        if not isinstance(user, str | Integral):
            row = new_user(self._bundle, self._server.model, self._history_rows(user)[0])
        else:
            shards = self._server.users
            if self._on_cpu.reads_text:
                shards = training_data(self._bundle, None if data is None else os.fspath(data)).shards(
                    "users"
                )
            row = shards.take(np.array([self._users.one(str(user))]))
        return explain_item(self._server, self._on_cpu, row, self._items.one(item))

    def _exclusions(
        self, users: list[str], exclude: Mapping[Id, Ids] | None, unknown: str
    ) -> tuple[dict[str, list[np.ndarray]], list[str]]:
        """Return the items that each of the `users` must not get, and the unknown ids in `exclude`."""
        given = as_mapping(
            exclude, "exclude must map users to their items; for items that nobody may get, use deny"
        )
        keys = {name: [name] for name in users if name in given}
        strangers = []
        if others := [name for name in given if name not in keys]:
            spellings = defaultdict(list)
            for name in users:
                spellings[self._users.identity(name)].append(name)
            for key in others:
                if not (names := spellings.get(self._users.identity(key), [])):
                    strangers += self._users.split([key], unknown, "exclude")[1]
                for name in names:
                    keys.setdefault(name, []).append(key)
        numbers = {}
        for key in dict.fromkeys(chain(*keys.values())):
            numbers[key], unmatched = self._items.split(given[key], unknown, "exclude")
            strangers += unmatched
        return {name: [numbers[key] for key in own] for name, own in keys.items()}, strangers

    def _recommending(self, allowed: Allowed, popularity: float | None) -> Recommending:
        if popularity is not None:
            refuse_foreign_keys(self._bundle, ["popularity"])
            if not (isinstance(popularity, Real) and math.isfinite(popularity)):
                raise DistRecError(f"popularity={popularity}: must be a finite number")
        return self._kept(
            "lists", lambda: Recommending(self._server, allowed, popularity), allowed, popularity
        )

    def _history_rows(self, history: Rows) -> tuple[pa.Table, list[str]]:
        """The rows of the items that the model scores, and all the ids of the history."""
        if isinstance(history, Mapping) and isinstance(history.get("item_id"), str | int):
            history = [history]
        is_table = hasattr(history, "columns") or isinstance(history, Mapping)
        if not is_table and not (
            isinstance(history, list | tuple) and history and isinstance(history[0], Mapping)
        ):
            history = {"item_id": pa.array(as_ids(history), pa.string())}
        table = as_table(history, "the history")
        columns = history_columns(table, _HISTORY, self._bundle)
        if missing := _HISTORY.missing(columns):
            raise DistRecError(f"the history has no column {missing}")
        ids, blank = (
            [as_id(name) for name in columns["item_id"].to_pylist()],
            pa.nulls(len(table), pa.float64()),
        )
        try:
            rows = pa.table(
                {
                    "item": pa.array([self._items.find(name) for name in ids], pa.int32()),
                    "rating": columns.get("rating", blank).cast(pa.float64()),
                    "time": as_seconds(columns.get("timestamp", blank)),
                    "event": columns.get("event", blank).cast(pa.string()),
                    "weight": as_weights(columns.get("weight", blank)),
                    "text": columns.get("text", blank).cast(pa.large_string()),
                }
            )
        except (pa.ArrowException, ValueError) as error:
            raise DistRecError(f"cannot read the history: {first_line(error)}") from error
        scored = rows.filter(pc.less(rows["item"], self._server.scored_items))
        return scored, list(dict.fromkeys(filter(None, ids)))
