"""Tables that every rank needs whole, made a block of rows at a time.

The ranks take turns at the blocks, so all must call these functions together. A large result is mapped.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
import torch
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged, offsets_of
from dist_rec.parallel.world import World
from dist_rec.storage.spilling import joined

T = TypeVar("T")
ALONE = World(torch.device("cpu"))
_BLOCK_ROWS = 2**14


def shared_blocks(
    count: int, make: Callable[[slice], T], world: World = ALONE, size: int | None = None
) -> Iterator[T]:
    """Yield what `make` returns for each range of `count` rows, in order, on every rank."""
    size = size or _BLOCK_ROWS
    if count <= size:
        yield make(slice(0, count))
        return
    blocks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    for first in range(0, len(blocks), world.size):
        turn = blocks[first : first + world.size]
        own = make(turn[world.rank]) if world.rank < len(turn) else None
        yield from cast(list[T], world.gather(own)[: len(turn)])


def dense_rows(
    count: int, make: Callable[[slice], np.ndarray], world: World = ALONE, size: int | None = None
) -> np.ndarray:
    return joined([block] for block in shared_blocks(count, make, world, size))[0]


def sparse_rows(
    count: int, make: Callable[[slice], csr_array], world: World = ALONE, size: int | None = None
) -> csr_array:
    blocks = map(narrowed, shared_blocks(count, make, world, size))
    first = next(blocks)
    if first.shape[0] == count:
        return first
    parts = ((block.data, block.indices, np.diff(block.indptr)) for block in chain([first], blocks))
    values, columns, lengths = joined(parts)
    offsets = offsets_of(lengths)
    if len(values) < 2**31:
        offsets = offsets.astype(np.int32)
    return csr_array((values, columns, offsets), shape=(count, first.shape[1]))


def narrowed(matrix: csr_array) -> csr_array:
    """Return it with indices of 32 bits. If one factor of a product has 64, SciPy copies the other's."""
    if matrix.indices.dtype == matrix.indptr.dtype == np.int32 or matrix.nnz >= 2**31:
        return matrix
    cells = matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return csr_array(cells, shape=matrix.shape)


def rows_in(table: Any, rows: slice) -> Any:
    """Return a range of a sparse matrix or a `Ragged`. All of a small one costs no copy."""
    if not isinstance(table, Ragged):
        return table if rows.stop - rows.start == table.shape[0] else table[rows]
    offsets = table.offsets[rows.start : rows.stop + 1]
    return Ragged(table.values[offsets[0] : offsets[-1]], offsets - offsets[0])
