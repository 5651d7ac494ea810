"""Copies a worker's counters and model into its `Status`, and drives the monitors."""

from streamkm.analysis.model_profile import ModelProfile
from streamkm.config import Config
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.pipeline.batch_processor import BatchOutput
from streamkm.server.status import Status
from streamkm.sources.base import Source
from streamkm.storage.base import CommittedSnapshot
from streamkm.timing import Clock, IntervalTimer
from streamkm.worker.coordinator import GroupCoordinator
from streamkm.worker.lag_monitor import LagMonitor
from streamkm.worker.readiness_monitor import ReadinessMonitor
from streamkm.worker.reject_monitor import RejectMonitor

# Seconds between updates. The loop can iterate far more often than anything reads the status.
_GAUGE_INTERVAL, _PROFILE_INTERVAL = 0.1, 1
_SAMPLE_GROWTH = 0.05  # with `samples_by_event_count`, a sample each time the count grows by this


class StatusReporter:
    """Keeps `status` current. The arguments are those of `Worker`.

    Attributes:
        wait_reason: Set while the worker is not ready for a reason that only its loop knows.
    """

    def __init__(
        self,
        config: Config,
        schema: Schema,
        *,
        source: Source,
        coordinator: GroupCoordinator,
        status: Status,
        clock: Clock,
        logs_readiness: bool,
        samples_by_event_count: bool,
    ) -> None:
        self._schema, self._source, self._coordinator = schema, source, coordinator
        self._status, self._clock = status, clock
        self.wait_reason: str | None = None
        self._readiness = ReadinessMonitor(source, coordinator, clock, logs_changes=logs_readiness)
        self._rejects = RejectMonitor(source, clock)
        self._lag = LagMonitor(config.kafka.client, clock)
        self._gauge_timer = IntervalTimer(_GAUGE_INTERVAL, clock)
        self._profile_timer = IntervalTimer(_PROFILE_INTERVAL, clock)
        self._profile_origin: tuple[CommittedSnapshot | None, bool] = None, False
        self._samples_by_event_count, self._next_sample_count = samples_by_event_count, 0

    def record_output(self, output: BatchOutput, seconds: float) -> None:
        """Count a batch that took `seconds` to score, send and learn."""
        self.record_input(output.source_batch)
        self.record_results(output, seconds)

    def record_input(self, source_batch: SourceBatch) -> None:
        """Count a batch's missing values, rejects and filtered events."""
        batch, status = source_batch.batch, self._status
        if batch.missing_counts.any():
            names = (feature.name for feature in self._schema.features)
            status.count_missing(dict(zip(names, batch.missing_counts.tolist(), strict=True)))
        for reject in batch.rejects:
            status.count_reject(reject.reason)
        for reason, count in batch.filtered_counts.items():
            status.count_filtered(reason, count)
        self._rejects.record_batch(source_batch)
        self._lag.record_batch(batch)

    def record_results(self, output: BatchOutput, seconds: float) -> None:
        """Count a batch's scored events, which took `seconds`."""
        source_batch, batch, status = output.source_batch, output.source_batch.batch, self._status
        produced_at = source_batch.produced_at
        status.history.record_event_times(source_batch.times)
        status.count_batch(
            event_count=len(batch),
            outlier_count=output.outlier_count,
            seconds=source_batch.decode_seconds + seconds,
            latency=None if produced_at is None else self._clock.get_wall_time() - produced_at,
        )
        if self._samples_by_event_count and status.event_count > self._next_sample_count:
            self._add_timeline_sample()

    def update_status(self, transport_error: str | None) -> None:
        """Call on every iteration, with the message of the error that is being retried, if any."""
        status = self._status
        status.record_heartbeat()
        if not self._gauge_timer.is_due():
            return
        status.not_ready_reason = self._readiness.check_readiness(transport_error, self.wait_reason)
        status.is_leader = self._coordinator.leader is not None
        status.partition_count = len(self._source.assigned_partitions)
        status.lag = self._source.get_lag()
        if self._profile_timer.is_due() or status.profile is None:
            self._update_profile()
            self._rejects.check_reject_rate()
            self._lag.check_lag(status.lag if status.not_ready_reason is None else 0)

    def close(self) -> None:
        """Publish the final model, and report a high reject rate even in a short input."""
        self._update_profile()
        self._rejects.check_reject_rate(min_reject_count=1)

    def _add_timeline_sample(self) -> None:
        if leader := self._coordinator.leader:
            self._next_sample_count = int(self._status.event_count * (1 + _SAMPLE_GROWTH))
            model = leader.checkpoint.model
            self._status.history.add_model_sample(
                schema=self._schema,
                scorer=model.state.scorer,
                stats=model.compute_stats(),
                time=self._clock.get_wall_time(),
            )

    def _update_profile(self) -> None:
        snapshot, leader = self._coordinator.snapshot, self._coordinator.leader
        status, origin = self._status, (snapshot, leader is not None)
        if snapshot is None or origin == self._profile_origin:
            return
        self._profile_origin = origin
        status.snapshot, status.model_id = snapshot, snapshot.progress.model_id
        records = snapshot.progress.incidents.list_incidents()
        severities = [record.severity for record in records if record.state == "open"]
        status.open_incident_count = len(severities)
        status.critical_incident_count = severities.count("critical")
        if snapshot.progress.is_seeded:
            checkpoint = (leader or snapshot).checkpoint
            status.set_profile(
                ModelProfile.from_model(checkpoint.model, self._schema, checkpoint.segment_names)
            )
        else:
            status.profile = None
