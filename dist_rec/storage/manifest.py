"""The manifest that names a folder's format and version. Written last, it marks the folder complete."""

import hashlib
import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from dist_rec.core.errors import DistRecError
from dist_rec.storage.migrate.manifests import VERSIONS, upgrade_manifest
from dist_rec.storage.storage import MANIFEST, Location, is_draft

# While an output is being replaced, this journal lists the files of both the old one and the new one.
UNFINISHED = "_unfinished.json"
# These kinds are replaced whole, and their manifests list their files. Under a manifest without the
# list, the patterns say which files are ours. Runs and comparisons are added to.
_CONTENTS = {
    "prepared": ("items.parquet", "catalogue*.parquet", "vocabulary.parquet", "*/part-?????.parquet"),
    "export": ("part-?????.*", "users/part-?????.parquet", "*.faiss", "items.parquet", "articles.parquet"),
}


def write_manifest(folder: Location, kind: str, body: dict[str, Any]) -> None:
    if kind in _CONTENTS:
        files = {name: size for name, size in folder.sizes().items() if name != MANIFEST}
        body = body | {"files": {name: size for name, size in files.items() if not is_draft(name)}}
    (folder / MANIFEST).write_json({"format": f"dist_rec.{kind}", "version": VERSIONS[kind], **body})


def output_kind(folder: Location) -> str | None:
    """The kind of complete output that a folder holds, such as `run`."""
    if not (folder.is_folder() and (folder / MANIFEST).exists()):
        return None
    manifest = (folder / MANIFEST).read_json()
    name = manifest.get("format") if isinstance(manifest, dict) else None
    return name.removeprefix("dist_rec.") if isinstance(name, str) and name.startswith("dist_rec.") else None


def holds(folder: Location, kind: str) -> bool:
    return output_kind(folder) == kind


def read_manifest(folder: Location, kind: str) -> dict[str, Any]:
    if not holds(folder, kind):
        raise DistRecError(f"{folder} is not a complete dist_rec {kind} folder")
    manifest = (folder / MANIFEST).read_json()
    if manifest["version"] > VERSIONS[kind]:
        raise DistRecError(
            f"{folder} has {kind} format {manifest['version']} and this dist_rec reads up to "
            f"{VERSIONS[kind]}; upgrade dist_rec"
        )
    return upgrade_manifest(kind, manifest)


def claim(folder: Location, kind: str) -> None:
    """Refuse an `out=` that holds anything but an earlier output of the same kind."""
    if not folder.exists():
        return
    if not folder.is_folder():
        raise DistRecError(f"out={folder} is a file; give a new or empty folder")
    if kind in _CONTENTS and (holds(folder, kind) or (folder / UNFINISHED).exists()):
        names = list(folder.listing())
        ours = own_files(folder, kind, names)
        ours |= {MANIFEST, UNFINISHED} if ours else set()
        others = [name for name in names if name not in ours]
    else:
        others = [] if holds(folder, kind) else [child.name for child in folder.children()]
    for name in others:
        if not any(fnmatchcase(name.rpartition("/")[2], litter) for litter in (".*.partial", ".DS_Store")):
            raise DistRecError(f"out={folder} holds other files ({name}); give a new or empty folder")


def own_files(folder: Location, kind: str, names: Iterable[str]) -> set[str]:
    """The files of an earlier output of this kind, finished or not. `names` are all the folder's files."""
    ours: set[str] = set()
    if (folder / UNFINISHED).exists() and (journal := (folder / UNFINISHED).read_json())["kind"] == kind:
        ours.update(journal["files"])
    if holds(folder, kind):
        matching = (name for name in names if any(fnmatchcase(name, one) for one in _CONTENTS[kind]))
        ours.update((folder / MANIFEST).read_json().get("files", matching))
    return ours


def digest(content: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
