"""A saved model whose files are all read or mapped, so that deleting or replacing them does not affect it."""

from dataclasses import dataclass
from typing import cast

import pyarrow as pa
import torch

from dist_rec.config import RunOptions
from dist_rec.core.errors import DistRecError
from dist_rec.models.base import Model
from dist_rec.models.bundle import CPU, Bundle
from dist_rec.models.saved_users import SavedUsers
from dist_rec.models.stored_items import ITEM_TABLES
from dist_rec.recommend.opening import open_saved
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import Shards


@dataclass(frozen=True)
class HeldBundle(Bundle):
    """It holds what serving reads, so it cannot score a held-out split."""

    held_model: Model
    held_tables: dict[str, pa.Table]
    held_shards: dict[str, Shards]
    held_stored: dict[str, StoredArrays]

    @classmethod
    def of(cls, bundle: Bundle) -> "HeldBundle":
        model = bundle.model()
        tables = {"vocabulary": bundle.table("vocabulary")}
        if "profiles" in bundle.manifest["data"]:
            tables["cohorts"] = bundle.table("cohorts")
        shards: dict[str, Shards] = {}
        if bundle.kind == "reviews":
            shards["users"] = bundle.users().hold()
        names = {"items", *bundle.manifest["arrays"]} - {"weights"}
        if bundle.kind == "articles":
            names.add("articles")
        stored = {name: bundle.stored(name) for name in sorted(names)}
        for name in names - {"users"}:  # of those, some arrays only score a split
            stored[name].hold()
        return cls(bundle.folder, bundle.version, model, tables, shards, stored)

    def stored(self, name: str) -> StoredArrays:
        return self.held_stored[name]

    def model(self, device: torch.device = CPU) -> Model:
        """On the CPU every caller gets the same one."""
        if device.type == "cpu":
            return self.held_model
        return self._model_from(self.held_model.tensors(), self.held_model.signals, device)

    def users(self, scored: str | None = None) -> SavedUsers:
        assert scored is None
        return cast(SavedUsers, self.held_shards["users"])

    def shards(self, name: str) -> Shards:
        return self.held_shards[name]

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        table = self.items.table(name) if name in ITEM_TABLES else self.held_tables[name]
        return table if columns is None else table.select(columns)


def load_held(options: RunOptions) -> tuple[HeldBundle, RunOptions]:
    """`open_saved`, with the model held. If it is replaced meanwhile, its successor is read."""
    while True:
        bundle, resolved = open_saved(options)
        try:
            return HeldBundle.of(bundle), resolved
        except DistRecError:
            if Bundle.open(bundle.folder).version.name == bundle.version.name:
                raise
