"""Choosing from the data how far each column of the profiles is to be trusted.

The choice is made on the newest rows. A column should tell what a user took from what others took at the
time, by counts that leave that user out. So a column that says nothing gets no say.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from dist_rec.core.ragged import Ragged
from dist_rec.data.profiles.lifts import ProfileLifts, log_lift

_PRIORS = 2.0 ** np.arange(-1, 9)  # in likes
_MOST_WEIGHT = 1.5


class Pairs(NamedTuple):
    """For each of some users: their cohorts, an item that they liked lately, and one that anybody did."""

    cohorts: Ragged
    liked: np.ndarray
    other: np.ndarray
    likes_other: np.ndarray


def fit_columns(lifts: ProfileLifts, pairs: Pairs, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's prior, chosen alone, and the weights, which share out what columns both say."""
    priors = np.zeros(columns.max() + 1)
    margins = np.zeros((len(pairs.liked), len(priors)))
    for column in range(len(priors)):
        own = pairs.cohorts.where(columns[pairs.cohorts.values] == column)
        rows = own.owners
        liked = lifts.counts(own.values, pairs.liked[rows], True)
        other = lifts.counts(own.values, pairs.other[rows], pairs.likes_other[rows])
        by_prior = [
            np.bincount(rows, log_lift(*liked, prior) - log_lift(*other, prior), len(own))
            / own.lengths.clip(min=1)
            for prior in _PRIORS
        ]
        best = np.argmin([_loss(margin) for margin in by_prior])
        priors[column] = _PRIORS[best]
        margins[:, column] = by_prior[best]

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margin = margins @ weights
        return _loss(margin), -expit(-margin) @ margins

    bounds = [(0, _MOST_WEIGHT)] * len(priors)
    return priors, minimize(loss_and_gradient, np.zeros(len(priors)), jac=True, bounds=bounds).x


def _loss(margins: np.ndarray) -> float:
    """The logistic loss of telling the liked item from the other by the difference of their log lifts."""
    return np.logaddexp(0, -margins).sum()
