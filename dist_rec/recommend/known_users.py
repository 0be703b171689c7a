"""Blocks of a saved model's users. A vector that the model does not store is computed when it is needed."""

from functools import partial

import numpy as np
import pyarrow as pa

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import vector_matrix
from dist_rec.models.saved_users import TEXT_SUM, VECTOR
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.user_store import UserStore


def numbered_users(items: SavedItems, numbers: np.ndarray) -> UserStore:
    """Return the users whom the model numbers so. Nothing of any other user is read."""
    vectors = partial(_own_vectors, items) if items.has_vectors else None
    return UserStore(items.users.histories(numbers), vectors, items.last_split, items.scored)


def _own_vectors(items: SavedItems, users: UserStore) -> np.ndarray:
    saved = items.users
    if saved.vectors is not None:
        return saved.vectors.take(users.stored.numbers, 0)
    text_sums = None if saved.text_sums is None else saved.text_sums.take(users.stored.numbers, 0)
    return items.encoder(users.read(items.model.reads_repeats), text_sums)


def tabled_users(items: SavedItems, table: pa.Table) -> UserStore:
    """Return a block of the `users` table, whose rows need not be those that the model has stored.

    A saved model holds no review, so one who comes without texts or their sum is read as having none.
    """
    if not items.has_vectors or VECTOR in table.column_names:
        return UserStore.of(table, items.last_split, items.scored)
    users = Histories.from_table(table)
    text_sums = vector_matrix(table[TEXT_SUM]) if TEXT_SUM in table.column_names else None

    def vectors(store: UserStore) -> np.ndarray:
        return items.encoder(items.model.rows_read(users, items.last_split), text_sums)

    return UserStore(users, vectors, items.last_split, items.scored)
