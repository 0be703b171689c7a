"""The rows that a table is summed from, in a few bytes each, and the blocks of items that a rank sums.

Each rank writes its own users' rows and maps those of all. A history has far more pairs than rows, so that
moves much less than sending the pairs would. And since one rank sums a whole row of the table, in the order
of the users, pruning it is exact and does not depend on the number of ranks.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from dist_rec.core.ragged import Ragged, offsets_of
from dist_rec.kernels.pair_sums import APART, Log, find_places, sum_pairs
from dist_rec.models.tafa_next.count_table import RowBlock
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.world import World
from dist_rec.storage.storage import Location

_PLACES_AT_ONCE = 2**22  # that one pass over the log finds
_BLOCK_CELLS = 2**21
_BLOCK_WORK = 2**26
# Work is measured in pairs. A place is a read from far away, and a cell is selected and written.
_PLACE_WORK = 60
_CELL_WORK = 40
_TYPES = {"items": np.int32, "weights": np.float32, "steps": np.uint8, "gaps": np.float32, "signs": np.int8}


class Logged(NamedTuple):
    """A block of a log. `columns` has some of the fields of `Log`, or others that its reader knows."""

    columns: dict[str, np.ndarray]
    pairs: np.ndarray | int  # the most cells that each row adds to

    @classmethod
    def of_groups(cls, groups: Ragged, weights: np.ndarray) -> "Logged":
        """All items of a group make pairs with one another."""
        steps = APART * groups.opens(np.zeros(len(weights), bool))
        columns = {"items": groups.values, "weights": weights, "steps": steps}
        return cls(columns, groups.lengths.repeat(groups.lengths))

    def with_sign(self, sign: int | None) -> "Logged":
        if sign is None:
            return self
        return self._replace(columns=self.columns | {"signs": np.full(len(self.columns["items"]), sign)})


class RowLog:
    def __init__(self, blocks: Iterable[Logged], items: int, world: World, folder: Location) -> None:
        """Every rank calls this with its own blocks. Nothing stays in `folder`."""
        counts = np.zeros((2, items))

        def stored() -> Iterator[dict[str, np.ndarray]]:
            yield {name: np.zeros(0, kind) for name, kind in _TYPES.items()}
            for columns, pairs in blocks:
                np.add.at(counts[0], columns["items"], 1.0)
                np.add.at(counts[1], columns["items"], np.asarray(pairs, np.float64))
                yield {
                    name: values.astype(_TYPES.get(name, values.dtype)) for name, values in columns.items()
                }

        self.arrays: Mapping[str, np.ndarray] = write_arrays(folder, world, blocks=stored()).hold()
        self.world = world
        self.places, self.pairs = world.sum(counts).astype(np.int64)  # every rank holds the arrays by then
        if world.leads:
            folder.delete()

    def pair_rows(self, strengths: np.ndarray, scales: np.ndarray, kept: int) -> Iterator[RowBlock]:
        """Yield this rank's rows of the sums of pairs. `sum_pairs` describes the arguments."""
        log = Log(*(self.arrays[name] for name in Log._fields))

        def summed(items: np.ndarray, places: Ragged) -> RowBlock:
            cells = np.empty((self.pairs[items].clip(max=kept).sum(), 2), np.int32)
            lengths = sum_pairs(log, places.values, places.offsets, strengths, scales, kept, cells)
            return RowBlock(items, Ragged.from_lengths(cells[: lengths.sum()], lengths))

        return self.rows(summed, kept)

    def rows(self, summed: Callable[[np.ndarray, Ragged], RowBlock], kept: int) -> Iterator[RowBlock]:
        """Yield what `summed` makes of blocks of this rank's items that have rows, and of their places.

        The ranks have ranges of items, in order, which take equal work.
        """
        items = np.flatnonzero(self.places)
        cells = self.pairs[items].clip(max=kept)
        work = self.pairs[items] + _PLACE_WORK * self.places[items] + _CELL_WORK * cells
        ranks = (work.cumsum() - work / 2) * self.world.size // max(1, work.sum())
        is_own = ranks == self.world.rank
        items = items[is_own]
        shares = np.maximum(cells / _BLOCK_CELLS, work / _BLOCK_WORK)[is_own]
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            for batch in _cuts(self.places[items] / _PLACES_AT_ONCE):
                own = items[batch]
                offsets = offsets_of(self.places[own[0] : own[-1] + 1])
                places = find_places(self.arrays["items"], int(own[0]), offsets)
                offsets = np.append(offsets[own - own[0]], len(places))
                blocks = [
                    (own[block], Ragged(places, offsets[block.start : block.stop + 1]))
                    for block in _cuts(shares[batch])
                ]
                for first in range(0, len(blocks), threads):
                    yield from pool.map(summed, *zip(*blocks[first : first + threads], strict=True))


def _cuts(shares: np.ndarray) -> list[slice]:
    """Cut `shares` into runs that add up to about 1."""
    starts = np.flatnonzero(np.diff(np.floor(shares.cumsum() - shares), prepend=-1))
    return [slice(*bounds) for bounds in pairwise([*starts.tolist(), len(shares)])]
