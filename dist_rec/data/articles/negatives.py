"""Negatives for the held-out lists that have only positives. `prepare` draws them once, without torch."""

import numpy as np

from dist_rec.core.ragged import Ragged

TRIES_BY_POPULARITY = 4
TRIES = 24


class NegativeSampler:
    """Draws articles as often as they are positives, so popularity cannot tell the two apart."""

    def __init__(self, counts: np.ndarray) -> None:
        self.cumulative = np.cumsum(counts)

    def draw(
        self, owners: np.ndarray, queries: np.ndarray, listed: Ragged, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw for each of `owners` an article that is neither its query nor listed, if one turns up."""
        drawn = np.zeros(len(owners), np.int64)
        waiting = np.arange(len(owners))
        for attempt in range(TRIES):
            if attempt < TRIES_BY_POPULARITY:
                draws = rng.integers(self.cumulative[-1], size=len(waiting))
                drawn[waiting] = np.searchsorted(self.cumulative, draws, side="right")
            else:
                drawn[waiting] = rng.integers(len(self.cumulative), size=len(waiting))
            whose = owners[waiting]
            tried = drawn[waiting]
            waiting = waiting[(tried == queries[whose]) | listed.contains(whose, tried)]
            if not len(waiting):
                break
        return drawn
