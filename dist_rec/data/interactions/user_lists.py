"""Baskets or sessions, as lists of items that each belong to a user."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged


class UserLists(NamedTuple):
    """The lists are in the order of their users, and a user's are oldest first."""

    items: Ragged  # int32
    users: np.ndarray  # int32, for each list
    times: np.ndarray  # of each list's last row; -inf if missing
    columns: Mapping[str, np.ndarray] = {}  # each runs parallel to `items.values`

    @classmethod
    def empty(cls, **columns: type) -> "UserLists":
        """The keywords are the names and the types of the columns."""
        none = np.zeros(0, np.int32)
        typed: dict[str, np.ndarray] = {name: np.zeros(0, kind) for name, kind in columns.items()}
        return cls(Ragged.from_lengths(none, none), none, np.zeros(0), typed)

    @classmethod
    def joined(cls, parts: Sequence["UserLists"]) -> "UserLists":
        return cls(
            Ragged.joined([part.items for part in parts]),
            np.concatenate([part.users for part in parts]),
            np.concatenate([part.times for part in parts]),
            {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns},
        )

    def where(self, keep: np.ndarray) -> "UserLists":
        """Return the marked lists."""
        if keep.all():
            return self
        lengths = self.items.lengths
        rows = keep.repeat(lengths)
        items = Ragged.from_lengths(self.items.values[rows], lengths[keep])
        columns = {name: column[rows] for name, column in self.columns.items()}
        return UserLists(items, self.users[keep], self.times[keep], columns)

    @property
    def by_user(self) -> Ragged:
        """The numbers of the lists of each user who has any."""
        starts = np.flatnonzero(np.diff(self.users, prepend=-1))
        return Ragged(np.arange(len(self.users), dtype=np.int32), np.append(starts, len(self.users)))

    @property
    def places(self) -> np.ndarray:
        """For each list, how many of its user's precede it."""
        by_user = self.by_user
        return by_user.values - by_user.offsets[:-1].astype(np.int32).repeat(by_user.lengths)

    @property
    def followers(self) -> np.ndarray:
        """For each list, how many of its user's follow it."""
        by_user = self.by_user
        return by_user.offsets[1:].astype(np.int32).repeat(by_user.lengths) - by_user.values - 1

    def unchanged_in(self, other: "UserLists") -> np.ndarray:
        """Return which lists `other` has too, along with all earlier ones of their user."""
        twins = other.users.searchsorted(self.users) + self.places
        is_same = twins < other.users.searchsorted(self.users, "right")
        is_same[is_same] = self.times[is_same] == other.times[twins[is_same]]
        is_same[is_same] = self.items.lengths[is_same] == other.items.lengths[twins[is_same]]
        lists = np.flatnonzero(is_same)
        own = self.items.take(lists)
        is_same[lists[own.owners[own.values != other.items.take(twins[lists]).values]]] = False
        numbers = np.arange(len(is_same))
        last_changed = np.maximum.accumulate(np.where(is_same, -1, numbers))
        return last_changed < numbers - self.places
