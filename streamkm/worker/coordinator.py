"""A worker's role in its group: it follows the snapshots, and leads if it owns partition 0.

All I/O goes through the source and the store, and time comes from the clock, so a simulation can
run this code unchanged.
"""

import logging
from collections.abc import Callable

from streamkm.config import Config
from streamkm.features.schema import Schema
from streamkm.model.summary import SweepSummary
from streamkm.pipeline.batch_processor import BatchOutput, ScoringContext
from streamkm.server.status import Status
from streamkm.sources.base import Source
from streamkm.storage.base import CommittedSnapshot, SnapshotStore
from streamkm.storage.checkpoint import ModelCheckpoint, check_features
from streamkm.storage.reports import OffsetRangeSummary, Report, SeedRows
from streamkm.storage.snapshot import Sections
from streamkm.timing import Clock
from streamkm.worker import recovery
from streamkm.worker.dispatcher import IncidentDispatcher
from streamkm.worker.leader import Leader
from streamkm.worker.offset_tracker import OffsetTracker

log = logging.getLogger(__name__)

LEADER_PARTITION = 0  # the worker that is assigned this input partition claims leadership
# The input pauses when one partition has more sealed summaries than this. A leader's limit is
# lower, because its summaries are not merged and so take more memory.
MAX_FOLLOWER_SEALED_SUMMARIES, MAX_LEADER_SEALED_SUMMARIES = 240, 4


