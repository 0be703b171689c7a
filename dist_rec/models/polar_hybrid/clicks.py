"""How much each click of a support set counts, by its relevance to the query."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import strongest
from dist_rec.data.articles.lists import Lists
from dist_rec.models.pair_scorer import Mode, PairScorer
from dist_rec.models.polar_hybrid.representations import Representations, stacked

MODES: tuple[Mode, ...] = "listed", "searched", "feed"
_RANDOM_PAIRS = 4096
_DEFAULT_RELEVANCE = 3.0  # of every click on a query that has no word to judge it by
_MOST_CLICKS = 64  # of a list; further ones cost time and change next to nothing
_GATE_FLOOR = 0.015  # up to here a click counts for nothing, or many stray ones would add up
_DEFAULT_SLOPE = 4.0
_DEFAULT_THRESHOLD = 1.2  # the relevance at which the gate is half open
_DEFAULT_SMOOTHING = 0.5


class ClickWeights(NamedTuple):
    """Each field is a view of one vector, which is what is fitted and saved."""

    slopes: Tensor  # of the gate, for each of the `ClickFeatures`
    bias: Tensor
    log_smoothing: Tensor  # the smoothing is added to the gates' sum, so that a few weak clicks stay weak
    similarities: Tensor  # the weights of a candidate's similarities to a click
    priors: Tensor  # of a feed, which has no query to bring any

    @classmethod
    def of(cls, vector: Tensor, similarities: int) -> "ClickWeights":
        sizes = [similarities + 2, 1, 1, similarities]
        return cls(*vector.split([*sizes, len(vector) - sum(sizes)]))

    @staticmethod
    def default(mode: Mode, similarities: list[float], priors: int) -> Tensor:
        """Fitting starts here, and a model keeps these if it had nothing to fit them on."""
        count = len(similarities)
        slopes = [_DEFAULT_SLOPE / count] * count
        gate = [*slopes, 0, 0.5, -_DEFAULT_SLOPE * _DEFAULT_THRESHOLD, np.log(_DEFAULT_SMOOTHING)]
        if mode == "feed":
            gate = [*[0] * count, 0, 0, 0, np.log(0.01)]
        return torch.tensor([*gate, *similarities, *[0] * priors], dtype=torch.float32)

    def gates(self, features: Tensor) -> Tensor:
        return (torch.sigmoid(features @ self.slopes + self.bias) - _GATE_FLOOR).relu()

    def shares(self, gates: Tensor, signs: Tensor, owners: Tensor, lists: int) -> Tensor:
        """Return the weight of each click. Those of a list add up to less than 1."""
        totals = gates.new_zeros(lists).index_add(0, owners, gates * signs.abs())
        return gates * signs / (self.log_smoothing.exp() + totals[owners])


def signs(lists: Lists, dislike: float) -> np.ndarray:
    """Return the labels over their set's largest, if that is above 1. A label of 0 counts as -`dislike`."""
    labels = lists.support_labels
    largest = np.ones(len(lists), np.float32)
    np.maximum.at(largest, lists.support.owners, np.abs(labels))
    return np.where(labels == 0, -dislike, labels / largest[lists.support.owners]).astype(np.float32)


class ClickFeatures:
    """A click's similarities, each as the arcsinh of its standard score among random pairs of articles."""

    def __init__(self, articles: Representations) -> None:
        self.articles = articles
        left, right = np.random.default_rng(0).integers(len(articles.tokens), size=(2, _RANDOM_PAIRS))
        scores = stacked(list(articles.similarities(articles).values()), left, right)
        self.means = scores.mean(0)
        self.deviations = scores.std(0).clip(min=1e-3)

    def of(self, lists: Lists, queries: Representations | None, similarities: list[PairScorer]) -> np.ndarray:
        """Return a row for each click: its similarities to the query and to other likes, and the set's size.

        Without `queries` the lists are feeds.
        """
        clicks = lists.support.values
        owners = lists.support.owners
        numbers = lists.queries[owners]
        features = np.zeros((len(clicks), len(similarities) + 2), np.float32)
        if queries is not None:
            scores = stacked(similarities, numbers, clicks)
            features[:, :-2] = np.arcsinh((scores - self.means) / self.deviations)
            features[~queries.embedding[numbers].any(1), :-2] = _DEFAULT_RELEVANCE
        features[:, -2] = self._to_other_likes(lists)
        # Among many clicks, some are near the query by chance.
        features[:, -1] = -np.log(lists.support.lengths[owners])
        return features

    def _to_other_likes(self, lists: Lists) -> np.ndarray:
        """Compare each click with the sum of the other likes. The result is 0 for a lone like."""
        support = lists.support
        vectors = self.articles.embedding
        is_liked = (lists.support_labels > 0).astype(np.float32)
        sums = csr_array((is_liked, support.values, support.offsets), (len(lists), len(vectors))) @ vectors
        own = vectors[support.values]
        others = sums[support.owners] - own * is_liked[:, None]
        norms = np.linalg.norm(others, axis=1)
        cosines = (own * others).sum(1) / norms.clip(min=1e-3)
        return np.arcsinh((cosines - self.means[0]) / self.deviations[0]) * (norms > 1e-3)


def click_shares(weights: ClickWeights, features: np.ndarray, lists: Lists, dislike: float) -> np.ndarray:
    """Return the weight of each support article."""
    gates = weights.gates(torch.from_numpy(features)).numpy()
    gates = gates * _is_among_strongest(lists.support, gates)
    arrays = gates, signs(lists, dislike), lists.support.owners
    gates_kept, labels, owners = map(torch.from_numpy, arrays)
    return weights.shares(gates_kept, labels, owners, len(lists)).numpy()


def _is_among_strongest(support: Ragged, gates: np.ndarray) -> np.ndarray:
    if support.lengths.max(initial=0) <= _MOST_CLICKS:
        return np.ones(len(gates), bool)
    kept = strongest(csr_array((gates, support.values, support.offsets)), _MOST_CLICKS)
    return Ragged(kept.indices, kept.indptr).contains(support.owners, support.values)
