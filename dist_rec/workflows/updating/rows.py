"""Updating a model of reviews: new data, a model trained on, its validation, and the new version."""

import re
import uuid
from datetime import UTC, datetime
from functools import partial
from typing import Any

from dist_rec.config import UpdateConfig
from dist_rec.console import aligned, say
from dist_rec.data.prepare.interactions.adding import add_rows
from dist_rec.data.prepare.interactions.joining import NEW_ROWS, Changes
from dist_rec.data.prepare.interactions.removal import REMOVED_ROWS
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.files import find_files
from dist_rec.errors import DistRecError
from dist_rec.io.manifest import digest, holds, read_manifest
from dist_rec.io.storage import Location, storage_root
from dist_rec.io.versions import KEPT_VERSIONS, Version, kept_versions
from dist_rec.observer import Observer
from dist_rec.serving.bundle import TESTED, Bundle, run_of
from dist_rec.training.saving import save_bundle
from dist_rec.training.world import World
from dist_rec.workflows.hardware import executor_for, run_once
from dist_rec.workflows.observers import console_observer
from dist_rec.workflows.updating.judging import Judge
from dist_rec.workflows.updating.reading import reading_options
from dist_rec.workflows.updating.training import trained_on, training_config

_DATA_FOLDER = re.compile(r"[0-9a-f]{12}|\.[0-9a-f]{12}.*\.partial")
_SHOWN_COUNTS = ("rows read", "dropped", "repeats", NEW_ROWS, REMOVED_ROWS, "users", "items", "new words")


def update_rows(bundle: Bundle, config: UpdateConfig) -> None:
    earlier, store = _earlier_data(bundle, config), _data_store(bundle.folder)
    training_config(bundle, config)  # settings that cannot work are refused first
    files, items, users_gone, items_gone = (
        find_files(Location.of(path)) if path else []
        for path in (config.data, config.items, config.remove_users, config.remove_items)
    )
    changes = Changes(reading_options(bundle, config), users_gone, items_gone, validates_anew=True)
    inputs = [bundle.folder, earlier.folder, *files[:1], *items[:1], *users_gone[:1], *items_gone[:1]]
    try:
        with executor_for(config, inputs, [store]) as executor:
            data = add_rows(earlier, files, store / uuid.uuid4().hex[:12], "train", items, executor, changes)
        _introduce(data)
        report = data.manifest["report"]
        if not (report[NEW_ROWS] or report.get(REMOVED_ROWS) or _catalogue_differs(earlier, data)):
            say("there is nothing new to add or to remove, so nothing changes")
            return
        with console_observer() as console:
            run_once(partial(_publish, bundle, earlier, data, config), config, [data.folder], console)
    finally:
        prune_data(bundle.folder)


def _earlier_data(bundle: Bundle, config: UpdateConfig) -> Prepared:
    folder = Location.of(config.prepared) if config.prepared else bundle.prepared
    if not holds(folder, "prepared"):
        advice = "prepare the same files with the same settings again, and give that folder as prepared="
        if "update" in bundle.manifest:
            advice = "give a copy of it as prepared=, or else train anew"
        raise DistRecError(f"an update adds to the model's prepared data, and {folder} is not that; {advice}")
    data = Prepared.open(folder)
    if data.manifest["fingerprint"] != bundle.manifest["data"]["fingerprint"]:
        raise DistRecError(f"{folder} is not the data that version {bundle.version.name} was trained on")
    return data


def _data_store(model: Location) -> Location:
    """It holds the users' text, so it is never part of the model's folder."""
    run = run_of(model)
    return run / "data" if run else storage_root() / "updates" / digest(model.uri)


def _introduce(data: Prepared) -> None:
    counts = [
        (label, n) for label, n in data.manifest["report"].items() if n and label.startswith(_SHOWN_COUNTS)
    ]
    for line in (
        *data.manifest["notes"],
        aligned([(f"  {label}", f"{count:>11,}") for label, count in counts]),
    ):
        say(line)


def _catalogue_differs(earlier: Prepared, data: Prepared) -> bool:
    return not earlier.catalogue().table.equals(data.catalogue().table)


def _publish(
    bundle: Bundle, earlier: Prepared, data: Prepared, config: UpdateConfig, world: World, observer: Observer
) -> None:
    """Runs on one worker."""
    report = data.manifest["report"]
    judge = Judge(bundle, earlier, data, world.device, observer)
    record: dict[str, Any] = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "from_version": bundle.version.name,
        "new_rows": report[NEW_ROWS],
        "removed_rows": report.get(REMOVED_ROWS, 0),
        "served": judge.served_so_far(),
    }

    def approve(draft: Version) -> dict[str, Any]:
        record["validation"], objection = judge.compare(Bundle(bundle.folder, draft, {}))
        if objection and not config.force:
            _log(bundle, record | {"version": None})
            raise DistRecError(
                f"the new model is not published: {objection}. Version {bundle.version.name} still serves; "
                "check the new rows, or give force=true"
            )
        if not record["removed_rows"]:
            bundle.keep_as_tested()
        record["version"] = draft.name
        return {"update": record}

    save_bundle(
        trained_on(bundle, data, config, world, observer),
        bundle.folder,
        bundle.metrics,
        approve,
        config.keep or KEPT_VERSIONS,
    )
    _log(bundle, record)
    if record["removed_rows"] and (run := run_of(bundle.folder)):
        (run / TESTED).delete()  # it has the removed rows, which a report could quote


def _log(bundle: Bundle, record: dict[str, Any]) -> None:
    if run := run_of(bundle.folder):
        file = run / "updates.json"
        file.write_json([*(file.read_json() if file.exists() else []), record])


def prune_data(model: Location) -> None:
    """Delete the data that no kept version was trained on, and what a killed update left."""
    manifests = (
        read_manifest(folder, "model")
        for name in kept_versions(model)
        if holds(folder := model / "versions" / name, "model")
    )
    needed = {Location.of(manifest["prepared"]).name for manifest in manifests}
    for folder in _data_store(model).children():
        if folder.name not in needed and _DATA_FOLDER.fullmatch(folder.name):
            folder.delete()
