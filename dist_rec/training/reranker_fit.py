"""Fitting a `Reranker` to validation lists, whatever they are lists of."""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.core.devices import Values
from dist_rec.core.ragged import Ragged
from dist_rec.nn.reranker import MEMBERS, Candidates, Reranker, on_host
from dist_rec.training.adam import DenseAdam

_LISTS_IN_A_STEP = 64
_BLOCK_LISTS = 512
_FEWEST_STEPS = 200
_CHECKS = 10
_LR = 0.01
_PRIOR_LISTS, _MOST_DECAY = 1500, 4  # the weight decay is 1 for so many lists, and less for more
_FOLDS = 6  # each member has another, to pick the step to stop at
_FEWEST_LISTS = 60
_ABSENT = -1e4


class Effort(NamedTuple):
    """How long a fit takes."""

    members: int = MEMBERS  # those that are not fitted get the weights of the first
    epochs: int = 12
    most_steps: int = 1000


USUAL_EFFORT = Effort()


class JudgedLists(NamedTuple):
    """Lists that have a relevant entry. Every array runs parallel to the entries."""

    lengths: np.ndarray
    scores: np.ndarray  # the first stage's
    features: Values  # they stay on a GPU if they were made there
    gains: np.ndarray  # each entry's weight in the loss; 0 if it is not relevant
    users: np.ndarray = np.zeros(0, np.int64)  # for each list, where it is known

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank must get an array, since a tensor would arrive on the sender's GPU."""
        return JudgedLists, tuple(map(on_host, self))

    @classmethod
    def of(cls, lists: Ragged, scores: np.ndarray, features: Values, gains: np.ndarray) -> "JudgedLists":
        is_kept = np.bincount(lists.owners, gains, len(lists)) > 0
        entries = is_kept[lists.owners]
        return cls(lists.lengths[is_kept], scores[entries], features[entries], gains[entries])

    @classmethod
    def wanting(cls, candidates: Candidates, wanted: Ragged, users: np.ndarray) -> "JudgedLists":
        """Judge users' candidates by the items that they want. One who wants many counts for more."""
        lists = candidates.items
        gains = (
            wanted.contains(lists.owners, lists.values) / np.sqrt(wanted.lengths.clip(min=1))[lists.owners]
        )
        judged = cls.of(lists, candidates.scores, candidates.features, gains)
        return judged._replace(users=users[np.bincount(lists.owners, gains, len(lists)) > 0])

    def thinned(self, rng: np.random.Generator, leading: int = 48, sampled: int = 64) -> "JudgedLists":
        """Keep the leading entries, and a sample of the others with the logQ correction.

        The relevant ones are sampled apart, and only if they are many, since every list is padded to the
        longest.
        """
        lists = Ragged.from_lengths(self.scores, self.lengths)
        owners = lists.owners
        ranks = np.empty(len(owners), np.int64)
        ranks[np.lexsort((-self.scores, owners))] = np.arange(len(owners)) - lists.offsets[owners]
        is_relevant = self.gains > 0
        relevant = lists.where(is_relevant & (ranks >= leading)).lengths
        strata = np.where(is_relevant, 2 * relevant[owners], self.lengths[owners] - leading)
        chances = np.where(ranks < leading, 1, sampled / strata.clip(min=sampled))
        is_kept = rng.random(len(owners)) < chances
        scores = (self.scores - np.log(chances))[is_kept].astype(np.float32)
        gains = (self.gains / chances)[is_kept]
        return JudgedLists(lists.where(is_kept).lengths, scores, self.features[is_kept], gains, self.users)


def users_of(parts: Sequence[JudgedLists]) -> np.ndarray:
    """Return the `twins` under which the lists of one user or session are held out together."""
    return np.concatenate([np.zeros(0, np.int64), *(part.users for part in parts)])


class _Padded(NamedTuple):
    """[lists, longest]."""

    scores: Tensor
    features: Tensor  # standardised
    gains: Tensor

    def loss(self, member: nn.Module, lists: Tensor) -> Tensor:
        scores, features, gains = (tensor.index_select(0, lists) for tensor in self)
        return -((scores + member(features)).log_softmax(1) * gains).sum()

    @torch.no_grad()
    def mean_loss(self, member: nn.Module, lists: Tensor) -> float:
        total = sum(self.loss(member, some) for some in lists.split(4 * _LISTS_IN_A_STEP))
        return float(total / self.gains[lists].sum())


