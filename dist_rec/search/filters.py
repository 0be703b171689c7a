"""Allow and deny lists. Whatever the back end, it searches only the items that they leave."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.search.ranking import Index, Mask, Ranking

Allowed = np.ndarray | None  # sorted item numbers; None is all


def allowed_items(count: int, allow: np.ndarray | None, deny: np.ndarray | None) -> Allowed:
    """Denying wins over allowing."""
    if allow is None and deny is None:
        return None
    eligible = np.full(count, allow is None)
    for numbers, value in (allow, True), (deny, False):
        if numbers is not None:
            eligible[numbers] = value
    return np.flatnonzero(eligible)


def first_items(allowed: Allowed, count: int) -> Allowed:
    """Those of the allowed items that an index of the first `count` holds."""
    return allowed if allowed is None else allowed[: np.searchsorted(allowed, count)]


def only(allowed: Allowed, wanted: np.ndarray) -> np.ndarray:
    """The allowed items that the mask `wanted` marks."""
    return np.flatnonzero(wanted) if allowed is None else allowed[wanted[allowed]]


def among(allowed: Allowed, build: Callable[[Any], Index]) -> Index:
    """`build(rows)` makes an index of those rows of the catalogue."""
    if allowed is None:
        return build(slice(None))
    return _Restricted(build(allowed) if len(allowed) else None, allowed)


def as_places(lists: Ragged, allowed: Allowed) -> Ragged:
    """The allowed items of each list, as places in `allowed`."""
    if allowed is None:
        return lists
    kept = lists.where(np.isin(lists.values, allowed))
    return kept.with_values(np.searchsorted(allowed, kept.values))


def eligible(candidates: Ragged, allowed: Allowed, excluded: Ragged) -> Ragged:
    """The same rules for candidates that were given, not searched for."""
    keep = ~excluded.contains(candidates.owners, candidates.values)
    return candidates.where(keep if allowed is None else keep & np.isin(candidates.values, allowed))


class _Restricted:
    def __init__(self, inner: Index | None, allowed: np.ndarray) -> None:
        self.inner = inner
        self.allowed = allowed

    def search(self, queries: Any, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        if self.inner is None:
            return Ranking(Ragged.empty(len(excluded)), np.zeros(0, np.float32))
        mask = None if allowed is None else allowed[self.allowed]
        found = self.inner.search(queries, k, as_places(excluded, self.allowed), mask)
        return Ranking(found.items.with_values(self.allowed[found.items.values]), found.scores)
