"""The votes of the sessions, or the users, that are nearest to a history."""

from collections.abc import Mapping

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, rows_of
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import ages_by_marks
from dist_rec.data.views import TrainingData
from dist_rec.models.nearest_sessions import item_rarity, recent_items, session_index
from dist_rec.models.tafa_next.feature_spec import LogConstants

_SAMPLE = 200  # the newest sessions of each item, which alone can be neighbours
_SESSION_HALF_LIFE = 0.5  # these are shares of all rows
_ROW_HALF_LIFE = 0.1
_RARITY_POWER = 1.5


def measure_neighbours(data: TrainingData, marks: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays of `Votes`. `data` gives logs, and `marks` are their `Timeline`'s."""

    def with_weights(users: Histories) -> tuple[Histories, np.ndarray]:
        """A session is as old as its rows, but a user who is still active has old rows too."""
        if data.sizes.anonymous:
            return users, np.ones(len(users.liked))
        return users, 0.5 ** (ages_by_marks(marks, np.nan_to_num(users.times, nan=-np.inf)) / _ROW_HALF_LIFE)

    blocks = (with_weights(users.where(users.liked)) for users in data.large_histories())
    index = session_index(blocks, data.sizes.items, marks, _SESSION_HALF_LIFE, _SAMPLE)
    rarity = item_rarity(index, _RARITY_POWER)
    return {f"votes.{name}": array for name, array in (index._asdict() | {"rarity": rarity}).items()}


class Votes:
    def __init__(self, arrays: Mapping[str, np.ndarray], constants: LogConstants, anonymous: bool) -> None:
        from dist_rec.kernels.sessions import SessionIndex, neighbour_votes  # it loads Numba

        self.search = neighbour_votes
        self.index = SessionIndex(*(arrays[f"votes.{name}"] for name in SessionIndex._fields))
        self.rarity = arrays["votes.rarity"]
        self.constants = constants
        self.anonymous = anonymous

    def __call__(self, users: Histories, own: Ragged) -> Rows:
        """Return users x items. `own` has the users' items, each once."""
        constants = self.constants
        liked = users.items.where(users.liked)
        queries = recent_items(liked, users.baskets[users.liked], constants.query_decay, len(self.rarity))
        queries.data *= self.rarity[queries.indices]
        settings = constants.neighbours, constants.vote_decay, constants.backward_votes
        offsets, items, shares = self.search(rows_of(queries), self.index, *settings)
        if not self.anonymous:
            # A known user is their own nearest neighbour, and a visitor with the same rows is not.
            voted = Ragged(items, offsets)
            shares[own.contains(voted.owners, items)] = 0
            shares /= np.bincount(voted.owners, shares)[voted.owners].clip(min=1e-12)
        return offsets, items, shares * np.float32(constants.vote_scale)
