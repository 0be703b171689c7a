"""A prepared folder, opened for reading. docs/formats.md describes its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.core.errors import CannotFit
from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.item_changes import read_items
from dist_rec.data.interactions.segments import open_users
from dist_rec.storage.manifest import read_manifest
from dist_rec.storage.migrate.tables import read_table
from dist_rec.storage.schemas import PreparedManifest
from dist_rec.storage.shards import Shards
from dist_rec.storage.storage import MANIFEST, Location, note_inputs

CATALOGUE_SENTENCES = "catalogue_sentences"  # a table, and the manifest's key that says it is there
CHANGED_USERS = "changed_users"  # a table of data that rows were added to
SPLIT_BY = "rows split by: "  # in the report, before the method
_LISTED_REPEAT_SHARE = 0.05


@dataclass(frozen=True)
class Sizes:
    """What a model needs to know of the data to lay out its weights. A saved model keeps a copy."""

    users: int = 0  # with a training row
    all_users: int = 0
    items: int = 0  # or articles; those that a model scores
    rows: int = 0  # of training reviews
    disliked: int = 0  # those of them that are no positives
    mean_weight: float = 1.0  # of the training positives
    words: int = 0  # padding not counted
    vector_dim: int = 0
    sentence_dim: int = 0  # of the sentence encoder, if there is one
    typical_reviews: int = 0  # of a user, at the 85th percentile
    typical_words: int = 0  # of a text, at the 85th percentile
    grades: int = 0  # distinct positive labels among the training judgments
    items_without_rows: int = 0  # that only the catalogue lists. They are numbered after the `items`
    # What the training rows show of the users. An update leaves the first two as they were.
    # Of the positives that come next, the share whose item the user had a row of; 0 for ratings and reviews.
    repeat_share: float = field(default=0.0, compare=False)
    # Whether most of the newest rows are later events of users who have no older row, as with sessions.
    anonymous: bool = field(default=False, compare=False)
    mean_basket: float = field(default=1.0, compare=False)  # rows
    # These follow from the rest of the manifest.
    dated: bool = field(default=False, compare=False)  # whether the rows came with times
    events: int = field(default=0, compare=False)  # kinds of event
    catalogue_columns: int = field(default=0, compare=False)  # its sentence vectors count as one
    has_profiles: bool = field(default=False, compare=False)

    @property
    def lists_repeats(self) -> bool:
        """Whether users come back to their items often enough for lists to hold them."""
        return self.repeat_share >= _LISTED_REPEAT_SHARE


def typical(histogram: np.ndarray) -> int:
    """The 85th percentile of the non-zero lengths that `histogram` counts."""
    below = np.cumsum(histogram[1:])
    return int(np.searchsorted(below, 0.85 * below[-1])) + 1 if below.any() else 0


def vector_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])


def vector_matrix(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return one_chunk(column).flatten().to_numpy().reshape(-1, column.type.list_size).copy()


@dataclass(frozen=True)
class Prepared:
    folder: Location
    manifest: PreparedManifest

    @classmethod
    def open(cls, folder: Location) -> "Prepared":
        manifest = read_manifest(folder, "prepared")
        note_inputs([folder / MANIFEST])
        return cls(folder, manifest)

    @property
    def kind(self) -> str:
        return self.manifest["kind"]

    @property
    def fingerprint(self) -> str:
        """A name for the content, whatever its source was called."""
        return self.manifest["fingerprint"]

    @property
    def options(self) -> dict[str, Any]:
        """The settings that it was prepared with."""
        return self.manifest["options"]

    @property
    def sizes(self) -> Sizes:
        manifest = self.manifest
        derived: dict[str, Any] = {
            "dated": "timestamp" in manifest["headers"],
            "events": len(manifest["events"]),
            "catalogue_columns": len(manifest.get("catalogue", ())) + (CATALOGUE_SENTENCES in manifest),
            "has_profiles": "profiles" in manifest,
        }
        return Sizes(**manifest["sizes"] | derived)

    def scorable(self, split: str) -> bool:
        """Whether the split holds a positive."""
        return self.manifest["positives"][split] > 0

    @property
    def split_method(self) -> str | None:
        """How the rows were in fact held out, which `split_by` may leave to the data. Articles have none."""
        labels = (label for label in self.manifest["report"] if label.startswith(SPLIT_BY))
        return next((label.removeprefix(SPLIT_BY) for label in labels), None)

    @property
    def test_rows_are_later(self) -> bool:
        """Whether no user's test row is older than one of their other rows."""
        return self.manifest["test_rows_are_later"]

    def shards(self, name: str) -> Shards:
        if name == "users":
            return open_users(self.folder, self.manifest, self.manifest["files"])
        return Shards(self.folder / name, self.manifest["shards"][name])

    def users_numbered(self, numbers: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """Return some rows of the `users` table, of which there may be none."""
        return self.shards("users").select(numbers, columns)

    def changed_users(self) -> np.ndarray:
        """Return, in order, the users whose rows or splits `add_rows` has changed."""
        return self.table(CHANGED_USERS)["user"].to_numpy()

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        if name == "items":
            return read_items(self.folder, columns, self.manifest["files"])
        return read_table(self.folder / f"{name}.parquet", columns)

    def catalogue(self) -> Catalogue:
        if "catalogue" in self.manifest:
            return Catalogue(self.table("catalogue"))
        return Catalogue(self.table("items", ["item_id" if self.kind == "reviews" else "article_id"]))

    def profiles(self) -> Catalogue:
        """Its rows are users, in the order of their ids. Data without profiles has none."""
        if "profiles" in self.manifest:
            return Catalogue(self.table("profiles"))
        return Catalogue(pa.table({"user_id": pa.array([], pa.string())}))

    def user_ids(self) -> pa.Array:
        """Return the ids of the users who have rows, by their numbers."""
        return one_chunk(pa.concat_tables(self.shards("users").read(["user_id"]))[0])

    def catalogue_sentences(self) -> np.ndarray | None:
        if CATALOGUE_SENTENCES not in self.manifest:
            return None
        return vector_matrix(self.table(CATALOGUE_SENTENCES)["sentence"]).astype(np.float32)

    def word_vectors(self) -> np.ndarray:
        """A row for each word id, the first being padding."""
        if self.options["vectors"] == "none":
            raise CannotFit(
                f"this model needs word vectors, and {self.folder} was prepared with vectors=none"
            )
        return np.pad(vector_matrix(self.table("vocabulary", ["vector"])["vector"]), ((1, 0), (0, 0)))

    def word_documents(self) -> np.ndarray:
        """For each word id, how many users or articles use it."""
        return np.pad(self.table("vocabulary", ["documents"])["documents"].to_numpy(), (1, 0)).astype(
            np.float32
        )
