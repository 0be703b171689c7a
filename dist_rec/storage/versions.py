"""A model folder: versions that never change, and one small manifest that names the current one.

Publishing writes a whole version under a new name and then replaces the manifest, on condition that nobody
has replaced it since the work began. A draft has the number after the last one published. So a folder with
a higher number than that may be in another command's hands, and one with any other can never be published.
docs/formats.md describes the files.
"""

import re
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.storage.arrays import INDEX, StoredArrays, is_array_file
from dist_rec.storage.conditional import change_json, read_whole_json
from dist_rec.storage.manifest import header, holds, read_manifest, write_manifest
from dist_rec.storage.schemas import VersionIndex, VersionManifest
from dist_rec.storage.storage import MANIFEST, Location

KEPT_VERSIONS = 3  # the current one included
_VERSION_NAME = re.compile(r"\d{6,}-[0-9a-f]{8}")
# These two name all that a version may hold beside its manifest.
_VERSION_ENTRY = re.compile(
    r"weights\.safetensors|(items|vocabulary|catalogue)\.parquet|users(_through_\w+)?|articles|valid|test"
    r"|cohorts\.parquet"
)
_ARRAY_FOLDER = re.compile(r"weights|items|signals|baskets|index|profiles|(scored_)?lifts")


class Overtaken(DistRecError):
    """Another command has changed the model since this one read it."""


class Base(NamedTuple):
    """What a command builds on, and the name of the version that it will publish."""

    state: VersionIndex
    name: str

    @classmethod
    def of(cls, model: Location) -> "Base":
        state = read_state(model)
        # The random part keeps a name from meaning two models, even if one folder is copied over another.
        return cls(state, f"{last_number(state) + 1:06d}-{uuid.uuid4().hex[:8]}")


class Version(NamedTuple):
    name: str
    folder: Location
    manifest: VersionManifest


def current_version(model: Location) -> Version:
    """The version that a model folder serves. A folder without an index is a version itself."""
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
    return Version(manifest["model_version"], model, cast(VersionManifest, manifest))


def _read_top_manifest(model: Location) -> Mapping[str, Any]:
    """Return the index of versions, or the manifest of the version that the folder itself is."""
    return read_manifest(model, "model")


def kept_versions(model: Location) -> list[str]:
    """The names of the published versions under `versions/`, oldest first."""
    if not holds(model, "model"):
        return []
    return _read_top_manifest(model).get("versions", [])


def read_state(model: Location) -> VersionIndex:
    return cast(VersionIndex, read_whole_json(model / MANIFEST) or {})


def last_number(state: VersionIndex) -> int:
    """Return the number of the last version that was published, whether or not it is still kept."""
    return max([state.get("last", 0), *map(version_number, state.get("versions", []))])


def publish(
    model: Location,
    draft: Location,
    manifest: VersionManifest,
    keep: int = KEPT_VERSIONS,
    base: VersionIndex | None = None,
) -> None:
    """Make a draft the current version, and prune the oldest.

    `base` is the state that the draft was built on. A draft with more `erasures` than that is the only
    version that is kept.
    """
    base = read_state(model) if base is None else base
    number = version_number(draft.name)
    if number <= last_number(base):
        raise _overtaken(model)
    write_manifest(draft, "model", manifest | {"model_version": draft.name})
    _require_whole(draft, manifest)
    state = cast(VersionIndex, header("model"))
    if "erasures" in base:
        state |= {"erasures": base["erasures"], "erased_before": base["erased_before"]}
    earlier = base.get("versions", [])
    if manifest.get("erasures", 0) > base.get("erasures", 0):
        state |= {"erasures": manifest["erasures"], "erased_before": number}
        earlier = []
    elif earlier:
        earlier = earlier[: earlier.index(base["current"]) + 1]  # those that were gone back from are given up
    elif base:
        earlier = [_keep_as_version(model)]
    state |= {"current": draft.name, "versions": [*earlier, draft.name][-keep:], "last": number}
    replace_state(model, base, state | {"waiting": manifest.get("waiting", [])})
    delete_dead_versions(model)


