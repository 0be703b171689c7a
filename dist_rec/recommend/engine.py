"""The one way from queries to lists of items. The API, the server, export and evaluation all call it."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import cast

import numpy as np
import pyarrow as pa

from dist_rec.config import MOST_K
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.targets import Targets
from dist_rec.models.item_scoring import HistoryModel
from dist_rec.recommend.carts import complete_cart
from dist_rec.recommend.cold_start import ColdStart
from dist_rec.recommend.filling import NewItems, Search, fill_lists
from dist_rec.recommend.given_items import given_to, rank_given
from dist_rec.recommend.history_rows import as_histories, encode_histories
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.known_users import numbered_users, tabled_users
from dist_rec.recommend.query import NO_COHORTS, Query
from dist_rec.recommend.rules import NO_RULES, ListRules
from dist_rec.recommend.user_store import Asker, Retriever, UserStore
from dist_rec.recommend.visitors import by_popularity, with_visitors
from dist_rec.search.ranking import Index, Mask, Ranking
from dist_rec.search.score_index import ScoreIndex
from dist_rec.search.shortlist_index import INDEX_FOLDER


class Engine:
    def __init__(
        self, retriever: Retriever, users: UserStore | None, items: SavedItems | None = None
    ) -> None:
        """A model in training has no `items`. It searches for known users, with no rule but a mask.

        A query names one of the `users`, or without them any user of the saved model, by their number.
        """
        self.retriever = retriever
        self._users = users
        self.items = items
        self._targets = items.bundle.targets if items else Targets()
        self._cold = ColdStart(items) if items else None
        self._listable = items.listable if items else None
        self._has_unscored_items = bool(items and len(items.ids) > items.scored_items)
        self._shared_depth = _shared_depth(items) if items else 0

    @classmethod
    def of(cls, items: SavedItems, users: pa.Table | None = None) -> "Engine":
        """Make a saved model's engine, over a table of users or all its own. `items` has the index."""
        return cls(_retriever(items), None if users is None else tabled_users(items, users), items)

    def over(self, numbers: np.ndarray) -> "Engine":
        """Return the same engine over a block of the saved model's users."""
        assert self.items
        engine = copy(self)
        engine._users = numbered_users(self.items, numbers)
        return engine

    @property
    def users(self) -> UserStore:
        """The block that it is over."""
        assert self._users is not None
        return self._users

    def rank(self, queries: Sequence[Query]) -> Ranking:
        """Return a list for each query. Queries that can share a search do, and get what they would alone."""
        askers = self._askers(queries)
        if places := [place for place, query in enumerate(queries) if query.history is not None]:
            for place, visitor in zip(places, self._visitors([askers[n] for n in places]), strict=True):
                askers[place] = visitor

        groups: dict[tuple[UserStore | None, Hashable], list[int]] = {}
        for place, asker in enumerate(askers):
            groups.setdefault((asker.users, self._search_key(asker.query)), []).append(place)
        parts = [(np.array(own), self._rank_group([askers[n] for n in own])) for own in groups.values()]
        if len(parts) == 1:
            return parts[0][1]
        return Ranking.merged(parts) if parts else Ranking.in_order(Ragged.empty(0))

    def rank_users(self, rows: np.ndarray, k: int, excluded: Ragged, rules: ListRules = NO_RULES) -> Ranking:
        """Rank for many known users without a `Query` for each. `excluded` must include what is `hidden`."""
        if self.seen(rules) == "only":
            assert self.items
            own = self.users.hits(self._targets).take(rows).without(excluded)
            return rank_given(self.items, self.users, rows, k, own, Ragged.empty(len(rows)), rules)
        return self._lists(self.users, rows, k, excluded, rules)

    def seen(self, rules: ListRules) -> str:
        """Return `hide`, `keep` or `only`."""
        return self._targets.seen if rules.seen == "auto" else rules.seen

    def hidden(self, rules: ListRules = NO_RULES) -> Ragged:
        """Return those of each user's own items that their list must not hold."""
        return self.users.hidden(self.seen(rules), self._targets)

    def _askers(self, queries: Sequence[Query]) -> list[Asker]:
        if self._users is not None:
            return [Asker(one, None if one.user is None else self._users, one.user or 0) for one in queries]
        assert self.items
        numbers = [query.user for query in queries if query.user is not None]
        users = numbered_users(self.items, np.array(numbers, np.int32)) if numbers else None
        rows = count()
        return [Asker(one, None, 0) if one.user is None else Asker(one, users, next(rows)) for one in queries]

    def _visitors(self, askers: list[Asker]) -> list[Asker]:
        """Encode the histories together. The model reads no row of an item that it does not score."""
        items = self.items
        assert items
        for number, asker in enumerate(askers):
            rows = asker.query.history
            if self._has_unscored_items and (is_unscored := rows.items >= items.scored_items).any():
                unscored = UserStore(as_histories(items, rows.take(is_unscored))[0], None)
                query = asker.query._replace(history=rows.take(~is_unscored))
                askers[number] = asker._replace(query=query, unscored=unscored)
        visitors, encoded = encode_histories(items, askers)
        if visitors is not None and items.profiles.kinds:
            cohorts = [self._cohorts(askers[number]) for number in encoded]
            visitors = UserStore(
                replace(visitors.stored, cohorts=Ragged.from_arrays(cohorts)), visitors.vectors
            )
        for row, number in enumerate(encoded):
            askers[number] = askers[number]._replace(users=visitors, row=row)
        return askers

    def _cohorts(self, asker: Asker) -> np.ndarray:
        assert self.items
        if asker.query.cohorts is None and asker.users is not None:
            return self.items.profiles.lifts.members[asker.users.stored.numbers[asker.row]]
        return NO_COHORTS if asker.query.cohorts is None else asker.query.cohorts

    def _search_key(self, query: Query) -> Hashable:
        """Queries with the same key share a search, whose lists are then cut to each one's k."""
        rules = query.rules
        is_prefix = query.k <= self._shared_depth and rules.quotas is None and not rules.new_share
        k = None if is_prefix else query.k
        return (
            id(rules.allowed),
            id(rules.quotas),
            rules.new_share,
            rules.popularity,
            k,
            self._searches(query),
            query.cart is None,
            query.cohorts is None,
        )

    def _searches(self, query: Query) -> bool:
        return query.candidates is None and self.seen(query.rules) != "only"

    def _rank_group(self, askers: list[Asker]) -> Ranking:
        if askers[0].query.cart is not None:
            assert self.items
            lists = [complete_cart(self.items, asker, self.seen(asker.query.rules)) for asker in askers]
            return Ranking.joined(lists)
        users = askers[0].users
        rules = askers[0].query.rules
        rows = np.array([asker.row for asker in askers])
        lengths = [asker.query.k for asker in askers]
        cohorts = None
        if users is None and askers[0].query.cohorts is not None:
            cohorts = Ragged.from_arrays([self._cohorts(asker) for asker in askers])
        if self._searches(askers[0].query):
            left_out = [asker.left_out(self.seen(asker.query.rules), self._targets) for asker in askers]
            excluded = Ragged.from_arrays(left_out)
            found = self._lists(users, rows, max(lengths), excluded, rules, cohorts)
        else:
            assert self.items
            given = given_to(askers, self._targets)
            found = rank_given(self.items, users, rows, max(lengths), *given, rules, cohorts)
        if min(lengths) < max(lengths):
            found = found.where(found.ranks <= np.array(lengths)[found.items.owners])
        return found

    def _lists(
        self,
        users: UserStore | None,
        rows: np.ndarray,
        k: int,
        excluded: Ragged,
        rules: ListRules,
        cohorts: Ragged | None = None,
    ) -> Ranking:
        """Search under the rules. Without `users`, the lists are for visitors, who may have `cohorts`."""
        items = self.items
        allowed = rules.allowed
        if self._listable is not None:
            allowed = self._listable if allowed is None else allowed & self._listable
        retriever = self.retriever
        if items and rules.popularity is not None:
            retriever = _retriever(items, rules.popularity)
        wants_new = self._has_unscored_items or rules.new_share > 0
        if users is not None and rules.quotas is None and not rules.new_share:
            found = retriever(users, rows, k, excluded, allowed)
            if not wants_new or len(found.scores) == k * len(rows):
                return found

        assert items and self._cold
        best: Search
        new: Search
        if users is None:
            best = partial(self._cold.popular, allowed=allowed, cohorts=cohorts)
            new = partial(self._cold.new_for_unknown_users, allowed=allowed)
        else:
            best = _search_of(retriever, users, rows, allowed)
            new = _search_of(partial(self._new_items, rules.popularity), users, rows, allowed)
        new_items = NewItems(new, lambda: items.is_new, rules.new_places(k)) if wants_new else None
        return fill_lists(best, k, excluded, len(items.ids), rules.quotas, new_items)

    def _new_items(
        self,
        popularity: float | None,
        users: UserStore,
        rows: np.ndarray,
        k: int,
        excluded: Ragged,
        allowed: Mask,
    ) -> Ranking:
        """Search the new items, always exactly. Without a catalogue, only the model knows of them."""
        assert self.items and self._cold
        items = self.items
        retriever: Retriever
        if items.second_stage:
            retriever = in_two_stages(items, self._cold.exact_index, popularity)
        elif items.catalogue.kinds and not items.embeds_catalogue:
            retriever = self._cold.by_content
        elif items.has_vectors:
            retriever = by_vector(self._cold.exact_index, items, popularity)
        else:
            retriever = self.retriever
        return retriever(users, rows, k, excluded, self._cold.new_among(allowed))


