"""A version's `items/` folder: the ids, counts, catalogue and vectors of its items or articles."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import one_chunk
from dist_rec.data.id_index import IdIndex, flat_ids, id_arrays, id_keys
from dist_rec.data.known_ids import case_signs
from dist_rec.storage.table_arrays import table_arrays, table_of

ITEM_TABLES = ("items", "catalogue")


class StoredItems:
    """Its tables are views of the arrays, so processes share those that are mapped."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self._tables: dict[str, pa.Table] = {}

    @cached_property
    def ids(self) -> IdIndex:
        """Of the whole catalogue."""
        return IdIndex(self.arrays)

    def table(self, name: str) -> pa.Table:
        """Return one of the `ITEM_TABLES`."""
        if name not in self._tables:
            self._tables[name] = table_of(name, self.arrays, [self.ids.texts])
        return self._tables[name]


def item_arrays(
    items: pa.Table, catalogue: pa.Table | None, earlier: StoredItems | None = None
) -> dict[str, np.ndarray]:
    """Return all but the vectors. Each table's first column has the ids, of which `items` has the first."""
    ids = one_chunk((items if catalogue is None else catalogue)[0]).cast(pa.large_string())
    arrays = _id_arrays(ids, earlier) | table_arrays("items", items, first_column=1)
    return arrays if catalogue is None else arrays | table_arrays("catalogue", catalogue, first_column=1)


def _id_arrays(ids: pa.Array, earlier: StoredItems | None) -> dict[str, np.ndarray]:
    """Where ids were only appended, the earlier keys stay as they are, and so are not written again."""
    if earlier is None or not ids[: len(earlier.ids)].equals(earlier.ids.texts):
        return id_arrays(ids)
    content, offsets = flat_ids(ids)
    keys = earlier.arrays["id_keys"]
    return {
        "id_bytes": content,
        "id_offsets": offsets,
        "id_keys": keys,
        "id_added_keys": np.sort(id_keys(ids[len(keys) :], len(keys))),
        "id_cases": earlier.arrays["id_cases"] if len(ids) == len(earlier.ids) else case_signs(ids, False),
    }