def fit_reranker(
    reranker: Reranker,
    parts: Sequence[JudgedLists],
    seed: int,
    twins: np.ndarray | None = None,
    most_decay: float = _MOST_DECAY,
    effort: Effort = USUAL_EFFORT,
) -> dict[str, Any]:
    """Maximise the softmax likelihood of the relevant entries, and return what metrics.json says of that.

    Lists that have the same number in `twins` count as one, and are held out together.
    """
    reranker.reset(seed)
    twins = np.arange(sum(len(part.lengths) for part in parts)) if twins is None else twins
    members = Ragged.from_lengths(np.argsort(twins, kind="stable"), np.unique(twins, return_counts=True)[1])
    lists = len(members)
    if lists < _FEWEST_LISTS:
        return {"lists": lists}
    padded = _padded(reranker, parts)
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randperm(lists, generator=generator).tensor_split(_FOLDS)
    folds = [torch.from_numpy(members.take(fold.numpy()).values).to(padded.scores.device) for fold in drawn]
    losses = []
    for number, member in enumerate(reranker.members[: effort.members]):
        fitted = torch.cat(folds[:number] + folds[number + 1 :])
        decay = min(most_decay, _PRIOR_LISTS / len(fitted))
        steps = min(effort.most_steps, max(_FEWEST_STEPS, effort.epochs * len(fitted) // _LISTS_IN_A_STEP))
        losses.append(_fit_member(member, padded, fitted, folds[number], decay, steps, generator))
    for member in reranker.members[len(losses) :]:
        member.load_state_dict(reranker.members[0].state_dict())
    before, after = np.mean(losses, axis=0).tolist()
    return {"lists": lists, "held_out_loss": {"before": before, "after": after}}


@torch.enable_grad()
def _fit_member(
    member: nn.Module,
    padded: _Padded,
    fitted: Tensor,
    held: Tensor,
    decay: float,
    steps: int,
    generator: torch.Generator,
) -> tuple[float, float]:
    """Keep the weights under which the `held` lists were likeliest, which may be the blank ones.

    Returns their loss before and after.
    """
    live = deepcopy(member).requires_grad_()
    group = {"params": list(live.parameters()), "weight_decay": decay, "decoupled_weight_decay": True}
    optimizer = DenseAdam(live, {}, [group])
    drawn = torch.randint(len(fitted), (steps, _LISTS_IN_A_STEP), generator=generator).to(fitted.device)
    before = best = padded.mean_loss(live, held)
    for step, lists in enumerate(fitted[drawn], start=1):
        live.zero_grad()
        padded.loss(live, lists).backward()
        optimizer.step(_LR * (1 + math.cos(math.pi * (step - 1) / steps)) / 2)
        if (steps - step) % (steps // _CHECKS) == 0 and (now := padded.mean_loss(live, held)) < best:
            best = now
            member.load_state_dict(live.state_dict())
    return before, best


@torch.no_grad()
def _padded(reranker: Reranker, parts: Sequence[JudgedLists]) -> _Padded:
    """It sets the features' scales too. The features may take a gigabyte, so they are copied only once."""
    device = reranker.means.device

    def joined(arrays: Iterable[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays))).to(device)

    lengths = joined(part.lengths for part in parts)
    is_real = torch.arange(int(lengths.max()), device=device) < lengths[:, None]

    def padded(values: Tensor, filler: float) -> Tensor:
        return values.new_full(is_real.shape, filler).masked_scatter_(is_real, values)

    features = torch.zeros(*is_real.shape, len(reranker.means), device=device)
    counts = [len(part.lengths) for part in parts]
    for part, block, mask in zip(parts, features.split(counts), is_real.split(counts), strict=True):
        block[mask] = torch.as_tensor(part.features, device=device)
    _standardise(reranker, features, is_real)
    scores = joined(part.scores for part in parts)
    return _Padded(padded(scores, _ABSENT), features, padded(joined(part.gains for part in parts).float(), 0))


def _standardise(reranker: Reranker, features: Tensor, is_real: Tensor) -> None:
    """Measure the real entries' features, and scale them in place."""
    blocks = list(zip(features.split(_BLOCK_LISTS), is_real.split(_BLOCK_LISTS), strict=True))
    count = is_real.sum()
    means = torch.stack([block.sum((0, 1), dtype=torch.float64) for block, _ in blocks]).sum(0) / count
    squares = torch.stack([(block[mask] - means).square_().sum(0) for block, mask in blocks]).sum(0)
    deviations = (squares / (count - 1)).sqrt()
    reranker.means.copy_(means)
    reranker.scales.copy_(torch.where(deviations > 1e-5, 1 / deviations, 0))
    for block, mask in blocks:
        block.copy_(reranker.standardised(block).mul_(mask[:, :, None]))
