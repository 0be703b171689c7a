"""What the CPU kernels that Numba compiles have in common."""

import os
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


def can_run_vector_kernels() -> bool:
    """The vector type of `kernels/simd.py` has no twin in Python."""
    return HAS_NUMBA and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"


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
