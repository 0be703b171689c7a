"""A block of users with everything they have, oldest first."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.row_columns import NEVER, ROW_COLUMNS, row_values
from dist_rec.data.prepared import vector_matrix

HISTORY_COLUMNS = ["user", "user_id", "items", "liked", "splits", *ROW_COLUMNS]
TRAIN, VALID, TEST = range(3)
SPLITS = {"train": TRAIN, "valid": VALID, "test": TEST}


def chronological(
    users: np.ndarray,
    times: pa.ChunkedArray,
    items: pa.ChunkedArray,
    precedence: np.ndarray | None = None,
    places: np.ndarray | None = None,
) -> np.ndarray:
    """The order of rows in their users' histories. A row without a time is oldest.

    Equal times go by their `places`, if given, and then by a hash of the item alone, so that a new user with
    the same rows gets the same order. Repeats of one item and time go by their `precedence`.
    """
    mixed = items.to_numpy().astype(np.uint32) * np.uint32(0x9E3779B1)
    keys = [users, times.fill_null(-np.inf).to_numpy(), places, mixed, precedence]
    return np.lexsort([key for key in reversed(keys) if key is not None])


@dataclass(frozen=True)
class Histories:
    """Every field after `items` runs parallel to `items.values`.

    A stored user may have several rows of one item. `through` leaves the one that stands for them all.
    """

    numbers: np.ndarray
    items: Ragged
    liked: np.ndarray  # the verdict
    splits: np.ndarray
    times: np.ndarray  # float64 seconds since 1970; NaN if missing
    ratings: np.ndarray  # float32; NaN if missing
    weights: np.ndarray  # float32: how much the row says, for or against. Above 0, and 1 by default
    events: np.ndarray  # int16 places in the manifest's `events`; `NO_EVENT` if missing
    replaced: np.ndarray  # the split from which another row of the item stands for this one; else `NEVER`
    tokens: Ragged | None = None
    sentences: np.ndarray | None = None

    @classmethod
    def from_table(cls, table: pa.Table) -> "Histories":
        with_text, with_sentences = (name in table.column_names for name in ("tokens", "sentences"))
        return cls(
            numbers=table["user"].to_numpy(),
            items=Ragged.from_arrow(table["items"]),
            liked=one_chunk(table["liked"]).flatten().to_numpy(zero_copy_only=False),
            splits=one_chunk(table["splits"]).flatten().to_numpy(),
            **{name: row_values(table, name) for name in ROW_COLUMNS},
            tokens=Ragged.from_arrow(one_chunk(table["tokens"]).flatten()) if with_text else None,
            sentences=vector_matrix(one_chunk(table["sentences"]).flatten()) if with_sentences else None,
        )

    def __len__(self) -> int:
        return len(self.items)

    def where(self, keep: np.ndarray) -> "Histories":
        return self.rearranged(self.items.places.where(keep))

    def take(self, users: np.ndarray) -> "Histories":
        return replace(self, numbers=self.numbers[users]).rearranged(self.items.places.take(users))

    def rearranged(self, lists: Ragged) -> "Histories":
        """Users who have the numbered rows. One user may be made into several."""
        rows = lists.values
        return Histories(
            numbers=np.broadcast_to(self.numbers, len(lists)).copy(),
            items=lists.with_values(self.items.values[rows]),
            **{name: getattr(self, name)[rows] for name in ("liked", "splits", *ROW_COLUMNS)},
            tokens=None if self.tokens is None else self.tokens.take(rows),
            sentences=None if self.sentences is None else self.sentences[rows],
        )

    def latest_per_item_mask(self, split: str) -> np.ndarray:
        """Return which rows `through` keeps."""
        return (self.splits <= SPLITS[split]) & (self.replaced > SPLITS[split])

    def through(self, split: str, repeats: bool = False) -> "Histories":
        """Only the rows of `split` and of the splits before it: one for each item, unless with `repeats`."""
        keep = self.splits <= SPLITS[split] if repeats else self.latest_per_item_mask(split)
        return self if keep.all() else self.where(keep)

    @property
    def positives(self) -> Ragged:
        return self.items.where(self.liked)

    def before(self, split: str | None) -> Ragged:
        """The items, liked or not and each once, of the splits before `split`; with None, all items."""
        end = NEVER if split is None else SPLITS[split]
        keep = (self.splits < end) & (self.replaced >= end)
        return self.items if keep.all() else self.items.where(keep)

    def liked_in(self, split: str) -> Ragged:
        """The items that a user likes in `split`, and had no row of before it."""
        code = SPLITS[split]
        liked = self.items.where(self.liked & (self.splits == code) & (self.replaced > code))
        if (overturned := (self.splits < code) & (self.replaced == code)).any():
            return liked.where(~self.items.where(overturned).contains(liked.owners, liked.values))
        return liked

    def recent_reviews(self, count: int) -> Ragged:
        """For each user, the row numbers of their latest `count` reviews that have a known word."""
        assert self.tokens is not None
        return self.items.places.where(self.tokens.lengths > 0).last(count)
