"""The saved model: a folder that serves recommendations without the training data.

docs/formats.md describes its files.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from dist_rec.data.catalogue import Catalogue
from dist_rec.data.prepared import Sizes, vector_matrix
from dist_rec.data.ragged import one_chunk
from dist_rec.data.shards import Shards
from dist_rec.data.text.vocabulary import Vocabulary
from dist_rec.data.views import QueryRows
from dist_rec.errors import DistRecError
from dist_rec.io.manifest import holds, read_manifest
from dist_rec.io.storage import MANIFEST, Location
from dist_rec.io.tensors import read_tensors
from dist_rec.models import model_class
from dist_rec.models.base import ItemModel, Model
from dist_rec.models.vectors import VectorLayout


@dataclass(frozen=True)
class Bundle:
    folder: Location
    manifest: dict[str, Any]

    @classmethod
    def open(cls, run: Location) -> "Bundle":
        """Open a RUN's model, or a model folder that was moved out of its RUN."""
        if not run.exists():
            raise DistRecError(f"run={run}: no such folder")
        if holds(run, "run") and not holds(run / "model", "model"):
            raise DistRecError(f"run={run} has no model yet; run its command again to finish it")
        folder = run / "model" if holds(run / "model", "model") else run
        return cls(folder, read_manifest(folder, "model"))

    @property
    def kind(self) -> str:
        return self.manifest["data"]["kind"]

    @property
    def model_class(self) -> type[Model]:
        return model_class(self.manifest["name"])

    @property
    def sizes(self) -> Sizes:
        return Sizes(**self.manifest["sizes"])

    @property
    def refitted(self) -> bool:
        return self.manifest["refitted"]

    @property
    def query_rows(self) -> QueryRows:
        # A model of format 1 read the rows that it was fitted on, whatever the use.
        fitted = dict.fromkeys(("served", "valid", "test"), "test" if self.refitted else "train")
        return QueryRows(**self.manifest.get("query_rows", fitted))

    @property
    def vector_layout(self) -> VectorLayout:
        """Of an item model's user and item vectors."""
        kind = cast(type[ItemModel], self.model_class)
        return kind.vector_layout(kind.Config(**self.manifest["config"]), self.sizes)

    def users(self, scored: str | None = None) -> Shards:
        """The users, with the vectors that are served or with those that a split is `scored` by."""
        name = f"users_through_{self.query_rows.last_split(scored)}"
        return self.shards(name if name in self.manifest["shards"] else "users")

    @property
    def options(self) -> dict[str, Any]:
        """The settings that its data was prepared with."""
        return self.manifest["data"]["options"]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(*self.table("vocabulary").to_pydict().values())

    @cached_property
    def catalogue(self) -> Catalogue:
        """It goes on beyond the `items` with those that have no rows."""
        if "catalogue" in self.manifest["data"]:
            return Catalogue(self.table("catalogue"))
        return Catalogue(pa.table({"id": self.ids("items")}))

    def ids(self, of: str) -> pa.Array:
        """Of the `users` or the `items`, by their numbers."""
        if of == "users":
            return one_chunk(pa.concat_tables(self.shards("users").read(["user_id"]))["user_id"])
        return one_chunk(self.table("items", ["item_id" if self.kind == "reviews" else "article_id"])[0])

    def vectors(self, of: str) -> np.ndarray:
        """Of the `users`, `items` or `articles`."""
        self.require_vectors()
        shards = (
            Shards(self.folder, [("items.parquet", self.sizes.items)], self._verify)
            if of == "items"
            else self.shards(of)
        )
        vectors, start = None, 0
        for table in shards.read(["vector"]):
            if vectors is None:
                vectors = np.empty((shards.rows, table["vector"].type.list_size), np.float32)
            vectors[start : (start := start + len(table))] = vector_matrix(table["vector"])
        assert vectors is not None
        return vectors

    def require_vectors(self) -> None:
        if not self.model_class.has_vectors:
            raise DistRecError(f"{self.manifest['name']} scores without vectors, so it has none to index")

    def model(self) -> Model:
        kind = self.model_class
        with torch.random.fork_rng([]):  # a caller's random numbers must not depend on loading a model
            model = kind(kind.Config(**self.manifest["config"]), self.sizes)
        model.restore(read_tensors(self.folder / "weights.safetensors"))
        self._verify()
        return model.eval().requires_grad_(False)

    def shards(self, name: str) -> Shards:
        return Shards(self.folder / name, self.manifest["shards"][name], self._verify)

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        table = (self.folder / f"{name}.parquet").read_table(columns)
        self._verify()
        return table

    def _verify(self) -> None:
        """Parts are read as they are needed, and those of two models must never be mixed."""
        if (self.folder / MANIFEST).read_json() != self.manifest:
            raise DistRecError(f"{self.folder} was replaced by another model while in use; load it again")

    def require_held_out(self, split: str) -> None:
        if self.refitted:
            raise DistRecError(
                f"split={split}: this model was refitted on all rows, so none is held out; "
                "its run's metrics.json has the figures from before the refit"
            )
        if not self.manifest["data"]["positives"][split]:
            raise DistRecError(f"split={split}: the model's data has no positive in that split")
