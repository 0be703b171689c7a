"""Putting a finished folder in the place of `out=`, without touching a file there that is not ours."""

import os
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.storage.locks import lock_output
from dist_rec.storage.manifest import UNFINISHED, output_kind, own_files
from dist_rec.storage.storage import MANIFEST, REQUESTS_AT_ONCE, Location, is_draft

_QUIET_SECONDS = 30.0  # on a store, a publisher that has changed nothing for this long counts as killed
_POLL_SECONDS = 1.0


def publish_folder(result: Location, out: Location) -> None:
    """Replace the output in `out`, if there is one, with the output in `result`.

    A local `result` is used up. Files that someone else has put in `out` stay where they are.
    """
    kind = output_kind(result)
    if kind is None:
        raise Interrupted(f"{result} was removed before it was published; does another command write there?")
    _refuse_another_kind(out, kind)  # before waiting for a `train`, which may take hours
    is_new = not out.exists()
    with lock_output(out):
        if not out.is_local:
            _wait_for_other_publisher(out)
        _refuse_another_kind(out, kind)
        names = sorted((result / MANIFEST).read_json()["files"])
        if out.is_local and is_new:
            result.delete_drafts()
            with suppress(OSError):  # the rename fails if anything has arrived
                os.rename(result.uri, out.uri)
                return
        _replace_files(result, out, kind, names)


def _refuse_another_kind(out: Location, kind: str) -> None:
    if out.exists() and not out.is_folder():
        raise DistRecError(f"out={out} has become a file since this command began; give another out=")
    if (found := output_kind(out)) not in (None, kind):
        raise DistRecError(
            f"another command has put its {found} folder in out={out} since this one began; give another out="
        )


def _replace_files(result: Location, out: Location, kind: str, names: list[str]) -> None:
    """The earlier files all go before the first new one comes, and the manifest is absent meanwhile."""
    present = out.sizes()
    earlier = own_files(out, kind)
    for name in names:
        if name in present and name not in earlier:
            raise Interrupted(f"{out / name} is not ours to replace; move it away and run the command again")
    journal = {"kind": kind, "files": sorted({*earlier, *names}), "writer": uuid.uuid4().hex}
    (out / UNFINISHED).write_json(journal)
    try:
        (out / MANIFEST).delete()
        stale = [name for name in present if name in earlier or is_draft(name)]
        _for_each(stale, lambda name: (out / name).delete())
        _for_each(names, lambda name: _transfer(result / name, out / name))
        if (out / UNFINISHED).read_json() != journal:
            raise Interrupted(f"another command wrote to out={out} at the same moment; run this one again")
        (result / MANIFEST).copy_to(out / MANIFEST)
    except (DistRecError, OSError):
        with suppress(DistRecError, OSError):  # so that the next command need not wait for this one
            if (out / UNFINISHED).read_json() == journal:
                (out / UNFINISHED).write_json(journal | {"writer": None})
        raise
    (out / UNFINISHED).delete()
    if out.is_local:
        for folder in {os.path.dirname(name) for name in stale} - {""}:
            with suppress(OSError):  # it is not empty
                os.rmdir((out / folder).uri)


def _transfer(file: Location, target: Location) -> None:
    if not target.is_local:
        file.copy_to(target)
        return
    os.makedirs(target.parent.uri, exist_ok=True)
    try:
        file.move_to(target)
    except OSError:  # `out` is a mount point, or a link to another disk
        file.copy_to(target)


def _for_each(names: Iterable[str], action: Callable[[str], None]) -> None:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        list(threads.map(action, names))


def _wait_for_other_publisher(out: Location) -> None:
    """Stores have no locks, so the journal stands in for one."""
    listing, changed_at = None, time.monotonic()
    while _is_being_published(out) and time.monotonic() - changed_at < _QUIET_SECONDS:
        if listing is None:
            say(f"waiting for another command that writes to {out}")
        if (latest := out.sizes()) != listing:
            listing, changed_at = latest, time.monotonic()
        time.sleep(_POLL_SECONDS)


def _is_being_published(out: Location) -> bool:
    with suppress(DistRecError):  # there is no journal
        return (out / UNFINISHED).read_json()["writer"] is not None
    return False
