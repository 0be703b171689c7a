"""Baselines that are fitted on a saved model's own training rows, so that a report needs no other run."""

from collections.abc import Callable, Sequence
from typing import Any

from dist_rec.models import model_class
from dist_rec.models.bundle import Bundle

_NEIGHBOURS = 1000  # the most that rp3beta keeps for an item
_MOST_WEIGHTS = 50_000_000  # in its whole table, so a large catalogue gets fewer neighbours
# Short forms of their grids in configs/search/. The first point is the default.
GRIDS: dict[str, Sequence[dict[str, float]]] = {
    "recent_popular": [{"half_life": share} for share in (0.05, 0.005, 0.02, 0.2, 2)],
    "rp3beta": [
        {"alpha": alpha, "beta": beta}
        for alpha, beta in ((0.5, 0.2), (0.2, 0), (0.5, 0), (0.8, 0.2), (0.8, 0.4), (1, 0.6))
    ],
    "tfidf": [{"idf_power": power} for power in (1, 0.5, 1.5)],
}


def tuned_baseline(name: str, bundle: Bundle, validate: Callable[[Any], float] | None) -> Any:
    """The model at the point of its grid that `validate` scores highest, or at its default without that."""
    kind = model_class(name)
    data = bundle.training_rows()

    def fitted(settings: dict[str, float]) -> Any:
        if name == "rp3beta":
            most = max(1, _MOST_WEIGHTS // data.sizes.items)
            settings = settings | {"neighbours": min(_NEIGHBOURS, most)}
        model: Any = kind(kind.Config(**settings), data.sizes)
        model.fit(data, seed=0)
        return model.eval()

    return max(map(fitted, GRIDS[name]), key=validate) if validate else fitted(GRIDS[name][0])
