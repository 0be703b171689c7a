"""A model folder: versions that never change, and one small manifest that names the current one.

Publishing writes a whole version under a new name and then replaces the manifest. That needs no rename of
a folder, so it is atomic on object stores too. docs/formats.md describes the files.
"""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from dist_rec.errors import DistRecError, Interrupted
from dist_rec.io.manifest import digest, holds, read_manifest, write_manifest
from dist_rec.io.storage import MANIFEST, Location

KEPT_VERSIONS = 3  # the current one included
_VERSION_NAME = re.compile(r"\d{6,}-[0-9a-f]{8}")
_UNSHARDED_FILES = ("weights.safetensors", "items.parquet", "vocabulary.parquet")
_FORMAT_1_FILES = (*_UNSHARDED_FILES, "users", "articles", "valid", "test")
_RETRIES = 2


class Version(NamedTuple):
    name: str
    folder: Location
    manifest: dict[str, Any]


def current_version(model: Location) -> Version:
    """The version that a model folder serves. A format 1 model, or a version's own folder, has only one."""
    manifest = _read_top_manifest(model)
    while "current" in manifest:
        folder = model / "versions" / manifest["current"]
        try:
            return Version(folder.name, folder, read_manifest(folder, "model"))
        except DistRecError:
            # If newer versions were published since the first read, this one may have been pruned.
            manifest = _read_top_manifest(model)
            if manifest.get("current") == folder.name:
                raise
    return Version(manifest.get("model_version") or f"000000-{digest(manifest)[:8]}", model, manifest)


def _read_top_manifest(model: Location) -> dict[str, Any]:
    """A store is asked for an object's size and then its bytes, so replacing it can fail a read."""
    if not model.is_local:
        for _ in range(_RETRIES):
            with suppress(DistRecError):
                return read_manifest(model, "model")
    return read_manifest(model, "model")


def kept_versions(model: Location) -> list[str]:
    """The names of the published versions under `versions/`, oldest first."""
    if not holds(model, "model"):
        return []
    return read_manifest(model, "model").get("versions", [])


def version_metrics(version: Version) -> dict[str, Any]:
    """Its `valid` and `test` metrics. Format 1 left those in the RUN, so a moved model has none."""
    if "metrics" in version.manifest:
        return version.manifest["metrics"]
    file = version.folder.parent / "metrics.json"
    if version.folder.name != "model" or not file.exists():
        return {}
    results = file.read_json()
    return {split: results[split] for split in ("valid", "test") if split in results}


def begin_version(model: Location) -> Location:
    """A new folder to write a version in. No reader sees it before `publish`."""
    folders = _version_folders(model)
    published = kept_versions(model)
    for folder in folders:
        if folder.name not in published and not (folder / MANIFEST).exists():
            folder.delete()  # the draft of a command that was killed
    number = 1 + max(map(_number, published), default=0)
    # The random part keeps a name from ever meaning two models, even if one folder is copied over another.
    return model / "versions" / f"{number:06d}-{uuid.uuid4().hex[:8]}"


@contextmanager
def new_version(model: Location) -> Iterator[Location]:
    """`begin_version`, for one process. If the block fails, nothing is left of the folder."""
    draft = begin_version(model)
    try:
        yield draft
    except Exception:
        draft.delete()
        raise


def publish(model: Location, draft: Location, manifest: dict[str, Any], keep: int = KEPT_VERSIONS) -> None:
    """Make a folder of `begin_version` the current version, and prune the oldest."""
    write_manifest(draft, "model", manifest | {"model_version": draft.name})
    _require_whole(draft, manifest)
    earlier = kept_versions(model)
    if not earlier and holds(model, "model"):
        earlier = [_keep_format_1(model)]
    elif earlier and (current := current_version_name(model)) in earlier:
        earlier = earlier[: earlier.index(current) + 1]  # those that were gone back from are given up
    _keep_only(model, [*earlier, draft.name][-keep:], draft.name)
    for entry in model.children():
        if entry.name in _FORMAT_1_FILES:
            entry.delete()


def _keep_only(model: Location, kept: list[str], current: str) -> None:
    write_manifest(model, "model", {"current": current, "versions": kept})
    for folder in _version_folders(model):
        # One of the same number may be another command's, and about to become the current one.
        if folder.name not in kept and _number(folder.name) != _number(current):
            folder.delete()


def prune_versions(model: Location, keep: int) -> None:
    """To `keep` of them: the current one, and the latest before it."""
    kept, current = kept_versions(model), current_version_name(model)
    if len(kept) > keep:
        _keep_only(model, kept[: kept.index(current) + 1][-keep:], current)


def go_back(model: Location, name: str) -> None:
    """Make a kept version the current one. `previous` is the one that was published before that."""
    kept, current = kept_versions(model), current_version_name(model)
    earlier = kept[: kept.index(current)] if current in kept else []
    wanted = earlier[-1:] if name == "previous" else [one for one in kept if name in (one, str(_number(one)))]
    if not wanted:
        raise DistRecError(
            f"version={name}: {model} keeps {', '.join(kept) or 'no other'}, and serves {current}"
        )
    read_manifest(model / "versions" / wanted[0], "model")
    write_manifest(model, "model", {"current": wanted[0], "versions": kept})


def current_version_name(model: Location) -> str:
    """It reads one small file, and nothing of the version itself, which may be damaged."""
    return _read_top_manifest(model).get("current") or current_version(model).name


def _number(name: str) -> int:
    return int(name.partition("-")[0])


def _version_folders(model: Location) -> list[Location]:
    return [folder for folder in (model / "versions").children() if _VERSION_NAME.fullmatch(folder.name)]


def _require_whole(draft: Location, manifest: dict[str, Any]) -> None:
    """Object stores have no locks, so a second command on the same RUN may have swept the draft away."""
    found = set(draft.files())
    wanted = [draft / name for name in _UNSHARDED_FILES]
    wanted += [draft / table / name for table, parts in manifest["shards"].items() for name, _ in parts]
    for file in wanted:
        if file not in found:
            raise Interrupted(
                f"{file} was removed before it was published; does another command write there?"
            )


def _keep_format_1(model: Location) -> str:
    """Copy a model that lies in the folder itself under `versions/`, and return its name there."""
    version = current_version(model)
    copy = model / "versions" / version.name
    for entry in model.children():
        if entry.name not in _FORMAT_1_FILES:
            continue
        if entry.is_folder():
            entry.copy_folder_to(copy / entry.name)
        else:
            entry.copy_to(copy / entry.name)
    added = {"model_version": version.name, "metrics": version_metrics(version)}
    (copy / MANIFEST).write_json(version.manifest | added)
    return version.name
