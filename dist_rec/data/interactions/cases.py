"""Cutting sessions into the cases that score each later event from those before it."""

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, one_chunk, spans
from dist_rec.data.interactions.histories import SPLITS, TRAIN, Histories
from dist_rec.data.interactions.repeats import settle_histories
from dist_rec.data.interactions.row_columns import NEVER

# Each case copies the rows before it, so without a limit a session would cost the square of its length.
MOST_CASES = 64


def next_events(users: Histories, is_answer: np.ndarray) -> Ragged:
    """Return, for each user, the first rows of the baskets that hold an answer and follow another basket.

    Of more than `MOST_CASES`, evenly spaced ones are kept.
    """
    starts = _basket_starts(users)
    is_chosen = np.zeros(len(starts), bool)
    is_chosen[starts[is_answer]] = True
    is_chosen[users.items.offsets[:-1][users.items.lengths > 0]] = False
    rows = users.items.places.where(is_chosen)
    places = np.arange(len(rows.values)) - rows.offsets[rows.owners]
    counts = rows.lengths[rows.owners]
    return rows.where((places + 1) * MOST_CASES // counts > places * MOST_CASES // counts)


def next_event_cases(
    table: pa.Table, is_answer: np.ndarray, split: str, actions: np.ndarray, repeats: str
) -> pa.Table:
    """Return a user for each of the `next_events`, who has that basket in `split` and no later row.

    The rows before it become training rows. Rows of one basket have no order, so they are held out together.
    """
    users = Histories.from_table(table)
    answers = next_events(users, is_answer)
    first_rows = users.items.offsets[answers.owners]
    ends = np.searchsorted(_basket_starts(users), answers.values, side="right")
    rows = Ragged.from_lengths(spans(first_rows, ends - first_rows), ends - first_rows)
    # Under a random split, an earlier row may belong to a later split.
    rows = rows.where(users.splits[rows.values] <= SPLITS[split])
    is_history = rows.values < answers.values[rows.owners]
    splits = np.where(is_history, TRAIN, SPLITS[split]).astype(np.int8)
    # A saved model's vector of a user, or its sum of their texts, has read the later rows too.
    names = [field.name for field in table.schema if not pa.types.is_fixed_size_list(field.type)]
    cases = _with_rows(table.select(names), rows, answers.owners)
    return _settled(with_values(cases, {"splits": splits}), actions, repeats)


def rows_where(table: pa.Table, keep: np.ndarray) -> pa.Table:
    """Return a block of the `users` table with some rows only. `keep` runs parallel to the rows."""
    return _with_rows(table, Ragged.from_arrow(table["items"]).places.where(keep), np.arange(len(table)))


def training_rows(table: pa.Table) -> pa.Table:
    """Return the users as they would be stored had they no held-out row."""
    users = Histories.from_table(table)
    replaced = np.where(users.replaced > TRAIN, NEVER, users.replaced)
    return rows_where(with_values(table, {"replaced": replaced}), users.splits == TRAIN)


def _with_rows(table: pa.Table, rows: Ragged, owners: np.ndarray) -> pa.Table:
    """Return the users `owners` of a block of the `users` table, each with the numbered rows only."""
    offsets = pa.array(rows.offsets, pa.int32())
    columns = {}
    for name in table.column_names:
        column = one_chunk(table[name])
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            columns[name] = pa.ListArray.from_arrays(offsets, column.flatten().take(rows.values))
        else:
            columns[name] = column.take(owners)
    return pa.table(columns)


def _basket_starts(users: Histories) -> np.ndarray:
    """Return, for each row, the number of the first row of its basket."""
    is_first = users.items.opens(users.baskets)
    return np.flatnonzero(is_first)[np.cumsum(is_first) - 1]


def _settled(cases: pa.Table, actions: np.ndarray, repeats: str) -> pa.Table:
    """Which row stands for an item depends on the later rows, so as stored it would give the answer away."""
    users = Histories.from_table(cases)
    if not len(users.liked):
        return cases
    settled = settle_histories(users, actions[users.events], repeats)
    return with_values(cases, {"replaced": settled.replaced, "weights": settled.weights})


def with_values(table: pa.Table, columns: dict[str, np.ndarray]) -> pa.Table:
    """Return a block of the `users` table with other values in some lists, given parallel to the rows."""
    items = Ragged.from_arrow(table["items"])
    for name, values in columns.items():
        column = items.with_values(values).to_arrow(table[name].type.value_type)
        table = table.set_column(table.column_names.index(name), name, column)
    return table
