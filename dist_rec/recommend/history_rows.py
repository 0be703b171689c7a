"""The rows that a request gives, weighed and encoded as `prepare` and training would a file's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.event_names import USUAL, Action
from dist_rec.data.interactions.events import (
    action_of,
    actions_by_code,
    event_key,
    event_weights,
    is_verdict,
    require_scale,
    row_meaning,
)
from dist_rec.data.interactions.histories import Histories, chronological
from dist_rec.data.interactions.repeats import settle_repeats
from dist_rec.data.interactions.row_columns import NEVER, NO_EVENT
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.newcomers import sentences_for
from dist_rec.recommend.query import Query
from dist_rec.recommend.user_store import UserStore

_ADVICE = "The key goes to `train` or `update`; a history may give a row's `weight` in place of its event"


class HistoryRows(NamedTuple):
    """The rows are in the order in which they were given. The fields are those of `Histories`."""

    items: np.ndarray
    times: np.ndarray
    ratings: np.ndarray
    liked: np.ndarray
    weights: np.ndarray  # each row's own, before repeats are merged
    events: np.ndarray
    verdicts: np.ndarray  # whether a row is explicit
    actions: np.ndarray
    texts: np.ndarray  # of objects; None if missing

    def take(self, rows: np.ndarray | slice) -> "HistoryRows":
        return HistoryRows(*(field[rows] for field in self))


def weighed_rows(
    bundle: Bundle,
    items: np.ndarray,
    times: np.ndarray,
    ratings: np.ndarray,
    weights: np.ndarray,
    events: np.ndarray,
    texts: np.ndarray,
) -> HistoryRows:
    """Give each row its weight and verdict, and drop those that say nothing. A missing number is NaN."""
    data = bundle.manifest["data"]
    trained = {event["name"]: event["weight"] for event in data["events"]}
    codes = {name: code for code, name in enumerate(trained)}
    given = bundle.options["events"] | trained
    names = [name if name and name.strip() else None for name in events]
    keys = [name and event_key(name) for name in names]
    if bundle.options["columns"].get("event", "") is None:  # the model was told to ignore such a column
        given = {key: 1.0 for key in keys if key and key not in USUAL} | given
    by_key = event_weights(filter(None, names), given, _ADVICE)
    of_events = np.array([1.0 if key is None else by_key[key] for key in keys], float)
    of_rows = np.where(np.isnan(weights), 1.0, weights)
    actions = np.array([action_of(key, by_key[key]) if key else Action.OTHER for key in keys], np.int8)
    positive_above = bundle.options["positive_above"]
    require_scale(ratings, data["highest_rating"], positive_above)
    meaning = row_meaning(of_events, of_rows, actions, ~np.isnan(ratings), ratings, positive_above)
    rows = HistoryRows(
        items=items.astype(np.int32),
        times=times,
        ratings=ratings.astype(np.float32),
        liked=meaning.liked,
        weights=np.abs(of_events * of_rows).astype(np.float32),
        events=np.array([codes.get(key or "", NO_EVENT) for key in keys], np.int16),
        verdicts=meaning.verdict,
        actions=actions,
        texts=texts,
    )
    return rows.take(rows.weights != 0)


def encode_histories(
    items: SavedItems, users: UserStore, queries: Sequence[Query]
) -> tuple[UserStore, list[int]]:
    """Return the users that these queries' histories make, and for each the number of its query.

    A known user's history is their current visit, and follows their stored rows. A query with no user and
    no row makes none.
    """
    known = [number for number, query in enumerate(queries) if query.user is not None]
    new = [number for number, query in enumerate(queries) if query.user is None and len(query.history.items)]
    numbers = np.array([queries[number].user for number in known], np.int64)
    before = _stored_rows(items.bundle, users.whole_histories(numbers)) if known else []
    visits = [_dated(queries[number].history, items.now) for number in known]
    after = [_joined([rows, visit]) for rows, visit in zip(before, visits, strict=True)]
    if not (lists := after + [queries[number].history for number in new]):
        return users, []
    histories = as_histories(items, lists)[0]
    if users.vectors is None:
        return UserStore(histories, None), known + new

    model = items.model
    vectors = np.empty((len(lists), users.vectors.shape[1]), np.float32)
    vectors[: len(known)] = users.vectors[numbers]
    moved = np.flatnonzero([len(visit.items) for visit in visits])
    if len(moved) and not model.learns_users:
        earlier = as_histories(items, [before[user] for user in moved])[0]
        later = histories if len(moved) == len(histories) else histories.take(moved)
        vectors[moved] = model.continued_vectors(vectors[moved], earlier, later)
    if new:
        newcomers = histories.take(np.arange(len(known), len(lists))) if known else histories
        vectors[len(known) :] = model.user_vectors(newcomers)
    return UserStore(histories, vectors), known + new


def as_histories(items: SavedItems, lists: Sequence[HistoryRows]) -> tuple[Histories, np.ndarray]:
    """Return a user for each list as prepared data would hold them, and the texts of their rows."""
    model = items.model
    rows = _joined(lists)
    owners = np.repeat(np.arange(len(lists)), [len(own.items) for own in lists])
    given_places = np.arange(len(owners))
    pairs = (owners << 32) + rows.items
    if (np.diff(np.sort(pairs)) == 0).any():
        rows, given_places = _deduplicated(rows, pairs, items.bundle.options["repeats"])
        owners = owners[given_places]
    # A model that reads the order takes rows without a time in the order that they were given in.
    places = given_places * np.isnan(rows.times) if model.predicts_next else None
    times = pa.array(rows.times, from_pandas=True)
    rows = rows.take(chronological(owners, times, pa.array(rows.items), places=places))
    tokens = None
    sentences = None
    if model.reads_text:
        tokens = Ragged.from_lengths(np.zeros(0, np.int32), np.zeros(len(owners), np.int64))
        if any(rows.texts):  # most histories have none, and starting the tokeniser costs more than the rest
            tokens = items.bundle.vocabulary.encode(pa.array(rows.texts, pa.large_string()))
    if model.reads_sentences:
        texts = pa.array(rows.texts, pa.large_string())
        sentences = sentences_for(items.bundle, texts, model.device).astype(np.float16)
    histories = Histories(
        numbers=np.zeros(len(lists), np.int32),
        items=Ragged.from_lengths(rows.items, np.bincount(owners, minlength=len(lists))),
        liked=rows.liked,
        splits=np.zeros(len(owners), np.int8),
        times=rows.times,
        ratings=rows.ratings,
        weights=rows.weights,
        events=rows.events,
        replaced=np.full(len(owners), NEVER, np.int8),
        tokens=tokens,
        sentences=sentences,
    )
    return histories, rows.texts


def _deduplicated(rows: HistoryRows, pairs: np.ndarray, rule: str) -> tuple[HistoryRows, np.ndarray]:
    """Return one row for each user and item, and the places that those rows had."""
    columns = {
        "split": np.zeros(len(pairs), np.int8),
        "verdict": rows.verdicts,
        "liked": rows.liked,
        "own_weight": rows.weights,
        "time": pa.array(rows.times, from_pandas=True),
        "rating": pa.array(rows.ratings, from_pandas=True),
        "event": rows.events,
        "tie": np.arange(len(pairs)),
    }
    settled = settle_repeats(pa.table(columns), pairs, rows.actions, rule)
    kept = np.flatnonzero(settled.replaced == NEVER)
    return rows._replace(weights=settled.weights).take(kept), kept


def _stored_rows(bundle: Bundle, users: Histories) -> list[HistoryRows]:
    """A saved model holds no review, so these rows have no text."""
    actions = actions_by_code(bundle.data["events"])[users.events]
    rows = HistoryRows(
        items=users.items.values,
        times=users.times,
        ratings=users.ratings,
        liked=users.liked,
        weights=users.weights,
        events=users.events,
        verdicts=is_verdict(~np.isnan(users.ratings), ~users.liked, actions),
        actions=actions,
        texts=np.full(len(actions), None),
    )
    offsets = users.items.offsets
    return [rows.take(slice(offsets[user], offsets[user + 1])) for user in range(len(users))]


def _dated(visit: HistoryRows, now: float | None) -> HistoryRows:
    """A row without a time follows the model's latest row, which is at `now`, and the visit's dated ones."""
    if now is None:
        return visit
    is_undated = np.isnan(visit.times)
    latest = visit.times[~is_undated].max(initial=now)
    return visit._replace(times=np.where(is_undated, latest + 1 + np.arange(len(is_undated)), visit.times))


def _joined(lists: Sequence[HistoryRows]) -> HistoryRows:
    return lists[0] if len(lists) == 1 else HistoryRows(*map(np.concatenate, zip(*lists, strict=True)))