def replace_state(model: Location, base: VersionIndex, state: VersionIndex) -> None:
    """Raise `Overtaken` unless the model's state is still `base`."""

    def change(found: VersionIndex | None) -> VersionIndex:
        if (found or {}) not in (base, state):
            raise _overtaken(model)
        return state

    change_json(model / MANIFEST, change)


def _overtaken(model: Location) -> Overtaken:
    return Overtaken(f"another command has changed {model} since this one began; run this one again")


def delete_dead_versions(model: Location) -> None:
    """Delete the versions that are no longer kept, and the drafts that can no longer be published."""
    state = read_state(model)
    if "current" not in state:
        return
    for folder in _version_folders(model):
        if folder.name not in state["versions"] and version_number(folder.name) <= last_number(state):
            folder.delete()
    for entry in model.children():
        if _is_of_a_version(entry):
            entry.delete()


def _is_of_a_version(entry: Location) -> bool:
    """A user may keep a folder such as `index` beside the model's, so there the files must be ours too."""
    if _ARRAY_FOLDER.fullmatch(entry.name):
        return entry.is_folder() and all(is_array_file(file.name) for file in entry.files())
    return bool(_VERSION_ENTRY.fullmatch(entry.name))


def prune_versions(model: Location, keep: int) -> None:
    """To `keep` of them: the current one, and the latest before it."""
    state = read_state(model)
    if len(kept := state.get("versions", [])) > keep:
        kept = kept[: kept.index(state["current"]) + 1][-keep:]
        replace_state(model, state, state | {"versions": kept, "last": last_number(state)})
    delete_dead_versions(model)


def kept_version_named(model: Location, state: VersionIndex, name: str) -> str:
    """`name` is a version's name or number, or `previous` for the one before the current one."""
    kept = state.get("versions", [])
    current = state.get("current") or current_version_name(model)
    earlier = kept[: kept.index(current)] if current in kept else []
    named = [one for one in kept if name in (one, str(version_number(one)))]
    if not (wanted := earlier[-1:] if name == "previous" else named):
        cause = "; an erasure deletes the versions before it" if "erased_before" in state else ""
        raise DistRecError(
            f"version={name}: {model} keeps {', '.join(kept) or 'no other'}, and serves {current}{cause}"
        )
    read_manifest(model / "versions" / wanted[0], "model")
    return wanted[0]


def current_version_name(model: Location) -> str:
    """It reads one small file, and nothing of the version itself, which may be damaged."""
    return _read_top_manifest(model).get("current") or current_version(model).name


def predates_erasure(model: Location, name: str) -> bool:
    """Whether the named version may hold a user or an item that has been erased since."""
    return version_number(name) < _read_top_manifest(model).get("erased_before", 0)


def version_number(name: str) -> int:
    return int(name.partition("-")[0])


def _version_folders(model: Location) -> list[Location]:
    return [folder for folder in (model / "versions").children() if _VERSION_NAME.fullmatch(folder.name)]


def copy_version(version: Version, draft: Location) -> None:
    """Make `draft` share all the files of a version but its manifest."""
    array_folders = {name.partition("/")[0] for name in version.manifest["arrays"]}
    for entry in version.folder.children():
        if entry.name in array_folders or _VERSION_ENTRY.fullmatch(entry.name):
            if entry.is_folder():
                entry.copy_folder_to(draft / entry.name, share=True)
            else:
                entry.share_to(draft / entry.name)


def _require_whole(draft: Location, manifest: VersionManifest) -> None:
    """A command that has published meanwhile deletes the drafts that it has overtaken."""
    found = set(draft.files())
    wanted = [draft / "vocabulary.parquet"]
    for name in manifest["arrays"]:
        files = StoredArrays.open(draft / name).files if draft / name / INDEX in found else [INDEX]
        wanted += [draft / name / file for file in files]
    wanted += [draft / table / name for table, parts in manifest["shards"].items() for name, _ in parts]
    for file in wanted:
        if file not in found:
            raise Interrupted(
                f"{file} was removed before it was published; does another command write there?"
            )


def _keep_as_version(model: Location) -> str:
    """Copy a model that lies in the folder itself under `versions/`, and return its name there."""
    version = current_version(model)
    copy = model / "versions" / version.name
    copy_version(version, copy)
    write_manifest(copy, "model", version.manifest)
    return version.name
