"""Who may read the local files that a command writes: nobody who could not read all of its input.

Opening an input narrows the readers, and `Location` applies them to each file that it writes.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import NamedTuple

from dist_rec.core.console import say

_ACCESS_LIST = "system.posix_acl_access"


class Readers(NamedTuple):
    """Who may read besides a file's owner."""

    cause: str  # the input that allows no more
    group: int | None = None
    access_list: bytes | None = None  # if there is one, it decides, also for the group

    def within(self, other: "Readers") -> bool:
        return self.group is None or (self.group, self.access_list) == (other.group, other.access_list)


class Limits(NamedTuple):
    """None stands for everyone."""

    of_files: Readers | None = None
    of_folders: Readers | None = None  # closed folders that hold an input


_lock = RLock()
_limits = Limits()
_commands = 0
_said: set[Readers] = set()


@contextmanager
def command_scope() -> Iterator[None]:
    """Only the inputs opened in the block count. Commands that overlap in one process share their limits."""
    _count_command(1)
    try:
        yield
    finally:
        _count_command(-1)


def _count_command(change: int) -> None:
    global _commands, _limits
    with _lock:
        if not _commands or not _commands + change:
            _limits = Limits()
            _said.clear()
        _commands += change


def current_limits() -> Limits:
    return _limits


def narrow(limits: Limits) -> None:
    global _limits
    with _lock:
        _limits = Limits(*map(_common, _limits, limits))


def _common(first: Readers | None, second: Readers | None) -> Readers | None:
    if first is None or second is None:
        return first or second
    return first if first.within(second) else Readers(second.cause)


def note_files(paths: Iterable[str]) -> None:
    for path in paths:
        narrow(Limits(of_files=_readers_of(path, stat.S_IROTH, stat.S_IRGRP)))


def note_folders_above(paths: Iterable[str]) -> None:
    """Many systems close a home folder and its hidden folders, which says nothing about the data in them."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    parents = {os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path) for path in paths}
    for folder in {above for parent in parents for above in _with_ancestors(parent)}:
        if not home.is_relative_to(folder) and not (folder.parent == home and folder.name.startswith(".")):
            narrow(Limits(of_folders=_readers_of(str(folder), stat.S_IXOTH, stat.S_IXGRP)))


def _with_ancestors(folder: str) -> list[Path]:
    real = Path(os.path.realpath(folder))
    return [real, *real.parents]


def _readers_of(path: str, others_bit: int, group_bit: int) -> Readers | None:
    try:
        status = os.stat(path)
    except OSError:  # whoever reads it says so
        return None
    if status.st_mode & others_bit:
        return None
    if not status.st_mode & group_bit:
        return Readers(path)
    with suppress(AttributeError, OSError):  # it has none, or the system knows of none
        return Readers(path, status.st_gid, os.getxattr(path, _ACCESS_LIST))
    return Readers(path, status.st_gid)


def _readers_in(folder: str) -> Readers | None:
    """An input's closed folder sets no limit on a file that lies in a closed folder too."""
    of_files, of_folders = _limits
    if of_folders:
        for above in _with_ancestors(folder):
            gate = _readers_of(str(above), stat.S_IXOTH, stat.S_IXGRP)
            if gate and gate.within(of_folders):
                return of_files
    return _common(of_files, of_folders)


@contextmanager
def new_file(path: str) -> Iterator[None]:
    """Create an empty file for the block to write, which nobody else can have opened if it is private."""
    is_private = _readers_in(os.path.dirname(path)) is not None
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if is_private else 0o666))
    mode = stat.S_IMODE(os.stat(path).st_mode)
    yield
    if is_private:
        set_readers(path)
    else:
        set_mode(path, mode)  # safetensors puts a 0600 file of its own in that place


def link_if_alike(source: str, path: str) -> bool:
    """Make a hard link if its readers are those of a new file there. Otherwise leave an empty file."""
    with new_file(path):
        pass
    if _access_to(source) != _access_to(path):
        return False
    os.unlink(path)
    os.link(os.path.realpath(source), path)
    return True


def _access_to(path: str) -> tuple[int, int, bytes | None]:
    status = os.stat(path)
    with suppress(AttributeError, OSError):
        return status.st_mode, status.st_gid, os.getxattr(path, _ACCESS_LIST)
    return status.st_mode, status.st_gid, None


def set_readers(path: str) -> None:
    """Give a file the mode that it would get if it were written now."""
    mode = usual = usual_mode()
    if readers := _readers_in(os.path.dirname(path)):
        is_shared = _share(path, readers)
        mode &= 0o640 if is_shared else 0o600
        if mode != usual and readers not in _said:
            _said.add(readers)
            who = "you and its readers" if is_shared else "you"
            say(f"{readers.cause} is private, so only {who} can read the files that are made from it")
    set_mode(path, mode)


def set_mode(path: str, mode: int) -> None:
    if stat.S_IMODE(os.stat(path).st_mode) != mode:
        with suppress(OSError):  # a mounted bucket or a FAT disk has one mode for all of its files
            os.chmod(path, mode)


def _share(path: str, readers: Readers) -> bool:
    """Return whether the file now has the readers' group and access list. Only a member can give a group."""
    if readers.group is None:
        return False
    with suppress(AttributeError, OSError):  # the list that it may have inherited from its folder
        os.removexattr(path, _ACCESS_LIST)
    try:
        os.chown(path, -1, readers.group)
        if readers.access_list:
            os.setxattr(path, _ACCESS_LIST, readers.access_list)
    except OSError:
        return False
    return True


def usual_mode() -> int:
    """The umask can be read only by setting it. Meanwhile another thread's new file would be private."""
    with _lock:
        mask = os.umask(0o077)
        os.umask(mask)
    return 0o666 & ~mask
