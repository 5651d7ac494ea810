"""Reads and decodes the input topic."""

import logging
import time
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Protocol

import numpy as np

from streamkm.config import Config
from streamkm.features.batch import Batch, Reject
from streamkm.features.source_batch import SourceBatch
from streamkm.formats.decoder import Decoder
from streamkm.kafka.base import MessageBatch, Transport
from streamkm.pipeline.splitter import split_at_messages
from streamkm.storage.topics import get_input_identity
from streamkm.timing import Clock

log = logging.getLogger(__name__)

_POLL_TIMEOUT = 0.05  # seconds; it bounds the delay of checkpoints and of a stop request
# A poll with less than this share of batch.max_events delays the next by batch.max_wait. Above it,
# waiting would cost more latency than it saves work.
_MIN_BATCH_SHARE = 1 / 32


class ConsumerCounters(Protocol):
    """The metrics that a `TopicSource` increments."""

    rebalance_count: int
    lost_offset_count: int


def decode_messages(decoder: Decoder, messages: MessageBatch, max_rows: int) -> Iterator[Batch]:
    """Decode messages, with a reject for each unreadable record batch."""
    for batch in decoder.decode_batches(messages.values, max_rows, messages.headers, messages.keys):
        if rejects := [
            Reject(index, None, unreadable.reason, unreadable.describe(), b"")
            for index, unreadable in messages.unreadable.items()
            if index in batch.message_range
        ]:
            batch.rejects = sorted(batch.rejects + rejects, key=lambda reject: reject.message_index)
        yield batch


def concatenate_messages(batches: list[MessageBatch]) -> MessageBatch:
    """Return the messages of `batches` as one batch, which has the first one's partition."""
    if len(batches) == 1:
        return batches[0]
    joined = MessageBatch(batches[0].partition, [], [], [], [])
    for batch in batches:
        joined.unreadable |= {len(joined.values) + i: item for i, item in batch.unreadable.items()}
        joined.offsets += batch.offsets
        joined.keys += batch.keys
        joined.values += batch.values
        joined.timestamps += batch.timestamps
    if batches[0].headers is not None:
        joined.headers = [headers for batch in batches for headers in batch.headers or ()]
    return joined


