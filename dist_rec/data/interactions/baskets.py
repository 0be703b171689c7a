"""The order of a history's rows, and their baskets and sessions. Files, updates and requests all use it.

A `basket_id` or a `session_id` is known only by its key, which is a digest of it.
"""

import hashlib
from collections.abc import Container
from typing import NamedTuple

import numpy as np

NO_KEY = 0
LONGEST_BASKET = 31 * 86_400  # seconds. An id whose rows lie further apart has been used again
KEY_MARK = "\x1f"  # an id that is this and a number is its own key, in files that are made of stored rows


class RowKeys(NamedTuple):
    """What places each row in its user's history."""

    users: np.ndarray
    times: np.ndarray  # NaN if missing
    baskets: np.ndarray  # uint64 keys
    sessions: np.ndarray

    def take(self, rows: np.ndarray) -> "RowKeys":
        return RowKeys(*(field[rows] for field in self))


def key_of(name: str) -> int:
    """Return what DuckDB's `md5_number_lower` gives for the id."""
    return int.from_bytes(hashlib.md5(name.encode(), usedforsecurity=False).digest()[8:], "little")


def holds_purchases(columns: Container[str]) -> bool:
    """Whether a row without an event is a purchase, in a log that has these columns."""
    return "quantity" in columns or "basket_id" in columns


def chronological(
    keys: RowKeys, items: np.ndarray, precedence: np.ndarray | None = None, places: np.ndarray | None = None
) -> np.ndarray:
    """Return the order of rows in their users' histories. A row without a time is oldest.

    Equal times go by their baskets and sessions, by their `places`, if given, and then by a hash of the item
    alone, so that a new user with the same rows gets the same order. Repeats go by their `precedence`.
    """
    times = np.where(np.isnan(keys.times), -np.inf, keys.times)
    groups = [key for key in (keys.baskets, keys.sessions) if key.any()]
    mixed = items.astype(np.uint32) * np.uint32(0x9E3779B1)
    columns = [keys.users, times, *groups, places, mixed, precedence]
    return np.lexsort([column for column in reversed(columns) if column is not None])


def number_baskets(keys: RowKeys) -> tuple[np.ndarray, np.ndarray]:
    """Return the basket and the session of rows that are in `chronological` order. Each user's begin at 0.

    Without keys, a basket is the rows of one time and a session is a basket. Where two sessions of a user
    overlap, each unbroken run of rows counts as a session.
    """
    is_first = _changes(keys.users)
    opens_basket = is_first | _changes(keys.times)
    if not (keys.baskets.any() or keys.sessions.any()):
        baskets = _numbered(opens_basket, is_first)
        return baskets, baskets
    has_basket = keys.baskets != NO_KEY
    other_session = _changes(keys.sessions)
    other_time = _changes(np.where(np.isnan(keys.times), -np.inf, keys.times))
    opens_basket = np.where(has_basket, is_first | other_time, opens_basket | other_session)
    opens_basket |= _changes(keys.baskets)
    opens_session = is_first | (opens_basket & (other_session | (keys.sessions == NO_KEY)))
    return _numbered(opens_basket, is_first), _numbered(opens_session, is_first)


def basket_times(keys: RowKeys, liked: np.ndarray) -> np.ndarray:
    """Give the rows of each keyed basket the time of its last one. A return keeps its own, later time."""
    rows = np.flatnonzero((keys.baskets != NO_KEY) & liked)
    if not len(rows):
        return keys.times
    rows = rows[np.lexsort([keys.baskets[rows], keys.users[rows]])]
    opens = _changes(keys.users[rows]) | _changes(keys.baskets[rows])
    first, last = (
        end.reduceat(keys.times[rows], np.flatnonzero(opens))[opens.cumsum() - 1]
        for end in (np.fmin, np.fmax)
    )
    times = keys.times.copy()
    times[rows] = np.where(last - first <= LONGEST_BASKET, last, times[rows])
    return times


def _changes(values: np.ndarray) -> np.ndarray:
    """Return which values differ from the one before. The first does, and so does NaN."""
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return changes


def _numbered(opens: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    counts = opens.cumsum(dtype=np.int32)
    return counts - np.maximum.accumulate(counts * is_first)
