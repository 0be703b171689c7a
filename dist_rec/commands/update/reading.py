"""The settings by which an update's files are read."""

from dataclasses import replace
from typing import Any

from dist_rec.config import DataOptions, ReadOptions, UpdateConfig, subset
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.events import checked_events
from dist_rec.models.bundle import Bundle


def reading_options(bundle: Bundle, config: UpdateConfig) -> DataOptions:
    """Those that the model's data was prepared with, unless the command gives others."""
    defaults, options = vars(ReadOptions()), DataOptions(**bundle.options)
    given = {key: value for key, value in subset(config, ReadOptions).items() if value != defaults[key]}
    given["date_format"] = config.date_format or options.date_format
    for key in "columns", "item_columns", "profile_columns":
        given[key] = _merged_headers(getattr(options, key), getattr(config, key))
    given["events"] = options.events | _new_events(bundle, config)
    given["positive_above"] = _threshold(bundle, config)
    return replace(options, **given)


def _merged_headers(earlier: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Places and headers do not mix, so given ones of one sort displace the earlier ones of the other."""
    sorts = {isinstance(header, int) for header in given.values() if header is not None}
    return {name: header for name, header in earlier.items() if sorts <= {isinstance(header, int)}} | given


def _new_events(bundle: Bundle, config: UpdateConfig) -> dict[str, float]:
    events = checked_events(config.events)
    for event in bundle.data["events"]:
        if events.get(event["name"], event["weight"]) != event["weight"]:
            learned = f"{event['name']} with the weight {event['weight']:g}"
            raise DistRecError(f"the model has learned {learned}; train it anew for another")
    return events


def _threshold(bundle: Bundle, config: UpdateConfig) -> float | None:
    """None if it follows from the new rows, as they have the first ratings."""
    earlier = bundle.options["positive_above"]
    if bundle.data["headers"] and "rating" not in bundle.data["headers"]:
        return config.positive_above
    if config.positive_above not in (None, earlier):
        raise DistRecError(
            f"the model has learned with positive_above={earlier:g}; train it anew for another"
        )
    return earlier
