"""What earlier releases kept elsewhere in a RUN, or did not keep."""

from collections.abc import Callable
from typing import Any

import yaml

from dist_rec.core.errors import DistRecError
from dist_rec.storage.conditional import read_whole_json
from dist_rec.storage.run_folder import run_of, training_record
from dist_rec.storage.schemas import VersionManifest
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import read_state, replace_state

UNNUMBERED_DATA = "[0-9a-f]{12}"  # release 20020e2 named an update's data by random digits


def training_of(manifest: VersionManifest, model: Location) -> dict[str, Any]:
    """Return a version's `training`. Releases left it in the RUN, which may have been trained anew since."""
    if "training" in manifest:
        return manifest["training"]
    run = run_of(model)
    if not (run and (run / "config.yaml").exists() and (run / "metrics.json").exists()):
        return {}
    settings = yaml.safe_load((run / "config.yaml").read_bytes())
    if settings.get("name") != manifest["name"]:
        return {}
    return training_record(settings, (run / "metrics.json").read_json()["best_epoch"])


def note_waiting(model: Location, changes_of: Callable[[Location, str], list[str]]) -> None:
    """Release 20020e2 went back to a version without noting whose rows wait for the next update."""
    state = read_state(model)
    if "current" in state and "waiting" not in state:
        later = state["versions"][state["versions"].index(state["current"]) + 1 :]
        if waiting := [name for version in later for name in changes_of(model, version)]:
            replace_state(model, state, state | {"waiting": waiting})


def any_row_may_be_updated(data: Location) -> bool:
    """Release 20020e2 noted the last update's rows alone, where `updated.parquet` has those of all."""
    return (data / "added.parquet").exists() and not (data / "updated.parquet").exists()


def require_recorded_erasures(model: Location, risk: str, among: list[str] | None = None) -> None:
    """Release 20020e2 removed rows and kept no record of whose. Call this if the model has none by now.

    `risk` says what could bring the rows back, and `among` limits the versions that count.
    """
    run = run_of(model)
    entries = (read_whole_json(run / "updates.json") if run else None) or []
    versions = [entry["version"] for entry in entries if entry["version"] and entry.get("removed_rows")]
    if unrecorded := [version for version in versions if among is None or version in among]:
        raise DistRecError(
            f"an earlier release removed rows in version {min(unrecorded)} of {run} and kept no record, so "
            f"{risk} could bring them back; give the same ids again, to update with force=true"
        )
