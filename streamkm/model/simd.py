"""Vectors of 16 floats for compiled functions, where LLVM's automatic vectorization falls short.

It cannot keep several sums in registers across a loop, and it handles a short row one element at a
time. LLVM maps these vectors to the registers of any CPU. They support `+`, `-` and `*` with a
vector of the same dtype. The functions can be called only from compiled code, and none checks its
indices. numba's disk cache does not detect a change in this file: delete the cache after one.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing import templates

LANE_COUNT = 16
BLOCK_SIZE = 4  # the rows and columns of `transpose_block`

type Vector = Any

_INT32 = ir.IntType(32)
_LANE_INDICES = ir.Constant(ir.VectorType(_INT32, LANE_COUNT), list(range(LANE_COUNT)))
_FLAGS = ("contract", "nsz")  # allows a fused multiply-add


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, LANE_COUNT))  # type: ignore[no-untyped-call]


def _define_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Register `definition`, which maps argument types to a signature and a code generator."""
    return cast(Callable[..., Any], extending.intrinsic(definition))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @templates.infer_global(function)
    class OperatorTemplate(templates.AbstractTemplate):
        def generic(self, args: Any, _: Any) -> Any:
            a, b = args
            return a(a, b) if isinstance(a, _VectorType) and a == b else None

    @extending.lower_builtin(function, _VectorType, _VectorType)  # type: ignore[untyped-decorator]
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=_FLAGS)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _emit_shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
    return builder.shuffle_vector(vector, vector, mask)


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT32(0))
    return _emit_shuffle(builder, vector, [0] * LANE_COUNT)


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """Return a vector pointer to `array[row, column]`, and the number of columns from there."""
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, args[0])
    indices = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    vector_type = context.get_value_type(_VectorType(array_type.dtype))
    column_count = builder.sub(builder.extract_value(array.shape, 1), indices[1])
    return builder.bitcast(pointer, vector_type.as_pointer()), column_count


@_define_intrinsic
def broadcast(_: Any, value: Any) -> Any:
    """Return a float32 vector with the number `value` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_broadcast(builder, context.cast(builder, args[0], value, types.float32))

    return _VectorType(types.float32)(value), generate


@_define_intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Return `array[row, column : column + 16]`, with 0 in the lanes past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, column_count = _emit_address(context, builder, signature, args)
        vector_type = context.get_value_type(signature.return_type)
        result = cgutils.alloca_once(builder, vector_type)
        is_whole = builder.icmp_signed(">=", column_count, column_count.type(LANE_COUNT))
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(pointer, align=1), result)
            with partial:
                counts = _emit_broadcast(builder, builder.trunc(column_count, _INT32))
                mask = builder.icmp_signed("<", _LANE_INDICES, counts)
                operands = [pointer, _INT32(1), mask, vector_type(None)]
                function = cgutils.get_or_insert_function(
                    builder.module,
                    ir.FunctionType(vector_type, [operand.type for operand in operands]),
                    f"llvm.masked.load.v{LANE_COUNT}f{array.dtype.bitwidth}.p0",
                )
                builder.store(builder.call(function, operands), result)
        return builder.load(result)

    return (_VectorType(array.dtype)(array, row, column), generate) if array.layout == "C" else None


@_define_intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write `vector` to `array[row, column : column + 16]`, all of which must exist."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[3], _emit_address(context, builder, signature, args)[0], align=1)

    is_valid = array.layout == "C" and vector.dtype == array.dtype
    return (types.void(array, row, column, vector), generate) if is_valid else None


@_define_intrinsic
def transpose_block(_: Any, source: Any, rows: Any, column: Any, target: Any, lane: Any) -> Any:
    """Do `target[column : column + 4, lane : lane + 4] = source[rows, column : column + 4].T`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def get_pointer(array_index: int, row: Any, column: Any) -> Any:
            array_type = signature.args[array_index]
            array = context.make_array(array_type)(context, builder, args[array_index])
            pointer = cgutils.get_item_pointer(context, builder, array_type, array, [row, column])
            return builder.bitcast(pointer, ir.VectorType(ir.FloatType(), BLOCK_SIZE).as_pointer())

        def interleave(a: Any, b: Any) -> list[Any]:
            masks = (
                ir.VectorType(_INT32, BLOCK_SIZE)(mask) for mask in ([0, 4, 1, 5], [2, 6, 3, 7])
            )
            return [builder.shuffle_vector(a, b, mask) for mask in masks]

        first = args[2]
        block = [
            builder.load(get_pointer(0, builder.zext(row, first.type), first), align=1)
            for row in cgutils.unpack_tuple(builder, args[1])
        ]
        for _ in range(2):
            block = interleave(block[0], block[2]) + interleave(block[1], block[3])
        for offset, values in enumerate(block):
            builder.store(
                values, get_pointer(3, builder.add(first, first.type(offset)), args[4]), align=1
            )

    return types.void(source, rows, types.intp, target, types.intp), generate


@_define_intrinsic
def to_float32(_: Any, vector: Any) -> Any:
    """Return `vector` rounded to float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptrunc(args[0], context.get_value_type(signature.return_type))

    return _VectorType(types.float32)(vector), generate


@_define_intrinsic
def select_if_less(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `a < b`, and `if_false` in the others."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return if_true(a, b, if_true, if_false), generate


@_define_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value = args[0]
        while (count := value.type.count) > 1:
            halves = list(range(count // 2)), list(range(count // 2, count))
            value = builder.fadd(*(_emit_shuffle(builder, value, lanes) for lanes in halves))
        return builder.extract_element(value, _INT32(0))

    return vector.dtype(vector), generate
