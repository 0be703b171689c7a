"""Users dealt into training steps that all have one shape, on the device that holds their rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import offsets_of, spans


class Slots(NamedTuple):
    """A step's lists lie slot after slot in flat tensors. The layout is the same for all steps."""

    owners: Tensor  # each entry's slot
    within: Tensor  # and its place in that
    starts: Tensor


class Strata:
    """Users are sorted by size and cut into strata, and a step takes one user from each.

    So a step has a slot for each stratum, as wide as its longest user, and little of it is padding.
    Padding users, who are numbered after the real ones and have no rows, fill the last stratum.
    """

    def __init__(self, sizes: list[np.ndarray], steps: int, device: torch.device) -> None:
        """Users are sorted by the first of `sizes`, and ties by the next."""
        self.users = len(sizes[0])
        self.padding_users = max(1, math.ceil(self.users / steps)) * steps - self.users
        self._members = np.lexsort([-self.padded(size) for size in reversed(sizes)]).reshape(-1, steps)
        self._members_on_device = copy_to_device(device, self._members)[0].long()

    def padded(self, lengths: np.ndarray) -> np.ndarray:
        """Append a zero for each padding user."""
        return np.pad(lengths, (0, self.padding_users))

    def slots(self, lengths: np.ndarray) -> Slots:
        """Lay out room for lists of these lengths, of which each real user has one."""
        widths = self.padded(lengths)[self._members].max(1).clip(min=1)
        owners = np.repeat(np.arange(len(widths)), widths)
        within = spans(np.zeros_like(widths), widths)
        parts = copy_to_device(self._members_on_device.device, owners, within, offsets_of(widths)[:-1])
        return Slots(*(part.long() for part in parts))

    def deal(self, generator: torch.Generator) -> Tensor:
        """Return each step's users as [steps, slots], in a new random order."""
        members = self._members_on_device
        noise = torch.rand(members.shape, generator=generator, device=members.device)
        return members.gather(1, noise.argsort(dim=1, stable=True)).T.contiguous()
