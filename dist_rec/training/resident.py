"""A rank's share of the data, kept on its device if it fits there, and else streamed in large blocks."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
import torch

from dist_rec.core.threads import ahead
from dist_rec.parallel.world import World
from dist_rec.storage.shards import Share, read_pieces

T = TypeVar("T")
_HOST_BYTES = 2**30
_SHARE_OF_GPU = 0.25
_BLOCKS_THAT_FIT = 4  # one is in use, the next is being loaded, and loading needs room of its own


def room_for_data(device: torch.device) -> int:
    """In bytes. It does not depend on what is free, since a resumed run must cut the same blocks."""
    if device.type == "cpu":
        return _HOST_BYTES
    return int(_SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory)


class ResidentShare(Generic[T]):
    """`load` puts some tables on the device, to be dealt into so many steps.

    A share's rows are in hash order, so each block is a random sample of it.
    """

    def __init__(
        self,
        share: Share,
        steps: int,
        total_bytes: int,
        load: Callable[[Iterator[pa.Table], int], T],
        world: World,
    ) -> None:
        """`total_bytes` is what the shares of all ranks take once they are loaded."""
        self._share = share
        self._steps = steps
        self._load = load
        self._device = world.device
        excess = total_bytes / world.sum([room_for_data(world.device)])[0]
        self._blocks = 1 if excess <= 1 else min(steps, math.ceil(_BLOCKS_THAT_FIT * excess))
        self._kept: T | None = None

    def epoch(self, rng: np.random.Generator, start: int) -> Iterator[tuple[T, range]]:
        """The blocks that have steps from `start` on, each with all its steps. All ranks' `rng` is alike."""
        if self._blocks == 1:
            if self._kept is None:
                self._kept = self._loaded(0, self._steps)
            yield self._kept, range(self._steps)
            return
        planned, first = [], 0
        for block in rng.permutation(self._blocks).tolist():
            steps = range(first, first + len(self._part(self._steps, block)))
            first = steps.stop
            if steps.stop > start:
                planned.append((block, steps))
        loaded = ((self._loaded(block, len(steps)), steps) for block, steps in planned)
        if self._device.type == "cpu":  # a thread would only take a core from the model
            yield from loaded
        else:
            yield from ahead(loaded, 1, start=partial(torch.cuda.set_device, torch.cuda.current_device()))

    def _part(self, count: int, block: int) -> range:
        return range(block * count // self._blocks, (block + 1) * count // self._blocks)

    def _loaded(self, block: int, steps: int) -> T:
        pieces = self._share.pieces
        part = self._part(len(pieces), block)
        return self._load(read_pieces(pieces[part.start : part.stop], self._share.columns), steps)
