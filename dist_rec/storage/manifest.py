"""The manifest that names a folder's format and version. Written last, it marks the folder complete."""

from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, Literal, overload

from dist_rec.core.errors import DistRecError
from dist_rec.storage.digests import digest as digest
from dist_rec.storage.migrate.manifests import VERSIONS, own_file_sizes, upgrade_manifest
from dist_rec.storage.schemas import ComparisonManifest, PreparedManifest, RunManifest, VersionManifest
from dist_rec.storage.storage import MANIFEST, Location, is_draft

# While an output is being replaced, this journal lists the files of both the old one and the new one.
UNFINISHED = "_unfinished.json"
# These kinds are replaced whole, and their manifests list their files. Runs and comparisons are added to.
_REPLACED_WHOLE = ("prepared", "export")
_RETRIES = 2


def header(kind: str) -> dict[str, Any]:
    """Return the keys that every manifest begins with."""
    return {"format": f"dist_rec.{kind}", "version": VERSIONS[kind]}


def write_manifest(folder: Location, kind: str, body: Mapping[str, Any]) -> None:
    manifest = header(kind) | dict(body)
    if kind in _REPLACED_WHOLE:
        sizes = folder.sizes()
        manifest["files"] = {name: sizes[name] for name in sizes if name != MANIFEST and not is_draft(name)}
    (folder / MANIFEST).write_json(manifest)


def _read_stored(folder: Location) -> Any:
    """Return the manifest as it was written, or None if there is none."""
    file = folder / MANIFEST
    if not (folder.is_folder() and file.exists()):
        return None
    # A store is asked for an object's size and then its bytes, so replacing it can fail a read.
    for _ in range(0 if folder.is_local else _RETRIES):
        with suppress(DistRecError):
            return file.read_json()
    return file.read_json()


def _kind_of(stored: Any) -> str | None:
    name = stored.get("format") if isinstance(stored, dict) else None
    return name.removeprefix("dist_rec.") if isinstance(name, str) and name.startswith("dist_rec.") else None


def output_kind(folder: Location) -> str | None:
    """Return the kind of complete output that a folder holds, such as `run`."""
    return _kind_of(_read_stored(folder))


def holds(folder: Location, kind: str) -> bool:
    return output_kind(folder) == kind


@overload
def read_manifest(folder: Location, kind: Literal["prepared"]) -> PreparedManifest: ...
@overload
def read_manifest(folder: Location, kind: Literal["model"]) -> VersionManifest: ...
@overload
def read_manifest(folder: Location, kind: Literal["run"]) -> RunManifest: ...
@overload
def read_manifest(folder: Location, kind: Literal["comparison"]) -> ComparisonManifest: ...
@overload
def read_manifest(folder: Location, kind: str) -> Mapping[str, Any]: ...
def read_manifest(folder: Location, kind: str) -> Mapping[str, Any]:
    """Return the folder's manifest, upgraded to today's format."""
    manifest = _read_stored(folder)
    if _kind_of(manifest) != kind:
        raise DistRecError(f"{folder} is not a complete dist_rec {kind} folder")
    if manifest["version"] > VERSIONS[kind]:
        raise DistRecError(
            f"{folder} has {kind} format {manifest['version']} and this dist_rec reads up to "
            f"{VERSIONS[kind]}; upgrade dist_rec"
        )
    return upgrade_manifest(kind, manifest, folder)


def claim(folder: Location, kind: str) -> None:
    """Refuse an `out=` that holds anything but an earlier output of the same kind."""
    if not folder.exists():
        return
    if not folder.is_folder():
        raise DistRecError(f"out={folder} is a file; give a new or empty folder")
    if kind in _REPLACED_WHOLE and (holds(folder, kind) or (folder / UNFINISHED).exists()):
        names = list(folder.listing())
        ours = own_files(folder, kind)
        ours |= {MANIFEST, UNFINISHED} if ours else set()
        others = [name for name in names if name not in ours]
    else:
        others = [] if holds(folder, kind) else [child.name for child in folder.children()]
    for name in others:
        if not any(fnmatchcase(name.rpartition("/")[2], litter) for litter in (".*.partial", ".DS_Store")):
            raise DistRecError(f"out={folder} holds other files ({name}); give a new or empty folder")


def own_files(folder: Location, kind: str) -> set[str]:
    """The files of an earlier output of this kind, finished or not."""
    ours: set[str] = set()
    if (folder / UNFINISHED).exists() and (journal := (folder / UNFINISHED).read_json())["kind"] == kind:
        ours.update(journal["files"])
    if holds(folder, kind):
        ours.update(own_file_sizes(kind, (folder / MANIFEST).read_json(), folder))
    return ours
