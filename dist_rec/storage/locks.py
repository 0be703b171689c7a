"""Taking turns between commands that build the same thing."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dist_rec.core.console import say
from dist_rec.storage.storage import Location


@contextmanager
def lock_output(folder: Location) -> Iterator[None]:
    """Create a local folder, and wait until no other command has it. The one that has it may delete it.

    The lock ends with its process. Object stores and some network file systems have none.
    """
    with ExitStack() as held:
        with suppress(ImportError, OSError):
            import fcntl

            while folder.is_local:
                os.makedirs(folder.uri, exist_ok=True)
                with suppress(FileNotFoundError):
                    held.callback(os.close, handle := os.open(folder.uri, os.O_RDONLY))
                    try:
                        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        say(f"waiting for another command that writes to {folder}")
                        fcntl.flock(handle, fcntl.LOCK_EX)
                    if os.path.samestat(os.fstat(handle), os.stat(folder.uri)):
                        break
        yield
