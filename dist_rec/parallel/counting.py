"""Counting over users of whom each rank has a range. No result depends on the number of ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import offsets_of
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.prepared import Prepared
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.world import World
from dist_rec.storage.array_changes import Changes
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import Piece, Share, read_pieces
from dist_rec.storage.storage import Location

_MOST_SAMPLED = 2**19
_MOST_PIECES = 256


class Amounts(NamedTuple):
    """What is added to some rows of a table of totals. A row may be named often."""

    rows: np.ndarray
    columns: np.ndarray  # [the table's columns, rows]

    def times(self, sign: int) -> "Amounts":
        return Amounts(self.rows, sign * self.columns)


def own_users(data: Prepared, world: World) -> range:
    """Return the numbers of this rank's users."""
    share = Share(data.shards("users"), HISTORY_COLUMNS, world.rank, world.size)
    return range(share.start, share.start + sum(piece.rows for piece in share.pieces))


def own_blocks(data: Prepared, world: World) -> Iterator[pa.Table]:
    """Yield this rank's rows of the `users` table, of which it may have none."""
    users = own_users(data, world)
    return read_pieces(data.shards("users").pieces(users.start, users.stop), HISTORY_COLUMNS)


def sampled_pieces(data: Prepared) -> Sequence[Piece]:
    """Return evenly spaced pieces of the `users` table, and all of a small one.

    The first pieces would be no sample, since the users who have only held-out rows come last.
    """
    pieces = data.shards("users").pieces(0, data.sizes.all_users)
    return pieces[:: 1 + len(pieces) // _MOST_PIECES]


def starts_of(count: int, world: World) -> np.ndarray:
    """Return where each rank's `count` values begin when all are joined, and then their total."""
    return offsets_of(np.array(world.gather(int(count))))


def own_offsets(lengths: np.ndarray, world: World) -> np.ndarray:
    """Return this rank's part of the offsets of all ranks' lists."""
    offsets = offsets_of(lengths)
    offsets += starts_of(offsets[-1], world)[world.rank]
    return offsets if world.leads else offsets[1:]


def sampled(world: World, *columns: np.ndarray) -> tuple[int, list[np.ndarray]]:
    """Return a step, and every step-th value of the ranks' joined columns. The step is 1 if they are few."""
    starts = starts_of(len(columns[0]), world)
    step = 1 + int(starts[-1]) // _MOST_SAMPLED
    own = [column[-starts[world.rank] % step :: step] for column in columns]
    return step, [np.concatenate(parts) for parts in zip(*world.gather(own), strict=True)]


def summed(blocks: Iterable[Amounts], shape: tuple[int, int], world: World) -> np.ndarray:
    """Return a table of that shape with the totals of all ranks' blocks."""
    totals = np.zeros(shape[::-1])
    for rows, columns in blocks:
        rows = rows.astype(np.intp)  # `add.at` is only fast if it converts nothing
        for total, column in zip(totals, columns, strict=True):
            np.add.at(total, rows, column.astype(np.float64))
    return np.stack([world.sum(total).astype(np.float32) for total in totals], axis=1)


def added(stored: np.ndarray, blocks: Iterable[Amounts], length: int, world: World) -> Changes:
    """Return the rows of a table that all ranks' blocks change, or that it needs to reach `length`.

    Only the first rank gets any. No total falls below 0, as rounding could make it.
    """
    nothing = Amounts(np.zeros(0, np.int64), np.zeros((stored.shape[1], 0)))
    rows, columns = _merged([nothing, *world.gather_on_first(_merged([nothing, *blocks]))])
    new = np.arange(len(stored), length if world.leads else 0)
    changed = np.union1d(rows, new)
    is_new = changed >= len(stored)
    before = np.zeros((len(changed), stored.shape[1]), stored.dtype)
    before[~is_new] = stored[changed[~is_new]]
    after = before.astype(np.float64)
    after[changed.searchsorted(rows)] += columns.T
    after = after.clip(min=0).astype(stored.dtype)
    differs = is_new | (after != before).any(1)
    return Changes(changed[differs], after[differs])


def appended(stored: np.ndarray, values: np.ndarray) -> Changes:
    return Changes(np.arange(len(stored), len(stored) + len(values)), values)


def write_changed(
    folder: Location,
    world: World,
    earlier: StoredArrays,
    whole: Mapping[str, np.ndarray],
    changes: Mapping[str, Changes],
) -> StoredArrays:
    """Write `earlier` anew with the first rank's `whole` arrays and `changes`. The other arrays stay."""
    changes = {name: one for name, one in changes.items() if len(one.rows) and world.leads}
    kept = [name for name in earlier if name not in whole and name not in changes]
    return write_arrays(folder, world, whole, earlier=earlier, changes=changes, kept=kept)


def _merged(blocks: list[Amounts]) -> Amounts:
    rows, places = np.unique(np.concatenate([block.rows for block in blocks]), return_inverse=True)
    columns = np.concatenate([block.columns for block in blocks], axis=1)
    return Amounts(rows, np.array([np.bincount(places, column, len(rows)) for column in columns]))
