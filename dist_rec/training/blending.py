"""The weights with which several scores add up to the best ranking of some validation lists."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from dist_rec.core.devices import moved_to
from dist_rec.core.ragged import Ragged
from dist_rec.parallel.world import World

_CAUTION = 0.5  # log-likelihood that moving a weight by one standard deviation of its score must gain
_USUAL_SPREAD = 2.0  # of the margins of a blend that fits well
_LEAST_FIRST = 0.05  # the first score is the model's main one, and always counts
_MOST_RELEVANT, _MOST_RIVALS = 16, 128  # of one list, whose comparisons would grow with its square


class Judged(NamedTuple):
    """Each relevant entry of some lists, against the entries of its list that have a lower label."""

    margins: Tensor  # [comparisons, scores]: the other entry's scores less the relevant one's
    rivals: Tensor  # for each relevant entry, how many comparisons it has
    shares: Tensor  # for each relevant entry, its share of its list's labels

    @classmethod
    def of(cls, lists: Ragged, scores: np.ndarray, labels: np.ndarray) -> "Judged":
        """`scores` and `labels` have a row for each value of `lists`."""
        places = lists.places
        relevant = places.where(labels > 0).take(np.arange(len(lists)), first=_MOST_RELEVANT).values
        owners, gains = lists.owners[relevant], labels[relevant]
        others = places.take(owners)
        others = others.where(labels[others.values] < gains[others.owners])
        others = others.take(np.arange(len(others)), first=_MOST_RIVALS)
        margins = scores[others.values] - scores[relevant[others.owners]]
        shares = gains / np.bincount(owners, gains)[owners]
        return cls(*map(torch.from_numpy, (margins, others.lengths, shares)))

    @classmethod
    def of_matrix(cls, scores: Tensor, relevant: Tensor, real: Tensor) -> "Judged":
        """`of`, on the device, for [lists, entries, scores] with labels of 0 and 1, and padding."""
        owners, places = (relevant & (relevant.cumsum(1) <= _MOST_RELEVANT)).nonzero().T
        others = real & ~relevant
        others = (others & (others.cumsum(1) <= _MOST_RIVALS))[owners]
        margins = (scores[owners] - scores[owners, places][:, None])[others]
        return cls(margins, others.sum(1), 1 / relevant.sum(1).clamp(max=_MOST_RELEVANT)[owners].double())


def shared_blend(
    world: World, mine: Iterable[Judged], start: np.ndarray, signed: np.ndarray | None = None
) -> np.ndarray:
    """One blend for every rank, from the lists of all."""
    parts = list(mine)
    if world.size > 1:
        parts = list(chain.from_iterable(world.gather_on_first(moved_to(torch.device("cpu"), parts))))
    parts = moved_to(world.device, parts)
    return world.from_first(fit_blend(parts, start, np.zeros(len(start), bool) if signed is None else signed))


def fit_blend(parts: list[Judged], start: np.ndarray, signed: np.ndarray) -> np.ndarray:
    """Maximise the softmax likelihood of the relevant entries, staying near `start` where they say little.

    That is convex, and does as well on unseen lists as maximising a smoothed NDCG. The blended score is
    then a log-odds, so a weight means the same in every run. A score that never varies within a list
    keeps its weight. Only the weights marked in `signed` may be negative.
    """
    if not any(len(part.margins) for part in parts):
        return start
    margins, rivals, shares = map(torch.cat, zip(*parts, strict=True))
    owners, spreads = torch.repeat_interleave(rivals), margins.double().square().mean(0).sqrt()
    scales = spreads.cpu().numpy()
    varies = scales > 1e-6
    if not varies[0]:
        return start
    scales = scales[varies]
    margins = torch.stack(
        [margins[:, column] / spreads[column : column + 1] for column in np.flatnonzero(varies)]
    )

    def on_device(weights: np.ndarray) -> Tensor:
        return torch.from_numpy(weights).to(margins.device)

    usual = start[varies] * scales
    usual *= _USUAL_SPREAD / max(1e-12, (on_device(usual) @ margins).square().mean().sqrt().item())

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The comparisons stay on the device. Only the weights go there, and the gradient back."""
        each = (on_device(weights) @ margins).clamp_(max=500).exp_()
        odds = margins.new_zeros(len(shares)).index_add_(0, owners, each)
        slopes = margins @ each.mul_((shares / (1 + odds))[owners])
        loss, *gradient = torch.cat([(shares * odds.log1p()).sum()[None], slopes]).tolist()
        moved = weights - usual
        return loss + _CAUTION * moved @ moved, np.array(gradient) + 2 * _CAUTION * moved

    bounds = [(_LEAST_FIRST, None), *((None if free else 0, None) for free in signed[varies][1:])]
    found = minimize(cost, usual, jac=True, bounds=bounds, options={"maxfun": 60, "ftol": 1e-7}).x
    weights = start.astype(np.float64)
    weights[varies] = found / scales
    return weights
