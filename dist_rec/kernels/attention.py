"""Additive attention and its gradient for a CPU, compiled by Numba.

The gradient takes one pass over the cells, a tile at a time, where autograd makes ten arrays of their size.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray as Array
from torch import Tensor

from dist_rec.core.packing import Packed
from dist_rec.kernels.compiled import njit
from dist_rec.kernels.lanes import in_lanes, share_of
from dist_rec.kernels.products import multiply
from dist_rec.kernels.simd import LANES, load, store, total, zeros
from dist_rec.kernels.tile_math import (
    KERNEL,
    TILE,
    add_to,
    aligned,
    aligned_copy,
    aligned_zeros,
    as_array,
    tanh,
)


def attended(states: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, layout: Packed) -> Tensor:
    """Each sequence's states, summed with the weights softmax(w2 tanh(W1 x + b1)).

    `w2` is one row. `b1` is one row too, or a row for each sequence.
    """
    dim = states.shape[1]
    if padding := -dim % LANES:
        states, b1, w2 = (F.pad(part, (0, padding)) for part in (states, b1, w2))
        return attended(states, F.pad(w1, (0, padding, 0, padding)), b1, w2, layout)[:, :dim]
    return _Attention.apply(layout, states, w1, b1, w2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Packed, *given: Tensor) -> Tensor:
        states, w1, b1, w2 = map(as_array, given)
        columns = layout.columns.numpy()
        starts = np.append(layout.starts.numpy(), len(states))
        lanes = _lanes(len(states))
        w1_T = aligned_copy(w1.T)
        hidden = aligned(*states.shape)
        weights = aligned(len(states))
        pooled = aligned_zeros(len(starts) - 1, len(w1))

        def score(lane: int) -> None:
            part = share_of(len(states), lane, lanes)
            _score(states[part], columns[part], w1_T, b1, w2, hidden[part], weights[part])

        def pool(lane: int) -> None:
            part = share_of(len(states), lane, lanes)
            first, end = starts.searchsorted([part.start, part.stop])
            _pool(states, layout.by_sequence.numpy(), starts[first : end + 1], weights, pooled[first:end])

        in_lanes(score, lanes)
        in_lanes(pool, lanes)
        result = torch.from_numpy(pooled)
        ctx.save_for_backward(*given, result)
        ctx.arrays = (columns, weights, hidden)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Overwrites what was saved, so it can run only once."""
        states, w1, b1, w2, pooled = map(as_array, ctx.saved_tensors)
        columns, weights, d_states = ctx.arrays
        del ctx.arrays
        d_pooled = as_array(grads[0])
        mean_slopes = np.einsum("ij,ij->i", d_pooled, pooled)
        lanes = _lanes(len(states))

        def run(lane: int) -> list[Array]:
            part = share_of(len(states), lane, lanes)
            given = states[part], columns[part], weights[part], w1, w2, d_pooled, mean_slopes
            sums = [aligned_zeros(*weight.shape) for weight in (w1, b1, w2)]
            _backward(*given, d_states[part], *sums, aligned(TILE, len(w1) + LANES))
            return sums

        gradients = [sum(of_lanes[1:], of_lanes[0]) for of_lanes in zip(*in_lanes(run, lanes), strict=True)]
        return None, *map(torch.from_numpy, [d_states, *gradients])


def _lanes(cells: int) -> int:
    """Waking a thread takes as long as a few tiles do."""
    return min(torch.get_num_threads(), 1 + cells // (8 * TILE))


@njit(**KERNEL)
def _score(
    states: Array, columns: Array, w1_T: Array, b1: Array, w2: Array, hidden: Array, scores: Array
) -> None:
    for low in range(0, len(states), TILE):
        high = min(low + TILE, len(states))
        middle = min(low + TILE // 2, high)  # each half fetches the next tile of one array
        multiply(hidden[low:middle], states[low:middle], w1_T, False, states[high : high + TILE])
        multiply(hidden[middle:high], states[middle:high], w1_T, False, hidden[high : high + TILE])
        for at in range(low, high):
            bias = min(columns[at], len(b1) - 1)
            score = zeros(LANES)
            for n in range(0, len(w1_T), LANES):
                squashed = tanh(load(hidden, at, n, LANES) + load(b1, bias, n, LANES))
                store(hidden, at, n, squashed)
                score = score + squashed * load(w2, 0, n, LANES)
            scores[at] = total(score)


@njit(**KERNEL)
def _pool(states: Array, cells: Array, starts: Array, weights: Array, pooled: Array) -> None:
    """Turn some sequences' scores into their softmax, in place, and add their weighted states to `pooled`."""
    for sequence in range(len(pooled)):
        own = range(starts[sequence], starts[sequence + 1])
        highest = weights[cells[starts[sequence]]]
        for at in own:
            highest = max(highest, weights[cells[at]])
        whole = np.float32(0)
        for at in own:
            weights[cells[at]] = np.exp(weights[cells[at]] - highest)
            whole += weights[cells[at]]
        for at in own:
            cell = cells[at]
            weight = weights[cell] / whole
            weights[cell] = weight
            for n in range(0, states.shape[1], LANES):
                add_to(pooled, sequence, n, weight * load(states, cell, n, LANES))


@njit(**KERNEL)
def _backward(
    states: Array,
    columns: Array,
    weights: Array,
    w1: Array,
    w2: Array,
    d_pooled: Array,
    mean_slopes: Array,
    hidden: Array,
    d_w1: Array,
    d_b1: Array,
    d_w2: Array,
    d_hidden: Array,
) -> None:
    """Turn `hidden` into the states' gradient, and add to the next three. It works in `d_hidden`.

    `mean_slopes` is the weighted mean, for each sequence, of the gradient of its cells' weights.
    """
    for low in range(0, len(states), TILE):
        high = min(low + TILE, len(states))
        for at in range(low, high):
            sequence = columns[at]
            bias = min(sequence, len(d_b1) - 1)
            weight = weights[at]
            slope = zeros(LANES)
            for n in range(0, len(w1), LANES):
                slope = slope + load(states, at, n, LANES) * load(d_pooled, sequence, n, LANES)
            d_score = weight * (total(slope) - mean_slopes[sequence])
            for n in range(0, len(w1), LANES):
                squashed = load(hidden, at, n, LANES)
                d_unit = d_score * load(w2, 0, n, LANES) * (1 - squashed * squashed)
                store(d_hidden, at - low, n, d_unit)
                add_to(d_b1, bias, n, d_unit)
                add_to(d_w2, 0, n, d_score * squashed)
                store(hidden, at, n, weight * load(d_pooled, sequence, n, LANES))
        multiply(hidden[low:high], d_hidden, w1, True, hidden[high : high + TILE])
        multiply(d_w1, d_hidden.T, states[low:high], True, states[high : high + TILE])
