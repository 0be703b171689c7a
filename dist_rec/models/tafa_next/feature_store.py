"""What the second stage knows of the items beside their vectors. It is sparse, and stays on the host."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array, hstack

from dist_rec.data.catalogue.similarity import joined_features, learned_features
from dist_rec.data.interactions.recency import Timeline
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next import tables
from dist_rec.models.tafa_next.feature_spec import FeatureConstants, FeatureSpec
from dist_rec.models.tafa_next.item_features import item_features
from dist_rec.models.tafa_next.ratings import RatingScale

_TIME_MARKS = 256


class FeatureStore:
    """`arrays` is all that a saved model holds of it."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays

    @classmethod
    def measure(cls, spec: FeatureSpec, data: TrainingData, scale: RatingScale | None) -> "FeatureStore":
        """Without a `scale` it reads no ratings."""
        timeline = Timeline(data)
        columns = learned_features(data) if spec.columns else []
        columns = [hstack(columns[first :: spec.columns], format="csr") for first in range(spec.columns)]
        arrays = {
            f"constants.{name}": np.array([value]) for name, value in FeatureConstants()._asdict().items()
        }
        arrays["facts"] = item_features(data, timeline, spec.times, scale, columns)
        if spec.times:
            arrays["time_marks"] = timeline.marks(_TIME_MARKS)
        del timeline
        builders = {
            "transitions": lambda: tables.transitions(data),
            "cooccurrence": lambda: tables.cooccurrence(data, arrays.get("time_marks")),
            "likeness": lambda: tables.content_similarity(joined_features(columns)),
        }
        for name in spec.tables:
            arrays |= _stored(name, _unit_median(builders[name]()))
        for number, features in enumerate(columns):
            arrays |= _stored(f"column_{number}", features)
        return cls(arrays)

    @property
    def constants(self) -> FeatureConstants:
        return FeatureConstants(
            *(self.arrays[f"constants.{name}"].item() for name in FeatureConstants._fields)
        )

    @property
    def item_features(self) -> np.ndarray:
        return self.arrays["facts"]

    def matrix(self, name: str) -> csr_array:
        parts = tuple(self.arrays[f"{name}.{part}"] for part in ("values", "columns", "offsets"))
        return csr_array(parts, shape=tuple(self.arrays[f"{name}.shape"].tolist()))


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
