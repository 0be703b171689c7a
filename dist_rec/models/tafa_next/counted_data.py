"""The training rows in the form that `tafa_next` counts and learns from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.interactions.recency import Timeline
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.rows import as_read
from dist_rec.parallel.world import World
from dist_rec.storage.shards import ROW_GROUP, Share, read_pieces, regrouped

Parts = dict[str, Mapping[str, np.ndarray]]  # what has been counted, by the name of its folder
_ALONE = World(torch.device("cpu"))
_LARGE_BLOCK = 2**15  # users
_LARGE_BLOCK_ROWS = 2**19


@dataclass(frozen=True)
class CountedData(TrainingData):
    """Training data whose histories are `as_read`, and of which each rank reads its own range of users.

    A rank may have no block at all. A log may be cut off, to show it as it once stood.
    """

    spec: FeatureSpec = field(kw_only=True)
    before: float | None = None  # the time of the first row that is not shown
    world: World = _ALONE
    chosen: pa.Table | None = None  # rows of the `users` table that this rank reads in place of its range

    @classmethod
    def viewing(
        cls,
        data: TrainingData,
        spec: FeatureSpec,
        before: float | None = None,
        world: World = _ALONE,
        chosen: pa.Table | None = None,
    ) -> "CountedData":
        shown = {own.name: getattr(data, own.name) for own in fields(TrainingData)}
        chosen = None if chosen is None else chosen.combine_chunks()  # it is read several times
        return cls(**shown, spec=spec, before=before, world=world, chosen=chosen)

    def histories(self, users: pa.Table) -> Histories:
        rows = Histories.from_table(users).through(self.last_split, repeats=self.spec.repeats)
        if self.before is not None:
            rows = rows.where(~(rows.times >= self.before))
        return as_read(rows, self.spec)

    def all_histories(self, *extra_columns: str) -> Iterator[Histories]:
        return map(self.histories, self._own_users(*extra_columns))

    def large_histories(self) -> Iterator[Histories]:
        """Yield `all_histories` in fewer blocks."""
        users = min(_LARGE_BLOCK, _LARGE_BLOCK_ROWS * self.sizes.all_users // self.sizes.rows)
        return map(self.histories, regrouped(self._own_users(), users))

    def _own_users(self, *extra_columns: str) -> Iterator[pa.Table]:
        if self.chosen is not None:
            return (self.chosen.slice(row, ROW_GROUP) for row in range(0, len(self.chosen), ROW_GROUP))
        columns = [*HISTORY_COLUMNS, *extra_columns]
        share = Share(self.shards("users"), columns, self.world.rank, self.world.size)
        return read_pieces(share.pieces, columns)

    def signed_histories(self) -> Iterator[tuple[int, Histories]]:
        """Yield `large_histories` as a `Change` from no rows at all would."""
        return ((1, users) for users in self.large_histories())

    @property
    def after(self) -> "CountedData":
        return self

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add an array over the ranks, in double precision."""
        return self.world.sum(values)

    def timeline(self) -> Timeline:
        return Timeline.of(self, self.world.gather)


class Change(NamedTuple):
    """This rank's share of the users whose rows an update has changed. New users are not among `before`."""

    before: CountedData
    after: CountedData

    def signed_histories(self) -> Iterator[tuple[int, Histories]]:
        """Yield the blocks to take away, with -1, and then those to add, with 1."""
        for sign, data in (-1, self.before), (1, self.after):
            for users in data.large_histories():
                yield sign, users


def coarse(sizes: np.ndarray) -> np.ndarray:
    """Round the sizes of histories to four binary digits, so that one more row seldom reweighs a long one."""
    fractions, exponents = np.frexp(sizes.astype(np.float64))
    return np.ldexp((16 * fractions).round() / 16, exponents)
