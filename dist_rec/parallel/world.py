"""This process's place among the workers, and its device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")
_LONGEST_WAIT = timedelta(days=7)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None  # of its collectives, if not the default one

    @classmethod
    def current(cls, device: torch.device) -> "World":
        return cls(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(device)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: np.ndarray | list[float]) -> np.ndarray:
        """Add over the ranks, in double precision."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            totals = totals.to(self.device)  # NCCL reduces only what is on the GPU
            dist.all_reduce(totals, group=self.group)
        return totals.cpu().numpy()

    def add_up(self, values: torch.Tensor) -> torch.Tensor:
        """Add a contiguous tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(moved := values.to(self.device), group=self.group)
            values.copy_(moved)
        return values

    def take_first(self, values: torch.Tensor) -> None:
        """Overwrite a contiguous tensor on the device with the first rank's."""
        if self.size > 1:
            dist.broadcast(values, src=0, group=self.group)

    def any(self, flag: bool) -> bool:
        return bool(self.sum([flag])[0])

    def barrier(self) -> None:
        self.any(False)

    @contextmanager
    def waiting_for_first(self) -> Iterator[None]:
        """The ranks leave the block together, even if the first outlasts the collectives' timeout."""
        if self.size == 1:
            yield
            return
        patient = dist.new_group(timeout=_LONGEST_WAIT)
        token = torch.zeros(1, device=self.device)
        dist.all_reduce(token, group=patient)  # NCCL connects at first use, under the usual timeout
        yield
        dist.all_reduce(token, group=patient)
        token.cpu()  # on a GPU the call only queues the wait
        dist.destroy_process_group(patient)

    def from_first(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.group)
        return values[0]

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and nothing on the others."""
        if self.size == 1:
            return [value]
        values = cast(list[T], [None] * self.size) if self.leads else None
        dist.gather_object(value, values, dst=0, group=self.group)
        return values or []

    def joined_on_first(self, values: Sequence[T]) -> list[T]:
        """Return all ranks' values on the first. They travel one at a time, since sending copies them."""
        longest = max(self.gather(len(values)))
        turns = [self.gather_on_first(values[turn : turn + 1]) for turn in range(longest)]
        return [value for theirs in zip(*turns, strict=True) for turn in theirs for value in turn]

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = cast(list[T], [None] * self.size)
        dist.all_gather_object(values, value, group=self.group)
        return values

    def exchange(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send `arrays[r]` to rank `r`, and return what each rank sent here. All are flat and of one type."""
        if self.size == 1:
            return list(arrays)
        sent = [len(array) for array in arrays]
        expected = [theirs[self.rank] for theirs in self.gather(sent)]
        values = torch.from_numpy(np.concatenate(arrays)).to(self.device)
        received = values.new_empty(sum(expected))
        dist.all_to_all_single(received, values, expected, sent, group=self.group)
        return np.split(received.cpu().numpy(), np.cumsum(expected)[:-1])
