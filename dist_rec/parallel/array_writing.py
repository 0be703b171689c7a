"""The ranks write a folder of `StoredArrays` together, sharing what is unchanged with an earlier one."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import NamedTuple, TypeVar, cast

import numpy as np
from torch import Tensor

from dist_rec.core.errors import Interrupted
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.world import World
from dist_rec.storage.array_changes import (
    SMALL_BYTES,
    Changes,
    Source,
    changed_source,
    find_changes,
    joined_changes,
    most_changed_rows,
    write_changes,
    write_parts,
)
from dist_rec.storage.array_parts import STEP_BYTES, bytes_of
from dist_rec.storage.arrays import SMALL_FILE, Entry, StoredArrays, as_array, as_tensor, type_name
from dist_rec.storage.storage import Location
from dist_rec.storage.tensors import write_tensors

T = TypeVar("T")
Values = np.ndarray | Tensor


class Computed(NamedTuple):
    """Rows that are worked out a slice at a time. `read` may be asked twice, and must use no collective."""

    length: int
    read: Callable[[slice], Values]


def write_arrays(
    folder: Location,
    world: World,
    whole: Mapping[str, Values | Computed] = {},
    own: Mapping[str, Values | Computed] = {},
    blocks: Iterable[Mapping[str, Values]] = (),
    *,
    offsets: Collection[str] = (),
    earlier: StoredArrays | None = None,
    changes: Mapping[str, Changes] = {},
    kept: Iterable[str] = (),
    tolerances: Mapping[str, float | np.ndarray] = {},
) -> StoredArrays:
    """Write a folder that all ranks see, and return it opened. Every rank calls this.

    - `whole`: arrays that the first rank has whole. What the others pass is ignored.
    - `own`: this rank's rows of some arrays. The ranks' rows are joined in the order of the ranks.
    - `blocks`: the same, as a stream of any length. Each block has the next rows of one or more arrays. They
      wait in a temporary file, so no rank holds them all. A rank may have none, but some rank must name each
      array, if only with no rows. The stream may use collectives.
    - `offsets`: those of `own` and `blocks` that are given as the lengths of lists. They are stored as int64
      running sums over all ranks, after a 0.

    With `earlier`, each of those arrays is compared with its namesake there. The files of that are shared,
    and only the rows that differ or are appended are written, unless they are many. A row counts as unchanged
    if it is within the array's entry in `tolerances`, which is one number or one for each column. Comparing
    reads the earlier array through. These two ways of naming an array of `earlier` do not:

    - `changes`: rows to replace or append. Each rank may give any, and for one row the last one given wins.
    - `kept`: the names of arrays that stay as they are.

    The folder holds only the arrays that are named in one of these ways.
    """
    alone = World(world.device)
    writer = _Writer(folder, earlier, tolerances)
    with ExitStack() as spools:
        sources = {name: _source(values) for name, values in own.items()} | _spooled(blocks, spools)
        for name, like in _by_name(world, {name: source.like for name, source in sources.items()}).items():
            source = sources.get(name) or Source.of(like)
            writer.join(name, _as_offsets(source, world) if name in offsets else source, world)
    for name in _by_name(world, dict.fromkeys(changes)):
        writer.change(name, changes.get(name), world)
    stored = None
    if world.leads:
        for name, values in whole.items():
            if isinstance(values, Computed) or values.ndim:
                writer.join(name, _source(values), alone)
            else:
                writer.add_small(name, as_array(values))
        for name in kept:
            writer.keep(name)
        stored = writer.finish()
    stored = world.from_first(stored)
    assert stored is not None
    return stored


def _by_name(world: World, own: dict[str, T]) -> dict[str, T]:
    """Return what any rank has under each name, in the same order on all."""
    return {name: value for theirs in world.gather(own) for name, value in theirs.items()}


def _source(values: Values | Computed) -> Source:
    if not isinstance(values, Computed):
        values = Computed(len(values), values.__getitem__)
    read = values.read
    return Source(values.length, as_array(read(slice(0, 0))).copy(), lambda rows: as_array(read(rows)))


def _as_offsets(lengths: Source, world: World) -> Source:
    sums = lengths.read(slice(0, lengths.length)).cumsum(dtype=np.int64)
    sums += sum(world.gather(int(sums[-1:].sum()))[: world.rank])
    return Source.of(np.append(np.int64(0), sums) if world.leads else sums)


class _Spool:
    """The rows of a stream, whose place in the array is known only once every rank's has ended."""

    def __init__(self, like: np.ndarray, closing: ExitStack) -> None:
        self._file = closing.enter_context(SpooledTemporaryFile(STEP_BYTES))  # noqa: SIM115
        self.like = like[:0].copy()
        self.length = 0

    def append(self, name: str, rows: np.ndarray) -> None:
        if (rows.dtype, rows.shape[1:]) != (self.like.dtype, self.like.shape[1:]):
            raise ValueError(f"the blocks of {name} differ in their type or width")
        try:
            self._file.write(bytes_of(rows).data)
        except OSError as error:
            raise Interrupted(f"cannot write a temporary file: {error.strerror}; set TMPDIR") from error
        self.length += len(rows)

    def read(self, rows: slice) -> np.ndarray:
        found = np.empty((rows.stop - rows.start, *self.like.shape[1:]), self.like.dtype)
        self._file.seek(rows.start * found[:1].nbytes)
        self._file.readinto(bytes_of(found).data)
        return found


