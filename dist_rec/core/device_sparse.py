"""Products of sparse matrices on a device, by sorting their terms. Their memory follows the terms alone.

A cell is named by a key, which has its list's number in the high half and its column in the low one. Terms
are added one by one in the order given, so a sum is the same in every run, and equals that of a plain loop.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ABOVE_ALL = 2**63 - 1
_LOW_HALF = 2**32 - 1


def keys_of(lists: Tensor, columns: Tensor) -> Tensor:
    """The arguments broadcast."""
    return (lists.long() << 32) + columns


def lists_and_columns(keys: Tensor) -> tuple[Tensor, Tensor]:
    return keys >> 32, keys & _LOW_HALF


def spans(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Join `range(start, start + length)` for each pair. Return each place's pair, and the places."""
    pairs = torch.repeat_interleave(lengths)
    shifts = starts + lengths - lengths.cumsum(0)
    return pairs, shifts[pairs].add_(torch.arange(len(pairs), device=pairs.device))


def sums_of_runs(terms: Tensor, lengths: Tensor) -> Tensor:
    """Add up [terms, width] in runs of these lengths."""
    if not len(terms):
        return terms.new_zeros(len(lengths), terms.shape[1])
    # Unlike `index_add_`, this uses no atomic additions, whose order would vary.
    return torch.segment_reduce(terms, "sum", lengths=lengths, unsafe=True)


class KeySet:
    """Ascending keys."""

    def __init__(self, keys: Tensor) -> None:
        self._keys = torch.cat([keys, keys.new_full((1,), _ABOVE_ALL)])

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return each key's place, and whether it is there. If not, the place may be one past the last."""
        places = torch.searchsorted(self._keys, keys)
        return places, self._keys[places] == keys

    def contains(self, keys: Tensor) -> Tensor:
        return self.find(keys)[1]


class Sums(NamedTuple):
    """The cells of a sparse matrix, in the order of their keys."""

    keys: Tensor
    values: Tensor  # [cells, width]

    @classmethod
    def of(cls, keys: Tensor, terms: Tensor) -> "Sums":
        keys, order = keys.sort(stable=True)
        keys, counts = keys.unique_consecutive(return_counts=True)
        return cls(keys, sums_of_runs(terms[order], counts))

    def at(self, keys: Tensor) -> Tensor:
        """Return the values of any cells. Those that it lacks are 0."""
        places, is_found = KeySet(self.keys).find(keys)
        values = torch.cat([self.values, self.values.new_zeros(1, self.values.shape[1])])
        return values[places.masked_fill_(~is_found, len(self.keys))]

    def ranked(self) -> "RankedCells":
        """Order each list by its first column of values, downwards. Equal ones stay in the order of keys."""
        lists = self.keys >> 32
        values = self.values[:, 0]
        # The bits of floats above 0 sort as the floats do, and the others are never chosen.
        bits = values.contiguous().view(torch.int32).clamp(min=0)
        order = keys_of(lists, 2**31 - 1 - bits).sort(stable=True).indices
        return RankedCells(self.keys[order], values[order], torch.searchsorted(lists, lists))


class RankedCells(NamedTuple):
    keys: Tensor
    values: Tensor
    firsts: Tensor  # for each cell, where its list begins

    def best(self, count: int, is_eligible: Tensor) -> Tensor:
        """Mark each list's `count` highest values above 0 among the eligible cells."""
        is_eligible = is_eligible & (self.values > 0)
        earlier = is_eligible.cumsum(0) - is_eligible.long()
        return is_eligible & (earlier - earlier[self.firsts] < count)
