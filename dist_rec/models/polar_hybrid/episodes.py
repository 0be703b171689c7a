"""Training examples for an embedding: a query, perhaps with a support set, and candidates to choose from."""

from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.articles.lists import Lists
from dist_rec.data.articles.triples import Triples

MOST_SUPPORT = 3


class Episodes(NamedTuple):
    triples: Triples
    candidates: np.ndarray  # the better articles, the worse ones, then drawn ones
    masked: np.ndarray  # [queries, candidates]: neither the answer nor known to be worse than it
    support: Ragged
    support_weights: np.ndarray


def known_positives(lists: Lists) -> Ragged:
    return lists.articles.where(lists.labels > 0).union(lists.support.where(lists.support_labels > 0))


def support_pool(lists: Lists) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What support sets are drawn from: the number of each entry's list, its article and its label."""
    own = (lists.support.lengths == 0)[lists.articles.owners]
    owners = np.concatenate([lists.support.owners, lists.articles.owners[own]])
    values = np.concatenate([lists.support.values, lists.articles.values[own]])
    return owners, values, np.concatenate([lists.support_labels, lists.labels[own].clip(max=1)])


def draw_episodes(
    lists: Lists,
    triples: Triples,
    drawn: np.ndarray,
    share: float,
    dislike: float,
    articles: int,
    rng: np.random.Generator,
) -> Episodes:
    """`share` of the queries get up to three articles of their user's feedback, or else of their own list.

    Neither the query nor its answer is ever among them.
    """
    count = len(lists)
    candidates = np.concatenate([triples.better, triples.worse, drawn])
    masked = counts_matrix(known_positives(lists), articles)[:, candidates].toarray() > 0
    masked |= candidates == triples.queries[:, None]
    everyone = np.arange(count)
    masked[everyone, count + everyone] &= triples.worse_labels == 0  # a lower grade is a fair rival
    masked[everyone, everyone] = False

    owners, values, labels = support_pool(lists)
    eligible = np.flatnonzero((values != triples.queries[owners]) & (values != triples.better[owners]))
    eligible = eligible[np.lexsort((rng.random(len(eligible)), owners[eligible]))]
    shuffled = Ragged.from_lengths(eligible, np.bincount(owners[eligible], minlength=count))
    wanted = rng.integers(1, MOST_SUPPORT + 1, count) * (rng.random(count) < share)
    places = np.arange(len(eligible)) - shuffled.offsets[shuffled.owners]
    chosen = shuffled.where(places < wanted[shuffled.owners])
    episode = Lists(
        lists.queries,
        lists.articles,
        lists.labels,
        chosen.with_values(values[chosen.values]),
        labels[chosen.values],
    )
    return Episodes(triples, candidates, masked, episode.support, episode.support_weights(dislike))
