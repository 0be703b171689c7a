"""Writing one stored array: its parts, or only what differs from an earlier one."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dist_rec.storage.array_parts import (
    STEP_BYTES,
    Part,
    bytes_of,
    new_file_name,
    write_part,
)
from dist_rec.storage.arrays import Entry, Patch, StoredArrays, as_tensor
from dist_rec.storage.host_files import note_written
from dist_rec.storage.storage import Location
from dist_rec.storage.tensors import write_tensors

SMALL_BYTES = 2**17  # an array up to this size is written whole every time
_MOST_PART_BYTES = 2**30
# Each process reads the patches, and has its own copy of the pages that they touch.
# So an array's patches may take a share of its size, within these bounds, and never more than half.
_PATCH_SHARE = 1 / 16
_PATCH_BYTES = 2**26, 2**28
_MOST_MERGED_BYTES = 2**24  # of a last part that is written again with the rows that follow it


class Changes(NamedTuple):
    """New values for some rows of an array. Rows beyond its end are appended, and must leave no gap."""

    rows: np.ndarray
    values: np.ndarray

    def length_after(self, entry: Entry) -> int:
        return max(entry.shape[0], int(self.rows.max(initial=-1)) + 1)


class Source(NamedTuple):
    """Consecutive rows of an array, which `read` numbers from 0."""

    length: int
    like: np.ndarray  # it has no rows
    read: Callable[[slice], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Source":
        return cls(len(array), array[:0], array.__getitem__)

    @property
    def row_bytes(self) -> int:
        return self.like.itemsize * int(np.prod(self.like.shape[1:]))

    def slices(self, most_bytes: int, within: slice = slice(None)) -> Iterator[slice]:
        start, stop, _ = within.indices(self.length)
        step = max(1, most_bytes // self.row_bytes)
        return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def write_parts(folder: Location, name: str, source: Source, start: int) -> list[Part]:
    """Write the rows of `source`, which begin at the row `start` of the array."""
    parts = []
    for rows in source.slices(_MOST_PART_BYTES):
        size = (rows.stop - rows.start) * source.row_bytes
        blocks = map(source.read, source.slices(STEP_BYTES, rows))
        parts.append(write_part(folder, name, (start + rows.start) * source.row_bytes, size, blocks))
        if parts[-1].is_mappable:
            note_written(folder, parts[-1])
    return parts


def most_changed_rows(entry: Entry) -> int:
    """Return how many more rows may be patched. Beyond that, the array is written whole."""
    most_bytes = min(int(np.clip(_PATCH_SHARE * entry.size, *_PATCH_BYTES)), entry.size // 2)
    return max(0, most_bytes - sum(patch.size for patch in entry.patches)) // (entry.row_bytes + 8)


def find_changes(
    earlier: StoredArrays, name: str, source: Source, start: int, tolerance: float | np.ndarray | None
) -> Changes | None:
    """Compare rows that begin at `start` with the earlier ones. Return None if too many of them differ."""
    found = [Changes(np.zeros(0, np.int64), source.like)]
    room = most_changed_rows(earlier.entries[name])
    for rows in source.slices(STEP_BYTES):
        new = source.read(rows)
        old = earlier.read(name, slice(start + rows.start, start + rows.stop))
        differs = np.ones(len(new), bool)
        differs[: len(old)] = _differs(old, new[: len(old)], tolerance)
        found.append(Changes(np.flatnonzero(differs) + start + rows.start, new[differs]))
        if (room := room - len(found[-1].rows)) < 0:
            return None
    return Changes(*map(np.concatenate, zip(*found, strict=True)))


def _differs(old: np.ndarray, new: np.ndarray, tolerance: float | np.ndarray | None) -> np.ndarray:
    if not len(old):
        return np.zeros(0, bool)
    # Bits are compared, so that a NaN equals itself.
    old_bits, new_bits = (bytes_of(rows).view(f"u{rows.itemsize}") for rows in (old, new))
    differs = (old_bits != new_bits).reshape(len(old), -1).any(1)
    if tolerance is not None and (count := differs.sum()):
        is_near = np.abs(new[differs] - old[differs]) <= tolerance
        differs[differs] = ~is_near.reshape(count, -1).all(1)
    return differs


def joined_changes(several: Sequence[Changes], entry: Entry) -> Changes:
    """Return them as one, with sorted and distinct rows. The last value of a row wins."""
    rows = np.concatenate([changes.rows for changes in several]).astype(np.int64)
    values = np.concatenate([changes.values for changes in several]).astype(entry.dtype, copy=False)
    if values.shape != (len(rows), *entry.shape[1:]):
        raise ValueError(f"{len(rows)} rows of an array of {entry.shape} were given as {values.shape}")
    rows, places = np.unique(rows[::-1], return_index=True)
    joined = Changes(rows, values[::-1][places])
    if (rows < 0).any() or (rows >= entry.shape[0]).sum() != joined.length_after(entry) - entry.shape[0]:
        raise ValueError("the changed rows lie before the array, or leave a gap after it")
    return joined


def changed_source(earlier: StoredArrays, name: str, changes: Changes, within: slice) -> Source:
    """Return a range of the earlier array's rows, with the joined `changes` made."""
    like = changes.values[:0]

    def read(rows: slice) -> np.ndarray:
        start = within.start + rows.start
        stop = within.start + rows.stop
        found = np.empty((stop - start, *like.shape[1:]), like.dtype)
        old = earlier.read(name, slice(start, stop))
        found[: len(old)] = old
        among = slice(*changes.rows.searchsorted([start, stop]))
        found[changes.rows[among] - start] = changes.values[among]
        return found

    return Source(within.stop - within.start, like, read)


def write_changes(folder: Location, earlier: StoredArrays, name: str, changes: Changes) -> Entry:
    """Write a patch of the replaced rows and a part of the appended ones. The entry lists earlier files too.

    A new file takes in the last ones unless they are twice its size, so that an array has only a few.
    """
    entry = earlier.entries[name]
    parts = list(entry.parts)
    patches = list(entry.patches)
    length = changes.length_after(entry)
    if length > entry.shape[0]:
        end = length * entry.row_bytes
        while parts and parts[-1].size < min(2 * (end - parts[-1].stop), _MOST_MERGED_BYTES):
            parts.pop()
        start = parts[-1].stop // entry.row_bytes if parts else 0
        parts += write_parts(
            folder, name, changed_source(earlier, name, changes, slice(start, length)), start
        )
    if count := int(changes.rows.searchsorted(entry.shape[0])):
        patch = Changes(changes.rows[:count], changes.values[:count])
        while patches and patches[-1].size < 2 * (patch.rows.nbytes + patch.values.nbytes):
            patch = joined_changes([Changes(*earlier.read_patch(patches.pop())), patch], entry)
        file = new_file_name(name, "patch")
        checksum = write_tensors(
            folder / file, {"rows": as_tensor(patch.rows), "values": as_tensor(patch.values)}
        )
        patches.append(Patch(file, patch.rows.nbytes + patch.values.nbytes, checksum))
    return Entry(entry.type_name, (length, *entry.shape[1:]), tuple(parts), tuple(patches))
