"""What an update changes of a model's data, so that its cost can follow the new rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from dist_rec.data.views import TrainingData
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World


@dataclass(frozen=True)
class Increment:
    """Every user and item has kept their number, and no row has been erased."""

    earlier: Bundle  # the version that is updated
    before: TrainingData  # the rows that it was fitted on
    after: TrainingData
    users: np.ndarray  # in order, the numbers of all whose rows may differ between the two
    _tables: dict[tuple, pa.Table] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def has_same_entries(self) -> bool:
        """Whether the catalogue has gained only blank entries, as those of items that only new rows name."""
        if "catalogue" not in self.after.manifest:
            return True
        before = self.before.catalogue().table
        after = self.after.catalogue().table
        are_blank = all(column.null_count == len(column) for column in after.slice(len(before)).columns[1:])
        return are_blank and after.slice(0, len(before)).equals(before)

    def own_users(self, world: World) -> np.ndarray:
        return np.array_split(self.users, world.size)[world.rank]

    def rows_before(self, users: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """Return the earlier rows of the `users` table. New users are the last, and have none."""
        return self._read(self.before, users[users < self.before.sizes.all_users], columns)

    def rows_after(self, users: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return self._read(self.after, users, columns)

    def _read(self, data: TrainingData, users: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """The users lie scattered over the table, and every part of a model asks for the same ones."""
        key = data is self.after, users.tobytes(), *columns
        if key not in self._tables:
            self._tables[key] = data.users_numbered(users, columns)
        return self._tables[key]
