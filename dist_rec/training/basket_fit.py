"""Fitting a `BasketModel`. It holds out baskets of its own, so it needs no particular split."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch

from dist_rec.data.interactions.basket_table import basket_unit, read_baskets
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.interactions.recency import MOST_ELAPSED, Clock
from dist_rec.data.interactions.user_lists import UserLists
from dist_rec.data.views import TrainingData
from dist_rec.models.basket_index import BasketIndex
from dist_rec.models.basket_model import NO_BASKETS, BasketModel, blank_reranker, scoring_arrays
from dist_rec.models.cart_features import CartConstants
from dist_rec.nn.reranker import Reranker
from dist_rec.parallel.counting import own_blocks, sampled_pieces, starts_of
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import read_pieces
from dist_rec.storage.storage import Location
from dist_rec.training.basket_counts import (
    add_baskets,
    changed_baskets,
    count_baskets,
    is_among_newest,
    write_attributes,
)
from dist_rec.training.increment import Increment
from dist_rec.training.reranker_fit import JudgedLists, fit_reranker, users_of
from dist_rec.training.task import Task

_LEAST_SHARED = 0.1  # of the rows must share their time, or equal times are taken for chance
_HELD_OUT = 0.1  # the newest share of the baskets
_FEWEST_BASKETS = 200  # with fewer held out, the simple score stays as it is
_MOST_BASKETS = 1500
_MOST_OF_A_CUSTOMER = 15
_CART_SIZES = 0, 1, 1, 2, 3, 3, 5, 8, 15
_LIST_LENGTH = 64  # a sample of each cart's candidates, of which at most a quarter are hits
_NOTHING = np.zeros(0, np.int64)


def save_baskets(task: Task, folder: Location) -> str | None:
    """Write the basket model if the data has baskets, and return their unit. Every rank calls this.

    An update that may add to the earlier index keeps its network. A refit keeps the one that was tested.
    """
    data = task.data
    world = task.world
    if data.kind != "reviews":
        return None
    unit = basket_unit(data)
    increment = task.increment
    if increment and basket_unit(increment.before) == unit:
        if "baskets" not in increment.earlier.manifest:
            # Whether equal times have become baskets is for the next full count to say.
            if _is_by_time(data) or not _has_baskets(data, changed_baskets(increment, world)[1], world):
                return None
        elif _may_add(increment, world):
            write_attributes(data, world, folder / "catalogue", increment)
            add_baskets(increment.earlier.stored("baskets"), increment, world, folder)
            return unit
    if _is_by_time(data) and not _may_share_times(data, world):
        return None
    baskets = read_baskets(data, own_blocks(data, world))
    if not _has_baskets(data, baskets, world):
        return None
    catalogue = write_attributes(data, world, folder / "catalogue")
    task.basket_network = task.basket_network or _fitted_network(task, baskets, catalogue)
    count_baskets(data, baskets, world, folder, scoring_arrays(task.basket_network or blank_reranker()))
    return unit


def _may_add(increment: Increment, world: World) -> bool:
    """A few rows may bring many baskets, as when a log of views gets its first large day of purchases."""
    clock = Clock.stored_in(increment.earlier.stored("baskets"))
    before, after = changed_baskets(increment, world)
    new = world.sum([int(np.count_nonzero(~after.unchanged_in(before)))])[0]
    return bool(clock.elapsed + new / clock.rows <= MOST_ELAPSED)


def _is_by_time(data: TrainingData) -> bool:
    return basket_unit(data) == "basket" and "basket_id" not in data.manifest["headers"]


def _may_share_times(data: TrainingData, world: World) -> bool:
    """A sample spares a large log without baskets from being read and held."""
    pieces = sampled_pieces(data)
    if sum(piece.rows for piece in pieces) == data.sizes.all_users:
        return True
    own = read_pieces(pieces[world.rank :: world.size], HISTORY_COLUMNS)
    return _has_baskets(data, read_baskets(data, own), world)


def _has_baskets(data: TrainingData, baskets: UserLists, world: World) -> bool:
    sizes = baskets.items.lengths
    shared, lines = world.sum([sizes[sizes > 1].sum(), sizes.sum()])
    return bool(shared > (_LEAST_SHARED * lines if _is_by_time(data) else 0))


def _fitted_network(task: Task, baskets: UserLists, catalogue: StoredArrays) -> Reranker | None:
    """It learns to complete the newest baskets from the older ones. Only the first rank's has weights."""
    world = task.world
    seed = task.config.seed
    is_later = is_among_newest(baskets, _HELD_OUT, world)
    later = baskets.where(is_later & (baskets.items.lengths > 1))
    later = later.where(later.followers < _MOST_OF_A_CUSTOMER)
    starts = starts_of(len(later.times), world)
    if starts[-1] < _FEWEST_BASKETS:
        return None
    folder = task.scratch / "earlier_baskets"
    index = BasketIndex(count_baskets(task.data, baskets.where(~is_later), world, folder, {}), catalogue)
    network = blank_reranker()
    model = BasketModel(index, basket_unit(task.data), CartConstants(), network)
    drawn = np.sort(np.random.default_rng(seed).choice(starts[-1], min(_MOST_BASKETS, starts[-1]), False))
    first, stop = starts[world.rank : world.rank + 2]
    own = [
        lists
        for number in drawn[(drawn >= first) & (drawn < stop)].tolist()
        for lists in _judged_lists(
            model, later.items[number - first], later.users[number - first], number, seed
        )
    ]
    lists = list(chain.from_iterable(world.gather_on_first(own)))
    if world.leads:
        folder.delete()
        with _one_thread():
            fit_reranker(network, lists, seed, users_of(lists))
    return network


@contextmanager
def _one_thread() -> Iterator[None]:
    """The steps are too small to share, and the weights then do not depend on a worker's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _judged_lists(
    model: BasketModel, basket: np.ndarray, customer: int, number: int, seed: int
) -> Iterator[JudgedLists]:
    """Yield the numbered basket's list without its customer, and with them. The two are held out together."""
    rng = np.random.default_rng([seed, number])
    index = model.index
    newest = index.of_customers(np.array([customer]), model.constants.own_baskets)
    for own in NO_BASKETS, index.baskets.take(newest.values[::-1]):
        lines = rng.permutation(basket)
        size = rng.choice([size for size in _CART_SIZES if size < len(lines)])
        cart = model.read(lines[:size], own)
        candidates = rng.permutation(cart.candidates(1, _NOTHING, None))
        is_hit = np.isin(candidates, lines[size:])
        if hits := min(int(is_hit.sum()), _LIST_LENGTH // 4):
            items = np.concatenate([candidates[is_hit][:hits], candidates[~is_hit][: _LIST_LENGTH - hits]])
            gains = (np.arange(len(items)) < hits) / np.sqrt(hits)
            yield JudgedLists(np.array([len(items)]), *cart.describe(items), gains, np.array([number]))
