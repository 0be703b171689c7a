"""Means with 95% intervals, from sums that blocks and ranks can add up."""

from collections.abc import Sequence

import numpy as np

Metrics = dict[str, dict[str, float]]  # name -> mean, ci95, n
Values = dict[str, np.ndarray]  # each metric's value for each user or query of a block; NaN if it has none


def ci95(values: np.ndarray) -> float:
    """The interval of `Tally.metrics`, for values that are all at hand."""
    return float(1.96 * values.std() / len(values) ** 0.5)


class Tally:
    def __init__(self, names: Sequence[str] = ()) -> None:
        """Ranks that add up their sums must all name their metrics beforehand."""
        self.sums = {name: np.zeros(3) for name in names}  # of 1, x and x^2

    def add(self, values: Values) -> None:
        for name, column in values.items():
            known = column[~np.isnan(column)].astype(np.float64)
            self.sums[name] = self.sums.get(name, 0) + np.array([len(known), known.sum(), known @ known])

    def metrics(self) -> Metrics:
        """The interval is the normal one over users or queries: 1.96 standard errors either side.

        A metric that nothing was added to is left out.
        """
        results = {}
        for name, sums in self.sums.items():
            n, total, squares = sums.tolist()
            if n:
                variance = max(0.0, squares / n - (total / n) ** 2)
                results[name] = {"mean": total / n, "ci95": 1.96 * (variance / n) ** 0.5, "n": int(n)}
        return results
