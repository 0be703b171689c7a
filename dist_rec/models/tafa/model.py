"""TAFA assembled, and its loss (equation 11)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import moved_to
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Trained
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.tafa.config import TafaConfig
from dist_rec.models.tafa.fusion import LateFusion
from dist_rec.models.tafa.preference import PreferenceEncoder
from dist_rec.models.vectors import VectorLayout
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.decoder import Head, nce_targets
from dist_rec.nn.review_encoder import Attended, PaddedReviews, ReviewBatch, ReviewEncoder

_PAPER_L2 = 0.01


class TafaBatch(NamedTuple):
    positives: ItemBags
    reviews: ReviewBatch | PaddedReviews | None
    # In a padded batch these are 1 for what is real, and 0 for the rest.
    real_positives: Tensor | None = None
    real_users: Tensor | None = None


class Tafa(Trained, VectorModel):
    """On data without text there is nothing to fuse, and this is the paper's BASE + NCE."""

    Config = TafaConfig
    config: TafaConfig
    nce_target: Tensor

    def __init__(self, config: TafaConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        # The released errors are a mean over users, so the same prior needs a smaller lambda on more of them.
        usual = _PAPER_L2 if config.loss == "paper" else min(30, 40_000 / sizes.users)
        self.l2 = usual if config.l2 is None else config.l2
        dim = config.encoder_dim
        self.preference = PreferenceEncoder(sizes.items, dim, config.layers, config.dropout)
        self.reviews = None
        self.fusion = None
        if config.reviews and sizes.words:
            early = dim if config.fusion else None
            self.reviews = ReviewEncoder(sizes.words, sizes.vector_dim, config.lstm_dim, early)
            if config.fusion:
                self.fusion = LateFusion(self.reviews.dim, dim, config.fusion_dim, config.fusion_value)
            dim = config.fusion_dim if config.fusion else dim + self.reviews.dim
        self.mse_head = Head(dim, sizes.items, config.layers)
        self.nce_head = Head(dim, sizes.items, config.layers) if config.nce else None
        self.register_buffer("nce_target", torch.zeros(sizes.items))

    @torch.no_grad()
    def initialise(self, data: TrainingData) -> None:
        counts, users = data.item_counts(), data.user_count
        self.nce_target.copy_(nce_targets(counts, users, self.config.nce_target, self.config.nce_root))
        if self.reviews is not None:
            self.reviews.words.copy_(torch.from_numpy(data.word_vectors()))

    @classmethod
    def reads_word_vectors(cls, config: TafaConfig) -> bool:
        return config.reviews

    @classmethod
    def vector_layout(cls, config: TafaConfig, sizes: Sizes) -> VectorLayout:
        if not (config.reviews and sizes.words):
            return VectorLayout.with_bias(config.encoder_dim)
        joined = config.encoder_dim + 2 * config.lstm_dim
        return VectorLayout.with_bias(config.fusion_dim if config.fusion else joined)

    @classmethod
    def wants_text(cls, config: TafaConfig) -> bool:
        return config.reviews

    @classmethod
    def idle_keys(cls, config: TafaConfig, sizes: Sizes) -> set[str]:
        if not (config.reviews and sizes.words):
            return {"lstm_dim", "fusion_dim", "max_reviews", "max_words", "fusion", "fusion_value"}
        return set() if config.fusion else {"fusion_dim", "fusion_value"}

    @property
    def uses_every_weight(self) -> bool:
        return True

    @property
    def reads_text(self) -> bool:
        return self.reviews is not None

    def batch(self, users: Histories, rng: np.random.Generator | None) -> TafaBatch:
        reviews = ReviewBatch.of(users, *self.limits) if self.reads_text else None
        return TafaBatch(ItemBags.of(users.positives), reviews)

    @property
    def limits(self) -> tuple[int, int]:
        """How many reviews of a user are read, and how many words of a review."""
        return (
            self.config.max_reviews or self.sizes.typical_reviews,
            self.config.max_words or self.sizes.typical_words,
        )

    def attention(self, user: Histories) -> list[Attended]:
        if self.reviews is None:
            return []
        return self.reviews.attention(user, *self.limits, self.preference(ItemBags.of(user.positives)))

    @torch.no_grad()
    def preference_vectors(self, users: Histories) -> np.ndarray:
        return self.preference(moved_to(self.device, ItemBags.of(users.positives))).cpu().numpy()

    def fused(self, batch: TafaBatch) -> Tensor:
        preference = self.preference(batch.positives, batch.real_positives)
        if self.reviews is None:
            return preference
        reviews = self.reviews(batch.reviews, preference)
        if self.fusion is None:
            return torch.cat([preference, reviews], dim=1)
        return self.fusion(reviews, preference, ReviewBatch.silent(batch.reviews, preference))

    def forward(self, batch: TafaBatch) -> Tensor:
        fused, positives = self.fused(batch), batch.positives
        targets = self.nce_target[positives.items]
        ones = torch.ones_like(targets) if batch.real_positives is None else batch.real_positives
        heads = [self.mse_head(fused, positives, ones)]
        if self.nce_head is not None:
            heads.append(self.nce_head(fused, positives, ones * targets))
        distances = torch.stack(heads)
        if batch.real_users is not None:
            distances = distances * batch.real_users
        loss = distances.sum() if self.config.loss == "paper" else distances.square().sum() / self.sizes.items
        if self.reviews is not None and batch.reviews is None:  # DDP needs every weight's gradient
            loss = loss + 0 * torch.stack([weight.sum() for weight in self.reviews.parameters()]).sum()
        return loss

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The gradient of lambda x w^2 is 2 lambda x w, which is Adam's coupled weight decay."""
        if self.config.loss == "paper":
            # Equation 11 sums over users and the loop averages, so the penalty is divided likewise.
            return [{"params": list(self.parameters()), "weight_decay": 2 * self.l2 / self.sizes.users}]
        parts = ("preference.", "mse_head.", "nce_head.")
        groups: list[dict[str, Any]] = [{"params": []}]
        for name, weight in self.named_parameters():
            if name.startswith(parts) and weight.dim() == 2:
                groups.append({"params": [weight], "weight_decay": 2 * self.l2 / weight.numel()})
            else:
                groups[0]["params"].append(weight)
        return groups

    def queries(self, batch: TafaBatch) -> Tensor:
        return self.mse_head.queries(self.fused(batch))

    def item_matrix(self) -> Tensor:
        return self.mse_head.item_matrix()
