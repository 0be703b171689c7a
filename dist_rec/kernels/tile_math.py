"""What the CPU kernels of the neural layers share: their options, small functions, and their memory."""

import math
from typing import Any

import numpy as np
from numba.extending import intrinsic
from numpy import ndarray as Array
from torch import Tensor

from dist_rec.kernels import products, simd
from dist_rec.kernels.compiled import FAST_MATH, njit
from dist_rec.kernels.simd import LANES, Floats, clamped, load, store, zeros

# Without `_nrt`, a slice is not counted as a reference to its array, and nothing can be allocated.
_SHARED = FAST_MATH | {"_nrt": False, "no_cfunc_wrapper": True}
# Options for a function that Python calls, and for one that only other kernels do. LLVM inlines the second,
# as Numba's own inlining compiles each use anew.
KERNEL: dict[str, Any] = _SHARED | {"nogil": True, "includes": (__file__, simd.__file__, products.__file__)}
INLINED: dict[str, Any] = _SHARED | {"cache": False, "no_cpython_wrapper": True, "forceinline": True}
TILE = 8 * products.ROWS  # rows that a kernel works on at a time


@njit(**INLINED)
def tanh(x: Floats) -> Floats:
    """The ratio of quartics in x squared with the least relative error up to 8. It is good to 4e-7."""
    x = clamped(x, 8)
    s = x * x
    odd = x * (1 + s * (0.134467945 + s * (0.00357431266 + s * (2.1939115e-5 + s * 1.52924482e-8))))
    even = 1 + s * (0.467801243 + s * (0.0261748023 + s * (0.00034157178 + s * 8.54768871e-7)))
    return odd / even


@intrinsic
def if_greater(typing: Any, one: Any, other: Any, chosen: Any, otherwise: Any) -> Any:
    """`np.where(one > other, chosen, otherwise)` for four runs of floats."""

    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])

    return one(one, other, chosen, otherwise), lowering


@njit(**INLINED)
def add_to(matrix: Array, row: int, column: int, floats: Floats) -> None:
    store(matrix, row, column, load(matrix, row, column, LANES) + floats)


@njit(**INLINED)
def clear(matrix: Array) -> None:
    for row in range(len(matrix)):
        for column in range(0, matrix.shape[1], LANES):
            store(matrix, row, column, zeros(LANES))


def aligned(*shape: int) -> Array:
    """An empty array that starts at a cache line. NumPy asks Linux for huge pages, and torch does not."""
    room = np.empty(math.prod(shape) + LANES, np.float32)
    first = -room.ctypes.data // 4 % LANES
    return room[first : first + len(room) - LANES].reshape(shape)


def aligned_zeros(*shape: int) -> Array:
    array = aligned(*shape)
    array.fill(0)
    return array


def aligned_copy(given: Array) -> Array:
    array = aligned(*given.shape)
    array[...] = given
    return array


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()
