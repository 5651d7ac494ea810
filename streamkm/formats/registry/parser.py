"""Compiled parsers of the Avro and Protobuf binary encodings.

Both follow a `NodeTable` and write a tree of values into a preallocated array. They use an
explicit stack, and only `read_varint` and `_read_scalar` access the input, never past `end`. So
no declared length, count or depth can allocate memory or overflow the native stack.

The libraries that decode a batch to Arrow are faster, but unsafe for corrupt input. With
polars-avro 0.13, a trailing byte hangs the call, and a truncated message consumes bytes of the next
one. With ptars 0.0.24, nested groups crash the process. Neither decodes recursive types.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy import int64, uint64
from numpy.typing import NDArray

from streamkm.features.string_column import Bytes, Offsets, get_byte, jit_entry, jit_inline
from streamkm.features.varint import read_varint
from streamkm.formats.registry.nodes import (
    GROUP,
    LENGTH_PREFIXED,
    NULL_NODE,
    VARINT,
    ZIGZAG,
    Kind,
)
from streamkm.formats.word_operations import load_word

type Structs = NDArray[Any]

VALUE_DTYPE = np.dtype(
    [
        ("node", np.int32),  # the type; never a union
        ("previous", np.int32),  # for a list item, the index of the item before it
        # An integer's value, a string's offset in the input, the index of a record's first field,
        # or the index of a list's last item.
        ("word", np.int64),
        ("length", np.int64),  # of a string in bytes, or of a list in items
        ("number", np.float64),  # NaN unless the value is a number that needs no conversion
    ]
)
NULL_VALUE = 0  # the index of a null value that every tree has

FRAME_DTYPE = np.dtype(
    [
        ("node", np.int64),  # a record or a list; NULL_NODE for an unknown Protobuf group
        ("value", np.int64),
        ("depth", np.int64),  # counted as for limits.nesting
        ("remaining", np.int64),  # Avro: the record's fields, or the list block's items, to read
        ("end", np.int64),  # Protobuf: the offset at which the enclosing message ends
        ("group_number", np.int64),  # Protobuf: the field number that closes this group, or 0
    ]
)


class Status(IntEnum):
    """The outcome of parsing one message."""

    OK = 0
    TRUNCATED = 1  # also an invalid varint or length
    INVALID_TAG = 2  # a union index, a field number or a wire type
    TRAILING_BYTES = 3
    TOO_DEEP = 4
    TOO_MANY_VALUES = 5


_MAX_FIELD_NUMBER = (1 << 29) - 1
_END_GROUP, _INVALID_WIRE_TYPE = -5, -6
_WIRE_ENCODINGS = np.array(
    [VARINT, 8, LENGTH_PREFIXED, GROUP, _END_GROUP, 4, _INVALID_WIRE_TYPE, _INVALID_WIRE_TYPE]
)


@jit_inline
def _read_scalar(
    data: Bytes, position: int, end: int, encoding: int, is_avro: bool
) -> tuple[int, int, int]:
    """Return the bits of a number, and the start and stop of the bytes. Stop is -1 on an error."""
    bits, size = 0, encoding
    if encoding < 0:
        has_length = encoding == LENGTH_PREFIXED
        is_zigzag = encoding == ZIGZAG or (has_length and is_avro)
        bits, position = read_varint(data, position, end, is_zigzag)
        size = bits if has_length else 0
    elif size == 8 <= end - position:
        bits = int64(load_word(data, position))  # type: ignore[assignment]
    else:
        for index in range(min(size, 8, end - position)):
            bits |= get_byte(data, position + index) << 8 * index
    is_valid = position >= 0 and 0 <= size <= end - position
    return bits, position, position + size if is_valid else -1


@jit_inline
def _set_value(
    nodes: Structs, node: int, tree: Structs, value: int, bits: int, start: int, stop: int
) -> None:
    """Store a scalar. With zeros for `bits`, `start` and `stop`, store the type's default."""
    kind, number = nodes[node].kind, np.nan
    if kind == Kind.FLOAT64:
        number = int64(bits).view(np.float64)
    elif kind == Kind.FLOAT32:
        number = np.float64(np.uint32(bits).view(np.float32))
    elif kind == Kind.UINT64:
        number = float(uint64(bits))
    elif kind >= Kind.STRING:
        bits = start
    elif kind >= Kind.BOOLEAN:
        if kind == Kind.BOOLEAN:
            bits = 1 if bits else 0
        elif kind == Kind.INT32:
            bits = ((bits & 0xFFFFFFFF) ^ 1 << 31) - (1 << 31)
        elif kind == Kind.UINT32:
            bits &= 0xFFFFFFFF
        number = float(bits)
    target = tree[value]
    target.node = NULL_NODE if kind == Kind.NULL else node
    target.word, target.length = bits, stop - start
    target.number = np.nan if nodes[node].is_converted else number


@jit_inline
def _append_item(tree: Structs, list_value: int, item: int) -> None:
    tree[item].node, tree[item].previous = NULL_NODE, tree[list_value].word
    tree[list_value].word = item
    tree[list_value].length += 1


