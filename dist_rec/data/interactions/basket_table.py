"""The baskets of a log as lists of items, from which a model counts what is bought together."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.user_lists import UserLists
from dist_rec.data.views import TrainingData

LONGEST_BASKET = 300  # items; a longer basket is represented by a sample


def basket_unit(data: TrainingData) -> str:
    """Return which rows count as bought together: those of one `basket`, `session` or `user`."""
    headers = data.manifest["headers"]
    if "basket_id" in headers:
        return "basket"
    if "session_id" in headers:
        return "session"
    return "user" if data.sizes.anonymous else "basket"


def baskets_of(users: Histories, rows: np.ndarray, unit: str) -> UserLists:
    """Group the numbered rows into sets by `basket`, `session` or `user`. A user is a place in `users`."""
    owners = users.items.owners[rows]
    opens = np.ones(len(rows), bool)
    opens[1:] = owners[1:] != owners[:-1]
    if unit != "user":
        numbers = (users.baskets if unit == "basket" else users.sessions)[rows]
        opens[1:] |= numbers[1:] != numbers[:-1]
    offsets = np.append(np.flatnonzero(opens), len(rows))
    last = offsets[1:] - 1
    items = _sampled(Ragged(users.items.values[rows], offsets).union())
    items = items.with_values(items.values.astype(np.int32))
    return UserLists(items, owners[last], np.fmax(users.times[rows[last]], -np.inf))


def read_baskets(data: TrainingData, blocks: Iterable[pa.Table]) -> UserLists:
    """Return the baskets of the hits that the model may see, in blocks of the `users` table."""
    unit = basket_unit(data)
    parts = [UserLists.empty()]
    for block in filter(len, blocks):
        users = Histories.from_table(block).through(data.last_split, repeats=True)
        baskets = baskets_of(users, np.flatnonzero(data.targets.is_hit(users)), unit)
        parts.append(baskets._replace(users=users.numbers[baskets.users].astype(np.int32)))
    return UserLists.joined(parts)


def _sampled(baskets: Ragged) -> Ragged:
    """Keep evenly spaced items of a giant basket, since every one of its items leads to all the others."""
    sizes = baskets.lengths
    if sizes.max(initial=0) <= LONGEST_BASKET:
        return baskets
    owners = baskets.owners
    places = np.arange(len(owners)) - baskets.offsets[owners]
    return baskets.where(places * LONGEST_BASKET % sizes[owners] < LONGEST_BASKET)
