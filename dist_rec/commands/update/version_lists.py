"""The scores by which an update is judged. They are those of the lists that users get."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.cases import rows_where, training_rows
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.targets import Targets
from dist_rec.evaluation.items import DEPTH
from dist_rec.evaluation.loop import score_queries
from dist_rec.evaluation.tally import Values
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.query import Query
from dist_rec.recommend.rules import NO_RULES, ListRules
from dist_rec.recommend.searching import Searching


class Questions(NamedTuple):
    """Users whose lists are scored, with the items that are hits for each."""

    user_ids: pa.Array
    wanted: Ragged
    cases: pa.Table | None = None  # where sessions are scored event by event, each one's earlier rows

    @classmethod
    def of_cases(cls, cases: pa.Table, targets: Targets) -> "Questions":
        """The answers are the cases' validation rows."""
        wanted = targets.wanted(Histories.from_table(cases), "valid")
        return cls(one_chunk(cases["user_id"]), wanted, training_rows(cases))

    @property
    def sessions(self) -> np.ndarray:
        return self.user_ids.dictionary_encode().indices.to_numpy()

    def where(self, is_wanted: np.ndarray) -> "Questions":
        """Return those that still want something when only the marked items count."""
        wanted = self.wanted.where(is_wanted)
        kept = np.flatnonzero(wanted.lengths)
        cases = None if self.cases is None else self.cases.take(kept)
        return Questions(self.user_ids.take(kept), wanted.take(kept), cases)

    def ndcgs(self, values: Values) -> np.ndarray:
        """Return each user's mean NDCG. The tests need independent values, which a session's are not."""
        sessions = self.sessions
        return np.bincount(sessions, values["ndcg"]) / np.bincount(sessions)


class VersionLists:
    """One version's lists, under the default rules."""

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self.items = SavedItems(bundle, Searching("auto", 0.95, DEPTH, device))

    def numbers(self, user_ids: pa.Array) -> pa.Array:
        """An unknown user's number is null."""
        return self.items.users.ids.numbers(user_ids)

    def hidden(self, user_ids: pa.Array) -> Ragged:
        """Return the items that these users' lists leave out. An unknown user has none."""
        if not len(user_ids):
            return Ragged.empty(0)
        engine, queries = self._queries(user_ids)
        hidden = engine.hidden()
        return Ragged.from_lists([[] if one.user is None else hidden[one.user].tolist() for one in queries])

    def score(self, asked: Questions) -> Values:
        """Score what these users get."""
        if asked.cases is None:
            return score_queries(*self._queries(asked.user_ids), asked.wanted)
        if self.items.model.learns_users:  # it cannot read a session that it does not know
            return self.score_popular(asked)
        return self.score_rows(asked.cases, asked.wanted)

    def score_popular(self, asked: Questions) -> Values:
        engine = Engine.of(self.items)
        excluded = self.hidden(asked.user_ids)
        queries = [Query(excluded=excluded[row]) for row in range(len(excluded))]
        return score_queries(engine, queries, asked.wanted)

    def score_rows(self, users: pa.Table, wanted: Ragged, rules: ListRules = NO_RULES) -> Values:
        """Score what users would get if these were all their rows. Those new to the model are not read."""
        rows = Histories.from_table(users)
        known_events = len(self.items.bundle.data["events"])
        is_known = (rows.items.values < self.items.scored_items) & (rows.events < known_events)
        users = rows_where(users, is_known)
        if self.items.model.learns_users:
            numbers = self.numbers(one_chunk(users["user_id"])).to_numpy()
            users = users.append_column("vector", self.items.users.take(numbers)["vector"])
        engine = Engine.of(self.items, users)
        has_rows = engine.users.stored.items.lengths > 0
        queries = [Query(row if has_rows[row] else None, rules=rules) for row in range(len(users))]
        return score_queries(engine, queries, wanted)

    def on_hidden(self, users: pa.Table, hidden: Ragged) -> np.ndarray:
        """Return each user's NDCG on their one `hidden` item, whose rows are taken from their history.

        The item is then new to the user, so it competes only with other new ones.
        """
        items = Ragged.from_arrow(users["items"])
        others = rows_where(users, items.values != hidden.values[items.owners])
        return self.score_rows(others, hidden, ListRules(seen="hide"))["ndcg"]

    def _queries(self, user_ids: pa.Array) -> tuple[Engine, list[Query]]:
        """The engine holds a user for each id. The first stored user takes an unknown one's place, unread."""
        numbers = self.numbers(user_ids)
        engine = Engine.of(self.items).over(numbers.fill_null(0).to_numpy())
        is_known = numbers.is_valid().to_pylist()
        return engine, [Query(row if known else None) for row, known in enumerate(is_known)]