@jit_inline
def _parse_avro(
    data: Bytes,
    position: int,
    end: int,
    nodes: Structs,
    node: int,
    tree: Structs,
    value: int,
    capacity: int,
    stack: Structs,
    max_depth: int,
) -> tuple[Status, int]:
    """Parse one datum of type `node` into `tree[value:capacity]`. Returns the new tree size."""
    size, top = value + 1, -1
    while True:
        # 1. Read the current value, or push it if it has children.
        while nodes[node].kind == Kind.UNION:
            branch, position = read_varint(data, position, end, True)
            if position < 0:
                return Status.TRUNCATED, size
            if not 0 <= branch < nodes[node].child_count:
                return Status.INVALID_TAG, size
            node = nodes[node].first_child + branch
        if nodes[node].kind <= Kind.LIST:
            depth = nodes[node].nesting + (stack[top].depth if top >= 0 else 0)
            top += 1
            if depth > max_depth or top == len(stack):
                return Status.TOO_DEEP, size
            field_count = nodes[node].child_count if nodes[node].kind == Kind.RECORD else 0
            _set_value(nodes, node, tree, value, size, 0, 0)
            size += field_count
            if size > capacity:
                return Status.TOO_MANY_VALUES, size
            frame = stack[top]
            frame.node, frame.value, frame.depth, frame.remaining = node, value, depth, field_count
        else:
            bits, start, position = _read_scalar(data, position, end, nodes[node].encoding, True)
            if position < 0:
                return Status.TRUNCATED, size
            _set_value(nodes, node, tree, value, bits, start, position)

        # 2. Pop the records and lists that are complete.
        while top >= 0 and stack[top].remaining == 0:
            if nodes[stack[top].node].kind == Kind.LIST:
                count, position = read_varint(data, position, end, True)
                if count < 0:  # the block's size in bytes follows
                    count, position = -count, read_varint(data, position, end, True)[1]
                if position < 0 or count < 0:
                    return Status.TRUNCATED, size
                if count > 0:
                    stack[top].remaining = count
                    break
            top -= 1
        if top < 0:
            return Status.OK if position == end else Status.TRAILING_BYTES, size

        # 3. Select the next field or item.
        frame = stack[top]
        node = nodes[frame.node].first_child
        if nodes[frame.node].kind == Kind.RECORD:
            field_index = nodes[frame.node].child_count - frame.remaining
            node, value = node + field_index, tree[frame.value].word + field_index
        elif size < capacity:
            value, size = size, size + 1
            _append_item(tree, frame.value, value)
        else:
            return Status.TOO_MANY_VALUES, size
        frame.remaining -= 1


@jit_inline
def _find_field(nodes: Structs, record: int, field_number: int) -> int:
    """Return the node of the record's field with this number, or NULL_NODE."""
    low: int = nodes[record].first_child
    high = low + nodes[record].child_count
    middle = low + field_number - 1  # correct if the fields are numbered 1, 2, 3, ...
    while low < high:
        if not low <= middle < high:
            middle = (low + high) // 2
        if nodes[middle].field_number == field_number:
            return middle
        if nodes[middle].field_number < field_number:
            low = middle + 1
        else:
            high = middle
    return NULL_NODE


@jit_inline
def _create_message(nodes: Structs, node: int, tree: Structs, value: int, size: int) -> None:
    """Store a Protobuf message with all of its fields unset, from `tree[size]` on."""
    _set_value(nodes, node, tree, value, size, 0, 0)
    for field_index in range(nodes[node].child_count):
        field = nodes[node].first_child + field_index
        field = field if nodes[field].has_default else NULL_NODE
        _set_value(nodes, field, tree, size + field_index, 0, 0, 0)


