"""Compiled code that finds the rows in JSON messages and reads the plain ones into the matrix.

Any other row is only delimited, and Python parses it. Each message ends in a zero byte, which no
token may contain, so most loops here need no other bound. Loads of a word or a block can pass that
byte, so the text and the key names end in `PADDING`. A function that reads or skips something at
offset `i` returns the offset after it, or -1 on failure.
"""

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from streamkm.features.string_column import (
    BACKSLASH,
    QUOTE,
    Bytes,
    Offsets,
    as_bytes,
    get_byte,
    jit_entry,
    jit_inline,
)
from streamkm.formats.byte_search import BLOCK_BYTES, count_bits, match_block
from streamkm.formats.numbers import read_number
from streamkm.formats.word_operations import load_word

type Matrix = NDArray[np.float64]
type Structs = NDArray[Any]

PADDING = bytes(BLOCK_BYTES)

# A node of the key trie. Node 0 is the event itself.
KEY_DTYPE = np.dtype(
    [
        ("name_start", np.int64),  # the offset of the quoted name in `KeyTable.names`
        ("name_size", np.int64),
        ("kind", np.int64),
        ("slot", np.int64),  # the first matrix column, or the index among the tokens
        ("width", np.int64),  # the number of matrix columns
        ("field", np.int64),  # the first key with the same path, which can have several spellings
        ("parent", np.int64),
        ("first_child", np.int64),
        ("children_end", np.int64),
        ("next_key", np.int64),  # written by the scanner: the key that last followed this one
        ("last_object_id", np.int64),  # written by the scanner, to detect a duplicate key
    ]
)
NUMBER, VECTOR, TOKEN, RAW, OBJECT, AMBIGUOUS = range(6)  # kinds of key; RAW is any JSON value

ROW_DTYPE = np.dtype(
    [
        ("message_index", np.int64),
        ("row_index", np.int64),  # within the message
        ("start", np.int64),  # the offsets of the row's text
        ("end", np.int64),
        ("state", np.int32),
        ("is_single", np.bool_),  # whether the row is a whole message, and not in an array
    ],
    align=True,
)
PARSED, UNPARSED, TOO_DEEP = range(3)  # states of a row
_IN_LINES, _IN_ARRAY = range(2)  # the containers of a row

_LEFT_BRACE, _RIGHT_BRACE, _LEFT_BRACKET, _RIGHT_BRACKET, _COMMA, _COLON, _POINT, _LF, _N, _U = (
    b"{}[],:.\nnu"
)
_LITERALS = as_bytes(b"nulltruefalse\xef\xbb\xbf" + PADDING).copy()
_IS_WHITESPACE, _IS_ESCAPE, _IS_HEX = (
    np.isin(np.arange(256), list(chars))
    for chars in (b" \t\r\n", b'"\\/bfnrt', b"0123456789abcdefABCDEF")
)


@jit_inline
def _skip_whitespace(data: Bytes, i: int) -> int:
    while _IS_WHITESPACE[uint64(get_byte(data, i))]:
        i += 1
    return i


@jit_inline
def _match_bytes(data: Bytes, i: int, text: Bytes, start: int, size: int) -> int:
    while size > 8:
        if load_word(data, i) != load_word(text, start):
            return -1
        i, start, size = i + 8, start + 8, size - 8
    if (load_word(data, i) ^ load_word(text, start)) << uint64(64 - 8 * size):
        return -1
    return i + size


@jit_inline
def _skip_string(data: Bytes, i: int) -> int:
    while True:
        i += 1
        if get_byte(data, i) == QUOTE:
            return i + 1
        if get_byte(data, i) < 32:
            return -1
        if get_byte(data, i) == BACKSLASH:
            i += 1
            if get_byte(data, i) == _U:
                for _ in range(4):
                    i += 1
                    if not _IS_HEX[get_byte(data, i)]:
                        return -1
            elif not _IS_ESCAPE[get_byte(data, i)]:
                return -1


