"""A user whose rows are all held out was a visitor at the time, and is scored on a visitor's list."""

from collections.abc import Iterable

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.recommend.user_store import Retriever, UserStore
from dist_rec.search.fixed_order import FixedOrder
from dist_rec.search.ranking import Mask, Ranking


def with_visitors(retriever: Retriever, for_visitors: Retriever) -> Retriever:
    """Return `retriever`, but with the lists of `for_visitors` for the users who have no row to read."""

    def retrieve(users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        # The search of a model in training takes a whole block, and every rank must make it.
        found = retriever(users, rows, k, excluded, allowed)
        has_rows = users.histories(rows).items.lengths > 0
        if has_rows.all():
            return found
        others = np.flatnonzero(has_rows)
        visitors = np.flatnonzero(~has_rows)
        lists = for_visitors(users, rows[visitors], k, excluded.take(visitors), allowed)
        return Ranking.merged([(others, found.take(others)), (visitors, lists)])

    return retrieve


def by_popularity(weights: Iterable[np.ndarray]) -> Retriever:
    """Give everyone the items in the order of the first `weights`. The others break ties."""
    order = FixedOrder(*weights)
    return lambda users, rows, k, excluded, allowed: order.search(k, excluded, allowed)
