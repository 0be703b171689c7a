"""The version that is being served, and the thread that looks for the next."""

import gc
import threading
import weakref
from collections.abc import Callable
from time import monotonic

import numpy as np
import pyarrow as pa

from dist_rec.api import ArticleRecommender, ItemRecommender, load
from dist_rec.config import ServeConfig
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, first_line
from dist_rec.models.bundle import model_folder
from dist_rec.recommend.newcomers import sentences_for
from dist_rec.recommend.opening import find_run
from dist_rec.server.describing import examples_of
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.host_files import is_on_own_disk
from dist_rec.storage.manifest import holds
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Version, current_version_name, kept_versions, predates_erasure

Recommender = ItemRecommender | ArticleRecommender
_RETRY_SECONDS = 60  # a version that would not load may have met a passing fault of its store


class Withdrawn(Exception):
    """The loaded version holds a user or an item that has been erased, and there is no other to serve."""


class LiveModel:
    """`model` is replaced in one step, so a request that has taken it sees one version throughout."""

    def __init__(self, config: ServeConfig, on_attempt: Callable[[bool], None]) -> None:
        """`on_attempt` hears whether each new version was taken."""
        self.config = config
        self.on_attempt = on_attempt
        self.folder = model_folder(find_run(config.run))
        self.refused: str | None = None  # the published version, if it is not the one that is served
        self._is_withdrawn = False
        # Of a pinned version, only the model's own folder knows of later erasures.
        is_pinned = self.folder.parent.name == "versions" and holds(self.folder.parent.parent, "model")
        self._pinned_in = self.folder.parent.parent if is_pinned else None
        self._retry_at = 0.0
        self._last_problem = ""
        self._stopped = threading.Event()
        self._replaced: weakref.WeakSet[Recommender] = weakref.WeakSet()
        self._needs_collection = True
        self.model = self._first_model()
        self.taken_at = monotonic()
        self._withdraw_if_erased()
        if self._is_withdrawn:
            raise DistRecError(
                f"run={config.run} holds data that has since been erased; give the model's folder"
            )

    @property
    def withdrawal(self) -> str | None:
        """Why the model may not be served, if so."""
        if not self._is_withdrawn:
            return None
        cause = "it is pinned" if self._pinned_in else f"version {self.refused} cannot be loaded"
        return f"version {self.model.version} holds data that has since been erased, and {cause}"

    def served(self) -> Recommender:
        """Return the model for a request."""
        if reason := self.withdrawal:
            raise Withdrawn(reason)
        return self.model

    def _first_model(self) -> Recommender:
        """If the current version is broken, the latest one before it that is whole."""
        current, kept = current_version_name(self.folder), kept_versions(self.folder)
        try:
            return self._loaded(self.folder)
        except Exception as error:
            for name in reversed(kept[: kept.index(current)] if current in kept else []):
                try:
                    model = self._loaded(self.folder / "versions" / name)
                except Exception:  # the current version's fault is the one to tell
                    continue
                self._refuse(current, error)
                return model
            raise

    def _loaded(self, folder: Location) -> Recommender:
        config = self.config
        model = load(folder.uri, device=config.wanted_device(), index=config.index, recall=config.recall)
        if not np.isfinite(_first_list(model)["score"].to_numpy()).all():
            raise ValueError("its scores are not finite")
        _load_encoder(model)
        return model

    def start(self) -> None:
        self.collect_garbage()
        threading.Thread(target=self._watch, name="versions", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(self.config.poll_seconds):
            self.collect_garbage()  # a poll after a swap, when the old model's last request has ended
            self.refresh()

    def collect_garbage(self) -> None:
        """Free replaced models, which have cycles, and exempt what is left from Python's own collections.

        A full collection walks all that torch has imported, which stops every request for over 0.1 s.
        """
        if not self._needs_collection:
            return
        gc.unfreeze()
        gc.collect()
        if self._replaced:  # a request still uses it, and once frozen it would not be freed
            return
        gc.freeze()
        self._needs_collection = False
        pa.default_memory_pool().release_unused()
        pa.system_memory_pool().release_unused()  # which trims malloc's heap, and so NumPy's and torch's

    def refresh(self) -> None:
        """Whatever is wrong with the folder, the loaded model serves on, unless it holds erased data."""
        try:
            if not self._pinned_in:
                self._follow(current_version_name(self.folder))
            self._withdraw_if_erased()
            self._last_problem = ""
        except Exception as error:
            if (problem := first_line(error)) != self._last_problem:
                say(f"warning: cannot look for a new version: {problem}")
            self._last_problem = problem

    def _follow(self, name: str) -> None:
        if name == self.model.version:
            self.refused = None
        elif name != self.refused or self._is_withdrawn or monotonic() >= self._retry_at:
            self._take(name)

    def _withdraw_if_erased(self) -> None:
        """While the version after an erasure is still being loaded, the one before it goes on serving."""
        if self._is_withdrawn or not (self._pinned_in or self.refused):
            return
        if predates_erasure(self._pinned_in or self.folder, self.model.version):
            self._is_withdrawn = True
            say(
                f"version {self.model.version} holds data that has since been erased, and is no longer served"
            )

    def _take(self, name: str) -> None:
        try:
            model = self._loaded(self.folder)
            if type(model) is not type(self.model):
                raise ValueError("it is a model of the other kind of data")
            _verify_mapped_files(model._bundle.version)
        except Exception as error:  # a damaged file can raise anything
            self._refuse(name, error)
            return
        self._replaced.add(self.model)
        self._needs_collection = True
        self.model = model
        self.taken_at = monotonic()
        self.refused = None
        self._is_withdrawn = False
        self.on_attempt(True)

    def _refuse(self, name: str, error: Exception) -> None:
        if name != self.refused:
            self.on_attempt(False)
            say(f"warning: version {name} is not taken: {first_line(error)}")
        self.refused, self._retry_at = name, monotonic() + _RETRY_SECONDS


def _verify_mapped_files(version: Version) -> None:
    """A shared file may have decayed since it was written. One that is fetched is verified on its way."""
    if is_on_own_disk(version.folder):
        for name in version.manifest["arrays"]:
            StoredArrays.open(version.folder / name).verify()


def _load_encoder(model: Recommender) -> None:
    """A sentence encoder may take minutes to download, or be missing. No request should find that out."""
    served = model._engine.model if isinstance(model, ArticleRecommender) else model._saved.model
    if served.reads_sentences:
        sentences_for(model._bundle, pa.array(["ready"]), served.device)
    elif isinstance(model, ArticleRecommender) and model._engine.model.reads_raw_text:
        model.related_to_text("ready")


def _first_list(model: Recommender) -> pa.Table:
    """It also builds the index and loads the kernels, which no request should wait for."""
    examples = examples_of(model)
    if isinstance(model, ArticleRecommender):
        return model.related(examples["articles"][:1], support=examples["articles"][1:]).table
    if "baskets" in model._bundle.manifest:
        model.complete(examples["items"], examples["users"][0])
    model.recommend_new(examples["items"], user=examples["users"][0])
    return model.recommend([*examples["users"], ""], deny=[""]).table
