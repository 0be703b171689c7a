"""A saved item model, in Python."""

import os
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from typing import Literal

import numpy as np

from dist_rec.api.audiences import audiences_among
from dist_rec.api.base import Filter
from dist_rec.api.exclusions import NO_MAPPING, read_exclusions
from dist_rec.api.forking import fork_safe
from dist_rec.api.item_base import LoadedItems, Profile
from dist_rec.api.ranked_items import Given, given_lists, with_unknown_last
from dist_rec.api.values import (
    Id,
    Ids,
    Results,
    Rows,
    Show,
    Where,
    as_id,
    as_ids,
    as_mapping,
    checked_k,
)
from dist_rec.core.errors import DistRecError
from dist_rec.recommend.audience import Audiences
from dist_rec.recommend.history_rows import as_histories
from dist_rec.recommend.query import NO_ITEMS, Query
from dist_rec.recommend.rules import NO_RULES
from dist_rec.report.item_explanations import ItemExplanation, explain_history, explain_item
from dist_rec.report.training_data import training_data
from dist_rec.storage.shards import Shards

Seen = Literal["auto", "hide", "keep", "only"]


class ItemRecommender(LoadedItems):
    """Recommends items to users. `load` and `fit` return one for a model of reviews."""

    @cached_property
    def _audiences(self) -> Audiences:
        return Audiences(self._saved)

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
        seen: Seen = "auto",
        popularity: float | None = None,
    ) -> Results:
        """The top `k` items of one user or several.

        `seen` says whether a user's own items are hidden, kept, or the only ones listed. `auto` keeps them
        if the model's data shows that users come back to items. A disliked or returned item is never listed.

        `exclude` maps users to further items that each must not get. `where`, `max_per` and `show` name
        columns of the catalogue, and `new_share` keeps places for new items. docs/catalogue.md describes
        them. `popularity` replaces that of `load`.
        """
        k = checked_k(k)
        ids = list(dict.fromkeys(as_ids(users)))
        strangers = self._listed_users.unknown(ids, unknown, ("popular", "skip", "fail"))
        if strangers and unknown == "skip":
            ids = [name for name in ids if self._listed_users.find(name) is not None]
        own: dict[str, list[np.ndarray]] = {}
        unexcluded: list[str] = []
        if exclude is not None:
            own, unexcluded = read_exclusions(exclude, ids, self._listed_users, self._items, unknown)
        rules, denied, unmatched = self._list_rules(
            unknown,
            allow,
            deny,
            popularity,
            where=where,
            max_per=max_per,
            show=show,
            new_share=new_share,
            seen=seen,
        )
        queries = []
        for name in ids:
            excluded = np.concatenate([denied, *own[name]]) if name in own else denied
            queries.append(self._query(name, k=k, rules=rules, excluded=excluded))
        return self._results(ids, self._ranked(queries), rules, strangers, unmatched, unexcluded)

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
        seen: Seen = "auto",
        popularity: float | None = None,
        user: Id | None = None,
        profile: Profile | None = None,
    ) -> Results:
        """The top `k` items of a user whom the model has not seen, without retraining.

        `history` is their item ids, or rows with `item_id` and any of `rating`, `timestamp`, `text`,
        `event`, `weight`, `quantity`, `basket_id` and `session_id`. Unknown items are passed over, and listed
        in the result's `unknown`. If the model knows the `user`, the history is their current visit, and
        follows the rows that they have.

        `profile` has their values in any columns of the model's `profiles`. docs/profiles.md describes it.
        """
        k = checked_k(k)
        name = as_id(user)
        given = self._list_rules(
            unknown,
            allow,
            deny,
            popularity,
            where=where,
            max_per=max_per,
            show=show,
            new_share=new_share,
            seen=seen,
        )
        query, strangers = self._history_query(name, history, k, unknown, given, profile)
        return self._results([name], self._engine.rank([query]), given.rules, strangers, given.unknown)

    @fork_safe
    def rank(
        self,
        user: Ids | None,
        items: Ids | Mapping[Id, Ids],
        k: int | None = None,
        *,
        history: Rows = None,
        profile: Profile | None = None,
        allow: Ids | None = None,
        deny: Ids | None = None,
        unknown: Literal["popular", "fail"] = "popular",
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
        new_share: float = 0.0,
        seen: Seen = "auto",
        popularity: float | None = None,
    ) -> Results:
        """Every one of the `items`, best first, for one user or several, or for a `history` or `profile`.

        `items` is one list for all users, or maps each to their own. A user's own items stay, unless `seen`
        is `hide`. Disliked items follow the others. Unknown ones come last, without a score, and are listed
        in the result's `unknown`. Only `k` and the rules, which are those of `recommend`, leave any out.
        """
        k = None if k is None else checked_k(k)
        users: list[str | None] = [None] if user is None else list(dict.fromkeys(as_ids(user)))
        if profile is not None and history is None:
            history = []
        if history is not None and len(users) != 1:
            raise DistRecError("a history or a profile goes with one user, or with None")
        strangers = self._listed_users.unknown(filter(None, users), unknown, ("popular", "fail"))
        allow = None if allow is None else as_ids(allow)
        deny = None if deny is None else as_ids(deny)
        rules, denied, unmatched = self._list_rules(
            unknown,
            allow,
            deny,
            popularity,
            where=where,
            max_per=max_per,
            show=show,
            new_share=new_share,
            seen=seen,
        )
        rows = None
        if history is not None:
            rows, unknown_ids = self._history_rows(history)
            strangers += self._items.split(unknown_ids, unknown)[1]
        lists = given_lists(users, items, self._items, self._saved.listable, unknown)
        queries = [
            self._query(name, profile, history=rows, candidates=own.known, k=k or max(1, len(own.known)))
            for name, own in zip(users, lists, strict=True)
        ]
        found = self._ranked([query._replace(rules=rules, excluded=denied) for query in queries])
        unknown_items = list(dict.fromkeys(name for own in lists for name in own.unknown))
        # Nothing is known of such an item, so only a rule that names it can admit it.
        admitted = set() if where or seen == "only" else set(unknown_items) - set(deny or ())
        if allow is not None:
            admitted &= set(allow)
        last = [
            [name for name in own.unknown if name in admitted][: k and k - length]
            for own, length in zip(lists, found.items.lengths, strict=True)
        ]
        return with_unknown_last(users, found, last, self._items, rules, strangers, unknown_items, unmatched)

    @fork_safe
    def complete(
        self,
        cart: Ids,
        user: Id | None = None,
        k: int = 10,
        *,
        allow: Ids | None = None,
        deny: Ids | None = None,
        unknown: Literal["skip", "fail"] = "skip",
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
        new_share: float = 0.0,
        seen: Seen = "auto",
    ) -> Results:
        """The `k` items that most likely join the `cart` in one basket, under the rules of `recommend`.

        Unknown items, and an unknown `user`, are passed over and listed in the result's `unknown`.
        """
        k = checked_k(k)
        name = as_id(user)
        strangers = self._listed_users.unknown([name] if name else [], unknown)
        items, unknown_items = self._items.split(cart, unknown)
        rules, denied, unmatched = self._list_rules(
            unknown, allow, deny, where=where, max_per=max_per, show=show, new_share=new_share, seen=seen
        )
        query = Query(self._users.find(name), k=k, rules=rules, excluded=denied, cart=items)
        return self._results([name], self._engine.rank([query]), rules, strangers, unknown_items, unmatched)

    @fork_safe
    def audience(
        self,
        items: Ids,
        k: int = 100,
        *,
        users: Ids | None = None,
        exclude: Mapping[Id, Ids] | None = None,
        unknown: Literal["skip", "fail"] = "skip",
        where: Where | None = None,
        show: Show | None = None,
        seen: Seen = "auto",
    ) -> Results:
        """The `k` users who are most likely to want each item, of the given `users` or of all.

        A user is listed only for an item that `seen` and `exclude` would let them be recommended. `where`
        narrows the items. The first call is slower, since it makes every user's list to weigh their scores.
        """
        k = checked_k(k)
        self._items.unknown([], unknown)  # it checks the policy
        rules = self._list_rules(unknown, where=where, show=show, seen=seen).rules
        asked, strangers = Given.of(items, self._items, self._saved.listable, unknown)
        if rules.allowed is not None:
            asked = asked[rules.allowed[asked]]
        rows: np.ndarray | range = range(len(self._users))
        if users is not None:
            numbers, unmatched = self._users.split(users, unknown, "users")
            rows = np.unique(numbers)
            strangers += unmatched
        excluded = {}
        if exclude is not None:
            named = self._users.distinct(list(as_mapping(exclude, NO_MAPPING)))
            served = self._users.names[named if users is None else np.intersect1d(named, rows)].tolist()
            own, unmatched = read_exclusions(exclude, served, self._users, self._items, unknown)
            excluded = {self._users.one(name): np.concatenate(lists) for name, lists in own.items()}
            strangers += unmatched
        found = audiences_among(self._audiences, self._engine, rows, asked, k, rules, excluded)
        owners = {"item_id": self._items.names[asked].tolist()}
        columns = Results.ranked(owners, "user_id", self._users.names, found, NO_RULES)._columns
        return Results({**columns, **rules.shown_of(asked[found.items.owners])}, strangers)

    @fork_safe
    def similar_users(self, users: Ids, k: int = 10, *, unknown: Literal["skip", "fail"] = "skip") -> Results:
        """Each user's `k` nearest users, by the cosine of their vectors."""
        return self._neighbours("users", self._users, users, k, unknown, Filter(NO_RULES, NO_ITEMS, []))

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
        given = self._list_rules(
            unknown, allow, deny, where=where, max_per=max_per, show=show, new_share=new_share
        )
        return self._neighbours("items", self._items, items, k, unknown, given)

    @fork_safe
    def explain(
        self, user: Id | Rows, item: Id, *, data: str | os.PathLike[str] | None = None
    ) -> ItemExplanation:
        """What drove an item's score for a known user, or for a history as `recommend_new` takes it.

        A model that reads reviews takes a known user's from the prepared data: where that was in
        training, or else at `data`.
        """
        saved = self._saved
        number = self._items.one(item)
        if number >= saved.scored_items:
            raise DistRecError(f"the item {item!r} has no rows, so the model has no score of it to explain")
        if not isinstance(user, str | Integral):
            rows = self._history_rows(user)[0]
            history, texts = as_histories(saved, rows.take(rows.items < saved.scored_items), as_log=True)
            return explain_history(saved, self._on_cpu, None, history, texts.tolist(), number)
        shards: Shards = saved.users
        if self._on_cpu.reads_text:
            shards = training_data(self._bundle, None if data is None else os.fspath(data)).shards("users")
        return explain_item(saved, self._on_cpu, shards.take(np.array([self._users.one(str(user))])), number)
