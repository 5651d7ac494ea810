"""The messages of the repartition topic: blocks of decoded events, as binary columns."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from streamkm.features.batch import Batch, Tombstone
from streamkm.features.ids import normalize_ids
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.features.string_column import StringColumn, as_bytes
from streamkm.storage.entities.partitioner import compute_partitions

type Position = tuple[int, int]
"""An input offset and a row index in that message. A tombstone has row index 0."""

START_POSITION: Position = (0, 0)
COMMAND_SOURCE = -1  # the source partition of a deletion that no input message requested


class EventBlock(msgspec.Struct, array_like=True, gc=False):
    """The consecutive events and tombstones of one input partition for one entity partition.

    Attributes:
        table_number: The `EntityTableInfo.number` that the block belongs to.
        source_partition: The input partition, or `COMMAND_SOURCE`.
        previous_end: The `end` of the writer's previous block for this pair of partitions, or
            `START_POSITION` if all earlier blocks are known to be acknowledged.
        start: The position of the first event or tombstone.
        end: The position after the last event or tombstone.
        produced_at: The Kafka timestamp of the oldest input message, in epoch seconds.
        tombstones: The offset and entity id of each. They count as messages without events.
        keys: The key of each input message.
        message_offsets: An int64 for each input message. The other columns are by event.
        event_counts: An int32 for each input message.
        arrow_ids: `Batch.arrow_ids` as an Arrow IPC stream, or empty.
        progress_time: Set in a block without items: the result of `ProgressReporter`.
        schema_version: The `EntityTableInfo.schema_version` of `rows`.
    """

    table_number: int
    source_partition: int
    previous_end: Position
    start: Position
    end: Position
    produced_at: float | None
    tombstones: list[tuple[int, bytes]]
    keys: list[bytes | None]
    message_offsets: bytes
    event_counts: bytes
    row_indices: bytes = b""
    is_single: bytes = b""
    times: bytes = b""
    rows: bytes = b""
    id_lengths: bytes = b""
    id_data: bytes = b""
    arrow_ids: bytes = b""
    arrow_id_type: str = ""
    progress_time: float | None = None
    schema_version: int = 0

    @property
    def event_count(self) -> int:
        """The number of events, without the tombstones."""
        return len(self.is_single)


encode_block = msgspec.msgpack.Encoder().encode
decode_block = msgspec.msgpack.Decoder(EventBlock).decode


def build_deletion_block(table_number: int, entity_id: bytes) -> EventBlock:
    """Return a block that deletes one entity, at its position in the repartition topic."""
    return EventBlock(
        table_number=table_number,
        source_partition=COMMAND_SOURCE,
        previous_end=START_POSITION,
        start=START_POSITION,
        end=START_POSITION,
        produced_at=None,
        tombstones=[(0, entity_id)],
        keys=[None],
        message_offsets=np.zeros(1, np.int64).tobytes(),
        event_counts=np.zeros(1, np.int32).tobytes(),
    )


def build_progress_block(
    table_number: int, source_partition: int, previous_end: Position, time: float
) -> EventBlock:
    """Return a block that reports the event `time` of an input partition at `previous_end`."""
    return EventBlock(
        table_number=table_number,
        source_partition=source_partition,
        previous_end=previous_end,
        start=previous_end,
        end=previous_end,
        produced_at=None,
        tombstones=[],
        keys=[],
        message_offsets=b"",
        event_counts=b"",
        progress_time=time,
    )


class BlockBuilder:
    """Splits one decoded batch into blocks.

    An item is an event or a tombstone. Items are numbered from the events to the tombstones.

    Args:
        source_batch: The batch, with its message offsets, keys and times.
        table_number: Copied to each block.
        max_bytes: The size limit of an encoded block. One item is never split.
        schema_version: Copied to each block.
    """

    def __init__(
        self, source_batch: SourceBatch, table_number: int, max_bytes: int, schema_version: int = 0
    ) -> None:
        self._schema_version = schema_version
        self._source_batch, self._batch = source_batch, source_batch.batch
        self._table_number, self._max_bytes = table_number, max_bytes
        tombstone_messages = [tombstone.message_index for tombstone in self._batch.tombstones]
        self._item_messages = np.concatenate(
            [self._batch.message_indices, np.array(tombstone_messages, np.int64)]
        )

    def group_items(self, partition_count: int) -> Iterator[tuple[int, NDArray[np.intp]]]:
        """Yield each entity partition that has items, and those items in input order."""
        batch = self._batch
        partitions = np.zeros(len(self._item_messages), np.uint16)  # sorted in linear time
        if partition_count > 1 and batch.ids is not None:
            partitions[: len(batch)] = compute_partitions(normalize_ids(batch.ids), partition_count)
        if batch.tombstones:
            ids = StringColumn.from_items([tombstone.entity_id for tombstone in batch.tombstones])
            partitions[len(batch) :] = compute_partitions(ids, partition_count)
            items = np.lexsort((self._item_messages, partitions))
        else:
            items = np.argsort(partitions, kind="stable")
        start = 0
        for partition, item_count in enumerate(np.bincount(partitions).tolist()):
            if item_count:
                yield partition, items[start : start + item_count]
                start += item_count

    def encode_items(
        self, items: NDArray[np.intp], previous_end: Position
    ) -> list[tuple[Position, bytes]]:
        """Return the end and the encoding of consecutive blocks that hold `items`."""
        block = self._build_block(items, previous_end)
        if len(data := encode_block(block)) <= self._max_bytes:
            return [(block.end, data)]
        if len(items) == 1:  # the key does not fit, and would not fit in the result either
            block.keys = [None]
            return [(block.end, encode_block(block))]
        first_blocks = self.encode_items(items[: len(items) // 2], previous_end)
        return first_blocks + self.encode_items(items[len(items) // 2 :], first_blocks[-1][0])

    def _build_block(self, items: NDArray[np.intp], previous_end: Position) -> EventBlock:
        source_batch, batch = self._source_batch, self._batch
        assert source_batch.keys is not None
        assert source_batch.times is not None
        item_messages, is_event = self._item_messages[items], items < len(batch)
        message_starts = np.flatnonzero(np.diff(item_messages, prepend=-1))
        messages, events = item_messages[message_starts], items[is_event]
        message_offsets = source_batch.get_offsets(messages)
        tombstones = (batch.tombstones[item - len(batch)] for item in items[~is_event].tolist())
        first_row, last_row = (
            int(batch.row_indices[items[i]]) if is_event[i] else 0 for i in (0, -1)
        )
        block = EventBlock(
            table_number=self._table_number,
            schema_version=self._schema_version,
            source_partition=source_batch.partition,
            previous_end=previous_end,
            start=(int(message_offsets[0]), first_row),
            end=(int(message_offsets[-1]), last_row + 1),
            produced_at=source_batch.produced_at,
            tombstones=[(int(source_batch.get_offsets(index)), id_) for index, id_ in tombstones],
            keys=list(map(source_batch.keys.__getitem__, messages.tolist())),
            message_offsets=message_offsets.astype(np.int64).tobytes(),
            event_counts=np.add.reduceat(is_event, message_starts, dtype=np.int32).tobytes(),
            row_indices=batch.row_indices.take(events).astype(np.int32).tobytes(),
            is_single=batch.is_single.take(events).tobytes(),
            times=source_batch.times.take(events).tobytes(),
            rows=batch.rows.take(events, axis=0).tobytes(),
        )
        if batch.ids is not None:
            ids = batch.ids.take(events)
            block.id_lengths, block.id_data = (
                ids.lengths.astype(np.int32).tobytes(),
                bytes(ids.data),
            )
        if batch.arrow_ids is not None and len(events):
            block.arrow_ids = _encode_arrow_array(batch.arrow_ids.take(events))
            block.arrow_id_type = str(batch.arrow_ids.type)
        return block


def merge_blocks(blocks: Sequence[EventBlock], schema: Schema, start: Position) -> SourceBatch:
    """Return the items of consecutive blocks as one batch, with their input offsets and keys.

    Args:
        blocks: Blocks with the same `source_partition` and `arrow_id_type`.
        schema: The features.
        start: The items before this position are omitted.
    """

    def join_column(name: str, dtype: type) -> NDArray[Any]:
        return np.frombuffer(bytearray().join([getattr(block, name) for block in blocks]), dtype)

    offsets = join_column("message_offsets", np.int64)
    times = join_column("times", np.float64)
    batch = Batch(
        message_range=range(len(offsets)),
        rows=join_column("rows", np.float64).reshape(-1, schema.width),
        message_indices=np.repeat(np.arange(len(offsets)), join_column("event_counts", np.int32)),
        row_indices=join_column("row_indices", np.int32).astype(np.int64),
        is_single=join_column("is_single", np.bool_),
        missing_counts=np.zeros(len(schema.features), np.int64),
        rejects=[],
        times=times,
        tombstones=[
            Tombstone(int(offsets.searchsorted(offset)), entity_id)
            for block in blocks
            for offset, entity_id in block.tombstones
            if (offset, 0) >= start
        ],
    )
    if schema.id_field is not None:
        id_offsets = np.zeros(len(batch) + 1, np.int64)
        np.cumsum(join_column("id_lengths", np.int32), out=id_offsets[1:])
        batch.ids = StringColumn(as_bytes(join_column("id_data", np.uint8)), id_offsets)
    if blocks[0].arrow_id_type:
        batch.arrow_ids = pa.concat_arrays([_decode_arrow_array(b.arrow_ids) for b in blocks])
    if blocks[0].start < start:
        event_offsets = offsets[batch.message_indices]
        is_new = event_offsets + (batch.row_indices >= start[1]) > start[0]
        batch.keep_rows(np.flatnonzero(is_new))
    return SourceBatch(
        partition=blocks[0].source_partition,
        batch=batch,
        end_offset=int(offsets[-1]) + 1,
        times=batch.times,
        message_offsets=offsets,
        keys=list(chain.from_iterable(block.keys for block in blocks)),
        produced_at=blocks[0].produced_at,
    )


def _encode_arrow_array(array: Any) -> bytes:
    record_batch, sink = pa.record_batch({"id": array}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, record_batch.schema) as writer:
        writer.write_batch(record_batch)
    return bytes(sink.getvalue())


def _decode_arrow_array(data: bytes) -> Any:
    return pa.ipc.open_stream(data).read_next_batch().column(0)
