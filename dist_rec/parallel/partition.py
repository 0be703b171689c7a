"""The rows of a table divided among ranks, and the collectives that reach another rank's rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class Partition:
    """Each rank owns one contiguous range. Every rank must call the methods that take tensors, in step.

    With one rank, they communicate nothing.
    """

    rows: int
    rank: int = 0
    ranks: int = 1

    @property
    def bounds(self) -> list[int]:
        return [rank * self.rows // self.ranks for rank in range(self.ranks + 1)]

    @property
    def own(self) -> slice:
        return slice(self.rank * self.rows // self.ranks, (self.rank + 1) * self.rows // self.ranks)

    @property
    def own_count(self) -> int:
        return self.own.stop - self.own.start

    def owners(self, numbers: Tensor) -> Tensor:
        return ((numbers + 1) * self.ranks - 1) // self.rows

    def own_blocks(self, size: int = _BLOCK_ROWS) -> Iterator[slice]:
        """This rank's rows, numbered from 0."""
        return (slice(start, min(start + size, self.own_count)) for start in range(0, self.own_count, size))

    def random_rows(self, width: int, *seeds: int) -> Tensor:
        """This rank's rows of a standard normal table that is the same for any number of ranks."""
        own = self.own
        table = torch.empty(self.own_count, width)
        for first in range(own.start - own.start % _BLOCK_ROWS, own.stop, _BLOCK_ROWS):
            seed = int(np.random.SeedSequence([*seeds, first]).generate_state(1)[0])
            count = min(_BLOCK_ROWS, self.rows - first)
            block = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
            start, stop = max(first, own.start), min(first + count, own.stop)
            table[start - own.start : stop - own.start] = block[start - first : stop - first]
        return table

    def total(self, values: Tensor) -> Tensor:
        """Add a contiguous tensor over the ranks, in place."""
        if self.ranks > 1:
            dist.all_reduce(values)
        return values

    def largest(self, value: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(value, dist.ReduceOp.MAX)
        return value

    def from_first(self, values: Tensor) -> Tensor:
        values = values.contiguous()
        if self.ranks > 1:
            dist.broadcast(values, src=0)
        return values

    def swap(self, values: Tensor) -> Tensor:
        """Send the n-th equal part of `values` to rank n, and return the parts received. It does not sync."""
        if self.ranks == 1:
            return values
        values = values.contiguous()
        received = torch.empty_like(values)
        dist.all_to_all_single(received, values)
        return received

    def send(self, values: Tensor, counts: list[int], expected: list[int]) -> Tensor:
        """`swap` for parts of any length: `counts` rows go to each rank, and `expected` come from each."""
        if self.ranks == 1:
            return values
        received = values.new_empty(sum(expected), *values.shape[1:])
        dist.all_to_all_single(received, values.contiguous(), expected, counts)
        return received

    def lengths(self, part: Tensor) -> list[int]:
        """Of every rank's `part`."""
        if self.ranks == 1:
            return [len(part)]
        return self.swap(torch.full((self.ranks,), len(part), device=part.device)).tolist()

    def joined(self, part: Tensor, lengths: list[int] | None = None) -> Tensor:
        """Every rank's `part`, one rank after another."""
        if self.ranks == 1:
            return part
        lengths = lengths or self.lengths(part)
        padded = part.new_zeros(max(lengths), *part.shape[1:])
        padded[: len(part)] = part
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded)
        return torch.cat([received[:length] for received, length in zip(parts, lengths, strict=True)])

    def _requests(self, numbers: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The rows that the ranks ask of this one, with how many it asks of each and each asks of it."""
        counts = torch.bincount(self.owners(numbers), minlength=self.ranks)
        asking, asked = torch.stack([counts, self.swap(counts)]).tolist()
        return self.send(numbers, asking, asked) - self.own.start, asking, asked

    def fetch(self, numbers: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        """The rows of the sorted `numbers`. Their owners `read` them, numbering their own rows from 0."""
        if self.ranks == 1:
            return read(numbers)
        rows, asking, asked = self._requests(numbers)
        return self.send(read(rows), asked, asking)

    def add(self, table: Tensor, numbers: Tensor, values: Tensor) -> None:
        """Add `values` to the rows of the sorted `numbers`, in their owners' parts of `table`."""
        if self.ranks > 1:
            numbers, asking, asked = self._requests(numbers)
            values = self.send(values, asking, asked)
        table.index_add_(0, numbers, values)
