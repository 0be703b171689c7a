"""A Numba type for a run of floats in the processor's vector registers, which Numba itself lacks.

It has the four operators, with another run or a number. LLVM maps it to whatever vectors the processor has.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16  # floats in a cache line
FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")  # of the processor
HAS_AVX512 = "+avx512f" in FEATURES
_INT = ir.IntType(32)

Floats = Any  # for annotations


class _Floats(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"floats{count}")
        self.llvm = ir.VectorType(ir.FloatType(), count)


@register_model(_Floats)
class _FloatsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Floats) -> None:
        super().__init__(manager, kind, kind.llvm)


def repeated(builder: Any, value: Any, count: int = LANES) -> Any:
    """Return an LLVM vector that has the value in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, count)(None))


def prefetch_address(builder: Any, address: Any) -> None:
    shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], shape)
    address = builder.bitcast(address, cgutils.voidptr_t)
    builder.call(function, [address, _INT(0), _INT(2), _INT(1)])  # to read, into the second level, data


def _as_floats(context: Any, builder: Any, value: Any, given: Any, wanted: _Floats) -> Any:
    """A number is repeated."""
    if given == wanted:
        return value
    return repeated(builder, context.cast(builder, value, given, types.float32), wanted.llvm.count)


def _define(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def typing(context: Any) -> Any:
        return lambda left, right: next((kind for kind in (left, right) if isinstance(kind, _Floats)), None)

    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        sides = [_as_floats(context, builder, *pair, signature.return_type) for pair in pairs]
        return getattr(builder, instruction)(*sides, flags=["contract"])  # a * b + c may be one instruction

    for sides in (_Floats, _Floats), (_Floats, types.Number), (types.Number, _Floats):
        lower_builtin(operation, *sides)(lowering)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Of `matrix[row, column]`, which are a call's first three arguments. Nothing is checked."""
    kind = signature.args[0]
    place = [context.cast(builder, values[n], signature.args[n], types.intp) for n in (1, 2)]
    matrix = context.make_array(kind)(context, builder, values[0])
    return cgutils.get_item_pointer(context, builder, kind, matrix, place)


@intrinsic
def cell(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column]`, without the test for negative indices."""
    return types.float32(matrix, row, column), lambda *call: call[1].load(_address(*call))


@intrinsic(prefer_literal=True)
def load(typing: Any, matrix: Any, row: Any, column: Any, count: Any) -> Any:
    """`matrix[row, column : column + count]`, which must be contiguous. `count` is a constant."""
    kind = _Floats(count.literal_value)

    def lowering(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(
            builder.bitcast(_address(context, builder, *call), kind.llvm.as_pointer()), align=4
        )

    return kind(matrix, row, column, count), lowering


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, floats: Any) -> Any:
    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, values), floats.llvm.as_pointer())
        builder.store(values[3], address, align=4)

    return types.void(matrix, row, column, floats), lowering


@intrinsic(prefer_literal=True)
def zeros(typing: Any, count: Any) -> Any:
    kind = _Floats(count.literal_value)
    return kind(count), lambda *_: kind.llvm(None)


@intrinsic
def prefetch(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start to bring a cell into the cache. It may lie outside the matrix."""
    return types.void(matrix, row, column), lambda *call: prefetch_address(call[1], _address(*call))


@intrinsic
def clamped(typing: Any, floats: Any, limit: Any) -> Any:
    """To within plus and minus `limit`. A NaN stays one."""

    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, high = values[0], _as_floats(context, builder, values[1], limit, floats)
        low = builder.fneg(high)
        value = builder.select(builder.fcmp_ordered("<", high, value), high, value)
        return builder.select(builder.fcmp_ordered(">", low, value), low, value)

    return floats(floats, limit), lowering


@intrinsic
def total(typing: Any, floats: Any) -> Any:
    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, count = values[0], floats.llvm.count
        while count := count // 2:
            halves = [ir.VectorType(_INT, count)(list(range(first, first + count))) for first in (0, count)]
            value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves))
        return builder.extract_element(value, _INT(0))

    return types.float32(floats), lowering
