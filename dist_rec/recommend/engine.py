"""The one way from queries to lists of items. The API, the server, export and evaluation all call it."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import partial
from typing import cast

import numpy as np
import pyarrow as pa

from dist_rec.config import MOST_K
from dist_rec.core.ragged import Ragged
from dist_rec.models.item_scoring import HistoryModel
from dist_rec.recommend.cold_start import ColdStart
from dist_rec.recommend.filling import NewItems, Search, fill_lists
from dist_rec.recommend.history_rows import encode_histories
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.query import Query
from dist_rec.recommend.rules import NO_RULES, ListRules
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.ranking import Index, Mask, Ranking
from dist_rec.search.score_index import ScoreIndex

# It gives the numbered users' best k items, without each one's excluded items and within the mask.
Retriever = Callable[[UserStore, np.ndarray, int, Ragged, Mask], Ranking]


class Engine:
    def __init__(self, retriever: Retriever, users: UserStore, items: SavedItems | None = None) -> None:
        """A model in training has no `items`. It serves known users, without `max_per` or `new_share`."""
        self.retriever = retriever
        self.users = users
        self.items = items
        self._cold = ColdStart(items) if items else None
        self._listable = items.listable if items else None
        self._has_unscored_items = bool(items and len(items.ids) > items.scored_items)
        self._shared_depth = _shared_depth(items) if items else 0

    @classmethod
    def of(cls, items: SavedItems, users: pa.Table) -> "Engine":
        """Make a saved model's engine over a block of its users. The index belongs to `items`."""
        return cls(_retriever(items), UserStore.of(users, items.last_split, items.scored), items)

    def over(self, users: pa.Table) -> "Engine":
        """Return the same engine over another block of the saved model's users."""
        assert self.items
        engine = copy(self)
        engine.users = UserStore.of(users, self.items.last_split, self.items.scored)
        return engine

    def rank(self, queries: Sequence[Query]) -> Ranking:
        """Return a list for each query. Queries that can share a search do, and get what they would alone."""
        visitors = None
        visitor_rows: dict[int, int] = {}
        if places := [place for place, query in enumerate(queries) if query.history is not None]:
            assert self.items
            visitors, encoded = encode_histories(self.items, self.users, [queries[n] for n in places])
            visitor_rows = {places[number]: row for row, number in enumerate(encoded)}

        groups: dict[tuple[UserStore | None, Hashable], list[tuple[int, int, Query]]] = {}
        for place, query in enumerate(queries):
            if place in visitor_rows:
                users = visitors
                row = visitor_rows[place]
            else:
                users = None if query.user is None else self.users
                row = query.user or 0
            groups.setdefault((users, self._search_key(query)), []).append((place, row, query))

        parts = [self._rank_group(users, members) for (users, _), members in groups.items()]
        if len(parts) == 1:
            return parts[0][1]
        return Ranking.merged(parts) if parts else Ranking.in_order(Ragged.empty(0))

    def rank_users(self, rows: np.ndarray, k: int, excluded: Ragged, rules: ListRules = NO_RULES) -> Ranking:
        """Rank for many known users without a `Query` for each. `excluded` must include any seen items."""
        return self._lists(self.users, rows, k, excluded, rules)

    def _search_key(self, query: Query) -> Hashable:
        """Queries with the same key share a search, whose lists are then cut to each one's k."""
        rules = query.rules
        is_prefix = query.k <= self._shared_depth and rules.quotas is None and not rules.new_share
        k = None if is_prefix else query.k
        return id(rules.allowed), id(rules.quotas), rules.new_share, rules.popularity, k

    def _rank_group(
        self, users: UserStore | None, members: list[tuple[int, int, Query]]
    ) -> tuple[np.ndarray, Ranking]:
        places, rows, queries = zip(*members, strict=True)
        hidden = []
        offsets = [0]
        for row, query in zip(rows, queries, strict=True):
            hidden.append(query.excluded)
            count = len(query.excluded)
            if users is not None and not query.rules.keeps_seen:
                hidden.append(users.seen[row])
                count += len(hidden[-1])
            offsets.append(offsets[-1] + count)
        excluded = Ragged(np.concatenate(hidden, dtype=np.int64), np.array(offsets))
        lengths = [query.k for query in queries]
        found = self._lists(users, np.array(rows), max(lengths), excluded, queries[0].rules)
        if min(lengths) < max(lengths):
            is_kept = found.ranks <= np.array(lengths)[found.items.owners]
            found = Ranking(found.items.where(is_kept), found.scores[is_kept])
        return np.array(places), found

    def _lists(
        self, users: UserStore | None, rows: np.ndarray, k: int, excluded: Ragged, rules: ListRules
    ) -> Ranking:
        """Search under the rules. Without `users`, the lists are those for unknown users."""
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
            best = partial(self._cold.popular, allowed=allowed)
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
            index = self._cold.exact_index(popularity)
            retriever = in_two_stages(items, index, popularity)
        elif items.catalogue.kinds and not items.embeds_catalogue:
            retriever = self._cold.by_content
        elif items.has_vectors:
            retriever = by_vector(self._cold.exact_index(popularity))
        else:
            retriever = self.retriever
        return retriever(users, rows, k, excluded, self._cold.new_among(allowed))


def by_vector(index: Index) -> Retriever:
    def retrieve(users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        assert users.vectors is not None
        return index.search(users.vectors[rows], k, excluded, allowed)

    return retrieve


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
    item_vectors = items.vectors_with(popularity)
    reads_repeats = items.model.reads_repeats

    def retrieve(users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        assert users.vectors is not None
        vectors = users.vectors[rows]
        candidates = index.search(vectors, max(k, second_stage.pool), excluded, allowed).items
        histories = users.read_by(reads_repeats, rows)
        return second_stage.rank(histories, vectors, item_vectors, candidates, k, excluded, allowed)

    return retrieve


def _retriever(items: SavedItems, popularity: float | None = None) -> Retriever:
    if not items.has_vectors:
        return by_history(cast(HistoryModel, items.model))
    index = items.index(popularity)
    if items.second_stage:
        return in_two_stages(items, index, popularity)
    return by_vector(index)


def _shared_depth(items: SavedItems) -> int:
    """Return the k up to which a shorter list is the beginning of a longer one."""
    if items.searching.approximate:
        return 0
    return items.second_stage.pool if items.second_stage else MOST_K


def _search_of(retriever: Retriever, users: UserStore, rows: np.ndarray, allowed: Mask) -> Search:
    return lambda lists, k, excluded: retriever(users, rows[lists], k, excluded, allowed)
