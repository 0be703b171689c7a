"""The CNN's three blocks through the kernels of `kernels/cnn.py`, for training and for scoring.

A block pools its outputs before their batch norm, which is the same if that keeps their order. So the sign of
the norm's scale moves into the filters.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray as Array
from torch import Tensor

from dist_rec.core.ragged import offsets_of
from dist_rec.kernels import cnn as kernels
from dist_rec.kernels.cnn import PATCH, PLANE, WIDE
from dist_rec.kernels.lanes import in_lanes
from dist_rec.kernels.tile_math import aligned, aligned_copy, aligned_zeros, as_array
from dist_rec.models.polar.cnn import MatchCnn, track_statistics

T = TypeVar("T")

_SCORED_CELLS = 64 * 96 * 96  # of the matrices whose maps stay in the last cache
# A 3 x 3 filter times the first is its four places in a patch, and times the second its Winograd transform.
_PLACES = torch.stack(
    [F.pad(torch.eye(9).view(9, 3, 3), (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)], 1
).flatten(1)
_WINOGRAD = torch.kron(*[torch.tensor([[1, 0.5, 0.5, 0], [0, 0.5, -0.5, 0], [0, 0.5, 0.5, 1]])] * 2)


class _Kept:
    """The cells of the pairs' pooled maps that are worked out.

    Past the words of its article a matrix is zero, so the further rows of a map are all alike, but for the
    last, which meets the border. One of them is kept for all. The same goes for the columns.
    """

    def __init__(self, varied: Array, size: int) -> None:
        """The input has `size` rows. Of each pair, words affect the first `varied` rows and columns."""
        self.size = size // 2
        self.varied = varied // 2 + 1
        self.counts = np.minimum(self.varied + 2, self.size)
        self.widths = self.counts[1]
        self.starts = offsets_of(self.counts.prod(0))

    def places(self, lines: Array) -> tuple[Array, Array]:
        """Return what the given rows, and columns, of each whole map add to a kept cell's number."""
        counts = self.counts[..., None]
        rows, columns = np.where(lines == self.size - 1, counts - 1, np.minimum(lines, counts - 2))
        return self.starts[:-1, None] + rows * counts[1], columns

    def of_whole_maps(self) -> Array:
        """Return the kept cell that stands for each cell."""
        rows, columns = self.places(np.arange(self.size))
        return (rows[:, :, None] + columns[:, None]).ravel()

    def cells(self, below: "_Kept") -> kernels.Cells:
        counts = self.counts[..., None]
        lines = np.arange(-1, 2 * self.size + 1)
        lines = lines + 2 * (self.size - counts) * (lines >= 2 * counts - 2)  # the last row's inputs
        is_inside = (lines >= 0) & (lines < below.size)
        rows, columns = np.where(is_inside, below.places(lines), kernels.OUTSIDE)
        owners = np.repeat(np.arange(len(self.widths)), np.diff(self.starts))
        repeats = np.bincount(self.of_whole_maps()).astype(np.float32)
        return kernels.Cells(self.starts, self.widths, owners, repeats, rows, columns)

    def in_lanes(self, work: Callable[[int, int], T]) -> list[T]:
        """Call `work(first, end)` for ranges of the pairs with about as many cells."""
        lanes = min(torch.get_num_threads(), len(self.widths))
        bounds = self.starts.searchsorted(np.arange(lanes + 1) * self.starts[-1] // lanes).tolist()
        return in_lanes(lambda lane: work(bounds[lane], bounds[lane + 1]), lanes)


def training_features(cnn: MatchCnn, matrices: Tensor, lengths: Array) -> Tensor:
    """The input of `head` under the batch's own statistics. `lengths` are the articles', as [side, pair].

    The matrices' size must be a multiple of 8, as no pooling may leave out a cell that a batch norm counts.
    """
    signs = [torch.where(norm.weight < 0, -1.0, 1.0) for norm in cnn.norms]

    def affine(block: int, moments: Tensor) -> Tensor:
        norm = cnn.norms[block]
        count = matrices.numel() // 4**block
        mean, square = moments / count
        variance = (square - mean.square()).clamp(min=0)
        track_statistics(norm, mean * signs[block], variance, count)
        scales = norm.weight * signs[block] * torch.rsqrt(variance + norm.eps)
        return torch.stack([scales, norm.bias - mean * scales])

    filters = [conv.weight * sign.view(-1, 1, 1, 1) for conv, sign in zip(cnn.convs, signs, strict=True)]
    return _features(matrices, lengths, _transformed(filters), affine, trains=True)


def scoring_features(
    encoded: Tensor, sides: Array, lengths: Array, folded: list[tuple[Tensor, Tensor]]
) -> Tensor:
    """The input of `head` for the pairs of `encoded`'s rows that `sides` names."""
    filters = _transformed([one for one, _ in folded])
    affines = [torch.stack([torch.ones_like(biases), biases]) for _, biases in folded]
    step = max(torch.get_num_threads(), _SCORED_CELLS // encoded.shape[1] ** 2)
    features = []
    for first in range(0, sides.shape[1], step):
        pairs = slice(first, first + step)
        left, right = (encoded.index_select(0, side) for side in torch.from_numpy(sides[:, pairs]))
        features.append(
            _features(left @ right.mT, lengths[:, pairs], filters, lambda n, _: affines[n], trains=False)
        )
    return torch.cat(features)


def _transformed(filters: list[Tensor]) -> list[Tensor]:
    """The first as [channel x output, place in a patch], the others as [product, input channel, channel]."""
    first, *others = (one.flatten(2) for one in filters)
    return [(first @ _PLACES).view(-1, PATCH), *((one @ _WINOGRAD).permute(2, 1, 0) for one in others)]


def _features(
    matrices: Tensor,
    lengths: Array,
    filters: list[Tensor],
    affine_of: Callable[[int, Tensor], Tensor],
    trains: bool,
) -> Tensor:
    """`affine_of` gives a block's scales and shifts, from the sums of its outputs and of their squares."""
    kept = _Kept(lengths, matrices.shape[1])
    maps, of_patches = _FirstBlock.apply(kept, trains, F.pad(matrices, (1, 1, 1, 1)), filters[0])
    # The outputs are linear in the patches, so their moments follow from the patches'.
    products = filters[0] @ of_patches.T
    moments = torch.stack([products[:, PATCH], (products[:, :PATCH] * filters[0]).sum(1)])
    affine = affine_of(0, moments.view(2, WIDE, 4).sum(2))
    for block in 1, 2:
        below = kept
        kept = _Kept(below.varied, below.size)
        maps, moments = _Block.apply(kept, below, trains, maps, affine, filters[block])
        affine = affine_of(block, moments)
    maps = torch.addcmul(affine[1], maps, affine[0]).relu()
    whole = maps.index_select(0, torch.from_numpy(kept.of_whole_maps()))
    return whole.unflatten(0, (len(matrices), -1)).mT.flatten(1)


class _FirstBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: _Kept, trains: bool, *given: Tensor) -> tuple[Tensor, Tensor]:
        matrices, filters = map(as_array, given)
        taps = aligned_copy(filters[::4].T)
        pooled = aligned(kept.starts[-1], WIDE)
        chosen = np.empty((len(pooled) if trains else 0, WIDE), np.int8)
        moments = aligned_zeros(len(matrices) if trains else 0, PATCH + 1, PATCH)

        def run(first: int, end: int) -> None:
            inputs = kept.starts, kept.widths, matrices, taps
            kernels.first_block(first, end, *inputs, pooled, chosen, moments, aligned(kept.size, PATCH))

        kept.in_lanes(run)
        ctx.arrays = (kept, matrices, aligned_copy(filters), chosen)
        return torch.from_numpy(pooled), torch.from_numpy(moments).sum(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept, matrices, filters, chosen = ctx.arrays
        d_pooled, d_moments = map(as_array, grads)
        d_moments = np.vstack([d_moments[:PATCH] + d_moments[:PATCH].T, d_moments[PATCH]])
        d_matrices = aligned(*matrices.shape)

        def run(first: int, end: int) -> Array:
            d_matrices[first:end] = 0
            d_filters = aligned_zeros(*filters.shape)
            inputs = kept.starts, kept.widths, matrices, filters, chosen, d_pooled, d_moments
            scratch = aligned(2, kept.size, PATCH)
            kernels.first_block_backward(first, end, *inputs, d_matrices, d_filters, *scratch)
            return d_filters

        d_filters = np.sum(kept.in_lanes(run), 0)
        return None, None, torch.from_numpy(d_matrices), torch.from_numpy(d_filters)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: _Kept, below: _Kept, trains: bool, *given: Tensor) -> tuple[Tensor, Tensor]:
        maps, affine, filters = map(as_array, given)
        channels = filters.shape[2]
        cells = kept.cells(below)
        pooled = aligned(kept.starts[-1], channels)
        outputs = aligned(len(pooled) if trains else 0, 4 * channels)
        moments = aligned_zeros(len(kept.widths), 2 * channels)

        def run(first: int, end: int) -> None:
            lines = aligned(2 * kept.size + 2, 4 * WIDE)
            planes = aligned(PATCH * PLANE, WIDE), aligned(PATCH * PLANE, channels)
            kernels.block(first, end, cells, maps, affine, filters, pooled, outputs, moments, lines, *planes)

        kept.in_lanes(run)
        ctx.save_for_backward(*given)
        ctx.arrays = (kept, below, cells, outputs)
        return torch.from_numpy(pooled), torch.from_numpy(moments).sum(0).view(2, channels)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        maps, affine, filters = ctx.saved_tensors
        kept, below, cells, outputs = ctx.arrays
        given = cells, *map(as_array, (maps, affine, filters.mT)), outputs, *map(as_array, grads)
        d_maps = aligned(*maps.shape)
        d_affine = aligned_zeros(len(kept.widths), 2 * WIDE)

        def run(first: int, end: int) -> Array:
            d_maps[below.starts[first] : below.starts[end]] = 0
            d_filters = aligned_zeros(*filters.shape)
            lines = aligned_zeros(2, 2 * kept.size + 2, 4 * WIDE)
            planes = aligned(PATCH * PLANE, WIDE), aligned(PATCH * PLANE, filters.shape[2])
            kernels.block_backward(first, end, *given, d_maps, d_affine, d_filters, *lines, *planes)
            return d_filters

        d_filters = np.sum(kept.in_lanes(run), 0)
        gradients = d_maps, d_affine.sum(0).reshape(2, WIDE), d_filters
        return None, None, None, *map(torch.from_numpy, gradients)
