"""The served versions' scores on the last updates' rows, and whether today's score has collapsed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import pdtr

from dist_rec.evaluation.comparison import paired_p
from dist_rec.models.bundle import Bundle

_KEY = "track_record"  # in an update's validation
_UPDATES = 7
_FEWEST_USERS = 20
_CHANCE = 1e-3
# The share of its usual score that a version must reach. Training's test is only roughly like an update's.
_OF_UPDATES = 1 / 4
_OF_TRAINING = 1 / 10


@dataclass(frozen=True)
class TrackRecord:
    scores: list[dict[str, float]]  # the `served` lists' mean NDCG, its `variance`, and the `popular` items'
    tested: dict[str, float] | None  # the `mean`, `ci95` and `n` of the NDCG on the training's test rows

    @classmethod
    def of(cls, served: Bundle) -> "TrackRecord":
        scores = served.manifest.get("update", {}).get("validation", {}).get(_KEY, [])
        return cls(scores, served.metrics.get("test", {}).get("ndcg"))

    def followed_by(self, served: np.ndarray, popular: np.ndarray) -> dict[str, Any]:
        """Return what the next version keeps. The arguments have an NDCG for each user."""
        today = []
        if len(served) >= _FEWEST_USERS:
            today = [
                {
                    "served": float(served.mean()),
                    "variance": float(served.var()),
                    "popular": float(popular.mean()),
                }
            ]
        return {_KEY: [*self.scores, *today][-_UPDATES:]}

    def objection(self, served: np.ndarray, popular: np.ndarray) -> str | None:
        if len(served) < _FEWEST_USERS:
            return None
        said = (
            f"on the new rows of {len(served):,} known users, the served version scores {served.mean():.4f}"
        )
        if not self.scores:
            return self._against_training(served, said)
        usual, variance, usual_popular = (
            np.median([one[name] for one in self.scores]) for name in ("served", "variance", "popular")
        )
        if served.mean() < _OF_UPDATES * usual and _is_unlikely(served, usual, variance):
            return f"{said}, against NDCG {usual:.4f} on those of its last updates"
        # A model that never beat the popular items says nothing of the rows by losing to them.
        has_fallen = usual > usual_popular and served.mean() < min(usual, popular.mean()) / 2
        if has_fallen and paired_p(served, popular) < _CHANCE:
            return (
                f"{said}, against its usual NDCG {usual:.4f}, and {popular.mean():.4f} for the popular items"
            )
        return None

    def _against_training(self, served: np.ndarray, said: str) -> str | None:
        if not self.tested or self.tested["n"] < _FEWEST_USERS:
            return None
        usual = self.tested["mean"]
        variance = self.tested["n"] * (self.tested["ci95"] / 1.96) ** 2
        if served.mean() < _OF_TRAINING * usual and _is_unlikely(served, usual, variance):
            return f"{said}, against NDCG {usual:.4f} on the test rows of its training"
        return None


def _is_unlikely(ndcgs: np.ndarray, usual: float, variance: float) -> bool:
    """Count the scores as hits of their usual size, by Poisson. A t-test would be sure of any few zeros."""
    hit = usual + variance / usual
    return pdtr(np.ceil(ndcgs.sum() / hit), len(ndcgs) * usual / hit) < _CHANCE
