"""Decimal text to float64 in compiled code, bit for bit as Python's `float` reads it.

The method is Lemire's ("Number parsing at a gigabyte per second", 2021). A value that it cannot
round with certainty is returned as NaN, and the caller falls back to Python.
"""

from fractions import Fraction

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from streamkm.config.model_settings import MAX_VALUE
from streamkm.features.string_column import (
    Bytes,
    Offsets,
    StringColumn,
    get_byte,
    jit_entry,
    jit_inline,
)
from streamkm.formats.word_operations import (
    ZEROS,
    from_digits,
    leading_zeros,
    load_word,
    trailing_zeros,
)

_MAX_EXPONENT = 128  # the tables cover 10**-128 to 10**128
_PLUS, _MINUS, _ZERO, _E = b"+-0e"


def _build_power_tables() -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    """Return the leading 128 bits of each power of ten, and the power of two that scales them."""
    words, scales = [], []
    for power in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1):
        scaled = int(Fraction(10) ** power * 2**1024)
        extra_bits = scaled.bit_length() - 128
        words.append(divmod(scaled >> extra_bits, 1 << 64))
        scales.append(2.0 ** (extra_bits + 128 - 1024))
    return np.array(words, dtype=uint64), np.array(scales)


_POWER_MANTISSAS, _POWER_SCALES = _build_power_tables()
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # exact in float64
_DIGIT_SCALES = np.array([10**count for count in range(9)], uint64)  # for up to a word of digits
_SIGNS = np.array([1.0, -1.0])
_POWERS_OF_TWO = 2.0 ** np.arange(-64, 64)
_LOW_BITS, _LAST_BYTE = uint64(0x0101010101010101), uint64(1 << 56)
_NON_DIGIT_BIAS = _LOW_BITS * uint64(128 - 10)  # adding it sets the top bit of bytes above 9


@jit_inline
def _multiply_high(a: uint64, b: uint64) -> uint64:
    half, mask = uint64(32), uint64(0xFFFFFFFF)
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    cross_term = (a & mask) * (b >> half) + (middle & mask)
    return (a >> half) * (b >> half) + (middle >> half) + (cross_term >> half)


@jit_inline
def _round_to_float(digits: uint64, power: int) -> float:
    """Return the float nearest to `digits * 10**power`, or NaN if that is uncertain."""
    if power == 0 or digits == 0:
        return float(digits)
    if digits < uint64(1 << 53) and -22 <= power <= 22:
        scale = _POWERS_OF_TEN[uint64(abs(power))]
        return float(np.int64(digits) / scale if power < 0 else np.int64(digits) * scale)
    if abs(power) > _MAX_EXPONENT:
        return np.nan
    one = uint64(1)
    zeros: uint64 = leading_zeros(digits)
    digits <<= zeros
    table_index = power + _MAX_EXPONENT
    top, bottom = _POWER_MANTISSAS[table_index, 0], _POWER_MANTISSAS[table_index, 1]
    high, low = _multiply_high(digits, top), digits * top
    carry = _multiply_high(digits, bottom)
    low += carry
    high += uint64(low < carry)
    extra_bits = uint64(10) + (high >> uint64(63))
    remainder, half = high & ((one << extra_bits) - one), one << (extra_bits - one)
    if (remainder == half and low == 0) or (remainder == half - one and low >= ~uint64(2)):
        return np.nan  # too close to the midpoint of two floats to round
    mantissa = float(np.int64((high >> extra_bits) + uint64(remainder >= half)))
    return float(
        mantissa
        * _POWER_SCALES[table_index]
        * _POWERS_OF_TWO[np.int64(extra_bits) - np.int64(zeros) + 64]
    )


@jit_inline
def _find_non_digits(word: uint64) -> uint64:
    """Return the lowest bit of each byte of `word` that is above 9."""
    return (((word + _NON_DIGIT_BIAS) | word) >> uint64(7)) & _LOW_BITS


