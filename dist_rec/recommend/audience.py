"""The users who are most likely to want an item.

A model's scores order one user's items, and say nothing between users. So a pair's score here is the log of
the item's share of the user's list, plus the log of how active the user is.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.recency import ages_by_marks
from dist_rec.models.item_scoring import HistoryModel, ItemModel
from dist_rec.recommend.engine import Engine, by_vector
from dist_rec.recommend.given_items import listed_scores
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.ranking import Ranking
from dist_rec.search.selection import best_listed

BLOCK_USERS = 8192  # Python and `export` cut the users alike, since each block has shortlists of its own
_BLOCK_PAIRS = 2**22
_MOST_SHORTLISTED = 2**23  # pairs at once
_LIST_DEPTH = 100  # of the list that a share is taken of
_HALF_LIFE = 0.5  # a row counts half once this share of all rows is newer
_TIME_MARKS = 256
_LEAST = 1e-9  # of a share or an activity, so that its log is finite
_SHORTLIST = 5  # times k: the users of a block whom an item's vector proposes to a second stage


class Pairs(NamedTuple):
    """Each entry is an item, a user and their score."""

    items: np.ndarray  # places among the items that are asked about
    users: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, audiences: Ranking) -> "Pairs":
        return cls(audiences.items.owners, audiences.items.values, audiences.scores)


def best_users(blocks: Iterable[Pairs], items: int, k: int) -> Ranking:
    """Return each item's `k` best users. Of equal scores, the lower number wins."""
    best = Ranking.in_order(Ragged.empty(items))
    to_beat = np.full(items, -np.inf, np.float32)
    waiting: list[Pairs] = []
    for pairs in blocks:
        is_rival = pairs.scores >= to_beat[pairs.items]
        waiting.append(Pairs(*(column[is_rival] for column in pairs)))
        if sum(len(block.scores) for block in waiting) > items * k:
            best = _best_of([Pairs.of(best), *waiting], items, k)
            waiting = []
            is_full = best.items.lengths == k
            to_beat[is_full] = best.scores[best.items.offsets[1:][is_full] - 1]
    return _best_of([Pairs.of(best), *waiting], items, k)


def _best_of(blocks: list[Pairs], items: int, k: int) -> Ranking:
    pairs = Pairs(*map(np.concatenate, zip(*blocks, strict=True)))
    order = np.argsort(pairs.items)
    users = Ragged.from_lengths(pairs.users[order], np.bincount(pairs.items, minlength=items))
    return best_listed(users, pairs.scores[order], k)


