"""The softmax loss of next-item prediction, over the catalogue or a sample of it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MASKED = -1e9
_LOGITS_AT_ONCE = {"cpu": 2**20, "cuda": 2**30}  # a CPU's should stay in its cache


class Negatives(NamedTuple):
    """The items of a sampled softmax."""

    places: Tensor  # among the batch's rows, ascending
    chances: Tensor  # of each to be drawn


class _AgainstOthers(torch.autograd.Function):
    """The weighted loss of each query's `own` logit, in a softmax with all items but a masked one.

    It takes some queries at a time, and their gradients at once, so that it keeps no logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        items: Tensor,
        own: Tensor,
        biases: Tensor,
        columns: Tensor,
        masked: Tensor,
        weights: Tensor,
    ) -> Tensor:
        query_grads = torch.empty_like(queries)
        item_grads = torch.zeros_like(items)
        margins = -own
        step = max(1, _LOGITS_AT_ONCE[queries.device.type] // len(items))
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            products = queries[rows] @ items.T
            items = items.to(products.dtype)
            logits = products.float().add_(biases)
            logits.scatter_add_(1, columns[rows, None], masked[rows, None] * MASKED)
            highest = logits.amax(1, keepdim=True)
            sums = logits.sub_(highest).exp_().sum(1)
            margins[rows] += highest[:, 0] + sums.log()
            scales = (weights[rows] * margins[rows].sigmoid() / sums)[:, None]
            odds = logits.to(products.dtype)
            query_grads[rows] = (odds @ items) * scales
            item_grads += odds.T @ (queries[rows] * scales)
        ctx.save_for_backward(query_grads, item_grads, -weights * margins.sigmoid())
        return (weights * F.softplus(margins)).sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(slopes * grads[0] for slopes in ctx.saved_tensors), None, None, None, None


def one_target_loss(
    queries: Tensor,
    items: Tensor,
    biases: Tensor,
    targets: Tensor,
    weights: Tensor,
    negatives: Negatives | None,
) -> Tensor:
    """Return the weighted loss of queries that each have one target, as a place among the `items`.

    Sampled logits get the logQ correction.
    """
    own = (queries * items.index_select(0, targets)).sum(1) + biases[targets]
    columns = targets
    is_drawn = torch.ones_like(targets, dtype=torch.bool)
    if negatives is not None:
        columns, is_drawn = drawn_columns(negatives, targets)
        items = items.index_select(0, negatives.places)
        biases = biases[negatives.places] - negatives.chances.log()
    return _AgainstOthers.apply(queries, items, own, biases, columns, is_drawn, weights)


def drawn_columns(negatives: Negatives, items: Tensor) -> tuple[Tensor, Tensor]:
    """Return each item's column among the negatives, and whether it was drawn at all."""
    columns = torch.searchsorted(negatives.places, items).clamp_(max=len(negatives.places) - 1)
    return columns, negatives.places[columns] == items
