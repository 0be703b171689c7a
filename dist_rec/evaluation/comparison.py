"""Telling models apart: per-user scores, paired tests, and what the lists are made of."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtr

from dist_rec.evaluation.tally import Tally
from dist_rec.retrieval.ranking import Ranking

TOP = 10  # entries of each list that coverage, novelty and popularity describe


class Record(Tally):
    """A tally that also keeps every user's values, in the data's order, and counts what was listed."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.blocks: dict[str, list[np.ndarray]] = {}
        self.listed = np.zeros(0, np.int64)

    def add(self, values: np.ndarray, names: Sequence[str] | None = None) -> None:
        super().add(values, names)
        for name, column in zip(names or self.names, values.T, strict=True):
            self.blocks.setdefault(name, []).append(column)

    def saw(self, ranking: Ranking) -> None:
        counts = np.bincount(ranking.items.values[ranking.ranks <= TOP], minlength=len(self.listed))
        counts[: len(self.listed)] += self.listed
        self.listed = counts

    def values(self, name: str) -> np.ndarray:
        return np.concatenate(self.blocks[name])

    def described(self, popularity: np.ndarray) -> dict[str, float]:
        """`popularity` is each item's training positives. Novelty is in bits, with counts smoothed by 1."""
        shares, of_listed = self.listed / self.listed.sum(), popularity[: len(self.listed)]
        surprise = -np.log2((of_listed + 1) / (popularity.sum() + len(popularity)))
        return {
            "coverage": np.count_nonzero(self.listed) / len(popularity),
            "novelty": float(shares @ surprise),
            "popularity": float(shares @ of_listed),
        }


def paired_p(one: np.ndarray, other: np.ndarray) -> float:
    """The two-sided p-value of Student's paired t-test."""
    differences = one - other
    if len(differences) < 2 or not differences.any():
        return 1.0
    error = differences.std(ddof=1) / len(differences) ** 0.5
    return float(2 * stdtr(len(differences) - 1, -abs(differences.mean()) / error)) if error else 0.0


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the chance of any false finding stays below the level applied to these."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()