class Audiences:
    """It scores a block of users at a time. Between blocks it keeps two numbers for each user."""

    def __init__(self, items: SavedItems) -> None:
        self.items = items
        self._scores_logits = cast(type[ItemModel], items.bundle.model_class).scores_logits
        # The log of the total of each user's default list: of the served model, and of its first stage alone.
        self._totals = np.zeros((2, items.users.rows), np.float32)
        self._has_total = np.zeros(self._totals.shape, bool)  # zeros take no memory until they are written
        # Users are in hash order, so the first are a random sample.
        sample = np.arange(min(BLOCK_USERS, items.users.rows))
        times = items.users.histories(sample).through(items.last_split, repeats=True).times
        times = np.sort(np.nan_to_num(times, nan=-np.inf))
        self._time_marks = times[np.arange(1, _TIME_MARKS + 1) * (len(times) - 1) // _TIME_MARKS]

    def pairs(
        self, engine: Engine, rows: np.ndarray, items: np.ndarray, k: int, rules: ListRules, excluded: Ragged
    ) -> Iterator[Pairs]:
        """Yield the pairs that `best_users` chooses from, of the engine's users in `rows` and the `items`.

        No user is paired with one of their `excluded` items. The users come as the model numbers them.
        """
        step = len(items)
        if self.items.second_stage:
            step = _MOST_SHORTLISTED // min(_SHORTLIST * k, BLOCK_USERS)
        for start in range(0, len(items), max(1, step)):
            for pairs in self._pairs(engine, rows, items[start : start + step], k, rules, excluded):
                yield pairs._replace(items=start + pairs.items)

    def _pairs(
        self, engine: Engine, rows: np.ndarray, items: np.ndarray, k: int, rules: ListRules, excluded: Ragged
    ) -> Iterator[Pairs]:
        users = engine.users
        places = np.full(len(self.items.ids), -1)
        places[items] = np.arange(len(items))

        def asked_about(lists: Ragged) -> Ragged:
            found = places[lists.values]
            return lists.with_values(found).where(found >= 0)

        # When a split is scored, a user whose rows all come later is not known yet.
        is_known = users.seen.lengths[rows] > 0
        rows = rows[is_known]
        barred = asked_about(engine.hidden(rules).take(rows).union(excluded.take(np.flatnonzero(is_known))))
        if engine.seen(rules) == "only":
            listed = asked_about(users.hits(self.items.bundle.targets).take(rows)).without(barred)
        elif self.items.second_stage:
            own = asked_about(users.seen.take(rows))
            shortlisted = self._shortlisted(engine, rows, items, _SHORTLIST * k, barred.union(own))
            listed = shortlisted.union(own.without(barred))
        else:
            for pairs in self._all_pairs(engine, rows, items, barred):
                yield pairs._replace(users=users.stored.numbers[rows[pairs.users]])
            return

        wanted = np.flatnonzero(listed.lengths)
        rows = rows[wanted]
        listed = listed.take(wanted)
        is_scored = items[listed.values] < self.items.scored_items
        scored = listed.with_values(items[listed.values]).where(is_scored)
        logs = np.full(len(is_scored), -np.inf, np.float32)
        logs[is_scored] = self._logs(listed_scores(self.items, users, rows, scored))
        totals = self._list_totals(engine, rows, first_stage=False)
        scores = _log_shares(logs, totals[listed.owners]) + self._log_activity(users, rows)[listed.owners]
        yield Pairs(listed.values, users.stored.numbers[rows][listed.owners], scores)

    def _shortlisted(
        self, engine: Engine, rows: np.ndarray, items: np.ndarray, count: int, barred: Ragged
    ) -> Ragged:
        """Return for each user the items among whose `count` best users the first stage puts them."""
        best = best_users(self._all_pairs(engine, rows, items, barred), len(items), count).items
        order = np.argsort(best.values)
        return Ragged.from_lengths(best.owners[order], np.bincount(best.values, minlength=len(rows)))

    def _all_pairs(
        self, engine: Engine, rows: np.ndarray, items: np.ndarray, barred: Ragged
    ) -> Iterator[Pairs]:
        """Yield every pair that is not `barred`, without a second stage. Users are places in `rows`."""
        saved = self.items
        users = engine.users
        totals = self._list_totals(engine, rows, first_stage=saved.second_stage is not None)
        activity = self._log_activity(users, rows)
        is_scored = items < saved.scored_items
        scored = items[is_scored]
        item_vectors = saved.reweighted(saved.vectors[scored]) if saved.has_vectors else np.zeros(0)
        step = max(1, _BLOCK_PAIRS // max(len(items), 1 if saved.has_vectors else saved.scored_items))
        for start in range(0, len(rows), step):
            block = np.arange(start, min(start + step, len(rows)))
            if users.vectors is not None:
                found = users.vectors[rows[block]] @ item_vectors.T
            else:
                model = cast(HistoryModel, saved.model)
                found = model.scores(users.read_by(model.reads_repeats, rows[block])).cpu().numpy()[:, scored]
            logs = np.full((len(block), len(items)), -np.inf, np.float32)
            logs[:, is_scored] = self._logs(found)
            scores = _log_shares(logs, totals[block, None]) + activity[block, None]
            is_eligible = np.ones(scores.shape, bool)
            left_out = barred.take(block)
            is_eligible[left_out.owners, left_out.values] = False
            places, columns = np.nonzero(is_eligible)
            yield Pairs(columns, start + places, scores[is_eligible])

    def _logs(self, scores: np.ndarray) -> np.ndarray:
        if self._scores_logits:
            return scores
        return np.log(scores, out=np.full_like(scores, -np.inf), where=scores > 0)

    def _list_totals(self, engine: Engine, rows: np.ndarray, first_stage: bool) -> np.ndarray:
        """Return the log of the sum that each user's shares are of. It costs a search, so it is kept."""
        users = engine.users
        kept = self._totals[int(first_stage)]
        is_kept = self._has_total[int(first_stage)]
        numbers = users.stored.numbers
        if len(new := rows[~is_kept[numbers[rows]]]):
            hidden = engine.hidden().take(new)
            if first_stage:
                search = by_vector(self.items.index(), self.items)
                lists = search(users, new, _LIST_DEPTH, hidden, self.items.listable)
            else:
                lists = engine.rank_users(new, _LIST_DEPTH, hidden)
            lists = lists.where(lists.items.values < self.items.scored_items)
            totals = np.full(len(new), -np.inf)
            np.logaddexp.at(totals, lists.items.owners, self._logs(lists.scores))
            # Of an empty total every share is 0.
            kept[numbers[new]] = np.where(np.isneginf(totals), np.inf, totals)
            is_kept[numbers[new]] = True
        return kept[numbers[rows]]

    def _log_activity(self, users: UserStore, rows: np.ndarray) -> np.ndarray:
        """Return the log of each user's count of liked rows, faded by age. An undated row is oldest."""
        logs = users.logs(rows)
        ages = ages_by_marks(self._time_marks, np.nan_to_num(logs.times, nan=-np.inf))
        counts = np.bincount(logs.items.owners, logs.liked * 0.5 ** (ages / _HALF_LIFE), len(rows))
        return np.log(counts.clip(min=_LEAST)).astype(np.float32)


def _log_shares(logs: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Users who give an item no share are left to be ordered by their activity."""
    return (logs - totals).clip(math.log(_LEAST), 0)
