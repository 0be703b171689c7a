"""Which of a user's several rows of one item stands for them all, and with what weight."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.data.row_columns import NEVER


class Settled(NamedTuple):
    replaced: np.ndarray  # the split from which a row no longer stands; its own split if it never does
    weights: np.ndarray  # of a row that stands, what it and its repeats add up to; of another, its own
    precedence: np.ndarray  # a row's place among those of its pair, the weakest first


def settle_repeats(rows: pa.Table, pairs: np.ndarray, rule: str) -> Settled:
    """`pairs` numbers each row's user and item, and `rule` is the `repeats` key.

    `rows` have `split`, `verdict`, `liked`, `own_weight`, `time`, `rating`, `event` and `tie`. A pair's
    latest verdict stands, or else its heaviest row. The contest is held again for each split among the rows
    up to that split, so a held-out row changes nothing that training reads.
    """
    splits, liked, weights = (rows[name].to_numpy() for name in ("split", "liked", "own_weight"))
    order = _weakest_first(rows, pairs)
    replaced, totals = splits.astype(np.int8), weights.astype(np.float32)
    for split in range(NEVER):
        if not len(rivals := order[splits[order] <= split]):
            continue
        starts = np.flatnonzero(np.append(True, np.diff(pairs[rivals]) != 0))
        lengths = np.diff(starts, append=len(rivals))
        winners = rivals[starts + lengths - 1]
        agreeing = np.where(liked[rivals] == np.repeat(liked[winners], lengths), weights[rivals], 0)
        new = splits[winners] == split
        totals[winners[new]] = _added_up(agreeing.astype(np.float64), starts, rule)[new]
        replaced[winners] = split + 1
    precedence = np.empty(len(order), np.int32)
    precedence[order] = np.arange(len(order)) - np.searchsorted(pairs[order], pairs[order])
    return Settled(replaced, totals, precedence)


def _weakest_first(rows: pa.Table, pairs: np.ndarray) -> np.ndarray:
    """No tie is left to the order of the rows, so the order of the files does not matter either."""
    verdict, liked, weights = (rows[name].to_numpy() for name in ("verdict", "liked", "own_weight"))
    times, ratings = (rows[name].fill_null(-np.inf).to_numpy() for name in ("time", "rating"))
    events, lowest_tie = rows["event"].fill_null(-1).to_numpy(), ~rows["tie"].to_numpy()
    keys = pairs, verdict, np.where(verdict, 0, weights), times, ratings, liked, weights, events, lowest_tie
    return np.lexsort(keys[::-1])


def _added_up(weights: np.ndarray, starts: np.ndarray, rule: str) -> np.ndarray:
    if rule == "sum":
        return np.add.reduceat(weights, starts)
    heaviest = np.maximum.reduceat(weights, starts)
    if rule == "log":
        return heaviest * (1 + np.log(np.add.reduceat(weights, starts) / heaviest))
    return heaviest
