"""The one loop that scores an engine on held-out rows, for users' items and for related articles.

Training, `evaluate`, `compare`, the report and an update's checks all call it, so they score the lists that
users get.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.targets import Targets
from dist_rec.evaluation.articles import CORPUS, CUTOFFS, ndcgs, ranking_values, recalls
from dist_rec.evaluation.items import DEPTH, item_values
from dist_rec.evaluation.scope import Scope
from dist_rec.evaluation.tally import Values
from dist_rec.recommend.articles import ArticleEngine, queries_of
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.query import Query
from dist_rec.recommend.rules import NO_RULES, ListRules
from dist_rec.search.ranking import Ranking


class ScoredUsers(NamedTuple):
    """A block of users, their lists, and each one's metrics."""

    users: Histories
    wanted: Ragged
    hidden: Ragged  # the items that their lists must not hold
    ranking: Ranking
    values: Values


def score_users(engines: Iterable[Engine], split: str, targets: Targets) -> Iterator[ScoredUsers]:
    """Score each engine on its own block of users. One who wants nothing in `split` has NaN metrics."""
    for engine in engines:
        users = engine.users.stored
        wanted = targets.wanted(users, split)
        hidden = targets.hidden(users, split)
        ranking = engine.rank_users(np.arange(len(users)), DEPTH, hidden, ListRules(seen=targets.seen))
        if engine.items:
            # A saved model fills short lists with items that it cannot score, which its training never sees.
            is_scored = ranking.items.values < engine.items.scored_items
            ranking = Ranking(ranking.items.where(is_scored), ranking.scores[is_scored])
        yield ScoredUsers(users, wanted, hidden, ranking, item_values(ranking, wanted))


def score_queries(engine: Engine, queries: Sequence[Query], wanted: Ragged) -> Values:
    """Score the lists of any queries, such as those of unknown users, on rows that are in no split."""
    return item_values(engine.rank([query._replace(k=DEPTH) for query in queries]), wanted)


class ScoredLists(NamedTuple):
    """The lists that a block of queries get without support sets, and each one's metrics."""

    ranking: Ranking
    values: Values


def score_articles(
    engine: ArticleEngine, lists: Lists, scope: Scope, support: str | None, rules: ListRules = NO_RULES
) -> ScoredLists:
    """Score a block of judged lists in each way of the `scope`. A search's metrics are named `corpus_*`.

    `support` is `feedback` to use the lists' support sets, `divided` to take them out of the lists
    themselves, or None for neither.
    """
    values: Values = {}
    if scope.searches:
        ranking, found = _score_search(engine, lists, support, rules)
        values |= _prefixed(CORPUS, found)
    if scope.ranks_candidates:
        ranking, found = _score_candidates(engine, lists, support, replace(rules, dates=None))
        values |= found
    return ScoredLists(ranking, values)


def _score_search(engine: ArticleEngine, lists: Lists, support: str | None, rules: ListRules) -> ScoredLists:
    """Search the whole corpus for each list's positives."""

    def searched(lists: Lists) -> ScoredLists:
        # No list is asked to be longer than the pool, as that would deepen the search.
        ranking = engine.ranked_candidates(queries_of(lists, 1, rules))
        values = ranking_values(ranking, lists, searched=True)
        return ScoredLists(ranking, values | {"candidate_recall": recalls(ranking.items, lists)})

    plain = lists.with_support(False)
    ranking, values = searched(plain)
    nearest = engine.nearest(queries_of(plain, max(CUTOFFS), rules))
    values["embedding_ndcg@10"] = ndcgs(nearest, lists)[:, -1]
    if support == "feedback":
        values |= _prefixed("one_shot_", searched(lists.without_answers()).values)
    return ScoredLists(ranking, values)


def _score_candidates(
    engine: ArticleEngine, lists: Lists, support: str | None, rules: ListRules
) -> ScoredLists:
    """Rank each list's own articles."""
    longest = int(lists.articles.lengths.max(initial=1))
    ranking = engine.rank(queries_of(lists.with_support(False), longest, rules, listed=True))
    values = ranking_values(ranking, lists, searched=False)
    if support == "divided":
        lists = lists.divided()[0]
        is_left = lists.articles.contains(ranking.items.owners, ranking.items.values)
        remaining = Ranking.in_order(ranking.items.where(is_left))
        values |= _prefixed("no_support_", ranking_values(remaining, lists, searched=False))
    if support:
        lists = lists.without_answers()
        personal = engine.rank(queries_of(lists, max(CUTOFFS), rules, listed=True))
        values |= _prefixed("one_shot_", ranking_values(personal, lists, searched=False))
    return ScoredLists(ranking, values)


def _prefixed(prefix: str, values: Values) -> Values:
    return {prefix + name: column for name, column in values.items()}
