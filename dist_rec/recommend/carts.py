"""The lists that come from baskets, under the rules: what completes a cart, and what goes with an item."""

from collections.abc import Callable

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.core.time_limit import check_time_limit
from dist_rec.models.basket_model import NO_BASKETS
from dist_rec.models.bought_together import bought_together
from dist_rec.recommend.filling import NewItems, Search, fill_lists
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.user_store import Asker
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import best_listed

# It gives the numbered lists' best k items, without each one's excluded items and within the mask.
MaskedSearch = Callable[[np.ndarray, int, Ragged, Mask], Ranking]


def complete_cart(items: SavedItems, asker: Asker, seen: str) -> Ranking:
    """Return the list of a query that has a cart. `seen` is not `auto`."""
    check_time_limit()
    model = items.baskets
    targets = items.bundle.targets
    query = asker.query
    assert query.cart is not None
    own = NO_BASKETS
    if asker.users is not None:
        own = model.own_baskets(asker.users.logs(np.array([asker.row])), targets)
    cart = model.read(query.cart, own)
    allowed = _both(query.rules.allowed, items.listable)
    if seen == "only":
        is_own = np.zeros(len(items.ids), bool)
        is_own[asker.own(lambda users: users.hits(targets))] = True
        allowed = _both(allowed, is_own)

    def search(lists: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        return model.search(cart, k, excluded.values, allowed)

    left_out = Ragged.from_arrays([asker.left_out(seen, targets)])
    return _filled(items, search, query.k, left_out, allowed, query.rules)


def together_lists(items: SavedItems, numbers: np.ndarray, k: int, rules: ListRules) -> Ranking:
    """Return what is bought with each of the numbered items. A list ends where the evidence does."""
    index = items.baskets.index
    partners, scores = zip(*(bought_together(index, item) for item in numbers), strict=True)
    everything = Ranking(Ragged.from_arrays(partners), np.concatenate(scores))

    def search(lists: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        return best_listed(*everything.take(lists), k, excluded, allowed)

    return _filled(items, search, k, Ragged.empty(len(numbers)), _both(rules.allowed, items.listable), rules)


def _filled(
    items: SavedItems, search: MaskedSearch, k: int, excluded: Ragged, allowed: Mask, rules: ListRules
) -> Ranking:
    def within(mask: Mask) -> Search:
        return lambda lists, depth, left_out: search(lists, depth, left_out, mask)

    new_items = None
    if rules.new_share:
        among_new = within(_both(allowed, items.is_new))
        new_items = NewItems(among_new, lambda: items.is_new, rules.new_places(k))
    return fill_lists(within(allowed), k, excluded, len(items.ids), rules.quotas, new_items)


def _both(mask: Mask, other: Mask) -> Mask:
    if mask is None or other is None:
        return other if mask is None else mask
    return mask & other
