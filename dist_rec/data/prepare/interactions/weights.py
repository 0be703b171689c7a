"""What the `event` and `weight` columns of the table `raw` say of each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dist_rec.config import DataOptions
from dist_rec.data.events import UNKNOWN_WEIGHT, event_key, is_like, known_weight
from dist_rec.data.read.headers import listed
from dist_rec.data.read.workspace import Workspace
from dist_rec.errors import DistRecError

_MOST_EVENT_TYPES = 1000
_HEAVY = 100  # times the median weight
_EVENT_TYPES = pa.schema(
    {"event": pa.string(), "event_code": pa.int16(), "event_weight": pa.float64(), "is_like": pa.bool_()}
)


class Weighing(NamedTuple):
    events: list[dict[str, Any]]  # each type's `name` and `weight`, in the order of their codes
    weighted: bool  # whether either column is read
    notes: list[str]  # for every use of the data to print


def weigh(work: Workspace, options: DataOptions, earlier: Sequence[dict[str, Any]] = ()) -> Weighing:
    """Make the view `weighed`: `raw` with each row's `event_code`, `is_like` and signed `strength`.

    The `earlier` event types keep their codes and weights.
    """
    warnings: list[str] = []
    events = _event_types(work, options, earlier, warnings)
    has_weights = _weights_are_usable(work, options, warnings)
    strength = "coalesce(event_weight, 1)" + (" * coalesce(weight, 1)" if has_weights else "")
    work.run(
        f"""CREATE VIEW weighed AS
        SELECT raw.* EXCLUDE (event, weight), event_code, coalesce(is_like, false) AS is_like,
               ({strength})::FLOAT AS strength
        FROM raw LEFT JOIN event_types USING (event)"""
    )
    notes = []
    if events:
        weights = [f"{event['name']} {event['weight']:g}" for event in events]
        notes.append(
            f"event weights: {listed(weights)} (events= sets them; below 0 is a dislike, 0 is dropped)"
        )
    if has_weights:
        lowest, highest = work.value("SELECT [min(weight), max(weight)] FROM raw")
        notes.append(f"weights run from {lowest:g} to {highest:g} (columns.weight=null ignores them)")
    return Weighing(events, bool(events) or has_weights, notes + [f"warning: {text}" for text in warnings])


def _event_types(
    work: Workspace, options: DataOptions, earlier: Sequence[dict[str, Any]], warnings: list[str]
) -> list[dict[str, Any]]:
    """Make the table `event_types`, with a row for each spelling in the data."""
    sql = "SELECT DISTINCT event FROM raw WHERE event NOT NULL LIMIT ?"
    spellings = work.table(sql, _MOST_EVENT_TYPES + 1)["event"].to_pylist()
    if len(spellings) > _MOST_EVENT_TYPES:
        problem = f"the event column has over {_MOST_EVENT_TYPES:,} different values"
        if options.events or "event" in options.columns:
            raise DistRecError(f"{problem}; set columns.event= to a column of types such as view or purchase")
        warnings.append(f"{problem}, so it is not read as types of events")
        spellings = []
    weights = {event["name"]: event["weight"] for event in earlier}
    unknown = []
    for name in sorted(set(map(event_key, spellings)) - weights.keys()):
        if (weight := known_weight(name, options.events)) is None:
            unknown.append(name)
        weights[name] = UNKNOWN_WEIGHT if weight is None else weight
    if unknown:
        warnings.append(
            f"these events are not well known, and count as likes of weight 1: {listed(unknown)}; "
            "give their weights as events={NAME:WEIGHT}, or ignore the column with columns.event=null"
        )
    if unused := sorted(options.events.keys() - weights.keys()):
        found = (
            f"its events are {listed(list(weights))}" if weights else "name its column with columns.event="
        )
        warnings.append(f"events= names {listed(unused)}, which the data does not have; {found}")
    codes = {name: code for code, name in enumerate(weights)}
    keys = [event_key(spelling) for spelling in spellings]
    columns = [spellings, [codes[key] for key in keys], [weights[key] for key in keys], [*map(is_like, keys)]]
    work.append("event_types", pa.table(columns, schema=_EVENT_TYPES))
    return [{"name": name, "weight": weight} for name, weight in weights.items()]


def _weights_are_usable(work: Workspace, options: DataOptions, warnings: list[str]) -> bool:
    if not work.value("SELECT count(weight) FROM raw"):
        return False
    if work.value("SELECT bool_and(coalesce(weight, 1) = 0) FROM raw"):
        warnings.append("the weight column is all 0, so it is not read")
        return False
    sql = "SELECT [median(abs(weight)), max(abs(weight))] FROM raw WHERE weight <> 0"
    median, highest = work.value(sql)
    if highest and highest > _HEAVY * median:
        warnings.append(
            f"the weights run to {highest:g} and their median is {median:g}, so a few rows outweigh the "
            "rest; their logarithms may serve better"
        )
    return True
