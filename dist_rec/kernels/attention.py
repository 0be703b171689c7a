"""Additive attention and its gradient for a CPU, compiled by Numba.

The gradient takes one pass over the cells, a tile at a time, where autograd makes ten arrays of their size.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from numpy import ndarray as Array
from torch import Tensor

from dist_rec.core.packing import Packed
from dist_rec.kernels.compiled import njit, parallel_lanes
from dist_rec.kernels.simd import LANES, load, store, total, zeros
from dist_rec.kernels.tile_math import KERNEL, PARALLEL, TILE, aligned, as_array, multiply, tanh


def attended(states: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, layout: Packed) -> Tensor:
    """Each sequence's states, summed with the weights softmax(w2 tanh(W1 x + b1))."""
    dim = states.shape[1]
    if padding := -dim % LANES:
        states, b1, w2 = (F.pad(part, (0, padding)) for part in (states, b1, w2))
        w1 = F.pad(w1, (0, padding, 0, padding))
    return _Attention.apply(states, w1, torch.stack([b1, w2]), layout)[:, :dim]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, w1: Tensor, vectors: Tensor, layout: Packed) -> Tensor:
        """`vectors` are b1 and w2."""
        hidden, scores = aligned(*states.shape), aligned(len(states))
        _score(*map(as_array, (states, w1.T, vectors)), hidden, scores, parallel_lanes())
        weights, cells = layout.softmax(torch.from_numpy(scores)), layout.by_sequence
        pooled = F.embedding_bag(
            cells, states.detach(), layout.starts, mode="sum", per_sample_weights=weights[cells]
        )
        ctx.save_for_backward(states, w1, vectors, weights, layout.columns, pooled)
        ctx.hidden = hidden
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Overwrites `hidden`, so it can run only once."""
        (*saved, pooled), lanes, dim = ctx.saved_tensors, parallel_lanes(), grads[0].shape[1]
        arrays = map(as_array, (*saved, grads[0], (grads[0] * pooled).sum(1)))
        d_w1, d_vectors, d_states = aligned(lanes, dim, dim), aligned(lanes, 2, dim), ctx.hidden
        _backward(*arrays, d_states, d_w1, d_vectors, aligned(lanes, TILE, dim))
        del ctx.hidden
        return (
            torch.from_numpy(d_states),
            *(torch.from_numpy(part).sum(0) for part in (d_w1, d_vectors)),
            None,
        )


@njit(**PARALLEL)
def _score(states: Array, w1_T: Array, vectors: Array, hidden: Array, scores: Array, lanes: int) -> None:
    for lane in prange(lanes):
        _score_tiles(np.int64(lane), lanes, states, w1_T, vectors, hidden, scores)


@njit(inline="always")
def _tiles(lane: int, lanes: int, cells: int) -> range:
    """The first cells of a lane's tiles, which are neighbours."""
    tiles = (cells + TILE - 1) // TILE
    return range(lane * tiles // lanes * TILE, (lane + 1) * tiles // lanes * TILE, TILE)


@njit(**KERNEL)
def _score_tiles(
    lane: int, lanes: int, states: Array, w1_T: Array, vectors: Array, hidden: Array, scores: Array
) -> None:
    for low in _tiles(lane, lanes, len(states)):
        high = min(low + TILE, len(states))
        middle = min(low + TILE // 2, high)  # each half fetches the next tile of one array
        multiply(hidden[low:middle], states[low:middle], w1_T, False, states[high : high + TILE])
        multiply(hidden[middle:high], states[middle:high], w1_T, False, hidden[high : high + TILE])
        for at in range(low, high):
            score = zeros(LANES)
            for n in range(0, len(w1_T), LANES):
                squashed = tanh(load(hidden, at, n, LANES) + load(vectors, 0, n, LANES))
                store(hidden, at, n, squashed)
                score = score + squashed * load(vectors, 1, n, LANES)
            scores[at] = total(score)


@njit(**PARALLEL)
def _backward(
    states: Array,
    w1: Array,
    vectors: Array,
    weights: Array,
    columns: Array,
    d_pooled: Array,
    mean_slopes: Array,
    hidden: Array,
    d_w1: Array,
    d_vectors: Array,
    scratch: Array,
) -> None:
    """Turns `hidden` into the states' gradient. The other two have a row for each lane.

    `mean_slopes` is the weighted mean, for each sequence, of the gradient of its cells' weights.
    """
    for lane in prange(len(scratch)):
        own = d_w1[lane], d_vectors[lane], scratch[lane]
        given = states, w1, vectors, weights, columns, d_pooled, mean_slopes
        _backward_tiles(np.int64(lane), len(scratch), given, hidden, own)


@njit(**KERNEL)
def _backward_tiles(lane: int, lanes: int, given: tuple, hidden: Array, own: tuple) -> None:
    states, w1, vectors, weights, columns, d_pooled, mean_slopes = given
    d_w1, d_vectors, d_hidden = own
    d_w1.fill(0)
    d_vectors.fill(0)
    for low in _tiles(lane, lanes, len(states)):
        high = min(low + TILE, len(states))
        for at in range(low, high):
            sequence, weight, slope = columns[at], weights[at], zeros(LANES)
            for n in range(0, len(w1), LANES):
                slope = slope + load(states, at, n, LANES) * load(d_pooled, sequence, n, LANES)
            d_score = weight * (total(slope) - mean_slopes[sequence])
            for n in range(0, len(w1), LANES):
                squashed = load(hidden, at, n, LANES)
                d_unit = d_score * load(vectors, 1, n, LANES) * (1 - squashed * squashed)
                store(d_hidden, at - low, n, d_unit)
                store(d_vectors, 0, n, load(d_vectors, 0, n, LANES) + d_unit)
                store(d_vectors, 1, n, load(d_vectors, 1, n, LANES) + d_score * squashed)
                store(hidden, at, n, weight * load(d_pooled, sequence, n, LANES))
        d_tile = d_hidden[: high - low]
        multiply(hidden[low:high], d_tile, w1, True, hidden[high : high + TILE])
        multiply(d_w1, d_tile.T, states[low:high], True, states[high : high + TILE])