def by_vector(index: Index, items: SavedItems | None = None, popularity: float | None = None) -> Retriever:
    reweighted = _reweighting(items, popularity)

    def retrieve(users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        assert users.vectors is not None
        return index.search(reweighted(users.vectors[rows]), k, excluded, allowed)

    return retrieve


def _reweighting(items: SavedItems | None, popularity: float | None) -> Callable[[np.ndarray], np.ndarray]:
    """Return what gives queries the weight of popularity that was asked for, where the items have another."""
    if items is None or (
        popularity is None and items.popularity is None and items.lacking_popularity is None
    ):
        return np.asarray
    return partial(items.reweighted, popularity=popularity)


def by_history(model: HistoryModel) -> Retriever:
    """Score the items straight from each user's rows."""
    reads_repeats = model.reads_repeats

    def retrieve(users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        index = ScoreIndex(lambda block: model.scores(users.read_by(reads_repeats, block)), model.sizes.items)
        return index.search(rows, k, excluded, allowed)

    return retrieve


def in_two_stages(items: SavedItems, index: Index, popularity: float | None) -> Retriever:
    """The index proposes candidates, and the second stage adds its own and orders them all."""
    assert items.second_stage
    second_stage = items.second_stage
    item_vectors = items.vectors
    reweighted = _reweighting(items, popularity)
    reads_repeats = items.model.reads_repeats

    def retrieve(users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        assert users.vectors is not None
        vectors = reweighted(users.vectors[rows])
        histories = users.read_by(reads_repeats, rows)
        # A second stage that reads repeats proposes the user's own items itself.
        unsearched = excluded.union(histories.items) if reads_repeats else excluded
        candidates = index.search(vectors, max(k, second_stage.pool), unsearched, allowed).items
        return second_stage.rank(histories, vectors, item_vectors, candidates, k, excluded, allowed)

    return retrieve


def for_visitors(items: SavedItems) -> Retriever:
    if items.profiles.kinds:
        return items.by_profile.of_users
    return by_popularity(weights[: items.scored_items] for weights in items.popular_now)


def _retriever(items: SavedItems, popularity: float | None = None) -> Retriever:
    retriever = _model_retriever(items, popularity)
    return with_visitors(retriever, for_visitors(items)) if items.scored else retriever


def _model_retriever(items: SavedItems, popularity: float | None) -> Retriever:
    if not items.has_vectors:
        return by_history(cast(HistoryModel, items.model))
    index = items.index()
    if items.second_stage:
        return in_two_stages(items, index, popularity)
    return by_vector(index, items, popularity)


def _shared_depth(items: SavedItems) -> int:
    """Return the k up to which a shorter list is the beginning of a longer one."""
    if items.searching.approximate:
        return 0
    if items.second_stage:
        return items.second_stage.pool
    if items.bundle.has_stored(INDEX_FOLDER):  # a deeper search takes a longer shortlist
        return int(items.bundle.stored(INDEX_FOLDER)["depths"][1])
    return MOST_K


def _search_of(retriever: Retriever, users: UserStore, rows: np.ndarray, allowed: Mask) -> Search:
    return lambda lists, k, excluded: retriever(users, rows[lists], k, excluded, allowed)
