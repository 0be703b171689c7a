"""What the loop, the bundle and the commands need of a model."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from dist_rec.config import ModelConfig
from dist_rec.data.histories import Histories
from dist_rec.data.prepared import Prepared, Sizes


class Model(nn.Module, ABC):
    """Built from its config and the data's sizes alone, so that loading one needs no data."""

    Config: ClassVar[type[ModelConfig]]
    kind: ClassVar[str]  # the kind of prepared data that it trains on

    def __init__(self, config: Any, sizes: Sizes) -> None:
        super().__init__()
        self.config, self.sizes = config, sizes

    @abstractmethod
    def initialise(self, data: Prepared, all_rows: bool) -> None:
        """Take word vectors and statistics from the data, before training."""

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """The loss summed over the batch, which may be empty. The loop divides by the global count."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Adam's groups. An L2 penalty goes here as `weight_decay`, which the fused step adds for free."""
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]

    @classmethod
    def idle_keys(cls, config: Any, sizes: Sizes) -> set[str]:
        """Hyperparameters that have no effect with this config and data, so are not worth searching."""
        return set()


class ItemModel(Model):
    """Scores an item as a user's query vector times the item's row of a matrix."""

    kind = "reviews"

    @property
    @abstractmethod
    def reads_text(self) -> bool: ...

    @abstractmethod
    def batch(self, users: Histories, rng: np.random.Generator | None) -> Any:
        """Host tensors for `forward`, or with no `rng` for `queries`. Runs on the prefetch thread."""

    @abstractmethod
    def queries(self, batch: Any) -> Tensor: ...

    @abstractmethod
    def item_matrix(self) -> Tensor: ...
