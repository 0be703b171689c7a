"""The manifest that names a folder's format and version. Written last, it marks the folder complete."""

import hashlib
import json
from fnmatch import fnmatchcase
from typing import Any

from dist_rec.errors import DistRecError
from dist_rec.io.storage import MANIFEST, Location

VERSIONS = {"prepared": 2, "run": 1, "checkpoint": 1, "model": 1, "export": 1, "comparison": 1}
# What such a folder may hold. Runs and comparisons are added to; the others are replaced whole.
_CONTENTS = {
    "prepared": ("items.parquet", "catalogue.parquet", "vocabulary.parquet", "*/part-?????.parquet"),
    "export": ("part-?????.*", "users/part-?????.parquet", "*.faiss", "items.parquet", "articles.parquet"),
    "run": ("*",),
    "comparison": ("*",),
}


def write_manifest(folder: Location, kind: str, body: dict[str, Any]) -> None:
    (folder / MANIFEST).write_json({"format": f"dist_rec.{kind}", "version": VERSIONS[kind], **body})


def holds(folder: Location, kind: str) -> bool:
    if not (folder.is_folder() and (folder / MANIFEST).exists()):
        return False
    manifest = (folder / MANIFEST).read_json()
    return isinstance(manifest, dict) and manifest.get("format") == f"dist_rec.{kind}"


def read_manifest(folder: Location, kind: str) -> dict[str, Any]:
    if not holds(folder, kind):
        raise DistRecError(f"{folder} is not a complete dist_rec {kind} folder")
    manifest = (folder / MANIFEST).read_json()
    if manifest["version"] > VERSIONS[kind]:
        raise DistRecError(
            f"{folder} has {kind} format {manifest['version']} and this dist_rec reads up to "
            f"{VERSIONS[kind]}; upgrade dist_rec"
        )
    return manifest


def claim(folder: Location, kind: str) -> None:
    """Refuse an `out=` that holds anything but an earlier output of the same kind."""
    if not folder.exists():
        return
    if not folder.is_folder():
        raise DistRecError(f"out={folder} is a file; give a new or empty folder")
    # While a store's folder is being replaced it has no manifest, but its staging folder is still there.
    earlier = holds(folder, kind) or (not folder.is_local and folder.staging().exists())
    ours = [MANIFEST, *_CONTENTS[kind]] if earlier else []
    for file in folder.files() if ours else folder.children():
        name = file.uri.removeprefix(f"{folder}/")
        if not any(fnmatchcase(name, pattern) for pattern in (*ours, ".*.partial", ".DS_Store")):
            raise DistRecError(f"out={folder} holds other files ({name}); give a new or empty folder")


def digest(content: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
