"""The catalogue's entries as sparse rows, in a space that stays fixed between full counts.

An attribute is a word, a value or a bin of one column, or a dimension of the sentence vectors. The bins and
each attribute's rarity are those of the full count. Attributes that come later are appended.

| array | |
|---|---|
| `cells`, `bounds` | an item's cells of the n-th column run from `bounds[item, n]` to `bounds[item, n + 1]` |
| `keys` | each attribute's hash |
| `rarity`, `sharers` | its inverse frequency, and the items that had it when it was first counted |
| `edges`, `centre` | of each column's bins, and of the sentence vectors |
"""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, vstack

from dist_rec.core.ragged import Ragged, offsets_of, spans
from dist_rec.core.sparse import unit_rows
from dist_rec.data.catalogue.similarity import (
    bin_edges,
    centre_of,
    centred,
    rarity_of,
    tf_idf,
    value_counts,
)
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.models.tafa_next.count_table import cells_of, matrix_of
from dist_rec.models.tafa_next.counted_data import Change, CountedData
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import write_changed
from dist_rec.storage.array_changes import Changes
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

_BLOCK_ITEMS = 2**16
NO_ATTRIBUTES: Mapping[str, np.ndarray] = {
    "bounds": np.zeros((0, 1), np.int64),
    "cells": np.zeros((0, 2), np.int32),
    "sharers": np.zeros(0, np.int32),
}


class Attributes:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.count = len(arrays["sharers"])

    def __len__(self) -> int:
        return len(self.arrays["bounds"])

    def rows(self, items: np.ndarray, column: int | None = None) -> csr_array:
        """Return some items' attributes in all columns, or in one. Those of each column have length 1."""
        bounds = self.arrays["bounds"][items]
        starts = bounds[:, column or 0]
        lengths = bounds[:, -1 if column is None else column + 1] - starts
        return matrix_of(self.arrays["cells"][spans(starts, lengths)], offsets_of(lengths), self.count)

    def having(self, is_wanted: np.ndarray) -> np.ndarray:
        """Return the items that have any of the wanted attributes."""
        cells = np.flatnonzero(is_wanted[self.arrays["cells"][:, 0]])
        bounds = self.arrays["bounds"]
        return np.flatnonzero(cells.searchsorted(bounds[:, 0]) < cells.searchsorted(bounds[:, -1]))


class _Column(NamedTuple):
    """One column of a block of entries, whose attributes are still numbered within the block."""

    values: csr_array
    keys: np.ndarray
    are_counts: bool


def count_attributes(data: CountedData, folder: Location) -> StoredArrays:
    """Each rank reads the entries of its own range of items."""
    world = data.world
    catalogue = data.catalogue()
    sentences = data.catalogue_sentences()
    space = {
        "edges": np.array([bin_edges(catalogue, name) for name in catalogue.kinds]),
        "centre": np.zeros(0) if sentences is None else centre_of(sentences),
    }
    own = np.array_split(np.arange(data.sizes.items), world.size)[world.rank]
    blocks = [_columns(catalogue, sentences, items, space) for items in in_blocks(own)]
    keys, sharers = _merged(world.gather(_merged(_sharers(blocks))))
    rarity = rarity_of(sharers, data.sizes.items)
    sizes = world.gather(sum(column.values.nnz for block in blocks for column in block))

    def stream() -> Iterator[dict[str, np.ndarray]]:
        start = sum(sizes[: world.rank])
        while blocks:
            cells, bounds = _stored(blocks.pop(0), keys, np.arange(len(keys)), rarity, data.spec.columns)
            yield {"cells": cells, "bounds": start + bounds}
            start += len(cells)

    whole = space | {"keys": keys, "rarity": rarity, "sharers": sharers}
    return write_arrays(folder, world, whole, blocks=stream())


def changed_entries(change: Change) -> np.ndarray | None:
    """Return the items that are new, or whose entries differ. Return None if the columns do."""
    before, after = change
    files = (data.folder / "catalogue.parquet" for data in change)
    if before.sizes.items == after.sizes.items and len({file.digest() for file in files}) == 1:
        return np.zeros(0, np.int64)
    old = before.catalogue()
    new = after.catalogue()
    if list(old.kinds.items()) != list(new.kinds.items()):
        return None
    known = before.sizes.items
    differs = np.arange(after.sizes.items) >= known
    for name in new.kinds:
        columns = [catalogue.column(name)[:known] for catalogue in (old, new)]
        if not columns[0].equals(columns[1]):
            differs[:known] |= pc.not_equal(*map(_as_text, columns)).to_numpy(zero_copy_only=False)
    return np.flatnonzero(differs)


