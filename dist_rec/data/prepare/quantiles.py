"""Exact quantiles of values that lie in partitions, of which only a few meet."""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.read.workspace import Workspace

_MARKS = 2048  # of each partition


class Ranking:
    """The values of a query's one column, in order and without nulls. Its rows must not change meanwhile.

    Each partition gives evenly spaced marks. They bracket any place, and one more round looks inside.
    """

    def __init__(self, rows: Partitions, sql: str) -> None:
        self._rows = rows
        self._sql = sql
        parts = rows.each(partial(_marks, sql, _MARKS if rows.count > 1 else None))
        marks = pa.concat_tables(parts)
        order = np.argsort(marks["value"].to_numpy(), kind="stable")
        self._values = marks["value"].to_numpy()[order]
        self._totals = marks["count"].to_numpy()[order].cumsum()
        self.lowest: Any = self._values[0].item() if len(order) else None
        self.highest: Any = self._values[-1].item() if len(order) else None
        # At most so many values lie below a mark and are counted by later ones.
        self._slack = sum(int(part["count"].to_numpy().max(initial=1)) - 1 for part in parts)

    def __len__(self) -> int:
        return int(self._totals[-1]) if len(self._totals) else 0

    def at(self, *places: int) -> list[Any]:
        """Return the values at these places, counted from 0."""
        wanted = np.array(places)
        lows = self._values[np.searchsorted(self._totals, wanted - self._slack, "right")]
        highs = self._values[np.searchsorted(self._totals, wanted, "right")]
        if (lows == highs).all():
            return highs.tolist()
        found = pa.concat_tables(self._rows.each(partial(_brackets, self._sql, lows, highs)))
        brackets, values, counts = (column.to_numpy() for column in found.columns)
        exact = []
        for number, place in enumerate(places):
            own = np.flatnonzero(brackets == number)
            own = own[np.argsort(values[own])]
            exact.append(values[own[np.searchsorted(counts[own].cumsum(), place, "right")]].item())
        return exact

    def quantile(self, share: float) -> Any:
        """Return the first value that this share of them do not exceed, or None if there are none."""
        if not len(self):
            return None
        return self.at(max(1, math.ceil(Fraction(str(share)) * len(self))) - 1)[0]

    def rough_cuts(self, parts: int) -> np.ndarray:
        """Return the values that divide them into about equal parts."""
        return self._values[np.searchsorted(self._totals, np.arange(1, parts) * len(self) // parts, "right")]


def _values(work: Workspace, sql: str) -> np.ndarray:
    return work.table(sql)[0].drop_null().to_numpy()


def _marks(sql: str, most: int | None, work: Workspace, part: int) -> pa.Table:
    """A mark counts itself and the values since the mark before it. The lowest value is one."""
    values = np.sort(_values(work, sql))
    places = np.arange(len(values))
    if most and len(values) > most:
        places = np.linspace(0, len(values) - 1, most).round().astype(np.int64)
    return pa.table({"value": values[places], "count": np.diff(places, prepend=-1)})


def _brackets(sql: str, lows: np.ndarray, highs: np.ndarray, work: Workspace, part: int) -> pa.Table:
    """Count each value in each bracket. Those below it count as its lowest."""
    values = _values(work, sql)
    tables = []
    for number, (low, high) in enumerate(zip(lows, highs, strict=True)):
        inside, counts = np.unique(values[(values > low) & (values <= high)], return_counts=True)
        columns = {"value": np.append(inside, low), "count": np.append(counts, (values <= low).sum())}
        tables.append(pa.table({"bracket": np.full(len(inside) + 1, number), **columns}))
    return pa.concat_tables(tables)
