"""The consumer for kafka-python."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from operator import itemgetter
from typing import Any

from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition, errors
from kafka.coordinator.assignors.range import RangePartitionAssignor
from kafka.protocol.metadata import MetadataRequest

from streamkm.kafka.base import MessageBatch, UnreadableBatch
from streamkm.kafka.base_consumer import BaseConsumer
from streamkm.kafka.connection_settings import CLOSE_TIMEOUT, close_with_timeout
from streamkm.kafka.kafka_python import embedded, workarounds
from streamkm.kafka.kafka_python.connection import Connection
from streamkm.kafka.kafka_python.record_reader import parse_headers

_METADATA_POLL_SECONDS = 0.02


class Consumer(BaseConsumer):
    """A `BaseConsumer` on kafka-python."""

    def _create_client(self) -> None:
        settings, config, listener = self._settings, self._settings.config, self._listener
        self._connection = Connection(settings)
        self._join_future: Any = None
        self._commit_future: Any = None
        self._client = self._connection.create_client(
            KafkaConsumer,
            {
                "group_id": None if listener is None else config.group,
                "partition_assignment_strategy": (
                    embedded.DelayedRangeAssignor
                    if settings.is_embedded
                    else RangePartitionAssignor,
                ),
                "session_timeout_ms": config.session_timeout.milliseconds,
                "heartbeat_interval_ms": settings.heartbeat_ms,
                "max_poll_interval_ms": config.max_poll_interval.milliseconds,
                "enable_auto_commit": False,
                "auto_offset_reset": "none",
                "isolation_level": "read_committed",
                "check_crcs": settings.check_crcs,
                "fetch_max_wait_ms": settings.fetch_wait_ms,
                "fetch_max_bytes": config.fetch_bytes,
                "max_partition_fetch_bytes": config.fetch_bytes // 2,
                "receive_message_max_bytes": settings.max_batch_bytes,
            },
        )
        self._stable_offsets: dict[int, int] = {}
        workarounds.break_timeout_cycles(self._connection.manager)
        workarounds.replace_record_parser(
            self._client,
            max_batch_bytes=settings.max_batch_bytes,
            stable_offsets=self._stable_offsets,
        )
        if listener is not None:
            self._client.subscribe([self._topic])
            self._coordinator = workarounds.take_over_joining(self._client)

    def fetch_offset_range(self, partition: int) -> tuple[int, int]:
        """Request the log's start offset and its exclusive end offset from the broker."""
        topic_partition = self._to_topic_partition(partition)
        with self._connection.translate_errors():
            start_offset = self._client.beginning_offsets([topic_partition])[topic_partition]
            return start_offset, self._client.end_offsets([topic_partition])[topic_partition]

    def _commit_async(self, offsets: Mapping[int, int]) -> None:
        positions = {
            self._to_topic_partition(partition): OffsetAndMetadata(offset, "", -1)
            for partition, offset in offsets.items()
        }
        try:
            self._commit_future = self._client.commit_async(positions)
            self._commit_future.add_errback(self._log_commit_failure)
        except errors.KafkaError as error:
            self._log_commit_failure(error)

    def get_connection_error(self) -> str | None:
        """Return a message that says why no broker is usable, or None if one is."""
        cause = self._connection.failure_cause
        return self._settings.format_error(cause) if self._connection.is_down else None

    def close(self) -> None:
        """Wait briefly for the last commit, leave the group and close the client."""

        def close_client() -> None:
            with suppress(errors.KafkaError):
                self._wait_for_future(self._commit_future, CLOSE_TIMEOUT / 4)
                self._client.close(autocommit=False, timeout_ms=CLOSE_TIMEOUT / 2 * 1000)

        close_with_timeout(close_client)

    def _fetch_messages(self, max_messages: int, timeout: float) -> list[MessageBatch]:
        with self._connection.translate_errors():
            if self._listener is not None and self._advance_rebalance(timeout):
                return []
            try:
                fetched = self._client.poll(timeout * 1000, max_messages)
            except errors.OffsetOutOfRangeError as error:
                self._out_of_range_partitions.update(
                    topic_partition.partition for topic_partition in error.args[0]
                )
                return []
            except errors.LogTruncationError as error:
                raise self._make_truncation_error(min(error.divergent_offsets).partition) from None
            except errors.RetriableError:
                return []
        for partition in self._positions:
            position = workarounds.get_position(self._client, self._to_topic_partition(partition))
            self._positions[partition], self._leader_epochs[partition] = position
        return [self._build_batch(key.partition, records) for key, records in fetched.items()]

    def _build_batch(self, partition: int, records: list[Any]) -> MessageBatch:
        unreadable = {}
        if UnreadableBatch in map(type, records):
            unreadable = {
                index: item
                for index, item in enumerate(records)
                if isinstance(item, UnreadableBatch)
            }
            for index, batch in unreadable.items():
                records[index] = batch.last_offset, None, None, -1, None
        offsets, keys, values, timestamps = (list(map(itemgetter(i), records)) for i in range(4))
        headers = None
        if self.include_headers:  # messages often have equal headers, which are parsed once
            headers = list(map(cache(parse_headers), map(itemgetter(4), records)))
        return MessageBatch(
            partition=partition,
            offsets=offsets,
            keys=keys,
            values=values,
            timestamps=timestamps,
            headers=headers,  # type: ignore[arg-type]
            unreadable=unreadable,
        )

    def _request_topic_id(self) -> Future[str | None]:
        request = MetadataRequest(
            topics=[MetadataRequest.MetadataRequestTopic(name=self._topic)],
            allow_auto_topic_creation=False,
        )
        manager, future = self._connection.manager, Future[str | None]()

        async def fetch_topic_id() -> None:
            try:
                topic_id = (await manager.send(request)).topics[0].topic_id
            except errors.KafkaError as error:
                future.set_exception(error)
            else:
                future.set_result(topic_id.hex if topic_id and topic_id.int else None)

        manager.call_soon(fetch_topic_id)
        return future

    def _advance_rebalance(self, timeout: float) -> bool:
        """Start or continue a join, which runs on the I/O thread. Return False if none is due."""
        coordinator, manager = self._coordinator, self._connection.manager
        if self._join_future is None:
            if self._assigned_partitions is not None and not coordinator.need_rejoin():
                return False
            self._notify_released(is_lost=coordinator.generation_if_stable() is None)
            if not manager.cluster.partitions_for_topic(self._topic):
                manager.cluster.request_update()  # or the group leader would assign nothing
                time.sleep(min(timeout, _METADATA_POLL_SECONDS))
                return True
            coordinator.request_rejoin()
            self._join_future = manager.call_soon(coordinator.ensure_active_group_async)
        if self._wait_for_future(self._join_future, timeout):
            join_future, self._join_future = self._join_future, None
            is_late_sync = isinstance(join_future.exception, embedded.LATE_SYNC_ERROR)
            if is_late_sync and self._settings.is_embedded:
                return True
            if join_future.failed():
                raise self._settings.make_error(join_future.exception)
            assignment = self._client.assignment()
            self._client.pause(*assignment)
            for topic_partition in assignment:  # avoids a request for the committed offset
                self._client.seek(topic_partition, 0)
            self._notify_assigned(topic_partition.partition for topic_partition in assignment)
        return True

    def _wait_for_future(self, future: Any, timeout: float) -> bool:
        if future is not None and not future.is_done and timeout > 0:
            manager = self._connection.manager
            with suppress(errors.KafkaError):
                manager.run(manager.wait_for, future, timeout * 1000)
        return future is None or future.is_done

    def _start_partition(self, partition: int, offset: int) -> None:
        if self._listener is None and partition not in self._positions:
            self._client.assign(
                [self._to_topic_partition(p) for p in (*self._positions, partition)]
            )
        leader_epoch = self._leader_epochs[partition]
        workarounds.seek_with_epoch(
            self._client, self._to_topic_partition(partition), offset, leader_epoch
        )
        self._client.resume(self._to_topic_partition(partition))

    def _stop_partition(self, partition: int) -> None:
        self._client.pause(self._to_topic_partition(partition))

    def _get_last_stable_offset(self, partition: int) -> int:
        return self._stable_offsets.get(partition, 0)

    def _to_topic_partition(self, partition: int) -> Any:
        return TopicPartition(self._topic, partition)
