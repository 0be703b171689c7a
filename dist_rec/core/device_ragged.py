"""Lists of unequal length on a device. Every result has a shape that the host knows, so nothing syncs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged


def random_below(limits: Tensor, generator: torch.Generator) -> Tensor:
    """A number below each limit, or 0 where the limit is 0."""
    draws = torch.randint(2**62, limits.shape, generator=generator, device=limits.device)
    return draws % limits.clamp(min=1)


def with_spare(values: np.ndarray) -> np.ndarray:
    return np.pad(values, (0, 1))


class DeviceRagged(NamedTuple):
    """List `i` is `values[starts[i] : starts[i] + lengths[i]]`.

    A spare 0 follows the last value, so that padding and empty lists have a place to name. A column that
    runs parallel to the values needs one too: see `with_spare`.
    """

    values: Tensor
    starts: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, lists: Ragged, device: torch.device) -> "DeviceRagged":
        return cls.from_lengths(*copy_to_device(device, with_spare(lists.values), lists.lengths))

    @classmethod
    def from_lengths(cls, values: Tensor, lengths: Tensor) -> "DeviceRagged":
        """`values` end in the spare."""
        return cls(values, lengths.cumsum(0) - lengths, lengths.long())

    @property
    def owners(self) -> Tensor:
        """For each value but the spare, the number of its list."""
        return torch.repeat_interleave(self.lengths, output_size=len(self.values) - 1)

    def places(self, lists: Tensor, within: Tensor) -> tuple[Tensor, Tensor]:
        """Where value `within` of each list is, and whether it has one; if not, the spare. They broadcast."""
        real = within < self.lengths[lists]
        return torch.where(real, self.starts[lists] + within, len(self.values) - 1), real

    def padded(self, lists: Tensor, width: int) -> Tensor:
        """[lists, width]: the first values of the numbered lists, then zeros."""
        places, _ = self.places(lists[:, None], torch.arange(width, device=lists.device))
        return self.values[places].long()


class DeviceSets:
    """Says whether a list holds a value. Values are not negative and fit 32 bits."""

    def __init__(self, lists: DeviceRagged) -> None:
        keys = ((lists.owners << 32) + lists.values[:-1]).sort().values
        self._keys = torch.cat([keys, keys.new_full((1,), 2**63 - 1)])

    def contains(self, lists: Tensor, values: Tensor) -> Tensor:
        """The arguments broadcast."""
        asked = (lists << 32) + values
        return self._keys[torch.searchsorted(self._keys, asked)] == asked
