"""Every use of kafka-python's private attributes, and the patches of its methods.

Each function works around a fault or a missing feature that also occurs on Apache Kafka.
The workarounds for the embedded broker are in embedded.py.
tests/kafka/test_workarounds.py names the test that fails without each one.
"""

import ssl
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import kafka.protocol.parser
import numpy as np
from kafka import OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaConnectionError, KafkaTimeoutError
from kafka.producer.producer_batch import ProducerBatch
from kafka.protocol.frame import KafkaBytes
from kafka.record import MemoryRecordsBuilder

from streamkm.features.string_column import Offsets
from streamkm.kafka.kafka_python.record_writer import RecordWriter
from streamkm.kafka.kafka_python.records import RecordParser

_RECEIVE_BYTES = 1 << 20
_MAX_TLS_RECORD_BYTES = 1 << 14  # the rest of a partly read record would not wake the selector
_WOULD_BLOCK_ERRORS = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def get_manager(network_client: Any) -> Any:
    """Return the object that sends requests and runs coroutines on the client's I/O thread."""
    return network_client._manager


def set_topic_auto_creation(manager: Any, *, is_allowed: bool) -> None:
    """The client accepts `allow_auto_create_topics`, but does not pass it on."""
    manager.cluster.config["allow_auto_create_topics"] = is_allowed


def observe_connections(manager: Any, on_connect: Callable[[Any, Any], None]) -> None:
    """Call `on_connect(node_id, connection)` at each attempt. The client only logs failures."""
    connect = manager._connect

    async def connect_observed(node: Any, connection: Any, **options: Any) -> None:
        on_connect(node.node_id, connection)
        await connect(node, connection, **options)

    manager._connect = connect_observed


class _FrameBuffer(KafkaBytes):  # type: ignore[misc]
    """The client's buffer for a response, without the temporary copy in each read and write."""

    def read(self, nbytes: int | None = None) -> bytes:
        data = memoryview(self)[self.tell() :][:nbytes]
        self.seek(self.tell() + len(data))
        return data.tobytes()

    def write(self, data: bytes | memoryview) -> None:
        memoryview(self)[self.tell() :][: len(data)] = data
        self.seek(self.tell() + len(data))


def enlarge_socket_reads(connection: Any) -> None:
    """Replace the socket reads of a connection that is not made yet.

    The client reads 4 KiB a call, and after each it waits for the GIL behind the worker. It also
    discards data that arrives with an EOF, as the response to a failed authentication does.
    """
    kafka.protocol.parser.KafkaBytes = _FrameBuffer
    connection_made = connection.connection_made
    buffer = np.empty(
        _RECEIVE_BYTES, np.uint8
    ).data  # the client copies from it before the next read

    def receive_available(socket: Any) -> tuple[memoryview, Exception | None]:
        size = 0
        cause: object = None
        try:
            while size <= _RECEIVE_BYTES - _MAX_TLS_RECORD_BYTES and not cause:
                size += (count := socket.recv_into(buffer[size:]))
                cause = None if count else "socket disconnected"
        except OSError as error:
            cause = None if isinstance(error, _WOULD_BLOCK_ERRORS) else error
        # After data, the next call reports the error.
        return buffer[:size], KafkaConnectionError(cause) if cause and not size else None

    def install_reader(transport: Any) -> None:
        transport._sock_recv = partial(receive_available, transport._sock)
        connection_made(transport)

    connection.connection_made = install_reader


def break_timeout_cycles(manager: Any) -> None:
    """Keep the exception of a poll that times out from forming a reference cycle.

    Its traceback would hold the callers' latest batch until the next garbage collection.
    """
    run = manager._net.run

    def run_without_cycle(*arguments: Any) -> Any:
        try:
            return run(*arguments)
        except KafkaTimeoutError as error:
            details = error.with_traceback(None).args
        raise KafkaTimeoutError(*details)

    manager._net.run = run_without_cycle


def take_over_joining(consumer: Any) -> Any:
    """Stop `poll` from joining the group, and return the coordinator, for the caller to join.

    `poll` restarts a join that ended between two polls, so a group with short polls never
    stabilizes. It also calls rebalance listeners on the I/O thread.
    """
    consumer._coordinator.ensure_active_group = lambda timeout_ms: False
    return consumer._coordinator


def get_position(consumer: Any, topic_partition: Any) -> tuple[int, int]:
    """Return the next offset and its leader epoch. `position` can block, and omits the epoch."""
    position = consumer._subscription.assignment[topic_partition].position
    return position.offset, position.leader_epoch


def seek_with_epoch(consumer: Any, topic_partition: Any, offset: int, leader_epoch: int) -> None:
    """`seek` takes no leader epoch, without which the broker cannot report a truncation."""
    consumer._subscription.seek(topic_partition, OffsetAndMetadata(offset, "", leader_epoch))


