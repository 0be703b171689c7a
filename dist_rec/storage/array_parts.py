"""The file of one range of an array's rows: some padding, the rows' bytes, and a checksum for each block."""

import hashlib
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.storage.storage import Location

PAGE_BYTES = 2**16  # a multiple of every system's page
STEP_BYTES = 2**24  # are read, compared or written at a time
LEAST_MAPPED_PART = 2**19
_BLOCK_BYTES = 2**18


class Part(NamedTuple):
    file: str
    start: int  # the place of its first byte in the array
    stop: int
    padding: int  # it puts each byte at the same place in a page of the file as in a page of the array
    checksum: str  # of the blocks' checksums

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_mappable(self) -> bool:
        return self.size >= LEAST_MAPPED_PART and self.padding == self.start % PAGE_BYTES

    @property
    def file_size(self) -> int:
        return self.padding + self.size + 4 * -(-self.size // _BLOCK_BYTES)


def new_file_name(array: str, suffix: str) -> str:
    """No name is ever given to two contents, so a folder can take in the files of any other."""
    return f"{re.sub(r'[^A-Za-z0-9_.]', '_', array)[:80]}-{uuid.uuid4().hex[:12]}.{suffix}"


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write_part(folder: Location, array: str, start: int, size: int, blocks: Iterable[np.ndarray]) -> Part:
    """Write the `size` bytes of `blocks`, which begin at the byte `start` of the array."""
    name = new_file_name(array, "rows")
    padding = start % PAGE_BYTES if size >= LEAST_MAPPED_PART else 0
    sums = np.zeros(-(-size // _BLOCK_BYTES), "<u4")
    written = 0
    with (folder / name).writing() as stream:
        stream.write(bytes(padding))
        for rest in map(bytes_of, blocks):
            stream.write(rest.data)
            while len(rest):
                block, passed = divmod(written, _BLOCK_BYTES)
                piece, rest = np.split(rest, [_BLOCK_BYTES - passed])
                sums[block] = zlib.crc32(piece.data, int(sums[block]))
                written += len(piece)
        assert written == size
        stream.write(sums.tobytes())
    return Part(name, start, start + size, padding, _checksum(sums.tobytes()))


def read_part(folder: Location, part: Part, start: int, stop: int) -> Iterator[np.ndarray]:
    """Yield the array's bytes from `start` to `stop`, which lie in the part, once they are verified."""
    start -= part.start
    stop -= part.start
    end = min(part.size, stop + -stop % _BLOCK_BYTES)
    with (folder / part.file).reading() as stream:
        sums = _block_sums(stream, part)
        for first in range(start - start % _BLOCK_BYTES, end, STEP_BYTES):
            size = min(STEP_BYTES, end - first)
            content = np.frombuffer(stream.read_at(size, part.padding + first), np.uint8)
            for at in range(0, size, _BLOCK_BYTES):
                if zlib.crc32(content[at : at + _BLOCK_BYTES].data) != sums[(first + at) // _BLOCK_BYTES]:
                    raise ValueError("its content does not match its checksum")
            yield content[max(0, start - first) : stop - first]


def verify_part(folder: Location, part: Part) -> None:
    for _ in read_part(folder, part, part.start, part.stop):
        pass


def _block_sums(stream: pa.NativeFile, part: Part) -> np.ndarray:
    if stream.size() != part.file_size:
        raise ValueError(f"it has {stream.size():,} bytes, not {part.file_size:,}")
    end = part.padding + part.size
    sums = stream.read_at(part.file_size - end, end)
    if _checksum(sums) != part.checksum:
        raise ValueError("it is not the file that its manifest lists")
    return np.frombuffer(sums, "<u4")


def _checksum(sums: bytes) -> str:
    return hashlib.sha256(sums).hexdigest()[:16]