@jit_inline
def _read_scalar(data: Bytes, i: int) -> tuple[float, int]:
    """Read a number, a boolean or null. NaN means null, or a number that Python must read."""
    if get_byte(data, i) == _N:
        return np.nan, _match_bytes(data, i, _LITERALS, 0, 4)
    if get_byte(data, i) > _LEFT_BRACKET:
        stop = _match_bytes(data, i, _LITERALS, 4, 4)
        return (1.0, stop) if stop > 0 else (0.0, _match_bytes(data, i, _LITERALS, 8, 5))
    return read_number(data, i, len(data), _POINT)


@jit_inline
def _find_value_end(
    data: Bytes, i: int, end: int, max_depth: int, container: int
) -> tuple[int, int]:
    """Return the end of the value at `i`, determined by its brackets alone, and the row state.

    In JSON Lines, a line that opens with a bracket is a new row, even after an unclosed one.
    """
    depth, state, in_string, is_json_lines = 0, UNPARSED, False, container == _IN_LINES
    while i < end:
        byte = get_byte(data, i)
        if byte == _LF:
            in_string = False
            if is_json_lines and (depth == 0 or get_byte(data, i + 1) | 32 == _LEFT_BRACE):
                break
        elif in_string:
            in_string = byte != QUOTE
            i += byte == BACKSLASH and get_byte(data, i + 1) >= 32
        elif byte == QUOTE:
            in_string = True
        elif byte | 32 == _LEFT_BRACE:  # either kind of bracket
            depth += 1
            state = TOO_DEEP if depth > max_depth else state
        elif depth == 0:
            if not is_json_lines and byte in (_COMMA, _RIGHT_BRACKET):
                break
        elif byte | 32 == _RIGHT_BRACE:
            depth -= 1
            if depth == 0 and not is_json_lines:
                return i + 1, state
        i += 1
    return i, state


@jit_inline
def _read_vector(data: Bytes, i: int, rows: Matrix, row: int, start: int, width: int) -> int:
    for column in range(start, start + width):
        if get_byte(data, i) != (_LEFT_BRACKET if column == start else _COMMA):
            return -1
        value, i = read_number(data, _skip_whitespace(data, i + 1), len(data), _POINT)
        if value != value:
            return -1
        rows[row, column] = value
        i = _skip_whitespace(data, i)
    return i + 1 if get_byte(data, i) == _RIGHT_BRACKET else -1


@jit_inline
def _find_key(
    data: Bytes, i: int, keys: Structs, names: Bytes, node: int, previous_key: int
) -> int:
    """Return the child of `node` whose name is at `i`, or 0. The last key order is tried first."""
    key: int = keys[uint64(previous_key)].next_key
    entry = keys[uint64(key)]
    if entry.parent == node and _match_bytes(data, i, names, entry.name_start, entry.name_size) > 0:
        return key
    size = _skip_string(data, i) - i
    for key in range(keys[node].first_child, keys[node].children_end):
        if (
            keys[key].name_size == size
            and _match_bytes(data, i, names, keys[key].name_start, size) > 0
        ):
            keys[previous_key].next_key = key
            return key
    return 0


@jit_inline
def _skip_member(data: Bytes, i: int, max_depth: int) -> int:
    """Skip an unused key and its value."""
    stop = _skip_string(data, i)
    for k in range(i, stop):
        if get_byte(data, k) == BACKSLASH:  # it may be an escaped form of a configured key
            return -1
    if stop < 0 or get_byte(data, _skip_whitespace(data, stop)) != _COLON:
        return -1
    return _skip_value(data, _skip_whitespace(data, _skip_whitespace(data, stop) + 1), max_depth)


