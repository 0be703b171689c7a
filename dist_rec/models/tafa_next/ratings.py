"""Ratings on any scale, as numbers from -1 to 1."""

from typing import NamedTuple

import numpy as np

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.views import TrainingData


class RatingScale(NamedTuple):
    lowest: float
    threshold: float  # `positive_above`
    highest: float

    @classmethod
    def of(cls, data: TrainingData) -> "RatingScale":
        lowest = highest = threshold = float(data.manifest["options"]["positive_above"])
        for users in data.all_histories():
            lowest = np.nanmin(users.ratings, initial=lowest)
            highest = np.nanmax(users.ratings, initial=highest)
        return cls(float(lowest), threshold, float(highest))

    def grades(self, users: Histories) -> np.ndarray:
        """Each row's verdict: 1 at the highest rating, 0 at the threshold and -1 at the lowest.

        An unrated like is 0, and a dislike that no rating grades is -1.
        """
        excess = users.ratings - self.threshold
        above, below = self.highest - self.threshold, self.threshold - self.lowest
        likes = np.nan_to_num(excess / (above or 1)).clip(0, 1)
        dislikes = np.where((excess <= 0) & (below > 0), excess / (below or 1), -1).clip(min=-1)
        return np.where(users.liked, likes, dislikes).astype(np.float32)


def signs(grades: np.ndarray) -> np.ndarray:
    """A near miss still says what a user looks at, and so counts for. The worst verdict counts against."""
    return 1 + 2 * grades.clip(max=0)
