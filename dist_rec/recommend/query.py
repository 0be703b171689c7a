"""What one list is asked for with."""

from typing import Any, NamedTuple

import numpy as np

from dist_rec.recommend.rules import NO_RULES, ListRules

NO_ITEMS = np.zeros(0, np.int64)
NO_COHORTS = np.zeros(0, np.int64)


class Query(NamedTuple):
    """A query names a known user, gives a history, or does both. With neither, it gets the popular items,
    weighed by its `cohorts` if it has any.

    Users and items are numbers here. Only the API and the readers of files know their ids.
    """

    user: int | None = None  # a row of the engine's `UserStore`
    history: Any = None  # `HistoryRows` for a model of items, and the support set for one of articles
    item: Any = None  # the article or the text that a list of related articles is about
    candidates: np.ndarray | None = None  # the distinct items or articles to rank, in place of a search
    k: int = 10
    rules: ListRules = NO_RULES
    excluded: np.ndarray = NO_ITEMS  # items that this list alone must not hold
    cart: np.ndarray | None = None  # if given, the list is of what else goes in a basket with these items
    cohorts: np.ndarray | None = None  # those of a profile; they replace a known user's in a visit
