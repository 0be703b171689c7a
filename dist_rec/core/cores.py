"""How many cores this process may use. In a container that is its CPU quota, not the machine's cores.

Libraries size their thread pools by the machine. So many threads use up the quota early in each period, and
are then all paused.
"""

from functools import cache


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
