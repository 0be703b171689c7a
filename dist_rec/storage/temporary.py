"""Temporary folders that a killed process does not leave behind for good."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "dist_rec-scratch-"


@contextmanager
def temporary_folder(within: str | None = None) -> Iterator[str]:
    """A private folder in `within` or TMPDIR, which is removed after the block.

    It is locked meanwhile, and a lock ends with its process. So the folders without one are those of
    killed processes, and they are removed first.
    """
    parent = Path(within or tempfile.gettempdir())
    for other in parent.glob(f"{_PREFIX}*"):
        remove_unless_locked(str(other))
    with ExitStack() as held:
        folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        while not _lock(folder, held):
            folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def _lock(folder: str, held: ExitStack) -> bool:
    """False if another process took the new folder for an abandoned one before it was locked."""
    with suppress(ImportError, OSError):  # where there are no locks, nothing is removed either
        import fcntl

        held.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        fcntl.flock(handle, fcntl.LOCK_EX)
    return os.path.isdir(folder)


def remove_unless_locked(folder: str) -> None:
    """Remove a local folder of this user's, if no process holds its lock."""
    with suppress(ImportError, OSError), ExitStack() as held:
        import fcntl

        held.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(handle)
        if status.st_uid == os.getuid() and os.path.samestat(status, os.stat(folder)):
            shutil.rmtree(folder)
