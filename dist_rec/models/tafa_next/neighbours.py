"""A closed-form score: a user's items, smoothed along the main axes of the interactions.

It is a low-rank ridge regression of each item on the others. A softmax multiplies the evidence of a
user's items and this adds it up, so the two make different mistakes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dist_rec.nn.spectrum import SparseRows, leading_axes, slabs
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
    eigenvalues: Tensor  # [axes]
    mean_length: Tensor  # of the items' vectors before `scales`
    is_measured: Tensor  # for every item, on every rank: whether its rows shaped the axes


def fit_neighbours(interactions: SparseRows, count: int, partition: Partition) -> Neighbours:
    """From this rank's users, for this rank's items. It overwrites the values of `interactions`."""
    totals = partition.total(interactions.column_sums())
    item_scales = totals.clamp(min=1) ** -_DAMPING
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
    mean_length = mean(lengths)
    scales = _scales(own_scales.square(), lengths, mean_length)
    return Neighbours(inputs, shrinkage, scales, values, mean_length, totals > 0)


def _scales(damping: Tensor, lengths: Tensor, mean_length: Tensor) -> Tensor:
    """As in `half_normalised`."""
    return (damping * (lengths * mean_length).sqrt()).clamp(min=_SHORTEST).reciprocal()


def fold_in(
    neighbours: Neighbours,
    before: SparseRows,
    after: SparseRows,
    earlier_totals: Tensor,
    totals: Tensor,
    partition: Partition,
) -> None:
    """Place the items that came after the axes, in place, as some users' rows go from `before` to `after`.

    Such an item is the sum of its users' measured items, scaled as an eigenvector's entry would be. No other
    row changes: feeding changed rows back in would let the strongest axes swamp the rest.
    """
    inputs = neighbours.inputs
    named = torch.bincount(torch.cat([before.columns, after.columns]), minlength=len(totals))
    items = partition.total(named).nonzero()[:, 0]
    is_new = ~neighbours.is_measured[items]
    if not is_new.any():
        return
    is_own = (items >= partition.own.start) & (items < partition.own.stop)
    own_rows = items - partition.own.start
    read = (is_own & ~is_new).nonzero()[:, 0]
    is_written = is_own[is_new]
    written = own_rows[is_own & is_new]

    def gram_product(users: SparseRows) -> Callable[[Tensor], Tensor]:
        weights = users.values * (users.row_sums().clamp(min=1) ** -_DAMPING)[users.rows]
        places = torch.searchsorted(items, users.columns.long()).to(users.columns.dtype)
        rows = SparseRows(places, weights, users.offsets, len(items))
        columns = rows.transposed()
        return lambda slab: columns.times(rows.times(slab))[is_new]

    of_before = gram_product(before)
    of_after = gram_product(after)
    added = []
    for axes in slabs(inputs.shape[1], max(len(items), after.height), partition, items.device):
        slab = torch.zeros(len(items), axes.stop - axes.start, device=items.device)
        slab[read] = inputs[own_rows[read], axes].float()
        partition.total(slab)
        added.append(partition.total(of_after(slab) - of_before(slab))[is_written])

    def damping(counts: Tensor) -> Tensor:
        return counts[partition.own][written, None].clamp(min=1) ** (-2 * _DAMPING)

    gains = torch.where(neighbours.eigenvalues > 0, neighbours.eigenvalues.reciprocal(), 0)
    undamped = inputs[written] / damping(earlier_totals) + torch.cat(added, dim=1) * gains
    inputs[written] = (undamped * damping(totals)).to(inputs.dtype)
    lengths = _lengths(undamped * neighbours.filter)
    neighbours.scales[written] = _scales(damping(totals), lengths, neighbours.mean_length)


def half_normalised(rows: Tensor) -> Tensor:
    """In place, halfway to unit length: long histories and popular items count for more, but not in full."""
    return rows.div_(_lengths(rows).sqrt().clamp(min=_SHORTEST))


def _lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)