class GroupCoordinator:
    """Decides which model scores a batch, and routes the batch's summary to the leader.

    Args:
        config: The worker's configuration.
        schema: The features.
        source: The input.
        store: The group's snapshots.
        offset_tracker: This worker's positions in `source`.
        status: Its history is merged with that of the snapshots.
        clock: The time source.
        initial: The sections of a model to start from, if the store has none.
        prepare_leadership: Completes a restored checkpoint before this worker leads with it.

    Attributes:
        leader: The leader's state while this worker leads, otherwise None.
        snapshot: The latest durable snapshot, as of the last `sync_with_group`.
        dispatcher: Delivers incident notices while this worker leads.
    """

    def __init__(
        self,
        config: Config,
        schema: Schema,
        *,
        source: Source,
        store: SnapshotStore,
        offset_tracker: OffsetTracker,
        status: Status,
        clock: Clock,
        initial_sections: Sections,
        prepare_leadership: Callable[[ModelCheckpoint], None] = lambda _: None,
    ) -> None:
        self.leader: Leader | None = None
        self.snapshot: CommittedSnapshot | None = None
        self.dispatcher = IncidentDispatcher(config, status, clock)
        self._config, self._schema, self._initial_sections = config, schema, initial_sections
        self._source, self._store, self._offset_tracker = source, store, offset_tracker
        self._status, self._clock = status, clock
        self._prepare_leadership = prepare_leadership

    @property
    def model_id(self) -> str:
        """The id of the model in `snapshot`."""
        assert self.snapshot, "no input is read before there is a snapshot"
        return self.snapshot.progress.model_id

    @property
    def has_usable_snapshot(self) -> bool:
        """Whether `snapshot` has offsets in the source, and the current leader's settings."""
        if self.snapshot is None or self.snapshot.progress.source != self._source.identity:
            return False
        if self.leader:
            return self.snapshot.epoch == self.leader.epoch
        return LEADER_PARTITION not in self._source.assigned_partitions

    @property
    def is_backlogged(self) -> bool:
        """Whether the input must pause until a snapshot covers more of this worker's summaries."""
        limit = MAX_LEADER_SEALED_SUMMARIES if self.leader else MAX_FOLLOWER_SEALED_SUMMARIES
        return self._offset_tracker.max_sealed_count > limit

    @property
    def is_seeded(self) -> bool:
        """Whether a durable snapshot has centers."""
        latest = self._store.latest_snapshot
        return latest is not None and latest.progress.is_seeded

    @property
    def can_score(self) -> bool:
        """Whether every generation that a result could show is in a durable snapshot."""
        if not self.is_seeded:
            return False
        return not self.leader or self.leader.are_generations_durable(self._store.latest_snapshot)

    def sync_with_group(self, *, is_shutting_down: bool = False) -> set[int]:
        """Read new claims, reports and snapshots, and position the source accordingly.

        Args:
            is_shutting_down: Neither claim leadership nor accept reports, so that the last
                checkpoint can complete.

        Returns:
            The assigned partitions whose buffered batches are obsolete.
        """
        store = self._store
        store.poll()
        self._update_leadership(can_claim=not is_shutting_down)
        if self.leader and not is_shutting_down:
            for report in store.receive_reports():
                self.submit_report(report)
            self.leader.run_maintenance()
            if self._source.is_finished:
                self.leader.seed_model()
        if store.latest_snapshot and store.latest_snapshot is not self.snapshot:
            self._apply_snapshot(store.latest_snapshot)
        progress = self.snapshot.progress if self.snapshot and self.has_usable_snapshot else None
        return self._offset_tracker.seek_partitions(progress)

    def get_scoring_context(self) -> ScoringContext | None:
        """Return the leader's live model or a follower's snapshot, or None unless `can_score`."""
        if not (self.snapshot and self.can_score):
            return None
        if self.leader is None:
            return ScoringContext.from_checkpoint(self.snapshot.checkpoint, is_learning=True)
        checkpoint = self.leader.checkpoint
        return ScoringContext.from_checkpoint(checkpoint, is_learning=True, leader=checkpoint.model)

    def add_summary(self, output: BatchOutput) -> None:
        """Record the summary of an output that has been sent. A leader learns from it at once."""
        source_batch = output.source_batch
        tracker = self._offset_tracker.partitions[source_batch.partition]
        summary = OffsetRangeSummary(
            model_id=self.model_id,
            partition=source_batch.partition,
            start=tracker.end_offset,
            end=source_batch.end_offset,
            summaries=[output.summary] if output.summary else [],
            evidence=output.evidence,
            readable_count=source_batch.batch.readable_count,
            missing_counts=source_batch.batch.missing_counts.tolist(),
            outlier_count=output.outlier_count,
            time=output.event_time,
            leader_epoch=source_batch.leader_epoch,
        )
        self.add_range_summary(summary)

    def add_range_summary(self, summary: OffsetRangeSummary) -> None:
        """Record the summary that starts at its partition's `PartitionTracker.end_offset`."""
        self._offset_tracker.partitions[summary.partition].add_summary(summary)
        if self.leader:
            self.leader.learn_if_contiguous(summary)

    def submit_report(self, report: Report) -> None:
        """Pass a report to the leader, directly or through the store."""
        if self.leader is None:
            self._store.send_report(report)
        elif isinstance(report, SeedRows):
            self.leader.add_seed_rows(report)
        elif isinstance(report, SweepSummary):
            self.leader.apply_sweep(report)
        else:
            self.leader.learn_if_contiguous(report)

    def rewind_to_snapshot(self) -> None:
        """Discard all work that no snapshot covers, after a failure that may have lost results."""
        self._store.resign_leadership()
        self._become_follower()
        self._offset_tracker.partitions.clear()

    def _update_leadership(self, *, can_claim: bool) -> None:
        epoch = self._store.epoch
        if self.leader and self.leader.epoch != epoch:
            log.info("Another process has claimed leadership. This worker is a follower.")
            self._become_follower()
        if self.leader:
            return
        if epoch is not None:
            self._become_leader(epoch)
        elif can_claim and LEADER_PARTITION in self._source.assigned_partitions:
            self._store.claim_leadership()

    def _become_follower(self) -> None:
        self.leader = None
        self.dispatcher.load_queues({})

    def _become_leader(self, epoch: int) -> None:
        config, schema, source, store = self._config, self._schema, self._source, self._store
        sections = recovery.add_initial_model(store.load_sections(), self._initial_sections)
        checkpoint = recovery.restore_checkpoint(
            sections, config=config, schema=schema, source=source, recovery_hint=store.recovery_hint
        )
        self._prepare_leadership(checkpoint)
        store.receive_reports()  # subscribes before followers can see this epoch
        notices = checkpoint.apply_config(
            config, schema, store.recovery_hint, has_event_time=source.has_event_times
        )
        self._status.history.merge_sections(sections, checkpoint.progress.model_id)
        self.dispatcher.load_queues(sections)
        self.leader = Leader(checkpoint, epoch, config, self._clock, is_live=source.is_live)
        self.leader.enqueue_notices(notices)
        log.info(
            "Leading model %s, which has counted %d events.",
            checkpoint.progress.model_id,
            checkpoint.model.event_count,
        )

    def _apply_snapshot(self, snapshot: CommittedSnapshot) -> None:
        """Release the summaries that a new snapshot covers, and resubmit the others if needed."""
        previous, progress, leader = self.snapshot, snapshot.progress, self.leader
        if previous is None or previous.progress.model_id != progress.model_id:
            self._offset_tracker.partitions.clear()
        if leader is None:
            self._status.history.merge_sections(snapshot.sections, progress.model_id)
            recovery.check_source(progress, self._source, self._store.recovery_hint)
            if progress.is_seeded:
                check_features(snapshot.checkpoint, self._schema, self._store.recovery_hint)
        else:
            self.dispatcher.update_open_incidents(progress.incidents)
        self.snapshot = snapshot
        self._offset_tracker.release_summaries(progress.offsets, self._clock.get_monotonic_time())
        for tracker in self._offset_tracker.partitions.values():
            if leader:  # it may hold summaries from its time as a follower
                for summary in tracker.summaries:
                    leader.learn_if_contiguous(summary)
            elif previous and previous.epoch != snapshot.epoch:
                tracker.mark_unsent()
