"""What the second stage knows of the items beside their vectors. `counting` makes it."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.models.tafa_next.attributes import NO_ATTRIBUTES, Attributes
from dist_rec.models.tafa_next.count_table import CountTable
from dist_rec.models.tafa_next.counted_data import Parts
from dist_rec.models.tafa_next.feature_spec import FeatureConstants, FeatureSpec, LogConstants

if TYPE_CHECKING:
    from dist_rec.kernels.device_candidates import DeviceCandidates
    from dist_rec.models.tafa_next.item_features import ItemFeatures


class FeatureStore:
    """A saved model holds each of the `parts` as a folder under `signals/`. Their large arrays are mapped."""

    def __init__(self, parts: Parts, spec: FeatureSpec) -> None:
        self.parts = parts
        self.spec = spec
        # Its copy on each GPU that has asked for one, or None for lack of room. It outlasts a generator.
        self.on_devices: dict[torch.device, DeviceCandidates | None] = {}

    @property
    def lifts(self) -> ProfileLifts:
        return ProfileLifts(self.parts["lifts"])

    @property
    def constants(self) -> FeatureConstants:
        return FeatureConstants(*map(self._constant, FeatureConstants._fields))

    @property
    def log_constants(self) -> LogConstants:
        return LogConstants(*map(self._constant, LogConstants._fields))

    def _constant(self, name: str) -> int:
        return self.parts["items"][f"constants.{name}"].item()

    @property
    def time_marks(self) -> np.ndarray:
        return self.parts["items"].get("time_marks", np.zeros(0))

    @cached_property
    def items(self) -> "ItemFeatures":
        from dist_rec.models.tafa_next.item_features import ItemFeatures  # it loads Numba

        return ItemFeatures(self.parts, self.spec)

    @property
    def attributes(self) -> Attributes:
        return Attributes(self.parts["attributes"] if self.spec.columns else NO_ATTRIBUTES)

    def table(self, name: str) -> CountTable:
        return CountTable(self.parts[name])
