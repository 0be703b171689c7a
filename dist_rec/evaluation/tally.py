"""Means with 95% intervals, from sums that blocks and ranks can add up."""

from collections.abc import Sequence
from typing import Self

import numpy as np

Metrics = dict[str, dict[str, float]]  # name -> mean, ci95, n
Values = dict[str, np.ndarray]  # each metric's value for each user or query of a block; NaN if it has none


def deviation(values: np.ndarray, sessions: np.ndarray | None = None) -> float:
    """Return the standard deviation, or with `sessions` the one that gives the clustered standard error."""
    residuals = values - values.mean()
    if sessions is not None:
        residuals = np.bincount(np.unique(sessions, return_inverse=True)[1], residuals)
    return float(np.sqrt(np.square(residuals).sum() / len(values)))


def ci95(values: np.ndarray, sessions: np.ndarray | None = None) -> float:
    """The interval of `Tally.metrics`, for values that are all at hand."""
    is_known = ~np.isnan(values)
    spread = deviation(values[is_known], None if sessions is None else sessions[is_known])
    return 1.96 * spread / int(is_known.sum()) ** 0.5


class Tally:
    def __init__(self, names: Sequence[str] = ()) -> None:
        """Ranks that add up their sums must all name their metrics beforehand."""
        self.sums = {name: np.zeros(5) for name in names}

    def add(self, values: Values, sessions: np.ndarray | None = None) -> None:
        """Values with the same number in `sessions` are not independent, and must be added together."""
        groups = None if sessions is None else np.unique(sessions, return_inverse=True)[1]
        for name, column in values.items():
            is_known = ~np.isnan(column)
            counts: np.ndarray = is_known.astype(np.float64)
            totals: np.ndarray = np.where(is_known, column, 0).astype(np.float64)
            if groups is not None:
                counts = np.bincount(groups, counts)
                totals = np.bincount(groups, totals)
            sums = [counts.sum(), totals.sum(), totals @ totals, totals @ counts, counts @ counts]
            self.sums[name] = self.sums.get(name, 0) + np.array(sums)

    def merge(self, other: Self) -> None:
        for name, sums in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + sums

    def metrics(self) -> Metrics:
        """The interval is the normal one over users or queries: 1.96 standard errors either side.

        The standard error is clustered by session. A metric that nothing was added to is left out.
        """
        results = {}
        for name, sums in self.sums.items():
            n, total, squared_totals, products, squared_counts = sums.tolist()
            if n:
                mean = total / n
                squared_residuals = max(0.0, squared_totals - 2 * mean * products + mean**2 * squared_counts)
                results[name] = {"mean": mean, "ci95": 1.96 * squared_residuals**0.5 / n, "n": int(n)}
        return results
