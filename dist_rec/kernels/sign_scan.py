"""Estimating every item's score from one bit for each direction, and scoring the best estimates exactly.

Items are coded in blocks of `LANES`, each an array of [`WORDS` + 1, `LANES`] 32-bit words, so that one
instruction works on a word of all its items. The last word has an item's bias and scale, as bfloat16.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray as Array

from dist_rec.kernels import simd, top_k
from dist_rec.kernels.compiled import njit
from dist_rec.kernels.simd import LANES, prefetch, repeated
from dist_rec.kernels.top_k import holds

WORDS = 8
BITS = 32 * WORDS
_PLANES = 3  # bits of each of a query's numbers
_STEP = 0.586  # between its levels, in standard deviations: the best for normal numbers
_TILE = 48  # blocks that all queries scan while they are in the first-level cache
_AHEAD = 32  # blocks that are fetched early; with 8, one query takes a quarter longer
_LOW_HALF = 2**32 - 1
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


@intrinsic
def _estimate_block(
    typing: Any, blocks: Any, popularity: Any, block: Any, planes: Any, numbers: Any, estimates: Any
) -> Any:
    """Write one block's `estimates`, and return a bit for each that reaches the bar.

    `numbers` are the query's gain, its shift of the weight of popularity, and the bar.
    """

    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def address(argument: int, kind: Any, place: Any) -> Any:
            data = context.make_array(signature.args[argument])(context, builder, values[argument]).data
            return builder.gep(builder.bitcast(data, kind.as_pointer()), [place], source_etype=kind)

        def load(argument: int, kind: Any, place: Any) -> Any:
            return builder.load(address(argument, kind, place), align=4, typ=kind)

        def floats(bits: Any) -> Any:
            return builder.bitcast(bits, _FLOATS)

        block = values[2]
        first = builder.mul(block, block.type(WORDS + 1))
        *words, last = (load(0, _INTS, builder.add(first, block.type(word))) for word in range(WORDS + 1))
        count_ones = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_INTS, [_INTS]), f"llvm.ctpop.v{LANES}i32"
        )
        differing = _INTS(None)
        for plane in reversed(range(_PLANES)):
            differing = builder.add(differing, differing)
            for number, word in enumerate(words):
                signs = repeated(builder, load(3, _INT, _INT(plane * WORDS + number)))
                differing = builder.add(differing, builder.call(count_ones, [builder.xor(word, signs)]))
        most = _INTS([(2**_PLANES - 1) * BITS // 2] * LANES)
        agreement = builder.sitofp(builder.sub(most, differing), _FLOATS)
        gain, shift, bar = cgutils.unpack_tuple(builder, values[4])
        scales = builder.fmul(floats(builder.shl(last, _INTS([16] * LANES))), repeated(builder, gain))
        biases = floats(builder.and_(last, _INTS([-(2**16)] * LANES)))
        # Without a shift, reading the first block again spares the memory bus.
        place = builder.select(builder.fcmp_ordered("==", shift, shift.type(0)), block.type(0), block)
        biases = builder.fadd(biases, builder.fmul(load(1, _FLOATS, place), repeated(builder, shift)))
        found = builder.fadd(builder.fmul(agreement, scales), biases)
        builder.store(found, address(5, _FLOATS, _INT(0)), align=4)
        reaching = builder.fcmp_ordered(">", found, repeated(builder, bar))
        return builder.zext(builder.bitcast(reaching, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(blocks, popularity, types.int64, planes, numbers, estimates), lowering


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, _, values: builder.cttz(values[0], ir.IntType(1)(0))


@njit(nogil=True, cache=True, includes=[simd.__file__, top_k.__file__])
def best_estimates(
    blocks: Array,
    popularity: Array,
    queries: Array,
    shifts: Array,
    allowed: Array,
    hidden: Array,
    bounds: Array,
    listed: Array,
    estimated: Array,
) -> None:
    """Fill each row of `listed` with its query's best eligible items by estimate, ascending, then with -1.

    `estimated` gets their estimates, of equal ones the lower item wins, and the mask and the sorted
    exclusions are as in `top_k`.
    """
    count, size = listed.shape
    planes = np.zeros((count, _PLANES * WORDS), np.int32)
    gains = np.empty(count, np.float32)
    for row in range(count):
        gains[row] = _code_query(queries[row], planes[row])
    keys = np.empty((count, size + size // 2 + LANES), np.int64)
    lengths = np.zeros(count, np.int64)
    bars = np.full(count, -np.inf, np.float32)
    estimates = np.empty(LANES, np.float32)
    bits = estimates.view(np.int32)
    lines = blocks.reshape(len(blocks), -1)
    tile = _TILE if count > 1 else len(blocks)
    for first in range(0, len(blocks), tile):
        for row in range(count):
            signs = planes[row]
            left_out = hidden[bounds[row] : bounds[row + 1]]
            length = lengths[row]
            bar = bars[row]
            for block in range(first, min(first + tile, len(blocks))):
                if row == 0:
                    for word in range(WORDS + 1):
                        prefetch(lines, block + _AHEAD, word * LANES)
                numbers = gains[row], shifts[row], bar
                reaching = _estimate_block(blocks, popularity, block, signs, numbers, estimates)
                while reaching:
                    lane = lowest_bit(reaching)
                    reaching &= reaching - 1
                    item = block * LANES + lane
                    if (not len(allowed) or allowed[item]) and not holds(left_out, item):
                        keys[row, length] = (_flipped(bits[lane]) << 32) + _LOW_HALF - item
                        length += 1
                if length > size + size // 2:
                    bits[0] = _flipped(_keep_highest(keys[row, :length], size) >> 32)
                    bar = estimates[0]
                    length = size
            lengths[row] = length
            bars[row] = bar
    for row in range(count):
        if lengths[row] > size:
            _keep_highest(keys[row, : lengths[row]], size)
        listed[row] = -1
        estimated[row] = -np.inf
        for place in range(min(size, lengths[row])):
            listed[row, place] = _LOW_HALF - (keys[row, place] & _LOW_HALF)
            bits[0] = _flipped(keys[row, place] >> 32)
            estimated[row, place] = estimates[0]


@njit(inline="always")
def _flipped(bits: Any) -> Any:
    """Make the bits of a float sort as the float does. It is its own inverse."""
    return np.int64(bits) ^ ((np.int64(bits) >> 31) & (2**31 - 1))


@njit(nogil=True, cache=True)
def _keep_highest(keys: Array, size: int) -> int:
    """Move the `size` highest of the distinct `keys` to the front, in their order, and return the lowest.

    Bisecting by counts has no unpredictable branch, so it is several times as fast as a partition.
    """
    low = high = keys[0]
    for place in range(len(keys)):
        low = min(low, keys[place])
        high = max(high, keys[place])
    while True:
        bar = (low >> 1) + (high >> 1) + ((low | high) & 1)
        reaching = 0
        for place in range(len(keys)):
            reaching += keys[place] >= bar
        if reaching == size:
            break
        if reaching > size:
            low = bar
        else:
            high = bar - 1
    kept = 0
    for place in range(len(keys)):
        key = keys[place]
        keys[np.uint64(kept)] = key
        kept += key >= bar
    lowest = keys[0]
    for place in range(size):
        lowest = min(lowest, keys[place])
    return lowest


@njit(nogil=True, cache=True, error_model="numpy")
def _code_query(query: Array, planes: Array) -> float:
    """Set the bits of the query's levels in `planes`, and return the gain that keeps its length."""
    squares = 0.0
    for value in query:
        squares += value * value
    if not 0 < squares < np.inf:
        return 0.0
    step = _STEP * (squares / BITS) ** 0.5
    product = 0.0
    for place in range(BITS):
        level = min(max(int(np.floor(query[place] / step)) + 2 ** (_PLANES - 1), 0), 2**_PLANES - 1)
        product += query[place] * (level - (2**_PLANES - 1) / 2)
        for plane in range(_PLANES):
            planes[plane * WORDS + place // 32] |= (level >> plane & 1) << place % 32
    return squares / product


@intrinsic
def _widened(typing: Any, number: Any) -> Any:
    """Return a float32 as it is, or the one that the bits of a bfloat16 stand for."""

    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if number == types.float32:
            return values[0]
        return builder.bitcast(builder.shl(builder.zext(values[0], _INT), _INT(16)), ir.FloatType())

    return types.float32(number), lowering


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, includes=[simd.__file__])
def listed_products(queries: Array, items: Array, listed: Array, bounds: Array) -> Array:
    """Return [queries, listed, parts], as `top_k.part_products` does, from rows that are not in the cache.

    `items` are float32, or the bits of bfloat16.
    """
    count, size = listed.shape
    scores = np.zeros((count, size, len(bounds) - 1), np.float32)
    for row in range(count):
        for place in range(size):
            if place + 2 < size and listed[row, place + 2] >= 0:
                for column in range(0, items.shape[1], 64 // items.itemsize):
                    prefetch(items, listed[row, place + 2], column)
            item = listed[row, place]
            for part in range(len(bounds) - 1 if item >= 0 else 0):
                total = np.float32(0)
                for column in range(np.uint64(bounds[part]), np.uint64(bounds[part + 1])):
                    total += queries[row, column] * _widened(items[np.uint64(item), column])
                scores[row, place, part] = total
    return scores
