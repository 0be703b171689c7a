"""The baskets of a log as lists of items, from which a model counts what is bought together."""

from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.views import TrainingData

LONGEST_BASKET = 300  # items; a longer basket is represented by a sample
_MOST_LINES = 2**24  # of the newest baskets
_LEAST_SHARED = 0.1  # of the rows must share their time, or equal times are taken for chance


class BasketTable(NamedTuple):
    """Every field has an entry for each basket. A customer's baskets are oldest first."""

    items: Ragged  # distinct
    customers: np.ndarray
    times: np.ndarray  # -inf if missing

    @classmethod
    def of(cls, users: Histories, rows: np.ndarray, unit: str) -> "BasketTable":
        """Group the numbered rows by `basket`, `session` or `user`. A customer is a place in `users`."""
        owners = users.items.owners[rows]
        opens = np.ones(len(rows), bool)
        opens[1:] = owners[1:] != owners[:-1]
        if unit != "user":
            numbers = (users.baskets if unit == "basket" else users.sessions)[rows]
            opens[1:] |= numbers[1:] != numbers[:-1]
        offsets = np.append(np.flatnonzero(opens), len(rows))
        last = offsets[1:] - 1
        items = _sampled(Ragged(users.items.values[rows], offsets).union())
        return cls(items, owners[last], np.fmax(users.times[rows[last]], -np.inf))

    def take(self, baskets: np.ndarray) -> "BasketTable":
        return BasketTable(self.items.take(baskets), self.customers[baskets], self.times[baskets])

    def in_order(self) -> "BasketTable":
        """Return the baskets oldest first. Of equal times, each customer's last basket is the newest."""
        by_customer = np.argsort(self.customers, kind="stable")
        customers = self.customers[by_customer]
        from_last = np.arange(len(customers)) - np.searchsorted(customers, customers, "right")
        return self.take(by_customer[np.lexsort([from_last, self.times[by_customer]])])


def basket_unit(data: TrainingData) -> str:
    """Return which rows count as bought together: those of one `basket`, `session` or `user`."""
    headers = data.manifest["headers"]
    if "basket_id" in headers:
        return "basket"
    if "session_id" in headers:
        return "session"
    return "user" if data.sizes.anonymous else "basket"


def read_baskets(data: TrainingData) -> BasketTable | None:
    """Return the baskets of the hits that the model may see, oldest first, or None if there are none."""
    unit = basket_unit(data)
    parts = []
    passed = 0
    for block in data.shards("users").read(HISTORY_COLUMNS):
        users = Histories.from_table(block).through(data.last_split, repeats=True)
        baskets = BasketTable.of(users, np.flatnonzero(data.targets.is_hit(users)), unit)
        parts.append(baskets._replace(customers=baskets.customers + passed))
        passed += len(users)
        if sum(len(part.items.values) for part in parts) > 2 * _MOST_LINES:
            parts = [_newest(parts)]
    table = _newest(parts)
    sizes = table.items.lengths
    is_by_time = unit == "basket" and "basket_id" not in data.manifest["headers"]
    least = _LEAST_SHARED * sizes.sum() if is_by_time else 0
    if sizes[sizes > 1].sum() <= least:
        return None
    return table._replace(customers=np.unique(table.customers, return_inverse=True)[1])


def _newest(parts: list[BasketTable]) -> BasketTable:
    values = np.concatenate([part.items.values for part in parts])
    table = BasketTable(
        Ragged.from_lengths(values, np.concatenate([part.items.lengths for part in parts])),
        np.concatenate([part.customers for part in parts]),
        np.concatenate([part.times for part in parts]),
    ).in_order()
    return table.take(np.flatnonzero(table.items.offsets[:-1] >= len(values) - _MOST_LINES))


def _sampled(baskets: Ragged) -> Ragged:
    """Keep evenly spaced items of a giant basket, since every one of its items leads to all the others."""
    sizes = baskets.lengths
    if sizes.max(initial=0) <= LONGEST_BASKET:
        return baskets
    owners = baskets.owners
    places = np.arange(len(owners)) - baskets.offsets[owners]
    return baskets.where(places * LONGEST_BASKET % sizes[owners] < LONGEST_BASKET)
