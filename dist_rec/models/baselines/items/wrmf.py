"""WRMF (Hu, Koren and Volinsky, 2008), through `implicit`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from dist_rec.config import ModelConfig, option
from dist_rec.core.errors import Diverged, needs_extra
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import positives_matrix, relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Fitted
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.vectors import VectorLayout


@dataclass
class WrmfConfig(ModelConfig):
    dim: int = option(200, "factors", at_least=1)
    l2: float = option(100.0, "penalty on the factors", at_least=0)
    weight: float = option(30.0, "a positive's confidence is 1 + this times its own weight", above=-1)
    iterations: int = option(15, "rounds of alternating least squares", at_least=1)


class Wrmf(Fitted, VectorModel):
    """A last column holds popularity, which only users without a positive read."""

    Config = WrmfConfig
    users: Tensor
    items: Tensor

    @classmethod
    def vector_layout(cls, config: WrmfConfig, sizes: Sizes) -> VectorLayout:
        return VectorLayout.with_bias(config.dim, "popularity")

    def fit(self, data: TrainingData, seed: int) -> None:
        with needs_extra("baselines"):
            from implicit.cpu.als import AlternatingLeastSquares
            from implicit.recommender_base import ModelFitError
            from threadpoolctl import threadpool_limits

        config, positives, threads = self.config, positives_matrix(data), torch.get_num_threads()
        positives.data = (1 + self._added_confidence(positives.data)).astype(np.float32)
        with threadpool_limits(1, "blas"):  # `implicit` has threads of its own
            als = AlternatingLeastSquares(
                config.dim, config.l2, iterations=config.iterations, num_threads=threads, random_state=seed
            )
            try:
                als.fit(csr_matrix(positives), show_progress=False)
            except ModelFitError as error:
                raise Diverged(f"the factors are NaN; try more than model.l2={config.l2:g}") from error
        users = np.zeros((self.sizes.all_users, config.dim + 1), np.float32)
        active = np.flatnonzero(np.diff(positives.indptr))
        users[:, -1] = 1
        users[active] = np.pad(als.user_factors[active], ((0, 0), (0, 1)))
        items = np.column_stack([als.item_factors, data.item_weights()]).astype(np.float32)
        self.load_state_dict({"users": torch.from_numpy(users), "items": torch.from_numpy(items)})

    def batch(self, users: Histories, rng: np.random.Generator | None) -> Tensor:
        return torch.tensor(users.numbers).long()

    def queries(self, batch: Tensor) -> Tensor:
        return self.users[batch]

    def new_queries(self, users: Histories) -> Tensor:
        """The exact solution of the least squares that fitting approaches."""
        queries, positives = self.items.new_zeros(len(users), self.items.shape[1]), users.positives
        added = positives.with_values(
            self._added_confidence(relative_weights(users, self.sizes)[users.liked])
        )
        for number in range(len(users)):
            liked = self.items[torch.tensor(positives[number]).long().to(self.items.device), :-1]
            extra = liked.new_tensor(added[number])
            queries[number, :-1] = torch.linalg.solve(
                self._shared + (liked.T * extra) @ liked, (1 + extra) @ liked
            )
            queries[number, -1] = not len(liked)
        return queries

    def _added_confidence(self, weights: np.ndarray) -> np.ndarray:
        """Over that of any other cell, which is 1. A negative `model.weight` must not take it all away."""
        return np.maximum(self.config.weight * weights.astype(np.float64), min(self.config.weight, 0))

    @cached_property
    def _shared(self) -> Tensor:
        factors = self.items[:, :-1]
        return factors.T @ factors + self.config.l2 * torch.eye(self.config.dim, device=factors.device)

    def item_matrix(self) -> Tensor:
        return self.items
