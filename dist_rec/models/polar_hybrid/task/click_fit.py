"""Fitting the clicks' weights on support sets like real ones: one click or fifty, stale, stray or disliked.

The sets are drawn round validation lists. A genuine click is from the user's feedback, or else one of the
list's positives, which then is no longer asked for.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.models.pair_scorer import Mode, PairScorer
from dist_rec.models.polar_hybrid.clicks import ClickWeights, signs
from dist_rec.models.polar_hybrid.representations import stacked
from dist_rec.models.polar_hybrid.scoring import Scoring
from dist_rec.recommend.related import query_scores
from dist_rec.search.selection import best_listed

_MOST_LISTS = 512
_FEWEST_LISTS = 10
_BEST_RIVALS = 32  # of a list
_SAMPLED_RIVALS = 32  # they stand for all that follow the best
_MOST_CLICKS = 50
_L2_PENALTY = 0.2  # log-likelihood that moving a weight by 1 must gain
_LEAST_SIMILARITY = 0.1  # of its default weight, so that a relevant click always has an effect


class Mix(NamedTuple):
    """A kind of support set: the most clicks of each sort that it has, and its weight in the loss."""

    genuine: int = 0
    stray: int = 0  # at random, or by popularity
    stale: int = 0  # the positives of another list
    disliked: int = 0  # candidates that the query ranks high, and that are no positives
    weight: float = 1.0


_STRAY_MIXES = (
    Mix(stray=1),
    Mix(2, stray=3),
    Mix(3, stray=40, stale=7),
    Mix(stray=50),
    Mix(stale=10),
    Mix(2, disliked=2),
)
_MIXES = {
    # Given candidates were already chosen for the query, and most calls bring a user's real feedback.
    "listed": (Mix(_MOST_CLICKS, weight=24), Mix(1, weight=2), *_STRAY_MIXES),
    "searched": (Mix(_MOST_CLICKS), Mix(1), *_STRAY_MIXES),
    "feed": (Mix(_MOST_CLICKS), Mix(1), Mix(4, stray=2)),
}


class _Examples(NamedTuple):
    """Lists with their candidates and clicks."""

    lists: int
    owners: Tensor  # of each candidate, as are the next four
    scores: Tensor
    rivals: Tensor  # how many it stands for; 0 for a positive
    priors: Tensor
    gains: Tensor
    click_owners: Tensor  # of each click, as are the next three
    to_query: Tensor
    click_features: Tensor
    signs: Tensor
    pair_clicks: Tensor  # of each pair of a click and a candidate of its list, as are the next two
    pair_candidates: Tensor
    similarities: Tensor

    def loss(self, weights: ClickWeights, cooling: Tensor) -> Tensor:
        """Each positive competes with its list's candidates that are none.

        `cooling` scales a list's scores down as its clicks gain weight, which changes no order.
        Without it, clicks could outweigh the query only by making the likelihood too sure of itself.
        """
        shares = weights.shares(weights.gates(self.click_features), self.signs, self.click_owners, self.lists)
        terms = self.similarities @ weights.similarities
        if (self.signs < 0).any():
            beyond = (terms - (self.to_query @ weights.similarities)[self.pair_clicks]).relu()
            terms = torch.where(self.signs[self.pair_clicks] < 0, beyond, terms)
        terms = terms * shares.index_select(0, self.pair_clicks)
        scores = (self.scores + self.priors @ weights.priors).index_add(0, self.pair_candidates, terms)
        click_mass = shares.new_zeros(self.lists).index_add(0, self.click_owners, shares.abs())
        scores = scores / (1 + cooling * click_mass)[self.owners]
        highest = scores.new_zeros(self.lists).scatter_reduce(
            0, self.owners, scores.detach(), "amax", include_self=False
        )
        scores = scores - highest[self.owners]
        rivals = scores.new_zeros(self.lists).index_add(0, self.owners, scores.exp() * self.rivals)
        return (self.gains * F.softplus((rivals + 1e-30).log()[self.owners] - scores)).sum()


def fit_clicks(
    mode: Mode,
    start: Tensor,
    scoring: Scoring,
    query: PairScorer,
    candidates: Callable[[Lists], Ragged],
    lists: Lists,
    dislike: float,
    rng: np.random.Generator,
) -> Tensor:
    """Return a vector of `ClickWeights` that maximises the likelihood of the positives, near `start`."""
    lists = lists.take(np.arange(min(len(lists), _MOST_LISTS))).without_answers()
    has_clicks = lists.support.where(lists.support_labels > 0).lengths > 0
    positives = lists.articles.where(lists.labels > 0)
    lists = lists.take(np.flatnonzero(has_clicks | (positives.lengths > 1) | (mode == "feed")))
    if len(lists) < _FEWEST_LISTS:
        return start
    drawing = SupportSets(lists, len(scoring.encoded.articles.tokens), mode == "feed", rng)
    if mode != "feed":
        found = candidates(lists)
        best, scores = best_listed(found, query_scores(query, lists, found), found.lengths.max())
    parts = []
    for mix in _MIXES[mode]:
        if mode == "feed":
            drawn = drawing.draw(mix, Ragged.empty(len(lists)))
            found = candidates(drawn)
            best = best_listed(found, rng.random(len(found.values)), found.lengths.max()).items
            scores = np.zeros(len(found.values), np.float32)
        else:
            drawn = drawing.draw(mix, best)
        parts.append(_examples(scoring, drawn, best, scores, mix.weight, dislike, mode == "feed"))
    return _maximised(parts, start, len(scoring.similarities), sum(mix.weight for mix in _MIXES[mode]))


class SupportSets:
    def __init__(self, lists: Lists, articles: int, is_feed: bool, rng: np.random.Generator) -> None:
        self.lists = lists
        self.articles = articles
        self.is_feed = is_feed  # in a feed, the query is one more click
        self.rng = rng
        self.positives = lists.articles.where(lists.labels > 0)
        self.feedback = lists.support.places

    def draw(self, mix: Mix, ranked: Ragged) -> Lists:
        """Return the lists with such support sets. `ranked` are their candidates, best first."""
        sets = [self._one(row, mix, ranked[row]) for row in range(len(self.lists))]
        labels = np.array([label for one in sets for label in one.values()], np.float32)
        lists = self.lists
        return Lists(
            lists.queries,
            lists.articles,
            lists.labels,
            Ragged.from_lists([list(one) for one in sets]),
            labels,
        )

    def _one(self, row: int, mix: Mix, ranked: np.ndarray) -> dict[int, float]:
        rng = self.rng
        lists = self.lists
        positives = self.positives[row]
        query = int(lists.queries[row])
        places = rng.permutation(self.feedback[row])
        genuine = list(
            zip(lists.support.values[places].tolist(), lists.support_labels[places].tolist(), strict=True)
        )
        if not genuine:
            count = rng.integers(1, max(1, len(positives) // 2) + 1) * (len(positives) > 1)
            genuine = [(article, 1.0) for article in rng.permutation(positives)[:count].tolist()]
        if self.is_feed:
            genuine.insert(0, (query, 1.0))
        strays = rng.integers(self.articles, size=mix.stray)
        popular = rng.choice(self.positives.values, mix.stray)
        strays = np.where(rng.random(mix.stray) < 0.5, strays, popular)
        stale = rng.permutation(self.positives[int(rng.integers(len(lists)))])[: mix.stale]
        disliked = rng.permutation(ranked[:20][~np.isin(ranked[:20], positives)])[: mix.disliked]
        labels = dict.fromkeys([*strays.tolist(), *stale.tolist()], 1.0) | dict.fromkeys(
            disliked.tolist(), 0.0
        )
        for article in query, *positives.tolist():
            labels.pop(article, None)
        return labels | dict(genuine[: mix.genuine])


def _examples(
    scoring: Scoring,
    lists: Lists,
    ranked: Ragged,
    scores: np.ndarray,
    weight: float,
    dislike: float,
    is_feed: bool,
) -> _Examples:
    """Each list keeps its positives, and some of its other candidates as their rivals."""
    labels = lists.with_articles(ranked).labels.clip(min=0)
    places = np.arange(len(labels)) - ranked.offsets[ranked.owners]
    every = np.ceil((ranked.lengths - _BEST_RIVALS) / _SAMPLED_RIVALS).clip(min=1)[ranked.owners]
    rivals = np.where(places < _BEST_RIVALS, 1, every * (places % every == 0)) * (labels == 0)
    keep = ((rivals > 0) | (labels > 0)) & ~lists.support.contains(ranked.owners, ranked.values)
    found = ranked.where(keep)
    labels = labels[keep]
    gains = weight * labels / np.bincount(found.owners, labels, len(found)).clip(min=1e-9)[found.owners]
    pairs = found.places.take(lists.support.owners)
    sides = lists.support.values[pairs.owners], found.values[pairs.values]
    similarities = list(scoring.similarities.values())
    arrays = (
        found.owners,
        scores[keep],
        rivals[keep].astype(np.float32),
        stacked(list(scoring.encoded.articles.priors().values()), found.values, found.values) * is_feed,
        gains.astype(np.float32),
        lists.support.owners,
        stacked(similarities, lists.queries[lists.support.owners], lists.support.values) * (not is_feed),
        scoring.click_features(lists, has_query=not is_feed),
        signs(lists, dislike),
        pairs.owners,
        pairs.values,
        stacked(similarities, *sides),
    )
    return _Examples(len(lists), *map(torch.from_numpy, arrays))


def _maximised(parts: list[_Examples], start: Tensor, similarities: int, mixes: float) -> Tensor:
    """The optimiser moves each weight in units of its `scales`. Its last value is the cooling."""
    lowest = torch.full_like(start, -torch.inf)
    scales = torch.ones_like(start)
    default = ClickWeights.of(start, similarities)
    bounds = ClickWeights.of(lowest, similarities)
    bounds.slopes.zero_()
    bounds.similarities.copy_(_LEAST_SIMILARITY * default.similarities)
    ClickWeights.of(scales, similarities).similarities.fill_(max(1, float(default.similarities.sum())))

    @torch.enable_grad()
    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        moves = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        weights = ClickWeights.of(start + scales * moves[:-1], similarities)
        loss = torch.stack([part.loss(weights, moves[-1]) for part in parts]).sum() / mixes
        loss = loss + _L2_PENALTY * moves[:-1].square().sum()
        return loss.item(), torch.autograd.grad(loss, moves)[0].double().numpy()

    limits = [(low, None) for low in (*((lowest - start) / scales).tolist(), 0)]
    found = minimize(
        cost, np.zeros(len(limits)), jac=True, bounds=limits, options={"maxfun": 60, "ftol": 1e-6}
    )
    return start + scales * torch.tensor(found.x[:-1], dtype=torch.float32)
