"""Training TAFA on users who stay on the device."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_rec.core.devices import seeded
from dist_rec.models.tafa.feed import UserBlock
from dist_rec.models.tafa.model import Tafa
from dist_rec.training.resident import ResidentShare
from dist_rec.training.vector_task import VectorTask

# What a `UserBlock` takes for each.
_USER_BYTES = 64
_POSITIVE_BYTES = 4
_REVIEW_BYTES = 20
_WORD_BYTES = 4


class TafaTask(VectorTask):
    model: Tafa

    def batches(self, epoch: int, start: int = 0) -> Iterator[tuple[Any, float]]:
        seed = self.config.seed
        generator = torch.Generator(self.world.device)
        for block, steps in self._resident.epoch(np.random.default_rng([seed, epoch]), start):
            dealt = block.strata.deal(seeded(generator, seed, self.world.rank, epoch, steps.start, 1))
            for step in range(max(0, start - steps.start), len(steps)):
                yield block.batch(dealt[step]), self.training.total / self.steps

    @cached_property
    def _resident(self) -> ResidentShare[UserBlock]:
        users = self.training.total
        most_reviews, most_words = self.model.limits
        most_bytes = users * _USER_BYTES + int(self.data.item_counts().sum()) * _POSITIVE_BYTES
        if self.model.reads_text:
            reviews = min(self.data.sizes.rows, users * most_reviews)
            most_bytes += reviews * (_REVIEW_BYTES + most_words * _WORD_BYTES)
        return ResidentShare(self.training, self.steps, most_bytes, self._load, self.world)

    def _load(self, tables: Iterable[pa.Table], steps: int) -> UserBlock:
        return UserBlock(self.model, map(self.data.histories, tables), steps)
