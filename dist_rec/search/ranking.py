"""Ranked lists, and what every back end of a search offers."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from dist_rec.core.ragged import Ragged

Mask = np.ndarray | None  # whether each item may be listed; None allows all


class Ranking(NamedTuple):
    """For each query its best items, best first. `scores` runs parallel to `items.values`."""

    items: Ragged
    scores: np.ndarray

    @property
    def ranks(self) -> np.ndarray:
        """Each entry's place in its list, from 1."""
        return np.arange(len(self.scores)) - self.items.offsets[self.items.owners] + 1

    @classmethod
    def in_order(cls, items: Ragged) -> "Ranking":
        """Lists that have an order and no scores."""
        return cls(items, np.zeros(len(items.values), np.float32))

    @classmethod
    def joined(cls, blocks: list["Ranking"]) -> "Ranking":
        items = Ragged.joined([block.items for block in blocks])
        return cls(items, np.concatenate([block.scores for block in blocks]))

    @classmethod
    def merged(cls, parts: list[tuple[np.ndarray, "Ranking"]]) -> "Ranking":
        """Each part has the lists of the numbered queries, in order. Together they cover all."""
        if len(parts) == 1:
            return parts[0][1]
        queries, lists = zip(*parts, strict=True)
        return cls.joined(list(lists)).take(np.argsort(np.concatenate(queries)))

    def where(self, keep: np.ndarray) -> "Ranking":
        """Return the same lists with only the entries marked in `keep`."""
        return Ranking(self.items.where(keep), self.scores[keep])

    def take(self, queries: np.ndarray) -> "Ranking":
        return Ranking(self.items.take(queries), self.items.with_values(self.scores).take(queries).values)


class Index(Protocol):
    def search(self, queries: Any, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        """Return each query's `k` best allowed items outside its `excluded` list, or all that are left.

        The mask and the exclusions may go on past the index's last item. No filter changes the index.
        """


def without_padding(items: np.ndarray, scores: np.ndarray) -> Ranking:
    real = items >= 0
    return Ranking(Ragged.from_lengths(items[real], real.sum(1)), scores[real])
