"""What the `event`, `weight` and `rating` columns of the table `raw` say of each row."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

import pyarrow as pa
from duckdb import SQLExpression

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.event_names import USUAL, Action
from dist_rec.data.interactions.events import (
    action_of,
    actions_by_code,
    event_key,
    event_weights,
    is_verdict,
    row_meaning,
)
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.prepare.quantiles import Ranking
from dist_rec.data.read.headers import listed
from dist_rec.storage.schemas import EventType

_MOST_EVENT_TYPES = 1000
_HEAVY = 100  # times the median weight
_EVENT_TYPES = pa.schema(
    {"event": pa.string(), "event_code": pa.int16(), "event_weight": pa.float64(), "action": pa.int8()}
)
_NOT_EVENTS = "If the column holds something else, set columns.event=null"


class Weighing(NamedTuple):
    events: list[EventType]  # each type's `name` and `weight`, in the order of their codes
    notes: list[str]  # for every use of the data to print
    rows: str  # SQL for `raw` with each row's `event_code`, `liked`, `verdict` and `own_weight`
    event_types: pa.Table  # which that reads


def weigh(rows: Partitions, options: DataOptions, earlier: Sequence[EventType] | None = None) -> Weighing:
    """The quantity of a return becomes negative.

    An update gives its `earlier` event types, which keep their codes and weights.
    """
    learned = {event["name"]: event["weight"] for event in earlier or ()}
    weights, event_types = _event_types(rows, options, learned)
    if options.events and not weights and earlier is None:
        raise DistRecError(
            "events= is set, and the data has no events; name their column with columns.event="
        )
    action = f"coalesce(action, if(quantity IS NULL, {Action.OTHER:d}, {Action.PURCHASE:d}))"
    columns = "coalesce(event_weight, 1)", "coalesce(weight, 1)", action
    ratings = "rating NOT NULL", "rating", f"'{options.positive_above!r}'::DOUBLE"
    meaning = row_meaning(*map(SQLExpression, (*columns, *ratings, "coalesce(quantity, 1)")))
    sql = f"""
        SELECT raw.* EXCLUDE (event, weight, quantity), event_code, {meaning.liked} AS liked,
               {meaning.verdict} AS verdict,
               if({meaning.negative}, -abs(nullif(raw.quantity, 0)), nullif(raw.quantity, 0)) AS quantity,
               if({meaning.is_empty}, 0, abs(coalesce(event_weight, 1) * coalesce(weight, 1)))::FLOAT
                   AS own_weight
        FROM raw LEFT JOIN event_types USING (event)"""
    events = [EventType(name=name, weight=weight) for name, weight in weights.items()]
    return Weighing(events, _event_notes(weights, options) + _weight_notes(rows), sql, event_types)


def stored_verdict(events: Sequence[EventType]) -> str:
    """SQL for whether a stored row is a verdict, from its `rating`, its `liked` and its code in `events`."""
    action = f"{actions_by_code(events).tolist()}[coalesce(event + 1, -1)]"
    return str(is_verdict(*map(SQLExpression, ("rating NOT NULL", "NOT liked", action))))


def _event_types(
    rows: Partitions, options: DataOptions, learned: dict[str, float]
) -> tuple[dict[str, float], pa.Table]:
    """Return each type's weight, and a table with a row for each spelling in the data."""
    sql = f"""SELECT DISTINCT event FROM raw
        WHERE event NOT NULL AND user_id NOT NULL AND item_id NOT NULL LIMIT {_MOST_EVENT_TYPES + 1}"""
    spellings = rows.table(sql)["event"].unique().to_pylist()
    if len(spellings) > _MOST_EVENT_TYPES:
        raise DistRecError(
            f"the event column has over {_MOST_EVENT_TYPES:,} different values; set columns.event= to a "
            f"column of types such as view or purchase. {_NOT_EVENTS}"
        )
    weights = learned | event_weights(spellings, options.events | learned, _NOT_EVENTS)
    # A misspelled name would leave its event at the usual weight.
    for name in sorted(options.events.keys() - weights.keys() - USUAL.keys()):
        if meant := get_close_matches(name, weights.keys() - options.events.keys() - learned.keys(), 1, 0.8):
            raise DistRecError(
                f"events= names {name}, which the data lacks, and not {meant[0]}, which it has"
            )
    codes = {name: code for code, name in enumerate(weights)}
    keys = [event_key(spelling) for spelling in spellings]
    actions = [action_of(key, weights[key]) for key in keys]
    columns = [spellings, [codes[key] for key in keys], [weights[key] for key in keys], actions]
    return weights, pa.table(columns, schema=_EVENT_TYPES)


def _event_notes(weights: dict[str, float], options: DataOptions) -> list[str]:
    if not weights:
        return []
    shown = listed([f"{name} {weight:g}" for name, weight in weights.items()])
    notes = [f"event weights: {shown} (events= sets them; below 0 is a dislike, 0 is dropped)"]
    if unused := sorted(options.events.keys() - weights.keys()):
        notes.append(f"events= names {listed(unused)}, which the data does not have; later rows may")
    misread = [
        name
        for name, weight in weights.items()
        if name not in options.events and name in USUAL and weight > 0 >= USUAL[name].weight
    ]
    if misread:
        notes.append(
            f"warning: the earlier rows count {listed(misread)} as likes, and so the new ones do; "
            "a model that is trained anew from the files will not"
        )
    return notes


def _weight_notes(rows: Partitions) -> list[str]:
    """The list is empty if no row has a weight."""
    lowest, highest = rows.aggregate("raw", "min(weight)", "max(weight)")
    if lowest is None:
        return []
    notes = [f"weights run from {lowest:g} to {highest:g} (columns.weight=null ignores them)"]
    sizes = Ranking(rows, "SELECT abs(weight) FROM raw WHERE weight <> 0")
    heaviest = max(-lowest, highest)
    median = sum(sizes.at((len(sizes) - 1) // 2, len(sizes) // 2)) / 2 if heaviest else 0
    if heaviest and heaviest > _HEAVY * median:
        notes.append(
            f"warning: the weights run to {heaviest:g} and their median is {median:g}, so a few rows "
            "outweigh the rest; their logarithms may serve better"
        )
    return notes
