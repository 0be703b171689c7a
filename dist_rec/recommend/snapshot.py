"""A saved model held in memory, which nothing that happens to its files can change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import torch

from dist_rec.config import RunOptions
from dist_rec.core.errors import DistRecError
from dist_rec.models.base import Model
from dist_rec.models.bundle import CPU, Bundle
from dist_rec.recommend.opening import open_saved
from dist_rec.storage.shards import HeldShards, Shards

_TABLES = ("items", "vocabulary")
_SERVED_SHARDS = ("users", "articles")  # the others are read only to score a held-out split


@dataclass(frozen=True)
class Snapshot(Bundle):
    """It holds what serving reads, so it cannot score a held-out split."""

    held_model: Model
    held_tables: dict[str, pa.Table]
    held_shards: dict[str, Shards]

    @classmethod
    def of(cls, bundle: Bundle) -> "Snapshot":
        model = bundle.model()
        tables = {name: bundle.table(name) for name in _TABLES}
        if "catalogue" in bundle.manifest["data"]:
            tables["catalogue"] = bundle.table("catalogue")
        names = [name for name in bundle.manifest["shards"] if name in _SERVED_SHARDS]
        shards: dict[str, Shards] = {name: HeldShards(bundle.shards(name)) for name in names}
        return cls(bundle.folder, bundle.version, bundle.metrics, model, tables, shards)

    def model(self, device: torch.device = CPU) -> Model:
        """On the CPU every caller gets the same one."""
        if device.type == "cpu":
            return self.held_model
        return self._model_from(self.held_model.tensors(), device)

    def shards(self, name: str) -> Shards:
        return self.held_shards[name]

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        table = self.held_tables[name]
        return table if columns is None else table.select(columns)

    def _item_blocks(self, columns: Sequence[str]) -> Iterable[pa.Table]:
        return [self.table("items", list(columns))]


def load_snapshot(options: RunOptions) -> tuple[Snapshot, RunOptions]:
    """`open_saved`, with the model read whole. If it is replaced meanwhile, its successor is read."""
    while True:
        bundle, resolved = open_saved(options)
        try:
            return Snapshot.of(bundle), resolved
        except DistRecError:
            if Bundle.open(bundle.folder).version.name == bundle.version.name:
                raise
