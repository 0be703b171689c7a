"""Arrays that are joined from blocks. A large one lies in a temporary file without a name, and is mapped.

The system can then take its pages back when memory is short, and the file ends with the array or the process.
"""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from dist_rec.core.errors import Interrupted

_MOST_IN_MEMORY = 2**26  # bytes of one array


def joined(blocks: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Each block has the next rows of every array. There must be at least one."""
    with ExitStack() as files:
        arrays: list[_Growing] = []
        for block in blocks:
            arrays = arrays or [_Growing(rows, files) for rows in block]
            for array, rows in zip(arrays, block, strict=True):
                array.append(rows)
        return [array.whole() for array in arrays]


class _Growing:
    def __init__(self, like: np.ndarray, files: ExitStack) -> None:
        self._dtype = like.dtype
        self._row_shape = like.shape[1:]
        self._files = files
        self._file: IO[bytes] | None = None
        self._waiting: list[np.ndarray] = []
        self._size = 0

    def append(self, rows: np.ndarray) -> None:
        self._waiting.append(np.require(rows, self._dtype, ("C", "W")))
        self._size += self._waiting[-1].nbytes
        if self._size <= _MOST_IN_MEMORY:
            return
        try:
            self._file = self._file or self._files.enter_context(TemporaryFile())  # noqa: SIM115
            self._file.writelines(block.reshape(-1).view(np.uint8).data for block in self._waiting)
            self._file.flush()
        except OSError as error:
            raise Interrupted(f"cannot write a temporary file: {error.strerror}; set TMPDIR") from error
        self._waiting = []

    def whole(self) -> np.ndarray:
        if self._file is None:
            return self._waiting[0] if len(self._waiting) == 1 else np.concatenate(self._waiting)
        content = mmap.mmap(self._file.fileno(), self._size)
        return np.frombuffer(content, self._dtype).reshape(-1, *self._row_shape)
