"""Fitting a `BasketModel`. It holds out baskets of its own, so it needs no particular split."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.basket_table import BasketTable, basket_unit, read_baskets
from dist_rec.data.views import TrainingData
from dist_rec.models.basket_index import BasketIndex, catalogue_arrays, without_floods
from dist_rec.models.basket_model import NO_BASKETS, BasketModel, blank_reranker
from dist_rec.models.cart_features import CartConstants
from dist_rec.training.reranker_fit import JudgedLists, fit_reranker

_HELD_OUT = 0.1  # the newest share of the baskets
_FEWEST_BASKETS = 200  # with fewer held out, the simple score stays as it is
_MOST_BASKETS = 1500
_MOST_OF_A_CUSTOMER = 15
_CART_SIZES = 0, 1, 1, 2, 3, 3, 5, 8, 15
_LIST_LENGTH = 64  # a sample of each cart's candidates, of which at most a quarter are hits
_NOTHING = np.zeros(0, np.int64)


def fit_basket_model(data: TrainingData, seed: int) -> BasketModel | None:
    """The network learns to complete the newest baskets from the older ones, and is then given them all."""
    if data.kind != "reviews" or (table := read_baskets(data)) is None:
        return None
    unit = basket_unit(data)
    item_arrays = catalogue_arrays(data.catalogue())
    reranker = blank_reranker()
    counted = without_floods(np.ones(len(table.times)), table.customers).cumsum()
    cut = int(np.searchsorted(counted, (1 - _HELD_OUT) * counted[-1]))
    held_out = _examples(table, cut)
    if len(held_out) >= _FEWEST_BASKETS:
        rng = np.random.default_rng(seed)
        earlier = BasketIndex.measure(table.take(np.arange(cut)), item_arrays)
        model = BasketModel(earlier, unit, CartConstants(), reranker)
        lists, twins = _judged_lists(model, table.take(rng.permutation(held_out)[:_MOST_BASKETS]), rng)
        with _one_thread():
            fit_reranker(reranker, lists, seed, twins)
    return BasketModel(BasketIndex.measure(table, item_arrays), unit, CartConstants(), reranker)


@contextmanager
def _one_thread() -> Iterator[None]:
    """The steps are too small to share, and the weights then do not depend on a worker's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _examples(table: BasketTable, cut: int) -> np.ndarray:
    """Return the baskets from `cut` on that have several lines, and only a few of any one customer."""
    baskets = cut + np.flatnonzero(table.items.lengths[cut:] > 1)
    customers = table.customers[baskets]
    of_customer = Ragged.from_lengths(baskets[np.argsort(customers, kind="stable")], np.bincount(customers))
    return of_customer.last(_MOST_OF_A_CUSTOMER).values


def _judged_lists(
    model: BasketModel, later: BasketTable, rng: np.random.Generator
) -> tuple[list[JudgedLists], np.ndarray]:
    """Return a list for each basket with and without its customer, and the basket of each list."""
    index = model.index
    lists = []
    twins = []
    for basket, customer in enumerate(later.customers):
        customers = [NO_BASKETS]
        if customer < len(index.of_customer):
            customers.append(index.baskets.take(index.of_customer[customer][-model.constants.own_baskets :]))
        for own in customers:
            lines = rng.permutation(later.items[basket])
            size = rng.choice([size for size in _CART_SIZES if size < len(lines)])
            cart = model.read(lines[:size], own)
            candidates = rng.permutation(cart.candidates(1, _NOTHING, None))
            is_hit = np.isin(candidates, lines[size:])
            if hits := min(int(is_hit.sum()), _LIST_LENGTH // 4):
                items = np.concatenate(
                    [candidates[is_hit][:hits], candidates[~is_hit][: _LIST_LENGTH - hits]]
                )
                gains = (np.arange(len(items)) < hits) / np.sqrt(hits)
                lists.append(JudgedLists(np.array([len(items)]), *cart.describe(items), gains))
                twins.append(basket)
    return lists, np.array(twins, np.int64)
