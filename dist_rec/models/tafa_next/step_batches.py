"""Users dealt into training steps that all have one shape, on the device that holds their rows."""

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_device
from dist_rec.core.strata import Strata
from dist_rec.models.tafa_next.batch import Baskets

MOST_ROWS = 2048  # of one user in a step, or a single bot would set the size of every step


class Dealer:
    """A step's rows lie slot after slot in flat tensors: `slots` and `slot_starts` are the same for all."""

    def __init__(
        self, lengths: np.ndarray, steps: int, device: torch.device, baskets: np.ndarray | None = None
    ) -> None:
        """`lengths` and `baskets` count each user's. With the latter, a step has room for those too."""
        self.steps = steps
        self.rows = int(lengths.sum())
        strata = Strata([lengths], steps, device)
        self.deal = strata.deal
        self.slots, self._within, self.slot_starts = strata.slots(lengths.clip(max=MOST_ROWS))
        self.basket_slots = None if baskets is None else strata.slots(baskets.clip(max=MOST_ROWS))
        self._has_long_users = lengths.max(initial=0) > MOST_ROWS
        self._lengths = copy_to_device(device, strata.padded(lengths))[0].long()
        self._starts = self._lengths.cumsum(0) - self._lengths

    def rows_of(self, users: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """A step's row numbers, and which are real. Padding names row 0.

        Of a user with more than `MOST_ROWS`, it takes a random stretch.
        """
        starts = self._starts[users]
        lengths = self._lengths[users]
        if self._has_long_users:
            choices = (lengths - MOST_ROWS + 1).clamp_(min=1)
            draws = torch.randint(2**31, users.shape, generator=generator, device=users.device)
            starts = starts + draws % choices
        real = self._within < lengths[self.slots]
        return (starts[self.slots] + self._within) * real, real

    def baskets_of(self, numbers: Tensor, real: Tensor) -> Baskets:
        """Lay out a step's baskets. `numbers` has each row's, and they rise by one within a user."""
        assert self.basket_slots is not None
        owners, _, starts = self.basket_slots
        within = (numbers - numbers[self.slot_starts][self.slots]) * real
        return Baskets(starts[self.slots] + within, owners, starts)

    def step_of_each_row(self, dealt: Tensor) -> Tensor:
        steps = torch.arange(self.steps, device=dealt.device)[:, None].expand_as(dealt)
        of_users = torch.empty_like(self._lengths).scatter_(0, dealt.flatten(), steps.flatten())
        return of_users.repeat_interleave(self._lengths, output_size=self.rows)