@jit_inline
def _read_digits(data: Bytes, i: int, end: int, total: uint64) -> tuple[uint64, int]:
    """Append a run of digits to `total`, which may wrap around."""
    while i + 8 <= end:  # a word at a time, so that no branch depends on a short run's length
        word = load_word(data, i) ^ ZEROS
        count = trailing_zeros(_find_non_digits(word)) >> uint64(3)
        half_shift = uint64(32) - uint64(4) * count  # a shift by all 64 bits is undefined
        total = total * _DIGIT_SCALES[count] + from_digits(word << half_shift << half_shift)
        if count < uint64(8):
            return total, i + int(np.int64(count))
        i += 8
    while i < end:
        digit = uint64(get_byte(data, i)) - uint64(_ZERO)
        if digit > uint64(9):
            break
        total = total * uint64(10) + digit
        i += 1
    return total, i


@jit_inline
def _read_word_number(data: Bytes, i: int, decimal_mark: int) -> tuple[float, int]:
    """Read an unsigned number without an exponent that ends within a word, or return offset -1."""
    one, byte = uint64(1), uint64(8)
    word = load_word(data, i) ^ ZEROS
    non_digits = _find_non_digits(word)
    integer_bits = trailing_zeros(non_digits) & uint64(56)  # 0 if all 8 bytes are digits
    size = digit_bits = integer_bits
    if get_byte(data, i + int(np.int64(integer_bits >> uint64(3)))) == decimal_mark:
        size = trailing_zeros(non_digits & (non_digits - one)) & uint64(56)
        if size <= integer_bits + byte:
            return np.nan, -1
        integer_mask, digit_bits = (one << integer_bits) - one, size - byte
        word = word & integer_mask | word >> byte & ~integer_mask
    stop = i + int(np.int64(size >> uint64(3)))
    has_leading_zero = (integer_bits > byte) & (word & uint64(255) == 0)
    if not integer_bits or has_leading_zero or get_byte(data, stop) | 32 == _E:
        return np.nan, -1
    digits = np.int64(from_digits(word << (uint64(64) - digit_bits)))
    return float(digits / _POWERS_OF_TEN[(digit_bits - integer_bits) >> uint64(3)]), stop


@jit_inline
def read_number(data: Bytes, i: int, end: int, decimal_mark: int) -> tuple[float, int]:
    """Read a number in JSON's syntax from `data[i:end]`.

    Args:
        data: The text.
        i: The offset of the number's first byte.
        end: The offset at which reading stops.
        decimal_mark: The ASCII code of "." or ",".

    Returns:
        The value, which is NaN if Python must read it, and the offset after it, which is -1 if
        the syntax is invalid.
    """
    is_negative = i < end and get_byte(data, i) == _MINUS
    first, factor = i + is_negative, _SIGNS[uint64(is_negative)]  # a branch would be mispredicted
    if first + 8 <= end:
        value, stop = _read_word_number(data, first, decimal_mark)
        if stop >= 0:
            return factor * value, stop
    digits, i = _read_digits(data, first, end, uint64(0))
    count, power = i - first, 0
    if count == 0 or (count > 1 and get_byte(data, first) == _ZERO):
        return np.nan, -1
    if i < end and get_byte(data, i) == decimal_mark:
        mark = i + 1
        digits, i = _read_digits(data, mark, end, digits)
        if i == mark:
            return np.nan, -1
        power = mark - i
        count -= power
    while (
        count > 19
        and first < i
        and (get_byte(data, first) == _ZERO or get_byte(data, first) == decimal_mark)
    ):
        count -= get_byte(data, first) == _ZERO  # leading zeros are not significant
        first += 1
    if i + 1 < end and get_byte(data, i) | 32 == _E:
        sign = get_byte(data, i + 1)
        mark = i + 1 + (sign in (_PLUS, _MINUS))
        exponent, i = _read_digits(data, mark, end, uint64(0))
        if i == mark:
            return np.nan, -1
        if i - mark > 4:
            return np.nan, i
        power += -int(np.int64(exponent)) if sign == _MINUS else int(np.int64(exponent))
    value = _round_to_float(digits, power) if count <= 19 else np.nan
    if not value < MAX_VALUE:
        return np.nan, i
    return factor * value, i


