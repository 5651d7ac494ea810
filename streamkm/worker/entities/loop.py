"""The main loop of a Kafka worker whose features have aggregates. It has two stages.

    input ─► stage 1: decode, reject ─► repartition topic ─► stage 2: aggregate, score ─► outputs

Stage 1 is `Worker`'s loop, with blocks in place of results. Stage 2 has its own commits.
"""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import override

from streamkm.config import Config
from streamkm.entities.membership import SegmentModel
from streamkm.errors import TransportError
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.kafka.base import DeliveryError, Producer, Transport
from streamkm.pipeline.batch_processor import BatchOutput
from streamkm.pipeline.entity_processor import EntityOutput
from streamkm.server.status import Status
from streamkm.sinks.base import Sink
from streamkm.sources.base import Source
from streamkm.storage.base import SnapshotStore
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.entities.creation import TableFactory
from streamkm.storage.entities.table_info import EntityTableInfo, select_input_offsets
from streamkm.storage.snapshot import Sections
from streamkm.timing import Clock, TokenBucket
from streamkm.worker.checkpointer import FLUSH_TIMEOUT
from streamkm.worker.entities.auditor import MembershipAuditor
from streamkm.worker.entities.committer import EntityCommitter
from streamkm.worker.entities.field_check import MAX_CHECKED_EVENTS, FieldCheck
from streamkm.worker.entities.lookups import LookupService
from streamkm.worker.entities.recovery import check_table, ensure_table
from streamkm.worker.entities.repartitioner import EMBEDDED_WINDOW_BYTES, Repartitioner
from streamkm.worker.entities.reporter import EntityReporter
from streamkm.worker.entities.source_progress import ProgressReporter
from streamkm.worker.entities.task import EntityTask, TaskResources
from streamkm.worker.entities.task_manager import TaskManager
from streamkm.worker.entities.time_merger import MAX_HELD_BYTES
from streamkm.worker.loop import Worker

# The seconds of one iteration in which stage 2 reads more blocks, and sweeps without events.
_STAGE_2_SECONDS, _SWEEP_SECONDS = 0.2, 0.05
# While the input has lag, stage 2 waits this long, so that it merges the blocks of several polls.
_STAGE_2_DELAY = 0.1
_MIN_BACKLOG_SECONDS = 1.0  # of uninterrupted lag; a worker that keeps up has shorter ones
# Counting the members of each segment reads a whole table. This limits it to about 1% of a core.
_GAUGE_ROWS_PER_SECOND, _MIN_GAUGE_ROWS = 250_000, 25_000
_SHUTDOWN_DRAIN_SHARE = 0.5  # of the final checkpoint's time, for the blocks that were sent
_SHUTDOWN_POLL_INTERVAL = 0.01


