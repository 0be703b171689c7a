"""The re-ranker's features of an item, which are the same for every user.

Time changes those of every item. So only raw sums are stored, and an item's features are derived from them
when it is first a candidate.
"""

from collections.abc import Mapping

import numpy as np

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import Timeline
from dist_rec.kernels.item_features import (
    FADED,
    LATELY,
    OLDEST,
    ONE,
    ROWS,
    SHARED,
    SUMS,
    ItemCounts,
    derive_features,
)
from dist_rec.models.tafa_next.attributes import NO_ATTRIBUTES, Attributes, in_blocks
from dist_rec.models.tafa_next.count_table import NO_TABLE, CountTable, rows_or
from dist_rec.models.tafa_next.counted_data import Change, CountedData, Parts, coarse
from dist_rec.models.tafa_next.feature_spec import FeatureConstants, FeatureSpec
from dist_rec.models.tafa_next.rows import RatingScale
from dist_rec.models.tafa_next.seasons import season_weights
from dist_rec.storage.array_changes import Changes

# As shares of the rows: two of likes among short histories, one of rows, and three of likes.
_HALF_LIVES = 1 / 16, 1 / 4, 1 / 64, 1 / 4, 1 / 16, 1 / 64
_LATELY_HALF_LIFE = 1 / 16
_TREND = OLDEST - 1  # the column with the very latest likes
_NO_AGE = -(2.0**20)  # of an item without rows


class ItemFeatures:
    """Threads may share it."""

    def __init__(self, parts: Parts, spec: FeatureSpec) -> None:
        items = parts["items"]
        count = len(items["is_cold"])
        self.graph = CountTable(parts["cooccurrence"]) if "cooccurrence" in spec.tables else None
        self.width = spec.item_width
        # Pages that are never written take no memory.
        self.known = np.zeros((count, self.width + 2 * (self.graph is not None)), np.float32)
        self.is_known = np.zeros(count, bool)
        self._ready = items.get("features")  # in place of the sums, if those were not kept
        if self._ready is None:
            self._counts = _item_counts(parts, spec)

    def learn(self, items: np.ndarray) -> None:
        """Fill the items' rows of `known`."""
        items = np.unique(items).astype(np.int64)
        self.known[items] = self.derived(items)
        self.is_known[items] = True

    def derived(self, items: np.ndarray) -> np.ndarray:
        """Return the items' `width` features, followed by their degrees if there are co-occurrences."""
        features = np.empty((len(items), self.known.shape[1]), np.float32)
        if self._ready is None:
            derive_features(self._counts, items, features)
        else:
            features[:, : self.width] = self._ready[items]
        if self.graph is not None:
            features[:, self.width :] = self.graph.degrees(items)
        return features


def _item_counts(parts: Parts, spec: FeatureSpec) -> ItemCounts:
    items = parts["items"]
    timeline = Timeline.stored_in(items)
    clock = timeline.clock
    # A full count's half-lives would have grown with the rows, and its sums with them.
    growth = 1 + clock.elapsed
    factors = np.ones(SUMS)
    factors[FADED:OLDEST] = [growth * clock.fading(half_life) for half_life in _HALF_LIVES]
    factors[LATELY] = growth * clock.fading(_LATELY_HALF_LIFE) if spec.times else 1
    attributes = parts.get("attributes", NO_ATTRIBUTES)
    seasons = parts.get("seasons", NO_TABLE)
    return ItemCounts(
        sums=items["sums"],
        factors=factors,
        totals=items["totals"],
        elapsed=clock.elapsed,
        has_ratings=spec.ratings,
        has_times=spec.times,
        bounds=attributes["bounds"],
        attributes=attributes["cells"],
        attribute_sums=items["attribute_sums"],
        season_spans=seasons["spans"],
        season_cells=seasons["cells"],
        season_weights=season_weights(seasons, timeline) if spec.times else np.zeros((0, 3)),
    )


def _row_sums(
    users: Histories, timeline: Timeline, scale: RatingScale | None, times: bool
) -> list[np.ndarray]:
    """Return what each row adds to each of its item's sums."""
    likes = timeline.limits.likes(users)
    ones = np.ones(len(likes))
    user_rows = coarse(users.items.lengths)[users.items.owners]
    ages = timeline.clock.ages(users.times)
    faded = {half_life: np.exp2(ages / -half_life) for half_life in set(_HALF_LIVES)}
    by_root = likes / np.sqrt(user_rows)
    weights = by_root, by_root, ones, likes, likes, likes
    return [
        likes,
        ones,
        likes * faded[_LATELY_HALF_LIFE] if times else likes,
        0 * ones,
        likes / user_rows,
        ones * users.liked,
        ones * (scale.grades(users) if scale else 0),
        *(own * faded[half_life] for own, half_life in zip(weights, _HALF_LIVES, strict=True)),
    ]


