"""How much each click of a support set counts, by its bearing on the query."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import strongest
from dist_rec.data.articles.lists import Lists
from dist_rec.models.pair_scorer import PairScorer
from dist_rec.models.polar_hybrid.views import Views, stacked

USES = ("listed", "searched", "feed")
_RANDOM_PAIRS = 4096
_SURE_BEARING = 3.0  # of every click on a query that has no word to judge it by
_MOST_CLICKS = 64  # of a list; further ones cost time and change next to nothing
_GATE_FLOOR = 0.015  # up to here a click counts for nothing, or many stray ones would add up
_USUAL_SLOPE, _USUAL_BEARING, _USUAL_CAUTION = 4.0, 1.2, 0.5


class ClickWeights(NamedTuple):
    """Each field is a view of one vector, which is what is fitted and saved."""

    slopes: (
        Tensor  # of the gate: for each similarity to the query, that to the other likes, and the set's size
    )
    bias: Tensor
    caution: Tensor  # the log of what the gates' sum is increased by, so that a few weak clicks stay weak
    similarities: Tensor  # the weights of a candidate's similarities to a click
    priors: Tensor  # of a feed, which has no query to bring any

    @classmethod
    def of(cls, vector: Tensor, similarities: int) -> "ClickWeights":
        sizes = [similarities + 2, 1, 1, similarities]
        return cls(*vector.split([*sizes, len(vector) - sum(sizes)]))

    @staticmethod
    def usual(use: str, similarities: list[float], priors: int) -> Tensor:
        """Where fitting starts, and what a model keeps that had nothing to fit them on."""
        count = len(similarities)
        gate = [
            *[_USUAL_SLOPE / count] * count,
            0,
            0.5,
            -_USUAL_SLOPE * _USUAL_BEARING,
            np.log(_USUAL_CAUTION),
        ]
        if use == "feed":
            gate = [*[0] * count, 0, 0, 0, np.log(0.01)]
        return torch.tensor([*gate, *similarities, *[0] * priors], dtype=torch.float32)

    def gates(self, bearings: Tensor) -> Tensor:
        return (torch.sigmoid(bearings @ self.slopes + self.bias) - _GATE_FLOOR).relu()

    def shares(self, gates: Tensor, signs: Tensor, owners: Tensor, lists: int) -> Tensor:
        """The weight of each click. Those of a list add up to less than 1."""
        totals = gates.new_zeros(lists).index_add(0, owners, gates * signs.abs())
        return gates * signs / (self.caution.exp() + totals[owners])


def signs(lists: Lists, dislike: float) -> np.ndarray:
    """The labels over their set's largest, if that is above 1. A label of 0 counts as -`dislike`."""
    labels, largest = lists.support_labels, np.ones(len(lists), np.float32)
    np.maximum.at(largest, lists.support.owners, np.abs(labels))
    return np.where(labels == 0, -dislike, labels / largest[lists.support.owners]).astype(np.float32)


class Bearings:
    """A click's similarities, each as the arcsinh of its standard score among random pairs of articles."""

    def __init__(self, known: Views) -> None:
        self.known = known
        left, right = np.random.default_rng(0).integers(len(known.tokens), size=(2, _RANDOM_PAIRS))
        scores = stacked(list(known.similarities(known).values()), left, right)
        self.means = scores.mean(0)
        self.deviations = scores.std(0).clip(min=1e-3)

    def of(self, lists: Lists, asked: Views | None, similarities: list[PairScorer]) -> np.ndarray:
        """[clicks, similarities + 2]. Without `asked` the lists have no query."""
        clicks, queries = lists.support.values, lists.queries[lists.support.owners]
        bearings = np.zeros((len(clicks), len(similarities) + 2), np.float32)
        if asked is not None:
            scores = stacked(similarities, queries, clicks)
            bearings[:, :-2] = np.arcsinh((scores - self.means) / self.deviations)
            bearings[~asked.embedding[queries].any(1), :-2] = _SURE_BEARING
        bearings[:, -2] = self._on_other_likes(lists)
        # Among many clicks, some bear on the query by chance.
        bearings[:, -1] = -np.log(lists.support.lengths[lists.support.owners])
        return bearings

    def _on_other_likes(self, lists: Lists) -> np.ndarray:
        """By the cosine to their sum. It is 0 for a lone like."""
        support, vectors = lists.support, self.known.embedding
        is_liked = (lists.support_labels > 0).astype(np.float32)
        sums = csr_array((is_liked, support.values, support.offsets), (len(lists), len(vectors))) @ vectors
        own = vectors[support.values]
        others = sums[support.owners] - own * is_liked[:, None]
        norms = np.linalg.norm(others, axis=1)
        cosines = (own * others).sum(1) / norms.clip(min=1e-3)
        return np.arcsinh((cosines - self.means[0]) / self.deviations[0]) * (norms > 1e-3)


def click_shares(weights: ClickWeights, bearings: np.ndarray, lists: Lists, dislike: float) -> np.ndarray:
    """The weight of each support article."""
    gates = weights.gates(torch.from_numpy(bearings)).numpy()
    gates = gates * _is_among_strongest(lists.support, gates)
    arrays = gates, signs(lists, dislike), lists.support.owners
    gates_kept, labels, owners = map(torch.from_numpy, arrays)
    return weights.shares(gates_kept, labels, owners, len(lists)).numpy()


def _is_among_strongest(support: Ragged, gates: np.ndarray) -> np.ndarray:
    if support.lengths.max(initial=0) <= _MOST_CLICKS:
        return np.ones(len(gates), bool)
    kept = strongest(csr_array((gates, support.values, support.offsets)), _MOST_CLICKS)
    return Ragged(kept.indices, kept.indptr).contains(support.owners, support.values)
