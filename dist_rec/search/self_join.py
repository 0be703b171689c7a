"""The nearest neighbours of very many of a matrix's own rows. An exact search would take quadratic time.

The rows are clustered. Each joins several of the cells that are nearest to it, and looks for neighbours in
the nearest alone. So the queries of a cell share one matrix product with its members.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.parallel.row_blocks import dense_rows, shared_blocks
from dist_rec.parallel.world import World
from dist_rec.search.host_index import HostIndex

_RECALL = 0.9
_MOST_CELLS_JOINED = 32
_POINTS_PER_CELL = 32  # that k-means is given
_ROUNDS = 5
_SAMPLE_QUERIES = 256
_CELLS_AT_ONCE = 16


class Joined(NamedTuple):
    nearest: np.ndarray  # [rows, k], in which -1 is padding
    recall: float  # on a sample


def nearest_rows(vectors: np.ndarray, is_asked: np.ndarray, k: int, world: World) -> Joined:
    """Find `k` other rows with a positive product for each marked unit vector. Every rank calls this."""
    rng = np.random.default_rng(0)
    centres = world.from_first(_centres(vectors, rng) if world.leads else vectors[:0])
    index = HostIndex(centres)

    def cells_of(rows: np.ndarray, count: int) -> np.ndarray:
        return index.search(rows, count, Ragged.empty(len(rows))).items.values.reshape(-1, count)

    sample = np.sort(rng.permutation(np.flatnonzero(is_asked))[:_SAMPLE_QUERIES])
    truth, scores = HostIndex(vectors).search(vectors[sample], k, Ragged.singles(sample))
    truth = truth.where(scores > 0)
    most = min(_MOST_CELLS_JOINED, len(centres))
    is_met = cells_of(vectors[truth.values], most) == cells_of(vectors[sample], 1)[truth.owners]
    recalls = is_met.sum(0).cumsum() / len(is_met) if len(is_met) else np.ones(1)
    joins, recall = world.from_first(_least_reaching(recalls))

    cells = dense_rows(len(vectors), lambda rows: cells_of(vectors[rows], joins).astype(np.int32), world)
    entries = np.ones(cells.size, bool), cells.ravel(), np.arange(0, cells.size + 1, joins, dtype=np.int32)
    by_cell = csr_array(entries, shape=(len(vectors), len(centres))).T.tocsr()

    def search_cell(cell: int) -> tuple[np.ndarray, np.ndarray]:
        members = by_cell.indices[by_cell.indptr[cell] : by_cell.indptr[cell + 1]]
        own = np.flatnonzero((cells[members, 0] == cell) & is_asked[members])
        rows = vectors[members]
        found, products = HostIndex(rows).search(rows[own], k, Ragged.singles(own))
        listed, is_real = found.with_values(members[found.values]).where(products > 0).padded(k)
        return members[own], np.where(is_real, listed, -1).astype(np.int32)

    def search_cells(some: slice) -> list[tuple[np.ndarray, np.ndarray]]:
        return [search_cell(cell) for cell in range(some.start, some.stop)]

    nearest = np.full((len(vectors), k), -1, np.int32)
    for block in shared_blocks(len(centres), search_cells, world, _CELLS_AT_ONCE):
        for numbers, listed in block:
            nearest[numbers] = listed
    return Joined(nearest, recall)


def _least_reaching(recalls: np.ndarray) -> tuple[int, float]:
    """Return how many cells a row joins, and the recall of that."""
    place = min(int(np.searchsorted(recalls, _RECALL)), len(recalls) - 1)
    return place + 1, float(recalls[place])


def _centres(vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Run spherical k-means on a sample. FAISS has it too, but is an extra that training does without."""
    count = round(2 * len(vectors) ** 0.5)
    points = vectors[np.sort(rng.permutation(len(vectors))[: count * _POINTS_PER_CELL])]
    centres = points[rng.permutation(len(points))[:count]]
    for _ in range(_ROUNDS):
        nearest = HostIndex(centres).search(points, 1, Ragged.empty(len(points))).items.values
        entries = np.ones(len(points), np.float32), (nearest, np.arange(len(points)))
        sums = csr_array(entries, shape=(len(centres), len(points))) @ points
        centres = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)
    return centres
