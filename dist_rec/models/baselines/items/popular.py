"""The same list for everyone: the items with the most positives."""

import numpy as np
import torch
from torch import Tensor

from dist_rec.data.histories import Histories
from dist_rec.data.prepared import Prepared
from dist_rec.models.base import Fitted, VectorModel


class Popular(Fitted, VectorModel):
    seeded = False
    counts: Tensor

    def fit(self, data: Prepared, all_rows: bool, seed: int) -> None:
        self.register_buffer("counts", torch.tensor(data.item_counts(all_rows)).float())

    def batch(self, users: Histories, rng: np.random.Generator | None) -> Tensor:
        return torch.ones(len(users), 1)

    def queries(self, batch: Tensor) -> Tensor:
        return batch

    def item_matrix(self) -> Tensor:
        return self.counts[:, None]
