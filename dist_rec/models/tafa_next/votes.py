"""The votes of the sessions, or the users, that are nearest to a history."""

from collections.abc import Iterator, Mapping

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import Clock
from dist_rec.models.nearest_sessions import SessionSearch, WeightedLogs, index_sessions, replace_sessions
from dist_rec.models.tafa_next.counted_data import Change, CountedData
from dist_rec.models.tafa_next.feature_spec import LogConstants
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import own_users, write_changed
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

_SAMPLE = 200  # the newest sessions of each item, which alone can be neighbours
_SESSION_HALF_LIFE = 0.5  # these are shares of all rows
_ROW_HALF_LIFE = 0.1
_RARITY_POWER = 1.5


def count_votes(data: CountedData, clock: Clock, folder: Location) -> StoredArrays:
    """Write the arrays of `Votes`."""
    world = data.world
    users = own_users(data, world)
    logs = _logs(data, clock)
    whole, own = index_sessions(logs, users, data.sizes.items, clock, _SESSION_HALF_LIFE, _SAMPLE, world)
    return write_arrays(folder, world, whole, own)


def add_votes(earlier: StoredArrays, change: Change, clock: Clock, folder: Location) -> StoredArrays:
    world = change.after.world
    sizes = change.after.sizes
    before, after = (list(_logs(data, clock)) for data in change)
    found = replace_sessions(
        earlier, before, after, sizes.all_users, sizes.items, clock, _SESSION_HALF_LIFE, world
    )
    return write_changed(folder, world, earlier, *found)


def _logs(data: CountedData, clock: Clock) -> Iterator[WeightedLogs]:
    """A session is as old as its rows, but a user who is still active has old rows too."""
    half_life = np.inf if data.sizes.anonymous else _ROW_HALF_LIFE
    for users in data.all_histories():
        users = users.where(users.liked)
        yield WeightedLogs.of(users, clock.faded(users.times, half_life))


class Votes:
    def __init__(self, arrays: Mapping[str, np.ndarray], constants: LogConstants, anonymous: bool) -> None:
        self.search = SessionSearch(arrays)
        self.constants = constants
        self.anonymous = anonymous

    def __call__(self, users: Histories, own: Ragged) -> Rows:
        """Return users x items. `own` has the users' items, each once."""
        constants = self.constants
        liked = users.items.where(users.liked)
        queries = self.search.queries(liked, users.baskets[users.liked], constants.query_decay, _RARITY_POWER)
        settings = constants.neighbours, constants.vote_decay, constants.backward_votes
        offsets, items, shares = self.search.votes(queries, *settings)
        if not self.anonymous:
            # A known user is their own nearest neighbour, and a visitor with the same rows is not.
            voted = Ragged(items, offsets)
            shares[own.contains(voted.owners, items)] = 0
            shares /= np.bincount(voted.owners, shares)[voted.owners].clip(min=1e-12)
        return offsets, items, shares * np.float32(constants.vote_scale)
