"""TAFA's training steps, made on the device from users who lie there. All steps of a block have one shape."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.device_ragged import DeviceRagged
from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged, offsets_of, spans
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.tafa.model import Tafa, TafaBatch
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.review_encoder import PaddedReviews


class _Slots(NamedTuple):
    """Room for one list from each stratum, as long as its longest, laid slot after slot."""

    owners: Tensor  # each entry's slot
    within: Tensor  # and its place in that
    starts: Tensor

    @classmethod
    def of(cls, lengths: np.ndarray, device: torch.device) -> "_Slots":
        """`lengths` is [strata, steps]."""
        widths = lengths.max(1).clip(min=1)
        owners = np.repeat(np.arange(len(widths)), widths)
        arrays = owners, spans(np.zeros_like(widths), widths), offsets_of(widths)[:-1]
        return cls(*(part.long() for part in copy_to_device(device, *arrays)))


class UserBlock:
    """Users are sorted by how much is read of them and cut into strata, and a step takes one from each.

    So little of a step is padding. Unlike `Dealer`, this cuts no user short, as the paper's target is the
    whole row, and it lays out a user's reviews beside their positives.
    """

    def __init__(self, model: Tafa, blocks: Iterable[Histories], steps: int) -> None:
        device, (most_reviews, self.most_words) = model.device, model.limits
        liked, reviews, review_counts = [Ragged.empty(0)], [Ragged.empty(0)], [np.zeros(0, np.int64)]
        for users in blocks:
            liked.append(users.positives)
            if users.tokens is None:
                review_counts.append(np.zeros(len(users), np.int64))
            else:
                rows = users.recent_reviews(most_reviews)
                reviews.append(users.tokens.take(rows.values, first=self.most_words))
                review_counts.append(rows.lengths)
        self.users = sum(map(len, liked))
        # Users without rows fill the last stratum.
        fillers = max(1, math.ceil(self.users / steps)) * steps - self.users
        positives = _joined([*liked, Ragged.empty(fillers)])
        counts = np.pad(np.concatenate(review_counts), (0, fillers))
        strata = np.lexsort((-positives.lengths, -counts)).reshape(-1, steps)

        self.strata, sent_counts = (part.long() for part in copy_to_device(device, strata, counts))
        self.positives = DeviceRagged.of(positives, device)
        self.positive_slots = _Slots.of(positives.lengths[strata], device)
        self.words = None
        if model.reads_text:
            # The spare among each user's review numbers names an empty review, which comes first.
            self.words = DeviceRagged.of(_joined([Ragged.empty(1), *reviews]), device)
            numbers = torch.arange(int(counts.sum()) + 1, dtype=torch.int32, device=device).roll(-1)
            self.reviews = DeviceRagged.from_lengths(numbers, sent_counts)
            self.review_slots = slots = _Slots.of(counts[strata], device)
            places = slots.starts + torch.arange(max(1, counts.max()), device=device)[:, None]
            self.review_grid = places % len(slots.owners)  # beyond a user's reviews, any will do
            self.most_words = max(1, *(int(part.lengths.max(initial=0)) for part in reviews))

    def deal(self, generator: torch.Generator) -> Tensor:
        """[steps, slots]: each step's users, in a new random order."""
        noise = torch.rand(self.strata.shape, generator=generator, device=self.strata.device)
        return self.strata.gather(1, noise.argsort(dim=1, stable=True)).T.contiguous()

    def batch(self, users: Tensor) -> TafaBatch:
        slots = self.positive_slots
        places, real = self.positives.places(users[slots.owners], slots.within)
        bags = ItemBags(slots.owners, self.positives.values[places].long(), slots.starts)
        return TafaBatch(bags, self._reviews_of(users), real.float(), (users < self.users).float())

    def _reviews_of(self, users: Tensor) -> PaddedReviews | None:
        if self.words is None:
            return None
        places, _ = self.reviews.places(users[self.review_slots.owners], self.review_slots.within)
        words = self.words.padded(self.reviews.values[places], self.most_words)
        return PaddedReviews(words.T, self.review_grid, self.reviews.lengths[users])


def _joined(parts: list[Ragged]) -> Ragged:
    values = np.concatenate([part.values for part in parts], dtype=np.int32)
    return Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]))
