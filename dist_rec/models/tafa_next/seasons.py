"""Each item's rows and likes by periods of ten days, which tell how it did a year ago.

A row of the table has them in the columns 2n and 2n + 1, for the n-th period after `origin`.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.recency import Timeline
from dist_rec.models.tafa_next.count_table import RowBlock, Scaling, add_to_table, write_table
from dist_rec.models.tafa_next.counted_data import Change, CountedData
from dist_rec.models.tafa_next.row_log import Logged, RowLog
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

_PERIOD = 10 * 86_400
_PERIODS = 256
_SEASON = 6  # periods
_YEAR = 365.25 * 86_400


def count_seasons(
    source: CountedData | Change,
    timeline: Timeline,
    earlier: Mapping[str, np.ndarray] | None,
    folder: Location,
) -> StoredArrays:
    """Count all rows, or add a change to the `earlier` table."""
    data = source.after
    origin = _two_seasons_before_a_year_ago(timeline) if earlier is None else earlier["origin"].item()
    added = np.zeros(_PERIODS)

    def logged() -> Iterator[Logged]:
        for sign, users in source.signed_histories():
            periods = np.ceil((users.times - origin) / _PERIOD) - 1
            rows = np.flatnonzero((periods >= 0) & (periods < _PERIODS))
            periods = periods[rows].astype(np.int16)
            np.add.at(added, periods, float(sign))
            likes = timeline.limits.likes(users)[rows]
            yield Logged(
                {"items": users.items.values[rows], "weights": likes, "periods": periods}, 2
            ).with_sign(sign)

    log = RowLog(logged(), data.sizes.items, data.world, folder / "seasons_log")

    def summed(items: np.ndarray, places: Ragged) -> RowBlock:
        rows = places.values[places.offsets[0] : places.offsets[-1]]
        signs = log.arrays["signs"][rows].astype(np.float64)
        values = np.stack([signs, signs * log.arrays["weights"][rows]], axis=1).ravel()
        columns = (
            2 * log.arrays["periods"][rows, None].astype(np.int32) + np.arange(2, dtype=np.int32)
        ).ravel()
        counts = csr_array(
            (values, columns, 2 * (places.offsets - places.offsets[0])), (len(items), 2 * _PERIODS)
        )
        counts.sum_duplicates()
        counts.data[np.abs(counts.data) < 1e-9] = 0  # what rounding leaves of the rows that have not changed
        counts.eliminate_zeros()
        return RowBlock.of(items, counts)

    totals = data.total(added) + (0 if earlier is None else earlier["totals"])
    scaling = Scaling.none(data.sizes.items)._replace(totals=totals)
    rows = log.rows(summed, 2 * _PERIODS)
    if earlier is None:
        return write_table(rows, scaling, data.world, folder / "seasons", origin=np.array([origin]))
    of_columns = np.ones(2 * _PERIODS, np.float32)
    return add_to_table(earlier, rows, scaling, of_columns, len(of_columns), data.world, folder / "seasons")


def season_weights(seasons: Mapping[str, np.ndarray], timeline: Timeline) -> np.ndarray:
    """Return [columns, 3], which turns a row into three counts of the season that was coming a year ago.

    They are the item's rows, those that the two seasons before would lead one to expect, and its likes.
    """
    start = (_two_seasons_before_a_year_ago(timeline) - seasons["origin"].item()) / _PERIOD
    passed = (start + _SEASON * np.array([0, 2, 3])[:, None] - np.arange(_PERIODS)).clip(0, 1)
    before, coming = np.diff(passed, axis=0)
    earlier_rows = before @ seasons["totals"]
    weights = np.zeros((2 * _PERIODS, 3))
    weights[::2, 0] = coming
    weights[::2, 1] = before * (coming @ seasons["totals"] / earlier_rows) if earlier_rows > 0 else coming
    weights[1::2, 2] = coming
    return weights


def _two_seasons_before_a_year_ago(timeline: Timeline) -> float:
    now = timeline.clock.marks(1024)[-2]  # the very last times may be wrong ones
    return (now if np.isfinite(now) else 0) - _YEAR - 2 * _SEASON * _PERIOD
