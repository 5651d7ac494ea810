"""Stage 2 for one entity partition, from its owner's claim until the loss of that claim."""

import copy
import logging
import math
from collections.abc import Collection
from dataclasses import dataclass

from msgspec import DecodeError
from msgspec.structs import replace

from streamkm.alerting.evidence_log import EvidenceLog
from streamkm.config import Config
from streamkm.entities.partition import EntityPartition
from streamkm.entities.settings import EntitySettings
from streamkm.errors import SnapshotError
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.kafka.base import MessageBatch, Producer
from streamkm.pipeline.batch_processor import BatchProcessor, ScoringContext
from streamkm.pipeline.entity_processor import EntityOutput, EntityProcessor
from streamkm.server.status import Status
from streamkm.sinks.memberships import MembershipWriter
from streamkm.storage import topics
from streamkm.storage.entities.changelog_reader import BlockCollector, TableRestorer
from streamkm.storage.entities.changelog_writer import BlockSender, ChangelogWriter
from streamkm.storage.entities.commit import BlockId, EntityCommit, OutputPosition
from streamkm.storage.entities.event_blocks import COMMAND_SOURCE, decode_block
from streamkm.storage.entities.table_info import EntityTableInfo
from streamkm.storage.entities.versions import BlockConverter
from streamkm.timing import Clock
from streamkm.worker.entities.source_progress import SourceProgress
from streamkm.worker.entities.time_merger import TimeMerger

log = logging.getLogger(__name__)

_IDLE_AFTER_SECONDS = 2.0  # without a block; event time then advances with the wall clock
# When a partition becomes idle, one sweep lets the model learn from it, and a second one assigns
# the entities with that model. This needs one new event for every few entities, to bound the cost.
_IDLE_SWEEP_SECONDS, _ENTITIES_PER_IDLE_SWEEP_EVENT = (2.0, 5.0), 16


@dataclass(frozen=True, kw_only=True)
class TaskResources:
    """What all the tasks of a worker share.

    Attributes:
        seed_event_count: The events of one partition that suffice to seed a model.
        max_held_bytes: The capacity of a task's `TimeMerger`; 0 if events need no time order.
    """

    config: Config
    schema: Schema
    batch_processor: BatchProcessor
    producer: Producer
    status: Status
    clock: Clock
    seed_event_count: int
    max_held_bytes: int = 0


