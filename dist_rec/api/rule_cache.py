"""The rules of recent calls, so that a filter's mask is computed once."""

import json
import threading
from collections import OrderedDict
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np

from dist_rec.config import ListOptions
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.rules import ListRules, listable_items, listed_items

# About 40 filters of 200,000 items. A mask in fresh memory costs more in page faults than in computing.
_MOST_BYTES = 2**23
_FEWEST_KEPT = 8  # however large the catalogue
_ENTRY_BYTES = 2**12  # of an entry's Python objects, about
_Key = tuple[str, float | None, bytes | None, bytes | None]


class RuleCache:
    """When it is full, the rules that were used longest ago go."""

    def __init__(self, bundle: Bundle) -> None:
        self._catalogue = bundle.catalogue
        self._listable = listable_items(bundle, self._catalogue.ids)
        self._kept: OrderedDict[_Key, ListRules] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def rules(
        self,
        keys: dict[str, Any],
        popularity: float | None = None,
        allow: np.ndarray | None = None,
        deny: np.ndarray | None = None,
    ) -> ListRules:
        """`keys` are those of `ListOptions`. `allow` and `deny` are item numbers."""
        try:
            key = json.dumps(keys, default=_plain), popularity, _as_bytes(allow), _as_bytes(deny)
        except (TypeError, ValueError):  # a value such as an iterator cannot be compared with another
            return self._new_rules(keys, popularity, allow, deny)
        with self._lock:
            if (rules := self._kept.get(key)) is not None:
                self._kept.move_to_end(key)
                return rules
        rules = self._new_rules(keys, popularity, allow, deny)
        with self._lock:
            if self._kept.setdefault(key, rules) is rules:
                self._bytes += _size(key, rules)
            while self._bytes > _MOST_BYTES and len(self._kept) > _FEWEST_KEPT:
                self._bytes -= _size(*self._kept.popitem(last=False))
        return rules

    def _new_rules(
        self,
        keys: dict[str, Any],
        popularity: float | None,
        allow: np.ndarray | None,
        deny: np.ndarray | None,
    ) -> ListRules:
        listed = listed_items(len(self._catalogue), allow, deny, self._listable)
        return replace(ListRules.of(self._catalogue, ListOptions(**keys), listed), popularity=popularity)


def _plain(value: Any) -> Any:
    """JSON takes a value of another type as its type's name with its content."""
    if isinstance(value, np.ndarray | np.generic):
        return {type(value).__name__: [str(value.dtype), value.tolist()]}
    if isinstance(value, date):
        return {type(value).__name__: value.isoformat()}
    if isinstance(value, set | frozenset):
        return {"set": list(value)}
    raise TypeError


def _as_bytes(numbers: np.ndarray | None) -> bytes | None:
    return None if numbers is None else numbers.tobytes()


def _size(key: _Key, rules: ListRules) -> int:
    size = _ENTRY_BYTES + sum(len(part) for part in key if isinstance(part, str | bytes))
    if rules.allowed is not None:
        size += rules.allowed.nbytes
    if rules.quotas is not None:
        size += sum(lists.values.nbytes + lists.offsets.nbytes for lists in rules.quotas[:2])
    return size
