"""Baselines that are fitted on a saved model's own training rows, so that judging it needs no other run."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import pyarrow as pa

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.targets import Targets
from dist_rec.evaluation.loop import score_users
from dist_rec.evaluation.sampling import sampled_cases
from dist_rec.models import model_class
from dist_rec.models.bundle import Bundle
from dist_rec.models.item_scoring import HistoryModel, ItemModel, VectorModel
from dist_rec.recommend.engine import Engine, by_history, by_vector, for_visitors
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.user_store import UserStore
from dist_rec.recommend.visitors import with_visitors
from dist_rec.search.torch_index import TorchIndex

_VALIDATION_CASES = 2000
_MOST_TUNED_ROWS = 2_000_000  # beyond these, a dozen fits in one process would take too long
_NEIGHBOURS = 1000  # the most that rp3beta keeps for an item
_MOST_WEIGHTS = 50_000_000  # in its whole table, so a large catalogue gets fewer neighbours
# Short forms of their grids in configs/search/. The first point is the default.
GRIDS: dict[str, Sequence[dict[str, float]]] = {
    "recent_popular": [{"half_life": share} for share in (0.05, 0.005, 0.02, 0.2, 2)],
    "rp3beta": [
        {"alpha": alpha, "beta": beta}
        for alpha, beta in ((0.5, 0.2), (0.2, 0), (0.5, 0), (0.8, 0.2), (0.8, 0.4), (1, 0.6))
    ],
    "personal_top": [
        {"decay": decay, "popularity": popularity}
        for decay, popularity in ((0.97, 10), (0.97, 3), (0.97, 20), (0.9, 5), (0.7, 1))
    ],
    "tifu_knn": [
        {"decay": decay, "neighbour_weight": weight} for decay, weight in ((0.97, 20), (0.97, 40), (0.9, 10))
    ],
    "session_knn": [
        {"own_weight": weight, "latest": latest} for weight, latest in ((3, 0.6), (3, 0.1), (0.3, 0.6))
    ],
    "tfidf": [{"idf_power": power} for power in (1, 0.5, 1.5)],
}


def simple_baselines(targets: Targets) -> list[str]:
    """Return the quick item models that a model must beat on such data."""
    names = ["recent_popular", "rp3beta"]
    if targets.seen != "hide":
        names.append("personal_top")
    if targets.event_by_event:
        names.append("session_knn")
    elif targets.seen != "hide":
        names.append("tifu_knn")
    return names


class ItemBaselines:
    """It scores baselines on the held-out split of `items`, by the same targets as the saved model."""

    def __init__(self, items: SavedItems, targets: Targets) -> None:
        assert items.scored
        self.items = items
        self.split = items.scored
        self.targets = targets

    @cached_property
    def _validation(self) -> pa.Table | None:
        bundle = self.items.bundle
        if self.split != "test" or bundle.sizes.rows > _MOST_TUNED_ROWS:
            return None
        cases = sampled_cases(bundle, "valid", self.targets, _VALIDATION_CASES)
        return cases if len(cases) else None

    @property
    def are_tuned(self) -> bool:
        return self._validation is not None

    def fitted(self, name: str) -> ItemModel:
        return tuned_baseline(name, self.items.bundle, self._validate if self.are_tuned else None)

    def _validate(self, model: ItemModel) -> float:
        assert self._validation is not None
        engine = self.engine(model, Histories.from_table(self._validation), "valid")
        return next(score_users([engine], "valid", self.targets)).values["ndcg"].mean()

    def engine(self, model: ItemModel, users: Histories, split: str) -> Engine:
        """Make the engine of a baseline, which is not saved."""
        last_split = self.items.bundle.query_rows.last_split(split)
        store = UserStore(users, model.user_vectors(model.rows_read(users, last_split)), last_split, split)
        if model.has_vectors:
            retriever = by_vector(TorchIndex(cast(VectorModel, model).item_matrix()))
        else:
            retriever = by_history(cast(HistoryModel, model))
        return Engine(with_visitors(retriever, for_visitors(self.items)), store)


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
