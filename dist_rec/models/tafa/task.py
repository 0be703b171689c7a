"""Training TAFA on users who stay on the device."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_rec.config import TrainConfig
from dist_rec.core.devices import seeded
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa.feed import UserBlock
from dist_rec.models.tafa.model import Tafa
from dist_rec.parallel.world import World
from dist_rec.training.item_task import VectorTask
from dist_rec.training.resident import ResidentShare

_USER_BYTES, _POSITIVE_BYTES, _REVIEW_BYTES, _WORD_BYTES = 64, 4, 20, 4  # in a `UserBlock`


class TafaTask(VectorTask):
    model: Tafa

    def __init__(self, model: Tafa, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        # A CPU gains more from batches that have no padding.
        self.draws_on_device = world.device.type != "cpu"

    def batches(self, epoch: int, start: int = 0) -> Iterator[tuple[Any, float]]:
        return self._device_batches(epoch, start) if self.draws_on_device else super().batches(epoch, start)

    def _device_batches(self, epoch: int, start: int) -> Iterator[tuple[Any, float]]:
        seed, generator = self.config.seed, torch.Generator(self.world.device)
        for block, steps in self._resident.epoch(np.random.default_rng([seed, epoch]), start):
            dealt = block.deal(seeded(generator, seed, self.world.rank, epoch, steps.start, 1))
            for step in range(max(0, start - steps.start), len(steps)):
                yield block.batch(dealt[step]), self.training.total / self.steps

    @cached_property
    def _resident(self) -> ResidentShare[UserBlock]:
        users, (most_reviews, most_words) = self.training.total, self.model.limits
        most_bytes = users * _USER_BYTES + int(self.data.item_counts().sum()) * _POSITIVE_BYTES
        if self.model.reads_text:
            reviews = min(self.data.sizes.rows, users * most_reviews)
            most_bytes += reviews * (_REVIEW_BYTES + most_words * _WORD_BYTES)
        return ResidentShare(self.training, self.steps, most_bytes, self._load, self.world)

    def _load(self, tables: Iterable[pa.Table], steps: int) -> UserBlock:
        return UserBlock(self.model, map(self.data.histories, tables), steps)
