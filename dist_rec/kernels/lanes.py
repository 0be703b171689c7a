"""Work divided into lanes, which run on as many threads as torch uses.

The kernels release the GIL. Numba's own parallel loops take several times as long to compile, and end a
forked process.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")
_TEAM_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def in_lanes(work: Callable[[int], T], lanes: int) -> list[T]:
    """Return `work(lane)` for each lane."""
    if torch.get_num_threads() == 1:
        return [work(lane) for lane in range(lanes)]
    outcomes = [Future[T]() for _ in range(lanes)]
    waiting = iter(range(lanes))
    flushes = _flushes_denormals()

    def take_lanes(_: object) -> None:
        flushed = _flushes_denormals()  # each thread has its own setting
        torch.set_flush_denormal(flushes)
        for lane in waiting:
            try:
                outcomes[lane].set_result(work(lane))
            except BaseException as error:  # it cannot pass through OpenMP
                outcomes[lane].set_exception(error)
        torch.set_flush_denormal(flushed)

    # Torch's own threads spin after each operator, and would keep any others off the cores.
    if openmp := _torchs_openmp():
        openmp.GOMP_parallel(_TEAM_WORK(take_lanes), None, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(lanes) as threads:
            threads.map(take_lanes, range(lanes))
    return [outcome.result() for outcome in outcomes]


def share_of(count: int, lane: int, lanes: int) -> slice:
    return slice(count * lane // lanes, count * (lane + 1) // lanes)


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


@cache
def _torchs_openmp() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD) if sys.platform == "linux" else None
    except OSError:  # this torch has another OpenMP
        return None