@jit_inline
def _parse_protobuf(
    data: Bytes,
    position: int,
    end: int,
    nodes: Structs,
    node: int,
    tree: Structs,
    value: int,
    capacity: int,
    stack: Structs,
    max_depth: int,
) -> tuple[Status, int]:
    """Parse one message of type `node` into `tree[value:capacity]`. Returns the new tree size.

    As the encoding specifies, a repeated scalar replaces the earlier one, a repeated message is
    merged into it, and a field with an unknown number or another wire type is skipped.
    """
    size, top = value + 1 + nodes[node].child_count, 0
    if size > capacity:
        return Status.TOO_MANY_VALUES, size
    _create_message(nodes, node, tree, value, value + 1)
    frame = stack[0]
    frame.node, frame.value, frame.depth = node, value, nodes[node].nesting
    frame.end, frame.group_number = end, 0
    while top >= 0:
        # 1. Read a tag and its payload, or pop the message that ends here.
        frame = stack[top]
        if position == frame.end and frame.group_number == 0:
            top -= 1
            continue
        tag, position = read_varint(data, position, frame.end, False)
        if position < 0:
            return Status.TRUNCATED, size
        field_number, encoding = tag >> 3, _WIRE_ENCODINGS[tag & 7]
        if not 0 < field_number <= _MAX_FIELD_NUMBER or encoding <= _END_GROUP:
            if encoding != _END_GROUP or not 0 < field_number == frame.group_number:
                return Status.INVALID_TAG, size
            top -= 1
            continue
        field = _find_field(nodes, frame.node, field_number)
        is_list = nodes[field].kind == Kind.LIST
        node = nodes[field].first_child if is_list else field
        node_encoding = nodes[node].encoding
        if encoding == VARINT and node_encoding == ZIGZAG:
            encoding = ZIGZAG
        is_packed = is_list and encoding == LENGTH_PREFIXED and node_encoding >= ZIGZAG
        bits, start, stop = 0, position, frame.end
        if encoding != GROUP:
            bits, start, stop = _read_scalar(data, position, frame.end, encoding, False)
            if stop < 0:
                return Status.TRUNCATED, size
            position = stop

        # 2. Store it in the field.
        depth = frame.depth
        if encoding != node_encoding and not is_packed:
            if encoding != GROUP:
                continue
            node, depth = NULL_NODE, depth + 1
        else:
            value = tree[frame.value].word + field - nodes[frame.node].first_child
            offset = nodes[field].next_in_oneof
            while offset:
                _set_value(nodes, NULL_NODE, tree, value + offset, 0, 0, 0)
                offset += nodes[field + offset].next_in_oneof
            if is_list:
                depth += nodes[field].nesting
                if depth > max_depth:
                    return Status.TOO_DEEP, size
                if tree[value].node == NULL_NODE:
                    _set_value(nodes, field, tree, value, 0, 0, 0)
            if is_packed:
                while start < stop:
                    bits, _, start = _read_scalar(data, start, stop, node_encoding, False)
                    if start < 0 or size == capacity:
                        return Status.TRUNCATED if start < 0 else Status.TOO_MANY_VALUES, size
                    _append_item(tree, value, size)
                    _set_value(nodes, node, tree, size, bits, 0, 0)
                    size += 1
                continue
            if is_list:
                if size == capacity:
                    return Status.TOO_MANY_VALUES, size
                _append_item(tree, value, size)
                value, size = size, size + 1
            if nodes[node].kind != Kind.RECORD:
                _set_value(nodes, node, tree, value, bits, start, stop)
                continue
            if tree[value].node == NULL_NODE:
                if size + nodes[node].child_count > capacity:
                    return Status.TOO_MANY_VALUES, size
                _create_message(nodes, node, tree, value, size)
                size += nodes[node].child_count

        # 3. Push the nested message or group.
        position, depth, top = start, depth + nodes[node].nesting, top + 1
        if depth > max_depth or top == len(stack):
            return Status.TOO_DEEP, size
        frame = stack[top]
        frame.node, frame.value, frame.depth = node, value, depth
        frame.end, frame.group_number = stop, field_number if encoding == GROUP else 0
    return Status.OK, size


MESSAGE_DTYPE = np.dtype(
    [
        ("start", np.int64),  # the offsets of the payload in the input
        ("end", np.int64),
        ("root_node", np.int64),  # NULL_NODE to skip the message
        ("root_value", np.int64),  # output; NULL_VALUE unless the message was parsed
        ("status", np.int64),  # output
    ]
)


@jit_entry
def parse_messages(
    data: Bytes, messages: Structs, nodes: Structs, tree: Structs, stack: Structs, max_depth: int
) -> int:
    """Parse messages in order, until all are parsed or `tree` is full.

    Args:
        data: The input.
        messages: Array of MESSAGE_DTYPE. `root_value` and `status` must be zero, and are set.
        nodes: The result of `NodeTable.get_array`.
        tree: Array of VALUE_DTYPE with at least 2 elements, which is overwritten.
        stack: Scratch array of FRAME_DTYPE.
        max_depth: The nesting limit.

    Returns:
        The number of messages processed, at least 1 if there is any.
    """
    _set_value(nodes, NULL_NODE, tree, NULL_VALUE, 0, 0, 0)
    root = NULL_VALUE + 1
    for index in range(len(messages)):
        message = messages[index]
        start, end, node = message.start, message.end, message.root_node
        if node == NULL_NODE:
            continue
        if root == len(tree):
            return index
        # Only items of zero bytes can exceed this bound, which keeps the time linear in the input.
        capacity = min(root + (end - start + 1) * nodes[node].schema_size, len(tree))
        if nodes[node].is_avro:
            status, size = _parse_avro(
                data, start, end, nodes, node, tree, root, capacity, stack, max_depth
            )
        else:
            status, size = _parse_protobuf(
                data, start, end, nodes, node, tree, root, capacity, stack, max_depth
            )
        if status == Status.TOO_MANY_VALUES and capacity == len(tree) and root > NULL_VALUE + 1:
            return index  # it may fit an empty tree
        message.status = status.value
        if status == Status.OK:
            message.root_value, root = root, size
    return len(messages)


@jit_entry
def collect_items(tree: Structs, lists: Offsets, items: Offsets) -> None:
    """Fill `items` (len(lists), length) with the item indexes of lists of that length."""
    for row in range(len(lists)):
        item = tree[lists[row]].word
        for column in range(items.shape[1] - 1, -1, -1):
            items[row, column] = item
            item = tree[item].previous
