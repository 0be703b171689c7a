"""Ids as flat arrays, in which finding one reads a few pages and needs no pass over the others.

| array | |
|---|---|
| `id_bytes`, `id_offsets` | the ids in UTF-8, by their numbers |
| `id_keys` | sorted: 31 bits of each `spelling_key`'s CRC-32, followed by 32 of the id's number |
| `id_added_keys` | likewise, for the ids that were appended since `id_keys` was written |
| `id_cases` | the `case_signs` of all the ids |
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import one_chunk
from dist_rec.data.known_ids import Spellings, case_signs, spelling_key, spelling_keys

KEY_BITS = 63
_HASH = 2 ** (KEY_BITS - 32) - 1
_NUMBER = 2**32 - 1
_HASHED_AT_ONCE = 2**16


def id_arrays(ids: pa.Array, of_users: bool = False) -> dict[str, np.ndarray]:
    """Return what an `IdIndex` of these distinct ids is opened from."""
    content, offsets = flat_ids(ids)
    return {
        "id_bytes": content,
        "id_offsets": offsets,
        "id_keys": np.sort(id_keys(ids)),
        "id_added_keys": np.zeros(0, np.int64),
        "id_cases": case_signs(ids, of_users),
    }


def flat_ids(ids: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids' bytes, and offsets into them that begin at 0."""
    if not len(ids):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    texts = one_chunk(ids).cast(pa.large_string())
    _, bounds, content = texts.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(content, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def id_keys(ids: pa.Array | pa.ChunkedArray, first: int = 0) -> np.ndarray:
    """Return the unsorted keys of ids that are numbered from `first`."""
    keys = np.arange(first, first + len(ids), dtype=np.int64)
    for start in range(0, len(ids), _HASHED_AT_ONCE):
        texts = spelling_keys(one_chunk(ids[start : start + _HASHED_AT_ONCE])).cast(pa.large_binary())
        hashes = np.fromiter(map(crc32, texts.to_numpy(zero_copy_only=False)), np.int64, len(texts))
        keys[start : start + len(texts)] |= (hashes & _HASH) << 32
    return keys


class IdIndex(Spellings):
    """It copies none of its arrays, so mapped ones stay shared. Threads may share it."""

    def __init__(self, arrays: Mapping[str, np.ndarray], later: "IdIndex | None" = None) -> None:
        """The ids of `later` are numbered after these. Only `get` and `find` know of them."""
        content = arrays["id_bytes"]
        offsets = arrays["id_offsets"]
        self.texts = pa.LargeStringArray.from_buffers(
            len(offsets) - 1, *map(pa.py_buffer, (offsets, content))
        )
        # A memory view gives Python's own numbers, in a fraction of the time that NumPy takes for one.
        self._bytes = content.data
        self._offsets = offsets.data
        self._runs = [arrays[name].data for name in ("id_keys", "id_added_keys") if len(arrays[name])]
        self._arrays = arrays
        self._later = later

    def followed_by(self, later: "IdIndex") -> "IdIndex":
        return IdIndex(self._arrays, later)

    def __len__(self) -> int:
        return len(self.texts) + (len(self._later) if self._later else 0)

    def __getitem__(self, numbers: Any) -> Any:
        """Return the id of one number, or an array of objects for an array of numbers."""
        if isinstance(numbers, np.ndarray):
            return np.array([self._name(number) for number in numbers.tolist()], object)
        return self._name(numbers)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name) is not None

    def get(self, name: str | None) -> int | None:
        """Return the number of the id that is spelled exactly so."""
        if name is not None:
            for known, number in self._hashed_like(spelling_key(name)):
                if known == name:
                    return number
        return None

    def numbers(self, ids: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Return `get` for each id."""
        return pa.array([self.get(name) for name in ids.to_pylist()], pa.int32())

    def with_key(self, key: str) -> set[str]:
        return {name for name, _ in self._hashed_like(key) if spelling_key(name) == key}

    @property
    def case_counts(self) -> bool:
        signs = self._arrays["id_cases"]
        return bool((signs | self._later._arrays["id_cases"] if self._later else signs).all())

    def _name(self, number: int) -> str:
        return str(self._bytes[self._offsets[number] : self._offsets[number + 1]], "utf-8")

    def _hashed_like(self, key: str) -> Iterator[tuple[str, int]]:
        hashed = crc32(key.encode("utf-8", "surrogatepass")) & _HASH
        for run in self._runs:
            place = bisect_left(run, hashed << 32)
            while place < len(run) and run[place] >> 32 == hashed:
                yield self._name(run[place] & _NUMBER), run[place] & _NUMBER
                place += 1
        if self._later:
            yield from ((name, len(self.texts) + number) for name, number in self._later._hashed_like(key))
