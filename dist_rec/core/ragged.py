"""Lists of unequal length as two flat arrays, with the few operations that batching needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def one_chunk(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


# To look up so many values, a table with a byte for each list and value is quicker than a search.
_MANY_VALUES = 2**12
_CELLS_PER_VALUE = 32


@dataclass(frozen=True)
class Ragged:
    """List `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray) -> "Ragged":
        return cls(values, offsets_of(lengths))

    @classmethod
    def empty(cls, lists: int) -> "Ragged":
        return cls(np.zeros(0, np.int64), np.zeros(lists + 1, np.int64))

    @classmethod
    def singles(cls, values: np.ndarray) -> "Ragged":
        return cls(values, np.arange(len(values) + 1))

    @classmethod
    def repeated(cls, values: np.ndarray, lists: int) -> "Ragged":
        return cls.from_lengths(np.tile(values, lists), np.full(lists, len(values)))

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int] | np.ndarray]) -> "Ragged":
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return cls.from_lengths(np.fromiter(chain.from_iterable(lists), np.int64), lengths)

    @classmethod
    def from_arrays(cls, lists: Sequence[np.ndarray]) -> "Ragged":
        return cls(np.concatenate(lists, dtype=np.int64), np.array([0, *accumulate(map(len, lists))]))

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """Return the lists of each part, one part after another."""
        values = np.concatenate([part.values for part in parts])
        return cls.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> "Ragged":
        lists = one_chunk(column)
        return cls.from_lengths(
            lists.flatten().to_numpy(zero_copy_only=False), lists.value_lengths().to_numpy()
        )

    def to_arrow(self, kind: pa.DataType) -> pa.ListArray:
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), pa.array(self.values, kind))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def owners(self) -> np.ndarray:
        """For each value, the number of its list."""
        return np.arange(len(self)).repeat(self.lengths)

    @property
    def places(self) -> "Ragged":
        """The same lists, with each value replaced by its index in `values`."""
        return Ragged(np.arange(len(self.values)), self.offsets)

    def with_values(self, values: np.ndarray) -> "Ragged":
        return Ragged(values, self.offsets)

    def opens(self, groups: np.ndarray) -> np.ndarray:
        """Return which values begin a list, or have another of the `groups` than the value before them."""
        is_start = np.ones(len(groups) + 1, bool)
        is_start[1:-1] = groups[1:] != groups[:-1]
        is_start[self.offsets] = True
        return is_start[:-1]

    def where(self, keep: np.ndarray) -> "Ragged":
        """The same lists with only the values marked in `keep`."""
        places = np.flatnonzero(keep)
        return Ragged(self.values.take(places, 0), np.searchsorted(places, self.offsets))

    def take(self, lists: np.ndarray, first: int | None = None) -> "Ragged":
        """The numbered lists, each cut to its `first` values."""
        starts = self.offsets[lists]
        lengths = self.offsets[lists + 1] - starts
        if first is not None:
            lengths = np.minimum(lengths, first)
        return Ragged.from_lengths(self.values[spans(starts, lengths)], lengths)

    def first(self, count: int) -> "Ragged":
        return self.take(np.arange(len(self)), count) if self.lengths.max(initial=0) > count else self

    def last(self, count: int) -> "Ragged":
        lengths = np.minimum(self.lengths, count)
        return Ragged.from_lengths(self.values[spans(self.offsets[1:] - lengths, lengths)], lengths)

    def padded(self, width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A zero-padded int64 matrix with a row for each list, and which of its cells are real."""
        real = np.arange(self.lengths.max(initial=0) if width is None else width) < self.lengths[:, None]
        matrix = np.zeros(real.shape, np.int64)
        matrix[real] = self.values
        return matrix, real

    def followed_by(self, other: "Ragged") -> "Ragged":
        return Ragged.joined([self, other])

    def regroup(self, groups: np.ndarray) -> "Ragged":
        """Join neighbouring lists; `groups` are offsets that count lists."""
        return Ragged(self.values, self.offsets[groups])

    def find(self, owners: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Where in `self.values` list `owners[i]` holds `values[i]`, or -1. The arguments broadcast."""
        known, asked = self._keys(), (owners.astype(np.int64) << 32) + values
        if not len(known):
            return np.full(asked.shape, -1)
        order = np.argsort(known)
        nearest = order[np.minimum(np.searchsorted(known[order], asked), len(known) - 1)]
        return np.where(known[nearest] == asked, nearest, -1)

    def contains(self, owners: np.ndarray, values: np.ndarray) -> np.ndarray:
        if np.size(values) >= _MANY_VALUES:
            width = 2 + int(max(self.values.max(initial=0), values.max()))  # a value of -1 is in no list
            if len(self) * width <= _CELLS_PER_VALUE * values.size:
                table = np.zeros((len(self), width), bool)
                table[self.owners, self.values] = True
                return table[owners, values]
        return self.find(owners, values) >= 0

    def without(self, other: "Ragged") -> "Ragged":
        """Return, list by list, the values that `other` does not hold."""
        return self.where(~other.contains(self.owners, self.values))

    def union(self, *others: "Ragged") -> "Ragged":
        """Return, list by list, the values that any of them holds, each once and in order."""
        keys = np.sort(np.concatenate([lists._keys() for lists in (self, *others)]))
        is_first = np.ones(len(keys), bool)
        is_first[1:] = keys[1:] != keys[:-1]  # `np.unique` hashes, which is many times slower
        keys = keys[is_first]
        return Ragged.from_lengths(keys & 0xFFFFFFFF, np.bincount(keys >> 32, minlength=len(self)))

    def _keys(self) -> np.ndarray:
        """A list's number and a value as one integer. Values are not negative and fit 32 bits."""
        return (self.owners << 32) + self.values
