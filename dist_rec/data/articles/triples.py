"""Training examples for pair scorers: a query, a better article and a worse one."""

from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists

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


def draw_triples(
    lists: Lists, near: Ragged, near_share: float, sampler: NegativeSampler, rng: np.random.Generator
) -> Triples:
    """One triple for each list, all of which hold a positive.

    The worse article is one that the list labels lower. Failing that it is drawn: in `near_share` of
    the cases from `near`, the positives of the query's positives, and otherwise by popularity.
    """
    places = lists.articles.with_values(np.arange(len(lists.labels)))
    better = _one_of_each(places.where(lists.labels > 0), rng)
    lower = places.where(lists.labels < lists.labels[better][places.owners])

    worse = sampler.draw(np.arange(len(lists)), lists.queries, lists.articles, rng)
    close = np.flatnonzero((near.lengths > 0) & (rng.random(len(lists)) < near_share))
    worse[close] = _one_of_each(near.take(close), rng)
    worse_labels = np.zeros(len(lists), np.float32)
    judged = np.flatnonzero(lower.lengths)
    chosen = _one_of_each(lower.take(judged), rng)
    worse[judged], worse_labels[judged] = lists.articles.values[chosen], lists.labels[chosen]
    return Triples(lists.queries, lists.articles.values[better], worse, worse_labels)


def _one_of_each(lists: Ragged, rng: np.random.Generator) -> np.ndarray:
    return lists.values[lists.offsets[:-1] + rng.integers(lists.lengths)]
