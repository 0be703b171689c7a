"""The saved model: a folder that serves recommendations without the training data.

docs/formats.md describes its files.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from dist_rec.core.devices import has_room
from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import Sizes
from dist_rec.data.read.columns import given_headers
from dist_rec.data.text.vocabulary import Vocabulary
from dist_rec.data.views import QueryRows, TrainingData
from dist_rec.models import model_class
from dist_rec.models.base import Model
from dist_rec.models.item_scoring import ItemModel, UserEncoder
from dist_rec.models.loading import without_initialising
from dist_rec.models.saved_users import SavedUsers, stacked
from dist_rec.models.stored_items import ITEM_TABLES, StoredItems, item_arrays
from dist_rec.models.vectors import VectorLayout
from dist_rec.storage.arrays import StoredArrays, as_tensor
from dist_rec.storage.manifest import holds, read_manifest, write_manifest
from dist_rec.storage.migrate.arrays import upgraded_arrays, users_table
from dist_rec.storage.migrate.folders import training_of
from dist_rec.storage.migrate.tables import read_table
from dist_rec.storage.migrate.tafa import upgraded_signals
from dist_rec.storage.migrate.tensors import upgrade_weights
from dist_rec.storage.run_folder import TESTED, data_store, run_of, training_data_name
from dist_rec.storage.schemas import DataSummary, PreparedManifest, VersionManifest
from dist_rec.storage.shards import Shards
from dist_rec.storage.storage import MANIFEST, Location, note_inputs
from dist_rec.storage.tensors import Weights
from dist_rec.storage.versions import Version, copy_version, current_version, current_version_name

CPU = torch.device("cpu")


def model_folder(run: Location) -> Location:
    """That of a RUN, or `run` itself."""
    if not run.exists():
        raise DistRecError(f"run={run}: no such folder")
    if (run / "model" / MANIFEST).exists():
        return run / "model"
    if holds(run, "run"):
        raise DistRecError(f"run={run} has no model yet; run its command again to finish it")
    return run


@dataclass(frozen=True)
class Bundle:
    """One version of a model, whose parts are read as they are needed. It can be sent to workers."""

    folder: Location
    version: Version

    @staticmethod
    def open(run: Location) -> "Bundle":
        """Open the current version of a RUN's model, or of a model folder that was moved out of its RUN."""
        version = current_version(folder := model_folder(run))
        note_inputs([version.folder / MANIFEST])
        return Bundle(folder, version)

    @property
    def manifest(self) -> VersionManifest:
        return self.version.manifest

    @property
    def name(self) -> str:
        """The MODEL that it was trained as."""
        return self.manifest["name"]

    @property
    def data(self) -> DataSummary:
        return self.manifest["data"]

    @property
    def kind(self) -> str:
        return self.data["kind"]

    @property
    def model_class(self) -> type[Model]:
        return model_class(self.name)

    @property
    def sizes(self) -> Sizes:
        return Sizes(**self.manifest["sizes"])

    @property
    def refitted(self) -> bool:
        return self.manifest["refitted"]

    @property
    def query_rows(self) -> QueryRows:
        return QueryRows(**self.manifest["query_rows"])

    @cached_property
    def targets(self) -> Targets:
        return Targets.restored(self.manifest["targets"], self.data)

    def popular_by(self, scored: bool = False) -> list[str]:
        """Return the columns of `items` that order an unknown user's list. The later ones break ties."""
        return self.manifest["popular_by"]["scored" if scored else "served"]

    def training_rows(self) -> TrainingData:
        """A saved model holds the tables of its prepared data that the simple baselines are fitted on."""
        layout = {"sizes": self.manifest["sizes"], "shards": self.manifest["shards"], "files": {}}
        manifest = cast(PreparedManifest, {**self.data, **layout})
        return _SavedRows(self.version.folder, manifest, targets=self.targets, bundle=self)

    @property
    def vector_layout(self) -> VectorLayout:
        """Of an item model's user and item vectors."""
        kind = cast(type[ItemModel], self.model_class)
        return kind.vector_layout(kind.Config(**self.manifest["config"]), self.sizes)

    def users(self, scored: str | None = None) -> SavedUsers:
        """Return the users, as they are served or as a split is `scored`."""
        last_split = self.query_rows.last_split(scored)
        if last_split not in self._users:
            self._users[last_split] = self._open_users(last_split)
        return self._users[last_split]

    def _open_users(self, last_split: str) -> SavedUsers:
        if self.has_stored("users"):
            return SavedUsers(self.version.folder / "users", self.stored("users"), last_split)
        table = users_table(self.version, last_split, self._reading)
        return SavedUsers.of_table(table, last_split, self.sizes.items, "test" if self.refitted else "train")

    @cached_property
    def _users(self) -> dict[str, SavedUsers]:
        return {}

    def user_vectors(self, numbers: np.ndarray) -> np.ndarray:
        """Return the served vectors of the numbered users, which are stored or else computed."""
        users = self.users()
        if users.vectors is not None:
            return users.vectors[numbers]
        model, encode = self._user_encoding
        rows = model.rows_read(users.histories(numbers), self.query_rows.served)
        return encode(rows, None if users.text_sums is None else users.text_sums[numbers])

    @cached_property
    def _user_encoding(self) -> tuple[ItemModel, UserEncoder]:
        model = cast(ItemModel, self.model())
        return model, model.history_encoder()

    @property
    def options(self) -> dict[str, Any]:
        """The settings that its data was prepared with."""
        return self.data["options"]

    @property
    def prepared(self) -> Location:
        """Where its prepared data is. A RUN's own copy comes first, and moves with the RUN."""
        recorded = Location.of(self.manifest["prepared"])
        model = self.folder.parent.parent if self.folder.parent.name == "versions" else self.folder
        names = recorded.name, training_data_name(self.data["fingerprint"])
        held = (data_store(model) / name for name in names)
        return next((folder for folder in held if holds(folder, "prepared")), recorded)

    @property
    def training(self) -> dict[str, Any]:
        """The settings of the training that it comes from, with the best number of `epochs`."""
        return training_of(self.manifest, self.folder)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest["metrics"]

    @property
    def own_metrics(self) -> dict[str, Any]:
        """`metrics` are those of its training. An updated version has only what its update measured."""
        if (update := self.manifest.get("update")) is None:
            return self.metrics
        measured = {
            key: value for key, value in update.get("validation", {}).items() if key != "track_record"
        }
        return {"valid": {}, "test": {}, "update": measured}

    @property
    def headers(self) -> dict[str, list[str]]:
        """The headers that each column had in its data. Unless recorded, they are those given."""
        given = {column: given_headers(entry) for column, entry in self.options["columns"].items()}
        return self.data["headers"] or given

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(*self.table("vocabulary").to_pydict().values())

    @cached_property
    def items(self) -> StoredItems:
        return StoredItems(self.stored("items"))

    @cached_property
    def catalogue(self) -> Catalogue:
        """It goes on beyond the `items` with those that have no rows."""
        if "catalogue" in self.data:
            return Catalogue(self.table("catalogue"))
        return Catalogue(pa.table({"id": self.ids("items")}))

    def ids(self, of: str) -> pa.Array:
        """Of the `users` or the `items`, by their numbers."""
        if of == "users":
            return self.users().ids.texts
        return self.table("items")[0].chunk(0)

    def vectors(self, of: str) -> np.ndarray:
        """Of the `users`, `items` or `articles`. The last two are shared, so nobody may change them."""
        self.require_vectors()
        if of != "users":
            return self.stored(of)["vectors"]
        table = self.shards(of)
        blocks = (self.user_vectors(block["user"].to_numpy()) for block in table.read(["user"]))
        return stacked(blocks, table.rows)

    def require_vectors(self) -> None:
        if not self.model_class.has_vectors:
            raise DistRecError(f"{self.name} scores without vectors, so it has none to index")

    def model(self, device: torch.device = CPU) -> Model:
        """Each call gives a model of its own. On the CPU its large weights are mapped, and not read."""
        weights = {name: as_tensor(array) for name, array in self._open("weights").hold().items()}
        return self._model_from(weights, self.signals() or upgraded_signals(weights), device)

    def signals(self) -> dict[str, Mapping[str, np.ndarray]]:
        """Return the folders under `signals/`, by their names."""
        folders = (name for name in self.manifest["arrays"] if name.startswith("signals/"))
        return {name.removeprefix("signals/"): self.stored(name).hold() for name in folders}

    def _model_from(
        self, weights: Weights, signals: dict[str, Mapping[str, np.ndarray]], device: torch.device
    ) -> Model:
        kind = self.model_class
        with without_initialising():
            model = kind(kind.Config(**self.manifest["config"]), self.sizes)
        model.restore(upgrade_weights(self.name, weights, model.state_dict()))
        model.set_signals(signals)
        # Tables that were sharded in training may outgrow one GPU. The host can encode the few new users.
        fits = has_room(device, sum(value.nbytes for value in weights.values()))
        return model.eval().requires_grad_(False).to(device if fits else CPU)

    def shards(self, name: str) -> Shards:
        if name == "users":
            return self.users()
        return Shards(self.version.folder / name, self.manifest["shards"][name], self._reading)

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        if name in ITEM_TABLES:
            return self.items.table(name) if columns is None else self.items.table(name).select(columns)
        with self._reading():
            return read_table(self.version.folder / f"{name}.parquet", columns)

    def stored(self, name: str) -> StoredArrays:
        """Return the arrays in the version's folder `name`, which is opened only once."""
        if name not in self._opened:
            self._opened[name] = self._open(name)
        return self._opened[name]

    def _open(self, name: str) -> StoredArrays:
        with self._reading():
            if (upgraded := upgraded_arrays(self.version, name, item_arrays)) is not None:
                return upgraded
        stored = StoredArrays.open(self.version.folder / name, self._reading)
        if self.manifest["arrays"].get(name, stored.checksum) != stored.checksum:
            raise DistRecError(f"cannot read {stored.folder}: it is not the folder that its manifest lists")
        return stored

    def has_stored(self, name: str) -> bool:
        return name in self.manifest["arrays"]

    @cached_property
    def _opened(self) -> dict[str, StoredArrays]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens for itself what this process has read or mapped."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Refuse to mix the parts of two models, and tell a pruned version from a damaged one."""
        try:
            yield
        except DistRecError:
            self._require_unchanged()
            raise
        # A folder under `versions/` only ever holds one model. Any other may have been copied over.
        if self.version.folder == self.folder:
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        folder = self.version.folder
        if not holds(folder, "model") or current_version_name(folder) != self.version.name:
            raise DistRecError(
                f"version {self.version.name} of {self.folder} was replaced or removed while in use; "
                "run the command again"
            )

    @property
    def is_as_tested(self) -> bool:
        """Whether its metrics were measured on this very model, with no refit or update since."""
        return not self.refitted and "update" not in self.manifest

    def tested(self) -> "Bundle | None":
        """The model that this one's metrics were measured on, if its RUN has kept that."""
        if self.is_as_tested:
            return self
        if not ((run := run_of(self.folder)) and holds(run / TESTED, "model")):
            return None
        kept = Bundle.open(run / TESTED)
        return kept if kept.metrics == self.metrics else None  # a killed training may have left another

    def keep_as_tested(self) -> None:
        """Before an update replaces the tested model, since versions are pruned."""
        if not (self.is_as_tested and any(self.metrics.values()) and (run := run_of(self.folder))):
            return
        if not (holds(run / TESTED, "model") and read_manifest(run / TESTED, "model") == self.manifest):
            (run / TESTED).delete()
            copy_version(self.version, run / TESTED)
            write_manifest(run / TESTED, "model", self.manifest)

    def require_held_out(self, split: str) -> None:
        if self.refitted:
            if "update" in self.manifest:
                cause = "this model was updated, so no split is held out"
                record = "updates.json has its scores on each update's new rows"
            else:
                cause = "this model was refitted on all rows, so none is held out"
                record = "metrics.json has the figures from before the refit"
            tested = self.tested()
            advice = f", and run={tested.folder} is the model from before" if tested else ""
            raise DistRecError(f"split={split}: {cause}; its run's {record}{advice}")
        if not self.data["positives"][split]:
            raise DistRecError(f"split={split}: the model's data has no positive in that split")


@dataclass(frozen=True, kw_only=True)
class _SavedRows(TrainingData):
    bundle: Bundle

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        return self.bundle.table(name, columns)

    def shards(self, name: str) -> Shards:
        return self.bundle.shards(name)