class EntityTask:
    """Restores an entity partition, aggregates its blocks, and prepares its commits.

    Args:
        resources: The worker's shared objects.
        index: The entity partition.
        table: The table that it belongs to.
        epoch: The offset of this worker's claim.
        commit: The partition's latest commit. The task updates this object for the next one.
        output_partitions: For each enabled output, the partition that a new table writes to.

    Attributes:
        has_changes: Whether the task has done any work since its last commit.
        has_new_members: Whether a membership has changed since the metrics counted them.
        replay_end: The repartition offset up to which an earlier owner may have sent outputs.
        read_offset: The next offset to read in the repartition topic.
        evidence_log: The incident evidence that the model may lack.
    """

    def __init__(
        self,
        resources: TaskResources,
        *,
        index: int,
        table: EntityTableInfo,
        epoch: int,
        commit: EntityCommit,
        output_partitions: dict[topics.MembershipOutput, int],
    ) -> None:
        config, schema, clock = resources.config, resources.schema, resources.clock
        self.index, self.epoch, self.commit, self._resources = index, epoch, commit, resources
        partition_count, self._converter = table.partition_count, BlockConverter(table)
        settings = EntitySettings.from_schema(schema, config.entities, has_times=True)
        self.partition = EntityPartition(
            settings,
            index=index,
            partition_count=partition_count,
            tracks_changes=True,
            is_reproducible=False,
        )
        if commit.partition_state:
            self.partition.restore_state(commit.partition_state)
        self.processor = EntityProcessor(
            self.partition,
            resources.batch_processor,
            schema,
            seed_event_count=resources.seed_event_count,
            clock=clock,
        )
        self.restorer = TableRestorer(commit, self.partition.table, self._converter)
        self.collector = BlockCollector(commit)
        self.sender = BlockSender(
            resources.producer,
            topic=topics.get_changelog_topic(config).name,
            partition=index,
            first_block_id=BlockId(commit.table_number, epoch, 0),
            max_message_bytes=config.kafka.max_message_bytes,
            schema_version=table.schema_version,
        )
        self.changelog = ChangelogWriter(self.partition, commit, self.sender, clock.get_wall_time())
        self.membership_writers: list[MembershipWriter] = []
        for output, partition in output_partitions.items():
            topic = config.outputs.get_topic(output, config.kafka.group) or ""
            writer = MembershipWriter(
                output,
                topic=topic,
                position=commit.outputs.get(topic) or OutputPosition(partition),
                partition=self.partition,
                partition_count=partition_count,
                producer=resources.producer,
            )
            self.membership_writers.append(writer)
        commit.outputs = {writer.topic: writer.position for writer in self.membership_writers}
        self.has_changes, self.has_new_members, self.replay_end = False, True, math.inf
        self._source_progress = SourceProgress()
        self.read_offset, self.evidence_log = (
            commit.repartition_offset,
            EvidenceLog(commit.evidence),
        )
        self._merger, self._deduplicator = None, commit.deduplicator
        if resources.max_held_bytes:  # the commit's watermarks then exclude the held events
            self._merger = TimeMerger(schema, resources.max_held_bytes)
            self._deduplicator = copy.deepcopy(commit.deduplicator)
        self._block_time = self._clock_time = clock.get_monotonic_time()
        self._idle_event_count, self._idle_sweep_delays = commit.event_count, list[float]()

    @property
    def is_consistent(self) -> bool:
        """Whether the table holds exactly the events before the watermarks of `commit`."""
        return self.restorer.next_block_id is None and not self.processor.has_input

    @property
    def has_replayed(self) -> bool:
        """Whether the task has processed all that an earlier owner may have processed."""
        return self.is_consistent and self.commit.repartition_offset >= self.replay_end

    def add_messages(self, messages: MessageBatch) -> None:
        """Queue the new events of the next messages of the repartition topic."""
        commit, resources = self.commit, self._resources
        self.skip_to_offset(messages.offsets[0])
        try:
            blocks = [decode_block(value or b"") for value in messages.values]
        except DecodeError as error:
            raise SnapshotError(
                f"{self._describe_input()} has a message at or after offset {messages.offsets[0]} "
                f"that streamkm did not write ({error}). Stop its producer, and rebuild the "
                "entities with `streamkm model reset --replay`."
            ) from None
        blocks = [block for block in blocks if block.table_number == commit.table_number]
        batches = self._deduplicator.select_batches(
            [self._converter.convert_events(b) for b in blocks if b.progress_time is None],
            resources.schema,
            resources.config.batch.max_events,
        )
        now, merger = resources.clock.get_monotonic_time(), self._merger
        for block in blocks:
            if self._deduplicator.follows_gap(block):
                continue
            if block.progress_time is None:
                self._block_time = now
            else:
                self._source_progress.add_report(block.source_partition, block.progress_time)
            if merger:
                merger.observe_block(block)
        self.read_offset = messages.offsets[-1] + 1
        if merger is None:
            self._queue_batches(batches)
        elif any(block.source_partition == COMMAND_SOURCE for block in blocks):
            # A deletion has no watermark, so no commit's offset may precede one that was applied.
            self._queue_batches(merger.take_batches(math.inf) + batches)
        else:
            merger.add_batches(batches, messages.offsets[0], now)
            self._queue_batches([])

    def release_held_events(self, source_partitions: Collection[int]) -> None:
        """Queue the held events whose time all the input partitions have reached."""
        if self._merger and not self.processor.has_input:
            now = self._resources.clock.get_monotonic_time()
            if batches := self._merger.take_due_batches(source_partitions, now):
                self._queue_batches(batches)

    def _queue_batches(self, batches: list[SourceBatch]) -> None:
        """Pass `batches` to the processor, and advance the commit up to the held events."""
        commit = self.commit
        for source_batch in batches:
            self.processor.add_batch(source_batch)
            if self._merger and len(source_batch.batch):
                commit.deduplicator.record_batch(source_batch)
        held_offset = self._merger.first_offset if self._merger else None
        commit.repartition_offset = self.read_offset if held_offset is None else held_offset
        self.has_changes = True

    def update_expiry_limit(self, source_partitions: Collection[int]) -> None:
        """Let sweeps expire entities only up to the time of the slowest input partition."""
        if not self.processor.has_input:
            self._source_progress.apply_reports(self.partition.state.clock.time)
        self.partition.expiry_limit = self._source_progress.get_complete_time(source_partitions)

    def skip_to_offset(self, offset: int) -> None:
        """Report the loss of any unread blocks before `offset`, and continue after them."""
        if offset > self.read_offset:
            self._resources.status.lost_offset_count += offset - self.read_offset
            log.error(
                "Retention deleted %s from offset %d to %d before it was read. Those events are "
                "missing from the entities. `streamkm model reset --replay` rebuilds them.",
                self._describe_input(),
                self.read_offset,
                offset - 1,
            )
            self.read_offset = offset
            self._queue_batches(self._merger.take_batches(math.inf) if self._merger else [])
            self.commit.deduplicator.record_loss()
            self._deduplicator.record_loss()

    def process_next(
        self, context: ScoringContext | None, model_id: str, *, can_sweep: bool
    ) -> EntityOutput | None:
        """Run one step and send its transitions. Return None if there is nothing to do.

        Args:
            context: The model, or None if there is none yet.
            model_id: Its id.
            can_sweep: Whether a sweep may continue when no events are queued.
        """
        is_idle = can_sweep and not self.processor.has_input
        output = self.processor.process_next(context, model_id, is_idle=is_idle)
        if output is None and context and is_idle:
            names, writers = context.segment_names or {}, self.membership_writers
            if any(writer.continue_backfill(names, model_id) for writer in writers):
                output = EntityOutput()
        if output is None:
            return None
        for transitions in output.transitions:
            self.has_new_members = True
            for writer in self.membership_writers:
                writer.send_transitions(transitions, model_id)
        if output.batch:
            self.commit.event_count += len(output.batch.source_batch.batch)
            self.evidence_log.add_evidence(output.batch.evidence)
        self.has_changes = True
        return output

    def advance_time(self, *, has_lag: bool) -> None:
        """Pass the elapsed wall time to the partition, and request the sweeps of an idle one."""
        now, partition = self._resources.clock.get_monotonic_time(), self.partition
        idle_seconds = 0.0 if has_lag or self.processor.has_input else now - self._block_time
        is_idle = idle_seconds >= _IDLE_AFTER_SECONDS
        partition.record_wall_time(now - self._clock_time, is_idle=is_idle)
        self._clock_time = now
        new_event_count = self.commit.event_count - self._idle_event_count
        if is_idle and new_event_count * _ENTITIES_PER_IDLE_SWEEP_EVENT > len(partition.table):
            self._idle_event_count = self.commit.event_count
            self._idle_sweep_delays = list(_IDLE_SWEEP_SECONDS)
        if self._idle_sweep_delays and idle_seconds >= self._idle_sweep_delays[0]:
            del self._idle_sweep_delays[0]
            partition.state.schedule.next_event_count = 0

    def build_commit(self) -> EntityCommit:
        """Return the commit of the state that `changelog.write_changes` has just written."""
        return replace(
            self.commit,
            partition_state=self.partition.encode_state(),
            changelog=self.changelog.build_index(self.collector.start_offset),
            evidence=self.evidence_log.to_bytes(),
        )

    def _describe_input(self) -> str:
        return f"{topics.get_repartition_topic(self._resources.config).name}/{self.index}"
