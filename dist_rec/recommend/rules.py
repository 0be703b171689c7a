"""The list keys, checked against a catalogue. `export` and the Python API apply them through this alone."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import MOST_K, ListOptions, check
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.conditions import matching
from dist_rec.recommend.filling import Quotas
from dist_rec.search.ranking import Mask

_LIST_COLUMNS = ("user_id", "query_id", "item_id", "article_id", "neighbour_id", "rank", "score")


@dataclass(frozen=True, eq=False)
class ListRules:
    """Rules are compared by identity. A `RuleCache` gives one object for equal keys."""

    catalogue: Catalogue | None = None
    allowed: Mask = None  # whether each item of the catalogue may be listed
    quotas: Quotas | None = None
    shown: Sequence[str] = ()
    new_share: float = 0.0
    seen: str = "auto"  # the engine knows what that means for its model
    popularity: float | None = None  # replaces the weight that the model was opened with
    personalisation: float = 1.0  # how much a support set of articles counts
    dates: np.ndarray | None = None  # of each article, if only those older than the query may be listed
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, catalogue: Catalogue, options: ListOptions, listed: Mask = None) -> "ListRules":
        """`listed` marks the items that `allow` and `deny` leave, and `where` narrows those."""
        _check_types(options)
        check(options)
        allowed = listed
        warnings: list[str] = []
        if options.where:
            matches, warnings = matching(catalogue, options.where)
            allowed = matches if listed is None else matches & listed
        return cls(
            catalogue=catalogue,
            allowed=allowed,
            quotas=_quotas(catalogue, options.max_per) if options.max_per else None,
            shown=shown_columns(catalogue, options.show),
            new_share=float(options.new_share),
            seen=options.seen,
            warnings=warnings,
        )

    def absent_values(self, unknown: str | None) -> Sequence[str]:
        """Return a warning for each condition with a value that no item has, unless the policy is to fail."""
        if self.warnings and unknown == "fail":
            raise DistRecError(f"{self.warnings[0]}, and unknown=fail")
        return self.warnings

    def new_places(self, k: int) -> int:
        return math.ceil(round(k * self.new_share, 6))

    def schema(self, lists: pa.Schema) -> pa.Schema:
        """Return the schema of such lists with the columns that `show` names."""
        shown = self.shown_of(np.zeros(0, np.int64))
        return pa.schema([*lists, *(pa.field(header, column.type) for header, column in shown.items())])

    def shown_of(self, items: np.ndarray | pa.Array) -> dict[str, pa.Array]:
        """Return these items' values in the columns that `show` names, by their headers in a list."""
        columns = {}
        for name in self.shown:
            assert self.catalogue is not None
            header = f"catalogue_{name}" if name.lower() in _LIST_COLUMNS else name
            columns[header] = self.catalogue.column(name).take(items)
        return columns


NO_RULES = ListRules()


def listed_items(count: int, allow: np.ndarray | None, deny: np.ndarray | None, listable: Mask) -> Mask:
    """Return which of the `listable` items the numbers in `allow` and `deny` leave. Denying wins."""
    if allow is None and deny is None:
        return listable
    listed = np.full(count, allow is None)
    if allow is not None:
        listed[allow] = True
    if deny is not None:
        listed[deny] = False
    return listed if listable is None else listed & listable


def listable_items(bundle: Bundle, ids: pa.Array) -> Mask:
    """Return which of the items have not been removed by an update, or None if none has."""
    if not (removed := bundle.manifest.get("removed_items")):
        return None
    return ~pc.is_in(ids, pa.array(removed, ids.type)).to_numpy(zero_copy_only=False)


def shown_columns(catalogue: Catalogue, show: str | Iterable[str]) -> list[str]:
    names = [show] if isinstance(show, str) else show
    return list(dict.fromkeys(catalogue.find(str(name), "show") for name in names))


def _check_types(options: ListOptions) -> None:
    """Python callers may pass anything."""
    examples = {"where": "{'brand': ['A', 'B'], 'price': {'max': 5}}", "max_per": "{'brand': 2}"}
    for key, example in examples.items():
        if not isinstance(getattr(options, key), Mapping):
            raise DistRecError(f"{key} must map columns of the catalogue to values, as {example}")
    if not isinstance(options.show, Iterable):
        raise DistRecError("show must be columns of the catalogue")
    if not isinstance(options.new_share, Real):
        raise DistRecError(f"new_share={options.new_share}: must be a number from 0 to 1")


def _quotas(catalogue: Catalogue, max_per: Mapping[str, Any]) -> Quotas:
    """The groups of all the columns, numbered one column after another."""
    groups, members, most = Ragged.empty(len(catalogue)), Ragged.empty(0), np.zeros(0, np.int64)
    for name, count in max_per.items():
        column = catalogue.find(str(name), f"max_per.{name}")
        if not isinstance(count, Integral) or int(count) < 1:
            raise DistRecError(f"max_per.{name}={count}: must be a whole number of at least 1")
        own, distinct = catalogue.groups(column)
        groups = groups.union(own.with_values(own.values + len(most))) if len(most) else own
        members = members.followed_by(catalogue.members(column))
        most = np.concatenate([most, np.full(len(distinct), min(int(count), MOST_K))])
    return Quotas(groups, members, most)
