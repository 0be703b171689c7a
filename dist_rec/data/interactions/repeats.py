"""Which of a user's several rows of one item stands for them all, and with what weight."""

from typing import NamedTuple

import numpy as np

from dist_rec.data.interactions.event_names import Action
from dist_rec.data.interactions.events import is_verdict
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.row_columns import NEVER

# To take an item off one of these lists cancels the steps that led there, but is no verdict on the item.
_LISTS = {Action.SAVE: [Action.VIEW], Action.CART: [Action.VIEW, Action.SAVE]}
_REVERSIBLE = *_LISTS, Action.FOLLOW, Action.PURCHASE
_REMOVAL, _ORDINARY, _PURCHASE, _VERDICT = range(4)  # a row of a higher tier wins, whatever the weights
_ROUNDING = 1e-5  # quantities such as 0.1 kg do not add up exactly


class Settled(NamedTuple):
    replaced: np.ndarray  # the split from which a row no longer stands; its own split if it never does
    weights: np.ndarray  # of a row that stands, what it and its repeats add up to; of another, its own
    precedence: np.ndarray  # a row's place among those of its pair, the weakest first


class RivalRows(NamedTuple):
    """The columns are as in `Histories`, with NaN for a missing time or rating."""

    pairs: np.ndarray  # a number for each row's user and item
    splits: np.ndarray
    actions: np.ndarray
    verdicts: np.ndarray
    liked: np.ndarray
    weights: np.ndarray  # each row's own
    times: np.ndarray
    ratings: np.ndarray
    events: np.ndarray
    quantities: np.ndarray
    ties: np.ndarray  # of rows that are otherwise alike, the lowest stands


def settle_repeats(rows: RivalRows, rule: str) -> Settled:
    """Settle the rows of each pair under the `rule`, which is `repeats=`.

    Among a pair's rows that no later one cancels, the latest verdict stands, or else a purchase, or else the
    heaviest row. A return of fewer than the user has cancels nothing, and never stands.
    Each split is settled from the rows up to it, so a held-out row changes nothing that training reads.
    """
    pairs = rows.pairs
    splits = rows.splits
    actions = rows.actions
    liked = rows.liked
    weights = rows.weights
    quantities = rows.quantities
    times = np.fmax(rows.times, -np.finfo(float).max)
    undoes = np.zeros(len(pairs), bool)
    if not liked.all():
        undoes = ~liked & np.isnan(rows.ratings) & np.isin(actions, _REVERSIBLE)
    order = _weakest_first(rows, times, _tiers(rows, undoes))
    replaced = splits.astype(np.int8)
    totals = weights.astype(np.float32)
    for split in range(NEVER):
        if not (splits == split).any():
            replaced[replaced == split] += 1
            continue
        rivals = order[splits[order] <= split]
        starts = np.flatnonzero(np.append(True, np.diff(pairs[rivals]) != 0))
        lengths = np.diff(starts, append=len(rivals))
        last = starts + lengths - 1
        counts = np.ones(len(rivals), bool)
        held = None
        if undoes.any():
            is_partial, held = _partial_returns(rivals, pairs, actions, undoes, times, quantities)
            is_full = undoes[rivals] & ~is_partial
            own_actions = np.where(is_partial, Action.OTHER, actions[rivals])
            counts = ~_cancelled(own_actions, is_full, times[rivals], starts, lengths) & ~is_partial
            # A row stands for one run of splits, so one that has lost cannot come back.
            places = np.where(replaced[rivals] == split, np.arange(len(rivals)) + len(rivals) * counts, -1)
            last = np.maximum.reduceat(places, starts) % len(rivals)
            counts[last] = True
        winners = rivals[last]
        agreeing = np.where(
            counts & (liked[rivals] == np.repeat(liked[winners], lengths)), weights[rivals], 0
        )
        new = splits[winners] == split
        most: np.ndarray | float = np.inf
        if held is not None:  # where the weights are the quantities, a pair weighs no more than was kept
            is_count = (weights[rivals] == np.abs(quantities[rivals])) & liked[winners].repeat(lengths)
            kept = np.where(np.logical_and.reduceat(is_count, starts), np.fmax.reduceat(held, starts), np.nan)
            most = np.nan_to_num(kept, nan=np.inf)
        totals[winners[new]] = _added_up(agreeing.astype(np.float64), starts, rule, most)[new]
        replaced[winners] = split + 1
    precedence = np.empty(len(order), np.int32)
    precedence[order] = np.arange(len(order)) - np.searchsorted(pairs[order], pairs[order])
    return Settled(replaced, totals, precedence)


