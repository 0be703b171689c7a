"""The approximate index of a large catalogue: building it on the ranks, measuring its recall, saving it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.items import DEPTH
from dist_rec.models.base import finite
from dist_rec.models.item_scoring import VectorModel
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.world import World
from dist_rec.recommend.user_store import Retriever, UserStore
from dist_rec.search.calibration import BEST_TARGET, Calibration
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.search.sharded_shortlists import ShardedShortlists
from dist_rec.search.shortlist_index import INDEX_FOLDER, stored_arrays
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import Share
from dist_rec.storage.storage import Location
from dist_rec.training.increment import Increment

_AXES_USERS = 2048
_MEASURED_USERS = 512
# For each million items, the length of the shortlists that the blend and the re-ranker are fitted on.
_UNMEASURED_LENGTH = 1024
_MOST_GROWTH = 1.25  # of the catalogue, before the index is built and measured again
_PROBED_RANGES = 16
_PROBED_ROWS = 16
_NEXT_SPLIT = {"train": "valid", "valid": "test"}


class IndexedTask(Protocol):
    """What the index needs of a `VectorTask`."""

    model: VectorModel
    data: TrainingData
    world: World
    increment: Increment | None

    @property
    def scored_at_once(self) -> int: ...
    @property
    def search_depth(self) -> int: ...
    def own_items(self) -> tuple[Callable[[slice], Tensor], Partition]: ...
    def first_users(self, most: int | None) -> Share: ...
    def blocks(self, tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]: ...
    def encoder(self, users: pa.Table, last_split: str) -> Callable[[], Tensor]: ...
    def retriever(self, index: ShardedIndex) -> Retriever: ...


class ItemIndex:
    """Every rank calls every method. Only rows that the model is fitted on shape or measure the index."""

    def __init__(self, task: IndexedTask) -> None:
        self._task = task
        layout = task.model.vector_layout(task.model.config, task.model.sizes)
        self._popularity_column = layout.columns("popularity").start if "popularity" in layout.widths else -1
        self._built: tuple[Tensor, ShardedShortlists] | None = None

    def forget(self) -> None:
        self._built = None

    def current(self) -> ShardedShortlists:
        """Return the index of the model's present weights, which is built again only if they have changed."""
        vectors, partition = self._task.own_items()
        starts = (
            np.linspace(0, max(0, partition.own_count - _PROBED_ROWS), _PROBED_RANGES).astype(int).tolist()
        )
        probe = torch.cat(
            [vectors(slice(start, min(start + _PROBED_ROWS, partition.own_count))) for start in starts]
        )
        if self._task.world.any(self._built is None or not torch.equal(self._built[0], probe)):
            self._built = None  # so that two are never held
            self._built = probe, self._build(vectors, partition)
        assert self._built
        return self._built[1]

    def _build(self, vectors: Callable[[slice], Tensor], partition: Partition) -> ShardedShortlists:
        from dist_rec.search.sign_codes import Axes, SignCodes, pieces_of  # it loads Numba

        world = self._task.world
        own_queries = [users.vectors for users in self._users(_MEASURED_USERS + _AXES_USERS)]
        queries = np.concatenate([block for theirs in world.gather(own_queries) for block in theirs])
        # Axes suit the queries that they were fitted on better than any others, so those cannot measure them.
        queries = queries[min(_MEASURED_USERS, len(queries) // 2) :]
        held = torch.empty(partition.own_count, queries.shape[1], dtype=torch.bfloat16, device=world.device)
        for block in partition.own_blocks():
            held[block] = finite(vectors(block))
        # Ranks that all hold the whole table share the work of coding it.
        share = Partition(partition.rows, world.rank, world.size)
        coded = (held if partition == share else held[share.own]).__getitem__
        axes = Axes.fitted(pieces_of(coded, share), share.rows, queries, self._popularity_column, world)
        codes = SignCodes.of(pieces_of(coded, share), share.rows, axes, world)
        return ShardedShortlists(codes, held, partition, _UNMEASURED_LENGTH * -(-share.rows // 2**20))

    def _users(self, count: int, with_popularity: bool = True) -> Iterator[UserStore]:
        task = self._task
        last_split = task.data.last_split
        for table in task.blocks(task.first_users(count).in_order(), task.scored_at_once):
            vectors = finite(task.encoder(table, last_split)()).cpu().numpy()
            if not with_popularity:
                vectors[:, self._popularity_column] = 0
            yield UserStore.of(table, last_split, _NEXT_SPLIT.get(last_split), vectors)

    def calibration(self, target: float, with_popularity: bool = True) -> Calibration:
        """Measure the recall of the lists that are served, after any second stage."""
        task = self._task
        index = self.current()
        blocks = []
        count = min(_MEASURED_USERS, task.data.shards("users").rows // 2)
        for users in self._users(count, with_popularity):
            rows = np.flatnonzero(users.seen.lengths)
            blocks.append((users, rows, users.hidden(task.data.targets.seen, task.data.targets).take(rows)))

        def lists(length: int) -> Ragged:
            retriever = task.retriever(index.with_length(length))
            found = [retriever(users, rows, DEPTH, hidden, None).items for users, rows, hidden in blocks]
            return Ragged.joined([Ragged.empty(0), *found])

        return Calibration.measured(lists, task.search_depth, index.codes.count, target, task.world)

    def save(self, draft: Location) -> None:
        task = self._task
        earlier = task.increment and task.increment.earlier
        if earlier and earlier.has_stored(INDEX_FOLDER) and _suits(earlier.stored(INDEX_FOLDER), task.model):
            _save_changes(draft, earlier.stored(INDEX_FOLDER), earlier.stored("items"), task.world)
            return
        usual = self.calibration(BEST_TARGET)
        without = (
            self.calibration(BEST_TARGET, with_popularity=False) if self._popularity_column >= 0 else usual
        )
        arrays = stored_arrays(self.current().codes, DEPTH, task.search_depth, usual, without)
        self.forget()
        write_arrays(draft / INDEX_FOLDER, task.world, arrays)


def _measured_count(index: StoredArrays) -> int:
    """Return the items that the index had when it was measured. Only one that has been updated says that."""
    return int(index["measured_count" if "measured_count" in index else "count"][0])


def _suits(index: StoredArrays, model: VectorModel) -> bool:
    """A catalogue can grow without any row, and the more items it has, the less a shortlist finds."""
    return model.sizes.items <= _MOST_GROWTH * _measured_count(index)


def _save_changes(draft: Location, index: StoredArrays, earlier_items: StoredArrays, world: World) -> None:
    """Code the vectors that the update has written, on the earlier axes. The measured recalls stand."""
    from dist_rec.search.sign_codes import SignCodes  # it loads Numba

    items = StoredArrays.open(draft / "items")
    earlier = SignCodes.restored(index)
    pieces = _written_vectors(items, set(earlier_items.entries["vectors"].files), world)
    codes = SignCodes.of(pieces, items.entries["vectors"].shape[0], earlier.axes, world, earlier)
    changed = {name: codes.arrays[name] for name in ("count", "blocks", "popularity")}
    changed["measured_count"] = np.array([_measured_count(index)])
    write_arrays(draft / INDEX_FOLDER, world, changed, earlier=index, kept=sorted(index.keys() - changed))


def _written_vectors(
    items: StoredArrays, earlier_files: set[str], world: World
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield this rank's share of the rows of the files that are new."""
    entry = items.entries["vectors"]
    shared = list(takewhile(lambda part: part.file in earlier_files, entry.parts))
    first = shared[-1].stop // entry.row_bytes if shared else 0
    share = Partition(entry.shape[0] - first, world.rank, world.size)
    for block in share.own_blocks():
        start = first + share.own.start + block.start
        stop = first + share.own.start + block.stop
        yield np.arange(start, stop), torch.from_numpy(items.read("vectors", slice(start, stop)))
    for patch in entry.patches:
        if patch.file not in earlier_files:
            rows, values = items.read_patch(patch)
            own = Partition(len(rows), world.rank, world.size).own
            yield rows[own], torch.tensor(values[own])
