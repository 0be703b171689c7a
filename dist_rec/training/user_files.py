"""Writing a saved model's `users/`: all its users, or only those whom an update has changed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_rec.data.id_index import KEY_BITS, flat_ids, id_keys
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.interactions.user_summary import UserSummary
from dist_rec.data.known_ids import case_signs
from dist_rec.models.item_scoring import ItemModel
from dist_rec.models.saved_users import TEXT_SUM, VECTOR, row_arrays
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.world import World
from dist_rec.storage.array_changes import Changes
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location
from dist_rec.training.increment import Increment

Arrays = dict[str, np.ndarray]

MOST_SUPERSEDED = 0.5  # stored rows that no user has any more, as a share of those that one has
# Every rank holds all that is appended, so a larger change is written as a stream, with all other users.
_MOST_APPENDED_USERS = 2**18
_MOST_APPENDED_ROWS = 2**21


@dataclass(frozen=True)
class UserWriter:
    """Every rank calls its methods."""

    folder: Location
    model: ItemModel
    world: World
    last_splits: list[str]  # that the model's queries may read up to
    fitted_through: str

    def write(self, blocks: Iterable[tuple[pa.Table, Arrays]]) -> None:
        """`blocks` are this rank's users in order, with any stored vectors for each last split."""
        write_arrays(self.folder, self.world, blocks=self._arrays(blocks), offsets=["offsets", "id_offsets"])

    def _arrays(self, blocks: Iterable[tuple[pa.Table, Arrays]]) -> Iterator[Arrays]:
        summary = UserSummary.empty(self.model.sizes.items)
        keys = [np.zeros(0, np.int64)]
        cases = np.zeros(2, bool)
        for table, vectors in blocks:
            if len(table):
                summary.count(users := Histories.from_table(table), self.fitted_through)
                keys.append(id_keys(table["user_id"], int(users.numbers[0])))
                cases |= case_signs(table["user_id"], of_users=True)
                yield self._lists(users, table["user_id"]) | {"places": users.numbers.astype(np.int32)}
                yield {f"{VECTOR}.{split}": rows for split, rows in vectors.items()} or self._text_sums(users)
        yield {"id_keys": self._own_range(np.sort(np.concatenate(keys))), "id_added_keys": keys[0]}
        whole = self._whole(summary, cases)
        if self.world.leads:
            yield whole

    def _lists(self, users: Histories, ids: pa.ChunkedArray) -> Arrays:
        """The offsets are given as lengths."""
        content, offsets = flat_ids(ids)
        lists = {"offsets": users.items.lengths, "id_bytes": content, "id_offsets": np.diff(offsets)}
        return row_arrays(users) | lists

    def _text_sums(self, users: Histories) -> Arrays:
        if not self.model.reads_text:
            return {}
        read = {split: self.model.rows_read(users, split) for split in self.last_splits}
        return {f"{TEXT_SUM}.{split}": self.model.text_sums(rows) for split, rows in read.items()}

    def _own_range(self, keys: np.ndarray) -> np.ndarray:
        """Exchange the ranks' sorted keys, so that each has one range of them all."""
        world = self.world
        bounds = [(rank << KEY_BITS) // world.size for rank in range(1, world.size)]
        for rank, piece in enumerate(np.split(keys, keys.searchsorted(np.array(bounds, np.int64)))):
            pieces = world.gather(piece)
            if rank == world.rank:
                own = np.sort(np.concatenate(pieces))
        return own

    def _whole(self, summary: UserSummary, cases: np.ndarray) -> Arrays:
        """Return, on the first rank, the arrays that tell of all ranks' users together."""
        total = UserSummary.empty(self.model.sizes.items)
        for theirs in self.world.gather_on_first(summary):
            total.add(theirs)
        signs = self.world.sum(cases.astype(float)) > 0
        return vars(total) | {"id_cases": signs, "text_space": np.array([self.model.text_space])}

    def append(self, increment: Increment) -> bool:
        """Write the changed users, and share the rest. Return False, with nothing written, if that is unfit.

        A changed user gets a new list of rows, and `places` then points to it.
        """
        if not increment.earlier.has_stored("users") or len(increment.users) > _MOST_APPENDED_USERS:
            return False
        world = self.world
        earlier = increment.earlier.stored("users")
        own = increment.own_users(world)
        table = increment.rows_after(own, self.model.user_columns)
        users = Histories.from_table(table)
        sums = self._text_sums(users)
        summary = UserSummary.empty(self.model.sizes.items)
        summary.count(users, self.fitted_through)
        summary.count(
            Histories.from_table(increment.rows_before(own, HISTORY_COLUMNS)), self.fitted_through, -1
        )
        appended, added = world.sum([len(users.liked), summary.all_rows[0]])
        in_use = earlier.read("all_rows")[0] + added
        if (
            appended > _MOST_APPENDED_ROWS
            or _length(earlier, "items") + appended > (1 + MOST_SUPERSEDED) * in_use
            or world.any(earlier.read("text_space")[0] != self.model.text_space)
        ):
            return False

        is_new = own >= _length(earlier, "places")
        new_ids = table["user_id"].filter(is_new)
        lists = self._lists(users, new_ids)
        for name, values in ("offsets", "items"), ("id_offsets", "id_bytes"):
            lists[name] = self._start(earlier, values, len(lists[values])) + lists[name].cumsum()
        changes = {
            name: Changes(self._start(earlier, name, len(values)) + np.arange(len(values)), values)
            for name, values in lists.items()
        }
        changes["places"] = Changes(own, changes["offsets"].rows - 1)
        changes |= {name: Changes(own, values) for name, values in sums.items()}

        keys = world.gather(id_keys(new_ids, int(own[is_new][0]) if is_new.any() else 0))
        if world.leads:
            summary.add(UserSummary.of({name: earlier.read(name) for name in vars(summary)}))
        whole = self._whole(summary, case_signs(new_ids, of_users=True) | earlier.read("id_cases"))
        whole["id_added_keys"] = np.sort(np.concatenate([earlier.read("id_added_keys"), *keys]))
        write_arrays(self.folder, world, whole, earlier=earlier, changes=changes, kept=["id_keys"])
        return True

    def _start(self, earlier: StoredArrays, name: str, appended: int) -> int:
        """Return where this rank's rows of an array begin, after the earlier ones and the lower ranks'."""
        return _length(earlier, name) + sum(self.world.gather(appended)[: self.world.rank])


def _length(arrays: StoredArrays, name: str) -> int:
    return arrays.entries[name].shape[0]
