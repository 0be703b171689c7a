"""What the second stage knows of the items beside their vectors. It is sparse, and stays on the host."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array, hstack

from dist_rec.data.catalogue.similarity import joined_features, learned_features
from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.models.tafa_next import tables
from dist_rec.models.tafa_next.counted_data import CountedData
from dist_rec.models.tafa_next.feature_spec import FeatureConstants, LogConstants
from dist_rec.models.tafa_next.item_features import item_features
from dist_rec.models.tafa_next.log_counts import count_logs
from dist_rec.models.tafa_next.rows import RatingScale

_TIME_MARKS = 256


class FeatureStore:
    """`arrays` is all that a saved model holds of it."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays

    @classmethod
    def of_catalogue(cls, data: CountedData) -> "FeatureStore":
        """Return the part that depends on no row."""
        spec = data.spec
        assert spec is not None
        arrays = _stored_constants(FeatureConstants()) | (
            _stored_constants(LogConstants()) if spec.repeats else {}
        )
        if spec.columns:
            columns = learned_features(data)
            columns = [hstack(columns[first :: spec.columns], format="csr") for first in range(spec.columns)]
            arrays |= _stored("likeness", _unit_median(tables.content_similarity(joined_features(columns))))
            for number, features in enumerate(columns):
                arrays |= _stored(f"column_{number}", features)
        return cls(arrays)

    def with_counts(self, data: CountedData, scale: RatingScale | None) -> "FeatureStore":
        """Return this store with all that is counted from rows. Without a `scale` it reads no ratings."""
        spec = data.spec
        assert spec is not None
        timeline = data.timeline()
        columns = [self.matrix(f"column_{number}") for number in range(spec.columns)]
        arrays = dict(self.arrays)
        arrays["facts"] = item_features(data, timeline, spec.times, scale, columns)
        if spec.times:
            arrays["time_marks"] = timeline.clock.marks(_TIME_MARKS)
        for part, own in count_logs(data, timeline).items():
            arrays |= {f"{part}.{name}": array for name, array in own.items()}
        builders = {
            "transitions": lambda: tables.transitions(data),
            "cooccurrence": lambda: tables.cooccurrence(data, arrays.get("time_marks")),
            "successors": lambda: tables.adjacent(data, backwards=False),
            "predecessors": lambda: tables.adjacent(data, backwards=True),
        }
        for name, build in builders.items():
            if name in spec.tables:
                arrays |= _stored(name, _unit_median(build()))
        return FeatureStore(arrays)

    @property
    def lifts(self) -> ProfileLifts:
        own = (name for name in self.arrays if name.startswith("lifts."))
        return ProfileLifts({name.removeprefix("lifts."): self.arrays[name] for name in own})

    @property
    def log_constants(self) -> LogConstants:
        return LogConstants(*(self.arrays[f"constants.{name}"].item() for name in LogConstants._fields))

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


def _stored_constants(constants: FeatureConstants | LogConstants) -> dict[str, np.ndarray]:
    return {f"constants.{name}": np.array([value]) for name, value in constants._asdict().items()}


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
