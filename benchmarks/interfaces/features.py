"""What is timed: commands and calls, each with the plain code that it is set against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

EXAMPLES = 40  # the calls take turns with so many users or articles
BLOCK = 1024


@dataclass(frozen=True)
class Command:
    name: str
    words: str  # those of `dist-rec`, which runs in the input's folder and may write to `out/`
    plain: Callable[[], object]


@dataclass(frozen=True)
class Call:
    """Each function takes the number of an example. The route has the same arguments as the Python call."""

    name: str
    call: Callable[[Any, int], object]
    plain: Callable[[int], object]
    route: str | None = None
    body: Callable[[int], dict[str, Any]] = lambda example: {}


def top(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the places of each row's best scores, in order."""
    best = np.argpartition(-scores, k, axis=-1)[..., :k]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, -1), axis=-1), -1)


def ndcg(hits: np.ndarray, wanted: np.ndarray) -> float:
    """`hits` has a row for each list, and `wanted` counts the hits that each list could have."""
    gains = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    return float(np.mean(hits @ gains / gains.cumsum()[np.minimum(wanted, len(gains)) - 1]))