class EntityWorker(Worker):
    """A `Worker` for aggregates. The other arguments are those of `Worker`.

    Args:
        transport: Creates the readers of the entity topics.
        producer: The producer of `sink`, so that one flush covers every write.
        stack: Closes the readers.
        seed: All the sections of the model file that `initial_sections` comes from, with entities.
    """

    def __init__(
        self,
        config: Config,
        schema: Schema,
        *,
        source: Source,
        sink: Sink,
        store: SnapshotStore,
        status: Status,
        clock: Clock,
        transport: Transport,
        producer: Producer,
        stack: ExitStack,
        initial_sections: Sections | None = None,
        seed: Sections | None = None,
    ) -> None:
        super().__init__(
            config,
            schema,
            source=source,
            sink=sink,
            store=store,
            status=status,
            clock=clock,
            initial_sections=initial_sections,
        )
        self._schema, self._recovery_hint, self._seed = schema, store.recovery_hint, seed or {}
        self._table_factory = TableFactory(config, schema, transport, producer, clock)
        needs_time_order = bool(schema.baseline_columns) and not schema.learns_from_entities
        max_held_bytes = EMBEDDED_WINDOW_BYTES // 2 if transport.is_embedded else MAX_HELD_BYTES
        resources = TaskResources(
            config=config,
            schema=schema,
            batch_processor=self._processor,
            producer=producer,
            status=status,
            clock=clock,
            seed_event_count=self._warmup_row_count,
            max_held_bytes=max_held_bytes if needs_time_order else 0,
        )
        self.task_manager = TaskManager(resources, transport, stack)
        self._repartitioner = Repartitioner(
            config,
            producer=producer,
            commit_log=self.task_manager.commit_log,
            offset_tracker=self._offset_tracker,
            is_embedded=transport.is_embedded,
            clock=clock,
        )
        self._committer = EntityCommitter(resources, self.task_manager)
        self._entity_reporter = EntityReporter(resources, self.coordinator, self._offset_tracker)
        self._auditor = MembershipAuditor(resources, self.task_manager, transport, stack)
        self._gauge_budget = TokenBucket(_GAUGE_ROWS_PER_SECOND, 1, clock)
        self._lookups = LookupService(resources, self.task_manager, transport, stack)
        self._stage_2_time, self._has_new_batches = 0.0, False
        self._caught_up_time = clock.get_monotonic_time()
        self._field_check: FieldCheck | None = FieldCheck(config.entities.optional_fields)
        self._progress_reporter: ProgressReporter | None = None
        if config.entities.ttl or needs_time_order:
            reader = stack.enter_context(closing(transport.create_reader(config.kafka.topic)))
            self._progress_reporter = ProgressReporter(reader, clock)

    @override
    def _prepare_leadership(self, checkpoint: ModelCheckpoint) -> None:
        ensure_table(checkpoint, self._table_factory, self._seed)
        assert checkpoint.progress.entity_table
        check_table(checkpoint.progress.entity_table, self._schema, self._recovery_hint)

    @override
    def _sync_and_process_pending(self) -> None:
        source = self._source
        obsolete_partitions = self.coordinator.sync_with_group()
        self._repartitioner.retain_partitions(source.assigned_partitions - obsolete_partitions)
        self._checkpoint_if_due()
        self._sync_tasks(source.assigned_partitions if source.is_joined else None)
        self._process_pending_batches()
        if source.is_joined:
            self._send_progress()
            self._run_stage_2_if_due()
        self._lookups.serve_lookups()

    # Stage 1

    @override
    def _add_batch(self, source_batch: SourceBatch) -> None:
        self._processor.warn_of_blank_fields_once(source_batch)
        self._check_fields(source_batch)
        self._repartitioner.add_batch(source_batch)
        self._has_new_batches = True

    def _check_fields(self, source_batch: SourceBatch) -> None:
        """Raise InputError if the first events of a new group all lack a configured field."""
        check, snapshot = self._field_check, self.coordinator.snapshot
        if check is None or snapshot is None:
            return
        is_new = check.event_count or snapshot.checkpoint.model.event_count < MAX_CHECKED_EVENTS
        check.observe_batch(source_batch.batch)
        if check.has_passed or not is_new:
            self._field_check = None
        elif check.event_count >= MAX_CHECKED_EVENTS:
            hint = "After a correction, `streamkm model reset --replay` reads every event again."
            check.raise_for_absent_field(self._source.name, hint)

    @override
    def _process_pending_batches(self) -> None:
        if (table := self._get_table()) is None:
            return
        for source_batch in self._repartitioner.send_batches(table, self._get_input_share()):
            if source_batch.batch.rejects:
                self._write_rejects(source_batch)
            self.coordinator.add_summary(BatchOutput(source_batch, []))  # stage 2 counts the events
            self._reporter.record_input(source_batch)
            if self._progress_reporter:
                self._progress_reporter.record_batch(source_batch)
            self._checkpoint_if_due()

    @override
    def _should_pause_input(self) -> bool:
        return self._repartitioner.has_batches or super()._should_pause_input()

    def _write_rejects(self, source_batch: SourceBatch) -> None:
        without_events = replace(source_batch.batch, rows=source_batch.batch.rows[:0])
        output = self._processor.build_output(replace(source_batch, batch=without_events), None)
        self._publisher.write_output(output, self.coordinator.model_id)

    def _send_progress(self) -> None:
        table, trackers = self._get_table(), self._offset_tracker.partitions
        if self._progress_reporter and table and len(self._get_input_partitions()) > 1:
            partitions = self._source.assigned_partitions & trackers.keys()
            next_offsets = {partition: trackers[partition].end_offset for partition in partitions}
            times = self._progress_reporter.take_due_times(next_offsets)
            self._repartitioner.send_progress(table, times)

    def _get_input_partitions(self) -> set[int]:
        snapshot, assigned = self.coordinator.snapshot, self._source.assigned_partitions
        return assigned.union(select_input_offsets(snapshot.progress.offsets) if snapshot else ())

    def _get_input_share(self) -> float:
        return len(self._source.assigned_partitions) / max(len(self._get_input_partitions()), 1)

    # Stage 2

    def _sync_tasks(self, assigned: set[int] | None) -> None:
        snapshot, manager = self.coordinator.snapshot, self.task_manager
        if snapshot and (table := snapshot.progress.entity_table):
            if table != manager.table:
                check_table(table, self._schema, self._recovery_hint)
            manager.sync_with_group(table, assigned)
        self._reporter.wait_reason = "Restoring entities." if manager.is_restoring else None

    def _run_stage_2_if_due(self) -> None:
        is_busy, self._has_new_batches = self._has_new_batches and self._source.get_lag(), False
        if not is_busy or self._clock.get_monotonic_time() >= self._stage_2_time + _STAGE_2_DELAY:
            self._run_stage_2()
            self._stage_2_time = self._clock.get_monotonic_time()

    def _run_stage_2(self) -> None:
        if self._get_table() is None:
            return
        coordinator, tasks = self.coordinator, self.task_manager.tasks.values()
        start_time = self._clock.get_monotonic_time()
        has_backlog = self._detect_backlog(start_time)
        for task in tasks:
            task.advance_time(has_lag=has_backlog)
        input_partitions = self._get_input_partitions()
        while not (self._publisher.is_full() or coordinator.is_backlogged):
            for task in tasks:
                task.update_expiry_limit(input_partitions)
            has_blocks = self._can_read_blocks() and self.task_manager.poll_blocks()
            for task in tasks:
                task.release_held_events(input_partitions)
            if not coordinator.is_seeded:
                self._entity_reporter.request_model(tasks)
            for task in tasks:
                self._process_task(task, sweep_deadline=start_time + _SWEEP_SECONDS)
            self._checkpoint_if_due()
            if not has_blocks or self._clock.get_monotonic_time() - start_time >= _STAGE_2_SECONDS:
                break
        self._entity_reporter.send_sweeps(tasks)
        self._auditor.run_step(coordinator.model_id)
        self._update_entity_gauges()

    def _detect_backlog(self, now: float) -> bool:
        """Whether events wait in a topic, so that a partition without blocks is not idle."""
        if not (self._source.get_lag() or self.task_manager.get_block_lag()):
            self._caught_up_time = now
        return self._repartitioner.has_batches or now - self._caught_up_time > _MIN_BACKLOG_SECONDS

    def _update_entity_gauges(self) -> None:
        tasks, context = self.task_manager.tasks, self.coordinator.get_scoring_context()
        self._status.entities.retain_partitions(tasks)
        for index, task in tasks.items():
            if context and task.has_new_members and self._gauge_budget.get_tokens() > 0:
                task.has_new_members = False
                self._gauge_budget.consume_tokens(max(len(task.partition.table), _MIN_GAUGE_ROWS))
                model = SegmentModel(context.scorer, self.coordinator.model_id, {})
                member_counts = task.partition.count_members(model).tolist()
                self._status.entities.set_partition(index, len(task.partition.table), member_counts)

    def _can_read_blocks(self) -> bool:
        """Whether the earlier blocks are processed, or more are needed to seed the model."""
        processors = [task.processor for task in self.task_manager.tasks.values()]
        if self.coordinator.is_seeded:
            return not any(processor.has_input for processor in processors)
        return not any(processor.needs_model for processor in processors)

    def _process_task(self, task: EntityTask, *, sweep_deadline: float) -> None:
        coordinator, tasks = self.coordinator, self.task_manager.tasks.values()
        other_tables = (other.partition.table for other in tasks if other is not task)
        task.partition.other_entity_count = sum(map(len, other_tables))
        while not self._publisher.is_full():
            context, start_time = (
                coordinator.get_scoring_context(),
                self._clock.get_monotonic_time(),
            )
            try:
                can_sweep = start_time <= sweep_deadline
                output = task.process_next(context, coordinator.model_id, can_sweep=can_sweep)
                if output:
                    self._write_output(task, output, start_time)
            except TransportError:  # the table has changes without their outputs
                self.task_manager.release_task(task.index)
                raise
            if output is None:
                break
        if coordinator.is_seeded:
            self._entity_reporter.report_events(task)

    def _write_output(self, task: EntityTask, output: EntityOutput, start_time: float) -> None:
        if output.batch:
            self._publisher.write_output(output.batch, self.coordinator.model_id)
            if output.batch.summary:
                self._entity_reporter.report_events(task, output.batch)
            self._reporter.record_results(
                output.batch, self._clock.get_monotonic_time() - start_time
            )
        for transitions in output.transitions:
            self._status.entities.count_transitions(transitions)
        if output.sweep:
            self._entity_reporter.report_sweep(task, output.sweep)

    # Both stages

    def _get_table(self) -> EntityTableInfo | None:
        """Return the table of the snapshot, once this worker is positioned and has its commits."""
        snapshot, table = self.coordinator.snapshot, self.task_manager.table
        is_current = snapshot and snapshot.progress.entity_table == table
        return table if is_current and self.coordinator.has_usable_snapshot else None

    @override
    def _checkpoint_if_due(self) -> None:
        is_rebalancing = not self._source.is_joined or bool(self._offset_tracker.revoked_partitions)
        self._committer.commit_if_due(FLUSH_TIMEOUT, is_urgent=is_rebalancing)
        super()._checkpoint_if_due()

    @override
    def _handle_transport_error(self, error: TransportError) -> None:
        super()._handle_transport_error(error)
        if isinstance(error, DeliveryError):
            self.task_manager.release_all()

    @override
    def _commit_final_checkpoint(self, timeout: float) -> None:
        """Process the blocks that this worker has sent to itself, and commit both stages."""
        clock, manager = self._clock, self.task_manager
        start_time = clock.get_monotonic_time()
        drain_deadline = start_time + _SHUTDOWN_DRAIN_SHARE * timeout
        self.checkpointer.commit_checkpoint(timeout, is_shutting_down=True)
        end_offsets = manager.fetch_end_offsets()
        while self.coordinator.is_seeded and clock.get_monotonic_time() < drain_deadline:
            if all(
                task.is_consistent and task.read_offset >= end_offsets[partition]
                for partition, task in manager.tasks.items()
            ):
                break
            self.coordinator.sync_with_group(is_shutting_down=True)
            self._run_stage_2()
            clock.sleep(_SHUTDOWN_POLL_INTERVAL)
        self._committer.commit_if_due(timeout, is_urgent=True)
        super()._commit_final_checkpoint(start_time + timeout - clock.get_monotonic_time())
        self._publisher.flush(FLUSH_TIMEOUT)  # the commits