def _spooled(blocks: Iterable[Mapping[str, Values]], closing: ExitStack) -> dict[str, Source]:
    spools: dict[str, _Spool] = {}
    for block in blocks:
        for name, rows in zip(block, map(as_array, block.values()), strict=True):
            if name not in spools:
                spools[name] = _Spool(rows, closing)
            spools[name].append(name, rows)
    return {name: Source(spool.length, spool.like, spool.read) for name, spool in spools.items()}


class _Writer:
    """Only the first rank's entries are complete."""

    def __init__(
        self, folder: Location, earlier: StoredArrays | None, tolerances: Mapping[str, float | np.ndarray]
    ) -> None:
        self._folder = folder
        self._earlier = earlier
        self._tolerances = tolerances
        self._entries: dict[str, Entry] = {}
        self._small: dict[str, np.ndarray] = {}

    def add_small(self, name: str, array: np.ndarray) -> None:
        self._small[name] = array.copy()  # safetensors refuses arrays that share their memory
        self._entries[name] = Entry(type_name(array.dtype), array.shape)

    def join(self, name: str, source: Source, world: World, compare: bool = True) -> None:
        """Store the ranks' rows as one array."""
        own = Entry(type_name(source.like.dtype), (source.length, *source.like.shape[1:]))
        shares = world.gather(own)
        if len({(share.type_name, share.shape[1:]) for share in shares}) > 1:
            raise ValueError(f"the ranks' rows of {name} differ in their type or width")
        lengths = [share.shape[0] for share in shares]
        entry = own._replace(shape=(sum(lengths), *own.shape[1:]))
        start = sum(lengths[: world.rank])
        if entry.size <= SMALL_BYTES:
            if pieces := world.gather_on_first(source.read(slice(0, source.length))):
                self.add_small(name, np.concatenate(pieces))
            return
        if compare and self._earlier is not None and _may_patch(self._earlier.entries.get(name), entry):
            tolerance = self._tolerances.get(name)
            found = find_changes(self._earlier, name, source, start, tolerance)
            count = world.sum([np.inf if found is None else len(found.rows)])[0]
            if count <= most_changed_rows(self._earlier.entries[name]):
                if several := world.gather_on_first(cast(Changes, found)):
                    changes = joined_changes(several, self._earlier.entries[name])
                    self._entries[name] = write_changes(self._folder, self._earlier, name, changes)
                return
        parts = world.gather(write_parts(self._folder, name, source, start))
        self._entries[name] = entry._replace(parts=tuple(part for theirs in parts for part in theirs))

    def change(self, name: str, own: Changes | None, world: World) -> None:
        assert self._earlier is not None
        entry = self._earlier.entries[name]
        changes = joined_changes([theirs for theirs in world.gather(own) if theirs is not None], entry)
        if entry.parts and (changes.rows < entry.shape[0]).sum() <= most_changed_rows(entry):
            if world.leads:
                self._entries[name] = write_changes(self._folder, self._earlier, name, changes)
        else:
            rows = Partition(changes.length_after(entry), world.rank, world.size).own
            self.join(name, changed_source(self._earlier, name, changes, rows), world, compare=False)

    def keep(self, name: str) -> None:
        assert self._earlier is not None
        if self._earlier.entries[name].parts:
            self._entries[name] = self._earlier.entries[name]
        else:
            self.add_small(name, self._earlier.read(name))

    def finish(self) -> StoredArrays:
        tensors = {name: as_tensor(array) for name, array in self._small.items()}
        checksum = write_tensors(self._folder / SMALL_FILE, tensors)
        stored = StoredArrays(self._folder, dict(sorted(self._entries.items())), checksum)
        if self._earlier is not None:
            theirs = {file for entry in self._earlier.entries.values() for file in entry.files}
            self._earlier.share_files(theirs.intersection(stored.files), self._folder)
        for name in self._folder.listing().keys() - stored.files:
            if "/" not in name and name.endswith((".rows", ".patch")):  # a killed attempt left it
                (self._folder / name).delete()
        stored.write_index()
        return stored


def _may_patch(earlier: Entry | None, entry: Entry) -> bool:
    if earlier is None or not earlier.parts or earlier.shape[0] > entry.shape[0]:
        return False
    return (earlier.type_name, earlier.shape[1:]) == (entry.type_name, entry.shape[1:])
