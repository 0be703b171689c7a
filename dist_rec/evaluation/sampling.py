"""Even samples of a saved model's users, and of their cases."""

import numpy as np
import pyarrow as pa

from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.interactions.targets import Targets
from dist_rec.models.bundle import Bundle


def spread(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced rows. The first rows would miss the new users, who are numbered last."""
    return np.arange(min(count, most)) * count // max(1, min(count, most))


def sampled_cases(bundle: Bundle, split: str, targets: Targets, most: int) -> pa.Table:
    """Return about `most` of the cases of `split`, or all. A session keeps all its cases or none."""
    users = bundle.users(split)
    owners = np.concatenate(
        [targets.cases(block, split)["user"].to_numpy() for block in users.read(HISTORY_COLUMNS)]
    )
    if not len(owners):
        return users.take(np.zeros(1, int)).slice(0, 0)
    numbers = np.unique(owners)
    chosen = numbers[spread(len(numbers), max(1, most * len(numbers) // len(owners)))]
    return targets.cases(users.take(chosen), split)
