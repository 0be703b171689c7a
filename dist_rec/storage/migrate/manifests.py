"""Manifests as storage/schemas.py describes them, whichever release wrote them."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from dist_rec.storage.digests import digest
from dist_rec.storage.migrate.settings import (
    EARLIER_DEFAULTS,
    upgrade_data_options,
    upgrade_identity,
    upgrade_model_settings,
)
from dist_rec.storage.storage import Location

Json = dict[str, Any]

VERSIONS = {"prepared": 3, "run": 1, "checkpoint": 2, "model": 3, "export": 1, "comparison": 1}
# The first release listed no files, so these patterns say which are its own.
_UNLISTED_FILES = {
    "prepared": ("items.parquet", "catalogue*.parquet", "vocabulary.parquet", "*/part-?????.parquet"),
    "export": ("part-?????.*", "users/part-?????.parquet", "*.faiss", "items.parquet", "articles.parquet"),
}


def upgrade_manifest(kind: str, stored: Json, folder: Location) -> Json:
    """Return what the manifest of `folder` would say if it were written today."""
    upgraded = stored
    for upgrade in _UPGRADES.get(kind, ()):
        upgraded = upgrade(upgraded, folder)
    return upgraded | {"version": VERSIONS[kind]}


def own_file_sizes(kind: str, stored: Json, folder: Location) -> dict[str, int]:
    """Return the files that belong to prepared data or to an export."""
    if "files" in stored:
        return stored["files"]
    return {
        name: size
        for name, size in folder.sizes().items()
        if any(fnmatchcase(name, pattern) for pattern in _UNLISTED_FILES[kind])
    }


def new_fingerprint(content: str) -> str:
    """A fingerprint begins with its format, except in format 1."""
    return f"{VERSIONS['prepared']}-{content}"


def is_current_fingerprint(fingerprint: str) -> bool:
    """Whether `prepare` can still give data this fingerprint."""
    return fingerprint.startswith(new_fingerprint(""))


def _data_summary(stored: Json, sizes: Json) -> Json:
    missing = {
        "headers": {},
        "report": {},
        "events": [],
        "highest_rating": None,
        "supported": [],
        "user_span": sizes["users"],
        # Format 1 kept no times, so only its settings can tell.
        "test_rows_are_later": stored["options"]["split_by"] in ("time", "leave_last_out"),
    }
    return missing | stored | {"options": upgrade_data_options(stored["options"])}


def _prepared_as_2(stored: Json, folder: Location) -> Json:
    missing = {"recipe": 0, "notes": [], "split_dates": {}, "received": []}
    files = own_file_sizes("prepared", stored, folder)
    return missing | _data_summary(stored, stored["sizes"]) | {"files": files}


def _model_as_2(stored: Json, folder: Location) -> Json:
    if "current" in stored:  # an index of versions
        return stored
    upgraded: Json = {
        "popular_by": {
            "served": ["all_recent_weight", "all_weight"],
            "scored": ["train_recent_weight", "train_weight"],
        },
        "targets": {"events": [], "seen": "hide", "event_by_event": False},
    } | stored
    if "query_rows" not in stored:
        # A model of format 1 read and counted the rows that it was fitted on, whatever the use.
        last_split = "test" if stored["refitted"] else "train"
        counts = "all_positives" if stored["refitted"] else "train_positives"
        upgraded["query_rows"] = dict.fromkeys(("served", "valid", "test"), last_split)
        upgraded["popular_by"] = {"served": [counts], "scored": [counts]}
    if "model_version" not in stored:
        upgraded["model_version"] = f"000000-{digest(stored)[:8]}"
    if "metrics" not in stored:
        upgraded["metrics"] = _metrics_of_run(folder)
    upgraded["config"] = upgrade_model_settings(stored["name"], stored["config"])
    upgraded["data"] = _data_summary(stored["data"], stored["sizes"])
    return upgraded


def _prepared_as_3(stored: Json, folder: Location) -> Json:
    """Its sizes lack the users' habits, whose defaults say that no repeat is listed."""
    return {"misfits": []} | stored


def _model_as_3(stored: Json, folder: Location) -> Json:
    if "current" in stored:
        return stored
    upgraded: Json = {"arrays": {}} | stored | {"data": {"misfits": []} | stored["data"]}
    axes = 2**28 // max(1, stored["sizes"]["items"])
    if stored["version"] < 3 and stored["config"].get("neighbour_dim", 0) is None and axes < 256:
        upgraded["config"] = stored["config"] | {"neighbour_dim": axes}  # it had no floor
    return upgraded


def _metrics_of_run(model: Location) -> Json:
    """Format 1 left a model's metrics in its RUN, so one that was moved has none."""
    file = model.parent / "metrics.json"
    if model.name != "model" or not file.exists():
        return {}
    results = file.read_json()
    return {split: results[split] for split in ("valid", "test") if split in results}


def _run_as_1(stored: Json, folder: Location) -> Json:
    upgraded = {"changed_defaults": EARLIER_DEFAULTS} | stored
    identity = upgrade_identity(stored["identity"])
    if "target" not in identity:  # every liked row was a hit
        identity["target"] = "all"
        upgraded["changed_defaults"] = upgraded["changed_defaults"] | {"target": "all"}
    return upgraded | {"identity": identity}


# They are applied in order. A new format adds one to its kind, and raises its number in `VERSIONS`.
_UPGRADES: dict[str, list[Callable[[Json, Location], Json]]] = {
    "prepared": [_prepared_as_2, _prepared_as_3],
    "model": [_model_as_2, _model_as_3],
    "run": [_run_as_1],
}
