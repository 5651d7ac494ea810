"""Merges an entity partition's events from several input partitions in event-time order.

A baseline needs its series in time order. Unkeyed input spreads a series over all input partitions,
and in a backlog those are read days of event time apart.

Held events are not part of a commit: its offset precedes them, so the next owner reads them again.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from streamkm.alerting.evidence_builder import estimate_latest_time
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.pipeline.splitter import split_at_messages
from streamkm.storage.entities.event_blocks import EventBlock

MAX_HELD_BYTES = 64 << 20  # for one entity partition
# Below `MAX_UNCOMMITTED_SECONDS`, after which stage 1 stops reading the awaited partition too.
MAX_HELD_SECONDS = 45.0
_EVENT_OVERHEAD_BYTES = 64  # the time, the position and a typical id


@dataclass
class _HeldBatch:
    source_batch: SourceBatch
    repartition_offset: int  # at or before its first block
    received_at: float


class TimeMerger:
    """Holds events until every input partition has passed their time, or has no lag.

    Args:
        schema: The features.
        max_bytes: Beyond about this size, the events that were received first stop waiting.
    """

    def __init__(self, schema: Schema, max_bytes: int) -> None:
        self._schema = schema
        self._max_event_count = max_bytes // (8 * schema.width + _EVENT_OVERHEAD_BYTES)
        self._queues: dict[int, deque[_HeldBatch]] = defaultdict(deque)  # by input partition
        self._complete_times: dict[int, float] = {}  # no earlier event is still to come
        self._times_at_last_report: dict[int, float] = {}  # values of `_max_time`
        self._max_time = -math.inf  # of the held events

    @property
    def first_offset(self) -> int | None:
        """The repartition offset from which the held events can be read again, if there are any."""
        return min((q[0].repartition_offset for q in self._queues.values() if q), default=None)

    def observe_block(self, block: EventBlock) -> None:
        """Update the progress of the input partition of the next `block`."""
        source = block.source_partition
        if block.progress_time == math.inf:
            # The report can be older than the blocks just before it, but not than its predecessor.
            self._complete_times[source] = self._times_at_last_report.get(source, -math.inf)
            self._times_at_last_report[source] = self._max_time
        elif block.progress_time is not None:
            self._complete_times[source] = block.progress_time
        elif (time := estimate_latest_time(times := np.frombuffer(block.times))) is not None:
            self._complete_times[source] = time
            self._max_time = max(self._max_time, float(np.nanmax(times)))

    def add_batches(self, batches: Sequence[SourceBatch], offset: int, now: float) -> None:
        """Hold `batches`, which were read from the repartition `offset` at the time `now`."""
        for source_batch in batches:
            self._queues[source_batch.partition].append(_HeldBatch(source_batch, offset, now))

    def take_due_batches(self, source_partitions: Collection[int], now: float) -> list[SourceBatch]:
        """Remove and return the messages that start before all `source_partitions`' progress."""
        if len(source_partitions) <= 1:
            return self.take_batches(math.inf)
        max_time = min(self._complete_times.get(p, -math.inf) for p in source_partitions)
        held_batches = [held for queue in self._queues.values() for held in queue]
        event_count = 0
        for held in sorted(held_batches, key=lambda held: -held.repartition_offset):
            event_count += len(held.source_batch.batch)
            if event_count > self._max_event_count or now - held.received_at > MAX_HELD_SECONDS:
                max_time = float(_get_message_times(held.source_batch).max(initial=max_time))
        return self.take_batches(max_time)

    def take_batches(self, max_time: float) -> list[SourceBatch]:
        """Remove and return the messages up to `max_time`, each input partition's in order."""
        batches = []
        for queue in self._queues.values():
            while queue:
                source_batch = queue[0].source_batch
                # A count instead of a search, so that one wrong time moves the cut by one message.
                event_count = np.count_nonzero(_get_message_times(source_batch) <= max_time)
                if event_count == len(source_batch.batch):
                    batches.append(queue.popleft().source_batch)
                    continue
                message_indices = source_batch.batch.message_indices
                if (boundary := int(message_indices[event_count])) > message_indices[0]:
                    first, queue[0].source_batch = split_at_messages(
                        source_batch, self._schema, [boundary]
                    )
                    batches.append(first)
                break
        if self.first_offset is None:
            self._max_time = -math.inf
        return batches


def _get_message_times(source_batch: SourceBatch) -> np.ndarray:
    """Return (n,) the time of the first event in each event's message. A message is never split."""
    assert source_batch.times is not None
    message_indices = source_batch.batch.message_indices
    return source_batch.times[message_indices.searchsorted(message_indices)]
