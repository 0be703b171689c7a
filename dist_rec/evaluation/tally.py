"""Means with 95% intervals, from sums that blocks and ranks can add up."""

from collections.abc import Sequence

import numpy as np

from dist_rec.search.ranking import Ranking

Metrics = dict[str, dict[str, float]]  # name -> mean, ci95, n


def ci95(values: np.ndarray) -> float:
    """The interval of `Tally.metrics`, for values that are all at hand."""
    return float(1.96 * values.std() / len(values) ** 0.5)


class Tally:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.sums = np.zeros((3, len(names)))  # of 1, x and x^2

    def add(self, values: np.ndarray, names: Sequence[str] | None = None) -> None:
        """`values` has a row for each user or query, and a column for each of `names` or else of all."""
        columns = [self.names.index(name) for name in names or self.names]
        self.sums[:, columns] += [np.full(len(columns), len(values)), values.sum(0), np.square(values).sum(0)]

    def saw(self, ranking: Ranking) -> None:
        """Told of the lists that were scored, for a subclass that describes them."""

    def metrics(self) -> Metrics:
        """The interval is the normal one over users or queries: 1.96 standard errors either side.

        A metric that nothing was added to is left out.
        """
        results = {}
        for name, (n, total, squares) in zip(self.names, self.sums.T.tolist(), strict=True):
            if n:
                variance = max(0.0, squares / n - (total / n) ** 2)
                results[name] = {"mean": total / n, "ci95": 1.96 * (variance / n) ** 0.5, "n": int(n)}
        return results
