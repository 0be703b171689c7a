"""The CNN over a pair's matrix: three blocks of convolution, batch norm, ReLU and pooling, then an MLP.

It gives the textbook network's results, rearranged for speed. Pooling comes before the ReLU, maps are
channels-last, batch norms are folded into their convolutions where their statistics are known
beforehand, and on a CPU the large maps are made a few pairs at a time so that they stay in cache.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.core.devices import without_tf32

_CHANNELS = (1, 32, 32, 16)
_TILE_CELLS = {"cpu": 8 * 96 * 96, "cuda": 2**24}


def tile_pairs(terms: int, device: torch.device) -> int:
    return max(1, _TILE_CELLS[device.type] // terms**2)


def reach(lengths: np.ndarray) -> np.ndarray:
    """How many rows of the last maps an article's words affect. Row i sees the words 8i - 7 to 8i + 14."""
    return (lengths + 6) // 8 + 1


class MatchCnn(nn.Module):
    convs: Any  # torch's ModuleList forgets its members' types
    norms: Any

    def __init__(self, terms: int, dropout: float) -> None:
        super().__init__()
        # No biases: a batch norm would take them out again.
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1, bias=False) for a, b in pairwise(_CHANNELS))
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for channels in _CHANNELS[1:])
        flat = _CHANNELS[-1] * (terms // 8) ** 2
        self.head = nn.Sequential(nn.Linear(flat, 256), nn.ReLU(), nn.Dropout(dropout), nn.Linear(256, 1))

    def forward(self, matrices: Tensor) -> Tensor:
        """Scores under the batch's own statistics, for training."""
        tiles = matrices.split(tile_pairs(matrices.shape[1], matrices.device))
        first = _fold(self.convs[0], self.norms[0], *self._first_statistics(tiles))
        maps = torch.cat([F.max_pool2d(_convolve(_as_maps(tile), *first), 2).relu() for tile in tiles])
        for conv, norm in zip(self.convs[1:], self.norms[1:], strict=True):
            maps = F.max_pool2d(norm(_convolve(maps, _channels_last(conv.weight))), 2).relu()
        return self.head(maps.flatten(1)).flatten()

    def _first_statistics(self, tiles: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The mean and variance of the first convolution's output, without making it.

        That output is linear in the 3 x 3 patches, so their mean and covariance are enough.
        """
        norm, count = self.norms[0], sum(tile.numel() for tile in tiles)
        with torch.autocast(tiles[0].device.type, enabled=False):
            sums, products = zip(*(_PatchMoments.apply(tile.float()) for tile in tiles), strict=True)
            centre = torch.stack(sums).sum(0) / count
            covariance = torch.stack(products).sum(0) / count - torch.outer(centre, centre)
            filters = self.convs[0].weight.flatten(1)
            mean, variance = filters @ centre, (filters @ covariance * filters).sum(1).clamp(min=0)
        track_statistics(norm, mean, variance, count)
        return mean, variance

    def folded(self) -> list[tuple[Tensor, Tensor]]:
        """Each block's filters and biases under the running statistics, for `features`."""
        blocks = zip(self.convs, self.norms, strict=True)
        return [_fold(conv, norm, norm.running_mean, norm.running_var) for conv, norm in blocks]

    @staticmethod
    def features(tile: Tensor, folded: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The last maps of a few pairs, for scoring. Flattened, they are the input of `head`."""
        maps = _as_maps(tile)
        with without_tf32:
            for filters, biases in folded:
                maps = _pool(_convolve(maps, filters, biases)).relu_()
        return maps


def fill_in_tiles(
    features: Tensor,
    encoded: Tensor,
    sides: np.ndarray | Tensor,
    reached: np.ndarray,
    folded: list[tuple[Tensor, Tensor]],
) -> None:
    """Write the `reached` rows and columns of each pair's last maps. `sides` number `encoded`'s rows."""
    lefts, rights = torch.as_tensor(sides)
    step = tile_pairs(encoded.shape[1], encoded.device)
    for tile in (slice(first, first + step) for first in range(0, len(features), step)):
        rows, columns = reached[:, tile].max(1).tolist()
        # One cell more, which takes the harm of the cut edge.
        matrices = encoded[lefts[tile], : 8 * rows + 8] @ encoded[rights[tile], : 8 * columns + 8].mT
        features[tile, :, :rows, :columns] = MatchCnn.features(matrices, folded)[:, :, :rows, :columns]


@torch.no_grad()
def track_statistics(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)


def _fold(conv: Any, norm: Any, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return _channels_last(conv.weight * scale[:, None, None, None]), norm.bias - mean * scale


def _channels_last(filters: Tensor) -> Tensor:
    # `contiguous(memory_format=...)` would leave the strides of a one-channel tensor as they are.
    return filters.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)


def _as_maps(matrices: Tensor) -> Tensor:
    return matrices.unsqueeze(3).permute(0, 3, 1, 2)


def _convolve(maps: Tensor, filters: Tensor, biases: Tensor | None = None) -> Tensor:
    return F.conv2d(maps, filters, biases, padding=1)


def _pool(maps: Tensor) -> Tensor:
    """2 x 2 max-pooling that, unlike torch's on a CPU, does not also work out where each maximum was."""
    if not maps.is_cpu:
        return F.max_pool2d(maps, 2)
    height, width = (size // 2 * 2 for size in maps.shape[2:])
    rows = torch.maximum(maps[:, :, 0:height:2], maps[:, :, 1:height:2])
    return torch.maximum(rows[..., 0:width:2], rows[..., 1:width:2])


class _PatchMoments(torch.autograd.Function):
    """The sum of the zero-padded 3 x 3 patches of some matrices, and the sum of their outer products."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor) -> tuple[Tensor, Tensor]:
        patches = torch.stack(_shifts(F.pad(matrices, (1, 1, 1, 1)))).flatten(1)
        ctx.save_for_backward(patches)
        ctx.shape = matrices.shape
        return patches.sum(1), patches @ patches.T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (d_sums, d_products), (pairs, terms, _) = grads, ctx.shape
        d_patches = torch.addmm(d_sums[:, None], d_products + d_products.T, ctx.saved_tensors[0])
        padded = d_patches.new_zeros(pairs, terms + 2, terms + 2)
        for shifted, d_patch in zip(_shifts(padded), d_patches, strict=True):
            shifted.add_(d_patch.view(ctx.shape))
        return padded[:, 1:-1, 1:-1]


def _shifts(padded: Tensor) -> list[Tensor]:
    terms = padded.shape[1] - 2
    return [padded[:, row : row + terms, column : column + terms] for row in range(3) for column in range(3)]
