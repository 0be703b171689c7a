"""Which users it takes to hold a number of held-out cases."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.views import TrainingData
from dist_rec.parallel.world import World
from dist_rec.storage.shards import Piece, Shards, read_pieces

_PIECES_IN_A_TURN = 4  # of each rank


class Ranges(Shards):
    """Some ranges of a table's rows, one after another. It only gives pieces."""

    def __init__(self, table: Shards, ranges: Sequence[range]) -> None:
        super().__init__(table.folder, [], table.guard)
        self._table = table
        self._ranges = ranges
        self.rows = sum(map(len, ranges))

    def pieces(self, start: int, stop: int) -> list[Piece]:
        pieces: list[Piece] = []
        for rows in self._ranges:
            if wanted := rows[max(0, start) : max(0, stop)]:
                pieces += self._table.pieces(wanted.start, wanted.stop)
            start -= len(rows)
            stop -= len(rows)
        return pieces


class CaseCounts:
    """The ranks read the users in turns, each user once and only as far as anyone has asked.

    Users are in hash order, but those without a training row come last, and they score far worse. So a
    sample that `is_stratified` takes the same share of both kinds. Any other takes the first users.
    """

    def __init__(self, data: TrainingData, split: str, is_stratified: bool, world: World) -> None:
        self._targets = data.targets
        self._split = split
        self._world = world
        self._users = users = data.shards("users")
        self._bounds = np.unique([0, data.user_span if is_stratified else 0, users.rows])
        pieces = [piece for bounds in pairwise(self._bounds.tolist()) for piece in users.pieces(*bounds)]
        depths = self._depths(np.cumsum([0, *(piece.rows for piece in pieces)])[:-1])
        self._unread = sorted(zip(depths.tolist(), pieces, strict=True), key=lambda pair: pair[0])
        self._counts = np.zeros((2, 0), np.int64)  # the users who have cases, and how many

    def users_with(self, cases: int) -> Shards | None:
        """Every rank calls this. It returns None if all users together have fewer cases."""
        while True:
            users, counts = self._counts
            depths = self._depths(users)
            order = np.lexsort([users, depths])
            if self._unread:
                order = order[depths[order] < self._unread[0][0]]
            totals = counts[order].cumsum()
            if len(totals) and totals[-1] >= cases:
                break
            if not self._unread:
                return None
            self._read_on(cases - int(counts.sum()))
        chosen = users[order[: totals.searchsorted(cases) + 1]]
        ranges = [
            range(start, 1 + int(chosen[chosen < stop].max(initial=start - 1)))
            for start, stop in pairwise(self._bounds.tolist())
        ]
        return Ranges(self._users, ranges)

    def _depths(self, users: np.ndarray) -> np.ndarray:
        """Return the share of each user's kind that precedes them."""
        kinds = self._bounds.searchsorted(users, "right") - 1
        return (users - self._bounds[kinds]) / np.diff(self._bounds)[kinds]

    def _read_on(self, missing: int) -> None:
        """Take one turn, and more until they have found so many cases."""
        world = self._world
        blocks = [self._counts]
        while self._unread and (missing > 0 or len(blocks) == 1):
            pieces = [piece for _, piece in self._unread[: world.size * _PIECES_IN_A_TURN]]
            del self._unread[: len(pieces)]
            own = [self._counts[:, :0]]
            for table in read_pieces(pieces[world.rank :: world.size], HISTORY_COLUMNS):
                owners = self._targets.cases(table, self._split)["user"].to_numpy()
                own.append(np.stack(np.unique(owners, return_counts=True)))
            blocks.append(np.hstack(world.gather(np.hstack(own))))
            missing -= int(blocks[-1][1].sum())
        self._counts = np.hstack(blocks)
