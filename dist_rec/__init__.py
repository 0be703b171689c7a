"""Text-aware recommenders, trained on a laptop or a GPU cluster.

The names in `__all__` are the Python API; docs/api.md describes it. Every module below is internal.
"""

from typing import TYPE_CHECKING, Any

from dist_rec.core.cores import shorten_spins
from dist_rec.core.errors import DistRecError

if TYPE_CHECKING:
    from dist_rec.api import (
        ArticleRecommender,
        ItemExplanation,
        ItemRecommender,
        PairExplanation,
        Results,
        fit,
        load,
    )

__all__ = [
    "ArticleRecommender",
    "DistRecError",
    "ItemExplanation",
    "ItemRecommender",
    "PairExplanation",
    "Results",
    "fit",
    "load",
]

shorten_spins()


def __getattr__(name: str) -> Any:
    """The API loads torch, which `--help` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'dist_rec' has no attribute {name!r}")
    from dist_rec import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
