"""A parser for the record batches of a fetch response, which replaces kafka-python's.

kafka-python's parser runs Python code for each record, decompresses without a bound, and fails
permanently on a corrupt batch, on a header name that is not UTF-8, and on a control batch that
compaction has emptied.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Literal

from crc32c import crc32c

from streamkm.kafka.base import UnreadableBatch
from streamkm.kafka.kafka_python.compression import (
    CODEC_MASK,
    BatchTooLargeError,
    decompress_records,
)
from streamkm.kafka.kafka_python.legacy_records import parse_legacy_batch
from streamkm.kafka.kafka_python.record_reader import BatchHeader, Record, RecordReader

# The fields that all message formats share: offset, length, leader epoch or CRC, and version.
_PREFIX = struct.Struct(">qiib")
_LENGTH_END = 12  # the length field counts the bytes after itself
_HEADER = struct.Struct(">qiibIhiqqqhii")
_CRC_END = 21  # the CRC covers the bytes after itself
_TRANSACTIONAL, _CONTROL = 0x10, 0x20
_ABORT_MARKER_KEY = b"\x00\x00\x00\x00"  # version 0, type ABORT


class RecordParser:
    """Parses one partition's part of a fetch response under `read_committed` isolation.

    Args:
        data: The record batches.
        fetch_offset: The first offset to return. The first batch can start before it.
        leader_epoch: The leader epoch before `fetch_offset`, or -1.
        aborted_transactions: The (first offset, producer id) of each aborted transaction.
        max_batch_bytes: The largest decompressed size of a batch.
        check_crcs: Whether to verify each batch's checksum.

    Attributes:
        next_offset: The offset after everything that has been returned or skipped.
        leader_epoch: The leader epoch of the batch that was parsed last.
        is_exhausted: Whether `take_records` has reached the end of `data`.
    """

    def __init__(
        self,
        data: bytes | memoryview,
        *,
        fetch_offset: int,
        leader_epoch: int,
        aborted_transactions: Iterable[tuple[int, int]],
        max_batch_bytes: int,
        check_crcs: bool,
    ) -> None:
        self.next_offset, self.leader_epoch = fetch_offset, leader_epoch
        self._upcoming_aborts = sorted(aborted_transactions, reverse=True)
        self._aborted_producer_ids: set[int] = set()
        self._max_batch_bytes, self._check_crcs = max_batch_bytes, check_crcs
        self.is_exhausted, self._reader = False, RecordReader()
        self._chunks = self._parse_batches(memoryview(data))
        self._chunk_capacity = 0  # the most records that the next chunk may have

    def take_records(self, max_count: int) -> list[Record | UnreadableBatch]:
        """Return the next committed records, and an `UnreadableBatch` for each batch that fails."""
        records: list[Record | UnreadableBatch] = []
        while len(records) < max_count and not self.is_exhausted:
            self._chunk_capacity = max_count - len(records)
            chunk = next(self._chunks, None)
            records += chunk or ()
            self.is_exhausted = chunk is None
        return records

    def _parse_batches(self, view: memoryview) -> Iterator[list[Record] | list[UnreadableBatch]]:
        while len(view) >= _PREFIX.size:
            last_offset, length, _, version = _PREFIX.unpack_from(view)
            if not _PREFIX.size <= (size := _LENGTH_END + length) <= len(view):
                return  # the broker truncates the last batch at the fetch size
            batch, view = view[:size], view[size:]
            first_offset = self.next_offset
            if version >= 2:
                header = BatchHeader._make(_HEADER.unpack_from(batch))
                first_offset = header.base_offset
                last_offset = first_offset + header.last_offset_delta
                self.leader_epoch = header.leader_epoch
                chunks = self._parse_batch(header, batch)
            else:
                records = parse_legacy_batch(
                    batch, max_batch_bytes=self._max_batch_bytes, check_crcs=self._check_crcs
                )
                chunks = ([record] for record in records if record[0] >= self.next_offset)
            failure: tuple[Literal["malformed", "too_large"], str] | None = None
            try:
                for chunk in filter(None, chunks):
                    first_offset = self.next_offset = chunk[-1][0] + 1
                    yield chunk
            except BatchTooLargeError, MemoryError:
                failure = "too_large", f"over {self._max_batch_bytes:,} bytes when decompressed"
            except Exception as error:  # each codec library has its own exception types
                failure = "malformed", str(error) or type(error).__name__
            if last_offset >= self.next_offset:
                self.next_offset = last_offset + 1
                if failure:
                    yield [UnreadableBatch(first_offset, last_offset, *failure)]

    def _parse_batch(self, header: BatchHeader, batch: memoryview) -> Iterator[list[Record]]:
        last_offset = header.base_offset + header.last_offset_delta
        while self._upcoming_aborts and self._upcoming_aborts[-1][0] <= last_offset:
            self._aborted_producer_ids.add(self._upcoming_aborts.pop()[1])
        if self._check_crcs and crc32c(batch[_CRC_END:]) != header.crc:
            raise ValueError("failed its CRC32C check")
        is_aborted = header.producer_id in self._aborted_producer_ids
        if header.attributes & _CONTROL:
            markers = self._parse_records(header, batch) if is_aborted else ()
            if any(key == _ABORT_MARKER_KEY for chunk in markers for _, key, *_ in chunk):
                self._aborted_producer_ids.remove(header.producer_id)
        elif not (is_aborted and header.attributes & _TRANSACTIONAL):
            yield from self._parse_records(header, batch)

    def _parse_records(self, header: BatchHeader, batch: memoryview) -> Iterator[list[Record]]:
        data = bytes(batch[_HEADER.size :])
        if header.record_count and (codec := header.attributes & CODEC_MASK):
            data = decompress_records(codec, data, self._max_batch_bytes)
        reader = self._reader
        reader.open_batch(header, data)
        # A control batch is read even before `next_offset`, because it ends a transaction.
        is_control = header.attributes & _CONTROL
        while reader.remaining_count > 0:
            yield reader.read_records(self._chunk_capacity, 0 if is_control else self.next_offset)
