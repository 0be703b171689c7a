"""Products of matrices that fit the cache, for other kernels to call.

BLAS first copies its operands into a layout of its own, which takes a fifth of its time at these sizes.
It also leaves the memory idle, and `multiply` uses that time to fetch what its caller needs next.

This is written in LLVM's own language. Through Numba, the inner loop has too few registers left for its
addresses, and each use takes a second to compile.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dist_rec.kernels.simd import HAS_AVX512, LANES, prefetch_address, repeated

ROWS = 6  # of a block, whose sums fill twelve registers
_WIDTHS = (2 * LANES, LANES) if HAS_AVX512 else (LANES,)
_INDEX = ir.IntType(64)
_INT = ir.IntType(32)
_POINTER = ir.FloatType().as_pointer()


@intrinsic
def multiply(typing: Any, out: Any, left: Any, right: Any, adds: Any, ahead: Any) -> Any:
    """Write `left @ right` to `out`, or add it. Meanwhile the contiguous `ahead` comes into the cache.

    `out` and `right` have contiguous rows, and `right` has a multiple of `LANES` columns. The sizes are
    those of `right` and the length of `out`, so the other matrices may be wider. Nothing is checked.
    """
    return types.void(out, left, right, types.boolean, ahead), _lower


def _lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
    out, left, right, ahead = (
        context.make_array(signature.args[n])(context, builder, values[n]) for n in (0, 1, 2, 4)
    )
    rows, _ = cgutils.unpack_tuple(builder, out.shape)
    depth, columns = cgutils.unpack_tuple(builder, right.shape)
    (out_stride, _), left_strides, (right_stride, _) = (
        [builder.ashr(stride, _INDEX(2)) for stride in cgutils.unpack_tuple(builder, matrix.strides)]
        for matrix in (out, left, right)
    )
    # Each turn of a block's loop moves `pace` floats through `ahead`.
    turns = builder.udiv(builder.mul(builder.mul(rows, columns), depth), _INDEX(ROWS * _WIDTHS[0]))
    turns = builder.add(turns, _INDEX(1))
    pace = builder.udiv(builder.add(ahead.nitems, builder.sub(turns, _INDEX(1))), turns)
    pace = _least(builder, pace, _INDEX(LANES))
    fetched = cgutils.alloca_once_value(builder, ahead.data)

    with cgutils.for_range_slice(builder, _INDEX(0), rows, _INDEX(ROWS)) as (row, _):
        out_rows = _stepped(builder, out.data, row, out_stride)
        left_rows = _stepped(builder, left.data, row, left_strides[0])
        last_row = builder.sub(builder.sub(rows, row), _INDEX(1))
        first = _INDEX(0)
        for width in _WIDTHS:
            end = builder.and_(columns, _INDEX(-width))
            with cgutils.for_range_slice(builder, first, end, _INDEX(width)) as (column, _):
                operands = [
                    *(builder.gep(out_rows, [column]), out_stride),
                    *(left_rows, *left_strides),
                    *(builder.gep(right.data, [column]), right_stride),
                    *(last_row, depth, values[3], builder.load(fetched), pace),
                ]
                builder.store(builder.call(_block(builder.module, width), operands), fetched)
            first = end


def _block(module: Any, width: int) -> Any:
    """Return the function for `ROWS` x `width` of a product. The last row may stand for several."""
    name = f"product_block_{width}"
    if name in module.globals:
        return module.globals[name]
    kinds = [_POINTER, _INDEX, _POINTER, _INDEX, _INDEX, _POINTER, _INDEX]
    kinds += [_INDEX, _INDEX, ir.IntType(1), _POINTER, _INDEX]
    function = ir.Function(module, ir.FunctionType(_POINTER, kinds), name)
    function.linkage = "internal"
    function.attributes.add("noinline")  # so it has all registers
    function.attributes.add("optsize")  # an unrolled loop needs more of them
    out, out_stride, left, row_stride, inner_stride, right, right_stride = function.args[:7]
    last_row, depth, adds, ahead, pace = function.args[7:]
    builder = ir.IRBuilder(function.append_basic_block())
    vector = ir.VectorType(ir.FloatType(), width)

    def vector_at(start: Any, count: Any, stride: Any) -> Any:
        return builder.bitcast(_stepped(builder, start, count, stride), vector.as_pointer())

    rows = [_INDEX(0), *(_least(builder, _INDEX(row), last_row) for row in range(1, ROWS))]
    left_rows = [_stepped(builder, left, row, row_stride) for row in rows]
    sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
    with cgutils.for_range(builder, depth) as inner:
        weights = builder.load(vector_at(right, inner.index, right_stride), align=4)
        for left_row, total in zip(left_rows, sums, strict=True):
            factor = builder.load(_stepped(builder, left_row, inner.index, inner_stride))
            term = builder.fmul(repeated(builder, factor, width), weights, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        prefetch_address(builder, _stepped(builder, ahead, inner.index, pace))
    targets = [vector_at(out, row, out_stride) for row in rows]
    with builder.if_then(adds):
        for target, total in zip(targets, sums, strict=True):
            builder.store(builder.fadd(builder.load(total), builder.load(target, align=4)), total)
    for target, total in zip(targets, sums, strict=True):
        builder.store(builder.load(total), target, align=4)
    builder.ret(_stepped(builder, ahead, depth, pace))
    return function


def _stepped(builder: Any, start: Any, count: Any, stride: Any) -> Any:
    return builder.gep(start, [builder.mul(count, stride)])


def _least(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.icmp_signed("<", one, other), one, other)
