"""What the calls of an item model share: the loaded model, and the way from ids to queries and back."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from dist_rec.api.base import Filter, Recommender
from dist_rec.api.forking import fork_safe
from dist_rec.api.history_values import HistoryReader
from dist_rec.api.values import (
    Numbering,
    Results,
    Rows,
)
from dist_rec.models.item_scoring import ItemModel
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.query import Query
from dist_rec.recommend.row_meanings import HistoryRows, RowMeanings
from dist_rec.recommend.rules import ListRules
from dist_rec.search.ranking import Ranking

Profile = Mapping[str, Any]
_BLOCK_USERS = 2048
HELD_USERS = 2**14
_HELD_ROWS = 2**19


class LoadedItems(Recommender):
    _kind = "reviews"
    _noun = "item"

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
        self._saved = SavedItems(self._bundle, self._searching, popularity)
        self._users = Numbering(self._saved.users.ids, "user")
        self._listed_users = self._users  # followed by those who have a profile and no row
        if without_rows := self._saved.profiles.index:
            self._listed_users = Numbering(self._saved.users.ids, "user", without_rows)
        self._on_cpu = cast(ItemModel, self._bundle.model())
        self._history_reader = HistoryReader(self._bundle)
        self._row_meanings = RowMeanings(self._bundle.data)

    @cached_property
    def _engine(self) -> Engine:
        """The first list opens it, since `similar_items` and `explain` need no index of the items."""
        saved = self._saved
        engine = Engine.of(saved)
        # On small data, reading and encoding a user is up to a third of a call, so all are done at once.
        is_small = saved.users.rows <= HELD_USERS and saved.users.summary.all_rows[0] <= _HELD_ROWS
        return engine.over(np.arange(saved.users.rows)) if is_small else engine

    def _ranked(self, queries: list[Query]) -> Ranking:
        if len(queries) <= _BLOCK_USERS:
            return self._engine.rank(queries)
        starts = range(0, len(queries), _BLOCK_USERS)
        return Ranking.joined([self._engine.rank(queries[at : at + _BLOCK_USERS]) for at in starts])

    def _results(
        self, users: Sequence[str | None], found: Ranking, rules: ListRules, *unknown: list[str]
    ) -> Results:
        return Results.ranked({"user_id": users}, "item_id", self._items.names, found, rules, *unknown)

    def _query(self, user: str | None, profile: Profile | None = None, **fields: Any) -> Query:
        """To the engine, a user who has a profile and no row is a visitor with that profile."""
        profiles = self._saved.profiles
        cohorts = None if profile is None else profiles.of_values(profile)
        number = self._listed_users.find(user)
        if number is not None and number >= len(self._users):
            cohorts = profiles.of_user(number - len(self._users)) if cohorts is None else cohorts
            number = None
        return Query(number, cohorts=cohorts, **fields)

    def _history_query(
        self,
        user: str | None,
        history: Rows,
        k: int,
        unknown: str,
        given: Filter,
        profile: Profile | None = None,
    ) -> tuple[Query, list[str]]:
        """Return the query for a history or a known user's visit, and the history's unknown ids."""
        rows, unknown_ids = self._history_rows(history)
        strangers = self._items.unknown(unknown_ids, unknown)
        return self._query(
            user, profile, history=rows, k=k, rules=given.rules, excluded=given.denied
        ), strangers

    def _history_rows(self, history: Rows) -> tuple[HistoryRows, list[str]]:
        """Return the rows of the known items, and the history's unknown ids."""
        ids, columns = self._history_reader.read(history)
        numbers: list[Any] = list(map(self._items.find, ids))
        strangers = []
        if None in numbers:
            strangers = [name for name, number in zip(ids, numbers, strict=True) if name and number is None]
            known = [row for row, number in enumerate(numbers) if number is not None]
            numbers = [numbers[row] for row in known]
            columns = {name: [column[row] for row in known] for name, column in columns.items()}
        return self._row_meanings.rows(numbers, columns), strangers
