"""Reports stage 2 to the leader: the events that it has aggregated, and its sweeps."""

from collections.abc import Collection

from streamkm.model.summary import Summary, SweepSummary
from streamkm.pipeline.batch_processor import BatchOutput
from streamkm.storage.entities.table_info import get_count_key
from streamkm.storage.reports import OffsetRangeSummary
from streamkm.timing import IntervalTimer, TokenBucket
from streamkm.worker.coordinator import GroupCoordinator
from streamkm.worker.entities.task import EntityTask, TaskResources
from streamkm.worker.offset_tracker import OffsetTracker, PartitionTracker

SWEEP_BYTES_PER_SECOND = 500_000  # for a follower; beyond it, only the latest sweeps are sent
_BURST_SECONDS = 4
_SEED_RESEND_INTERVAL = 1.0  # seconds


class EntityReporter:
    """Routes the summaries of a worker's tasks through `coordinator` and `offset_tracker`."""

    def __init__(
        self, resources: TaskResources, coordinator: GroupCoordinator, offset_tracker: OffsetTracker
    ) -> None:
        self._coordinator, self._offset_tracker = coordinator, offset_tracker
        self._clock, self._warm_wait = resources.clock, resources.config.model.warm_wait
        self._feature_count = len(resources.schema.features)
        self._budget = TokenBucket(SWEEP_BYTES_PER_SECOND, _BURST_SECONDS, resources.clock)
        self._seed_timer = IntervalTimer(_SEED_RESEND_INTERVAL, resources.clock)
        self._first_event_at: float | None = None
        # By task: the latest sweep for a new leader, and the one that waits for the budget.
        self._latest_sweeps: dict[EntityTask, SweepSummary] = {}
        self._unsent_sweeps: dict[EntityTask, SweepSummary] = {}
        self._leader_epoch: int | None = None

    def report_events(self, task: EntityTask, output: BatchOutput | None = None) -> None:
        """Summarize the events of `task` that the model lacks, of which `output` has the latest.

        After a crash or a rebalance the model may have counted more events than the task, or fewer
        than it has summaries for. The first are skipped, and the others are counted, with the
        evidence from the task's commit.
        """
        coordinator, key = self._coordinator, get_count_key(task.index)
        assert coordinator.snapshot
        trackers, event_count = self._offset_tracker.partitions, task.commit.event_count
        saved_count = coordinator.snapshot.progress.offsets.get(key, 0)
        if output is None:
            task.evidence_log.retain_latest(event_count - saved_count)
        if key not in trackers:
            trackers[key] = PartitionTracker(saved_count)
        tracker = trackers[key]
        if event_count <= tracker.end_offset:
            return
        new_count = event_count - tracker.end_offset
        summary = OffsetRangeSummary(
            model_id=coordinator.model_id,
            partition=key,
            start=tracker.end_offset,
            end=event_count,
            summaries=[],
            evidence=task.evidence_log.get_latest(new_count),
            readable_count=0,  # stage 1 reports the missing values
            missing_counts=[0] * self._feature_count,
        )
        if output and output.summary and output.summary.event_count == new_count:
            summary.summaries, summary.outlier_count = [output.summary], output.outlier_count
            coordinator.add_range_summary(summary)
        else:  # a count cannot be merged with the other summaries
            summary.summaries = [Summary.from_counts(new_count)]
            tracker.seal_summary()
            coordinator.add_range_summary(summary)
            tracker.seal_summary()

    def report_sweep(self, task: EntityTask, sweep: SweepSummary) -> None:
        """Pass a finished sweep to the leader, now or in a later `send_sweeps`."""
        if sweep.sample is not None:
            self._latest_sweeps[task] = sweep
        if self._coordinator.leader:
            self._coordinator.submit_report(sweep)
        elif sweep.sample is not None or task not in self._unsent_sweeps:
            self._unsent_sweeps[task] = sweep

    def send_sweeps(self, tasks: Collection[EntityTask]) -> None:
        """Send the waiting sweeps that the budget allows. A new leader gets the latest again."""
        coordinator = self._coordinator
        assert coordinator.snapshot
        self._latest_sweeps = {t: sweep for t, sweep in self._latest_sweeps.items() if t in tasks}
        if coordinator.snapshot.epoch != self._leader_epoch:
            self._leader_epoch = coordinator.snapshot.epoch
            self._unsent_sweeps = self._latest_sweeps | self._unsent_sweeps
        while self._unsent_sweeps and (coordinator.leader or self._budget.get_tokens() > 0):
            task = next(iter(self._unsent_sweeps))
            sweep = self._unsent_sweeps.pop(task)
            if task in tasks:
                coordinator.submit_report(sweep)
                self._budget.consume_tokens(0 if sweep.sample is None else sweep.sample.nbytes)

    def request_model(self, tasks: Collection[EntityTask]) -> None:
        """Aggregate the first events, and send the leader samples from which to seed the model."""
        for task in tasks:
            task.processor.aggregate_for_seeding()
        now = self._clock.get_monotonic_time()
        if not (waiting_tasks := [task for task in tasks if not task.processor.can_checkpoint]):
            self._first_event_at = None
            return
        self._first_event_at = self._first_event_at or now
        is_overdue = now - self._first_event_at >= self._warm_wait
        has_enough = any(task.processor.needs_model for task in waiting_tasks)
        if (is_overdue or has_enough) and self._seed_timer.is_due():
            for task in sorted(waiting_tasks, key=lambda task: -len(task.partition.table)):
                if summary := task.processor.build_seed_summary():
                    self._coordinator.submit_report(summary)
