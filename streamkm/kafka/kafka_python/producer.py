"""The producer for kafka-python."""

import random
import time
from collections import deque
from contextlib import suppress

import numpy as np
from kafka import KafkaProducer, TopicPartition
from kafka.errors import BrokerResponseError, KafkaError

from streamkm.kafka.base import Headers
from streamkm.kafka.buffered_producer import BytesColumn, DeliveryFailure
from streamkm.kafka.connection_settings import (
    MESSAGE_OVERHEAD_BYTES,
    ConnectionSettings,
    close_with_timeout,
)
from streamkm.kafka.kafka_python import workarounds
from streamkm.kafka.kafka_python.connection import Connection
from streamkm.kafka.kafka_python.record_writer import RecordWriter


class Producer:
    """An implementation of `buffered_producer.ClientProducer`, which connects with `settings`."""

    message_overhead_bytes = 100

    def __init__(self, settings: ConnectionSettings) -> None:
        config = settings.config
        self.failure: DeliveryFailure | None = None
        self._settings = settings
        self._connection = Connection(settings)
        self._deliveries: deque[workarounds.Delivery] = deque()  # unacknowledged, oldest first
        self._queued_count = 0  # the records of `_deliveries`
        self._receipts: dict[workarounds.Delivery, list[int]] = {}  # each receives an offset
        self._client = self._connection.create_client(
            KafkaProducer,
            {
                "enable_idempotence": True,
                "acks": "all",
                "compression_type": None if config.compression == "none" else config.compression,
                "linger_ms": 8,  # a request takes more CPU time than scoring a batch
                "batch_size": min(1 << 20, config.max_message_bytes),
                "max_request_size": config.max_message_bytes + MESSAGE_OVERHEAD_BYTES,
                "max_block_ms": config.request_timeout.milliseconds,
                "delivery_timeout_ms": config.delivery_timeout.milliseconds,
            },
        )

    def enqueue_messages(
        self,
        topic: str,
        keys: BytesColumn,
        values: BytesColumn,
        headers: Headers,
        partition: int | None,
        timestamp_ms: int | None = None,
    ) -> None:
        """Queue one message for each key and value. A `partition` of None partitions by key."""
        with self._connection.translate_errors():
            partition_count = len(self._client.partitions_for(topic))
            if partition is not None and partition >= partition_count:
                raise self._settings.make_error(f"{topic} has no partition {partition}")
            writer = RecordWriter(keys, values, headers, timestamp_ms or int(time.time() * 1000))
            groups = (
                writer.group_by_partition(partition_count, random.randrange(partition_count))
                if partition is None
                else [(partition, np.arange(len(values)))]
            )
            for target, indices in groups:
                self._deliveries += workarounds.append_records(
                    self._client, TopicPartition(topic, target), writer, indices
                )
            self._queued_count += len(values)
            workarounds.wake_sender(self._client)

    def enqueue_with_receipt(
        self, topic: str, partition: int, key: bytes, value: bytes
    ) -> list[int]:
        """Queue one message, and return a list that receives its offset on acknowledgement."""
        self.enqueue_messages(topic, [key], [value], (), partition)
        return self._receipts.setdefault(self._deliveries[-1], [])

    def wait_for_delivery(self, timeout: float) -> int:
        """Wait up to `timeout` for the queue to empty. Return the number of messages left."""
        deliveries = self._deliveries
        if deliveries and timeout > 0:
            with suppress(KafkaError):
                self._client.flush(timeout)  # this also ends the linger time
        while deliveries and deliveries[0].is_done:
            delivery = deliveries.popleft()
            topic, receipt = delivery.topic, self._receipts.pop(delivery, [])
            self._queued_count -= delivery.record_count
            if (error := delivery.error) is None:
                receipt.append(delivery.offset)
            else:
                is_refusal = isinstance(error, BrokerResponseError) and not error.retriable
                self.failure = self.failure or DeliveryFailure(
                    f"{topic}: {error}", refused_topic=topic if is_refusal else None
                )
        return self._queued_count

    def close(self) -> None:
        """Discard the queued messages and close the client."""

        def close_client() -> None:
            workarounds.abort_sender(self._client)
            with suppress(KafkaError):
                self._client.close(timeout=0)

        close_with_timeout(close_client)
