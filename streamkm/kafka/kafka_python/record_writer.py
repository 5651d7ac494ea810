"""Partitions messages and encodes them as records of message format 2, in compiled code."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from kafka.record.util import encode_varint

from streamkm.features.string_column import (
    Bytes,
    Offsets,
    as_bytes,
    copy_bytes,
    get_byte,
    jit_entry,
    jit_inline,
)
from streamkm.features.varint import MAX_VARINT_BYTES, get_zigzag_size, write_zigzag
from streamkm.kafka.base import Headers
from streamkm.kafka.buffered_producer import BytesColumn

# One attribute byte, and varints for the length, timestamp, offset, key size and value size.
_MAX_RECORD_OVERHEAD = 1 + 5 * MAX_VARINT_BYTES
_MURMUR_SEED, _MURMUR_MULTIPLIER, _UINT32_MASK = 0x9747B28C, 0x5BD1E995, 0xFFFFFFFF


class _PackedColumn(NamedTuple):
    """Byte strings in one buffer. Item i has `sizes[i]` bytes, or -1 for null, to `ends[i]`."""

    data: Bytes
    ends: Offsets
    sizes: Offsets


class RecordWriter:
    """Encodes messages that share their headers and their timestamp.

    Args:
        keys: One key for each value.
        values: The message values.
        headers: The headers of every message.
        timestamp_ms: The timestamp of every message.
    """

    def __init__(
        self, keys: BytesColumn, values: BytesColumn, headers: Headers, timestamp_ms: int
    ) -> None:
        if len(keys) != len(values):
            raise ValueError(f"There are {len(keys)} keys for {len(values)} values.")
        self.timestamp_ms = timestamp_ms
        self._keys, self._values = _pack_column(keys), _pack_column(values)
        encoded = bytearray()
        encode_varint(len(headers), encoded.append)
        for field in (field for name, value in headers for field in (name.encode(), value)):
            encode_varint(len(field), encoded.append)
            encoded += field
        self._headers = as_bytes(encoded)
        byte_count = len(self._keys.data) + len(self._values.data)
        byte_count += len(values) * (_MAX_RECORD_OVERHEAD + len(encoded))
        self._buffer = np.empty(byte_count, np.uint8)

    def group_by_partition(
        self, partition_count: int, keyless_partition: int
    ) -> Iterator[tuple[int, Offsets]]:
        """Yield each partition that murmur2 selects, with its messages' ascending indices."""
        partitions = np.full(len(self._keys.sizes), keyless_partition)
        _assign_partitions(*self._keys, partition_count, partitions)
        indices = np.argsort(partitions, kind="stable")
        ends = np.cumsum(np.bincount(partitions)).tolist()
        for partition, (start, end) in enumerate(pairwise([0, *ends])):
            if start < end:
                yield partition, indices[start:end]

    def encode_records(
        self, indices: Offsets, *, offset_delta: int, base_timestamp: int, max_bytes: int
    ) -> tuple[memoryview, int]:
        """Encode the messages at `indices` while they fit. An empty batch takes at least one.

        Args:
            indices: Shape (n,). The messages, in order.
            offset_delta: The number of records that the batch already has.
            base_timestamp: The timestamp of the batch's first record.
            max_bytes: The batch's free space.

        Returns:
            The records, which the next call overwrites, and their count.
        """
        size, count = _write_records(
            self._keys[:],  # numba dispatches faster on a plain tuple
            self._values[:],
            self._headers,
            indices,
            offset_delta,
            self.timestamp_ms - base_timestamp,
            max_bytes,
            self._buffer,
        )
        return self._buffer.data[:size], count


def _pack_column(items: BytesColumn) -> _PackedColumn:
    if items.count(None) == len(items):
        data, sizes = b"", np.full(len(items), -1)
    else:
        data = b"".join(filter(None, items))
        sizes = np.array([-1 if item is None else len(item) for item in items])
    return _PackedColumn(as_bytes(data), np.cumsum(np.maximum(sizes, 0)), sizes)


@jit_inline
def _hash_murmur2(data: Bytes, start: int, end: int) -> int:
    """Return the 32-bit hash by which the Java client partitions a key."""
    state = _MURMUR_SEED ^ (end - start)
    for position in range(start, end, 4):
        word = 0
        for index in range(min(4, end - position)):
            word |= get_byte(data, position + index) << 8 * index
        if end - position >= 4:
            word = word * _MURMUR_MULTIPLIER & _UINT32_MASK
            word = (word ^ word >> 24) * _MURMUR_MULTIPLIER & _UINT32_MASK
            state = state * _MURMUR_MULTIPLIER & _UINT32_MASK ^ word
        else:
            state = (state ^ word) * _MURMUR_MULTIPLIER & _UINT32_MASK
    state = (state ^ state >> 13) * _MURMUR_MULTIPLIER & _UINT32_MASK
    return state ^ state >> 15


@jit_entry
def _assign_partitions(
    data: Bytes, ends: Offsets, sizes: Offsets, partition_count: int, partitions: Offsets
) -> None:
    for i in range(len(sizes)):
        if sizes[i] >= 0:
            key_hash = _hash_murmur2(data, ends[i] - sizes[i], ends[i])
            partitions[i] = (key_hash & 0x7FFFFFFF) % partition_count


@jit_inline
def _get_field_size(size: int) -> int:
    return get_zigzag_size(size) + max(size, 0)


@jit_inline
def _write_field(data: Bytes, end: int, size: int, out: Bytes, position: int) -> int:
    return copy_bytes(data, end - max(size, 0), end, out, write_zigzag(size, out, position))


@jit_entry
def _write_records(
    keys: tuple[Bytes, Offsets, Offsets],
    values: tuple[Bytes, Offsets, Offsets],
    headers: Bytes,
    indices: Offsets,
    first_offset_delta: int,
    timestamp_delta: int,
    max_bytes: int,
    out: Bytes,
) -> tuple[int, int]:
    """Return the number of bytes and of records written to `out`."""
    (key_data, key_ends, key_sizes), (value_data, value_ends, value_sizes) = keys, values
    position, shared_size = 0, 1 + get_zigzag_size(timestamp_delta) + len(headers)
    for count in range(len(indices)):
        i, offset_delta = indices[count], first_offset_delta + count
        size = shared_size + get_zigzag_size(offset_delta)
        size += _get_field_size(key_sizes[i]) + _get_field_size(value_sizes[i])
        if offset_delta and position + _get_field_size(size) > max_bytes:
            return position, count
        position = write_zigzag(0, out, write_zigzag(size, out, position))  # no attributes
        position = write_zigzag(offset_delta, out, write_zigzag(timestamp_delta, out, position))
        position = _write_field(key_data, key_ends[i], key_sizes[i], out, position)
        position = _write_field(value_data, value_ends[i], value_sizes[i], out, position)
        position = copy_bytes(headers, 0, len(headers), out, position)
    return position, len(indices)
