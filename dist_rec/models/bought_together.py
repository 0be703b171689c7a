"""The items that are in an item's baskets more often than their popularity explains."""

import numpy as np

from dist_rec.models.basket_index import REACH, BasketIndex

_LEAST_DEVIANCE = 6  # half of the G statistic; chance reaches it in about one pair of 4,000
_ROUNDING = 1e-3
_MOST_REPEATS = 100  # an id with more baskets of one item stands for many guests


def bought_together(index: BasketIndex, item: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the items that go with `item`, and for each a score that is a cosine less what chance gives."""
    baskets = index.of_items(np.array([item]), REACH.of_item).values
    # A customer's baskets share one vote, or one household's habit would make a pair.
    _, places, repeats = np.unique(index.customers[baskets], return_inverse=True, return_counts=True)
    counts = 1 / repeats.clip(max=_MOST_REPEATS)[places]
    weights = counts * index.pair_weights(baskets)
    sums = index.sums(baskets, counts, weights)
    is_frequent = (sums.column(0) > 1 + _ROUNDING) & (sums.items != item)
    others = sums.items[is_frequent]
    if not len(others):
        return others, np.zeros(0, np.float32)
    found, weighted = sums.at(others).T

    # By chance, an item would have its share of all lines among the other lines of these baskets.
    other_lines = index.sizes(baskets) - 1
    shares = index.item_weights(others) / (index.total_weight - index.item_weights(item))
    expected = shares * (counts @ other_lines)
    deviances = found * np.log(found / expected) - (found - expected)
    excess = (weighted - shares * (weights @ other_lines)) / weights.sum()
    is_beyond_chance = (found > expected) & (excess > 0) & (deviances >= _LEAST_DEVIANCE)
    cosines = excess * np.sqrt(index.item_weights(item) / index.item_weights(others))
    scores = cosines * (1 - 1 / found)  # the best of many rare pairs owe some of their count to luck
    return others[is_beyond_chance], scores[is_beyond_chance].astype(np.float32)
