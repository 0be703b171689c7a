"""Mapping the parts of an array into one range of memory, from files that this host has verified.

A file on the host's own disk is mapped where it lies: deleting it does not affect a mapping. One on an object
store or a network file system, where it would, is copied to a folder in TMPDIR that the user's processes
share. A copy lasts only as long as one of them maps it, so the folder keeps nothing of an erased user.
"""

import ctypes
import mmap
import os
import random
import stat
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.storage.array_parts import PAGE_BYTES, Part, read_part, verify_part
from dist_rec.storage.digests import digest
from dist_rec.storage.storage import Location

CAN_MAP = os.name == "posix"
_MAP_FIXED = 0x10
# Without it, Linux refuses a private mapping that is larger than its memory.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "lustre", "ceph", "gpfs", "beegfs", "fuse"}
_FILES_AT_ONCE = 4
_STAMP_SECONDS = 30 * 86_400
_held_copies: weakref.WeakSet[ExitStack] = weakref.WeakSet()


def mapped_bytes(folder: Location, parts: Sequence[Part], size: int) -> np.ndarray:
    """Return `size` bytes, with the `parts` in their places. A write to them reaches no file."""
    region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    content = np.frombuffer(region, np.uint8)
    is_copied = not is_on_own_disk(folder)
    copies = ExitStack()
    weakref.finalize(region, copies.close)  # unmapping the region unmaps the files in it
    if is_copied:
        _remove_unused_copies()
        copies.callback(_remove_unused_copies)

    def place(part: Part) -> None:
        with ExitStack() as opened:
            handle = _copied(folder, part, copies) if is_copied else _verified(folder, part, opened)
            _map_part(content, part, handle)

    try:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            list(threads.map(place, parts))
    except OSError as error:
        place_of_copies = f", which are copied to TMPDIR ({tempfile.gettempdir()})" if is_copied else ""
        raise Interrupted(f"cannot map the files of {folder}{place_of_copies}: {error}") from error
    if is_copied:
        _held_copies.add(copies)
    return content


def release_copies() -> None:
    """Delete the host's copies, unless another process maps them. What this one has mapped stays valid."""
    for copies in list(_held_copies):
        copies.close()
    if CAN_MAP:
        _remove_unused_copies()


@contextmanager
def leaving_no_copies() -> Iterator[None]:
    """For the work of a process that is killed afterwards, as Ray's workers are."""
    try:
        yield
    finally:
        release_copies()


def _map_part(content: np.ndarray, part: Part, handle: int) -> None:
    """The pages that it shares with the parts beside it are read."""
    start = part.start + -part.start % PAGE_BYTES
    stop = part.stop - part.stop % PAGE_BYTES
    shift = part.padding - part.start
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    address = content.ctypes.data + start
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    if call(address, stop - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, handle, start + shift) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for first, last in (part.start, start), (stop, part.stop):
        content[first:last] = np.frombuffer(os.pread(handle, last - first, first + shift), np.uint8)


def is_on_own_disk(folder: Location) -> bool:
    if not folder.is_local:
        return False
    with suppress(OSError):  # only Linux lists its mounts there
        device = os.stat(folder.uri).st_dev
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                kind = line.partition(" - ")[2].split()[0]
                return kind.partition(".")[0] not in _NETWORK_FILE_SYSTEMS
    return True


def _verified(folder: Location, part: Part, opened: ExitStack) -> int:
    """Open a local file. It is read through unless this host has written or verified it as it now is."""
    try:
        opened.callback(os.close, handle := os.open((folder / part.file).uri, os.O_RDONLY))
    except FileNotFoundError as error:
        raise DistRecError(f"{folder / part.file}: no such file") from error
    status = os.fstat(handle)
    with suppress(OSError):
        os.utime(_stamp(part, status))
        return handle
    verify_part(folder, part)
    _leave_stamp(part, status)
    return handle


def note_written(folder: Location, part: Part) -> None:
    """Spare this host from reading through a file that it has just written."""
    if CAN_MAP and folder.is_local:
        with suppress(OSError):
            _leave_stamp(part, os.stat((folder / part.file).uri))


def _stamp(part: Part, status: os.stat_result) -> Path:
    state = [part.checksum, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns]
    return _host_folder() / f"{digest(state)}.verified"


def _leave_stamp(part: Part, status: os.stat_result) -> None:
    with suppress(OSError):  # without a stamp, the next load reads the file through again
        _stamp(part, status).touch()
        _remove_old_stamps()


@cache  # once in a process is enough
def _remove_old_stamps() -> None:
    for stamp in _host_folder().glob("*.verified"):
        if time.time() - stamp.stat().st_mtime > _STAMP_SECONDS:
            stamp.unlink()


def _host_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"dist_rec-arrays-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise OSError(f"{folder} is not a private folder of yours; set TMPDIR to another place")
    return folder


def _copied(folder: Location, part: Part, held: ExitStack) -> int:
    """Open the host's copy of a file. Its readers hold a shared lock, and its writer an exclusive one."""
    import fcntl

    path = _host_folder() / f"{digest(part)}.rows"
    while True:
        with ExitStack() as attempt:
            attempt.callback(os.close, handle := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            attempt.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a mapping would keep the lock
            with suppress(BlockingIOError):
                fcntl.flock(handle, fcntl.LOCK_SH)
                if os.fstat(handle).st_size < part.padding + part.size:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _fetch(folder, part, handle)
                    fcntl.flock(handle, fcntl.LOCK_SH)
                held.enter_context(attempt.pop_all())
                return handle
        time.sleep(random.SystemRandom().uniform(0, 0.05))  # two processes found it missing at once


def _fetch(folder: Location, part: Part, handle: int) -> None:
    with open(handle, "wb", closefd=False) as copy:
        copy.seek(part.padding)
        for content in read_part(folder, part, part.start, part.stop):
            copy.write(content.data)


def _remove_unused_copies() -> None:
    """Those of killed processes too, since a lock ends with its process."""
    import fcntl

    with suppress(OSError):
        for path in _host_folder().glob("*.rows"):
            with suppress(OSError), path.open("rb") as copy:
                fcntl.flock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(copy.fileno()), path.stat()):
                    path.unlink()
