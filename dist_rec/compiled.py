"""What the CPU kernels that Numba compiles have in common."""

import os
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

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


@cache
def blas_pools() -> Any:
    import scipy.linalg  # noqa: F401  # loads the BLAS that Numba calls
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
