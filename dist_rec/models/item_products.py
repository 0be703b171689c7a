"""Item-item products, cut to each item's strongest neighbours."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.core.sparse import strongest

_BLOCK_ROWS = 1024
_LONG_HISTORY = 1500  # items; a user adds the square of their history to the product


def strongest_products(left: csr_array, right: csr_array, count: int) -> csr_array:
    """`left @ right` without its diagonal, cut to each row's `count` largest a block at a time.

    `left` is items x users, `right` is users x items, and neither has a negative entry. The pairs within
    a long history, such as a bot's, are never all formed: the items that share the same long histories
    get the same sum from them, up to a factor, so only that sum's largest entries can be new neighbours.
    """
    is_long = np.diff(right.indptr) > max(_LONG_HISTORY, count)
    long_left, long_right = left[:, np.flatnonzero(is_long)], right[np.flatnonzero(is_long)]
    if is_long.any():
        left, right = left[:, np.flatnonzero(~is_long)], right[np.flatnonzero(~is_long)]
    blocks, block_rows = [], []
    for rows, factors, shared in _groups(long_left, long_right):
        candidates = _largest(shared, count + 1)  # one may be the row's own item
        for start in range(0, len(rows), _BLOCK_ROWS):
            part = slice(start, start + _BLOCK_ROWS)
            block = left[rows[part]] @ right
            if len(candidates):
                block = _with_shared_sum(block, factors[part], shared, candidates)
            block.data[block.indices == np.repeat(rows[part], np.diff(block.indptr))] = 0
            block.eliminate_zeros()
            blocks.append(strongest(block, count))
            block_rows.append(rows[part])
    products = vstack(blocks, format="csr")
    return products[np.argsort(np.concatenate(block_rows))] if is_long.any() else products


def _groups(left: csr_array, right: csr_array) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rows, factors and a dense vector, such that those rows of `left @ right` are the vector's multiples."""
    left.eliminate_zeros()
    left.sort_indices()
    lengths = np.diff(left.indptr)
    yield np.flatnonzero(lengths == 0), np.zeros(0), np.zeros(0)
    alike = defaultdict(list)
    for row in np.flatnonzero(lengths):
        cells = slice(left.indptr[row], left.indptr[row + 1])
        proportions = left.data[cells] / left.data[cells.start]
        alike[left.indices[cells].tobytes(), proportions.tobytes()].append(row)
    for (users, weights), rows in alike.items():
        shared = np.frombuffer(weights, left.dtype) @ right[np.frombuffer(users, left.indices.dtype)]
        yield np.array(rows), left.data[left.indptr[rows]], shared


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the largest positive values, in order of place. Of equal ones, the first are taken."""
    if np.count_nonzero(values) <= count:
        return np.flatnonzero(values)
    least = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > least)
    return np.union1d(above, np.flatnonzero(values == least)[: count - len(above)])


def _with_shared_sum(
    block: csr_array, factors: np.ndarray, shared: np.ndarray, candidates: np.ndarray
) -> csr_array:
    """`block + outer(factors, shared)`, at the block's own entries and in the columns `candidates`."""
    elsewhere = shared.copy()
    elsewhere[candidates] = 0
    block.data += np.repeat(factors, np.diff(block.indptr)) * elsewhere[block.indices]
    cells = (
        np.outer(factors, shared[candidates]).ravel(),
        np.tile(candidates, len(factors)),
        np.arange(len(factors) + 1) * len(candidates),
    )
    return block + csr_array(cells, shape=block.shape)
