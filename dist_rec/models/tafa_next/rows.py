"""The form in which `tafa_next` reads users' rows: as logs or one for each item, in baskets or singly."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.feature_spec import FeatureSpec


def as_read(users: Histories, spec: FeatureSpec) -> Histories:
    """In a log each row has its own weight. A model that ignores baskets has one for each row."""
    if spec.repeats:
        users = replace(users, weights=users.own_weights)
    return users if spec.baskets else replace(users, baskets=np.arange(len(users.liked), dtype=np.int32))


def once_per_item(users: Histories, weights: np.ndarray) -> np.ndarray:
    """Put the weights of a user's n rows of an item on the last of them: their mean, times 1 + ln n."""
    pairs = (users.items.owners << 32) + users.items.values
    order = pairs.argsort(kind="stable")
    ends = np.flatnonzero(np.diff(pairs[order], append=-1))
    counts = np.diff(ends, prepend=-1)
    merged = np.zeros_like(weights)
    if len(ends):
        sums = np.add.reduceat(weights[order], ends + 1 - counts)
        merged[order[ends]] = sums * (1 + np.log(counts)) / counts
    return merged


@dataclass(frozen=True)
class CountedData(TrainingData):
    """Training data whose histories are `as_read`. A log may be cut off, to show it as it once stood."""

    spec: FeatureSpec | None = None
    before: float | None = None  # the time of the first row that is not shown

    @classmethod
    def viewing(cls, data: TrainingData, spec: FeatureSpec, before: float | None = None) -> "CountedData":
        shown = {field.name: getattr(data, field.name) for field in fields(TrainingData)}
        return cls(**shown, spec=spec, before=before)

    def histories(self, users: pa.Table) -> Histories:
        assert self.spec is not None
        rows = Histories.from_table(users).through(self.last_split, repeats=self.spec.repeats)
        if self.before is not None:
            rows = rows.where(~(rows.times >= self.before))
        return as_read(rows, self.spec)
