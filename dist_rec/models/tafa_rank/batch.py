"""A step's users on the host: what they show, what they hide, and which item rows that names."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.data.histories import Histories
from dist_rec.data.matrices import relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.models.layers.bags import ItemBags
from dist_rec.models.layers.review_encoder import ReviewBatch
from dist_rec.models.tafa_rank.config import TafaRankConfig
from dist_rec.models.tafa_rank.text import Reviews

_HIDDEN_SPREAD = 0.8  # users' hidden shares vary, so that training sees histories of many lengths


class Targets(NamedTuple):
    masked: ItemBags
    items: ItemBags
    weights: Tensor
    positives: ItemBags  # all of them, for the NCE head


class RankBatch(NamedTuple):
    visible: ItemBags
    weights: Tensor
    bags: Reviews | None
    sequences: ReviewBatch | None
    targets: Targets | None
    rows: Tensor | slice = slice(None)  # the items that the bags above count in
    chances: Tensor | None = None  # of each of those to be in a sampled step


def hide(
    users: Histories, config: TafaRankConfig, sizes: Sizes, rng: np.random.Generator
) -> tuple[Histories, Targets]:
    """A hidden item takes its review along. A user with nothing left visible has no target."""
    mean, owners = config.hidden, users.items.owners
    shares = mean + _HIDDEN_SPREAD * min(mean, 1 - mean) * rng.uniform(-1, 1, len(users))
    hidden = rng.random(len(owners)) < shares[owners]
    visible = users.where(~hidden)
    weights = np.where(users.liked, 1, config.disliked_target).astype(np.float32) * relative_weights(
        users, sizes
    )
    wanted = (weights > 0) & (hidden & (visible.items.lengths > 0)[owners] if mean else True)
    masked, targets = (ItemBags.of(users.items.where(keep)) for keep in (~hidden & (mean > 0), wanted))
    return visible, Targets(masked, targets, torch.from_numpy(weights[wanted]), ItemBags.of(users.positives))


def narrowed(batch: RankBatch, rows: np.ndarray) -> RankBatch:
    """The batch with its items as places in the sorted `rows`."""

    def placed(bags: ItemBags) -> ItemBags:
        return bags._replace(items=torch.from_numpy(np.searchsorted(rows, bags.items.numpy())))

    targets = batch.targets
    if targets is not None:
        targets = Targets(
            placed(targets.masked), placed(targets.items), targets.weights, placed(targets.positives)
        )
    return batch._replace(visible=placed(batch.visible), targets=targets, rows=torch.from_numpy(rows).long())
