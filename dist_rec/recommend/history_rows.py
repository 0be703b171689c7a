"""The rows that a request gives, weighed and encoded as `prepare` and training would a file's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.baskets import (
    NO_KEY,
    RowKeys,
    basket_times,
    chronological,
    holds_purchases,
    number_baskets,
)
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
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.repeats import Settled, settle_repeats
from dist_rec.data.interactions.row_columns import NEVER, NO_EVENT
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.newcomers import sentences_for
from dist_rec.recommend.user_store import Asker, UserStore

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
    quantities: np.ndarray
    basket_keys: np.ndarray
    session_keys: np.ndarray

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
    quantities: np.ndarray,
    basket_keys: np.ndarray,
    session_keys: np.ndarray,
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
    counts = np.where(np.isnan(quantities), 1.0, quantities)
    unnamed = Action.PURCHASE if holds_purchases(data["headers"]) or (counts < 0).any() else Action.OTHER
    actions = np.array([action_of(key, by_key[key]) if key else unnamed for key in keys], np.int8)
    positive_above = bundle.options["positive_above"]
    require_scale(ratings, data["highest_rating"], positive_above)
    meaning = row_meaning(of_events, of_rows, actions, ~np.isnan(ratings), ratings, positive_above, counts)
    counts = np.where(meaning.negative, -np.abs(quantities), quantities)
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
        quantities=np.where(np.abs(counts) > 0, counts, 1).astype(np.float32),
        basket_keys=basket_keys,
        session_keys=session_keys,
    )
    return rows.take((rows.weights != 0) & ~meaning.is_empty)


def encode_histories(items: SavedItems, askers: Sequence[Asker]) -> tuple[UserStore | None, list[int]]:
    """Return the users that these queries' histories make, and for each the number of its asker.

    A known user's history is their current visit, and follows their stored rows. A query with no user and
    no row makes none.
    """
    given = [asker.query.history for asker in askers]
    known = [number for number, asker in enumerate(askers) if asker.users is not None]
    new = [number for number, asker in enumerate(askers) if asker.users is None and len(given[number].items)]
    users = askers[known[0]].users if known else None
    rows = np.array([askers[number].row for number in known], np.int64)
    before = [] if users is None else _stored_rows(items, users, rows)
    visits = [_dated(given[n], stored, items.now) for n, stored in zip(known, before, strict=True)]
    if known and _reads_log(items):
        visits = [_continuing(stored, visit) for stored, visit in zip(before, visits, strict=True)]
    after = [_joined([stored, visit]) for stored, visit in zip(before, visits, strict=True)]
    if not (lists := after + [given[number] for number in new]):
        return None, []
    histories = as_histories(items, lists)[0]
    if not items.has_vectors:
        return UserStore(histories, None), known + new

    vectors = []
    if users is not None:
        later = histories.take(np.arange(len(known))) if new else histories
        is_moved = np.array([len(visit.items) > 0 for visit in visits])
        vectors.append(_after_visits(items, users, rows, is_moved, before, later))
    if new:
        items.model.require_encoder()
        newcomers = histories.take(np.arange(len(known), len(lists))) if known else histories
        vectors.append(items.encoder(newcomers, None))
    return UserStore(histories, np.concatenate(vectors)), known + new


def _after_visits(
    items: SavedItems,
    users: UserStore,
    rows: np.ndarray,
    is_moved: np.ndarray,
    before: Sequence[HistoryRows],
    after: Histories,
) -> np.ndarray:
    """Return the vectors of known users, of whom those that are marked have added a row."""
    saved = items.users
    if saved.vectors is None:
        numbers = users.stored.numbers[rows]
        vectors = items.encoder(after, None if saved.text_sums is None else saved.text_sums[numbers])
        if not is_moved.all():
            vectors[~is_moved] = cast(np.ndarray, users.vectors)[rows[~is_moved]]
        return vectors
    vectors = cast(np.ndarray, users.vectors)[rows]
    if len(moved := np.flatnonzero(is_moved)) and not items.model.learns_users:
        earlier = as_histories(items, [before[user] for user in moved.tolist()])[0]
        later = after if is_moved.all() else after.take(moved)
        vectors[moved] = items.model.continued_vectors(vectors[moved], earlier, later)
    return vectors


def as_histories(
    items: SavedItems, lists: Sequence[HistoryRows], as_log: bool = False
) -> tuple[Histories, np.ndarray]:
    """Return a user for each list as prepared data would hold them, and the texts of their rows.

    A model that does not read repeats gets one row for each item, unless the rows are wanted `as_log`.
    """
    model = items.model
    rows = _joined(lists)
    owners = np.repeat(np.arange(len(lists)), [len(own.items) for own in lists])
    settled = _settled(rows, owners, items.bundle.options["repeats"])
    keys = _row_keys(items, rows, owners)
    # A model that reads the order takes rows without a time in the order that they were given in.
    places = np.arange(len(owners)) * np.isnan(keys.times) if model.predicts_next else None
    order = chronological(keys, rows.items, settled.precedence, places)
    baskets, sessions = number_baskets(keys.take(order))
    if not (as_log or model.reads_repeats):
        stands = settled.replaced[order] == NEVER
        order, baskets, sessions = (column[stands] for column in (order, baskets, sessions))
    rows = rows.take(order)
    owners = owners[order]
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
        times=keys.times[order],
        ratings=rows.ratings,
        weights=settled.weights[order],
        events=rows.events,
        replaced=settled.replaced[order],
        own_weights=rows.weights,
        baskets=baskets,
        sessions=sessions,
        quantities=rows.quantities,
        tokens=tokens,
        sentences=sentences,
        cohorts=Ragged.empty(len(lists)),  # or they would be taken for the stored user 0
    )
    return histories, rows.texts


def _settled(rows: HistoryRows, owners: np.ndarray, rule: str) -> Settled:
    pairs = (owners << 32) + rows.items
    if not (np.diff(np.sort(pairs)) == 0).any():
        return Settled(np.full(len(pairs), NEVER, np.int8), rows.weights, np.zeros(len(pairs), np.int32))
    columns = {
        "split": np.zeros(len(pairs), np.int8),
        "verdict": rows.verdicts,
        "liked": rows.liked,
        "own_weight": rows.weights,
        "time": pa.array(rows.times, from_pandas=True),
        "rating": pa.array(rows.ratings, from_pandas=True),
        "event": rows.events,
        "quantity": rows.quantities,
        "tie": np.arange(len(pairs)),
    }
    return settle_repeats(pa.table(columns), pairs, rows.actions, rule)


def _row_keys(items: SavedItems, rows: HistoryRows, owners: np.ndarray) -> RowKeys:
    """A model that has met no baskets or sessions, and reads none, passes over their ids."""
    keys = RowKeys(owners, rows.times, rows.basket_keys, rows.session_keys)
    if not (keys.baskets.any() or keys.sessions.any()):
        return keys
    model = items.model
    if not (model.reads_repeats or items.bundle.data["headers"].keys() & {"basket_id", "session_id"}):
        return keys._replace(baskets=np.zeros_like(keys.baskets), sessions=np.zeros_like(keys.sessions))
    keys = keys._replace(times=basket_times(keys, rows.liked))
    is_undated = np.isnan(keys.times)
    if not (model.predicts_next and is_undated.any()):
        return keys
    # An undated basket comes where its first row was given, so that place becomes its key.
    places = np.arange(len(owners), dtype=np.uint64)
    baskets = np.stack([owners.astype(np.uint64), keys.baskets], axis=1)
    _, firsts, numbers = np.unique(baskets, axis=0, return_index=True, return_inverse=True)
    places = np.where(keys.baskets == NO_KEY, places, places[firsts][numbers.reshape(-1)])
    return keys._replace(baskets=np.where(is_undated, places + 1, keys.baskets))


def _reads_log(items: SavedItems) -> bool:
    """Whether a visit follows all of a user's stored rows. A return is set against all that they bought."""
    return items.model.reads_repeats or "quantity" in items.bundle.data["headers"]


