"""Tells each entity partition how far in event time every input partition has been read.

An entity partition's clock follows its fastest input partition. If entities expired by that clock,
one whose recent events still wait in a slower partition would lose its aggregates.
"""

import math
from collections.abc import Collection

from streamkm.features.source_batch import SourceBatch
from streamkm.kafka.base import Reader
from streamkm.timing import Clock, IntervalTimer

_REPORT_INTERVAL = 1.0  # seconds; it delays an expiry by as much


class ProgressReporter:
    """Stage 1's side: measures the progress of the input partitions that a worker reads.

    Args:
        input_reader: Requests the end offsets of the input.
        clock: The time source.
    """

    def __init__(self, input_reader: Reader, clock: Clock) -> None:
        self._reader, self._timer = input_reader, IntervalTimer(_REPORT_INTERVAL, clock)
        self._batch_times: dict[int, float] = {}  # since the last report, by input partition

    def record_batch(self, source_batch: SourceBatch) -> None:
        """Record a batch whose blocks have been sent."""
        if source_batch.times is not None and len(source_batch.times):
            # The earliest time, so that a wrong date cannot advance it.
            self._batch_times[source_batch.partition] = float(source_batch.times.min())

    def take_due_times(self, next_offsets: dict[int, int]) -> dict[int, float]:
        """Return the event time to report for each input partition, if a report is due.

        Args:
            next_offsets: For each input partition, the offset after the blocks that were sent.

        Returns:
            The times of the partitions that have advanced. It is infinite for one without lag.
        """
        if not self._timer.is_due():
            return {}
        batch_times, self._batch_times, times = self._batch_times, {}, {}
        for partition, offset in next_offsets.items():
            if partition in batch_times:
                times[partition] = batch_times[partition]
            elif offset >= self._reader.fetch_offset_range(partition)[1]:
                times[partition] = math.inf
        return times


class SourceProgress:
    """Stage 2's side: the event time up to which one entity partition has each input's events."""

    def __init__(self) -> None:
        self._times: dict[int, float] = {}
        self._reported_times: dict[int, float] = {}  # behind events that are still queued

    def add_report(self, source_partition: int, time: float) -> None:
        """Record a time from `ProgressReporter`, all of whose earlier events have been queued."""
        self._reported_times[source_partition] = time

    def apply_reports(self, accepted_time: float) -> None:
        """Apply the reports, once no event is queued. `accepted_time` is the partition's."""
        for source, time in self._reported_times.items():
            self._times[source] = max(self._times.get(source, -math.inf), min(time, accepted_time))
        self._reported_times = {}

    def get_complete_time(self, source_partitions: Collection[int]) -> float:
        """Return the time up to which the events of all `source_partitions` are aggregated."""
        if len(source_partitions) <= 1:
            return math.inf
        return min(self._times.get(source, -math.inf) for source in source_partitions)
