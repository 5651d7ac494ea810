"""The loop of a file run whose features have aggregates. It drives one partition of entities."""

import time
from collections.abc import Callable
from typing import override

from streamkm.config import Config
from streamkm.entities.queries import answer_query
from streamkm.entities.table import EntityLimitError
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.pipeline.entity_processor import EntityOutput, EntityProcessor, get_entity_ids
from streamkm.pipeline.splitter import split_at_messages
from streamkm.server.status import Status
from streamkm.sinks.file import FileSink
from streamkm.sources.file import FileSource
from streamkm.storage.file_entities import FileEntities
from streamkm.storage.file_store import FileSnapshotStore
from streamkm.timing import Clock
from streamkm.worker.leader import Leader
from streamkm.worker.loop import Worker
from streamkm.worker.recovery import create_model

_IDLE_AFTER_SECONDS = 3.0  # without rows; a shorter pause of a pipe does not advance event time


class EntityFileWorker(Worker):
    """A `Worker` for one input whose snapshots are durable as soon as they are written.

    Args:
        config: The worker's configuration.
        schema: The features.
        source: The input.
        sink: The outputs.
        store: The snapshots.
        entities: The partition, as restored from the model file.
        status: Receives the state that the HTTP server shows.
        clock: The time source.
        is_last_line_open: Returns whether the input ends in a line that may be incomplete.

    Attributes:
        processor: Holds the events that have no output yet.
        limit_error: Set if the run stopped at `max_entities`. Raise it after storing the model.
    """

    _source: FileSource

    def __init__(
        self,
        config: Config,
        schema: Schema,
        *,
        source: FileSource,
        sink: FileSink,
        store: FileSnapshotStore,
        entities: FileEntities,
        status: Status,
        clock: Clock,
        is_last_line_open: Callable[[], bool],
    ) -> None:
        super().__init__(
            config,
            schema,
            source=source,
            sink=sink,
            store=store,
            status=status,
            clock=clock,
            logs_readiness=False,
            samples_by_event_count=True,
        )
        self._schema, self._sink, self._entities = schema, sink, entities
        self._is_last_line_open, self._warm_wait = is_last_line_open, config.model.warm_wait
        self.limit_error: EntityLimitError | None = None
        model = create_model(config, schema, source)
        entities.partition.max_sample_rows = len(model.reservoir.rows)
        self.processor = EntityProcessor(
            entities.partition,
            self._processor,
            schema,
            seed_event_count=self._warmup_row_count,
            clock=clock,
        )
        self._polled_at = self._last_input_at = clock.get_monotonic_time()
        self._waiting_since: float | None = None  # for a first model

    @property
    def _leader(self) -> Leader:
        assert self.coordinator.leader, "the only worker always leads"
        return self.coordinator.leader

    @override
    def run(self, should_stop: Callable[[], bool]) -> None:
        """Process the input until it ends or `should_stop` returns True, then checkpoint."""
        self._synchronize()
        if self._entities.retraction_transitions:
            self._sink.write_transitions(self._entities.retraction_transitions)
        try:
            while not (should_stop() or self._source.is_finished):
                self._poll_source()
                self._reporter.update_status(None)
            if self._source.is_finished:
                self._finish_input()
        except EntityLimitError as error:
            self.limit_error = error
        self._status.not_ready_reason = "stopping"
        while True:  # a notice leaves the outbox one checkpoint after it is sent
            self.checkpointer.commit_checkpoint(is_shutting_down=True)
            self.coordinator.sync_with_group(is_shutting_down=True)
            if self.checkpointer.is_complete:
                break
        self._reporter.close()

    @override
    def _poll_source(self) -> None:
        is_idle = True
        for batch in self._source.poll_batches():
            is_idle, self._last_input_at = False, self._clock.get_monotonic_time()
            self._add_batch(batch)
        if self._source.is_live:
            now = self._clock.get_monotonic_time()
            self._entities.partition.record_wall_time(
                now - self._polled_at, is_idle=now - self._last_input_at > _IDLE_AFTER_SECONDS
            )
            self._polled_at = now
        self._run_steps(is_idle=is_idle and self._source.is_live)

    @override
    def _add_batch(self, source_batch: SourceBatch) -> None:
        """Queue a batch. A last line that may be incomplete is made reversible."""
        last_offset = source_batch.end_offset - 1
        if (
            source_batch.end_offset == self._source.total_rows
            and self._is_last_line_open()
            and last_offset in source_batch.batch.message_indices
        ):
            *earlier, source_batch = split_at_messages(source_batch, self._schema, [last_offset])
            for earlier_batch in earlier:
                self.processor.add_batch(earlier_batch)
            self._run_steps()
            self._entities.record_last_line(get_entity_ids(source_batch.batch))
        self.processor.add_batch(source_batch)

    def _finish_input(self) -> None:
        self._run_steps(is_idle=True)
        self._leader.finish_input()
        partition = self._entities.partition
        if self.coordinator.is_seeded and partition.schedule_final_sweeps():
            self._run_steps(is_idle=True)
            partition.record_final_sweeps()

    def _run_steps(self, *, is_idle: bool = False) -> None:
        """Produce every output that needs no further input."""
        coordinator = self.coordinator
        if not coordinator.is_seeded:
            self._seed_model_if_due()
        while True:
            self._synchronize()
            start_time = time.perf_counter()
            context = coordinator.get_scoring_context()
            output = self.processor.process_next(context, coordinator.model_id, is_idle=is_idle)
            if output is None:
                return
            self._write_output(output, start_time)

    def _seed_model_if_due(self) -> None:
        processor, now = self.processor, self._clock.get_monotonic_time()
        processor.aggregate_for_seeding()
        if self._waiting_since is None and len(processor.partition.table):
            self._waiting_since = now
        is_overdue = self._source.is_live and now - (self._waiting_since or now) >= self._warm_wait
        is_due = processor.needs_model or self._source.is_finished or is_overdue
        if is_due and (summary := processor.build_seed_summary()):
            self._leader.apply_sweep(summary)

    def _write_output(self, output: EntityOutput, start_time: float) -> None:
        if output.batch:
            self._publisher.write_output(output.batch, self.coordinator.model_id)
            self.coordinator.add_summary(output.batch)
            self._reporter.record_output(output.batch, time.perf_counter() - start_time)
        for transitions in output.transitions:
            self._sink.write_transitions(transitions)
            self._status.entities.count_transitions(transitions)
        if sweep := output.sweep:
            self._leader.apply_sweep(sweep)
            self._status.entities.set_partition(
                sweep.partition, sweep.entity_count, sweep.member_counts
            )

    def _synchronize(self) -> None:
        self._status.record_heartbeat()
        partition = self._entities.partition
        for lookup in self._status.entity_lookups.take_lookups():
            lookup.future.set_result(answer_query(partition, lookup.query, self._schema))
        self.coordinator.sync_with_group()
        if self.checkpointer.is_due():
            self.checkpointer.commit_checkpoint()
            self.coordinator.sync_with_group()
