"""Counting the cohorts' likes, and choosing from the data how far each column is to be trusted.

The choice is made on the newest rows. A column should tell what a user took from what others took at the
time, by counts that leave that user out. So a column that says nothing gets no say.
"""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from scipy.optimize import minimize
from scipy.special import expit

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import RECENT_SHARE
from dist_rec.data.profiles.cohorts import FEWEST_USERS, Cohorts
from dist_rec.data.profiles.lifts import FEWEST_LIKES, ProfileLifts, log_lift
from dist_rec.data.views import TrainingData

_PRIORS = 2.0 ** np.arange(-1, 9)  # in likes
_MOST_WEIGHT = 1.5
_PAIRS = 20_000


class _Pairs(NamedTuple):
    """A user, an item that they liked lately, and one that anybody did."""

    users: np.ndarray
    liked: np.ndarray
    other: np.ndarray
    likes_other: np.ndarray


def measure_lifts(data: TrainingData) -> ProfileLifts:
    """The data must have profiles."""
    profiles = data.profiles()
    cohorts, listed = Cohorts.of(profiles)
    blocks = map(_distinct_likes, data.all_histories())
    items, lengths, times = map(np.concatenate, zip(*blocks, strict=True))
    places = pc.index_in(data.user_ids().cast(profiles.ids.type), profiles.ids).fill_null(len(listed))
    members = listed.followed_by(Ragged.empty(1)).take(places.to_numpy())  # a user may have no profile
    return lifts_of(Ragged.from_lengths(items, lengths), times, members, cohorts.columns, data.sizes.items)


def _distinct_likes(users: Histories) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the users' liked items, how many each has, and their last times. The rows may have repeats."""
    liked = users.positives
    pairs = (liked.owners << 32) + liked.values
    order = pairs.argsort(kind="stable")
    last = order[np.flatnonzero(np.diff(pairs[order], append=-1))]
    lengths = np.bincount(liked.owners[last], minlength=len(users))
    return liked.values[last], lengths, users.times[users.liked][last]


def lifts_of(
    likes: Ragged, times: np.ndarray, members: Ragged, columns: np.ndarray, items: int
) -> ProfileLifts:
    """`likes` are each user's distinct items, at these `times`, and `members` each user's cohorts."""
    counted, is_compared = _counted_members(members, likes.lengths > 0, len(columns))
    matrix = counts_matrix(likes, items)
    table = (counts_matrix(counted, len(columns)).T @ matrix).tocsr().sorted_indices()
    item_likes = is_compared.astype(np.float32) @ matrix
    shares = table.sum(1) / max(1, item_likes.sum())
    cells = table.tocoo()
    is_stored = cells.data >= FEWEST_LIKES
    keys = (cells.row[is_stored].astype(np.int64) << 32) + cells.col[is_stored]
    arrays = {
        "cells": np.append(keys, np.iinfo(np.int64).max),
        "observed": np.append(cells.data[is_stored], 0).astype(np.float32),
        "item_likes": item_likes.astype(np.float32),
        "shares": shares.astype(np.float32),
        "columns": columns,
        "priors": np.ones(len(columns), np.float32),
        "weights": np.zeros(len(columns), np.float32),
        "members.values": members.values.astype(np.int32),
        "members.offsets": members.offsets,
    }
    if (pairs := _recent_pairs(likes, times, counted.lengths > 0)) is not None:
        priors, weights = _fit(ProfileLifts(arrays), pairs, counted.take(pairs.users), columns)
        arrays["priors"] = priors[columns].astype(np.float32)
        arrays["weights"] = (weights[columns] * (shares > 0)).astype(np.float32)
    return ProfileLifts(arrays)


def _counted_members(members: Ragged, has_likes: np.ndarray, cohorts: int) -> tuple[Ragged, np.ndarray]:
    """Return the users' cohorts that may have a lift, and the users whom those are compared with.

    Users who have a profile are often the keener ones, so they are compared with each other where that is
    possible. A cohort of nearly all of them would give the few others away, as a small one would its own.
    """
    members = members.where(has_likes[members.owners])
    sizes = np.bincount(members.values, minlength=cohorts)
    for is_compared in members.lengths > 0, has_likes:
        is_usable = np.minimum(sizes, is_compared.sum() - sizes) >= FEWEST_USERS
        if is_usable.any():
            break
    return members.where(is_usable[members.values]), is_compared


def _recent_pairs(likes: Ragged, times: np.ndarray, is_member: np.ndarray) -> _Pairs | None:
    """Each user is drawn equally often, however many rows they have."""
    owners = likes.owners
    times = np.nan_to_num(times, nan=-np.inf)
    if not is_member.any():
        return None
    is_recent = times >= np.quantile(times[is_member[owners]], 1 - RECENT_SHARE, method="inverted_cdf")
    recent = likes.where(is_recent)
    rng = np.random.default_rng(0)
    users = rng.choice(np.flatnonzero(is_member & (recent.lengths > 0)), _PAIRS)
    liked = recent.values[recent.offsets[users] + rng.integers(recent.lengths[users])]
    other = rng.choice(recent.values, _PAIRS)
    drawn, places = np.unique(users, return_inverse=True)
    return _Pairs(users, liked, other, likes.take(drawn).contains(places, other))


def _fit(
    lifts: ProfileLifts, pairs: _Pairs, cohorts: Ragged, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's prior, chosen alone, and the weights, which share out what columns both say."""
    priors = np.zeros(columns.max() + 1)
    margins = np.zeros((len(pairs.users), len(priors)))
    for column in range(len(priors)):
        own = cohorts.where(columns[cohorts.values] == column)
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
