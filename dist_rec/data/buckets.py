"""A layout that lets unpacked LSTMs run over sequences of unequal length with little padding.

Sequences are sorted by length and cut into buckets. Each bucket is a time-major, right-padded grid.
All of it is worked out on the host, so that a step never waits for the device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.data.ragged import Ragged


class Buckets(NamedTuple):
    """A cell is a place in one of the grids, which are laid end to end."""

    shapes: list[tuple[int, int]]  # steps and sequences of each grid
    forward: Tensor  # the value in each cell, 0 in padding
    backward: Tensor  # the same with each sequence reversed, still right-padded
    mirrors: list[Tensor]  # for each grid, the permutation of its cells that reverses the sequences
    padding: list[Tensor]  # for each grid, [steps, sequences]: true beyond the sequence's end
    order: Tensor  # the sequences, in the order of the grids' columns
    place: Tensor  # the inverse of `order`


def bucket(sequences: Ragged, overhead: int) -> Buckets:
    """Lay out non-empty sequences. `overhead` is the cost of an LSTM step, counted in sequences."""
    order = np.argsort(-sequences.lengths, kind="stable")
    lengths, starts = sequences.lengths[order], sequences.offsets[order]
    shapes, forward, backward, mirrors, padding = [], [], [], [], []
    for low, high in _cuts(lengths, overhead):
        length, time = lengths[low:high], np.arange(lengths[low])[:, None]
        beyond = time >= length
        values = np.where(
            beyond, 0, sequences.values[starts[low:high] + np.minimum(time, length - 1)]
        ).ravel()
        mirror = (np.where(beyond, time, length - 1 - time) * (high - low) + np.arange(high - low)).ravel()
        shapes.append(beyond.shape)
        forward.append(values)
        backward.append(values[mirror])
        mirrors.append(torch.from_numpy(mirror))
        padding.append(torch.from_numpy(beyond))
    cells = [torch.from_numpy(np.concatenate(grids).astype(np.int64)) for grids in (forward, backward)]
    return Buckets(
        shapes,
        cells[0],
        cells[1],
        mirrors,
        padding,
        torch.from_numpy(order),
        torch.from_numpy(np.argsort(order)),
    )


def _cuts(lengths: np.ndarray, overhead: int) -> list[tuple[int, int]]:
    """The cheapest division of descending `lengths`; a bucket costs steps x (sequences + overhead)."""
    edges = np.append(np.flatnonzero(np.diff(lengths, prepend=-1)), len(lengths))
    cost, previous = np.zeros(len(edges)), np.zeros(len(edges), int)
    for end in range(1, len(edges)):
        options = cost[:end] + lengths[edges[:end]] * (edges[end] - edges[:end] + overhead)
        previous[end], cost[end] = options.argmin(), options.min()
    cuts, end = [], len(edges) - 1
    while end:
        cuts.append((int(edges[previous[end]]), int(edges[end])))
        end = previous[end]
    return cuts[::-1]
