"""Manifests as today's types describe them, whichever release wrote them."""

from typing import Any

VERSIONS = {"prepared": 2, "run": 1, "checkpoint": 2, "model": 2, "export": 1, "comparison": 1}

Json = dict[str, Any]

# For each model's name, the settings that it gained, with the values that stand for what it did before.
_ADDED_SETTINGS: dict[str, Json] = {}


def upgrade_manifest(kind: str, stored: Json) -> Json:
    """Return the manifest of a folder of this kind."""
    if kind == "model" and "config" in stored:
        return stored | {"config": _ADDED_SETTINGS.get(stored["name"], {}) | stored["config"]}
    if kind == "run":
        added = _ADDED_SETTINGS.get(stored["identity"].get("name"), {})
        return stored | {
            "identity": {f"model.{key}": value for key, value in added.items()} | stored["identity"]
        }
    return stored
