"""Scoring and ordering items that are given, without a search: those of `rank`, and those of `seen=only`."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.core.time_limit import check_time_limit
from dist_rec.data.interactions.targets import Targets
from dist_rec.models.item_scoring import HistoryModel
from dist_rec.recommend.filling import NewItems, Search, fill_lists
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.user_store import Asker, UserStore
from dist_rec.search.ranking import Ranking

_BLOCK_USERS = 256
_BLOCK_PAIRS = 2**17  # a second stage holds the features of a block's pairs at once
_SCORED, _UNSCORED, _DISLIKED = range(3)


def given_to(askers: Sequence[Asker], targets: Targets) -> tuple[Ragged, Ragged]:
    """Return the items that each asker's list is made of, and the items that its user dislikes.

    A query without candidates is one of `seen=only`. Candidates all stay, unless `seen` is `hide` or `only`.
    """
    given = []
    left_out = []
    for asker in askers:
        items = asker.query.candidates
        seen = "only" if items is None else asker.query.rules.seen
        if items is None:
            items = asker.own(lambda users: users.hits(targets))
        elif seen == "only":
            items = np.intersect1d(items, asker.own(lambda users: users.hits(targets)))
        given.append(items)
        left_out.append(asker.left_out(seen, targets) if seen in ("hide", "only") else asker.query.excluded)
    disliked = Ragged.from_arrays(
        [asker.own(lambda users: users.hidden("keep", targets)) for asker in askers]
    )
    return Ragged.from_arrays(given).without(Ragged.from_arrays(left_out)), disliked


def listed_scores(
    items: SavedItems, users: UserStore, rows: np.ndarray, listed: Ragged, popularity: float | None = None
) -> np.ndarray:
    """Return the model's score of each of the numbered users' listed items, parallel to `listed.values`."""
    scores = [np.zeros(0, np.float32)]
    blocks = listed.offsets[:-1] // _BLOCK_PAIRS + np.arange(len(rows)) // _BLOCK_USERS
    for block in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(blocks)) + 1):
        check_time_limit()
        if len((own := listed.take(block)).values):
            scores.append(_block_scores(items, users, rows[block], own, popularity))
    return np.concatenate(scores)


def _block_scores(
    items: SavedItems, users: UserStore, rows: np.ndarray, listed: Ragged, popularity: float | None
) -> np.ndarray:
    from dist_rec.kernels.top_k import part_products  # it loads Numba

    if not items.has_vectors:
        model = cast(HistoryModel, items.model)
        return model.listed_scores(users.read_by(model.reads_repeats, rows), listed)
    assert users.vectors is not None
    vectors = items.reweighted(users.vectors[rows], popularity)
    item_vectors = items.vectors
    if items.second_stage:
        histories = users.read_by(items.model.reads_repeats, rows)
        found = items.second_stage.rank(histories, vectors, item_vectors, listed, len(listed.values), None)
        return found.scores[found.items.find(listed.owners, listed.values)]
    whole = np.array([0, vectors.shape[1]])
    return part_products(vectors, item_vectors, listed.values.astype(np.int64), listed.offsets, whole)[:, 0]


def rank_given(
    items: SavedItems,
    users: UserStore | None,
    rows: np.ndarray,
    k: int,
    given: Ragged,
    disliked: Ragged,
    rules: ListRules,
    cohorts: Ragged | None = None,
) -> Ranking:
    """Return the first `k` of each user's `given` items that the rules allow.

    The items that the model scores come first, then those that it does not, then the `disliked`. Without
    `users`, the order is that of the list of an unknown user, who may have `cohorts`.
    """
    for mask in rules.allowed, items.listable:
        if mask is not None:
            given = given.where(mask[given.values])
    owners = given.owners
    is_scored = given.values < items.scored_items
    scores, *ties = (weights[given.values] for weights in items.popular_now)
    if users is not None:
        scores[is_scored] = listed_scores(items, users, rows, given.where(is_scored), rules.popularity)
        ties = []
    elif cohorts is not None:
        scores[is_scored] = items.by_profile.listed_scores(cohorts, given.where(is_scored))
        ties = []
    tiers = np.where(is_scored, _SCORED, _UNSCORED)
    tiers[disliked.contains(owners, given.values)] = _DISLIKED
    order = np.lexsort([given.values, *(-tie for tie in reversed(ties)), -scores, tiers, owners])
    scores = _capped_by_tier(scores, tiers, owners, len(given))
    ranking = Ranking(given.with_values(given.values[order]), scores[order])

    new_items = None
    if rules.new_share:
        is_new = items.is_new[ranking.items.values] & (tiers[order] != _DISLIKED)
        new_items = NewItems(_search_in(ranking.where(is_new)), lambda: items.is_new, rules.new_places(k))
    return fill_lists(
        _search_in(ranking), k, Ragged.empty(len(given)), len(items.ids), rules.quotas, new_items
    )


def _capped_by_tier(scores: np.ndarray, tiers: np.ndarray, owners: np.ndarray, lists: int) -> np.ndarray:
    """Return the scores with none above any of an earlier tier, so that they never rise along a list."""
    for tier in _UNSCORED, _DISLIKED:
        if (in_tier := tiers == tier).any():
            lowest = np.full(lists, np.inf, scores.dtype)
            np.minimum.at(lowest, owners[tiers < tier], scores[tiers < tier])
            scores = np.where(in_tier, np.minimum(scores, lowest[owners]), scores)
    return scores


def _search_in(ranking: Ranking) -> Search:
    def search(lists: np.ndarray, k: int, excluded: Ragged) -> Ranking:
        found = ranking.take(lists)
        found = found.where(~excluded.contains(found.items.owners, found.items.values))
        return found.where(found.ranks <= k)

    return search