def replace_record_parser(
    consumer: Any, *, max_batch_bytes: int, stable_offsets: dict[int, int]
) -> None:
    """Make `poll` return what `RecordParser.take_records` returns.

    Args:
        consumer: A KafkaConsumer.
        max_batch_bytes: The largest decompressed size of a record batch.
        stable_offsets: Receives each partition's last stable offset, which the client discards.
    """
    parse_fetched_data = consumer._fetcher._parse_fetched_data

    def take_records(fetched: Any, parser: RecordParser, max_count: int) -> list[Any]:
        records = parser.take_records(max_count)
        fetched.next_fetch_offset, fetched.leader_epoch = parser.next_offset, parser.leader_epoch
        if parser.is_exhausted:
            fetched.drain()
        return records

    def parse_response(completed_fetch: Any) -> Any:
        if (fetched := parse_fetched_data(completed_fetch)) is not None:
            response, topic_partition = completed_fetch.partition_data, fetched.topic_partition
            stable_offsets[topic_partition.partition] = response.last_stable_offset
            data = response.records or b""
            parser = RecordParser(
                data,
                fetch_offset=fetched.fetch_offset,
                leader_epoch=get_position(consumer, topic_partition)[1],
                aborted_transactions=[
                    (transaction.first_offset, transaction.producer_id)
                    for transaction in response.aborted_transactions or ()
                ],
                max_batch_bytes=max_batch_bytes,
                check_crcs=fetched.check_crcs,
            )
            fetched.bytes_read = len(data)  # or the client would not rotate the partitions
            # A strong reference would form a cycle, and keep the response until a collection.
            fetched.take = partial(take_records, weakref.proxy(fetched), parser)
        return fetched

    consumer._fetcher._parse_fetched_data = parse_response


class Delivery:
    """The state of consecutive records of one batch, in place of the client's future for each.

    Args:
        batch: The ProducerBatch whose last records these are.
        record_count: The number of records.

    Attributes:
        topic: The batch's topic.
        pending_count: The number of records that have been neither acknowledged nor failed.
        error: The first failure, or None.
        offset: The offset of the record, once it is acknowledged, if there is only one.
    """

    def __init__(self, batch: Any, record_count: int) -> None:
        self.topic, self.offset = batch.topic_partition.topic, -1
        self.record_count = self.pending_count = record_count
        self.error: Exception | None = None
        first_index = batch.record_count - record_count
        batch.produce_future.add_callback(self._complete_records, first_index, record_count)
        batch._record_futures += [self] * record_count

    @property
    def is_done(self) -> bool:
        """Whether all records are acknowledged, or one has failed and may block the rest."""
        return not self.pending_count or self.error is not None

    def rebind(self, produce_future: Any, index: int) -> None:
        """Follow one record to a new batch. The client splits a batch that is too large."""
        produce_future.add_callback(self._complete_records, index, 1)

    def _complete_records(self, first_index: int, record_count: int, result: Any) -> None:
        base_offset, _, get_error = result
        if get_error is not None:
            self.error = self.error or get_error(first_index)
        self.offset = base_offset + first_index
        self.pending_count -= record_count  # last, because another thread waits for it


def append_records(
    producer: Any, target: TopicPartition, writer: RecordWriter, indices: Offsets
) -> list[Delivery]:
    """Queue the messages of `writer` at `indices` for `target`. Call `wake_sender` afterwards.

    `send` takes about 20 times the CPU time, and refuses a record with neither key nor value.
    """
    accumulator, deliveries = producer._accumulator, []
    config, timestamp = accumulator.config, writer.timestamp_ms
    with accumulator._tp_lock(target):
        batches = accumulator._batches[target]
        needs_batch = not batches or batches[-1].records.is_full()
        while len(indices):
            if needs_batch:
                records = MemoryRecordsBuilder(
                    config["message_version"], config["compression_attrs"], config["batch_size"]
                )
                records._builder._first_timestamp = records._builder._max_timestamp = timestamp
                batches.append(ProducerBatch(target, records))
                accumulator._incomplete.add(batches[-1])
            batch, builder, needs_batch = batches[-1], batches[-1].records._builder, True
            data, count = writer.encode_records(
                indices,
                offset_delta=batch.record_count,
                base_timestamp=builder._first_timestamp,
                max_bytes=config["batch_size"] - builder.size(),
            )
            if count:
                batch.records.skip(count)  # advances `record_count`
                builder._buffer += data
                builder._num_records, builder._last_offset = (
                    batch.record_count,
                    batch.record_count - 1,
                )
                builder._max_timestamp = max(builder._max_timestamp, timestamp)
                deliveries.append(Delivery(batch, count))
                indices = indices[count:]
    return deliveries


def wake_sender(producer: Any) -> None:
    """Tell the sender that records are queued. It would otherwise sleep for up to 30 s."""
    producer._sender.wakeup()


def abort_sender(producer: Any) -> None:
    """Drop the queued records. `close` would try to flush them, even with a zero timeout."""
    producer._sender.force_close()
    producer._sender.join()
