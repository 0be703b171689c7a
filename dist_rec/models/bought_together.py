"""The items that are in an item's baskets more often than their popularity explains."""

import numpy as np

from dist_rec.models.basket_index import BasketIndex

_READ_BASKETS = 5000  # the item's newest
_LEAST_DEVIANCE = 4  # half of the G statistic; chance reaches it in about one pair of 400
_FEWEST_BASKETS = 1.5  # so that one basket makes no pair, and nor do two of one customer


def bought_together(index: BasketIndex, item: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the items that go with `item`, and for each a score that is a cosine less what chance gives."""
    baskets = index.of_item[item][-_READ_BASKETS:]
    # One customer's habit says less than as many baskets of different customers do.
    _, places, repeats = np.unique(index.customers[baskets], return_inverse=True, return_counts=True)
    counts = repeats[places] ** -0.5
    weights = counts * index.pair_weights[baskets]
    sums = index.sums(baskets, counts, weights)
    is_frequent = (sums.column(0) >= _FEWEST_BASKETS) & (sums.items != item)
    others = sums.items[is_frequent]
    if not len(others):
        return others, np.zeros(0, np.float32)
    found, weighted = sums.at(others).T

    # By chance, an item would have its share of all lines among the other lines of these baskets.
    other_lines = index.sizes[baskets] - 1
    shares = index.item_weights[others] / (index.total_weight - index.item_weights[item])
    lifts = (weighted / (shares * (weights @ other_lines))).clip(min=1)
    is_beyond_chance = found * (np.log(lifts) - 1 + 1 / lifts) >= _LEAST_DEVIANCE
    chances = weighted / weights.sum()
    scores = chances * (1 - 1 / lifts) * np.sqrt(index.item_weights[item] / index.item_weights[others])
    return others[is_beyond_chance], scores[is_beyond_chance].astype(np.float32)