def _stored_rows(items: SavedItems, store: UserStore, numbers: np.ndarray) -> list[HistoryRows]:
    """A saved model holds no review and no basket's id, so these rows have no text, and numbers as keys."""
    data = items.bundle.data
    reads_log = _reads_log(items)
    users = store.stored.take(numbers) if reads_log else store.whole_histories(numbers)
    actions = actions_by_code(data["events"], holds_purchases(data["headers"]))[users.events]
    no_keys = np.full(len(actions), NO_KEY, np.uint64)
    rows = HistoryRows(
        items=users.items.values,
        times=users.times,
        ratings=users.ratings,
        liked=users.liked,
        weights=users.own_weights if reads_log else users.weights,
        events=users.events,
        verdicts=is_verdict(~np.isnan(users.ratings), ~users.liked, actions),
        actions=actions,
        texts=np.full(len(actions), None),
        quantities=users.quantities,
        basket_keys=users.baskets.astype(np.uint64) + 1 if reads_log else no_keys,
        session_keys=users.sessions.astype(np.uint64) + 1 if reads_log else no_keys,
    )
    offsets = users.items.offsets
    return [rows.take(slice(offsets[user], offsets[user + 1])) for user in range(len(users))]


def _continuing(stored: HistoryRows, visit: HistoryRows) -> HistoryRows:
    """A client may send what an update has stored since. Such a row is dropped, and its basket goes on."""
    keys = RowKeys(np.zeros(len(visit.items), int), visit.times, visit.basket_keys, visit.session_keys)
    times = basket_times(keys, visit.liked)
    if not len(same_time := np.flatnonzero(np.isin(stored.times, times))):
        return visit
    stored = stored.take(same_time)
    known = set(_cells(stored))
    given = _cells(visit._replace(times=times))
    last = np.searchsorted(stored.times, times, "right") - 1
    goes_on = stored.times[last] == times
    return visit._replace(
        times=np.where(goes_on, times, visit.times),
        basket_keys=np.where(goes_on, stored.basket_keys[last], visit.basket_keys),
        session_keys=np.where(goes_on, stored.session_keys[last], visit.session_keys),
    ).take(np.array([row not in known for row in given]))


def _cells(rows: HistoryRows) -> Iterator[tuple[float, ...]]:
    columns = rows.times, rows.items, rows.events, rows.liked, rows.quantities, np.nan_to_num(rows.ratings)
    return zip(*columns, strict=True)


def _dated(visit: HistoryRows, stored: HistoryRows, now: float | None) -> HistoryRows:
    """A row without a time follows the end of the model's log, which is `now`, and all the user's rows."""
    if now is None:
        return visit
    is_undated = np.isnan(visit.times)
    latest = np.nanmax(np.concatenate([[now], stored.times[-1:], visit.times]))
    return visit._replace(times=np.where(is_undated, latest + 1 + np.arange(len(is_undated)), visit.times))


def _joined(lists: Sequence[HistoryRows]) -> HistoryRows:
    return lists[0] if len(lists) == 1 else HistoryRows(*map(np.concatenate, zip(*lists, strict=True)))
