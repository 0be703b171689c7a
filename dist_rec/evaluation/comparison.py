"""Telling models apart: per-user scores, paired tests, and what the lists are made of."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy.special import stdtr

from dist_rec.evaluation.tally import Metrics, Tally, Values, deviation
from dist_rec.search.ranking import Ranking

TOP = 10  # entries of each list that coverage, novelty and popularity describe


class Record(Tally):
    """A tally that also keeps every user's values, in the data's order, and counts what was listed."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        super().__init__(names)
        self.blocks: dict[str, list[np.ndarray]] = {}
        self.listed = np.zeros(0, np.int64)
        self.sessions: list[np.ndarray] = []  # of each block, if they are given

    def add(self, values: Values, sessions: np.ndarray | None = None) -> None:
        super().add(values, sessions)
        if sessions is not None:
            self.sessions.append(sessions)
        for name, column in values.items():
            self.blocks.setdefault(name, []).append(column)

    def saw(self, ranking: Ranking) -> None:
        self._add_listed(np.bincount(ranking.items.values[ranking.ranks <= TOP]))

    def merge(self, other: Self) -> None:
        """The users of `other` come after these."""
        super().merge(other)
        self.sessions += other.sessions
        for name, blocks in other.blocks.items():
            self.blocks.setdefault(name, []).extend(blocks)
        self._add_listed(other.listed)

    def _add_listed(self, counts: np.ndarray) -> None:
        self.listed = np.pad(self.listed, (0, max(0, len(counts) - len(self.listed))))
        self.listed[: len(counts)] += counts

    def values(self, name: str) -> np.ndarray:
        return np.concatenate(self.blocks[name])

    def described(self, popularity: np.ndarray) -> dict[str, float]:
        """`popularity` is each item's training positives."""
        shares = self.listed / self.listed.sum()
        return {
            "coverage": np.count_nonzero(self.listed) / len(popularity),
            "novelty": float(shares @ surprise(popularity)[: len(self.listed)]),
            "popularity": float(shares @ popularity[: len(self.listed)]),
        }


def surprise(popularity: np.ndarray) -> np.ndarray:
    """Each item's novelty in bits, from its training positives smoothed by 1."""
    return -np.log2((popularity + 1) / (popularity.sum() + len(popularity)))


def differences_of(one: Values, other: Values) -> Values:
    return {name: column - other[name] for name, column in one.items()}


def paired_tests(differences: Metrics) -> Metrics:
    """Each mean difference with `p`, which is what `paired_p` gives for the values themselves."""
    return {
        name: found | {"p": _t_test(found["mean"], found["ci95"] / 1.96 * found["n"] ** 0.5, found["n"])}
        for name, found in differences.items()
    }


def paired_p(one: np.ndarray, other: np.ndarray, sessions: np.ndarray | None = None) -> float:
    """The two-sided p-value of Student's paired t-test."""
    if not len(differences := one - other):
        return 1.0
    return _t_test(differences.mean(), deviation(differences, sessions), len(differences))


def _t_test(mean: float, spread: float, count: float) -> float:
    """`spread` is the `deviation` of the values themselves, without Bessel's correction."""
    if count < 2 or not mean:
        return 1.0
    error = spread / (count - 1) ** 0.5
    return float(2 * stdtr(count - 1, -abs(mean) / error)) if error else 0.0


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the chance of any false finding stays below the level applied to these."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()
