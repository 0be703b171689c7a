"""Scoring `complete`: some lines of a held-out basket are given, and the list should find the others."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.basket_table import baskets_of
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, SPLITS, Histories
from dist_rec.data.views import TrainingData
from dist_rec.models.basket_model import NO_BASKETS, BasketModel
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.counting import sampled_pieces
from dist_rec.storage.shards import read_pieces

GIVEN_LINES = 3
K = 10
_SCORED_BASKETS = 1000
_NOTHING = np.zeros(0, np.int64)


class CartCase(NamedTuple):
    cart: np.ndarray
    wanted: np.ndarray
    log: Histories  # the customer's rows from before the split
    hidden: np.ndarray  # what a list for that customer leaves out


def cart_cases(data: TrainingData, unit: str, split: str) -> Iterator[CartCase]:
    """Yield a case for each basket of `split` that has more than the given lines, of a sample of users."""
    rng = np.random.default_rng(0)
    for block in read_pieces(sampled_pieces(data), HISTORY_COLUMNS):
        users = Histories.from_table(block)
        rows = np.flatnonzero(data.targets.is_hit(users) & (users.splits == SPLITS[split]))
        later = baskets_of(users, rows, unit)
        logs = users.through(data.query_rows.last_split(split), repeats=True)
        hidden = data.targets.hidden(users, split)
        for basket in np.flatnonzero(later.items.lengths > GIVEN_LINES).tolist():
            cart, wanted = np.split(rng.permutation(later.items[basket]), [GIVEN_LINES])
            customer = later.users[basket]
            yield CartCase(cart, wanted, logs.take(np.array([customer])), hidden[customer])


def precision(
    model: BasketModel, case: CartCase, cart: np.ndarray, own: Ragged, excluded: np.ndarray
) -> float:
    found = model.search(model.read(cart, own), K, excluded)
    return int(np.isin(found.items.values, case.wanted).sum()) / K


def score_completion(bundle: Bundle, data: TrainingData) -> dict[str, Any]:
    """Return what metrics.json says of `complete`, which is nothing without baskets to score it on."""
    if "baskets" not in bundle.manifest:
        return {}
    model = BasketModel.of(bundle)
    split = "test" if data.scorable("test") else "valid"
    precisions = [
        (
            precision(model, case, _NOTHING, NO_BASKETS, case.cart),
            precision(model, case, case.cart, NO_BASKETS, _NOTHING),
            precision(model, case, case.cart, model.own_baskets(case.log, data.targets), case.hidden),
        )
        for case in islice(cart_cases(data, model.unit, split), _SCORED_BASKETS)
    ]
    if not precisions:
        return {}
    means = zip(("empty_cart", "cart", "cart_and_user"), np.mean(precisions, axis=0).tolist(), strict=True)
    protocol = {"split": split, "baskets": len(precisions), "given_lines": GIVEN_LINES}
    return {"complete": protocol | {f"precision@{K}": dict(means)}}
