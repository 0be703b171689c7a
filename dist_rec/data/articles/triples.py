"""Training examples for pair scorers: a query, a better article and a worse one."""

from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged

TRIES_BY_POPULARITY, TRIES = 4, 24


class Triples(NamedTuple):
    queries: np.ndarray
    better: np.ndarray
    worse: np.ndarray
    worse_labels: np.ndarray  # above 0 where graded labels put one positive below another


class NegativeSampler:
    """Draws articles as often as they are positives, so popularity cannot tell the two apart."""

    def __init__(self, counts: np.ndarray) -> None:
        self.cumulative = np.cumsum(counts)

    def by_popularity(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.searchsorted(self.cumulative, rng.integers(self.cumulative[-1], size=count), side="right")

    def draw(
        self, owners: np.ndarray, queries: np.ndarray, listed: Ragged, rng: np.random.Generator
    ) -> np.ndarray:
        """For each of `owners`, an article that is neither that list's query nor in it, if one turns up."""
        drawn, waiting = np.zeros(len(owners), np.int64), np.arange(len(owners))
        for attempt in range(TRIES):
            if attempt < TRIES_BY_POPULARITY:
                drawn[waiting] = self.by_popularity(len(waiting), rng)
            else:
                drawn[waiting] = rng.integers(len(self.cumulative), size=len(waiting))
            whose, tried = owners[waiting], drawn[waiting]
            waiting = waiting[(tried == queries[whose]) | listed.contains(whose, tried)]
            if not len(waiting):
                break
        return drawn
