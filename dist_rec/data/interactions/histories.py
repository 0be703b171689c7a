"""A block of users with everything they have, oldest first."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, offsets_of, one_chunk, spans
from dist_rec.data.interactions.row_columns import NEVER, ROW_COLUMNS, row_values
from dist_rec.data.prepared import vector_matrix

HISTORY_COLUMNS = ["user", "user_id", "items", "liked", "splits", *ROW_COLUMNS]
TRAIN, VALID, TEST = range(3)
SPLITS = {"train": TRAIN, "valid": VALID, "test": TEST}


@dataclass(frozen=True)
class Histories:
    """Every field from `liked` to `sentences` runs parallel to `items.values`.

    A stored user may have several rows of one item. `through` leaves the one that stands for them all.
    A basket may hold an item twice, so to count how often a user came back to it, count baskets.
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
    own_weights: np.ndarray  # float32: each row's alone, where `weights` merges a standing row's repeats
    baskets: np.ndarray  # int32, never falling within a user. A basket's rows have one time and no order
    sessions: np.ndarray  # likewise; each holds whole baskets
    quantities: np.ndarray  # float32; 1 if missing, and below 0 for a return that says how many
    tokens: Ragged | None = None
    sentences: np.ndarray | None = None
    cohorts: Ragged | None = None  # a list for each user, by a request's profile; None for stored users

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
            cohorts=None,
        )

    def __len__(self) -> int:
        return len(self.items)

    def where(self, keep: np.ndarray) -> "Histories":
        rows = self.items.places.where(keep)
        if self.tokens is None:
            return self.rearranged(rows)
        # A mask of the words costs a fifth of listing their places.
        lengths = self.tokens.lengths
        tokens = Ragged.from_lengths(self.tokens.values[keep.repeat(lengths)], lengths[rows.values])
        return replace(replace(self, tokens=None).rearranged(rows), tokens=tokens)

    def take(self, users: np.ndarray) -> "Histories":
        """Return the numbered users, at a cost that does not grow with the others. One user is a view."""
        starts = self.items.offsets[users]
        lengths = self.items.offsets[users + 1] - starts
        rows = slice(starts[0], starts[0] + lengths[0]) if len(users) == 1 else spans(starts, lengths)
        taken = self._with_rows(self.numbers[users], rows, offsets_of(lengths))
        return taken if self.cohorts is None else replace(taken, cohorts=self.cohorts.take(users))

    def rearranged(self, lists: Ragged) -> "Histories":
        """Users who have the numbered rows. One user may be made into several."""
        users = self._with_rows(np.broadcast_to(self.numbers, len(lists)).copy(), lists.values, lists.offsets)
        if self.cohorts is None or len(lists) == len(self):
            return users
        return replace(users, cohorts=Ragged.repeated(self.cohorts.values, len(lists)))

    def _with_rows(self, numbers: np.ndarray, rows: np.ndarray | slice, offsets: np.ndarray) -> "Histories":
        if isinstance(rows, slice) and self.tokens is not None:
            rows = np.arange(rows.start, rows.stop)
        return Histories(
            numbers=numbers,
            items=Ragged(self.items.values[rows], offsets),
            **{name: getattr(self, name)[rows] for name in ("liked", "splits", *ROW_COLUMNS)},
            tokens=None if self.tokens is None else self.tokens.take(np.asarray(rows)),
            sentences=None if self.sentences is None else self.sentences[rows],
            cohorts=self.cohorts,
        )

    def latest_per_item_mask(self, split: str) -> np.ndarray:
        """Return which rows `through` keeps."""
        stands = self.replaced > SPLITS[split]
        return stands if split == "test" else stands & (self.splits <= SPLITS[split])

    def through(self, split: str, repeats: bool = False) -> "Histories":
        """Only the rows of `split` and of the splits before it: one for each item, unless with `repeats`."""
        if repeats and split == "test":
            return self
        keep = self.splits <= SPLITS[split] if repeats else self.latest_per_item_mask(split)
        return self if np.count_nonzero(keep) == len(keep) else self.where(keep)  # `all` is slower on few

    @property
    def positives(self) -> Ragged:
        return self.items.where(self.liked)

    def before(self, split: str | None) -> Ragged:
        """The items, liked or not and each once, of the splits before `split`; with None, all items."""
        keep = self._standing_before(split)
        return self.items if keep.all() else self.items.where(keep)

    def disliked(self, split: str | None) -> Ragged:
        """Those of the items `before` the split whose standing row is a dislike or a full return."""
        return self.items.where(self._standing_before(split) & ~self.liked)

    def _standing_before(self, split: str | None) -> np.ndarray:
        end = NEVER if split is None else SPLITS[split]
        return (self.splits < end) & (self.replaced >= end)

    def recent_reviews(self, count: int) -> Ragged:
        """For each user, the row numbers of their latest `count` reviews that have a known word."""
        assert self.tokens is not None
        return self.items.places.where(self.tokens.lengths > 0).last(count)
