"""What the two kinds of recommender share."""

import os
import threading
from collections.abc import Callable
from copy import deepcopy
from typing import Any, ClassVar, TypeVar

import numpy as np

from dist_rec.api.values import Ids, Numbering, Results, as_ids, checked_k
from dist_rec.config import RunOptions, check
from dist_rec.devices import local_device
from dist_rec.errors import DistRecError
from dist_rec.retrieval.filters import Allowed, allowed_items
from dist_rec.retrieval.ranking import Index
from dist_rec.serving.neighbours import Neighbours
from dist_rec.serving.searching import Searching
from dist_rec.serving.snapshot import load_snapshot

T = TypeVar("T")
_CALIBRATED_K = 50
_FEW_DENIED = 1000  # up to here, filtering each list is cheaper than a new index


class Recommender:
    _kind: ClassVar[str]
    _noun: ClassVar[str]

    def __init__(self, run: str | os.PathLike[str], **settings: Any) -> None:
        check(options := RunOptions(run=os.fspath(run), **settings))
        self._bundle, self._options = load_snapshot(options)
        if self._bundle.kind != self._kind:
            raise DistRecError(
                f"{self._bundle.manifest['name']} is a model of {self._bundle.kind}, not {self._kind}"
            )
        self._device = local_device(options.device)
        self._searching = self._new_searching()
        self._items = Numbering(self._bundle.ids("items"), self._noun)
        self._building = threading.Lock()  # so that threads which need the same index build it once
        self._opened: dict[bool, tuple[bytes, Any]] = {}
        self._spaces: dict[str, tuple[Neighbours, Index]] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}, {self.path!r})"

    @property
    def name(self) -> str:
        """The MODEL."""
        return self._bundle.manifest["name"]

    @property
    def path(self) -> str:
        """The model's folder, which `load` and every command take."""
        return self._bundle.folder.uri

    @property
    def version(self) -> str:
        """The name of the version that was loaded."""
        return self._bundle.version.name

    @property
    def metrics(self) -> dict[str, Any]:
        """The `valid` and `test` metrics of that version."""
        return deepcopy(self._bundle.metrics)

    @property
    def measured_recall(self) -> float | None:
        """Of the latest approximate index for recommending; None if there is none."""
        return self._searching.facts.get("recall")

    def _new_searching(self) -> Searching:
        return Searching(self._options.index, self._options.recall, _CALIBRATED_K, self._device)

    def _filter(self, allow: Ids | None, deny: Ids | None) -> tuple[Allowed, np.ndarray]:
        """The items to search, and those to leave out of every list."""
        denied = self._items.known(() if deny is None else deny)
        if allow is None and len(denied) <= _FEW_DENIED:
            return None, denied
        allowed = None if allow is None else self._items.known(allow)
        return allowed_items(len(self._items.places), allowed, denied), denied[:0]

    def _kept(self, allowed: Allowed, build: Callable[[Allowed], T]) -> T:
        """The search of the whole catalogue stays open, and so does that of the latest filter."""
        whole = allowed is None
        key = b"" if allowed is None else allowed.tobytes()
        kept = self._opened.get(whole)
        if kept is None or kept[0] != key:
            with self._building:
                kept = self._opened.get(whole)
                if kept is None or kept[0] != key:
                    kept = self._opened[whole] = key, build(allowed)
        return kept[1]

    def _similar(self, of: str, numbering: Numbering, given: Ids, k: int, unknown: str) -> Results:
        ids = list(dict.fromkeys(as_ids(given)))
        strangers = numbering.unknown(ids, unknown)
        if of not in self._spaces:
            with self._building:
                if of not in self._spaces:
                    neighbours = Neighbours(self._bundle, of, self._new_searching())
                    self._spaces[of] = neighbours, neighbours.index(None)
        neighbours, index = self._spaces[of]
        return Results(neighbours.serve(numbering.known(ids), index, checked_k(k)), strangers)
