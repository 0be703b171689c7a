"""A closed-form score: a user's items, smoothed along the main axes of the interactions.

It is a low-rank ridge regression of each item on the others. A softmax multiplies the evidence of a
user's items and this adds it up, so the two make different mistakes.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.data.matrices import scaled_rows
from dist_rec.models.layers.spectrum import Total, leading_axes

_SHORTEST = 1e-12
_DAMPING = 0.25  # power of a user's or item's count that its interactions are divided by
_USUAL_ITEMS = 9  # so many unrelated items add up to a length of about 1
_RIDGE_AXIS = 20  # the penalty is this axis's eigenvalue, which makes it free of the data's scale


def neighbour_tables(interactions: csr_array, rank: int, total: Total) -> tuple[Tensor, Tensor]:
    """Rows that add up to a user's vector, and the items' vectors, whose mean squared length is 1."""
    item_scale = (np.maximum(total(interactions.sum(0)), 1) ** -_DAMPING).astype(np.float32)
    rows = scaled_rows(interactions, np.maximum(interactions.sum(1), 1) ** -_DAMPING)
    rows.data *= item_scale[rows.indices]
    values, axes = leading_axes(rows, rank, total)
    ridge, scale = values[min(_RIDGE_AXIS, rank - 1)], torch.from_numpy(item_scale)[:, None]
    items = (axes * (values / (values + ridge).clamp(min=1e-12))).div_(scale)
    return _normalised(axes.mul_(scale)).div_(_USUAL_ITEMS**0.5), _normalised(half_normalised(items))


def half_normalised(rows: Tensor) -> Tensor:
    """In place, halfway to unit length: long histories and popular items count for more, but not in full."""
    return rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).sqrt().clamp(min=_SHORTEST))


def _normalised(rows: Tensor) -> Tensor:
    return rows.div_(torch.linalg.vector_norm(rows, dim=1).square().mean().sqrt().clamp(min=_SHORTEST))
