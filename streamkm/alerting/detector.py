"""Passes the evidence of all partitions to the incident tracker, in event-time order."""

import math
from collections.abc import Collection

import numpy as np

from streamkm.alerting.evidence import Evidence, Records, get_record_dtype, thin_records
from streamkm.alerting.incidents import IncidentTracker, NoticeContext, TimedNotice
from streamkm.alerting.watermark import Watermark
from streamkm.features.schema import Schema
from streamkm.timing import Clock
lazy from streamkm.alerting.cusum import select_incident_records

_UNTIMED_TIMEOUT_EVENTS = 10_000  # closes an incident in a file without times
# Evidence this close to the slowest partition or to the present does not wait for other partitions.
_MAX_DISORDER_SECONDS = 30.0
_MAX_STEP_SECONDS = 1.0  # longer than an iteration of an idle worker
_MAX_PENDING_BYTES = 1 << 18  # in the snapshot; beyond it, the oldest evidence stops waiting


class IncidentDetector:
    """The leader's side of incident detection. Its durable state is all in `tracker`.

    Args:
        tracker: The snapshot's incidents.
        schema: The features.
        clock: The time source.
        is_live: Whether events arrive in real time. If not, no decision depends on `clock`.
    """

    def __init__(
        self, tracker: IncidentTracker, schema: Schema, clock: Clock, *, is_live: bool
    ) -> None:
        self._tracker, self._schema, self._clock, self._is_live = tracker, schema, clock, is_live
        self._dtype = get_record_dtype(schema.width)
        initial_time = -math.inf if tracker.time is None else tracker.time
        if is_live and tracker.wall_time is not None:
            initial_time += clock.get_wall_time() - tracker.wall_time
        self._running_time, self._updated_at = 0.0, clock.get_monotonic_time()
        self._watermark = Watermark(initial_time, self._running_time)

    def add_evidence(
        self, partition: int, evidence: Evidence, partitions: Collection[int], position: int
    ) -> list[TimedNotice]:
        """Add the next evidence of `partition`, and return the notices.

        Args:
            partition: One of `partitions`.
            evidence: It is not changed.
            partitions: Those that can report evidence.
            position: The model's event count, including these events.
        """
        tracker, records = self._tracker, evidence.records
        start_count = tracker.event_count
        tracker.event_count += evidence.event_count
        time = evidence.latest_time
        if time is not None or self._is_live or not start_count:
            tracker.has_times = time is not None or self._is_live
        if not tracker.has_times:
            time = tracker.event_count
        elif time is None:
            time = self._clock.get_wall_time() if self._is_live else tracker.time or 0.0
        tracker.time = time
        if tracker.first_time is None:
            tracker.first_time = time
        tracker.wall_time = self._clock.get_wall_time() if self._is_live else None
        self._watermark.record_time(partition, time, self._update_running_time())

        quiet_count = tracker.quiet_counts.get(partition, 0)
        if records is None or records.dtype != self._dtype:
            tracker.quiet_counts[partition] = quiet_count + evidence.event_count
            return self.advance_time(partitions, position)
        tracker.quiet_counts[partition] = evidence.event_count - int(records["position"][-1])
        records = records.copy()
        if tracker.has_times:
            records["time"][np.isnan(records["time"])] = time
        else:
            records["time"] = start_count + records["position"]
            records["timeout"] = _UNTIMED_TIMEOUT_EVENTS
        records["position"] = np.diff(records["position"], prepend=-quiet_count)
        return self.advance_time(partitions, position, records)

    def advance_time(
        self, partitions: Collection[int], position: int, records: Records | None = None
    ) -> list[TimedNotice]:
        """Process the evidence that all `partitions` have passed, and close expired incidents."""
        tracker, now = self._tracker, self._update_running_time()
        if records is None and not (tracker.pending_records or tracker.open_incidents):
            return []
        earliest, latest = self._watermark.compute_range(partitions, now)
        if tracker.pending_records or (records is not None and len(partitions) > 1):
            records = self._reorder_records(records, earliest)
        context, notices = NoticeContext(position, self._clock.get_wall_time()), []
        if records is not None and len(records):
            if not self._schema.baseline_columns:
                threshold = tracker.settings.incident_events
                records = select_incident_records(tracker.cusum_state, records, threshold)
            if len(records):
                notices = tracker.add_records(records, self._schema, context)
        if earliest == -math.inf:  # a partition has not reported yet
            return notices
        return notices + tracker.close_expired(earliest, latest, context)

    def _reorder_records(self, records: Records | None, earliest: float) -> Records:
        """Add `records` to the pending ones, and remove and return those that are due."""
        pending = np.frombuffer(self._tracker.pending_records, self._dtype)
        if records is not None:
            pending = np.concatenate([pending, records])
            pending = pending[np.argsort(pending["time"], kind="stable")]
            if self._schema.baseline_columns:
                pending = thin_records(pending, _MAX_PENDING_BYTES // 2)
        is_present = abs(pending["time"] - self._clock.get_wall_time()) <= _MAX_DISORDER_SECONDS
        is_due = is_present | (pending["time"] <= earliest + _MAX_DISORDER_SECONDS)
        is_due[: max(len(pending) - _MAX_PENDING_BYTES // pending.itemsize, 0)] = True
        if records is not None or is_due.any():
            self._tracker.pending_records = pending[~is_due].tobytes()
        return pending[is_due]  # type: ignore[no-any-return]

    def _update_running_time(self) -> float:
        """Return the seconds of live input so far. A stall of this process is no idle input."""
        now = self._clock.get_monotonic_time()
        self._running_time += min(now - self._updated_at, _MAX_STEP_SECONDS) * self._is_live
        self._updated_at = now
        return self._running_time
