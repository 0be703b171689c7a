"""The index and the queries that `kernels/sessions.py` searches with, made from users' logs."""

import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, counts_matrix, rows_of
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import Clock
from dist_rec.data.interactions.user_lists import UserLists
from dist_rec.models.list_index import ListIndex, Reach, index_lists, replace_lists
from dist_rec.parallel.counting import Amounts, added, summed
from dist_rec.parallel.world import World
from dist_rec.storage.array_changes import Changes

Arrays = dict[str, np.ndarray]
LONGEST_SESSION = 200  # rows. A longer one is stored in pieces, so that a bot slows no search down
QUERY_BASKETS = 20  # the latest of a history; older ones would weigh next to nothing


def later_groups(lists: Ragged, groups: np.ndarray) -> np.ndarray:
    """Return, for each value, how many groups of its list follow its own."""
    numbers = lists.opens(groups).cumsum()
    return numbers[np.repeat(lists.offsets[1:], lists.lengths) - 1] - numbers


def recent_items(lists: Ragged, baskets: np.ndarray, decay: float, items: int) -> csr_array:
    """Return users x items: the rows of the latest baskets, each shrunk by `decay` for every later basket."""
    later = later_groups(lists, baskets)
    is_read = later < QUERY_BASKETS
    return counts_matrix(lists.where(is_read), items, decay ** later[is_read])


class WeightedLogs(NamedTuple):
    """It has no more of a block of logs than the index needs, since a rank holds all of its blocks."""

    items: Ragged
    users: np.ndarray
    times: np.ndarray
    weights: np.ndarray
    opens_basket: np.ndarray
    opens_session: np.ndarray

    @classmethod
    def of(cls, users: Histories, weights: np.ndarray) -> "WeightedLogs":
        items = users.items.with_values(users.items.values.astype(np.int32))
        times = np.fmax(users.times, -np.inf)
        opens = items.opens(users.baskets), items.opens(users.sessions)
        return cls(items, users.numbers.astype(np.int32), times, weights.astype(np.float32), *opens)

    def sessions(self, has_visits: bool) -> UserLists:
        """Return each session, or each piece of a long one. Without visits, a user is a session."""
        owners = self.items.owners
        rows = np.arange(len(owners))
        is_start = self.opens_session if has_visits else self.items.opens(owners)
        places = rows - np.maximum.accumulate(np.where(is_start, rows, 0))
        pieces = Ragged(
            self.items.values, np.append(np.flatnonzero(places % LONGEST_SESSION == 0), len(rows))
        )
        baskets = self.opens_basket.cumsum()
        baskets -= baskets[pieces.offsets[:-1]].repeat(pieces.lengths)
        last = pieces.offsets[1:] - 1
        columns = {"baskets": baskets.astype(np.uint8), "row_weights": self.weights}
        return UserLists(pieces, self.users[owners[last]], self.times[last], columns)


class SessionSearch:
    """It reads the arrays of `index_sessions`. Threads may share it."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        from dist_rec.kernels import sessions  # it loads Numba

        self._kernels = sessions
        self._sessions = sessions.Sessions(*(arrays[name] for name in sessions.Sessions._fields))
        self._by_item = ListIndex(arrays).by_item
        self._sample = arrays["sample"].item()
        self._rows = arrays["rows"].item()
        self._item_rows = arrays["item_rows"][:, 0]
        self._threads = threading.local()

    def queries(self, lists: Ragged, baskets: np.ndarray, decay: float, rarity_power: float) -> csr_array:
        """Return the weights of the `recent_items`. To share a rare item says more."""
        queries = recent_items(lists, baskets, decay, len(self._item_rows))
        queries.data *= np.log1p(self._rows / self._item_rows[queries.indices].clip(min=1)) ** rarity_power
        return queries

    def votes(self, queries: csr_array, neighbours: int, decay: float, backwards: float) -> Rows:
        # A thread keeps its scratch, since zeroing a large index's would cost more than a search.
        if not hasattr(self._threads, "scratch"):
            self._threads.scratch = self._kernels.Scratch.of(
                len(self._item_rows), len(self._sessions.weights)
            )
        index = self._sessions, self._by_item, self._sample
        settings = neighbours, decay, backwards
        return self._kernels.neighbour_votes(rows_of(queries), *index, *settings, self._threads.scratch)


def index_sessions(
    logs: Iterable[WeightedLogs],
    users: range,
    items: int,
    clock: Clock,
    half_life: float,
    sample: int,
    world: World,
) -> tuple[Arrays, Arrays]:
    """Index the logs of this rank's `users`. Return the arrays that it has whole, and its rows of the rest.

    Unless some session spans several baskets, the data does not tell visits apart.
    """
    blocks = list(logs)
    has_visits = world.any(any((block.opens_basket != block.opens_session).any() for block in blocks))
    item_rows = summed(map(_rows_of_items, blocks), (items, 1), world)
    sessions = _sessions_of(blocks, has_visits)
    del blocks
    whole = {
        "has_visits": np.array([has_visits]),
        "sample": np.array([sample]),
        "rows": world.sum([len(sessions.items.values)]),
        "item_rows": item_rows,
    }
    weights = _weights(sessions, clock, half_life)
    return whole, index_lists(sessions, weights, items, users, Reach(sample, 0), world)


def replace_sessions(
    stored: Mapping[str, np.ndarray],
    before: list[WeightedLogs],
    after: list[WeightedLogs],
    users: int,
    items: int,
    clock: Clock,
    half_life: float,
    world: World,
) -> tuple[Arrays, dict[str, Changes]]:
    """Return the whole arrays and the changes that give some users their logs `after`.

    No stored weight needs to fade, since a vote is a share.
    """
    old, new = (_sessions_of(blocks, stored["has_visits"].item()) for blocks in (before, after))
    amounts = [*(_rows_of_items(block).times(-1) for block in before), *map(_rows_of_items, after)]
    changes = {"item_rows": added(stored["item_rows"], amounts, items, world)}
    changes |= replace_lists(stored, old, new, _weights(new, clock, half_life), items, users, world)
    return {"rows": stored["rows"] + world.sum([len(new.items.values) - len(old.items.values)])}, changes


def _sessions_of(blocks: list[WeightedLogs], has_visits: bool) -> UserLists:
    none = UserLists.empty(baskets=np.uint8, row_weights=np.float32)
    return UserLists.joined([none, *(block.sessions(has_visits) for block in blocks)])


def _rows_of_items(logs: WeightedLogs) -> Amounts:
    return Amounts(logs.items.values, np.ones((1, len(logs.times))))


def _weights(sessions: UserLists, clock: Clock, half_life: float) -> np.ndarray:
    return clock.faded(sessions.times, half_life) / np.sqrt(sessions.items.lengths)
