"""The items that may complete a cart, with a simple score of each and the features that correct it."""

from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged, spans
from dist_rec.models.basket_index import BasketIndex, Sums
from dist_rec.search.ranking import Mask

# A feature is log(1 + value / unit). These are the units, in the order of the features.
_UNITS = {
    "together": 0.01,  # the share of a cart item's baskets that hold the candidate, summed over the cart
    "together_by_evidence": 0.05,  # the same, where an item with more baskets counts for more
    "likely_customers": 0.0002,  # its share of the lines of the customers who would fill such a cart
    "own_count": 1,
    "own_faded": 0.2,
    "own_together": 0.1,  # the customer's own baskets that hold it and an item of the cart
    "shared_attributes": 1,
    "covered_attributes": 1,
    "shared_words": 1,
    "covered_words": 1,
    "popular": 0.5,
    "popular_lately": 1,
    "popular_now": 0.3,
    "cart_size": 1,
    "cart_popularity": 1,
    "own_baskets": 1,
}
FEATURES = len(_UNITS)


class CartConstants(NamedTuple):
    """A saved model records these, since its scores depend on them."""

    read_baskets: int = 3000  # of all the cart's items together
    fewest_read_baskets: int = 30  # of each
    prior_baskets: float = 0.3  # an item with few baskets says less
    likely_customers: int = 30
    customer_baskets: int = 30  # that are read of each of those
    prior_lines: float = 300  # of an average customer, which smooth each one's own
    fewest_lines: float = 50  # that are added to a likely customer's, so that a single basket says less
    own_baskets: int = 100
    own_decay: float = 0.85  # for each basket back
    own_pair_decay: float = 0.97
    most_sharers: int = 300  # a commoner attribute proposes nothing
    # These are how many candidates each source proposes.
    by_baskets: int = 100
    by_customers: int = 30
    by_own_baskets: int = 80
    by_catalogue: int = 20
    by_popularity: int = 40
    popularity_power: float = 0.25  # it keeps the bestsellers from being all that the baskets propose
    # These weigh the parts of the simple score, beside `together`.
    own_weight: float = 0.3
    likeness_weight: float = 0.05
    popular_weight: float = 0.03
    units: tuple[float, ...] = tuple(_UNITS.values())


