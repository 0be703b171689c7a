"""The training rows in the form that `tafa_next` counts and learns from."""

from dataclasses import dataclass, fields

import pyarrow as pa

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.rows import as_read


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
