"""The index and the queries that `kernels/sessions.py` searches with, made from users' logs."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import ages_by_marks

if TYPE_CHECKING:
    from dist_rec.kernels.sessions import SessionIndex

LONGEST_SESSION = 200  # rows. A longer one is stored in pieces, so that a bot slows no search down
QUERY_BASKETS = 20  # the latest of a history; older ones would weigh next to nothing


def later_groups(lists: Ragged, groups: np.ndarray) -> np.ndarray:
    """Return, for each value, how many groups of its list follow its own."""
    numbers = lists.opens(groups).cumsum()
    return numbers[np.repeat(lists.offsets[1:], lists.lengths) - 1] - numbers


def recent_items(lists: Ragged, baskets: np.ndarray, decay: float, items: int) -> csr_array:
    """Return users x items: the rows of the latest baskets, each shrunk by `decay` for every later basket."""
    later = later_groups(lists, baskets)
    is_read = later < QUERY_BASKETS
    return counts_matrix(lists.where(is_read), items, decay ** later[is_read])


def session_index(
    blocks: Iterable[tuple[Histories, np.ndarray]],
    items: int,
    marks: np.ndarray,
    half_life: float,
    sample: int,
) -> "SessionIndex":
    """Index blocks of logs, each of which comes with its rows' weights. `marks` are a `Timeline`'s.

    Unless some session spans several baskets, the data does not tell visits apart, and a user is a session.
    """
    from dist_rec.kernels.sessions import SessionIndex

    columns = [
        (users.items.values, users.items.lengths, users.baskets, users.sessions, users.times, weights)
        for users, weights in blocks
    ]
    values, lengths, baskets, sessions, times, weights = map(np.concatenate, zip(*columns, strict=True))
    logs = Ragged.from_lengths(values, lengths)
    if np.array_equal(logs.opens(sessions), logs.opens(baskets)):
        sessions = np.zeros_like(sessions)
    rows = _pieces(logs.opens(sessions))
    ends = np.nan_to_num(times[rows.offsets[1:] - 1], nan=-np.inf)
    newest_first = np.argsort(-ends, kind="stable")
    rows = rows.take(newest_first)
    recency = 0.5 ** (ages_by_marks(marks, ends[newest_first]) / half_life)

    stored = rows.with_values(values[rows.values].astype(np.int32))
    by_item = counts_matrix(stored, items).T.tocsr()
    newest = Ragged(by_item.indices.astype(np.int32), by_item.indptr.astype(np.int64)).first(sample)
    return SessionIndex(
        offsets=stored.offsets,
        items=stored.values,
        baskets=baskets[rows.values].astype(np.int32),
        row_weights=weights[rows.values].astype(np.float32),
        session_weights=(recency / np.sqrt(stored.lengths)).astype(np.float32),
        item_offsets=newest.offsets,
        item_sessions=newest.values,
    )


def item_rarity(index: "SessionIndex", power: float) -> np.ndarray:
    """Return what each item weighs in a query. To share a rare one says more."""
    rows = np.bincount(index.items, minlength=len(index.item_offsets) - 1)
    return (np.log1p(len(index.items) / rows.clip(min=1)) ** power).astype(np.float32)


def _pieces(is_start: np.ndarray) -> Ragged:
    """Return the row numbers of each session, or of each piece of a long one."""
    rows = np.arange(len(is_start))
    places = rows - np.maximum.accumulate(np.where(is_start, rows, 0))
    return Ragged(rows, np.append(np.flatnonzero(places % LONGEST_SESSION == 0), len(rows)))
