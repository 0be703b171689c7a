"""What a log says of each item that its user has had: how often, how lately, and whether it is due again.

Ages are in days. An item counts once in a basket, however many lines it has there.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit

HALF_LIVES = 2.0, 7.0, 28.0, 112.0  # days
BASKET_DECAYS = 0.6, 0.85, 0.96  # for each later basket
_FADINGS = len(HALF_LIVES) + len(BASKET_DECAYS)
_WEEK = 1  # these are places among the fadings
_MONTH = 2
_SEASON = 3
_SLOWEST = _FADINGS - 1
_MINUTES = 24 * 60

# The columns of a pair's counts. `FADED` is the first of one for each fading.
(
    BASKETS,
    SESSIONS,
    LAST_AGE,
    FIRST_AGE,
    LAST_GAP,
    LAST_BACK,  # the baskets that follow its last
    FIRST_BACK,
    LAST_SIZE,  # the rows of its last basket
    LAST_QUANTITY,
    IN_LAST_SESSION,
    HITS,
    WEEK_HITS,
    SEASON_HITS,
    HIT_AGE,
    WEEK_ROWS,
    RECENT_WEIGHT,
    FADED,
) = range(17)
# The columns of a user's counts.
USER_BASKETS, USER_ROWS, USER_HITS, USER_LAST_AGE, USER_FIRST_AGE, LAST_SESSION, USER_FADED = range(7)
PAIR_FEATURES = 23 + _FADINGS
_OF_LAST_BASKET = 3  # the mean of so many of its items' features, from the last column back
USER_FEATURES = 10 + _OF_LAST_BASKET


class Logs(NamedTuple):
    """Users' positives, oldest first."""

    offsets: Array  # int64
    items: Array  # int32, as are the baskets and the sessions
    baskets: Array
    sessions: Array
    is_hit: Array
    ages: Array  # float32, as are the rest
    weights: Array
    quantities: Array


class Counts(NamedTuple):
    """A pair is a user and an item that they have had."""

    offsets: Array  # each user's pairs, the latest first
    items: Array
    pairs: Array
    users: Array


@njit(nogil=True, cache=True)
def count_pairs(logs: Logs, step: float, places: Array) -> Counts:
    """Count in one pass back through each log. `places` has a -1 for each item, before and after.

    A basket is at least `step` old for each later one, so rows that come without times look like others.
    """
    offsets = np.zeros(len(logs.offsets), np.int64)
    items = np.empty(len(logs.items), np.int32)
    pairs = np.zeros((len(logs.items), FADED + _FADINGS), np.float32)
    users = np.zeros((len(offsets) - 1, USER_FADED + _FADINGS), np.float32)
    last_met = np.full((len(logs.items), 2), -1, np.int64)  # the basket of a pair's hit, and its session
    fadings = np.empty(_FADINGS, np.float32)
    count = 0
    for user, totals in enumerate(users):
        first = logs.offsets[user]
        end = logs.offsets[user + 1]
        back = 0
        while end > first:
            start = end - 1
            while start > first and logs.baskets[start - 1] == logs.baskets[start]:
                start -= 1
            age = max(logs.ages[start], back * step)
            session = logs.sessions[start]
            is_last_session = session == logs.sessions[logs.offsets[user + 1] - 1]
            for place, half_life in enumerate(HALF_LIVES):
                fadings[place] = 0.5 ** (age / half_life)
            for place, decay in enumerate(BASKET_DECAYS):
                fadings[len(HALF_LIVES) + place] = decay**back
            for row in range(start, end):
                item = logs.items[row]
                if places[item] < 0:
                    places[item] = count
                    items[count] = item
                    pairs[count, LAST_AGE] = age
                    pairs[count, LAST_BACK] = back
                    pairs[count, LAST_SIZE] = end - start
                    count += 1
                pair = pairs[places[item]]
                met = last_met[places[item]]
                if not pair[BASKETS] or pair[FIRST_BACK] != back:
                    if pair[BASKETS] == 1:
                        pair[LAST_GAP] = age - pair[LAST_AGE]
                    pair[BASKETS] += 1
                    pair[SESSIONS] += met[1] != session
                    pair[IN_LAST_SESSION] += is_last_session
                    pair[FIRST_AGE] = age
                    pair[FIRST_BACK] = back
                    met[1] = session
                    for place in range(_FADINGS):
                        pair[FADED + place] += fadings[place]
                    totals[USER_ROWS] += 1
                if logs.is_hit[row] and met[0] != back:
                    if not pair[HITS]:
                        pair[HIT_AGE] = age
                    pair[HITS] += 1
                    pair[WEEK_HITS] += fadings[_WEEK]
                    pair[SEASON_HITS] += fadings[_SEASON]
                    met[0] = back
                    totals[USER_HITS] += 1
                if pair[LAST_BACK] == back:
                    pair[LAST_QUANTITY] += logs.quantities[row]
                pair[WEEK_ROWS] += fadings[_WEEK]
                pair[RECENT_WEIGHT] += fadings[0] * logs.weights[row]
            if not back:
                totals[USER_LAST_AGE] = age
            totals[USER_FIRST_AGE] = age
            totals[LAST_SESSION] += is_last_session
            for place in range(_FADINGS):
                totals[USER_FADED + place] += fadings[place]
            back += 1
            end = start
        totals[USER_BASKETS] = back
        offsets[user + 1] = count
        for item in items[offsets[user] : count]:
            places[item] = -1
    return Counts(offsets, items[:count], pairs[:count], users)


