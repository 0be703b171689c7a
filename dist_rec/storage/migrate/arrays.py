"""What formats 1 and 2 kept in single files, where a version now has folders of stored arrays."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import one_chunk
from dist_rec.storage.arrays import StoredArrays, as_array
from dist_rec.storage.migrate.polar import stored_articles
from dist_rec.storage.migrate.tables import read_table
from dist_rec.storage.shards import Shards
from dist_rec.storage.tensors import read_tensors
from dist_rec.storage.versions import Version

ItemArrays = Callable[[pa.Table, pa.Table | None], dict[str, np.ndarray]]


def upgraded_arrays(version: Version, name: str, item_arrays: ItemArrays) -> StoredArrays | None:
    """Return the folder `name` as it would be today, in memory, if the version is one that lacks it.

    `item_arrays` makes the arrays of a table of items and a catalogue.
    """
    folder = version.folder
    manifest = cast(dict[str, Any], version.manifest)
    if name in manifest["arrays"]:
        return None
    if name == "weights":
        weights = read_tensors(folder / "weights.safetensors", manifest["weights"])
        return StoredArrays.in_memory(folder, {key: as_array(tensor) for key, tensor in weights.items()})
    if name == "articles":
        return StoredArrays.in_memory(
            folder, stored_articles(Shards(folder / name, manifest["shards"][name]))
        )
    if name != "items":
        return None
    items = read_table(folder / "items.parquet")
    catalogue = read_table(folder / "catalogue.parquet") if "catalogue" in manifest["data"] else None
    arrays = {}
    if "vector" in items.column_names:
        arrays["vectors"] = one_chunk(items["vector"]).flatten().to_numpy().reshape(len(items), -1).copy()
        items = items.drop_columns("vector")
    return StoredArrays.in_memory(folder, arrays | item_arrays(items, catalogue))


def users_table(
    version: Version, last_split: str, guard: Callable[[], AbstractContextManager[None]]
) -> Shards:
    """Return the users of a version that lacks their arrays. Each use had a table, with its own vectors."""
    tables = version.manifest["shards"]
    name = f"users_through_{last_split}"
    name = name if name in tables else "users"
    return Shards(version.folder / name, tables[name], guard)
