"""What the CPU kernels that Numba compiles have in common."""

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


@cache
def blas_pools() -> Any:
    import scipy.linalg  # noqa: F401  # loads the BLAS that Numba calls
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
