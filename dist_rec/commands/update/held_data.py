"""The data that a RUN holds for its versions, so that no cache is needed, and its pruning."""

import re
from collections.abc import Callable

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.storage.integrity import find_damage
from dist_rec.storage.locks import lock_output
from dist_rec.storage.manifest import holds, read_manifest
from dist_rec.storage.migrate.folders import UNNUMBERED_DATA
from dist_rec.storage.run_folder import TRAINING_DATA, data_store, training_data_name
from dist_rec.storage.schemas import VersionIndex, VersionManifest
from dist_rec.storage.storage import MANIFEST, Location
from dist_rec.storage.versions import last_number, read_state, version_number

# A hidden folder holds unfinished steps.
_OUR_FOLDER = re.compile(
    r"\.?((?P<version>\d{6,}-[0-9a-f]{8})(-\w+)?"
    rf"|(?P<training>{TRAINING_DATA}[0-9a-f]{{12}}(-\d+)?)"
    rf"|{UNNUMBERED_DATA})(\..*partial)?"
)


def held_copy(data: Prepared, store: Location) -> Prepared:
    """Return the copy of a training's data in `store`, which is made unless it is there and whole.

    Its files are no links, since those would follow a later change of the data's mode or content.
    """
    folder = store / training_data_name(data.fingerprint)
    if holds(folder, "prepared") and not find_damage(folder, data.manifest):
        return Prepared.open(folder)
    if find_damage(data.folder, data.manifest):
        return data  # so that the error of reading it names the file to mend, and not a copy
    with lock_output(folder):
        (folder / MANIFEST).delete()
        for name in data.manifest["files"]:
            (data.folder / name).copy_to(folder / name)
        (folder / MANIFEST).write_json(data.manifest)
    return Prepared.open(folder)


def erasures_applied_to(training_data: str) -> int:
    """The name of a training's data ends in that number, if any erasure came before it."""
    return int(training_data.removeprefix(TRAINING_DATA).partition("-")[2] or 0)


def data_of(bundle: Bundle, given: str | None = None) -> Prepared:
    """Return a version's prepared data. If that lies outside the RUN, the RUN takes a copy."""
    folder = Location.of(given) if given else bundle.prepared
    if not holds(folder, "prepared"):
        raise DistRecError(
            f"an update needs the model's prepared data, and {folder} is not that; "
            "give a copy of it as prepared=, or train into the run again with replace=true"
            + _how_to_prepare(bundle)
        )
    data = Prepared.open(folder)
    if data.fingerprint != bundle.data["fingerprint"]:
        if given and holds(bundle.prepared, "prepared"):
            return data_of(bundle)  # an earlier step of this command has built on the given data
        raise DistRecError(
            f"{folder} is not the data that version {bundle.version.name} was trained on"
            + _how_to_prepare(bundle)
        )
    store = data_store(bundle.folder)
    return data if folder.parent == store else held_copy(data, store)


def _how_to_prepare(bundle: Bundle) -> str:
    """Name the settings that a training chooses by itself, as `prepare` alone may choose others."""
    if "update" in bundle.manifest or bundle.kind != "reviews":
        return ""
    keys = f"vectors={bundle.options['vectors']}"
    if "rows split by: random" in bundle.data["report"]:
        keys += " split_by=random"
    return f". To make it again, prepare the training's files with its settings and {keys}"


def changes_of(model: Location, version: str) -> list[str]:
    """Return the name of the data folder that has what updates gave a kept version, if any did."""
    manifest = _manifest_of(model, version)
    if manifest is None:  # it may be gone back from because it is damaged
        return [version] if (data_store(model) / version).exists() else []
    if manifest["data"]["kind"] == "articles":
        return [manifest["added_articles"]] if "added_articles" in manifest else []
    return [_held_name(model, manifest)] if "update" in manifest else []


def _held_name(model: Location, manifest: VersionManifest) -> str:
    recorded = Location.of(manifest["prepared"]).name
    is_held = (data_store(model) / recorded).exists()
    return recorded if is_held else training_data_name(manifest["data"]["fingerprint"])


def _manifest_of(model: Location, version: str) -> VersionManifest | None:
    try:
        return read_manifest(model / "versions" / version, "model")
    except Interrupted:
        raise
    except DistRecError:
        return None


def prune_data(
    model: Location, own: str | None = None, is_wanted: Callable[[str], bool] = lambda name: True
) -> None:
    """Delete the data that no kept version needs and that no running command can publish.

    `own` names the version of a turn that has ended. The data that a training read also stays if it
    `is_wanted`, as that training may be running.
    """
    state, needed = _needed(model)
    for folder in data_store(model).children():
        found = _OUR_FOLDER.fullmatch(folder.name)
        if not found or folder.name in needed:
            continue
        if found["training"]:
            is_dead = not is_wanted(found["training"])
        elif found["version"]:
            is_dead = found["version"] == own or version_number(found["version"]) <= last_number(state)
        else:
            is_dead = True
        if is_dead:
            folder.delete()


def _needed(model: Location) -> tuple[VersionIndex, set[str]]:
    """Return the model's state, and the names of the data folders that it needs."""
    while True:
        state = read_state(model)
        needed = set(state.get("waiting", []))
        for version in state.get("versions", []):
            needed.add(version)
            if manifest := _manifest_of(model, version):
                needed |= {_held_name(model, manifest), manifest.get("added_articles", version)}
        if state and "current" not in state:  # the folder is a version itself
            needed.add(_held_name(model, read_manifest(model, "model")))
        if read_state(model) == state:  # or a version may have been pruned while it was read
            return state, needed
