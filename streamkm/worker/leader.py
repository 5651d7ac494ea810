"""The state of the one worker in a group that changes the model."""

import numpy as np

from streamkm.alerting.detector import IncidentDetector
from streamkm.alerting.incidents import IncidentSettings, NoticeContext, TimedNotice
from streamkm.config import Config
from streamkm.features.missing import MissingFeatureDetector
from streamkm.model.notice import Notice
from streamkm.model.summary import SweepSummary
from streamkm.model.sweep_learner import SweepLearner
from streamkm.storage.base import ActivityState, CommittedSnapshot
from streamkm.storage.checkpoint import ModelCheckpoint, PendingNotice
from streamkm.storage.entities.table_info import get_count_key
from streamkm.storage.reports import OffsetRangeSummary, SeedRows
from streamkm.storage.segment_names import check_names
from streamkm.timing import Clock

_QUIET_AFTER_SECONDS = 0.3  # without a summary
_IDLE_AFTER_SECONDS = 3.0  # in the quiet state


class Leader:
    """Applies summaries to the model for one epoch. Changes are provisional until a snapshot.

    Args:
        checkpoint: The model and its offsets.
        epoch: Identifies this worker's leadership claim.
        config: The worker's configuration.
        clock: The time source.
        live: Whether events arrive in real time. If not, no decision depends on the clock, so a
            run is reproducible.

    Attributes:
        has_changes: Whether `checkpoint` has changed since the last snapshot was written.
        has_new_generations: Whether those changes include a cluster's generation.
        sent_notice_ids: The pending notices that have been sent, but may be unacknowledged.
    """

    def __init__(
        self,
        checkpoint: ModelCheckpoint,
        epoch: int,
        config: Config,
        clock: Clock,
        *,
        is_live: bool,
    ) -> None:
        self.checkpoint, self.epoch = checkpoint, epoch
        self.has_changes = self.has_new_generations = True
        self.sent_notice_ids: set[str] = set()
        self._config, self._clock, self._is_live = config, clock, is_live
        self._latest_sequence = 0  # of the last snapshot written
        self._generation_sequence = 0  # of the first snapshot with the current generations
        self._event_time: float | None = None
        self._missing_detector = MissingFeatureDetector(checkpoint.schema)
        incidents, outliers = checkpoint.progress.incidents, config.outliers
        incidents.settings = IncidentSettings(
            incident_events=outliers.incident_events,
            incident_gap=float(outliers.incident_gap),
            alert_score=outliers.alert_score,
        )
        self._detector = IncidentDetector(incidents, checkpoint.schema, clock, is_live=is_live)
        self._seed_rows: dict[int, SeedRows] = {}  # by partition
        self._sweep_learner = SweepLearner()
        self._first_seed_at = self._last_summary_at = clock.get_monotonic_time()
        # Set when the state is detected, so that a stalled loop cannot skip from busy to idle.
        self._quiet_since: float | None = None
        self._initial_event_count = checkpoint.model.event_count

    @property
    def activity_state(self) -> ActivityState:
        """How recently a summary was applied. The store saves the sample when the input pauses."""
        if self._quiet_since is None:
            return "busy"
        quiet_seconds = self._clock.get_monotonic_time() - self._quiet_since
        return "quiet" if quiet_seconds < _IDLE_AFTER_SECONDS else "idle"

    def learn_if_contiguous(self, range_summary: OffsetRangeSummary) -> None:
        """Count and learn a summary, unless that would count an offset twice or skip one."""
        model, progress = self.checkpoint.model, self.checkpoint.progress
        if range_summary.model_id != progress.model_id or not self._is_contiguous(range_summary):
            return
        progress.offsets[range_summary.partition] = range_summary.end
        progress.leader_epochs[range_summary.partition] = range_summary.leader_epoch
        self.has_changes = True
        self._last_summary_at, self._quiet_since = self._clock.get_monotonic_time(), None
        if range_summary.event_count:
            if range_summary.time is not None:
                self._event_time = range_summary.time
            elif self.checkpoint.schema.time_field and range_summary.evidence:
                self._event_time = range_summary.evidence[-1].latest_time
            self._update_incidents(range_summary)
            for summary in range_summary.summaries:
                self.enqueue_notices(model.apply_summary(summary, range_summary.partition))
        missing_counts = np.array(range_summary.missing_counts)
        self.enqueue_notices(
            self._missing_detector.observe_batch(
                range_summary.readable_count, missing_counts, model.event_count
            )
        )

    def apply_sweep(self, summary: SweepSummary) -> None:
        """Learn from a partition's entities, or seed the model. Losing or repeating one is safe."""
        model = self.checkpoint.model
        was_seeded = model.is_seeded
        if summary.time is not None and (self.checkpoint.schema.time_field or not self._is_live):
            self._event_time = summary.time
        if self.checkpoint.schema.learns_from_entities:
            self.enqueue_notices(self._sweep_learner.apply_sweep(model, summary))
        elif summary.sample is not None:
            self.add_seed_rows(SeedRows(summary.partition, summary.sample))
            self.seed_model()
        self.has_changes = True
        self.has_new_generations |= model.is_seeded and not was_seeded
        self._last_summary_at, self._quiet_since = self._clock.get_monotonic_time(), None

    def add_seed_rows(self, seed_rows: SeedRows) -> None:
        """Replace a partition's rows for seeding. They are ignored once the model is seeded."""
        checkpoint = self.checkpoint
        if not checkpoint.model.is_seeded and seed_rows.rows.shape[1] == checkpoint.schema.width:
            if not self._seed_rows:
                self._first_seed_at = self._clock.get_monotonic_time()
            self._seed_rows[seed_rows.partition] = seed_rows

    def seed_model(self) -> None:
        """Seed the model from the rows received so far, if there are any."""
        if self._seed_rows:
            rows = np.concatenate([seed_rows.rows for seed_rows in self._seed_rows.values()])
            self.checkpoint.model.seed_centers(rows)
            self._seed_rows.clear()
            self.has_changes = self.has_new_generations = True

    def run_maintenance(self) -> None:
        """Update `activity_state`, seed the model when that is due, and close old incidents."""
        now = self._clock.get_monotonic_time()
        if self._quiet_since is None and now - self._last_summary_at >= _QUIET_AFTER_SECONDS:
            self._quiet_since = now
        if self._seed_rows:
            row_count = sum(len(seed_rows.rows) for seed_rows in self._seed_rows.values())
            is_overdue = self._is_live and now - self._first_seed_at >= self._config.model.warm_wait
            if is_overdue or row_count >= self.checkpoint.model.warmup_row_count:
                self.seed_model()
        if self._is_live:
            incidents = self.checkpoint.progress.incidents
            pending_size = len(incidents.pending_records)
            position = self.checkpoint.model.event_count
            partitions = self._list_evidence_partitions()
            self._enqueue_incident_notices(self._detector.advance_time(partitions, position))
            self.has_changes |= len(incidents.pending_records) != pending_size

    def finish_input(self) -> None:
        """Refit the model and close all incidents, at the end of a finite input."""
        model, incidents = self.checkpoint.model, self.checkpoint.progress.incidents
        if model.event_count > self._initial_event_count:
            self.enqueue_notices(model.finish_input())
            self.has_changes = True
        self.enqueue_notices(self._missing_detector.finish_input(model.event_count))
        context = self._get_notice_context()
        self._enqueue_incident_notices(incidents.close_all("end_of_input", context))

    def check_segment_names(self) -> None:
        """Drop the names of replaced generations, and report named segments that have moved."""
        checkpoint, model = self.checkpoint, self.checkpoint.model
        if checkpoint.segment_names:
            checkpoint.segment_names, notices = check_names(
                checkpoint.segment_names, model.copy_scorer(), model.compute_stats()
            )
            self.enqueue_notices(notices)

    def enqueue_notices(self, notices: list[Notice]) -> None:
        """Add notices to the outbox, and close the incidents whose outliers have been adopted."""
        notices = [notice for notice in notices if not self._is_baseline_drift(notice)]
        if not notices:
            return
        checkpoint, notice_time = self.checkpoint, self._get_notice_time()
        checkpoint.enqueue_notices(notices, notice_time)
        self.has_changes = True
        kinds = {notice.kind for notice in notices}
        self.has_new_generations |= "reseed" in kinds
        if kinds & {"reseed", "adoption"}:
            incidents, scorer = checkpoint.progress.incidents, checkpoint.model.copy_scorer()
            self._enqueue_incident_notices(
                incidents.close_adopted(scorer, self._get_notice_context())
            )

    def select_unsent_notices(self, snapshot: CommittedSnapshot) -> list[PendingNotice]:
        """Return the unsent notices that are durable, because this leader's `snapshot` has them."""
        outbox = self.checkpoint.progress.outbox
        if not outbox or snapshot.epoch != self.epoch:
            return []
        unsent_ids = {notice.id for notice in outbox} - self.sent_notice_ids
        return [notice for notice in snapshot.progress.outbox if notice.id in unsent_ids]

    def remove_sent_notices(self) -> None:
        """Remove the sent notices from the outbox. They must have been acknowledged."""
        progress = self.checkpoint.progress
        if self.sent_notice_ids:
            progress.outbox = [n for n in progress.outbox if n.id not in self.sent_notice_ids]
            self.sent_notice_ids.clear()
            self.has_changes = True

    def record_snapshot(self, sequence: int) -> None:
        """Record that the current state is being written as the snapshot `sequence`."""
        self._latest_sequence = sequence
        if self.has_new_generations:
            self._generation_sequence = sequence
        self.has_changes = self.has_new_generations = False

    def is_durable(self, snapshot: CommittedSnapshot | None) -> bool:
        """Return whether the store's latest `snapshot` has the current state."""
        if snapshot is None or self.has_changes:
            return False
        return snapshot.sequence >= self._latest_sequence

    def are_generations_durable(self, snapshot: CommittedSnapshot | None) -> bool:
        """Return whether the store's latest `snapshot` has the current generations."""
        if snapshot is None or self.has_new_generations:
            return False
        return snapshot.sequence >= self._generation_sequence

    def _is_contiguous(self, range_summary: OffsetRangeSummary) -> bool:
        # A partition that was added after the model was created starts at offset 0.
        offsets = self.checkpoint.progress.offsets
        return range_summary.start == offsets.get(range_summary.partition, 0)

    def _get_notice_time(self) -> float:
        """Return the latest event time if the summaries have one, otherwise the wall time."""
        if self._event_time is None:
            return self._clock.get_wall_time()
        if self._is_live and self.activity_state == "idle":  # time advances on an idle pipe too
            return self._event_time + self._clock.get_monotonic_time() - self._last_summary_at
        return self._event_time

    def _is_baseline_drift(self, notice: Notice) -> bool:
        """Return whether the model reports drift of a feature whose baseline does that instead.

        To the model, a weekend or an outage looks like drift too.
        """
        features = self.checkpoint.schema.features
        names = {feature.name for feature in features if feature.options.baseline}
        return notice.kind in ("drift", "drift_end") and bool(
            names.intersection(notice.features or names)
        )

    def _get_notice_context(self) -> NoticeContext:
        return NoticeContext(self.checkpoint.model.event_count, self._clock.get_wall_time())

    def _list_evidence_partitions(self) -> list[int]:
        """Return the keys in `Progress.offsets` whose summaries have events."""
        progress = self.checkpoint.progress
        if progress.entity_table:
            return list(map(get_count_key, range(progress.entity_table.partition_count)))
        return list(progress.offsets)

    def _update_incidents(self, range_summary: OffsetRangeSummary) -> None:
        position = self.checkpoint.model.event_count + range_summary.event_count
        for evidence in range_summary.evidence:
            notices = self._detector.add_evidence(
                range_summary.partition, evidence, self._list_evidence_partitions(), position
            )
            self._enqueue_incident_notices(notices)

    def _enqueue_incident_notices(self, notices: list[TimedNotice]) -> None:
        self.checkpoint.enqueue_timed_notices(notices)
        self.has_changes |= bool(notices)
