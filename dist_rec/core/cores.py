"""How many cores this process may use, and how its threads wait for each other on them.

In a container the cores are its CPU quota. Libraries size their thread pools by the machine. So many threads
use up the quota early in each period, and are then all paused.

An idle thread of GNU OpenMP spins for milliseconds before it sleeps. Beside another busy process, it thereby
keeps the thread that it waits for off the core, in every one of torch's operators.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_spins_long = False


def shorten_spins() -> None:
    """Have idle threads sleep sooner, unless the user has chosen. Each library reads this as it loads."""
    global _spins_long
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # 2**20 cycles
    if not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
        os.environ["GOMP_SPINCOUNT"] = "1000"  # tens of microseconds, which bridge the gap between operators
        _spins_long = "torch" in sys.modules


@contextmanager
def short_spins() -> Iterator[None]:
    """Shorten the spins for a while, if torch was imported too early for `shorten_spins`.

    GNU OpenMP hardly spins while it has more threads than cores, so a thread holds a sleeping team of them.
    """
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as holder:
        if _spins_long and sys.platform == "linux":
            holder.submit(_start_team, len(os.sched_getaffinity(0)) + 1).result()
        yield


def _start_team(threads: int) -> None:
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:  # this torch has another OpenMP
        return
    openmp.GOMP_parallel(openmp.omp_get_thread_num, None, threads, 0)


@cache
def usable_cores() -> int:
    from joblib import cpu_count  # it imports NumPy, which `--help` must not wait for

    return cpu_count()


def fit_array_pools() -> None:
    """Shrink the pools of Arrow, and of each BLAS that is loaded, to the usable cores."""
    import pyarrow as pa
    from threadpoolctl import ThreadpoolController

    pa.set_cpu_count(min(pa.cpu_count(), usable_cores()))
    for pool in ThreadpoolController().select(user_api="blas").lib_controllers:
        pool.set_num_threads(min(pool.num_threads, usable_cores()))


@cache
def fit_thread_pools() -> None:
    """Shrink torch's pool too, which Numba and FAISS follow. It acts once, so that a later choice stands."""
    import scipy.linalg  # noqa: F401  # it has a BLAS of its own
    import torch

    if torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
    fit_array_pools()
