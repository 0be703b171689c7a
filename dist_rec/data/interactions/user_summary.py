"""What takes a pass over all users to know. Blocks, ranks and updates each add their part."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import LONGEST_PAUSE, MOST_MISDATED


@dataclass
class UserSummary:
    fitted_rows: np.ndarray  # for each item, the users who have it among the rows that a model was fitted on
    fitted_positives: np.ndarray  # those of them who like it
    all_rows: np.ndarray  # one number
    # For each period that holds a user's last row: the earliest and the latest of those, and their number.
    last_times: np.ndarray

    @classmethod
    def empty(cls, items: int) -> "UserSummary":
        return cls(np.zeros(items, np.int32), np.zeros(items, np.int32), np.zeros(1, int), np.zeros((0, 3)))

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "UserSummary":
        return cls(*(arrays[field.name] for field in fields(cls)))

    def count(self, users: Histories, fitted_through: str, sign: int = 1) -> None:
        """Add these users, or with a `sign` of -1 take them away."""
        is_fitted = users.latest_per_item_mask(fitted_through)
        np.add.at(self.fitted_rows, users.items.values[is_fitted], np.int32(sign))
        np.add.at(self.fitted_positives, users.items.values[is_fitted & users.liked], np.int32(sign))
        self.all_rows += sign * len(is_fitted)
        times = users.items.with_values(users.times).last(1).values
        times = times[np.isfinite(times)]
        self._add_times(np.stack([times, times, np.full(len(times), sign)], axis=1))

    def add(self, other: "UserSummary") -> None:
        """`other` may know fewer items."""
        self.fitted_rows[: len(other.fitted_rows)] += other.fitted_rows
        self.fitted_positives[: len(other.fitted_positives)] += other.fitted_positives
        self.all_rows += other.all_rows
        self._add_times(other.last_times)

    def _add_times(self, added: np.ndarray) -> None:
        """No period is longer than a pause, so every pause lies between two of them."""
        earliest, latest, counts = np.concatenate([self.last_times, added]).T
        order = np.argsort(earliest)
        starts = np.unique(earliest[order] // LONGEST_PAUSE, return_index=True)[1]
        merged = np.maximum.reduceat(latest[order], starts), np.add.reduceat(counts[order], starts)
        self.last_times = np.stack([earliest[order][starts], *merged], axis=1)

    @property
    def end_of_log(self) -> float | None:
        """It is `recency.end_of_log` of the users' last times, or None if no row has a time."""
        earliest, latest, counts = self.last_times[self.last_times[:, 2] > 0].T
        if not len(counts):
            return None
        are_few_later = counts.sum() - counts.cumsum()[:-1] <= math.ceil(MOST_MISDATED * counts.sum())
        before_pauses = latest[:-1][are_few_later & (earliest[1:] - latest[:-1] > LONGEST_PAUSE)]
        return float(before_pauses.min(initial=latest[-1]))
