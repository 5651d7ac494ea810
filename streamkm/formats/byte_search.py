"""Searches for bytes 64 at a time, with the vector instructions of the host."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import uint64

from streamkm.features.string_column import Bytes, Offsets, as_bytes, get_byte, jit_entry
from streamkm.formats.word_operations import get_pointer, intrinsic, trailing_zeros

BLOCK_BYTES = 64  # one for each bit of a mask

_BLOCK = ir.VectorType(ir.IntType(8), BLOCK_BYTES)
_LANES = ir.VectorType(ir.IntType(32), BLOCK_BYTES)


@intrinsic
def match_block(_: Any, data: Any, i: Any, byte: Any) -> Any:
    """Return a mask whose bit k is set if `data[i + k] == byte`. Bounds are not checked."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = builder.load(get_pointer(context, builder, data, arguments[:2], _BLOCK), align=1)
        first = builder.insert_element(_BLOCK(None), arguments[2], ir.IntType(32)(0))
        repeated = builder.shuffle_vector(first, first, _LANES(None))
        return builder.bitcast(builder.icmp_unsigned("==", block, repeated), ir.IntType(64))

    return types.uint64(data, types.intp, types.uint8), generate_code


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    """Return the number of set bits of a 64-bit `mask`."""
    return types.int64(types.uint64), lambda _c, builder, _s, arguments: builder.ctpop(*arguments)


def find_bytes(text: Any, byte: int) -> Offsets:
    """Return the ascending offsets at which the buffer `text` holds `byte`."""
    data = as_bytes(text)
    offsets = np.empty(_count_bytes(data, byte), np.int64)
    _find_bytes(data, byte, offsets)
    return offsets


@jit_entry
def _count_bytes(data: Bytes, byte: int) -> int:
    count, tail = 0, len(data) - len(data) % BLOCK_BYTES
    for start in range(0, tail, BLOCK_BYTES):
        count += count_bits(match_block(data, start, byte))
    for i in range(tail, len(data)):
        count += get_byte(data, i) == byte
    return count


@jit_entry
def _find_bytes(data: Bytes, byte: int, offsets: Offsets) -> None:
    count, tail = 0, len(data) - len(data) % BLOCK_BYTES
    for start in range(0, tail, BLOCK_BYTES):
        mask = match_block(data, start, byte)
        while mask:
            offsets[uint64(count)] = start + np.int64(trailing_zeros(mask))
            count, mask = count + 1, mask & (mask - uint64(1))
    for i in range(tail, len(data)):
        if get_byte(data, i) == byte:
            offsets[count] = i
            count += 1
