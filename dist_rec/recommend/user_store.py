"""A block of users as flat arrays, in which looking one up is a slice."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.histories import SPLITS, Histories
from dist_rec.data.interactions.row_columns import NO_EVENT
from dist_rec.data.interactions.targets import Targets
from dist_rec.recommend.query import NO_ITEMS, Query
from dist_rec.search.ranking import Mask, Ranking


class UserStore:
    """It holds the users of one request, or one block of an export or an evaluation."""

    def __init__(
        self,
        stored: Histories,
        vectors: np.ndarray | Callable[["UserStore"], np.ndarray] | None,
        last_split: str = "test",
        scored: str | None = None,
    ) -> None:
        """Queries read the `stored` rows up to `last_split`. The items of a `scored` split stay eligible.

        `vectors` may be a function, which is called when they are first needed.
        """
        has_texts = stored.tokens is not None or stored.sentences is not None  # which no search reads
        self.stored = replace(stored, tokens=None, sentences=None) if has_texts else stored
        self._vectors = vectors
        self._encoding = threading.Lock()
        self.last_split = last_split
        self.scored = scored
        # `cached_property` has one lock for all instances, at which threads would wait for each other.
        self._read: dict[bool, Histories] = {}
        self._seen: Ragged | None = None
        self._refused: Ragged | None = None
        self._hits: Ragged | None = None

    @classmethod
    def of(
        cls, table: pa.Table, last_split: str, scored: str | None = None, vectors: np.ndarray | None = None
    ) -> "UserStore":
        """Make the store of a block of the `users` table. Its vectors are the table's own unless given."""
        if vectors is None and "vector" in table.column_names:
            column = one_chunk(table["vector"])
            vectors = column.flatten().to_numpy().reshape(-1, column.type.list_size)
        return cls(Histories.from_table(table), vectors, last_split, scored)

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def vectors(self) -> np.ndarray | None:
        with self._encoding:  # or each thread that came meanwhile would encode all the users too
            if callable(self._vectors):
                self._vectors = self._vectors(self)
            return self._vectors

    @property
    def seen(self) -> Ragged:
        """Each user's items, liked or not."""
        if self._seen is None:
            reads_all = self.scored is None and self.last_split == "test"
            self._seen = self.read(repeats=False).items if reads_all else self.stored.before(self.scored)
        return self._seen

    def hidden(self, seen: str, targets: Targets) -> Ragged:
        """Return what each user's list leaves out under `seen`, which is not `auto`."""
        if seen == "hide":
            return self.seen
        if self._refused is None:
            self._refused = targets.left_out(self.stored, seen, self.scored)
        return self._refused

    def hits(self, targets: Targets) -> Ragged:
        """Return each user's items for `seen=only`: with a target of purchases, those that they bought.

        A liked row without an event counts too, since a request may give its history as bare ids.
        """
        if self._hits is None:
            users = self.stored
            is_hit = targets.is_hit(users) | (users.liked & (users.events == NO_EVENT))
            if self.scored:
                is_hit &= users.splits < SPLITS[self.scored]
            self._hits = users.items.where(is_hit).union()
        return self._hits

    def read(self, repeats: bool) -> Histories:
        """Return the rows that all the users' queries read: with their `repeats`, or one for each item."""
        if repeats not in self._read:
            self._read[repeats] = self.stored.through(self.last_split, repeats)
        return self._read[repeats]

    def read_by(self, reads_repeats: bool, users: np.ndarray) -> Histories:
        """Return these users as a model takes them, which `reads_repeats` or does not."""
        rows = self.read(reads_repeats)
        return rows if len(users) == 1 == len(rows) else rows.take(users)

    def histories(self, users: np.ndarray) -> Histories:
        """Return the rows that these users' queries read, one for each item."""
        return self.read_by(False, users)

    def logs(self, users: np.ndarray) -> Histories:
        """Return the rows that these users' queries read, with their repeats."""
        return self.read_by(True, users)

    def whole_histories(self, users: np.ndarray) -> Histories:
        """Return these users' rows of all splits, one for each item."""
        return self.stored.take(users).through("test")


# It gives the numbered users' best k items, without each one's excluded items and within the mask.
Retriever = Callable[[UserStore, np.ndarray, int, Ragged, Mask], Ranking]


class Asker(NamedTuple):
    """It is a query with the user whom it is for."""

    query: Query
    users: UserStore | None  # None for an unknown user
    row: int
    # One user, who has the rows of the query's history whose items the model does not score.
    unscored: UserStore | None = None

    def own(self, items_of: Callable[[UserStore], Ragged]) -> np.ndarray:
        """Return those of the user's items that `items_of` picks."""
        items = NO_ITEMS if self.users is None else items_of(self.users)[self.row]
        return items if self.unscored is None else np.concatenate([items, items_of(self.unscored)[0]])

    def left_out(self, seen: str, targets: Targets) -> np.ndarray:
        """Return what the list must not hold under `seen`, which is not `auto`."""
        return np.concatenate([self.query.excluded, self.own(lambda users: users.hidden(seen, targets))])
