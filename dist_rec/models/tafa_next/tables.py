"""The sparse tables from item to item that `tafa_next` counts from rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged, spans
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import Timeline
from dist_rec.kernels.pair_sums import APART
from dist_rec.models.tafa_next.count_table import Scaling, add_to_table, write_table
from dist_rec.models.tafa_next.counted_data import Change, CountedData, coarse
from dist_rec.models.tafa_next.row_log import Logged, RowLog
from dist_rec.models.tafa_next.rows import RowWeights
from dist_rec.models.tafa_next.sequence import seconds_before_last
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

KEPT = 200  # entries in an item's row of a table
_REACH = 10  # rows that a transition may span, or as many baskets as hold them on average
_DECAY = 0.8  # of its strength, for each basket
_TOGETHER = 0.5  # its strength within a basket
_BACKWARDS = 0.3  # its strength against the order
_NEXT_STEPS = np.array([0, 0, 0, 1, 0.2])  # a successor's strength, from two baskets before to two after
_PRIOR_ROWS = 3
_LARGEST_BASKET = 128  # rows. A larger one says little of any pair, and would cost its square
_STRETCH = 512  # items. For the same reasons, a history of twice as many co-occurs in stretches of so many
_DISLIKED = 0.5  # what a disliked row counts for: its user did try the item
_HALF_LIFE = 1 / 4  # of a row in the co-occurrences, as a share of all rows
_LEAST_FADED = 0.1

Masses = tuple[np.ndarray, np.ndarray | float]  # items, and what each adds to its total


def _following(users: Histories, timeline: Timeline, reach: int) -> tuple[Logged, Masses]:
    """Rows make pairs with those that are at most `reach` baskets away."""
    baskets = users.items.opens(users.baskets).cumsum()
    sizes = np.bincount(baskets)[baskets]
    weights = np.sqrt(RowWeights(timeline.limits.unit, _DISLIKED)(users) / sizes)
    rows = np.flatnonzero(sizes <= _LARGEST_BASKET)
    places = (baskets + APART * users.items.owners)[rows]
    columns = {
        "items": users.items.values[rows],
        "weights": weights[rows],
        "steps": np.diff(places, prepend=-APART).clip(max=APART),
        "gaps": np.diff(seconds_before_last(users)[rows], prepend=0),
    }
    pairs = places.searchsorted(places + reach, "right") - places.searchsorted(places - reach)
    return Logged(columns, pairs), (users.items.values, 1.0)


def _cooccurring(users: Histories, timeline: Timeline, fades: bool) -> tuple[Logged, Masses]:
    """A user's items make pairs. A long history counts less, and so does an old row."""
    weights = RowWeights(timeline.limits.unit, _DISLIKED)(users).astype(np.float64)
    if fades:
        faded = timeline.clock.faded(users.times, _HALF_LIFE).clip(min=_LEAST_FADED)
        weights *= np.where(np.isnan(users.times), 1, faded)
    _, firsts, pairs, repeats = np.unique(
        (users.items.owners << 32) + users.items.values,
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    merged = np.zeros(len(weights))
    merged[firsts] = np.bincount(pairs, weights) / np.sqrt(repeats)  # repeats add less and less
    items = users.items.where(merged > 0)
    weights = merged[merged > 0]
    counts = (items.lengths // _STRETCH).clip(min=1)
    starts = items.offsets[:-1].repeat(counts) + _STRETCH * spans(np.zeros_like(counts), counts)
    stretches = Ragged(items.values, np.append(starts, len(weights)))
    totals = coarse(np.bincount(stretches.owners, weights, len(stretches)).clip(min=1))
    return Logged.of_groups(stretches, weights / np.sqrt(totals)[stretches.owners]), (items.values, weights)


def _transition_strengths(data: CountedData) -> np.ndarray:
    later = _DECAY ** np.arange(max(1, round(_REACH / data.sizes.mean_basket)))
    return np.concatenate([_BACKWARDS * later[::-1], [(1 + _BACKWARDS) * _TOGETHER], later])


class _Kind(NamedTuple):
    strengths: Callable[[CountedData], np.ndarray]  # by the baskets between two rows, with 0 in the middle
    scales: Callable[[np.ndarray], np.ndarray]  # of the items' totals
    is_symmetric: bool = False


_KINDS = {
    # How often one item is soon followed by another in a user's rows, or shares its basket.
    "transitions": _Kind(_transition_strengths, lambda rows: rows.clip(min=1) ** -0.7),
    # About the chance that one item is the very next after another, or the one just before it.
    "successors": _Kind(lambda _: _NEXT_STEPS, lambda rows: 1 / (rows + _PRIOR_ROWS)),
    "predecessors": _Kind(lambda _: _NEXT_STEPS[::-1].copy(), lambda rows: 1 / (rows + _PRIOR_ROWS)),
    # The cosine of two items' users. Fading all rows by one factor would not change it.
    "cooccurrence": _Kind(lambda _: np.ones(1), lambda weights: weights.clip(min=1) ** -0.5, True),
}


def count_table(name: str, data: CountedData, timeline: Timeline, folder: Location) -> StoredArrays:
    strengths = _KINDS[name].strengths(data)
    blocks = ((None, users) for users in data.large_histories())
    log, scaling = _logged(name, blocks, data, timeline, len(strengths) // 2, np.zeros(0), folder)
    rows = log.pair_rows(strengths, scaling.of_columns, KEPT)
    return write_table(rows, scaling, data.world, folder / name, strengths=strengths)


def add_to_counts(
    name: str, earlier: Mapping[str, np.ndarray], change: Change, timeline: Timeline, folder: Location
) -> StoredArrays:
    """A pair that had been pruned starts again from 0, so the result is only near that of a full count."""
    data = change.after
    strengths = earlier["strengths"]
    blocks = change.signed_histories()
    log, scaling = _logged(name, blocks, data, timeline, len(strengths) // 2, earlier["totals"], folder)
    of_columns = scaling.of_columns
    rows = log.pair_rows(strengths, of_columns, data.sizes.items)
    return add_to_table(earlier, rows, scaling, of_columns, KEPT, data.world, folder / name)


def _logged(
    name: str,
    blocks: Iterable[tuple[int | None, Histories]],
    data: CountedData,
    timeline: Timeline,
    reach: int,
    earlier_totals: np.ndarray,
    folder: Location,
) -> tuple[RowLog, Scaling]:
    """Return the log of blocks that may have a sign, and the items' totals with theirs added."""
    kind = _KINDS[name]
    added = np.zeros(data.sizes.items)

    def logged() -> Iterator[Logged]:
        for sign, users in blocks:
            if kind.is_symmetric:
                block, (items, masses) = _cooccurring(users, timeline, data.spec.times)
            else:
                block, (items, masses) = _following(users, timeline, reach)
            np.add.at(added, items, (sign or 1) * masses)
            yield block.with_sign(sign)

    log = RowLog(logged(), len(added), data.world, folder / f"{name}_log")
    totals = data.total(added)
    totals[: len(earlier_totals)] += earlier_totals
    totals = totals.astype(np.float32)
    return log, Scaling(totals, kind.scales(totals), kind.is_symmetric)
