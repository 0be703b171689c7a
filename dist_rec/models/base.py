"""What the loop, the bundle and the commands need of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from dist_rec.config import ModelConfig, option
from dist_rec.data.histories import Histories
from dist_rec.data.prepared import Prepared, Sizes
from dist_rec.data.ragged import Ragged
from dist_rec.data.triples import Triples
from dist_rec.errors import Diverged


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
        """Adam's groups. An L2 penalty goes here as `weight_decay`, which the fused step adds for free.

        A group with `lr_scale` learns at that multiple of `lr`.
        """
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


@dataclass
class PairConfig(ModelConfig):
    near_negatives: float = option(
        0.15, "share of drawn negatives that are positives of the query's positives", at_least=0, below=1
    )


class ArticleModel(Model):
    """Scores pairs of articles. A `corpus` holds every article's word ids."""

    kind = "articles"
    config: PairConfig

    @abstractmethod
    def batch(self, corpus: Ragged, triples: Triples, rng: np.random.Generator) -> Any:
        """Host tensors for `forward`. Runs on the prefetch thread."""

    @abstractmethod
    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        """c(left[i], right[i]) in evaluation mode. It must not depend on the other pairs."""

    @abstractmethod
    def embed(self, blocks: Iterator[Ragged]) -> Iterator[np.ndarray]:
        """For each block of articles, vectors whose inner products propose candidates."""

    def scorer(self, corpus: Ragged) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        return lambda left, right: finite(self.score_pairs(corpus, left, right)).cpu().numpy()


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise Diverged("the model's scores are NaN or infinite; try a lower lr")
    return values
