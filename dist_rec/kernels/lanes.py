"""Work divided into lanes, which run on as many threads as torch uses.

The kernels release the GIL. Numba's own parallel loops take several times as long to compile, and end a
forked process.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")


def in_lanes(work: Callable[[int], T], lanes: int) -> list[T]:
    """Return `work(lane)` for each lane. The calling thread takes the first."""
    if torch.get_num_threads() == 1:
        return [work(lane) for lane in range(lanes)]
    flushes_denormals = sys.float_info.min / 2 == 0

    def on_another_thread(lane: int) -> T:
        torch.set_flush_denormal(flushes_denormals)  # each thread has its own setting
        return work(lane)

    others = [_pool(os.getpid()).submit(on_another_thread, lane) for lane in range(1, lanes)]
    return [work(0), *(other.result() for other in others)]


def share_of(count: int, lane: int, lanes: int) -> slice:
    return slice(count * lane // lanes, count * (lane + 1) // lanes)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads. A pool starts a thread only if none is idle."""
    return ThreadPoolExecutor(os.cpu_count(), "lane")
