"""The re-ranker's features of some items, from their raw counts."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit

# The columns of an item's sums. The attributes have the first four, for the items that share them.
LIKES, ROWS, LATELY, ONE, LIKES_BY_USER, LIKED, GRADES = range(7)
FADED = 7  # six faded sums begin here, and become the last features
OLDEST = 13  # no sum, but the age of the item's first row
SUMS = 14
SHARED = 4
_PRIOR_ROWS = 3  # of the usual rate, added to each item's own
_FADED_PRIORS = 0.05, 0.05, 0.1, 0.1, 0.1, 0.1


class ItemCounts(NamedTuple):
    sums: Array  # [items, SUMS]
    factors: Array  # [SUMS]: they bring the faded sums up to date
    totals: Array  # [SUMS], over all items
    elapsed: float  # on the clock
    has_ratings: bool
    has_times: bool
    bounds: Array  # [items, columns of the catalogue + 1], of the cells of `attributes`
    attributes: Array
    attribute_sums: Array  # [attributes, SHARED]
    season_spans: Array
    season_cells: Array
    season_weights: Array


@njit(nogil=True, cache=True, error_model="numpy")
def derive_features(counts: ItemCounts, items: Array, features: Array) -> None:
    """Fill a row of `features` for each of the items."""
    attribute_values = counts.attributes.view(np.float32)
    season_values = counts.season_cells.view(np.float32)
    totals = counts.totals
    sums = np.empty(SUMS)
    similar = np.empty(SHARED)
    for row, item in enumerate(items):
        for column in range(SUMS):
            sums[column] = max(0, counts.sums[item, column]) * counts.factors[column]
        features[row, 0] = math.log1p(sums[ROWS])
        # Most users have few rows, and like other things than the few users who have most.
        features[row, 1] = math.log(0.05 + sums[LIKES_BY_USER])
        place = 2
        if counts.has_ratings:
            for column in (LIKED, GRADES):
                prior = _PRIOR_ROWS * totals[column] / totals[ROWS]
                features[row, place] = (counts.sums[item, column] + prior) / (sums[ROWS] + _PRIOR_ROWS)
                place += 1

        # How the other items do, each counted by its cosine, is much of what is known of a new item.
        for group in range(counts.bounds.shape[1] - 1):
            similar[:] = 0
            for cell in range(counts.bounds[item, group], counts.bounds[item, group + 1]):
                value = np.float64(attribute_values[cell, 1])
                for column in range(SHARED):
                    shared = (
                        counts.attribute_sums[counts.attributes[cell, 0], column] * counts.factors[column]
                    )
                    similar[column] += value * (shared - value * sums[column])
            for amount, base, prior_bases in ((LIKES, ROWS, _PRIOR_ROWS), (LATELY, ONE, 1)):
                prior = prior_bases * totals[amount] * counts.factors[amount] / totals[base]
                rate = (max(0, similar[amount]) + prior) / (max(0, similar[base]) + prior_bases)
                features[row, place] = math.log(rate + 1e-6)
                place += 1

        if counts.has_times:
            age = (counts.sums[item, OLDEST] + counts.elapsed) / (1 + counts.elapsed)
            features[row, place] = math.sqrt(max(0, age))
            coming = expected = likes = 0.0
            for span in (0, 2):
                for cell in range(counts.season_spans[item, span], counts.season_spans[item, span + 1]):
                    column = counts.season_cells[cell, 0]
                    coming += counts.season_weights[column, 0] * season_values[cell, 1]
                    expected += counts.season_weights[column, 1] * season_values[cell, 1]
                    likes += counts.season_weights[column, 2] * season_values[cell, 1]
            features[row, place + 1] = math.log((coming + 2) / (expected + 2))
            features[row, place + 2] = math.log1p(likes)
            for number, least in enumerate(_FADED_PRIORS):
                features[row, place + 3 + number] = math.log(least + sums[FADED + number])