@jit_inline
def _skip_container(data: Bytes, i: int, max_depth: int) -> int:
    """Skip an object or an array by its brackets. Quotes are frequent, so they are only counted."""
    depth = in_string = 0
    while True:
        structural = match_block(data, i, 0) | match_block(data, i, BACKSLASH)
        structural |= match_block(data, i, _LEFT_BRACE) | match_block(data, i, _RIGHT_BRACE)
        structural |= match_block(data, i, _LEFT_BRACKET) | match_block(data, i, _RIGHT_BRACKET)
        structural |= match_block(data, i, _LF)
        preceding = (structural - uint64(1)) & ~structural  # the bytes before the first of those
        in_string ^= count_bits(match_block(data, i, QUOTE) & preceding) & 1
        i += count_bits(preceding)
        if not structural:
            continue
        byte = get_byte(data, i)
        i += 1
        if byte == 0 or (byte == _LF and in_string):
            return -1
        if in_string:
            i += byte == BACKSLASH and get_byte(data, i) >= 32
            continue
        depth += (byte | 32 == _LEFT_BRACE) - (byte | 32 == _RIGHT_BRACE)
        if depth == 0 or depth > max_depth:
            return i if depth == 0 else -1


@jit_inline
def _skip_value(data: Bytes, i: int, max_depth: int) -> int:
    if get_byte(data, i) | 32 == _LEFT_BRACE:
        return _skip_container(data, i, max_depth)
    return _skip_string(data, i) if get_byte(data, i) == QUOTE else _read_scalar(data, i)[1]


@jit_inline
def _read_object(
    data: Bytes,
    i: int,
    end: int,
    keys: Structs,
    names: Bytes,
    max_depth: int,
    rows: Matrix,
    token_spans: Offsets,
    row: int,
) -> int:
    object_id, node, previous_key = i + 1, 0, 0
    while True:
        i = _skip_whitespace(data, i + 1)
        if get_byte(data, i) != QUOTE:
            return -1
        key = _find_key(data, i, keys, names, node, previous_key)
        if key == 0:
            i = _skip_member(data, i, max_depth - 1)
        else:
            entry = keys[uint64(key)]
            i, previous_key = _skip_whitespace(data, i + entry.name_size), key
            field = keys[uint64(entry.field)]
            if get_byte(data, i) != _COLON or field.last_object_id == object_id:
                return -1
            field.last_object_id = object_id
            start, kind, slot = _skip_whitespace(data, i + 1), entry.kind, entry.slot
            byte = get_byte(data, start)
            if byte == _N:
                i = _read_scalar(data, start)[1]
            elif kind == NUMBER:
                if byte == QUOTE:
                    value, i = read_number(data, start + 1, end, _POINT)
                    i = i + 1 if i > 0 and get_byte(data, i) == QUOTE else -1
                else:
                    value, i = _read_scalar(data, start)
                if value != value:
                    return -1
                rows[uint64(row), uint64(slot)] = value
            elif kind == RAW or (kind == TOKEN and byte | 32 != _LEFT_BRACE):
                if kind == RAW and byte != QUOTE and byte | 32 != _LEFT_BRACE:
                    value, i = _read_scalar(data, start)
                    rows[uint64(row), uint64(slot)] = value
                else:
                    i = _skip_value(data, start, max_depth - 1)
                token_spans[uint64(slot), 0, uint64(row)] = start
                token_spans[uint64(slot), 1, uint64(row)] = i
            elif kind == VECTOR and max_depth > 1:
                i = _read_vector(data, start, rows, row, slot, entry.width)
            elif kind == OBJECT and byte == _LEFT_BRACE and max_depth > 1:
                i, node, max_depth = start, key, max_depth - 1
                continue
            else:
                return -1
        if i < 0:
            return -1
        i = _skip_whitespace(data, i)
        while get_byte(data, i) == _RIGHT_BRACE:
            if node == 0:
                return i + 1
            i, node, max_depth = _skip_whitespace(data, i + 1), keys[node].parent, max_depth + 1
        if get_byte(data, i) != _COMMA:
            return -1


