"""Users dealt into training steps that all have one shape, on the device that holds their rows."""

import math

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import offsets_of, spans

MOST_ROWS = 2048  # of one user in a step, or a single bot would set the size of every step


class Dealer:
    """Users are sorted by their number of rows and cut into strata, and a step takes one from each.

    So a step has a slot for each stratum, as wide as its longest user, and little of it is padding. A step's
    rows lie slot after slot in flat tensors: `slots` and `slot_starts` are the same for all steps.
    """

    def __init__(self, lengths: np.ndarray, steps: int, device: torch.device) -> None:
        self.steps = steps
        self.rows = int(lengths.sum())
        strata_count = max(1, math.ceil(len(lengths) / steps))
        # Users without rows fill the last stratum.
        lengths = np.pad(lengths, (0, strata_count * steps - len(lengths)))
        strata = np.argsort(-lengths, kind="stable").reshape(strata_count, steps)
        widths = lengths[strata[:, 0]].clip(1, MOST_ROWS)
        self._has_long_users = lengths.max() > MOST_ROWS
        arrays = (
            strata,
            lengths,
            offsets_of(lengths)[:-1],
            np.repeat(np.arange(strata_count), widths),
            offsets_of(widths)[:-1],
            spans(np.zeros_like(widths), widths),
        )
        tensors = [tensor.long() for tensor in copy_to_device(device, *arrays)]
        self._strata, self._lengths, self._starts, self.slots, self.slot_starts, self._within = tensors

    def deal(self, generator: torch.Generator) -> Tensor:
        """[steps, slots]: each step's users, in a new random order."""
        order = torch.rand(self._strata.shape, generator=generator, device=self._strata.device).argsort(dim=1)
        return self._strata.gather(1, order).T.contiguous()

    def rows_of(self, users: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """A step's row numbers, and which are real. Padding names row 0.

        Of a user with more than `MOST_ROWS`, it takes a random stretch.
        """
        starts, lengths = self._starts[users], self._lengths[users]
        if self._has_long_users:
            choices = (lengths - MOST_ROWS + 1).clamp_(min=1)
            draws = torch.randint(2**31, users.shape, generator=generator, device=users.device)
            starts = starts + draws % choices
        real = self._within < lengths[self.slots]
        return (starts[self.slots] + self._within) * real, real

    def step_of_each_row(self, dealt: Tensor) -> Tensor:
        steps = torch.arange(self.steps, device=dealt.device)[:, None].expand_as(dealt)
        of_users = torch.empty_like(self._lengths).scatter_(0, dealt.flatten(), steps.flatten())
        return of_users.repeat_interleave(self._lengths, output_size=self.rows)
