"""Keys that were added, renamed or given another default since a release stored their values."""

from typing import Any

Settings = dict[str, Any]

# For each model's name, the settings that it gained, with the values that stand for what it did before.
ADDED_SETTINGS: dict[str, Settings] = {
    "tafa_next": {"baskets": False, "repeats": True, "profiles": True},
    "tafa_rank": dict.fromkeys(("times", "ratings", "catalogue", "cold_items", "rerank"), False)
    | {"baskets": True, "repeats": True, "profiles": True},
}

_ADDED_DATA_OPTIONS: Settings = {
    "decimal": None,
    "item_separator": None,
    "numeric_ids": False,
    "items": None,
    "profiles": None,
    "item_columns": {},
    "profile_columns": {},
    "unrated": None,
    "events": {},
    "repeats": "strongest",
    "valid_from": None,
    "test_from": None,
}
# What releases f729663 and 20020e2 gave these keys, by themselves or through a preset.
EARLIER_DEFAULTS: Settings = {
    "model.temperature": 0.2,
    "model.baskets": False,
    "model.sequence_temperature": 0.1,
    "model.dropout": 0.4,
    "hide": "seen",
    "scope": "auto",
    "refit": False,
}


def upgrade_model_settings(name: str, stored: Settings) -> Settings:
    return ADDED_SETTINGS.get(name, {}) | stored


def upgrade_identity(stored: Settings) -> Settings:
    """A run's identity has its settings flat."""
    added = ADDED_SETTINGS.get(stored.get("name", ""), {})
    return {f"model.{key}": value for key, value in added.items()} | stored


def upgrade_data_options(stored: Settings) -> Settings:
    options = _ADDED_DATA_OPTIONS | stored
    if options["split_by"] == "latest":
        options["split_by"] = "auto"
    return options
