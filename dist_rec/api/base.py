"""What the two kinds of recommender share."""

import math
import os
import threading
import warnings
from copy import deepcopy
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dist_rec.api.arguments import as_paths_meanwhile, plain_settings
from dist_rec.api.rule_cache import RuleCache
from dist_rec.api.values import Ids, Numbering, Results, Rows, as_ids, checked_k
from dist_rec.config import RunOptions, UpdateConfig, check
from dist_rec.config.composition import with_values
from dist_rec.core.cores import fit_thread_pools
from dist_rec.core.devices import local_device
from dist_rec.core.errors import DistRecError
from dist_rec.recommend.held_bundle import load_held
from dist_rec.recommend.neighbours import Neighbours
from dist_rec.recommend.opening import refuse_foreign_keys
from dist_rec.recommend.query import NO_ITEMS
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.searching import Searching
from dist_rec.storage.readers import command_scope
from dist_rec.storage.storage import MANIFEST, note_inputs

_CALIBRATED_K = 50
_FEW_DENIED = 1000  # up to here a list leaves them out by itself, and so can share a search with others


class Filter(NamedTuple):
    """What the rule arguments of one call come to."""

    rules: ListRules
    denied: np.ndarray  # the items to leave out of every list, beside those that the rules mask
    unknown: list[str]  # the ids of `allow` and `deny` that the model does not know


class Recommender:
    _kind: ClassVar[str]
    _noun: ClassVar[str]

    def __init__(self, run: str | os.PathLike[str], **settings: Any) -> None:
        check(options := RunOptions(run=os.fspath(run), **settings))
        fit_thread_pools()
        self._settings = settings
        self._bundle, self._options = load_held(options)
        if self._bundle.kind != self._kind:
            raise DistRecError(f"{self.name} is a model of {self._bundle.kind}, not {self._kind}")
        self._device = local_device(options.device)
        self._searching = self._new_searching()
        self._items = Numbering(self._bundle.items.ids, self._noun)
        self._rule_cache = RuleCache(self._bundle)
        self._no_filter = Filter(self._rule_cache.rules({}), NO_ITEMS, [])
        self._building = threading.Lock()  # so that threads which need the same index build it once
        self._neighbour_searches: dict[str, Neighbours] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}, {self.path!r})"

    @property
    def name(self) -> str:
        """The MODEL."""
        return self._bundle.name

    @property
    def path(self) -> str:
        """The model's folder, which `load` and every command take."""
        return self._bundle.folder.uri

    @cached_property
    def version(self) -> str:
        """The name of the version that was loaded."""
        return self._bundle.version.name

    @property
    def metrics(self) -> dict[str, Any]:
        """The `valid` and `test` metrics of that version. An updated one has only those of its `update`."""
        return deepcopy(self._bundle.own_metrics)

    @property
    def measured_recall(self) -> float | None:
        """Of the latest approximate index for recommending; None if there is none."""
        return self._searching.facts.get("recall")

    @command_scope()
    def update(
        self,
        data: str | os.PathLike[str] | Rows = None,
        *,
        items: str | os.PathLike[str] | Rows = None,
        profiles: str | os.PathLike[str] | Rows = None,
        **keys: Any,
    ) -> Self:
        """Publish the next version of the saved model as `dist-rec update` would, and return it, loaded.

        `data`, `items` and `profiles` are files or tables, and `keys` are that command's others.
        `remove_users` and `remove_items` are a file or a list of ids. This object does not change.
        """
        from dist_rec.commands.update.run import update

        note_inputs([self._bundle.version.folder / MANIFEST])  # before any table is stored
        tables = {"data": data, "items": items, "profiles": profiles}
        for key in "remove_users", "remove_items", "readmit_users", "readmit_items":
            column = "user_id" if key.endswith("users") else "item_id"
            given = keys.pop(key, None)
            is_file = isinstance(given, str | os.PathLike | None)
            tables[key] = given if is_file else pa.table({column: pa.array(as_ids(given), pa.string())})
        defaults = UpdateConfig(run=self.path, device=self._options.device)
        with as_paths_meanwhile(tables) as paths:
            bundle = update(with_values(defaults, plain_settings(keys) | paths))
        return type(self)(bundle.folder.uri, **self._settings)

    def _new_searching(self) -> Searching:
        return Searching(self._options.index, self._options.recall, _CALIBRATED_K, self._device)

    def _list_rules(
        self,
        unknown: str = "skip",
        allow: Ids | None = None,
        deny: Ids | None = None,
        popularity: float | None = None,
        **keys: Any,
    ) -> Filter:
        """`keys` are those of `ListOptions`. Warnings name the caller of the method that calls this."""
        if popularity is not None:
            refuse_foreign_keys(self._bundle, ["popularity"])
            if not (isinstance(popularity, Real) and math.isfinite(popularity)):
                raise DistRecError(f"popularity={popularity}: must be a finite number")
        listed, unlisted = (None, []) if allow is None else self._items.split(allow, unknown, "allow")
        denied, undenied = (NO_ITEMS, []) if deny is None else self._items.split(deny, unknown, "deny")
        masked = None
        if len(denied) > _FEW_DENIED:
            masked = denied
            denied = NO_ITEMS
        given = {key: value for key, value in keys.items() if value is not None}
        rules = self._rule_cache.rules(given, popularity, listed, masked)
        for warning in rules.absent_values(unknown):
            warnings.warn(warning, stacklevel=4)
        return Filter(rules, denied, unlisted + undenied)

    def _neighbours(
        self, of: str, numbering: Numbering, given: Ids, k: int, unknown: str, eligible: Filter
    ) -> Results:
        ids = list(dict.fromkeys(as_ids(given)))
        strangers = numbering.unknown(ids, unknown)
        numbers = numbering.distinct(ids)
        rules = eligible.rules
        found = self._neighbours_of(of).rank(numbers, rules, checked_k(k), eligible.denied)
        owners = {f"{numbering.noun}_id": numbering.names[numbers].tolist()}
        return Results.ranked(
            owners, "neighbour_id", numbering.names, found, rules, strangers, eligible.unknown
        )

    def _neighbours_of(self, of: str) -> Neighbours:
        if of not in self._neighbour_searches:
            with self._building:
                if of not in self._neighbour_searches:
                    self._neighbour_searches[of] = Neighbours(self._bundle, of, self._new_searching())
        return self._neighbour_searches[of]
