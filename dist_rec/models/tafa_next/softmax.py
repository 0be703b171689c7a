"""The losses, over the catalogue or a sample of it. Their shapes do not depend on the data."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.models.tafa_next.batch import Step
from dist_rec.models.tafa_next.sequence import IS_REAL
from dist_rec.nn.softmax import MASKED, drawn_columns, one_target_loss

_SHORTEST = 1e-2


class _MaskedLogSumExp(torch.autograd.Function):
    """Each user's log-sum-exp of the logits that are not masked, and the logits of the `cells`.

    It works in place on the one users x items matrix, where autograd would make five.
    """

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, items: Tensor, biases: Tensor, cells: Tensor, masked: Tensor
    ) -> tuple[Tensor, Tensor]:
        products = queries @ items.T
        logits = products.float().add_(biases)
        flat = logits.view(-1)
        chosen = flat.index_select(0, cells)
        flat.index_add_(0, cells, masked.float(), alpha=MASKED)
        highest = logits.amax(1, keepdim=True)
        sums = logits.sub_(highest).exp_().sum(1)
        ctx.save_for_backward(queries, items, logits, sums, cells)
        ctx.precision = products.dtype
        return highest[:, 0] + sums.log(), chosen

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        queries, items, slopes, sums, cells = ctx.saved_tensors
        slopes.mul_((grads[0] / sums)[:, None]).view(-1).index_add_(0, cells, grads[1])
        queries, items, slopes = (tensor.to(ctx.precision) for tensor in (queries, items, slopes))
        return slopes @ items, slopes.T @ queries, None, None, None


def ranking_loss(queries: Tensor, items: Tensor, biases: Tensor, step: Step) -> Tensor:
    """The weighted sum of the targets' negative log-probabilities, in a softmax without the visible items.

    `items` and `biases` are those of the batch's rows. Sampled logits get the logQ correction. A user's
    own targets are always in their softmax, and count once.
    """
    entries = step.users.entries
    negatives = step.negatives
    if negatives is None:
        others, own = _MaskedLogSumExp.apply(queries, items, biases, entries.places(len(items)), step.known)
    else:
        cells, is_drawn = _drawn_cells(step)
        corrected = biases[negatives.places] - negatives.chances.log()
        drawn = items.index_select(0, negatives.places)
        others = _MaskedLogSumExp.apply(queries, drawn, corrected, cells, step.known & is_drawn)[0]
        own = _entry_products(queries, items, step) + biases[entries.items]
    wanted = own.masked_fill(step.targets == 0, 2 * MASKED)
    highest = others.detach().scatter_reduce(0, entries.users, wanted.detach(), "amax")
    sums = (others - highest).exp().index_add(0, entries.users, (wanted - highest[entries.users]).exp())
    return (step.targets * ((highest + sums.log()).index_select(0, entries.users) - own)).sum()


def next_basket_loss(states: Tensor, items: Tensor, biases: Tensor, step: Step) -> Tensor:
    """The loss of finding each row from its user's state after the basket before. Baskets have `states`."""
    users = step.users
    assert users.details is not None and step.row_targets is not None
    owners = users.entries.users
    negatives = step.row_negatives
    weights = step.row_targets * users.details[:, IS_REAL]
    if users.baskets is None:
        goes_on = F.pad(owners[1:] == owners[:-1], (0, 1))
        targets = users.entries.items.roll(-1)
        return one_target_loss(states, items, biases, targets, weights.roll(-1) * goes_on, negatives)
    baskets = users.baskets.of_entries
    weights = weights * (baskets > users.baskets.starts[owners])
    by_state = users._replace(entries=users.entries._replace(users=(baskets - 1).clamp(min=0)))
    step = step._replace(users=by_state, targets=weights, known=weights > 0, negatives=negatives)
    return ranking_loss(states, items, biases, step)


def nce_loss(users: Tensor, head: Tensor, wanted: Tensor, step: Step) -> Tensor:
    """Squared errors from `wanted` at the positives and from 0 elsewhere. A sample is weighted."""
    own = _entry_products(users, head, step)
    columns = head
    weights = torch.ones_like(head[:, 0])
    own_weights = torch.ones_like(own)
    if step.negatives is not None:
        columns = head.index_select(0, step.negatives.places)
        weights = step.negatives.chances.reciprocal()
        cells, is_drawn = _drawn_cells(step)
        own_weights = weights[cells % len(weights)] * is_drawn
    from_zero = ((users @ columns.T).float().square() * weights).sum(1)
    mended = (own - wanted[step.users.entries.items]).square() - own.square() * own_weights
    return (from_zero * step.present).sum() + (mended * step.liked).sum()


def _drawn_cells(step: Step) -> tuple[Tensor, Tensor]:
    """Each entry's cell in the flat users x negatives matrix, and whether its item was drawn at all."""
    assert step.negatives is not None
    columns, is_drawn = drawn_columns(step.negatives, step.users.entries.items)
    return step.users.entries.users * len(step.negatives.places) + columns, is_drawn


def _entry_products(users: Tensor, items: Tensor, step: Step) -> Tensor:
    entries = step.users.entries
    return (users.index_select(0, entries.users) * items.index_select(0, entries.items)).sum(1)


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
    rows = rows.float()
    if rows.requires_grad:
        return _Unit.apply(rows)
    return rows * torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=_SHORTEST).reciprocal_()