def count_items(
    source: CountedData | Change,
    timeline: Timeline,
    scale: RatingScale | None,
    constants: FeatureConstants,
    earlier: Mapping[str, np.ndarray],
    attributes: tuple[Attributes, Attributes],
    rewritten: np.ndarray,
) -> tuple[dict[str, np.ndarray], dict[str, Changes]]:
    """Add rows to the `earlier` arrays. Return the small ones whole, and the changes of the others.

    `attributes` are the old and the new, which differ in the `rewritten` items.
    """
    data = source.after
    sums = _changed_sums(source, timeline, scale, earlier["sums"])
    others = np.setdiff1d(earlier["trending"], sums.rows)
    contenders = np.append(others, sums.rows)
    trends = np.append(earlier["sums"][others, _TREND], sums.values[:, _TREND])
    trending = contenders[np.lexsort([contenders, -trends])[: constants.trending_items * data.spec.times]]
    added = sums.values.sum(0, np.float64) - rows_or(earlier["sums"], sums.rows).sum(0, np.float64)
    is_cold = sums.values[:, ROWS] < constants.cold_rows
    differs = (is_cold != rows_or(earlier["is_cold"], sums.rows)) | (sums.rows >= len(earlier["is_cold"]))
    changes = {
        "sums": sums,
        "is_cold": Changes(sums.rows[differs], is_cold[differs]),
        "attribute_sums": _changed_attribute_sums(sums, earlier, attributes, rewritten, data),
    }
    return {"trending": trending.astype(np.int32), "totals": earlier["totals"] + added}, changes


def _changed_sums(
    source: CountedData | Change, timeline: Timeline, scale: RatingScale | None, earlier: np.ndarray
) -> Changes:
    """Return the rows that are new or differ."""
    data = source.after
    count = data.sizes.items
    added = np.zeros((OLDEST, count))
    oldest = np.full(count, _NO_AGE)
    is_touched = np.arange(count) >= len(earlier)
    for sign, users in source.signed_histories():
        items = users.items.values
        is_touched[items] = True
        for total, values in zip(added, _row_sums(users, timeline, scale, data.spec.times), strict=True):
            np.add.at(total, items, sign * values)
        if sign > 0:
            np.maximum.at(oldest, items, timeline.clock.ages(users.times))
    items = np.flatnonzero(data.total(is_touched))
    before = rows_or(earlier, items)
    before[items >= len(earlier), OLDEST] = _NO_AGE
    sums = np.empty_like(before)
    for column in range(OLDEST):
        sums[:, column] = before[:, column] + data.total(added[column, items])
    sums[:, ONE] = 1
    sums[:, OLDEST] = np.max(
        [before[:, OLDEST], *data.world.gather(oldest[items].astype(np.float32))], axis=0
    )
    differs = (sums != before).any(1)
    return Changes(items[differs], sums[differs])


def no_counts() -> dict[str, np.ndarray]:
    """Return the arrays that a full count adds to."""
    return {
        "sums": np.zeros((0, SUMS), np.float32),
        "totals": np.zeros(SUMS),
        "is_cold": np.zeros(0, bool),
        "trending": np.zeros(0, np.int32),
        "attribute_sums": np.zeros((0, SHARED)),
    }


def _changed_attribute_sums(
    sums: Changes,
    earlier: Mapping[str, np.ndarray],
    attributes: tuple[Attributes, Attributes],
    rewritten: np.ndarray,
    data: CountedData,
) -> Changes:
    old, new = attributes
    if not data.spec.columns:
        return Changes(np.zeros(0, np.int64), np.zeros((0, SHARED)))
    differs = (sums.values[:, :SHARED] != rows_or(earlier["sums"], sums.rows)[:, :SHARED]).any(1)
    own = np.array_split(np.union1d(sums.rows[differs], rewritten), data.world.size)[data.world.rank]
    added = np.zeros((new.count, SHARED))
    for items in in_blocks(own):
        values = rows_or(earlier["sums"], items)[:, :SHARED].astype(np.float64)
        is_known = items < len(earlier["sums"])
        added[: old.count] -= old.rows(items[is_known]).T @ values[is_known]
        is_summed = np.isin(items, sums.rows)
        values[is_summed] = sums.values[sums.rows.searchsorted(items[is_summed]), :SHARED]
        added += new.rows(items).T @ values
    added = data.total(added)
    rows = np.flatnonzero(added.any(1) | (np.arange(new.count) >= len(earlier["attribute_sums"])))
    return Changes(rows, rows_or(earlier["attribute_sums"], rows) + added[rows])
