"""A closed-form score: a user's items, smoothed along the main axes of the interactions.

It is a low-rank ridge regression of each item on the others. A softmax multiplies the evidence of a
user's items and this adds it up, so the two make different mistakes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_rec.nn.spectrum import SparseRows, leading_axes
from dist_rec.parallel.partition import Partition

_SHORTEST = 1e-12
_DAMPING = 0.25  # power of a user's or item's count that its interactions are divided by
_USUAL_ITEMS = 9  # so many unrelated items add up to a length of about 1
_RIDGE_AXIS = 20  # the penalty is this axis's eigenvalue, which makes it free of the data's scale


class Neighbours(NamedTuple):
    """An item's vector is `inputs * filter * scales`, and their mean squared length is 1."""

    inputs: Tensor  # [items, axes]: rows that add up to a user's vector
    filter: Tensor  # [axes]
    scales: Tensor  # [items, 1]


def fit_neighbours(interactions: SparseRows, count: int, partition: Partition) -> Neighbours:
    """From this rank's users, for this rank's items. It overwrites the values of `interactions`."""
    item_scales = partition.total(interactions.column_sums()).clamp(min=1) ** -_DAMPING
    user_scales = interactions.row_sums().clamp(min=1) ** -_DAMPING
    interactions.values.mul_(user_scales[interactions.rows]).mul_(item_scales[interactions.columns])
    values, axes = leading_axes(interactions, count, partition)
    ridge = values[min(_RIDGE_AXIS, count - 1)]
    shrinkage = values / (values + ridge).clamp(min=_SHORTEST)

    def mean(squares: Tensor) -> Tensor:
        return (partition.total(squares.sum()[None]) / partition.rows).clamp(min=_SHORTEST**2)

    own_scales = item_scales[partition.own, None]
    inputs = axes.mul_(own_scales)
    inputs.div_((_USUAL_ITEMS * mean(_lengths(inputs).square())).sqrt())
    lengths = torch.empty_like(own_scales)
    for rows in partition.own_blocks():  # a list of small results would keep the blocks' memory from reuse
        lengths[rows] = _lengths(inputs[rows] * shrinkage) / own_scales[rows].square()
    # As in `half_normalised`.
    scales = (own_scales.square() * (lengths * mean(lengths)).sqrt()).clamp(min=_SHORTEST).reciprocal()
    return Neighbours(inputs, shrinkage, scales)


def half_normalised(rows: Tensor) -> Tensor:
    """In place, halfway to unit length: long histories and popular items count for more, but not in full."""
    return rows.div_(_lengths(rows).sqrt().clamp(min=_SHORTEST))


def _lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)