@jit_inline
def _is_row_array(data: Bytes, i: int, end: int, is_numeric: bool) -> bool:
    """Whether the array at `i` is a batch, rather than one event's values in feature order."""
    first = get_byte(data, _skip_whitespace(data, i + 1))
    if first == _RIGHT_BRACKET or first | 32 == _LEFT_BRACE:
        return True
    while i < end and get_byte(data, i) != _RIGHT_BRACKET and get_byte(data, i) != _LF:
        i += 1
        if get_byte(data, i) == _LEFT_BRACE or (is_numeric and get_byte(data, i) == _LEFT_BRACKET):
            return True
    return False


@jit_entry
def scan_messages(
    data: Bytes,
    ends: Offsets,
    first_message: int,
    keys: Structs,
    names: Bytes,
    max_depth: int,
    is_numeric: bool,
    rows: Matrix,
    token_spans: Offsets,
    row_info: Structs,
) -> tuple[int, int]:
    """Read whole messages while their rows fit the output arrays.

    Args:
        data: The messages, each terminated by a zero byte, and then `PADDING`.
        ends: Shape (message_count,). The offset of each terminator.
        first_message: The index of the message to start at.
        keys: `KeyTable.keys`.
        names: `KeyTable.names`.
        max_depth: The nesting limit.
        is_numeric: Whether an array of numbers may be copied directly into a row.
        rows: Output of shape (capacity, width). A RAW number is also written to its slot's column.
        token_spans: Output of shape (token_count, 2, capacity): each token's start and end.
        row_info: Output of shape (capacity,) and ROW_DTYPE.

    Returns:
        The number of rows written, and the index of the first message that was not read.
    """
    row_count = size = 0
    for key in range(len(keys)):
        keys[key].last_object_id = 0
    for message in range(first_message, len(ends)):
        if row_count + size > len(rows):  # the next message is probably as large as the last
            return row_count, message
        i, end, first_row = ends[message - 1] + 1 if message else 0, ends[message], row_count
        if _match_bytes(data, i, _LITERALS, 13, 3) > 0:  # a byte-order mark
            i += 3
        array_start, count_before_array = -1, row_count  # -1 while no array of rows is open
        is_batch = is_unterminated = False
        while i < end or array_start >= 0:
            byte = get_byte(data, i)
            if _IS_WHITESPACE[byte]:
                i += 1
                continue
            if (
                byte == _LEFT_BRACKET
                and array_start < 0
                and not is_unterminated
                and _is_row_array(data, i, end, is_numeric)
            ):
                array_start, count_before_array, is_batch, i = i, row_count, True, i + 1
                continue
            if byte == _COMMA or (byte == _RIGHT_BRACKET and array_start >= 0):
                array_start, i = array_start if byte == _COMMA else -1, i + 1
                continue
            if i >= end:  # the array is unterminated: discard its rows, and read it as lines
                row_count, i = count_before_array, array_start
                array_start, is_unterminated = -1, True
                continue
            stop, state = -1, PARSED
            if row_count == len(rows):
                return first_row, message
            for column in range(rows.shape[1]):
                rows[row_count, column] = np.nan
            for slot in range(len(token_spans)):
                token_spans[slot, 0, row_count] = token_spans[slot, 1, row_count] = 0
            if byte == _LEFT_BRACE:
                stop = _read_object(
                    data, i, end, keys, names, max_depth, rows, token_spans, row_count
                )
            elif is_numeric:
                stop = _read_vector(data, i, rows, row_count, 0, rows.shape[1])
            if stop < 0:
                stop, state = _find_value_end(
                    data, i, end, max_depth, _IN_LINES if array_start < 0 else _IN_ARRAY
                )
            info = row_info[row_count]
            info.message_index, info.row_index = message, row_count - first_row
            info.start, info.end, info.state, info.is_single = i, stop, state, False
            row_count, i = row_count + 1, stop
        size = row_count - first_row
        if size == 1:
            row_info[first_row].is_single = not is_batch
    return row_count, len(ends)
