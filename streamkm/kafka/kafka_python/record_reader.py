"""Reads the records of one batch in message format 2, with a compiled scanner."""

from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from kafka.record.util import decode_varint

from streamkm.features.string_column import Offsets, jit_entry, jit_inline
from streamkm.features.varint import read_varint

type Header = tuple[str, bytes | None]
type Record = tuple[int, bytes | None, bytes | None, int, bytes | None]
"""Offset, key, value, timestamp, and the encoded headers, which `parse_headers` reads."""

# The scanner stores a record's offset, its timestamp, and the start and the end of its key, its
# value and its headers. A start of -1 means null.
_ITEM_COUNT = 8
_MAX_SCAN_RECORDS = 1024  # bounds the scanner's buffer
_LOG_APPEND_TIME = 0x08  # of a batch's attributes
_BAD_LENGTH, _BAD_OFFSET = -1, -2  # positions that the scanner returns for a corrupt record
_ERRORS = {
    _BAD_LENGTH: "a record's fields do not match its declared length",
    _BAD_OFFSET: "a record's offset is outside its batch",
}


class BatchHeader(NamedTuple):
    """The fields before the records of a batch."""

    base_offset: int
    length: int
    leader_epoch: int
    version: int
    crc: int
    attributes: int
    last_offset_delta: int
    base_timestamp: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    record_count: int


class RecordReader:
    """A cursor over the records of one batch at a time. A batch may have only one record.

    Attributes:
        remaining_count: The number of the batch's records that have not been scanned.
    """

    def __init__(self) -> None:
        self.remaining_count = 0
        self._items = np.empty(_ITEM_COUNT * _MAX_SCAN_RECORDS, np.int64)

    def open_batch(self, header: BatchHeader, data: bytes) -> None:
        """Move to the first record of a batch, whose decompressed records are `data`."""
        self.remaining_count = header.record_count
        self._header, self._data, self._position = header, data, 0

    def read_records(self, max_count: int, min_offset: int) -> list[Record]:
        """Scan up to `max_count` records, and return those from `min_offset` on.

        Raises:
            ValueError: The next record is corrupt. All records before it have been returned.
        """
        if self._position < 0:
            raise ValueError(_ERRORS[self._position])
        header, data = self._header, self._data
        scan_count = min(max_count, self.remaining_count, _MAX_SCAN_RECORDS)
        item_count, self._position = _scan_records(
            data,
            self._position,
            scan_count,
            header.base_offset,
            header.last_offset_delta,
            min_offset,
            header.base_timestamp,
            self._items,
        )
        self.remaining_count -= scan_count if self._position >= 0 else 0
        append_time = header.attributes & _LOG_APPEND_TIME and header.max_timestamp
        return [
            (
                offset,
                None if key < 0 else data[key:key_end],
                None if value < 0 else data[value:value_end],
                append_time or timestamp,
                None if headers < 0 else data[headers:end],
            )
            for offset, timestamp, key, key_end, value, value_end, headers, end in batched(
                self._items.data[:item_count].tolist(), _ITEM_COUNT, strict=True
            )
        ]


def parse_headers(data: bytes | None) -> list[Header] | None:
    """Return the (name, value) pairs of a record's encoded headers, or None if it has none."""
    if data is None:
        return None
    header_count, position = decode_varint(data, 0)
    fields = []
    for _ in range(2 * header_count):
        size, start = decode_varint(data, position)
        position = start + max(size, 0)
        fields.append(None if size < 0 else data[start:position])
    names = ((name or b"").decode(errors="replace") for name in fields[::2])
    return list(zip(names, fields[1::2], strict=True))


@jit_inline
def _read_zigzag(data: Any, position: int, end: int) -> tuple[int, int]:
    """Read a varint. A `position` of -1 marks an earlier failure, and is passed on."""
    return (0, -1) if position < 0 else read_varint(data, position, end, True)


@jit_inline
def _read_field(data: Any, position: int, end: int) -> tuple[int, int]:
    """Return a length-prefixed field's start (-1 for null) and its end (-1 on failure)."""
    size, start = _read_zigzag(data, position, end)
    if start < 0 or size > end - start:
        return -1, -1
    return (-1, start) if size < 0 else (start, start + size)


@jit_entry
def _scan_records(
    data: Any,
    position: int,
    scan_count: int,
    base_offset: int,
    last_offset_delta: int,
    min_offset: int,
    base_timestamp: int,
    items: Offsets,
) -> tuple[int, int]:
    """Scan `scan_count` records, and store those whose offsets ascend from `min_offset`.

    Returns:
        The number of `items` stored, and the next position or a key of `_ERRORS`.
    """
    count = 0
    for _ in range(scan_count):
        start, end = _read_field(data, position, len(data))
        if start < 0:
            return count, _BAD_LENGTH
        timestamp_delta, position = _read_zigzag(data, start + 1, end)  # after an unused byte
        offset_delta, position = _read_zigzag(data, position, end)
        key_start, key_end = _read_field(data, position, end)
        value_start, value_end = _read_field(data, key_end, end)
        header_count, position = _read_zigzag(data, value_end, end)
        for _ in range(min(header_count, end - start)):
            position = _read_field(data, _read_field(data, position, end)[1], end)[1]
        if position != end:
            return count, _BAD_LENGTH
        if not 0 <= offset_delta <= last_offset_delta:
            return count, _BAD_OFFSET
        offset = base_offset + offset_delta
        if offset >= min_offset:
            items[count], items[count + 1] = offset, base_timestamp + timestamp_delta
            items[count + 2], items[count + 3] = key_start, key_end if key_start >= 0 else -1
            items[count + 4], items[count + 5] = value_start, value_end
            items[count + 6], items[count + 7] = (value_end, end) if header_count > 0 else (-1, -1)
            count, min_offset = count + _ITEM_COUNT, offset + 1
    return count, position
