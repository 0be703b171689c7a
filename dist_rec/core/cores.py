"""How many cores this process may use, and how its threads wait for each other on them.

In a container the cores are its CPU quota. Libraries size their thread pools by the machine. So many threads
use up the quota early in each period, and are then all paused.

An idle thread of GNU OpenMP spins for milliseconds before it sleeps. Beside another busy process, it thereby
keeps the thread that it waits for off the core, in every one of torch's operators.
"""

import os
from functools import cache


def shorten_spins() -> None:
    """Have idle threads sleep sooner, unless the user has chosen. Each library reads this as it loads."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # 2**20 cycles
    if not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
        os.environ["GOMP_SPINCOUNT"] = "1000"  # tens of microseconds, which bridge the gap between operators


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
