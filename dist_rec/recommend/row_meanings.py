"""The rows that a request gives, weighed as `prepare` would weigh a file's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dist_rec.data.interactions.baskets import NO_KEY, holds_purchases
from dist_rec.data.interactions.event_names import USUAL, Action
from dist_rec.data.interactions.events import action_of, event_key, event_weights, require_scale, row_meaning
from dist_rec.data.interactions.row_columns import NO_EVENT
from dist_rec.storage.schemas import DataSummary

_ADVICE = "The key goes to `train` or `update`; a history may give a row's `weight` in place of its event"
_MOST_KINDS = 2**12
# A row's event, weight, rating and quantity, and whether any row of its history has a negative quantity.
_Kind = tuple[str | None, float | None, float | None, float | None, bool]
_MEANING = np.dtype(
    [
        ("ratings", np.float32),
        ("weights", np.float32),
        ("quantities", np.float32),
        ("events", np.int16),
        ("actions", np.int8),
        ("liked", bool),
        ("verdicts", bool),
    ],
    align=True,
)


class HistoryRows(NamedTuple):
    """Each user's rows are in the order in which they were given. The fields are those of `Histories`."""

    owners: np.ndarray  # all 0 in a single history
    items: np.ndarray
    times: np.ndarray
    ratings: np.ndarray
    liked: np.ndarray
    weights: np.ndarray  # each row's own, before repeats are merged
    events: np.ndarray
    verdicts: np.ndarray  # whether a row is explicit
    actions: np.ndarray
    texts: np.ndarray  # of objects; None if missing
    quantities: np.ndarray
    basket_keys: np.ndarray
    session_keys: np.ndarray

    def take(self, rows: np.ndarray) -> "HistoryRows":
        return HistoryRows._make([field[rows] for field in self])


class RowMeanings:
    """Most rows are of a few kinds, such as a view or four stars, so it remembers what each kind means.

    Threads may share it.
    """

    def __init__(self, data: DataSummary) -> None:
        self._data = data
        self._known: dict[_Kind, tuple[Any, ...] | None] = {}

    def rows(self, items: Sequence[int], columns: Mapping[str, Sequence[Any]]) -> HistoryRows:
        """Give each row of one history its weight and verdict, and drop those that say nothing.

        `columns` has any of `times`, `ratings`, `weights`, `events`, `texts`, `quantities`, `basket_keys` and
        `session_keys`. A missing cell is None, or `NO_KEY`.
        """
        blank = [None] * len(items)
        has_returns = any(count and count < 0 for count in columns.get("quantities", ()))
        cells = [columns.get(name, blank) for name in ("events", "weights", "ratings", "quantities")]
        meanings = self._meanings(list(zip(*cells, [has_returns] * len(items), strict=True)))
        if None in meanings:
            kept = [row for row, meaning in enumerate(meanings) if meaning]
            items = [items[row] for row in kept]
            columns = {name: [column[row] for row in kept] for name, column in columns.items()}
            meanings = [meanings[row] for row in kept]
            blank = blank[: len(kept)]
        fields = np.array(meanings, _MEANING)
        no_keys = [NO_KEY] * len(items)
        return HistoryRows(
            owners=np.zeros(len(items), np.int64),
            items=np.array(items, np.int32),
            times=np.array(columns.get("times", blank), float),
            texts=np.array(columns.get("texts", blank), object),
            basket_keys=np.array(columns.get("basket_keys", no_keys), np.uint64),
            session_keys=np.array(columns.get("session_keys", no_keys), np.uint64),
            **{name: fields[name] for name in _MEANING.names or ()},
        )

    def _meanings(self, kinds: list[_Kind]) -> list[tuple[Any, ...] | None]:
        known = self._known
        if len(known) > _MOST_KINDS:
            known = self._known = {}  # another thread may still be reading the old one
        if new := [kind for kind in dict.fromkeys(kinds) if kind not in known]:
            known.update(dict(zip(new, _weighed(self._data, new), strict=True)))
        return [known[kind] for kind in kinds]


def _weighed(data: DataSummary, kinds: Sequence[_Kind]) -> list[tuple[Any, ...] | None]:
    """Return the fields of `_MEANING` for each kind of row, or None if it says nothing."""
    events, *numbers, has_returns = zip(*kinds, strict=True)
    weights, ratings, quantities = np.array(numbers, float)
    options = data["options"]
    trained = {event["name"]: event["weight"] for event in data["events"]}
    codes = {name: code for code, name in enumerate(trained)}
    given = options["events"] | trained
    names = [name if name and name.strip() else None for name in events]
    keys = [name and event_key(name) for name in names]
    if options["columns"].get("event", "") is None:  # the model was told to ignore such a column
        given = {key: 1.0 for key in keys if key and key not in USUAL} | given
    by_key = event_weights(filter(None, names), given, _ADVICE)
    of_events = np.array([1.0 if key is None else by_key[key] for key in keys], float)
    of_rows = np.where(np.isnan(weights), 1.0, weights)
    counts = np.where(np.isnan(quantities), 1.0, quantities)
    unnamed = Action.PURCHASE if holds_purchases(data["headers"]) or has_returns[0] else Action.OTHER
    actions = np.array([action_of(key, by_key[key]) if key else unnamed for key in keys], np.int8)
    positive_above = options["positive_above"]
    require_scale(ratings, data["highest_rating"], positive_above)
    meaning = row_meaning(of_events, of_rows, actions, ~np.isnan(ratings), ratings, positive_above, counts)
    counts = np.where(meaning.negative, -np.abs(quantities), quantities)
    fields = np.empty(len(kinds), _MEANING)
    fields["ratings"] = ratings
    fields["weights"] = np.abs(of_events * of_rows)
    fields["quantities"] = np.where(np.abs(counts) > 0, counts, 1)
    fields["events"] = [codes.get(key or "", NO_EVENT) for key in keys]
    fields["actions"] = actions
    fields["liked"] = meaning.liked
    fields["verdicts"] = meaning.verdict
    is_kept = (fields["weights"] != 0) & ~meaning.is_empty
    rows: list[Any] = fields.tolist()
    return [row if kept else None for row, kept in zip(rows, is_kept.tolist(), strict=True)]
