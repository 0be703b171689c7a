"""The rows that a request gives, joined to a user's own and encoded as training would a file's."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.baskets import NO_KEY, RowKeys, basket_times, chronological, number_baskets
from dist_rec.data.interactions.events import is_verdict
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.repeats import RivalRows, Settled, settle_repeats
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.newcomers import sentences_for
from dist_rec.recommend.row_meanings import HistoryRows
from dist_rec.recommend.user_store import Asker, UserStore


def encode_histories(items: SavedItems, askers: Sequence[Asker]) -> tuple[UserStore | None, list[int]]:
    """Return the users that these queries' histories make, and for each the number of its asker.

    A known user's history is their current visit, and follows their stored rows. A query with no user and
    no row makes none.
    """
    given = [asker.query.history for asker in askers]
    known = [number for number, asker in enumerate(askers) if asker.users is not None]
    new = [number for number, asker in enumerate(askers) if asker.users is None and len(given[number].items)]
    if not (count := len(known) + len(new)):
        return None, []
    users = askers[known[0]].users if known else None
    rows = np.array([askers[number].row for number in known], np.int64)
    parts = []
    if users is not None:
        before = _stored_rows(items, users, rows)
        visits = _dated(_numbered([given[number] for number in known]), before, len(known), items.now)
        if _reads_log(items):
            visits = _continuing(before, visits)
        parts += [before, visits]
    if new:
        parts.append(_numbered([given[number] for number in new], first=len(known)))
    histories = as_histories(items, _joined(parts), count)[0]
    if not items.has_vectors:
        return UserStore(histories, None), known + new

    vectors = []
    if users is not None:
        later = histories.take(np.arange(len(known))) if new else histories
        is_moved = np.bincount(visits.owners, minlength=len(known)) > 0
        vectors.append(_after_visits(items, users, rows, is_moved, before, later))
    if new:
        items.model.require_encoder()
        newcomers = histories.take(np.arange(len(known), count)) if known else histories
        vectors.append(items.encoder(newcomers, None))
    return UserStore(histories, np.concatenate(vectors)), known + new


def _after_visits(
    items: SavedItems,
    users: UserStore,
    rows: np.ndarray,
    is_moved: np.ndarray,
    before: HistoryRows,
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
        earlier = as_histories(items, before, len(rows))[0]
        if not is_moved.all():
            earlier = earlier.take(moved)
            after = after.take(moved)
        vectors[moved] = items.model.continued_vectors(vectors[moved], earlier, after)
    return vectors


def as_histories(
    items: SavedItems, rows: HistoryRows, users: int = 1, as_log: bool = False
) -> tuple[Histories, np.ndarray]:
    """Return the rows' owners as prepared data would hold them, and the texts of their rows.

    A model that does not read repeats gets one row for each item, unless the rows are wanted `as_log`.
    """
    model = items.model
    settled = _settled(rows, items.bundle.options["repeats"])
    keys = _row_keys(items, rows)
    # A model that reads the order takes rows without a time in the order that they were given in.
    places = np.arange(len(rows.items)) * np.isnan(keys.times) if model.predicts_next else None
    order = chronological(keys, rows.items, settled.precedence, places)
    baskets, sessions = number_baskets(keys.take(order))
    if not (as_log or model.reads_repeats):
        stands = settled.replaced[order] == NEVER
        order, baskets, sessions = (column[stands] for column in (order, baskets, sessions))
    rows = rows.take(order)
    tokens = None
    sentences = None
    if model.reads_text:
        tokens = Ragged(np.zeros(0, np.int32), np.zeros(len(order) + 1, np.int64))
        if any(rows.texts):  # most histories have none, and starting the tokeniser costs more than the rest
            tokens = items.bundle.vocabulary.encode(pa.array(rows.texts, pa.large_string()))
    if model.reads_sentences:
        texts = pa.array(rows.texts, pa.large_string())
        sentences = sentences_for(items.bundle, texts, model.device).astype(np.float16)
    histories = Histories(
        numbers=np.zeros(users, np.int32),
        items=Ragged(rows.items, rows.owners.searchsorted(np.arange(users + 1))),
        liked=rows.liked,
        splits=np.zeros(len(order), np.int8),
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
        cohorts=Ragged.empty(users),  # or they would be taken for the stored user 0
    )
    return histories, rows.texts


def _settled(rows: HistoryRows, rule: str) -> Settled:
    """Only the rows that share their item with another of their user's have anything to settle."""
    pairs = (rows.owners << 32) + rows.items
    settled = Settled(
        np.full(len(pairs), NEVER, np.int8), rows.weights.copy(), np.zeros(len(pairs), np.int32)
    )
    order = pairs.argsort(kind="stable")
    in_order = pairs[order]
    is_repeat = in_order[1:] == in_order[:-1]
    if np.count_nonzero(is_repeat):
        shared = order[np.append(is_repeat, False) | np.append(False, is_repeat)]
        own = rows.take(shared)
        rivals = RivalRows(
            pairs=pairs[shared],
            splits=np.zeros(len(shared), np.int8),
            actions=own.actions,
            verdicts=own.verdicts,
            liked=own.liked,
            weights=own.weights,
            times=own.times,
            ratings=own.ratings,
            events=own.events,
            quantities=own.quantities,
            ties=shared,
        )
        for column, values in zip(settled, settle_repeats(rivals, rule), strict=True):
            column[shared] = values
    return settled