class CartFeatures:
    """It adds up the evidence on one cart once, for any number of searches."""

    def __init__(self, index: BasketIndex, constants: CartConstants, cart: np.ndarray, own: Ragged) -> None:
        """`cart` is distinct and ascending. `own` holds the customer's baskets, oldest first."""
        self.index = index
        self.constants = constants
        self.cart = cart
        depth = max(constants.fewest_read_baskets, constants.read_baskets // max(1, len(cart)))
        read = index.of_items(cart, depth)
        self.together = self._together(read)
        self.of_customers = self._of_likely_customers(read)
        self.own_count = min(len(own), constants.own_baskets)
        self.own = self._own(own)
        self.attributes = Sums.of(index.attributes, cart, [np.ones(len(cart))], len(index.is_word))

    def candidates(self, k: int, excluded: np.ndarray, allowed: Mask) -> np.ndarray:
        """Return at least `k` items, if as many are allowed, not excluded and not in the cart."""
        index = self.index
        constants = self.constants
        is_open = np.ones(index.item_count, bool) if allowed is None else allowed.copy()
        is_open[excluded] = False
        is_open[self.cart] = False
        alike = self._alike()
        item_weights = index.item_weights(self.together.items) + constants.prior_baskets
        together = self.together.column(1) * item_weights**-constants.popularity_power
        own = 0.2 * self.own.column(0) + self.own.column(1) + 3 * self.own.column(2)
        sources = [
            (self.together, together, max(k, constants.by_baskets)),
            (self.of_customers, self.of_customers.column(0), constants.by_customers),
            (self.own, own, constants.by_own_baskets),
            (alike, alike.column(0), constants.by_catalogue),
        ]
        proposed = [_best(sums.items, scores, count, is_open) for sums, scores, count in sources]
        proposed.append(index.trending(max(k, constants.by_popularity), is_open))
        return np.unique(np.concatenate(proposed))

    def describe(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the simple score and the features of each of the items."""
        index = self.index
        constants = self.constants
        size = max(1, len(self.cart))
        together = self.together.at(items)
        own = self.own.at(items)
        likeness = self._likeness(items)
        popularity = index.popularity(items)
        cart_popularity = np.log1p(index.popularity(self.cart)[:, 0]).sum() / size
        context = np.broadcast_to([len(self.cart), cart_popularity, self.own_count], (len(items), 3))
        parts = together, self.of_customers.at(items), own, likeness, popularity, context
        features = np.log1p(np.hstack(parts, dtype=np.float32) / np.array(constants.units, np.float32))

        own_share = own[:, 1] / max(1, (constants.own_decay ** np.arange(self.own_count)).sum())
        popular_share = (popularity[:, 1] + 0.1) / (index.top_popularity + 0.1)
        chance = together[:, 0] / size + constants.own_weight * own_share
        chance += constants.likeness_weight * (likeness[:, 0] + likeness[:, 2])
        chance += constants.popular_weight * popular_share
        return np.log(chance).astype(np.float32), features

    def _together(self, read: Ragged) -> Sums:
        owners = read.owners
        weights = self.index.pair_weights(read.values)
        totals = np.bincount(owners, weights)[owners] + self.constants.prior_baskets
        return self.index.sums(read.values, weights / totals, weights / np.sqrt(totals))

    def _of_likely_customers(self, read: Ragged) -> Sums:
        """Weigh the customers by Bayes' rule, as if each drew the cart from their own smoothed lines."""
        index = self.index
        constants = self.constants
        size = max(1, len(self.cart))
        owners = read.owners
        weights = index.weights(read.values)
        expected = constants.prior_lines * (np.bincount(owners, weights) + 0.5) / index.total_lines
        keys = index.customers[read.values].astype(np.int64) * size + owners
        pairs, places = np.unique(keys, return_inverse=True)
        evidence = np.log1p(np.bincount(places, weights) / expected[pairs % size])
        customers, places = np.unique(pairs // size, return_inverse=True)
        visits, lines = index.baskets_and_lines(customers)
        logits = np.log(visits.clip(min=1e-30)) + np.bincount(places, evidence)
        logits -= size * np.log(lines + constants.prior_lines)
        best = np.argsort(-logits, kind="stable")[: constants.likely_customers]
        chances = np.exp(logits[best] - logits.max(initial=-np.inf))
        shares = chances / chances.sum() / (lines[best] + constants.fewest_lines)
        baskets = index.of_customers(customers[best], constants.customer_baskets)
        return index.sums(baskets.values, shares[baskets.owners] * index.weights(baskets.values))

    def _own(self, own: Ragged) -> Sums:
        constants = self.constants
        back = np.arange(self.own_count)
        baskets = len(own) - 1 - back
        is_in_cart = np.zeros(self.index.item_count, bool)
        is_in_cart[self.cart] = True
        overlaps = np.bincount(own.owners, is_in_cart[own.values], len(own))[baskets]
        together = overlaps * constants.own_pair_decay**back / np.sqrt(own.lengths[baskets])
        weights = [np.ones(len(back)), constants.own_decay**back, together]
        return Sums.of(own, baskets, weights, self.index.item_count)

    def _alike(self) -> Sums:
        """Count the rare attributes that each item shares with the cart."""
        index = self.index
        attributes = self.attributes.items
        sharers = index.of_attribute.offsets[attributes + 1] - index.of_attribute.offsets[attributes]
        is_rare = sharers <= self.constants.most_sharers
        weights = self.attributes.column(0) * np.log(index.item_count / sharers)
        return Sums.of(index.of_attribute, attributes[is_rare], [weights[is_rare]], index.item_count)

    def _likeness(self, items: np.ndarray) -> np.ndarray:
        """Return how much of each item's entry the cart's items share on average, and how much any does."""
        index = self.index
        starts = index.attributes.offsets[items]
        lengths = index.attributes.offsets[items + 1] - starts
        cells = spans(starts, lengths)
        attributes = index.attributes.values[cells]
        counts = self.attributes.at(attributes)[:, 0]
        bins = 2 * np.arange(len(items)).repeat(lengths) + index.is_word[attributes]
        shares = index.attribute_shares[cells]
        kinds = shares * counts / max(1, len(self.cart)), shares * (counts > 0)
        return np.stack([np.bincount(bins, kind, 2 * len(items)) for kind in kinds], axis=1).reshape(-1, 4)


def _best(items: np.ndarray, scores: np.ndarray, count: int, is_open: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(is_open[items])
    if len(places) > count:
        places = places[np.argpartition(scores[places], -count)[-count:]]
    return items[places]
