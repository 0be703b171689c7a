"""A block of users with everything they have, oldest first."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_rec.data.prepared import vector_matrix
from dist_rec.data.ragged import Ragged, one_chunk

HISTORY_COLUMNS = ["user", "user_id", "items", "liked", "splits"]
TRAIN, VALID, TEST = range(3)
SPLITS = {"train": TRAIN, "valid": VALID, "test": TEST}


def chronological(users: np.ndarray, times: pa.ChunkedArray, items: pa.ChunkedArray) -> np.ndarray:
    """The order of rows in their users' histories. A row without a time is oldest.

    Equal times go by a hash of the item alone, so that a new user with the same rows gets the same order.
    """
    mixed = items.to_numpy().astype(np.uint32) * np.uint32(0x9E3779B1)
    return np.lexsort((mixed, times.fill_null(-np.inf).to_numpy(), users))


@dataclass(frozen=True)
class Histories:
    """`liked`, `splits`, the lists of `tokens` and the rows of `sentences` run parallel to `items.values`."""

    numbers: np.ndarray
    items: Ragged
    liked: np.ndarray
    splits: np.ndarray
    tokens: Ragged | None = None
    sentences: np.ndarray | None = None

    @classmethod
    def from_table(cls, table: pa.Table) -> "Histories":
        with_text, with_sentences = (name in table.column_names for name in ("tokens", "sentences"))
        return cls(
            table["user"].to_numpy(),
            Ragged.from_arrow(table["items"]),
            Ragged.from_arrow(table["liked"]).values,
            Ragged.from_arrow(table["splits"]).values,
            Ragged.from_arrow(one_chunk(table["tokens"]).flatten()) if with_text else None,
            vector_matrix(one_chunk(table["sentences"]).flatten()) if with_sentences else None,
        )

    def __len__(self) -> int:
        return len(self.items)

    def where(self, keep: np.ndarray) -> "Histories":
        return self.rearranged(self.items.with_values(np.arange(len(keep))).where(keep))

    def rearranged(self, lists: Ragged) -> "Histories":
        """Users who have the numbered rows. One user may be made into several."""
        rows, numbers = lists.values, np.broadcast_to(self.numbers, len(lists)).copy()
        tokens = None if self.tokens is None else self.tokens.take(rows)
        sentences = None if self.sentences is None else self.sentences[rows]
        items = lists.with_values(self.items.values[rows])
        return Histories(numbers, items, self.liked[rows], self.splits[rows], tokens, sentences)

    def through(self, split: str) -> "Histories":
        """Only the rows of `split` and of the splits before it."""
        keep = self.splits <= SPLITS[split]
        return self if keep.all() else self.where(keep)

    @property
    def positives(self) -> Ragged:
        return self.items.where(self.liked)

    def before(self, split: str | None) -> Ragged:
        """The items, liked or not, of the splits before `split`; with None, all items."""
        return self.items if split is None else self.items.where(self.splits < SPLITS[split])

    def liked_in(self, split: str) -> Ragged:
        return self.items.where(self.liked & (self.splits == SPLITS[split]))

    def recent_reviews(self, count: int) -> Ragged:
        """For each user, the row numbers of their latest `count` reviews that have a known word."""
        assert self.tokens is not None
        rows = self.items.with_values(np.arange(len(self.liked)))
        return rows.where(self.tokens.lengths > 0).last(count)
