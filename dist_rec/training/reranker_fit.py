"""Fitting a `Reranker` to validation lists, whatever they are lists of."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.data.ragged import Ragged
from dist_rec.models.layers.reranker import Reranker
from dist_rec.training.adam import DenseAdam

_LISTS_IN_A_STEP = 64
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS, _CHECKS = 12, 200, 2000, 10
_LR, _WEIGHT_DECAY = 0.01, 0.1
_HELD_OUT = 6  # one list in so many picks the step to stop at
_FEWEST_LISTS = 60
_ABSENT = -1e4


class JudgedLists(NamedTuple):
    """Lists that have a relevant entry, on the host. Every array runs parallel to the entries."""

    lengths: np.ndarray
    scores: np.ndarray  # the first stage's
    features: np.ndarray
    gains: np.ndarray  # each entry's weight in the loss; 0 if it is not relevant

    @classmethod
    def of(cls, lists: Ragged, scores: np.ndarray, features: np.ndarray, gains: np.ndarray) -> "JudgedLists":
        is_kept = np.bincount(lists.owners, gains, len(lists)) > 0
        entries = is_kept[lists.owners]
        return cls(lists.lengths[is_kept], scores[entries], features[entries], gains[entries])


@torch.enable_grad()
def fit_reranker(reranker: Reranker, parts: Sequence[JudgedLists], seed: int) -> dict[str, Any]:
    """Maximise the softmax likelihood of the relevant entries, and return what metrics.json says of that.

    It keeps the weights under which some held-out lists were likeliest, and those may be the blank ones.
    """
    lists = sum(len(part.lengths) for part in parts)
    if lists < _FEWEST_LISTS:
        return {"lists": lists, "steps": 0}
    scores, features, gains = _padded(reranker, parts)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(lists, generator=generator).to(scores.device)
    held, fitted = order[: lists // _HELD_OUT], order[lists // _HELD_OUT :]
    live = deepcopy(reranker)
    weights = [weight.requires_grad_() for layer in live.children() for weight in layer.parameters()]
    optimizer = DenseAdam(
        live, {}, [{"params": weights, "weight_decay": _WEIGHT_DECAY, "decoupled_weight_decay": True}]
    )

    def loss(rows: Tensor) -> Tensor:
        return -((scores[rows] + live.correction(features[rows])).log_softmax(1) * gains[rows]).sum()

    @torch.no_grad()
    def held_out_loss() -> float:
        return float(sum(map(loss, held.split(4 * _LISTS_IN_A_STEP))) / gains[held].sum())

    steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _EPOCHS * len(fitted) // _LISTS_IN_A_STEP))
    drawn = torch.randint(len(fitted), (steps, _LISTS_IN_A_STEP), generator=generator).to(scores.device)
    before = best = held_out_loss()
    best_step = 0
    for step, rows in enumerate(fitted[drawn], start=1):
        live.zero_grad()
        loss(rows).backward()
        optimizer.step(_LR * (1 + math.cos(math.pi * (step - 1) / steps)) / 2)
        if (steps - step) % (steps // _CHECKS) == 0 and (now := held_out_loss()) < best:
            best, best_step = now, step
            reranker.load_state_dict(live.state_dict())
    return {"lists": lists, "steps": best_step, "held_out_loss": {"before": before, "after": best}}


@torch.no_grad()
def _padded(reranker: Reranker, parts: Sequence[JudgedLists]) -> tuple[Tensor, Tensor, Tensor]:
    """Set the features' scales. Returns [lists, longest] scores, standardised features and gains."""
    device = reranker.means.device
    lengths, scores, features, gains = (
        torch.from_numpy(np.concatenate(arrays)).to(device) for arrays in zip(*parts, strict=True)
    )
    deviations, means = torch.std_mean(features, dim=0)
    reranker.means.copy_(means)
    reranker.scales.copy_(torch.where(deviations > 1e-5, 1 / deviations, 0))
    is_real = torch.arange(int(lengths.max()), device=device) < lengths[:, None]

    def padded(values: Tensor, filler: float) -> Tensor:
        matrix = values.new_full((*is_real.shape, *values.shape[1:]), filler)
        matrix[is_real] = values
        return matrix

    return padded(scores, _ABSENT), padded(reranker.standardised(features), 0), padded(gains.float(), 0)
