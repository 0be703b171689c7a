"""The ranking loss: a softmax over the catalogue, or a sample of it, without each user's visible items."""

from typing import Any

import torch
from torch import Tensor

from dist_rec.models.layers.bags import ItemBags
from dist_rec.models.tafa_rank.batch import Targets

_SHORTEST = 1e-2


class _MaskedSoftmax(torch.autograd.Function):
    """Works in place on the one users x items matrix, where autograd would make five."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, items: Tensor, biases: Tensor, *cells: Tensor) -> Tensor:
        masked, targets, weights, drops = cells
        logits = (queries @ items.T).float().add_(biases)
        flat, owners = logits.view(-1), targets // len(items)
        flat.index_add_(0, targets, drops, alpha=-1)
        flat.index_fill_(0, masked, torch.finfo(logits.dtype).min)
        logits.sub_(logits.amax(1, keepdim=True))
        chosen = flat.index_select(0, targets)
        sums = logits.exp_().sum(1)
        masses = sums.new_zeros(len(sums)).index_add_(0, owners, weights)
        logits.mul_((masses / sums)[:, None])
        flat.index_add_(0, targets, weights, alpha=-1)  # `logits` is now its own gradient
        ctx.save_for_backward(queries, items, logits)
        ctx.products = torch.get_autocast_dtype(items.device.type) if _mixed(items) else logits.dtype
        return (masses * sums.log()).sum() - (weights * chosen).sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        queries, items, slopes = (tensor.to(ctx.products) for tensor in ctx.saved_tensors)
        return (slopes @ items) * grads[0], slopes.T @ (queries * grads[0]), *[None] * 5


def _mixed(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type)


def ranking_loss(
    queries: Tensor, items: Tensor, biases: Tensor, wanted: Targets, chances: Tensor | None = None
) -> Tensor:
    """The weighted sum of the targets' negative log-probabilities. No target may be masked.

    If `items` are a sample, `chances` is each one's of being in it. An item then counts for 1 / chance of
    its like, which keeps the softmax's sum unbiased. A user's own targets are always there, and count once.
    """
    lifts = torch.zeros_like(biases) if chances is None else -chances.log()
    masked, targets = (bags.places(len(items)) for bags in (wanted.masked, wanted.items))
    drops = lifts[wanted.items.items]
    return _MaskedSoftmax.apply(queries, items, biases + lifts, masked, targets, wanted.weights, drops)


class _Unit(torch.autograd.Function):
    """The gradient of scaling rows to length 1, without autograd's temporaries of the table's size."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        scales = lengths.clamp(min=_SHORTEST).reciprocal()
        ctx.save_for_backward(units := rows * scales, scales, lengths >= _SHORTEST)
        return units

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        units, scales, long = ctx.saved_tensors
        along = torch.bmm(grads[0][:, None], units[:, :, None])[:, 0] * long
        return torch.addcmul(grads[0], units, along, value=-1).mul_(scales)


def unit(rows: Tensor) -> Tensor:
    """Zero stays zero. The floor keeps the gradient of such a row within bounds."""
    return _Unit.apply(rows.float())


def nce_loss(predicted: Tensor, positives: ItemBags, wanted: Tensor, chances: Tensor | None) -> Tensor:
    """Squared errors from `wanted` at the positives and from 0 elsewhere, with a sample weighed as above."""
    weights = predicted.new_ones(predicted.shape[1]) if chances is None else chances.reciprocal()
    own = positives.cells_of(predicted)
    mended = (own - wanted).square() - own.square() * weights[positives.items]
    return (predicted.square() * weights).sum() + mended.sum()