def _row_keys(items: SavedItems, rows: HistoryRows) -> RowKeys:
    """A model that has met no baskets or sessions, and reads none, passes over their ids."""
    owners = rows.owners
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


def _stored_rows(items: SavedItems, store: UserStore, numbers: np.ndarray) -> HistoryRows:
    """A saved model holds no review and no basket's id, so these rows have no text, and numbers as keys."""
    reads_log = _reads_log(items)
    users = store.stored.take(numbers) if reads_log else store.whole_histories(numbers)
    actions = np.array(items.bundle.targets.actions, np.int8)[users.events]
    no_keys = np.full(len(actions), NO_KEY, np.uint64)
    return HistoryRows(
        owners=users.items.owners,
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


def _continuing(stored: HistoryRows, visits: HistoryRows) -> HistoryRows:
    """A client may send what an update has stored since. Such a row is dropped, and its basket goes on."""
    keys = RowKeys(visits.owners, visits.times, visits.basket_keys, visits.session_keys)
    times = basket_times(keys, visits.liked)
    if not len(same_time := np.flatnonzero(np.isin(stored.times, times))):
        return visits
    stored = stored.take(same_time)
    known = list(_cells(stored))
    given = list(_cells(visits._replace(times=times)))
    last_of_time = {cells[:2]: row for row, cells in enumerate(known)}
    last = np.array([last_of_time.get(cells[:2], -1) for cells in given])
    stored_cells = set(known)
    return visits._replace(
        times=np.where(last >= 0, times, visits.times),
        basket_keys=np.where(last >= 0, stored.basket_keys[last], visits.basket_keys),
        session_keys=np.where(last >= 0, stored.session_keys[last], visits.session_keys),
    ).take(np.array([cells not in stored_cells for cells in given]))


def _cells(rows: HistoryRows) -> Iterator[tuple[float, ...]]:
    """Each row begins with its owner and its time."""
    ratings = np.nan_to_num(rows.ratings)
    columns = rows.owners, rows.times, rows.items, rows.events, rows.liked, rows.quantities, ratings
    return zip(*(column.tolist() for column in columns), strict=True)


def _dated(visits: HistoryRows, stored: HistoryRows, users: int, now: float | None) -> HistoryRows:
    """A row without a time follows the end of the model's log, which is `now`, and all the user's rows."""
    is_undated = np.isnan(visits.times)
    if now is None or not np.count_nonzero(is_undated):
        return visits
    latest = np.full(users, now, float)
    for rows in stored, visits:
        np.fmax.at(latest, rows.owners, rows.times)
    owners = visits.owners
    places = np.arange(len(owners)) - owners.searchsorted(owners)
    return visits._replace(times=np.where(is_undated, latest[owners] + 1 + places, visits.times))


def _numbered(lists: Sequence[HistoryRows], first: int = 0) -> HistoryRows:
    """Join single histories, whose owners are numbered from `first`."""
    owners = np.arange(first, first + len(lists)).repeat([len(rows.items) for rows in lists])
    return _joined(lists)._replace(owners=owners)


def _joined(parts: Sequence[HistoryRows]) -> HistoryRows:
    return parts[0] if len(parts) == 1 else HistoryRows._make(map(np.concatenate, zip(*parts, strict=True)))
