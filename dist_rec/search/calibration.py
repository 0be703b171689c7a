"""How long a shortlist must be for the lists that are made from it to reach a recall."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.parallel.world import World

EXACT = 0  # as the length of a shortlist: every item is scored
BEST_TARGET = 0.995  # that a stored index is measured up to
_GROWTH = 1.6
_ITEMS_PER_PLACE = 16  # scoring a longer shortlist costs more than an exact search of many queries
_TOP = 10  # places that must reach the target by themselves too


def longest_shortlist(items: int) -> int:
    return items // _ITEMS_PER_PLACE


class Calibration(NamedTuple):
    """Half of a sample of queries chooses a length, and the other half gives its recall."""

    table: np.ndarray  # for each length: itself, a lower bound of the first half's recall, and the second's

    def chosen(self, target: float) -> tuple[int, float]:
        """Return the shortest length that reaches the target, and its recall."""
        for length, bound, recall in self.table.tolist():
            if min(bound, recall) >= target:
                return int(length), recall
        return EXACT, 1.0

    @classmethod
    def measured(
        cls, lists: Callable[[int], Ragged], depth: int, items: int, target: float, world: World
    ) -> "Calibration":
        """Every rank calls this. `lists` gives the lists of its share of the sample, from such shortlists.

        `depth` is the number of items that a list takes from its shortlist.
        """
        exact = lists(EXACT)
        table = cls(np.zeros((0, 3)))
        length = 2 * depth
        while length <= longest_shortlist(items) and table.chosen(target)[0] == EXACT:
            found = lists(length)
            own = np.stack([_recalls(found.first(_TOP), exact.first(_TOP)), _recalls(found, exact)], axis=1)
            recalls = np.concatenate(world.gather(own))
            if len(recalls) < 2:
                break
            choosing = recalls[::2]
            bounds = choosing.mean(0) - 2 * choosing.std(0) / len(choosing) ** 0.5
            table = cls(np.vstack([table.table, [length, bounds.min(), recalls[1::2, 1].mean()]]))
            length = round(length * _GROWTH)
        return table


def _recalls(found: Ragged, exact: Ragged) -> np.ndarray:
    hits = exact.where(found.contains(exact.owners, exact.values)).lengths
    return np.where(exact.lengths > 0, hits / exact.lengths.clip(min=1), 1)