@jit_inline
def _parse_short_number(word: uint64, size: uint64, decimal_mark: int) -> float:
    """Parse the last `size` bytes of `word`: digits and at most one decimal mark, or else NaN.

    It has no branches, so that a loop over it is vectorized.
    """
    zero, one, byte = uint64(0), uint64(1), uint64(8)
    first = one << ((uint64(64) - byte * size) & uint64(63))  # the first byte's lowest bit
    word = (word ^ ZEROS) & ~(first - one)
    mark = _find_non_digits(word)
    mark_mask = (mark << byte) - mark
    integer_mask = mark - one if mark else zero
    digits = (word & integer_mask) << byte | word & ~(integer_mask | mark_mask)
    has_leading_zero = (
        (word & ((first << byte) - first) == zero) & (first != _LAST_BYTE) & (mark != first << byte)
    )
    is_valid = (
        (size - one < byte)
        & (mark & (mark - one | first | _LAST_BYTE) == zero)
        & (not has_leading_zero)
    )
    is_valid &= (word ^ ZEROS ^ _LOW_BITS * uint64(decimal_mark)) & mark_mask == zero
    value = np.int32(from_digits(digits)) / np.int32(from_digits(mark if mark else _LAST_BYTE))
    return float(value) if is_valid else np.nan


@jit_entry
def read_cells(
    data: Bytes,
    starts: Offsets,
    ends: Offsets,
    decimal_mark: int,
    out: NDArray[np.float64],
    scratch: NDArray[np.uint64],
) -> tuple[int, int]:
    """Parse each cell `data[starts[i]:ends[i]]` into `out[i]`.

    Most numbers in files have at most 8 bytes, and a vectorized loop parses those first.

    Args:
        data: The text.
        starts: Shape (n,). The start offset of each cell.
        ends: Shape (n,). The end offset of each cell.
        decimal_mark: The ASCII code of "." or ",".
        out: Output of shape (n,).
        scratch: Work array of shape (2, n).

    Returns:
        The number of empty cells, and the number that Python must read. Both are NaN in `out`.
    """
    words, sizes = scratch[0], scratch[1]
    for i in range(len(out)):
        start, end, sizes[i] = starts[i], ends[i], 0
        if start < end and end >= 8:
            words[i] = load_word(data, end - 8)
            sizes[i] = 2 * (end - start) - (get_byte(data, start) == _MINUS)  # odd with a sign
    nan_count = 0
    for i in range(len(out)):
        value = _parse_short_number(words[i], sizes[i] >> uint64(1), decimal_mark)
        out[i] = -value if sizes[i] & uint64(1) else value
        nan_count += value != value
    empty_count = fallback_count = 0
    for i in range(len(out) if nan_count else 0):
        if out[i] != out[i]:
            value, stop = read_number(data, starts[i], ends[i], decimal_mark)
            out[i] = value if stop == ends[i] else np.nan
            empty_count += starts[i] == ends[i]
            fallback_count += starts[i] < ends[i] and out[i] != out[i]
    return empty_count, fallback_count


def read_numbers(
    column: StringColumn, decimal: str | None
) -> tuple[NDArray[np.float64], list[int]]:
    """Parse a `column` of text with the `decimal` mark, which is a point by default.

    Returns:
        The values, shape (len(column),), and the indices of the cells that Python must read.
        Those cells and the empty ones are NaN.
    """
    out, scratch = np.empty(len(column)), np.empty((2, len(column)), uint64)
    starts, ends = column.offsets[:-1], column.offsets[1:]
    _, fallback_count = read_cells(column.data, starts, ends, ord(decimal or "."), out, scratch)
    return out, np.flatnonzero(np.isnan(out) & (starts < ends)).tolist() if fallback_count else []
