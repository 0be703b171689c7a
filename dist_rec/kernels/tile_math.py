"""The arithmetic of the CPU kernels: tanh, and products of matrices that fit the cache.

BLAS first copies its operands into a layout of its own, which takes a fifth of its time at these sizes.
It also leaves the memory idle, and `multiply` uses that time to fetch what its caller needs next.

Matrices that are written, or multiplied from the right, have contiguous rows of a multiple of `LANES`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray as Array
from torch import Tensor

from dist_rec.kernels import simd
from dist_rec.kernels.compiled import FAST_MATH, njit
from dist_rec.kernels.simd import HAS_AVX512, LANES, Floats, cell, clamped, load, prefetch, store, zeros

# Options for a function that Python calls, and for one that only other kernels do. Without `_nrt`, a slice
# is not counted as a reference to its array, and nothing can be allocated.
PARALLEL: dict[str, Any] = FAST_MATH | {"parallel": True, "includes": (__file__, simd.__file__)}
KERNEL: dict[str, Any] = FAST_MATH | {"cache": False, "_nrt": False, "no_cpython_wrapper": True}
TILE = 64  # rows that a kernel works on at a time
WIDE = 64 if HAS_AVX512 else LANES  # four rows of so many sums fill half of the registers
_DEPTH = 64  # so many rows of a strip stay in the first cache


@njit(inline="always")
def tanh(x: Floats) -> Floats:
    """The ratio of quartics in x squared with the least relative error up to 8. It is good to 4e-7."""
    x = clamped(x, 8)
    s = x * x
    odd = x * (1 + s * (0.134467945 + s * (0.00357431266 + s * (2.1939115e-5 + s * 1.52924482e-8))))
    even = 1 + s * (0.467801243 + s * (0.0261748023 + s * (0.00034157178 + s * 8.54768871e-7)))
    return odd / even


def _strip_product(width: int) -> Callable[..., int]:
    @njit(inline="always")
    def strip(
        out: Array, left: Array, right: Array, column: int, adds: bool, ahead: Array, at: int, pace: int
    ) -> int:
        """`width` columns of `multiply`, four rows at a time. The last row may stand for several."""
        last = len(out) - 1
        for first in range(0, len(right), _DEPTH):
            for a in range(0, len(out), 4):
                b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
                of_a = of_b = of_c = of_d = zeros(width)
                for inner in range(first, min(first + _DEPTH, len(right))):
                    weights = load(right, inner, column, width)
                    of_a = of_a + cell(left, a, inner) * weights
                    of_b = of_b + cell(left, b, inner) * weights
                    of_c = of_c + cell(left, c, inner) * weights
                    of_d = of_d + cell(left, d, inner) * weights
                    prefetch(ahead, 0, at)
                    at += pace
                if adds or first:
                    of_a = of_a + load(out, a, column, width)
                    of_b = of_b + load(out, b, column, width)
                    of_c = of_c + load(out, c, column, width)
                    of_d = of_d + load(out, d, column, width)
                store(out, a, column, of_a)
                store(out, b, column, of_b)
                store(out, c, column, of_c)
                store(out, d, column, of_d)
        return at

    return strip


_wide_strip, _narrow_strip = _strip_product(WIDE), _strip_product(LANES)


@njit(**KERNEL)
def multiply(out: Array, left: Array, right: Array, adds: bool, ahead: Array) -> None:
    """Write `left @ right` to `out`, or add it. Meanwhile the contiguous `ahead` comes into the cache."""
    columns = right.shape[1]
    wide = columns // WIDE * WIDE
    turns = (wide // WIDE + (columns - wide) // LANES) * ((len(out) + 3) // 4) * len(right)
    at, pace = 0, min(LANES, -(-ahead.size // max(1, turns)))
    for column in range(0, wide, WIDE):
        at = _wide_strip(out, left, right, column, adds, ahead, at, pace)
    for column in range(wide, columns, LANES):
        at = _narrow_strip(out, left, right, column, adds, ahead, at, pace)


def aligned(*shape: int) -> Array:
    """An empty array that starts at a cache line. NumPy asks Linux for huge pages, and torch does not."""
    room = np.empty(math.prod(shape) + LANES, np.float32)
    first = -room.ctypes.data // 4 % LANES
    return room[first : first + len(room) - LANES].reshape(shape)


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()
