"""Counting the feature store in full, and adding an update to it. Every rank calls these, in step.

Each call needs a `folder` of its own, which all ranks see.
"""

import numpy as np

from dist_rec.data.interactions.recency import MOST_ELAPSED, Timeline
from dist_rec.models.tafa_next import item_features, tables
from dist_rec.models.tafa_next.attributes import (
    NO_ATTRIBUTES,
    Attributes,
    changed_entries,
    count_attributes,
    rewrite_entries,
)
from dist_rec.models.tafa_next.counted_data import Change, CountedData, Parts
from dist_rec.models.tafa_next.feature_spec import FeatureConstants, LogConstants
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.likeness import add_to_likeness, count_likeness
from dist_rec.models.tafa_next.log_counts import add_logs, count_logs
from dist_rec.models.tafa_next.rows import RatingScale
from dist_rec.models.tafa_next.seasons import count_seasons
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import write_changed
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

_TIME_MARKS = 256
# One process holds all that an update changes of a table, so a larger update counts in full.
_MOST_ADDED_ROWS = 2**18
_MOST_REWRITTEN_ENTRIES = 2**14
MOST_GROWTH = 2.0  # of a table's cells, by what updates append. Counting in full clears that away
_SPARE_CELLS = 2**20
_NO_ITEMS = np.zeros(0, np.int64)


def count_catalogue(data: CountedData, folder: Location) -> Parts:
    """Return the parts that depend on no row."""
    if not data.spec.columns:
        return {}
    attributes = count_attributes(data, folder / "attributes")
    return {"attributes": attributes, "likeness": count_likeness(Attributes(attributes), data.world, folder)}


def count_rows(
    catalogue: Parts, data: CountedData, scale: RatingScale | None, folder: Location
) -> FeatureStore:
    """Return the whole store. Without a `scale` it reads no ratings."""
    spec = data.spec
    timeline = data.timeline()
    parts = catalogue | count_logs(data, timeline, folder)
    for name in _counted_tables(data):
        parts[name] = tables.count_table(name, data, timeline, folder)
    if spec.times:
        parts["seasons"] = count_seasons(data, timeline, None, folder)
    constants = FeatureConstants()
    attributes = Attributes(NO_ATTRIBUTES), Attributes(parts.get("attributes", NO_ATTRIBUTES))
    whole, changes = item_features.count_items(
        data, timeline, scale, constants, item_features.no_counts(), attributes, _NO_ITEMS
    )
    named = constants._asdict() | (LogConstants()._asdict() if spec.repeats else {})
    whole |= {f"constants.{name}": np.array([value]) for name, value in named.items()}
    whole |= {name: rows.values for name, rows in changes.items()}
    parts["items"] = write_arrays(folder / "items", data.world, whole | _of_today(timeline, data))
    return FeatureStore(parts, spec)


def add_rows(
    earlier: FeatureStore, change: Change, scale: RatingScale | None, folder: Location
) -> FeatureStore | None:
    """Return the store after an update, or None if it should be counted in full."""
    data = change.after
    old = earlier.parts
    rewritten = changed_entries(change) if data.spec.columns else _NO_ITEMS
    if rewritten is None or len(rewritten) > _MOST_REWRITTEN_ENTRIES or not _may_add(earlier, change):
        return None
    timeline = Timeline.stored_in(old["items"]).advanced(
        change.before.large_histories(), data.large_histories(), data.world.gather
    )
    if timeline.clock.elapsed > MOST_ELAPSED:
        return None
    parts = old | add_logs(old, change, timeline, folder)
    attributes = earlier.attributes, earlier.attributes
    if len(rewritten):
        parts["attributes"] = rewrite_entries(earlier.attributes, rewritten, data, folder / "attributes")
        attributes = earlier.attributes, Attributes(parts["attributes"])
        parts["likeness"] = add_to_likeness(old["likeness"], attributes, rewritten, data.world, folder)
    for name in _counted_tables(data):
        parts[name] = tables.add_to_counts(name, old[name], change, timeline, folder)
    if data.spec.times:
        parts["seasons"] = count_seasons(change, timeline, old["seasons"], folder)
    items = old["items"]
    assert isinstance(items, StoredArrays)
    whole, changes = item_features.count_items(
        change, timeline, scale, earlier.constants, items, attributes, rewritten
    )
    whole |= _of_today(timeline, data)
    parts["items"] = write_changed(folder / "items", data.world, items, whole, changes)
    return FeatureStore(parts, data.spec)


def _may_add(earlier: FeatureStore, change: Change) -> bool:
    if "sums" not in earlier.parts["items"] or earlier.spec != change.after.spec:
        return False
    stored = (part for part in earlier.parts.values() if "counted" in part)
    if any(len(part["cells"]) > MOST_GROWTH * part["counted"].item() + _SPARE_CELLS for part in stored):
        return False
    added = sum(sign * len(users.liked) for sign, users in change.signed_histories())
    return change.after.world.sum([added])[0] <= _MOST_ADDED_ROWS


def _counted_tables(data: CountedData) -> list[str]:
    return [name for name in data.spec.tables if name != "likeness"]


def _of_today(timeline: Timeline, data: CountedData) -> dict[str, np.ndarray]:
    return timeline.arrays | ({"time_marks": timeline.clock.marks(_TIME_MARKS)} if data.spec.times else {})
