"""How many of the first users it takes to hold a number of held-out cases."""

import numpy as np

from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.views import TrainingData
from dist_rec.parallel.world import World
from dist_rec.storage.shards import read_pieces

_PIECES_IN_A_TURN = 4  # of each rank


class CaseCounts:
    """The ranks read the users in turns, each user once and only as far as anyone has asked."""

    def __init__(self, data: TrainingData, split: str, world: World) -> None:
        self._targets = data.targets
        self._split = split
        self._world = world
        users = data.shards("users")
        self._unread = list(users.pieces(0, users.rows))
        self._counts = np.zeros(0, np.int64)  # the cases of each user who has been read

    def users_with(self, cases: int) -> int | None:
        """Every rank calls this. It returns None if all users together have fewer cases."""
        while self._counts.sum() < cases and self._unread:
            self._read_on()
        totals = self._counts.cumsum()
        return int(totals.searchsorted(cases)) + 1 if self._counts.sum() >= cases else None

    def _read_on(self) -> None:
        first = self._world.rank * _PIECES_IN_A_TURN
        own = []
        for table in read_pieces(self._unread[first : first + _PIECES_IN_A_TURN], HISTORY_COLUMNS):
            users = table["user"].to_numpy()
            owners = np.sort(self._targets.cases(table, self._split)["user"].to_numpy())
            own.append(owners.searchsorted(users, "right") - owners.searchsorted(users))
        del self._unread[: self._world.size * _PIECES_IN_A_TURN]
        counts = [block for theirs in self._world.gather(own) for block in theirs]
        self._counts = np.concatenate([self._counts, *counts])
