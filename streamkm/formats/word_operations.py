"""Word-at-a-time byte operations for compiled code. Words are 64-bit and little-endian.

No function here checks array bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic as _intrinsic
from numpy import uint64

from streamkm.features.string_column import jit_inline

ZEROS = uint64(0x3030303030303030)  # the ASCII digit 0 in each byte

# Callers omit an intrinsic's first parameter (the typing context), which mypy cannot express.
intrinsic: Callable[[Any], Any] = _intrinsic
leading_zeros: Any = numbers.leading_zeros
trailing_zeros: Any = numbers.trailing_zeros

_WORD = ir.IntType(64)


def get_pointer(context: Any, builder: Any, array_type: Any, location: Any, value_type: Any) -> Any:
    """Return a pointer to `value_type`. `location` is an array and an index."""
    data = context.make_array(array_type)(context, builder, location[0]).data
    return builder.bitcast(builder.gep(data, [location[1]]), value_type.as_pointer())


@intrinsic
def load_word(_: Any, data: Any, i: Any) -> Any:
    """Load the eight bytes at `data[i]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(get_pointer(context, builder, data, arguments[:2], _WORD), align=1)

    return types.uint64(data, types.intp), generate_code


@intrinsic
def store_word(_: Any, out: Any, i: Any, word: Any) -> Any:
    """Store the eight bytes of `word` at `out[i]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], get_pointer(context, builder, out, arguments[:2], _WORD), 1)

    return types.void(out, types.intp, types.uint64), generate_code


@intrinsic
def move_bytes(_: Any, data: Any, i: Any, out: Any, j: Any, size: Any) -> Any:
    """Copy `size` bytes from `data[i]` to `out[j]`. The two ranges may overlap.

    A small constant `size` compiles to one load and one store.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source = get_pointer(context, builder, data, arguments[:2], _WORD)
        target = get_pointer(context, builder, out, arguments[2:4], _WORD)
        cgutils.raw_memmove(builder, target, source, arguments[4], 1)

    return types.void(data, types.intp, out, types.intp, types.intp), generate_code


@jit_inline
def to_digits(number: uint64) -> uint64:
    """Convert a `number` below 10**8 to a word with one decimal digit (0 to 9) in each byte.

    Each step splits all digit groups in half at once.
    """
    high = number // uint64(10_000)
    word = high | (number - high * uint64(10_000)) << uint64(32)
    high = (word * uint64(10_486)) >> uint64(20) & uint64(0x0000007F0000007F)  # each // 100
    word = high | (word - high * uint64(100)) << uint64(16)
    high = (word * uint64(103)) >> uint64(10) & uint64(0x000F000F000F000F)  # each // 10
    return high | (word - high * uint64(10)) << uint64(8)


@jit_inline
def from_digits(word: uint64) -> uint64:
    """Convert a `word` with one decimal digit in each byte to its number, undoing `to_digits`."""
    word = (word * uint64(10 << 8 | 1)) >> uint64(8) & uint64(0x00FF00FF00FF00FF)
    word = (word * uint64(100 << 16 | 1)) >> uint64(16) & uint64(0x0000FFFF0000FFFF)
    return (word * uint64(10_000 << 32 | 1)) >> uint64(32)