def _as_text(column: pa.Array) -> pa.Array:
    joined = pc.binary_join(column, "\0") if pa.types.is_nested(column.type) else column
    return joined.cast(pa.large_string()).fill_null("")


def rewrite_entries(
    earlier: Attributes, items: np.ndarray, data: CountedData, folder: Location
) -> StoredArrays:
    """Give some items the rows of their present entries."""
    old = earlier.arrays
    assert isinstance(old, StoredArrays)
    changes = {}
    if data.world.leads:
        columns = _columns(data.catalogue(), data.catalogue_sentences(), items, old)
        keys, sharers = _merged(_sharers([columns]))
        known = np.flatnonzero(np.isin(old["keys"], keys))
        numbers = np.full(len(keys), -1)
        numbers[keys.searchsorted(old["keys"][known])] = known
        is_new = numbers < 0
        numbers[is_new] = added = earlier.count + np.arange(is_new.sum())
        rarity = rarity_of(sharers, data.sizes.items)
        rarity[~is_new] = old["rarity"][numbers[~is_new]]
        cells, bounds = _stored(columns, keys, numbers, rarity, data.spec.columns)
        start = len(old["cells"])
        changes = {
            "cells": Changes(start + np.arange(len(cells)), cells),
            "bounds": Changes(items, start + bounds),
            "keys": Changes(added, keys[is_new]),
            "rarity": Changes(added, rarity[is_new]),
            "sharers": Changes(added, sharers[is_new]),
        }
    return write_changed(folder, data.world, old, {}, changes)


def in_blocks(items: np.ndarray, size: int = _BLOCK_ITEMS) -> Iterator[np.ndarray]:
    return (items[first : first + size] for first in range(0, len(items), size))


def _columns(
    catalogue: Catalogue, sentences: np.ndarray | None, items: np.ndarray, space: Mapping[str, np.ndarray]
) -> list[_Column]:
    entries = Catalogue(catalogue.table.take(items))
    columns: list[_Column] = []
    for name, edges in zip(entries.kinds, space["edges"], strict=True):
        counts, distinct = value_counts(entries, name, edges)
        columns.append(_Column(counts, _keys(len(columns), distinct.to_pylist()), True))
    if sentences is not None:
        vectors = centred(sentences[items], space["centre"])
        columns.append(_Column(vectors, _keys(len(columns), range(vectors.shape[1])), False))
    return columns


def _keys(column: int, values: Iterable[object]) -> np.ndarray:
    hashes = (blake2b(f"{column} {value}".encode(), digest_size=8).digest() for value in values)
    return np.frombuffer(b"".join(hashes), "<i8")


def _sharers(blocks: list[list[_Column]]) -> list[tuple[np.ndarray, np.ndarray]]:
    columns = (column for block in blocks for column in block)
    return [(keys, np.bincount(values.indices, minlength=len(keys))) for values, keys, _ in columns]


def _merged(counted: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted keys of several lists, and the sum of each one's counts."""
    keys, counts = map(np.concatenate, zip((np.zeros(0, np.int64),) * 2, *counted, strict=True))
    keys, places = np.unique(keys, return_inverse=True)
    return keys, np.bincount(places, counts).astype(np.int32)


def _stored(
    columns: list[_Column], keys: np.ndarray, numbers: np.ndarray, rarity: np.ndarray, groups: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a block's cells and bounds. `numbers` and `rarity` go by the sorted `keys`.

    The columns beyond the first `groups` join those in turn.
    """
    matrices = []
    for values, own_keys, are_counts in columns:
        places = keys.searchsorted(own_keys)
        if are_counts:
            values = tf_idf(values, rarity[places])
        parts = values.data, numbers[places][values.indices], values.indptr
        matrix = csr_array(parts, shape=(values.shape[0], numbers.max(initial=0) + 1))
        matrix.sort_indices()  # so that no sum depends on the block
        matrices.append(unit_rows(matrix))
    count = matrices[0].shape[0]
    order = np.concatenate([np.arange(group, len(columns), groups) for group in range(groups)])
    stacked = vstack(matrices, format="csr")
    cells = Ragged(cells_of(stacked), stacked.indptr).take(
        (np.arange(count)[:, None] + count * order).ravel()
    )
    firsts = offsets_of(np.bincount(order % groups))
    return cells.values, cells.offsets[len(columns) * np.arange(count)[:, None] + firsts]
