"""EASE (Steck, 2019), EASE with review text, and RP3beta (Paudel et al., 2016)."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.config import ModelConfig, option
from dist_rec.core.devices import copy_to_device
from dist_rec.core.errors import CannotFit
from dist_rec.core.memory import memory_limit
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, scaled_rows, unit_rows
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import item_word_counts, positives_matrix, relative_weights, weighted_positives
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Fitted, ScoredOnHost
from dist_rec.models.item_products import strongest_products
from dist_rec.models.item_scoring import HistoryModel

_EASE_COPIES = 4  # of the items x items matrix: while inverting, and again while writing it


class ItemItem(Fitted, HistoryModel):
    """A user without a positive gets the popular items."""

    seeded = False
    counts: Tensor

    def fit(self, data: TrainingData, seed: int) -> None:
        counts = torch.tensor(data.item_weights()).float()
        self.load_state_dict({"counts": counts, **self.solve(data)})

    @abstractmethod
    def solve(self, data: TrainingData) -> dict[str, Tensor]: ...

    @abstractmethod
    def products(self, positives: csr_array) -> Tensor: ...

    def scores(self, users: Histories) -> Tensor:
        return self.scores_of(weighted_positives(users, self.sizes))

    def scores_of(self, positives: csr_array) -> Tensor:
        scores = self.products(positives)
        if len(empty := np.flatnonzero(np.diff(positives.indptr) == 0)):
            [rows] = copy_to_device(scores.device, empty)
            scores[rows] = self.counts
        return scores

    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        """The score is a sum over the positives, so a row's effect is its own score."""
        lists = user.positives.followed_by(Ragged.singles(user.items.values[rows]))
        weights = relative_weights(user, self.sizes)
        weights = np.concatenate([weights[user.liked], weights[rows]])
        scores = self.scores_of(counts_matrix(lists, self.sizes.items, weights))[:, item].cpu().numpy()
        return float(scores[0]), scores[1:] * user.liked[rows]


@dataclass
class EaseConfig(ModelConfig):
    l2: float = option(300.0, "penalty on the item-item weights", above=0)


class Ease(ItemItem):
    Config = EaseConfig
    weights: Tensor

    def factors(self, data: TrainingData) -> list[csr_array]:
        """Matrices with a row for each item, whose Gram matrices add up to the one to invert."""
        return [positives_matrix(data).T.tocsr()]

    def solve(self, data: TrainingData) -> dict[str, Tensor]:
        items, memory = self.sizes.items, memory_limit()
        if (needed := _EASE_COPIES * 4 * items**2) > memory:
            raise CannotFit(
                f"EASE on {items:,} items needs {needed / 2**30:,.0f} GiB and this machine has "
                f"{memory / 2**30:,.0f}; use rp3beta or wrmf, or raise k_core"
            )
        gram = torch.eye(items).mul_(self.config.l2)
        for rows in self.factors(data):
            columns = rows.T.tocsr()
            for start in range(0, items, 1024):
                gram[start : start + 1024] += torch.from_numpy(
                    (rows[start : start + 1024] @ columns).toarray()
                )
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            raise CannotFit(f"model.l2={self.config.l2:g} is too small to invert the Gram matrix")
        inverse = torch.cholesky_inverse(factor, out=gram)
        del factor
        return {"weights": inverse.div_(-inverse.diagonal()).fill_diagonal_(0).contiguous()}

    def products(self, positives: csr_array) -> Tensor:
        device = self.weights.device
        items, starts, values = copy_to_device(
            device, positives.indices, positives.indptr[:-1], positives.data
        )
        return F.embedding_bag(
            items.long(), self.weights, starts.long(), mode="sum", per_sample_weights=values
        )


@dataclass
class EaseTextConfig(EaseConfig):
    l2: float = option(1000.0, "penalty on the item-item weights", above=0)
    text_weight: float = option(100.0, "weight of the items' TF-IDF Gram matrix", at_least=0)


class EaseText(Ease):
    """Each word acts as one more user, who has the items in whose reviews it stands."""

    Config = EaseTextConfig
    needs_text = True

    def factors(self, data: TrainingData) -> list[csr_array]:
        words = item_word_counts(data)
        documents = np.bincount(words.indices, minlength=words.shape[1])
        rarity = np.log((1 + self.sizes.items) / (1 + documents)) + 1
        words.data = ((1 + np.log(words.data)) * rarity[words.indices]).astype(np.float32)
        return [*super().factors(data), unit_rows(words) * self.config.text_weight**0.5]


@dataclass
class Rp3BetaConfig(ModelConfig):
    alpha: float = option(0.5, "power of the walk's transition probabilities", at_least=0)
    beta: float = option(0.2, "power of the popularity that a score is divided by", at_least=0)
    neighbours: int = option(1000, "weights kept for each item", at_least=1)


class Rp3Beta(ItemItem, ScoredOnHost):
    Config = Rp3BetaConfig
    values: Tensor
    columns: Tensor
    offsets: Tensor

    def solve(self, data: TrainingData) -> dict[str, Tensor]:
        def transitions(matrix: csr_array) -> csr_array:
            """The walk takes a row's cells in proportion to their weights."""
            totals, powers = matrix.sum(1, dtype=np.float64), matrix.copy()
            powers.data **= self.config.alpha
            return scaled_rows(powers, np.where(totals > 0, totals, 1) ** -self.config.alpha)

        positives = positives_matrix(data)
        to_items = transitions(positives)
        to_items.data *= positives.sum(0, dtype=np.float64)[to_items.indices] ** -self.config.beta
        walk = strongest_products(transitions(positives.T.tocsr()), to_items, self.config.neighbours)
        parts = {"values": walk.data, "columns": walk.indices, "offsets": walk.indptr}
        return {name: torch.from_numpy(part) for name, part in parts.items()}

    @cached_property
    def walk(self) -> csr_array:
        parts = tuple(part.numpy() for part in (self.values, self.columns, self.offsets))
        return csr_array(parts, shape=(self.sizes.items, self.sizes.items))

    def products(self, positives: csr_array) -> Tensor:
        return torch.from_numpy((positives @ self.walk).toarray())
