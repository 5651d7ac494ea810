"""Tracks how far a group has read in event time, as its leader sees it."""

import math
from collections.abc import Collection
from typing import NamedTuple

IDLE_TIMEOUT = 10.0  # seconds without a summary, after which nothing waits for a partition


class TimeRange(NamedTuple):
    """The event times of the slowest active partition and of the fastest one."""

    earliest: float
    latest: float


class Watermark:
    """The event time of each partition. On live input it advances with the clock between events.

    Args:
        initial_time: The event time that an earlier leader had reached.
        now: The monotonic time. Every method takes it, and it is constant unless the input is live.
    """

    def __init__(self, initial_time: float, now: float) -> None:
        self._initial_time, self._times = initial_time, dict[int, tuple[float, float]]()
        self._last_summary_at = self._busy_since = now

    def record_time(self, partition: int, event_time: float, now: float) -> None:
        """Record that `partition` has reached `event_time`."""
        if now - self._last_summary_at > IDLE_TIMEOUT:
            self._busy_since = now  # after a pause, every partition has time to report again
        self._times[partition], self._last_summary_at = (event_time, now), now

    def compute_range(self, partitions: Collection[int], now: float) -> TimeRange:
        """Return the range of the group's `partitions`. One that has not reported is at -inf."""
        times = [time + now - reported_at for time, reported_at in self._times.values()]
        latest = earliest = max(times, default=self._initial_time + now - self._busy_since)
        for partition in partitions:
            time, reported_at = self._times.get(partition, (-math.inf, self._busy_since))
            if now - max(reported_at, self._busy_since) <= IDLE_TIMEOUT:
                earliest = min(earliest, time + now - reported_at)
        return TimeRange(earliest, latest)
