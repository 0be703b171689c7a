"""The same list for everyone: the items with the most positives, counted by their weights."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_rec.config import ModelConfig, option
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import Timeline
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Fitted
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.vectors import VectorLayout


class Popular(Fitted, VectorModel):
    seeded = False
    counts: Tensor

    @classmethod
    def vector_layout(cls, config: ModelConfig, sizes: Sizes) -> VectorLayout:
        return VectorLayout({"popularity": 1}, ("popularity",))

    def fit(self, data: TrainingData, seed: int) -> None:
        self.register_buffer("counts", torch.tensor(data.item_weights()).float())

    def batch(self, users: Histories, rng: np.random.Generator | None) -> Tensor:
        return torch.ones(len(users), 1)

    def queries(self, batch: Tensor) -> Tensor:
        return batch

    def item_matrix(self) -> Tensor:
        return self.counts[:, None]


@dataclass
class RecentPopularConfig(ModelConfig):
    half_life: float = option(0.05, "a positive counts half once this share of the rows is newer", above=0)


class RecentPopular(Popular):
    Config = RecentPopularConfig
    predicts_next = True

    @classmethod
    def idle_keys(cls, config: RecentPopularConfig, sizes: Sizes) -> set[str]:
        return set() if sizes.dated else {"half_life"}

    def fit(self, data: TrainingData, seed: int) -> None:
        timeline = Timeline.of(data)
        counts = np.zeros(data.sizes.items)
        for users in data.all_histories():
            likes = timeline.limits.likes(users) * timeline.clock.faded(users.times, self.config.half_life)
            np.add.at(counts, users.items.values, likes)
        self.register_buffer("counts", torch.from_numpy(counts).float())
