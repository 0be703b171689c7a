"""A folder of named arrays, of which the large ones are memory-mapped. `parallel.array_writing` writes one.

The small arrays share one file. Each other one is a series of parts, which are ranges of its rows, and of
patches, which replace single rows. No file ever changes, so folders can share them. docs/formats.md has more.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from dist_rec.core.errors import DistRecError
from dist_rec.storage.array_parts import Part, bytes_of, read_part, verify_part
from dist_rec.storage.digests import digest
from dist_rec.storage.host_files import CAN_MAP, mapped_bytes
from dist_rec.storage.storage import REQUESTS_AT_ONCE, Location
from dist_rec.storage.tensors import read_tensors

INDEX = "_arrays.json"
SMALL_FILE = "small.safetensors"
BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # NumPy has no such type, so this one only carries the bits
_LEAST_MAPPED_ARRAY = 2**21
_ARRAYS_AT_ONCE = 4  # that are fetched from a store


def as_array(values: torch.Tensor | np.ndarray) -> np.ndarray:
    """Return a tensor as an array on the host, of `BFLOAT16` if need be. On the CPU nothing is copied."""
    if isinstance(values, np.ndarray):
        return values
    values = values.detach().cpu()
    if values.dtype == torch.bfloat16:
        return values.view(torch.int16).numpy().view(BFLOAT16)
    return values.numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Undo `as_array`, without a copy."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def type_name(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def is_array_file(name: str) -> bool:
    return name in (INDEX, SMALL_FILE) or name.endswith((".rows", ".patch"))


class Patch(NamedTuple):
    """A safetensors file with sorted `rows` and their new `values`."""

    file: str
    size: int
    checksum: str


class Entry(NamedTuple):
    """How one array is stored. A small one has no parts."""

    type_name: str
    shape: tuple[int, ...]
    parts: tuple[Part, ...] = ()
    patches: tuple[Patch, ...] = ()  # oldest first

    @property
    def dtype(self) -> np.dtype:
        return BFLOAT16 if self.type_name == "bfloat16" else np.dtype(self.type_name)

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])

    @property
    def size(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def files(self) -> list[str]:
        return [part.file for part in self.parts] + [patch.file for patch in self.patches]


class StoredArrays(Mapping[str, np.ndarray]):
    """Each array is read or mapped when it is first asked for, and is then safe from the folder's deletion.

    An array is contiguous, and writable as Numba and torch want it. Do not write to one: no file would
    change, but every other user of this object would see it. Pickling sends only the folder's description.
    `guard` surrounds every read, so that its owner can explain a failure.
    """

    def __init__(
        self,
        folder: Location,
        entries: dict[str, Entry],
        small_checksum: str,
        guard: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.folder = folder
        self.entries = entries
        self._small_checksum = small_checksum
        self._guard = guard
        self._arrays: dict[str, np.ndarray] = {}
        self._small: dict[str, np.ndarray] | None = None
        self._patches: tuple[str, list[tuple[np.ndarray, np.ndarray]]] | None = None

    @classmethod
    def open(cls, folder: Location, guard: Callable[[], AbstractContextManager[None]] = nullcontext) -> Self:
        with guard():
            index = (folder / INDEX).read_json()
            try:
                entries = {name: _entry(*fields) for name, fields in index["arrays"].items()}
                stored = cls(folder, entries, index["small"], guard)
                is_whole = digest([index["small"], index["arrays"]]) == index["digest"]
            except (AttributeError, KeyError, TypeError):
                is_whole = False
            if not is_whole:
                raise DistRecError(f"cannot read {folder / INDEX}: its content does not match its checksum")
        return stored

    @classmethod
    def in_memory(cls, folder: Location, arrays: Mapping[str, np.ndarray]) -> Self:
        """Stand in for a folder that was never written. It has no files to share, and cannot be pickled."""
        entries = {name: Entry(type_name(array.dtype), array.shape) for name, array in arrays.items()}
        stored = cls(folder, entries, "")
        stored._small = dict(arrays)
        return stored

    def write_index(self) -> None:
        """It is written last, and so marks the folder complete."""
        index = {"small": self._small_checksum, "arrays": self.entries}
        (self.folder / INDEX).write_json(index | {"digest": digest([*index.values()])}, indent=None)

    @property
    def checksum(self) -> str:
        """It follows from the content and its division into files, and not from the files' names."""
        described = {
            name: [*entry[:2], [piece[1:] for piece in (*entry.parts, *entry.patches)]]
            for name, entry in self.entries.items()
        }
        return digest([self._small_checksum, described])

    @property
    def files(self) -> list[str]:
        return [SMALL_FILE, *(name for entry in self.entries.values() for name in entry.files), INDEX]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.entries, self._small_checksum, self._guard)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = self._opened(name)
        return self._arrays[name]

    def hold(self) -> Self:
        """Open every array now, so that nothing needs the folder any more."""
        self._small_arrays()
        with ThreadPoolExecutor(1 if self.folder.is_local else _ARRAYS_AT_ONCE) as threads:
            list(threads.map(self.__getitem__, [name for name in self if self.entries[name].parts]))
        return self

    def _opened(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        if not entry.parts:
            array = self._small_arrays()[name]
        elif entry.size < _LEAST_MAPPED_ARRAY or not CAN_MAP:
            array = self.read(name)
        else:
            with self._guard():
                large = [part for part in entry.parts if part.is_mappable]
                content = mapped_bytes(self.folder, large, entry.size)
                self._fill(content, 0, [part for part in entry.parts if not part.is_mappable])
                array = self._patched(name, content.view(entry.dtype).reshape(entry.shape), 0)
        self._patches = None
        return array

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Return a range of rows in a new array. Only their blocks are read, and each is verified.

        Nothing is mapped or fetched whole, so this is the way to take one rank's rows, or to pass over all.
        """
        entry = self.entries[name]
        if not entry.parts:
            return (self[name][rows] if entry.shape else self[name]).copy()
        with self._guard():
            start, stop, step = rows.indices(entry.shape[0])
            assert step == 1
            array = np.empty((max(0, stop - start), *entry.shape[1:]), entry.dtype)
            self._fill(bytes_of(array), start * entry.row_bytes, entry.parts)
            return self._patched(name, array, start)

    def _small_arrays(self) -> dict[str, np.ndarray]:
        if self._small is None:
            with self._guard():
                tensors = read_tensors(self.folder / SMALL_FILE, self._small_checksum)
            self._small = {name: as_array(tensor) for name, tensor in tensors.items()}
        return self._small

    def _fill(self, content: np.ndarray, start: int, parts: Iterable[Part]) -> None:
        """Read what the parts have of `content`, which begins at the byte `start` of the array."""
        for part in parts:
            at = max(start, part.start)
            if at < (stop := min(start + len(content), part.stop)):
                for piece in read_part(self.folder, part, at, stop):
                    content[at - start : at - start + len(piece)] = piece
                    at += len(piece)

    def _patched(self, name: str, array: np.ndarray, start: int) -> np.ndarray:
        patches = self._patches  # those of one array are kept, for a caller who reads it block by block
        if patches is None or patches[0] != name:
            patches = self._patches = name, list(map(self.read_patch, self.entries[name].patches))
        for rows, values in patches[1]:
            within = slice(*rows.searchsorted([start, start + len(array)]))
            array[rows[within] - start] = values[within]
        return array

    def read_patch(self, patch: Patch) -> tuple[np.ndarray, np.ndarray]:
        tensors = read_tensors(self.folder / patch.file, patch.checksum)
        return tensors["rows"].numpy(), as_array(tensors["values"])

    def verify(self) -> None:
        """Read every part through, and raise if one is damaged."""
        with self._guard():
            for entry in self.entries.values():
                for part in entry.parts:
                    verify_part(self.folder, part)

    def share_to(self, folder: Location) -> None:
        """Make `folder` hold the same arrays, without copying their bytes."""
        self.share_files(self.files[:-1], folder)
        self.share_files([INDEX], folder)

    def share_files(self, names: Iterable[str], folder: Location) -> None:
        with self._guard(), ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            list(threads.map(lambda name: (self.folder / name).share_to(folder / name), names))


def _entry(kind: str, shape: list[int], parts: list[list[Any]], patches: list[list[Any]]) -> Entry:
    return Entry(kind, tuple(shape), tuple(map(Part._make, parts)), tuple(map(Patch._make, patches)))
