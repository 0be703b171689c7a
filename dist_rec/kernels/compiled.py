"""What the CPU kernels that Numba compiles have in common."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dist_rec.core.console import say

HAS_NUMBA = find_spec("numba") is not None  # a bare GPU machine need not have it
# Every fast-math flag but those that assume NaN away: a diverging run must still show.
FAST_MATH: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "arcp", "nsz"},
    "error_model": "numpy",
    "cache": True,
}


_inherited_numba = False


def _note_fork() -> None:
    global _inherited_numba
    _inherited_numba = "numba" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def can_run_parallel_kernels() -> bool:
    """Numba ends a forked process that uses its parent's OpenMP threads, even if it asks for only one."""
    is_compiled = os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"  # their vector type has no Python twin
    return HAS_NUMBA and is_compiled and not _inherited_numba


def parallel_lanes() -> int:
    """Set Numba to torch's number of threads. Returns an even number of lanes to divide the work into."""
    import numba
    import torch

    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # Numba may share torch's OpenMP, and resets its count when it starts
    return max(2, threads // 2 * 2)


def njit(
    cache: bool = False, includes: Sequence[str] = (), **options: Any
) -> Callable[[Callable[..., Any]], Any]:
    """Numba's decorator, but it compiles less, and a cache that is unwritable or damaged only costs time.

    Numba notices a change only to the function's own file. `includes` names the others that it has code from.
    Without Numba the function stays plain Python.
    """
    if not HAS_NUMBA:
        return lambda function: function
    import numba

    from dist_rec.kernels.compiler import Kernel, SharedCache

    def decorate(function: Callable[..., Any]) -> Any:
        if numba.config.DISABLE_JIT:
            return function
        kernel: Any = Kernel(function, targetoptions={"nopython": True, "no_cfunc_wrapper": True} | options)
        if cache:
            try:
                kernel._cache = SharedCache(function)  # what Numba's own cache=True sets
                kernel._cache.included = tuple(map(_file_digest, includes))
            except RuntimeError:  # Numba found no folder that it can write to
                _say_uncached()
        return kernel

    return decorate


def _file_digest(path: str) -> str:
    return sha256(Path(path).read_bytes()).hexdigest()


@cache
def _say_uncached() -> None:
    say("compiled kernels cannot be cached here; set NUMBA_CACHE_DIR to a writable folder to start faster")


@cache
def blas_pools() -> Any:
    import scipy.linalg  # noqa: F401  # loads the BLAS that Numba calls
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