def settle_histories(users: Histories, actions: np.ndarray, rule: str) -> Settled:
    """Settle users' rows anew, after some were cut off or changed their split. `actions` has each row's."""
    rows = RivalRows(
        pairs=(users.items.owners << 32) + users.items.values,
        splits=users.splits,
        actions=actions,
        verdicts=is_verdict(~np.isnan(users.ratings), ~users.liked, actions),
        liked=users.liked,
        weights=users.own_weights,
        times=users.times,
        ratings=users.ratings,
        events=users.events,
        quantities=users.quantities,
        ties=np.arange(len(actions)),
    )
    return settle_repeats(rows, rule)


def _tiers(rows: RivalRows, undoes: np.ndarray) -> np.ndarray:
    tiers = np.where(rows.actions == Action.PURCHASE, _PURCHASE, _ORDINARY).astype(np.int8)
    tiers[rows.verdicts] = _VERDICT
    if undoes.any():
        tiers[undoes & np.isin(rows.actions, list(_LISTS))] = _REMOVAL
    return tiers


def _partial_returns(
    rows: np.ndarray,
    pairs: np.ndarray,
    actions: np.ndarray,
    undoes: np.ndarray,
    times: np.ndarray,
    quantities: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return which of the numbered `rows` take back some of a quantity and leave the rest, and what is left.

    What is left in the end stands at one row of each pair that has such a row, and NaN at the others.

    A row that takes back without a negative quantity takes all. What was bought before the log began is
    unknown, so no user has fewer than none.
    """
    is_partial = np.zeros(len(rows), bool)
    left = np.full(len(rows), np.nan)
    counted = rows[undoes[rows] & (quantities[rows] < 0)]
    if not len(counted):
        return is_partial, left
    places = np.flatnonzero(np.isin(pairs[rows], pairs[counted]))
    own = rows[places]
    places = places[np.lexsort([undoes[own], times[own], actions[own], pairs[own]])]
    columns = (column[rows[places]].tolist() for column in (pairs, actions, undoes, quantities))
    current = None
    first = None  # the place of the pair's first partial return
    held = 0.0
    for place, pair, action, takes_back, quantity in zip(places.tolist(), *columns, strict=True):
        if (pair, action) != current:
            current = pair, action
            first = None
            held = 0.0
        if not takes_back:
            held += max(quantity, 0)
        elif 0 < -quantity < held * (1 - _ROUNDING):
            held += quantity
            is_partial[place] = True
            first = place if first is None else first
        else:
            held = 0.0
        if first is not None:
            left[first] = held or np.nan
    return is_partial, left


def _cancelled(
    actions: np.ndarray, undoes: np.ndarray, times: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """A return cancels the purchases before it, and a purchase the returns before it; so for each action.

    Each pair's rows begin at one of `starts`. At equal times, the row that takes back is the later one.
    """

    def latest(chosen: np.ndarray) -> np.ndarray:
        return np.repeat(np.maximum.reduceat(np.where(chosen, times, -np.inf), starts), lengths)

    cancelled = np.zeros(len(actions), bool)
    for action in map(Action, np.unique(actions[undoes])):
        taken_back = undoes & (actions == action)
        done = ~undoes & (actions == action)
        earlier_steps = ~undoes & np.isin(actions, _LISTS.get(action, []))
        cancelled |= (done | earlier_steps) & (times <= latest(taken_back))
        cancelled |= taken_back & (times < latest(done))
    return cancelled


def _weakest_first(rows: RivalRows, times: np.ndarray, tiers: np.ndarray) -> np.ndarray:
    """No tie is left to the order of the rows, so the order of the files does not matter either."""
    ratings = np.fmax(rows.ratings, -np.inf)
    contested_weights = np.where(tiers == _VERDICT, 0, rows.weights)
    keys = (
        rows.pairs,
        tiers,
        contested_weights,
        times,
        ratings,
        rows.liked,
        rows.weights,
        rows.events,
        ~rows.ties,
    )
    return np.lexsort(keys[::-1])


def _added_up(weights: np.ndarray, starts: np.ndarray, rule: str, most: np.ndarray | float) -> np.ndarray:
    total = np.minimum(np.add.reduceat(weights, starts), most)
    if rule == "sum":
        return total
    heaviest = np.minimum(np.maximum.reduceat(weights, starts), most)
    if rule == "log":
        return heaviest * (1 + np.log(total / heaviest))
    return heaviest
