"""The CNN's three blocks for scoring many pairs on a CPU, compiled by Numba.

A thread takes one pair through all blocks, so its maps stay in cache. The second and third use Winograd's
F(2 x 2, 3 x 3): 16 products in place of 36 give the four cells that one pooling takes.

A map is [row, parity of the column, half of the column x channel], with a border of zeros. Every
loop of the transforms then runs over one long stretch of memory.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import Tensor

from dist_rec.kernels.compiled import FAST_MATH, blas_pools, njit

_WIDE = 32  # channels of the first two blocks
_STRIP = 128  # cells that are transformed at a time
# Winograd's transforms. Each line of the input's is one row or column plus or minus another.
_OF_FILTERS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], f32)
_FIRST, _SECOND, _SIGN = (0, 1, 2, 1), (2, 2, 1, 3), (-1.0, 1.0, -1.0, -1.0)


def fill_features(
    features: Tensor, encoded: Tensor, sides: Array, reached: Array, folded: list[tuple[Tensor, Tensor]]
) -> None:
    """What `fill_in_tiles` does."""
    (first, *others), biases = ([part.numpy() for part in parts] for parts in zip(*folded, strict=True))
    filters = [first.reshape(_WIDE, 9).T.copy()] + [
        (_OF_FILTERS @ one @ _OF_FILTERS.T).transpose(2, 3, 1, 0).reshape(16, _WIDE, -1).copy()
        for one in others
    ]
    arrays, threads = (features.numpy(), encoded.numpy(), sides, reached), torch.get_num_threads()
    with blas_pools().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda lane: _lane(*arrays, (*filters,), (*biases,), lane, threads), range(threads)))


@njit(inline="always", **FAST_MATH)
def _pooled(a: f32, b: f32, c: f32, d: f32, bias: f32) -> f32:
    """A NaN among the weights reaches all four, and passes."""
    top, bottom = a if a > b else b, c if c > d else d
    value = (top if top > bottom else bottom) + bias
    return f32(0) if value < 0 else value


@njit(inline="always", **FAST_MATH)
def _taps(w: Array, n: int, upper: tuple, middle: tuple, lower: tuple) -> f32:
    total = w[0, n] * upper[0] + w[1, n] * upper[1] + w[2, n] * upper[2]
    total += w[3, n] * middle[0] + w[4, n] * middle[1] + w[5, n] * middle[2]
    return total + w[6, n] * lower[0] + w[7, n] * lower[1] + w[8, n] * lower[2]


@njit(inline="always", **FAST_MATH)
def _four(matrix: Array, row: int, at: int) -> tuple:
    return matrix[row, at], matrix[row, at + 1], matrix[row, at + 2], matrix[row, at + 3]


@njit(**FAST_MATH)
def _first_block(matrix: Array, w: Array, bias: Array, rows: int, columns: int, out: Array) -> None:
    for row in range(rows):
        for column in range(columns):
            a, b = _four(matrix, 2 * row, 2 * column), _four(matrix, 2 * row + 1, 2 * column)
            c, d = _four(matrix, 2 * row + 2, 2 * column), _four(matrix, 2 * row + 3, 2 * column)
            parity, start = (column + 1) % 2, (column + 1) // 2 * _WIDE
            for n in range(len(bias)):
                left, right = _taps(w, n, a[:3], b[:3], c[:3]), _taps(w, n, a[1:], b[1:], c[1:])
                below, across = _taps(w, n, b[:3], c[:3], d[:3]), _taps(w, n, b[1:], c[1:], d[1:])
                out[row + 1, parity, np.uint64(start + n)] = _pooled(left, right, below, across, bias[n])


@njit(**FAST_MATH)
def _transform(maps: Array, row: int, size: int, inputs: Array, start: int) -> None:
    """The 16 inputs of the products, for a row of pooled cells."""
    for down in range(4):
        upper, lower, sign = 2 * row + _FIRST[down], 2 * row + _SECOND[down], f32(_SIGN[down])
        for along in range(4):
            left, right, turn = _FIRST[along], _SECOND[along], f32(_SIGN[along])
            a, b = maps[upper, left % 2, left // 2 * _WIDE :], maps[lower, left % 2, left // 2 * _WIDE :]
            c, d = maps[upper, right % 2, right // 2 * _WIDE :], maps[lower, right % 2, right // 2 * _WIDE :]
            out = inputs[4 * down + along, start:]
            for n in range(size):
                out[n] = a[n] + sign * b[n] + turn * (c[n] + sign * d[n])


@njit(inline="always", **FAST_MATH)
def _two(p: Array, first: int, n: int) -> tuple[f32, f32]:
    return p[first, n] + p[first + 1, n] + p[first + 2, n], p[first + 1, n] - p[first + 2, n] - p[
        first + 3, n
    ]


@njit(**FAST_MATH)
def _block(
    maps: Array, filters: Array, biases: Array, rows: int, columns: int, room: Array, out: Array
) -> None:
    """`out` is [row x column x channel]; `biases` repeat to the length of a strip."""
    inputs, products, channels, step = room[0], room[1], filters.shape[2], max(1, _STRIP // columns)
    for first in range(0, rows, step):
        cells = min(step, rows - first) * columns
        for row in range(cells // columns):
            _transform(maps, first + row, columns * _WIDE, inputs, row * columns * _WIDE)
        for part in range(16):
            product = products[part, : cells * channels].reshape(cells, channels)
            np.dot(inputs[part, : cells * _WIDE].reshape(cells, _WIDE), filters[part], product)
        strip = out[first * columns * channels :]
        for n in range(cells * channels):
            (a, e), (b, f) = _two(products, 0, n), _two(products, 4, n)
            (c, g), (d, h) = _two(products, 8, n), _two(products, 12, n)
            strip[n] = _pooled(a + b + c, b - c - d, e + f + g, f - g - h, biases[n])


@njit(nogil=True, **FAST_MATH)
def _lane(
    features: Array,
    encoded: Array,
    sides: Array,
    reached: Array,
    filters: tuple,
    biases: tuple,
    lane: int,
    lanes: int,
) -> None:
    terms, channels = encoded.shape[1], features.shape[1]
    matrix, size = np.zeros((terms + 2, terms + 2), f32), max(_STRIP, terms) * _WIDE
    first = np.zeros((terms // 2 + 2, 2, (terms // 4 + 2) * _WIDE), f32)
    second = np.zeros((terms // 4 + 2, 2, (terms // 8 + 2) * _WIDE), f32)
    room, pooled = np.empty((2, 16, size + 48), f32), np.empty((terms // 4) ** 2 * _WIDE, f32)
    repeated = np.empty((2, size), f32)
    for n in range(size):
        repeated[0, n], repeated[1, n] = biases[1][n % _WIDE], biases[2][n % channels]
    for pair in range(lane, len(features), lanes):
        # The rows and columns that are needed of each map, from the last to the matrix.
        rows3, columns3 = reached[0, pair], reached[1, pair]
        rows2, columns2 = min(2 * rows3 + 1, terms // 4), min(2 * columns3 + 1, terms // 4)
        rows1, columns1 = min(2 * rows2 + 1, terms // 2), min(2 * columns2 + 1, terms // 2)
        matches = np.dot(
            encoded[sides[0, pair], : 2 * rows1 + 1], encoded[sides[1, pair], : 2 * columns1 + 1].T
        )
        for row in range(len(matches)):
            for column in range(matches.shape[1]):
                matrix[row + 1, column + 1] = matches[row, column]
        _first_block(matrix, filters[0], biases[0], rows1, columns1, first)
        _block(first, filters[1], repeated[0], rows2, columns2, room, pooled)
        for cell in range(rows2 * columns2):
            row, column = cell // columns2 + 1, cell % columns2 + 1
            for n in range(_WIDE):
                second[row, column % 2, np.uint64(column // 2 * _WIDE + n)] = pooled[
                    np.uint64(cell * _WIDE + n)
                ]
        _block(second, filters[2], repeated[1], rows3, columns3, room, pooled)
        for cell in range(rows3 * columns3):
            for n in range(channels):
                features[pair, n, cell // columns3, cell % columns3] = pooled[cell * channels + n]
