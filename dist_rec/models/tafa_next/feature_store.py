"""What the re-ranker knows of the items beside their vectors. It is sparse, and stays on the host."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, hstack

from dist_rec.core.sparse import Rows, rows_of
from dist_rec.data.catalogue.similarity import joined_features, learned_features
from dist_rec.data.interactions.recency import Timeline
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next import tables
from dist_rec.models.tafa_next.feature_spec import Plan
from dist_rec.models.tafa_next.item_features import RISING, ROWS, item_facts
from dist_rec.models.tafa_next.ratings import RatingScale

_FEW_ROWS = 5
_RISING_ITEMS = 25
_TIME_MARKS = 256


class Signals:
    """`arrays` is all that a saved model holds of them."""

    def __init__(self, plan: Plan, arrays: Mapping[str, np.ndarray]) -> None:
        self.plan = plan
        self.arrays = arrays
        self.facts = arrays["facts"]
        self.items = len(self.facts)

    @classmethod
    def measure(cls, plan: Plan, data: TrainingData, scale: RatingScale) -> "Signals":
        timeline = Timeline(data)
        columns = learned_features(data) if plan.columns else []
        columns = [hstack(columns[first :: plan.columns], format="csr") for first in range(plan.columns)]
        arrays = {"facts": item_facts(data, timeline, plan.times, scale if plan.ratings else None, columns)}
        if plan.times:
            arrays["time_marks"] = timeline.marks(_TIME_MARKS)
        del timeline
        builders = {
            "transitions": lambda: tables.transitions(data),
            "cooccurrence": lambda: tables.cooccurrence(data, arrays.get("time_marks")),
            "likeness": lambda: tables.likeness(joined_features(columns)),
        }
        for name in plan.tables:
            arrays |= _stored(name, _unit_median(builders[name]()))
        for number, features in enumerate(columns):
            arrays |= _stored(f"column_{number}", features)
        return cls(plan, arrays)

    @cached_property
    def tables(self) -> dict[str, Rows]:
        return {name: rows_of(_matrix(self.arrays, name)) for name in self.plan.tables}

    @cached_property
    def overlap(self) -> Rows:
        """The co-occurrences, flattened so that many weak ties outweigh one that is strong."""
        offsets, columns, values = self.tables["cooccurrence"]
        return offsets, columns, values**0.25

    @cached_property
    def ties(self) -> np.ndarray:
        """[items, 2]: the logs of the sums of each item's row and column of the co-occurrences."""
        table = _matrix(self.arrays, "cooccurrence")
        return np.log1p(np.stack([table.sum(1), table.sum(0)], axis=1))

    @cached_property
    def columns(self) -> list[tuple[Rows, int]]:
        """For each column of the catalogue: the items' features, and how many there are."""
        matrices = (_matrix(self.arrays, f"column_{number}") for number in range(self.plan.columns))
        return [(rows_of(matrix), matrix.shape[1]) for matrix in matrices]

    @cached_property
    def is_new(self) -> np.ndarray:
        return np.expm1(self.facts[:, ROWS]).round() < _FEW_ROWS

    @cached_property
    def rising(self) -> np.ndarray:
        """The items that are most popular under the shortest half-life."""
        return np.argsort(-self.facts[:, RISING], kind="stable")[:_RISING_ITEMS]


def _unit_median(table: csr_array) -> csr_array:
    return table / np.median(table.data) if table.nnz else table


def _stored(name: str, matrix: csr_array) -> dict[str, np.ndarray]:
    numbers = np.int32 if matrix.nnz < 2**31 else np.int64
    return {
        f"{name}.values": matrix.data.astype(np.float32),
        f"{name}.columns": matrix.indices.astype(numbers),
        f"{name}.offsets": matrix.indptr.astype(numbers),
        f"{name}.shape": np.array(matrix.shape),
    }


def _matrix(arrays: Mapping[str, np.ndarray], name: str) -> csr_array:
    parts = tuple(arrays[f"{name}.{part}"] for part in ("values", "columns", "offsets"))
    return csr_array(parts, shape=tuple(arrays[f"{name}.shape"].tolist()))