@njit(nogil=True, cache=True, error_model="numpy")
def habit_features(
    counts: Counts, item_gaps: Array, item_quantities: Array, of_items: Array
) -> tuple[Array, Array, Array]:
    """Return the features of the pairs and of the users, and each pair's strength, which is a faded count.

    The items' usual gaps, mean log quantities and features are given. A last row of zeros follows the pairs,
    for an item that the user never had.
    """
    of_pairs = np.zeros((len(counts.items) + 1, PAIR_FEATURES), np.float32)
    of_users = np.zeros((len(counts.users), USER_FEATURES), np.float32)
    strengths = np.zeros(len(of_pairs), np.float32)
    for user, totals in enumerate(counts.users):
        own = range(counts.offsets[user], counts.offsets[user + 1])
        if not len(own):
            continue
        hit_share = totals[USER_HITS] / totals[USER_ROWS]
        usual_excess = 0.0
        for place in own:
            usual_excess += _log(counts.pairs[place, LAST_QUANTITY]) - item_quantities[counts.items[place]]
        usual_excess /= len(own) + 3
        for place in own:
            pair = counts.pairs[place]
            item = counts.items[place]
            item_gap = item_gaps[item]
            age = pair[LAST_AGE]
            gap = (pair[FIRST_AGE] - age + 0.5 * item_gap) / (pair[BASKETS] - 0.5)
            row = of_pairs[place]
            row[0] = 1
            row[1] = _log(pair[BASKETS] - 1)
            row[2] = _log(pair[SESSIONS] - 1)
            row[3] = _log(age)
            row[4] = _log(age * _MINUTES)
            row[5] = _log(pair[FIRST_AGE])
            row[6] = _log(pair[LAST_BACK])
            row[7] = 1 / (1 + pair[LAST_BACK])
            row[8] = math.sqrt(pair[BASKETS] / totals[USER_BASKETS])
            row[9] = pair[BASKETS] / (pair[FIRST_BACK] + 2)
            row[10] = _log(gap)
            row[11] = _log(pair[LAST_GAP])
            row[12] = _log(4 * age / (gap + 0.1))
            row[13] = _log(4 * age / (item_gap + 0.1))
            row[14] = _log(pair[HITS])
            row[15] = _log(4 * pair[WEEK_HITS])
            row[16] = _log(4 * pair[SEASON_HITS])
            row[17] = 1 / (1 + pair[HIT_AGE] / 4) if pair[HITS] else 0
            row[18] = _log(pair[WEEK_ROWS])
            row[19] = _log(pair[RECENT_WEIGHT])
            row[20] = _log(pair[LAST_QUANTITY]) - item_quantities[item] - usual_excess
            row[21] = _log(pair[LAST_SIZE] - 1)
            row[22] = _log(pair[IN_LAST_SESSION])
            for fading in range(_FADINGS):
                faded = pair[FADED + fading]
                if fading < len(HALF_LIVES):
                    row[23 + fading] = _log(4 * faded)
                else:
                    row[23 + fading] = math.sqrt(faded / totals[USER_FADED + fading])
            strengths[place] = pair[FADED + _SLOWEST] + 2 * (1 - hit_share) * pair[SEASON_HITS]
        row = of_users[user]
        row[0] = _log(totals[USER_BASKETS])
        row[1] = _log(totals[USER_LAST_AGE])
        row[2] = 1 - len(own) / totals[USER_ROWS]
        row[3] = _log(totals[USER_ROWS] / totals[USER_BASKETS])
        row[4] = _log(len(own))
        row[5] = _log(totals[USER_FADED + _WEEK])
        row[6] = _log(totals[USER_FADED + _MONTH])
        row[7] = hit_share
        row[8] = _log((totals[USER_FIRST_AGE] - totals[USER_LAST_AGE] + 5) / (totals[USER_BASKETS] - 0.7))
        row[9] = _log(totals[LAST_SESSION])
        latest = 0
        while latest < len(own) and not counts.pairs[counts.offsets[user] + latest, LAST_BACK]:
            latest += 1
        for item in counts.items[counts.offsets[user] : counts.offsets[user] + latest]:
            for column in range(1, _OF_LAST_BASKET + 1):
                row[-column] += of_items[item, -column] / latest
    return of_pairs, of_users, strengths


@njit(nogil=True, cache=True)
def write_habits(
    counts: Counts,
    of_pairs: Array,
    of_users: Array,
    of_items: Array,
    offsets: Array,
    items: Array,
    places: Array,
    features: Array,
    first: int,
) -> Array:
    """Write the features of each user's listed items from the column `first` on, and return their pairs.

    The pair of an item that the user never had is -1. `places` is as for `count_pairs`.
    """
    listed_pairs = np.empty(len(items), np.int32)
    second = first + PAIR_FEATURES
    third = second + USER_FEATURES
    for user in range(len(of_users)):
        for pair in range(counts.offsets[user], counts.offsets[user + 1]):
            places[counts.items[pair]] = pair
        for row in range(offsets[user], offsets[user + 1]):
            item = items[row]
            listed_pairs[row] = places[item]
            of_pair = of_pairs[places[item]]
            for column in range(PAIR_FEATURES):
                features[row, np.uint64(first + column)] = of_pair[column]
            for column in range(USER_FEATURES):
                features[row, np.uint64(second + column)] = of_users[user, column]
            for column in range(of_items.shape[1]):
                features[row, np.uint64(third + column)] = of_items[np.uint32(item), column]
        for pair in range(counts.offsets[user], counts.offsets[user + 1]):
            places[counts.items[pair]] = -1
    return listed_pairs


@njit(forceinline=True)
def _log(value: float) -> float:
    """Return log(1 + value), which is 0 for nothing."""
    return math.log(np.float32(1 + value))
