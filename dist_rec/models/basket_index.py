"""Past baskets, indexed by item and by customer. `training/basket_counts.py` writes them.

No table of pairs is stored. What goes with an item is added up from its newest baskets when it is asked for,
so the index is no larger than the log, and a basket costs its length and not its square.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.models.list_index import ListIndex, Reach

REACH = Reach(of_item=5000, of_user=100)
_TRENDING_ITEMS = 2048  # that are put in order before any list needs more


class Sums(NamedTuple):
    """It holds several sums for a few of many items."""

    items: np.ndarray
    table: np.ndarray  # a row of zeros, and then one for each of `items`
    slots: np.ndarray

    @classmethod
    def of(cls, lists: Ragged, chosen: np.ndarray, weights: list[np.ndarray], width: int) -> "Sums":
        """Add each chosen list's `weights` to the sums of the items that it holds."""
        from dist_rec.kernels.row_sums import add_rows  # it loads Numba

        matrix = np.array(weights, np.float32).T.copy()
        values = lists.values.astype(np.int32, copy=False)
        return cls(*add_rows(lists.offsets, values, chosen.astype(np.int64), matrix, width))

    def column(self, number: int) -> np.ndarray:
        """Return one of the sums of each of `items`."""
        return self.table[1:, number]

    def at(self, items: np.ndarray) -> np.ndarray:
        from dist_rec.kernels.row_sums import sums_at

        return sums_at(*self, items.astype(np.int64))


class BasketIndex:
    """The stored weights and totals are those of the last full count's time, and fade as they are read."""

    def __init__(self, arrays: Mapping[str, np.ndarray], catalogue: Mapping[str, np.ndarray]) -> None:
        self._lists = ListIndex(arrays)
        self.baskets = self._lists.items
        self.customers = self._lists.users  # of each basket
        self._item_totals = arrays["item_totals"]  # the popularity at each half-life, and the pair weights
        self._customer_totals = arrays["customer_totals"]  # baskets and lines
        self._fadings = arrays["fadings"].astype(np.float32)
        self.total_lines, self.total_weight = (arrays["sums"] * self._fadings[0]).tolist()
        self.item_count = len(self._item_totals)

        self.attributes = Ragged(catalogue["attributes"], catalogue["attribute_offsets"])  # of each item
        self.attribute_shares = catalogue["attribute_shares"]  # an item's add up to 1
        self.of_attribute = Ragged(catalogue["sharers"], catalogue["sharer_offsets"])
        self.is_word = catalogue["is_word"]  # for each attribute

    def of_items(self, items: np.ndarray, count: int) -> Ragged:
        """Return the newest baskets of each item, the very newest first."""
        return self._lists.newest(self._lists.by_item, items, count)

    def of_customers(self, customers: np.ndarray, count: int) -> Ragged:
        return self._lists.newest(self._lists.by_user, customers, count)

    def sizes(self, baskets: np.ndarray) -> np.ndarray:
        return self._lists.lengths(baskets).astype(np.float32)

    def weights(self, baskets: np.ndarray) -> np.ndarray:
        """An old basket weighs less."""
        return self._lists.weights[baskets] * self._fadings[0]

    def pair_weights(self, baskets: np.ndarray) -> np.ndarray:
        """Two items of a long basket say less of each other."""
        return self.weights(baskets) / np.sqrt(self.sizes(baskets))

    def popularity(self, items: np.ndarray) -> np.ndarray:
        """Return [items, half-lives]."""
        return self._item_totals.take(items, axis=0)[:, :-1] * self._fadings

    def item_weights(self, items: np.ndarray | int) -> np.ndarray:
        """Return the sum of the `pair_weights` of each item's baskets."""
        return self._item_totals[items, -1] * self._fadings[0]

    def baskets_and_lines(self, customers: np.ndarray) -> np.ndarray:
        """Return [2, customers], with each basket counted by its weight."""
        return self._customer_totals.take(customers, axis=0).T * np.float64(self._fadings[0])

    def trending(self, count: int, is_open: np.ndarray) -> np.ndarray:
        """Return the open items that sell most now, the best first."""
        found = self._most_trending[is_open[self._most_trending]]
        if len(found) >= count or len(self._most_trending) == self.item_count:
            return found[:count]
        items = np.flatnonzero(is_open)
        return items[_highest(self._item_totals[items, 1], count)]

    @cached_property
    def top_popularity(self) -> float:
        """That of the first of the `trending` items."""
        return float(self.popularity(self._most_trending[:1])[0, 1])

    @cached_property
    def _most_trending(self) -> np.ndarray:
        return _highest(self._item_totals[:, 1].copy(), _TRENDING_ITEMS)

    def sums(self, baskets: np.ndarray, *weights: np.ndarray) -> Sums:
        return Sums.of(self.baskets, baskets, list(weights), self.item_count)


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the places of the highest values, in order. Of equal ones the first comes first."""
    least = np.sort(values)[-count] if count < len(values) else -np.inf
    places = np.append(np.flatnonzero(values > least), np.flatnonzero(values == least)[:count])
    return places[np.argsort(-values[places], kind="stable")[:count]]
