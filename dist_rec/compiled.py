"""What the CPU kernels that Numba compiles have in common."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from dist_rec.console import say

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
    return HAS_NUMBA and not _inherited_numba


def njit(cache: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Numba's decorator, but a cache that is unwritable, full or damaged only costs a compilation."""
    import numba

    def decorate(function: Callable[..., Any]) -> Any:
        kernel: Any = numba.njit(**options)(function)
        if cache and not numba.config.DISABLE_JIT:
            try:
                kernel._cache = _forgiving_cache()(function)  # what Numba's own cache=True sets
            except RuntimeError:  # Numba found no folder that it can write to
                _say_uncached()
        return kernel

    return decorate


@cache
def _forgiving_cache() -> type:
    from numba.core.caching import FunctionCache

    class ForgivingCache(FunctionCache):
        def load_overload(self, signature: Any, context: Any) -> Any:
            try:
                return super().load_overload(signature, context)
            except Exception:  # a damaged entry can raise anything
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, signature: Any, compiled: Any) -> None:
            with suppress(OSError):
                super().save_overload(signature, compiled)

    return ForgivingCache


@cache
def _say_uncached() -> None:
    say("compiled kernels cannot be cached here; set NUMBA_CACHE_DIR to a writable folder to start faster")


@cache
def blas_pools() -> Any:
    import scipy.linalg  # noqa: F401  # loads the BLAS that Numba calls
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