class TopicSource:
    """The `Source` protocol for a Kafka topic, and its consumer's `RebalanceListener`.

    The listener methods only record the change. The loop acts on it in its next iteration.

    Args:
        config: The worker's configuration.
        decoder: Decodes the messages.
        transport: Creates the consumer.
        counters: Counts rebalances and lost offsets.
        clock: The time source.
    """

    uses_event_time = is_finished = False
    has_event_times = is_live = True

    def __init__(
        self,
        config: Config,
        decoder: Decoder,
        transport: Transport,
        counters: ConsumerCounters,
        clock: Clock,
    ) -> None:
        self.name = config.kafka.topic
        self.identity = get_input_identity(config)
        self.assigned_partitions: set[int] = set()
        self.partitions_to_seek: set[int] = set()
        self.is_joined = False
        self._config, self._decoder, self._transport = config, decoder, transport
        self._counters, self._clock = counters, clock
        self._is_paused = False
        self._next_poll_time = 0.0
        self._end_offsets: dict[int, int] = {}  # after the last polled message, by partition
        self._consumer = transport.create_consumer(self)
        self._consumer.include_headers = decoder.needs_headers
        self.topic_id = self._consumer.topic_id

    def on_partitions_assigned(self, partitions: list[int]) -> None:
        self.assigned_partitions, self.partitions_to_seek = set(partitions), set(partitions)
        self.is_joined = True
        self._counters.rebalance_count += 1

    def on_partitions_revoked(self, partitions: list[int]) -> None:
        self.assigned_partitions, self.partitions_to_seek, self.is_joined = set(), set(), False

    def on_partitions_lost(self, partitions: list[int]) -> None:
        log.warning("The group has reassigned this worker's partitions. Rejoining the group.")
        self.on_partitions_revoked(partitions)

    def on_offsets_deleted(self, partition: int, start: int, end: int) -> None:
        self._counters.lost_offset_count += end - start
        log.error(
            "Retention deleted %s/%d from offset %d to %d before it was read. Those events are "
            "lost. Increase the topic's retention, or add workers.",
            self.name,
            partition,
            start,
            end - 1,
        )

    def poll_batches(self) -> Iterator[SourceBatch]:
        batch_config, clock = self._config.batch, self._clock
        # Without lag, events accumulate first, because a batch costs little more than one event.
        if (delay := self._next_poll_time - clock.get_monotonic_time()) > 0 and not self.get_lag():
            clock.sleep(min(delay, _POLL_TIMEOUT))
            if delay > _POLL_TIMEOUT:
                return
        polled = self._consumer.poll(batch_config.max_events, _POLL_TIMEOUT)
        event_count, next_poll_time = 0, clock.get_monotonic_time() + batch_config.max_wait
        self._end_offsets |= {messages.partition: messages.offsets[-1] + 1 for messages in polled}
        batches = polled or self._build_gap_tombstones()
        is_joint = self._decoder.has_fixed_cost and batches
        for group in [batches] if is_joint else ([messages] for messages in batches):
            for source_batch in self._decode_batches(group):
                event_count += len(source_batch.batch)
                yield source_batch
        if polled and event_count < batch_config.max_events * _MIN_BATCH_SHARE:
            self._next_poll_time = next_poll_time

    def _build_gap_tombstones(self) -> list[MessageBatch]:
        """Return a tombstone for each gap at a partition's end, such as a transaction marker.

        A snapshot offset before such a gap would show as permanent lag, and as lost events once
        retention deleted the gap.
        """
        tombstones = []
        for partition in self.assigned_partitions - self.partitions_to_seek:
            if (position := self._consumer.get_position(partition)) > self._end_offsets[partition]:
                self._end_offsets[partition] = position
                tombstones.append(MessageBatch(partition, [position - 1], [None], [None], [-1]))
        return tombstones

    def _decode_batches(self, group: list[MessageBatch]) -> Iterator[SourceBatch]:
        """Decode the messages of several partitions together, and split them by partition."""
        start_time, messages = time.perf_counter(), concatenate_messages(group)
        ends = list(accumulate(len(part.offsets) for part in group))
        offsets = np.fromiter(messages.offsets, np.int64, ends[-1])
        timestamps = np.fromiter(messages.timestamps, np.int64, ends[-1]) / 1000
        timestamps[timestamps < 0] = self._clock.get_wall_time()
        for batch in decode_messages(self._decoder, messages, self._config.batch.max_events):
            joint_batch = SourceBatch(
                partition=messages.partition,
                batch=batch,
                end_offset=messages.offsets[batch.message_range[-1]] + 1,
                times=batch.get_event_times(timestamps),
                message_offsets=offsets,
                keys=messages.keys,
                decode_seconds=time.perf_counter() - start_time,
            )
            boundaries = [end for end in ends if end in batch.message_range]
            for part in split_at_messages(joint_batch, self._decoder.schema, boundaries):
                first_index = part.batch.message_range.start
                part.partition = group[bisect_right(ends, first_index)].partition
                part.produced_at = float(timestamps[first_index])
                part.leader_epoch = self._consumer.get_leader_epoch(part.partition)
                yield part
            start_time = time.perf_counter()

    def describe_location(self, source_batch: SourceBatch, reject: Reject) -> str:
        row = "" if reject.row_index is None else f" row {reject.row_index}"
        offset = source_batch.get_offsets(reject.message_index)
        return f"{self.name}/{source_batch.partition}@{offset}{row}"

    def seek(self, partition: int, offset: int, leader_epoch: int = -1) -> None:
        self._consumer.seek(partition, offset, leader_epoch)
        self._end_offsets[partition] = offset
        self.partitions_to_seek.discard(partition)
        if self._is_paused:
            self._consumer.pause([partition])

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            (self._consumer.pause if is_paused else self._consumer.resume)(self.assigned_partitions)
            self._is_paused = is_paused

    def get_start_offsets(self) -> dict[int, int]:
        range_index = 1 if self._config.kafka.start == "latest" else 0
        partitions = range(self._transport.fetch_partition_count(self.name))
        return {
            partition: self._consumer.fetch_offset_range(partition)[range_index]
            for partition in partitions
        }

    def commit_offsets(self, offsets: Mapping[int, int]) -> None:
        if offsets:
            self._consumer.commit(offsets)

    def get_lag(self) -> int:
        return sum(self._consumer.get_lag().values())

    def get_problem(self) -> str | None:
        return self._consumer.get_connection_error()

    def close(self) -> None:
        self._consumer.close()
