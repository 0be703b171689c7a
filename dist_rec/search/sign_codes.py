"""Each item as 256 signs, a scale and a bias, from which its score is estimated, as in RaBitQ.

A score is the item's product with the mean query, which is its bias, and a rest. The rest is taken along the
axes on which the queries' scores vary most, turned at random so that every sign says as much as any other.

All the codes are scanned. Visiting only some clusters of them is faster on some data, but where tastes are
many and small it misses most of a user's best items.
"""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.kernels.sign_scan import BITS, WORDS, best_estimates
from dist_rec.kernels.simd import LANES
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.world import World
from dist_rec.search.ranking import Mask
from dist_rec.search.selection import NO_MASK, sorted_exclusions

T = TypeVar("T")
Pieces = Iterable[tuple[np.ndarray, Tensor]]  # this rank's share of some items: their numbers and vectors

_SAMPLED_ITEMS = 2**15
_SHRINKAGE = 0.25  # of the queries' covariance towards its diagonal, for directions that their sample lacks
_LEAST_AXIS = 1e-5  # of the first
_SCANNED_AT_ONCE = 64  # queries
_NO_ITEM = np.float32(-np.inf).view(np.int32)  # the last word of a block's unused places


class Axes(NamedTuple):
    """They take queries and items to `BITS` numbers, whose product is about the rest of the score."""

    query_mean: np.ndarray
    query_axes: np.ndarray  # [width, BITS]
    item_mean: np.ndarray
    item_axes: np.ndarray
    popularity_column: np.ndarray  # the one that `popularity=` scales in the queries, or -1

    @classmethod
    def fitted(
        cls, pieces: Pieces, count: int, queries: np.ndarray, popularity_column: int, world: World
    ) -> "Axes":
        """Every rank calls this, with its share of all `count` items and the same sample of `queries`."""
        stride = -(-count // _SAMPLED_ITEMS)
        width = queries.shape[1]
        moments = torch.zeros(width + 1, width + 1, dtype=torch.float64, device=world.device)
        for items, vectors in pieces:
            sampled = torch.from_numpy(np.flatnonzero(items % stride == 0)).to(vectors.device)
            sample = F.pad(vectors[sampled].to(world.device).double(), (0, 1), value=1.0)
            moments += sample.T @ sample
        means = (world.add_up(moments) / moments[-1, -1]).cpu().numpy()
        item_mean = means[-1, :-1]
        # Machines may round differently, and all must hold one index.
        axes = _axes(queries, means[:-1, :-1] - np.outer(item_mean, item_mean)) if world.leads else None
        query_axes, item_axes = cast(tuple[np.ndarray, np.ndarray], world.from_first(axes))
        arrays = queries.mean(0, np.float64), query_axes, item_mean, item_axes
        return cls._make([*(array.astype(np.float32) for array in arrays), np.array([popularity_column])])


def _axes(queries: np.ndarray, item_covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both sides get the same covariance, which makes an estimate's error least."""
    covariance = np.atleast_2d(np.cov(queries.T, bias=True))
    query_root = _root((1 - _SHRINKAGE) * covariance + _SHRINKAGE * np.diag(covariance.diagonal()))
    item_root = _root(item_covariance)
    left, values, right = np.linalg.svd(query_root @ item_root)
    kept = min(BITS, np.count_nonzero(values > _LEAST_AXIS * values[0]))
    left = left[:, :kept]
    right = right[:kept].T
    # The turn undoes the decomposition's choice of signs and of bases, which rounding can change.
    random = np.random.default_rng(0).normal(size=(len(left), BITS))
    before, _, after = np.linalg.svd(left.T @ random, full_matrices=False)
    turn = before @ after / np.sqrt(values[:kept, None])
    query_axes = item_root @ right @ turn
    query_axes[covariance.diagonal() == 0] = 0  # such a column is all in the biases
    return query_axes, query_root @ left @ turn


def _root(covariance: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(values.clip(min=0)) @ vectors.T


@dataclass(frozen=True)
class SignCodes:
    """They take 40 bytes an item, so every rank holds those of all items."""

    axes: Axes
    count: int
    blocks: np.ndarray  # [blocks, WORDS + 1, LANES]
    popularity: np.ndarray  # [blocks, LANES]: the items' popularity column, which only a shift reads

    @classmethod
    def of(
        cls, pieces: Pieces, count: int, axes: Axes, world: World, earlier: "SignCodes | None" = None
    ) -> "SignCodes":
        """Each rank codes its own pieces. The items that no rank has keep their `earlier` codes."""
        query_mean, item_mean, item_axes = (
            torch.tensor(array, device=world.device)
            for array in (axes.query_mean, axes.item_mean, axes.item_axes)
        )
        own = []
        for items, vectors in pieces:
            centred = vectors.to(world.device).float() - item_mean
            words = _coded(centred @ item_axes, centred @ query_mean)
            own.append(
                (items, words.cpu().numpy(), centred[:, axes.popularity_column[0]].cpu().numpy().copy())
            )
        blocks = np.zeros((-(-count // LANES), WORDS + 1, LANES), np.int32)
        blocks[:, WORDS] = _NO_ITEM
        popularity = np.zeros((len(blocks), LANES), np.float32)
        if earlier is not None:
            blocks[: len(earlier.blocks)] = earlier.blocks
            popularity[: len(earlier.blocks)] = earlier.popularity
        for items, coded, column in chain.from_iterable(world.gather(own)):
            blocks[items // LANES, :, items % LANES] = coded
            popularity.ravel()[items] = column
        return cls(axes, count, blocks, popularity)

    @classmethod
    def restored(cls, arrays: Mapping[str, np.ndarray]) -> "SignCodes":
        axes = Axes(*(arrays[name] for name in Axes._fields))
        return cls(axes, int(arrays["count"][0]), arrays["blocks"], arrays["popularity"])

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        own = {"count": np.array([self.count]), "blocks": self.blocks, "popularity": self.popularity}
        return self.axes._asdict() | own

    def turned(self, queries: np.ndarray) -> np.ndarray:
        return (queries - self.axes.query_mean).astype(np.float32, copy=False) @ self.axes.query_axes

    def shifts(self, queries: np.ndarray) -> np.ndarray:
        """Return how far each query's weight of popularity is from the usual one."""
        column = self.axes.popularity_column[0]
        if column < 0:
            return np.zeros(len(queries), np.float32)
        return (queries[:, column] - self.axes.query_mean[column]).astype(np.float32, copy=False)

    def shortlists(
        self, queries: np.ndarray, size: int, excluded: Ragged, allowed: Mask = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return [queries, size]: the eligible items with the best estimates, padded with -1, and those."""
        # The kernel checks no bounds.
        if queries.shape != (len(excluded), len(self.axes.query_mean)) or (
            allowed is not None and len(allowed) < self.count
        ):
            raise ValueError(f"the queries, exclusions or mask do not fit an index of {self.count} items")
        turned = self.turned(queries)
        shifts = self.shifts(queries)
        hidden, bounds = sorted_exclusions(excluded)
        mask = (NO_MASK if allowed is None else np.ascontiguousarray(allowed)).view()
        mask.flags.writeable = False  # or a writable mask would compile the kernel a second time
        listed = np.empty((len(queries), size), np.int32)
        estimates = np.empty(listed.shape, np.float32)

        def scan(rows: slice) -> None:
            own = bounds[rows.start : rows.stop + 1]
            best_estimates(
                self.blocks,
                self.popularity,
                turned[rows],
                shifts[rows],
                mask,
                hidden,
                own,
                listed[rows],
                estimates[rows],
            )

        in_threads(scan, len(queries))
        return listed, estimates

    def decoded(self) -> Tensor:
        """Return rows whose products with a query's `turned` numbers, its shift and 1 are the estimates."""
        rows = np.empty((self.count, BITS + 2), np.float32)
        rows[:, BITS] = self.popularity.ravel()[: self.count]
        for block in Partition(self.count).own_blocks():
            items = np.arange(block.start, block.stop)
            words = self.blocks[items // LANES, :, items % LANES]
            signs = np.unpackbits(words[:, :WORDS].copy().view(np.uint8), axis=1, bitorder="little")
            scales = (words[:, WORDS:] << 16).view(np.float32)
            rows[block, :BITS] = np.where(signs, scales, -scales)
            rows[block, BITS + 1] = (words[:, WORDS] & -(2**16)).view(np.float32)
        return torch.from_numpy(rows)


def pieces_of(vectors: Callable[[slice], Tensor], partition: Partition) -> Pieces:
    """Yield a rank's range of the items. `vectors` numbers them from 0."""
    for block in partition.own_blocks():
        yield partition.own.start + np.arange(block.start, block.stop), vectors(block)


def in_threads(work: Callable[[slice], T], queries: int) -> list[T]:
    """Call `work` for each block of queries that share one pass over the codes."""
    firsts = range(0, queries, _SCANNED_AT_ONCE)
    blocks = [slice(first, min(first + _SCANNED_AT_ONCE, queries)) for first in firsts]
    if len(blocks) < 2 or torch.get_num_threads() < 2:
        return list(map(work, blocks))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(work, blocks))


def _coded(turned: Tensor, biases: Tensor) -> Tensor:
    """The scale makes the estimate right for a query that points the item's way."""
    places = torch.arange(32, dtype=torch.int32, device=turned.device)
    signs = ((turned > 0).view(-1, WORDS, 32).int() << places).sum(2, dtype=torch.int32)
    scales = turned.square().sum(1) / turned.abs().sum(1).clamp(min=1e-30)
    return torch.cat([signs, torch.stack([scales, biases], 1).bfloat16().view(torch.int32)], 1)
