"""Users' lists under the list rules: the model's, the popular items, and the places of new items."""

from functools import cached_property, partial
from typing import cast

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array, hstack

from dist_rec.core.ragged import Ragged, spans
from dist_rec.core.sparse import counts_matrix, unit_rows
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.item_scoring import HistoryModel
from dist_rec.recommend.filling import NewItems, Search, fill_lists
from dist_rec.recommend.items import ITEM_LISTS, ItemServer
from dist_rec.recommend.likeness import likeness_index
from dist_rec.recommend.newcomers import embedded_items
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.user_search import UserSearch, by_history, by_vector
from dist_rec.search.backends import torch_index
from dist_rec.search.filters import Allowed, among, first_items, only
from dist_rec.search.ranking import Index, Ranking

_APPEAL_WEIGHT = 1e-3  # beside a user's own likeness, so that it only settles ties


class Recommending:
    """The searches of one set of allowed items. All but the model's own open when first needed."""

    def __init__(self, server: ItemServer, allowed: Allowed, popularity: float | None = None) -> None:
        """`popularity` replaces the server's."""
        self.server = server
        self.allowed = server.bundle.listable(allowed, server.ids)
        self.popularity = server.popularity if popularity is None else popularity
        self.scored_items = first_items(self.allowed, server.scored_items)
        self.search = server.search(self.scored_items, self.popularity)

    def serve(self, requests: pa.Table, rules: ListRules, k: int) -> pa.Table:
        """Lists in the order of the `requests`: a `user_id`, its `user` number or null, and `excluded` items.

        A user without a number gets the popular items.
        """
        excluded = Ragged.from_arrow(requests["excluded"])
        is_known = requests["user"].is_valid().to_numpy()
        known, unknown = np.flatnonzero(is_known), np.flatnonzero(~is_known)
        found = []
        if len(known):
            users = self.server.users.take(requests["user"].drop_null().to_numpy())
            found.append((known, self.for_users(users, rules, k, excluded.take(known))))
        if len(unknown):
            found.append((unknown, self.for_strangers(rules, k, excluded.take(unknown))))
        if not found:
            return rules.schema(ITEM_LISTS).empty_table()
        return self.listed(requests["user_id"], Ranking.merged(found), rules)

    def for_users(self, users: pa.Table, rules: ListRules, k: int, excluded: Ragged) -> Ranking:
        """`users` are rows as the model stores them."""
        if not rules.keeps_seen:
            seen = Histories.from_table(users).before(self.server.scored)
            excluded = seen.union(excluded) if len(excluded.values) else seen

        def best(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            scored = left_out.where(left_out.values < self.server.scored_items)
            return self.search(users if len(rows) == len(users) else users.take(rows), depth, scored)

        def new(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            return self._new_search(users.take(rows), depth, left_out)

        return self._filled(best, new, rules, k, excluded)

    def for_strangers(self, rules: ListRules, k: int, excluded: Ragged) -> Ranking:
        """The same order for everyone."""

        def new(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            return self._new_by_appeal(rows, depth, left_out)

        return self._filled(self._popular, new, rules, k, excluded)

    def listed(self, user_ids: pa.Array | pa.ChunkedArray, found: Ranking, rules: ListRules) -> pa.Table:
        return rules.with_shown(self.server.listed(user_ids, found), found.items.values)

    def _filled(self, best: Search, new: Search, rules: ListRules, k: int, excluded: Ragged) -> Ranking:
        server, items = self.server, len(self.server.ids)
        new_items = None
        if rules.new_share or items > server.scored_items:
            new_items = NewItems(new, lambda: server.is_new, rules.new_places(k))
        return fill_lists(best, k, excluded, items, rules.quotas, new_items)

    @cached_property
    def _new(self) -> np.ndarray:
        return only(self.allowed, self.server.is_new)

    @cached_property
    def _popular(self) -> Search:
        scored = self.server.scored_items
        return _fixed_order(self.scored_items, *(counts[:scored] for counts in self.server.popular_now))

    @cached_property
    def _new_by_appeal(self) -> Search:
        return _fixed_order(self._new, *self.server.popular_now, self.server.appeal)

    @cached_property
    def _new_search(self) -> UserSearch:
        """Always exact. Without a catalogue, only the model knows anything of a new item."""
        server = self.server
        if server.reranks:
            return server.by_index(
                among(self._new, self._vector_index), server.vectors_with(self.popularity), self._new
            )
        if server.catalogue.kinds and not server.embeds_catalogue:
            return partial(self._by_likeness, self._likeness_index())
        if not server.bundle.model_class.has_vectors:
            return by_history(cast(HistoryModel, server.model), server.last_split, self._new)
        return by_vector(among(self._new, self._vector_index))

    def _vector_index(self, items: np.ndarray) -> Index:
        server = self.server
        stored = server.vectors_with(self.popularity)
        vectors = stored[items.clip(max=len(stored) - 1)]
        if server.embeds_catalogue:
            # What `new_items=` described has its vector already.
            was_described = (items >= server.bundle.sizes.items) & (items < len(stored))
            unread = np.flatnonzero((server.fitted_rows[items] == 0) & ~was_described)
            texts = server.catalogue.texts().take(items[unread])
            vectors[unread] = embedded_items(server.bundle, server.model, texts)
            if self.popularity is not None:
                columns = server.bundle.vector_layout.columns("popularity")
                vectors[unread, columns] = self.popularity * server.median_popularity
        return torch_index(torch.from_numpy(vectors), server.searching.device)

    def _likeness_index(self) -> Index:
        appeal = csr_array(self.server.appeal[:, None])
        return likeness_index(hstack([self.server.features, appeal], format="csr"), self._new)

    def _by_likeness(self, index: Index, users: pa.Table, k: int, excluded: Ragged) -> Ranking:
        features = self.server.features
        liked = Histories.from_table(users).through(self.server.last_split).positives
        tastes = unit_rows(counts_matrix(liked, features.shape[0]) @ features)
        appeal = csr_array(np.full((len(users), 1), _APPEAL_WEIGHT, np.float32))
        return index.search(hstack([tastes, appeal], format="csr"), k, excluded)


def _fixed_order(allowed: Allowed, scores: np.ndarray, *ties: np.ndarray) -> Search:
    """By `scores`, then by each of `ties`, then by number. All of them cover the same items."""
    order = np.lexsort([-key for key in (*reversed(ties), scores)])
    order = order if allowed is None else order[np.isin(order, allowed)]

    def search(rows: np.ndarray, k: int, excluded: Ragged) -> Ranking:
        lengths = np.minimum(k + excluded.lengths, len(order))
        lists = Ragged.from_lengths(order[spans(np.zeros_like(lengths), lengths)], lengths)
        found = lists.where(~excluded.contains(lists.owners, lists.values)).first(k)
        return Ranking(found, scores[found.values])

    return search
