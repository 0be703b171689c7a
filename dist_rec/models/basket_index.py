"""Past baskets, indexed by item and by customer.

No table of pairs is stored. What goes with an item is added up from its newest baskets when it is asked for,
so the index is as large as the log, and a basket costs its length and not its square.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged, spans
from dist_rec.data.catalogue.similarity import features_by_column, joined_features
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.basket_table import BasketTable

_HALF_LIVES = 0.25, 0.04, 0.01  # as shares of all baskets. Pairs fade by the first, and popularity by each
_FEWEST_BASKETS = 50  # in a half-life
_FLOOD_SHARE = 0.01  # one customer's baskets count for no more than this share of all,
_FLOOD_BASKETS = 20  # or than so many


class Sums(NamedTuple):
    """It holds several sums for a few of many items."""

    items: np.ndarray
    table: np.ndarray  # a row of zeros, and then one for each of `items`
    places: np.ndarray  # every item's row of `table`

    @classmethod
    def of(cls, lists: Ragged, chosen: np.ndarray, weights: list[np.ndarray], width: int) -> "Sums":
        """Add each chosen list's `weights` to the sums of the items that it holds."""
        from dist_rec.kernels.row_sums import add_rows  # it loads Numba

        places = np.zeros(width, np.int32)
        matrix = np.array(weights, np.float32).T.copy()
        values = lists.values.astype(np.int32, copy=False)
        items, table = add_rows(lists.offsets, values, chosen.astype(np.int64), matrix, places)
        return cls(items, table, places)

    def column(self, number: int) -> np.ndarray:
        """Return one of the sums of each of `items`."""
        return self.table[1:, number]

    def at(self, items: np.ndarray) -> np.ndarray:
        return self.table.take(self.places[items], axis=0)


class BasketIndex:
    """`arrays` is all that a saved model holds of it."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.baskets = Ragged(arrays["basket_items"], arrays["basket_offsets"])  # oldest first
        self.customers = arrays["customers"]  # of each basket. The numbers mean nothing outside the index
        self.weights = arrays["weights"]  # of each basket, which fade with its age
        self.popularity = arrays["popularity"]  # [items, half-lives]
        self.attributes = Ragged(arrays["attributes"], arrays["attribute_offsets"])  # of each item
        self.attribute_shares = arrays["attribute_shares"]  # an item's add up to 1
        self.is_word = arrays["is_word"]  # for each attribute

        self.item_count = len(self.popularity)
        self.sizes = self.baskets.lengths.astype(np.float32)
        self.of_item = _inverted(self.baskets, self.item_count)
        self.of_customer = _inverted(Ragged.singles(self.customers), self.customers.max(initial=0) + 1)
        self.of_attribute = _inverted(self.attributes, len(self.is_word))
        self.customer_baskets = np.bincount(self.customers, self.weights)
        self.customer_lines = np.bincount(self.customers, self.weights * self.sizes)
        self.total_lines = self.customer_lines.sum()
        # Two items of a long basket say less of each other.
        self.pair_weights = self.weights / np.sqrt(self.sizes)
        owners = self.baskets.owners
        self.item_weights = np.bincount(self.baskets.values, self.pair_weights[owners], self.item_count)
        self.total_weight = self.item_weights.sum()
        self.trending = np.argsort(-self.popularity[:, 1], kind="stable")

    @classmethod
    def measure(cls, table: BasketTable, item_arrays: Mapping[str, np.ndarray]) -> "BasketIndex":
        """`item_arrays` is what `catalogue_arrays` returned."""
        items = len(item_arrays["attribute_offsets"]) - 1
        # An age is the share of the baskets that are newer. That needs no unit of time.
        counted = without_floods(np.ones(len(table.times)), table.customers).cumsum()
        newer = counted[-1] - counted[np.searchsorted(table.times, table.times, "right") - 1]
        half_lives = [max(_FEWEST_BASKETS, share * counted[-1]) for share in _HALF_LIVES]
        weights = [without_floods(0.5 ** (newer / half_life), table.customers) for half_life in half_lives]
        owners = table.items.owners
        popularity = [np.bincount(table.items.values, faded[owners], items) for faded in weights]
        arrays = {
            "basket_items": table.items.values.astype(np.int32),
            "basket_offsets": table.items.offsets,
            "customers": table.customers.astype(np.int32),
            "weights": weights[0].astype(np.float32),
            "popularity": np.stack(popularity, axis=1, dtype=np.float32),
        }
        return cls({**arrays, **item_arrays})

    def sums(self, baskets: np.ndarray, *weights: np.ndarray) -> Sums:
        return Sums.of(self.baskets, baskets, list(weights), self.item_count)


def catalogue_arrays(catalogue: Catalogue) -> dict[str, np.ndarray]:
    """Return each item's attributes, which are its words, categories and deciles."""
    columns = features_by_column(catalogue)
    features = joined_features([csr_array((len(catalogue), 0), dtype=np.float32), *columns])
    is_text = np.array([kind == "text" for kind in catalogue.kinds.values()], bool)
    return {
        "attributes": features.indices.astype(np.int32),
        "attribute_offsets": features.indptr.astype(np.int64),
        "attribute_shares": np.square(features.data, dtype=np.float32),
        "is_word": is_text.repeat([column.shape[1] for column in columns]),
    }


def newest(lists: Ragged, chosen: np.ndarray, count: int) -> Ragged:
    """Return the last `count` values of each chosen list."""
    ends = lists.offsets[chosen + 1]
    lengths = np.minimum(ends - lists.offsets[chosen], count)
    return Ragged.from_lengths(lists.values[spans(ends - lengths, lengths)], lengths)


def _inverted(lists: Ragged, width: int) -> Ragged:
    """Return, for each value, the lists that hold it, in ascending order."""
    cells = np.ones(len(lists.values), bool), lists.values, lists.offsets
    columns = csr_array(cells, shape=(len(lists), width)).tocsc()
    return Ragged(columns.indices.astype(np.int32), columns.indptr.astype(np.int64))


def without_floods(weights: np.ndarray, customers: np.ndarray) -> np.ndarray:
    """Scale down the baskets of any customer who would otherwise decide what is popular."""
    most = max(_FLOOD_BASKETS, _FLOOD_SHARE * weights.sum())
    return weights * most / np.bincount(customers, weights).clip(min=most)[customers]
