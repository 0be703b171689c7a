"""TAFA's training steps, made on the device from users who lie there. All steps of a block have one shape."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.device_ragged import DeviceRagged
from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.core.strata import Strata
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.tafa.model import Tafa, TafaBatch
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.review_encoder import PaddedReviews, ReviewBatch


class UserBlock:
    """No user is cut short, as the paper's target is the whole row."""

    def __init__(self, model: Tafa, blocks: Iterable[Histories], steps: int) -> None:
        device = model.device
        most_reviews, most_words = model.limits
        liked = [Ragged.empty(0)]
        reviews = [Ragged.empty(0)]
        review_counts = [np.zeros(0, np.int64)]
        for users in blocks:
            liked.append(users.positives)
            if users.tokens is None:
                review_counts.append(np.zeros(len(users), np.int64))
            else:
                rows = users.recent_reviews(most_reviews)
                reviews.append(users.tokens.take(rows.values, first=most_words))
                review_counts.append(rows.lengths)
        counts = np.concatenate(review_counts)
        lengths = np.concatenate([part.lengths for part in liked])
        self.strata = strata = Strata([counts, lengths], steps, device)
        self.positives = DeviceRagged.of(_joined([*liked, Ragged.empty(strata.padding_users)]), device)
        self.positive_slots = strata.slots(lengths)
        self.words = None
        if model.reads_text:
            # The spare among each user's review numbers names an empty review, which comes first.
            self.words = DeviceRagged.of(_joined([Ragged.empty(1), *reviews]), device)
            numbers = torch.arange(int(counts.sum()) + 1, dtype=torch.int32, device=device).roll(-1)
            self.reviews = DeviceRagged.from_lengths(numbers, *copy_to_device(device, strata.padded(counts)))
            self.review_slots = slots = strata.slots(counts)
            places = slots.starts + torch.arange(counts.max(initial=1), device=device)[:, None]
            self.review_grid = places % len(slots.owners)  # beyond a user's reviews, any will do
            self.most_words = max(int(part.lengths.max(initial=1)) for part in reviews)

    def batch(self, users: Tensor) -> TafaBatch:
        slots = self.positive_slots
        places, real = self.positives.places(users[slots.owners], slots.within)
        bags = ItemBags(slots.owners, self.positives.values[places].long(), slots.starts)
        return TafaBatch(bags, self._reviews_of(users), real.float(), (users < self.strata.users).float())

    def _reviews_of(self, users: Tensor) -> PaddedReviews | ReviewBatch | None:
        """A CPU gains from dropping the padding, and a GPU from steps of one shape."""
        if self.words is None:
            return None
        places, _ = self.reviews.places(users[self.review_slots.owners], self.review_slots.within)
        words = self.words.padded(self.reviews.values[places], self.most_words)
        padded = PaddedReviews(words.T, self.review_grid, self.reviews.lengths[users])
        return padded.packed() if users.is_cpu else padded


def _joined(parts: list[Ragged]) -> Ragged:
    values = np.concatenate([part.values for part in parts], dtype=np.int32)
    return Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]))
