"""Stage 1: sends decoded events to their entity partitions, no faster than those commit them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from streamkm.config import Config
from streamkm.config.kafka import MIB
from streamkm.features.source_batch import SourceBatch
from streamkm.kafka.base import Producer
from streamkm.storage import topics
from streamkm.storage.entities.commit_log import CommitLog
from streamkm.storage.entities.deduplication import Deduplicator
from streamkm.storage.entities.event_blocks import (
    START_POSITION,
    BlockBuilder,
    Position,
    build_progress_block,
    encode_block,
)
from streamkm.storage.entities.table_info import EntityTableInfo
from streamkm.timing import Clock
from streamkm.worker.offset_tracker import OffsetTracker, PartitionTracker

MAX_UNCOMMITTED_SECONDS = 60.0  # twice the longest interval between commits
# For all writers of one partition together. The embedded broker keeps 5 MiB, and the rest is for
# each writer's last batch and for the blocks of a crashed writer.
EMBEDDED_WINDOW_BYTES = 2 * MIB


class _Chain(NamedTuple):
    """The blocks of one input partition since `tracker` started at a snapshot's offset.

    All earlier blocks were acknowledged. After a failed delivery the tracker is replaced.
    """

    source_partition: int
    tracker: PartitionTracker
    ends: dict[int, Position]  # of the last block, by entity partition


class _SentBlock(NamedTuple):
    chain: _Chain
    end: Position
    byte_count: int
    sent_at: float


@dataclass
class _Backlog:
    """This worker's uncommitted blocks for one entity partition, and that partition's commit."""

    blocks: deque[_SentBlock] = field(default_factory=deque)
    byte_count: int = 0
    commit_key: object = None  # the table and version that `committed` was read from
    committed: Deduplicator = field(default_factory=Deduplicator)


class Repartitioner:
    """Queues decoded batches, and sends them as blocks.

    Args:
        config: The worker's configuration.
        producer: Sends the blocks.
        commit_log: Shows which blocks have been committed.
        offset_tracker: The worker's positions in the input.
        is_embedded: Whether the broker deletes messages by size.
        clock: The time source.
    """

    def __init__(
        self,
        config: Config,
        *,
        producer: Producer,
        commit_log: CommitLog,
        offset_tracker: OffsetTracker,
        is_embedded: bool,
        clock: Clock,
    ) -> None:
        self._topic = topics.get_repartition_topic(config).name
        self._max_block_bytes = config.kafka.max_message_bytes
        self._producer, self._commit_log = producer, commit_log
        self._offset_tracker, self._is_embedded, self._clock = offset_tracker, is_embedded, clock
        self._batches: deque[SourceBatch] = deque()
        self._chains: dict[int, _Chain] = {}
        self._backlogs: dict[int, _Backlog] = {}

    @property
    def has_batches(self) -> bool:
        """Whether batches wait for stage 2 to catch up. The input must then pause."""
        return bool(self._batches)

    def add_batch(self, source_batch: SourceBatch) -> None:
        """Queue a batch."""
        self._batches.append(source_batch)

    def retain_partitions(self, partitions: set[int]) -> None:
        """Drop the queued batches of all other input partitions."""
        if self._batches:
            self._batches = deque(batch for batch in self._batches if batch.partition in partitions)

    def send_batches(self, table: EntityTableInfo, input_share: float) -> Iterator[SourceBatch]:
        """Send the queued batches that stage 2 has capacity for, and yield each afterwards.

        Args:
            table: The table that the events belong to.
            input_share: The share of the input partitions that this worker reads.
        """
        while self._batches and self._has_capacity(table, input_share):
            self._send_blocks(self._batches[0], table)
            yield self._batches.popleft()

    def send_progress(self, table: EntityTableInfo, times: dict[int, float]) -> None:
        """Send the event time of each input partition in `times` to every entity partition."""
        for source, time in times.items():
            chain = self._get_chain(source)
            for partition in range(table.partition_count):
                previous_end = chain.ends.get(partition, START_POSITION)
                block = build_progress_block(table.number, source, previous_end, time)
                self._producer.send(self._topic, [None], [encode_block(block)], partition=partition)

    def _has_capacity(self, table: EntityTableInfo, input_share: float) -> bool:
        backlogs = [self._update_backlog(table, p) for p in range(table.partition_count)]
        min_time = self._clock.get_monotonic_time() - MAX_UNCOMMITTED_SECONDS
        if any(backlog.blocks and backlog.blocks[0].sent_at < min_time for backlog in backlogs):
            return False
        max_byte_count = max(backlog.byte_count for backlog in backlogs)
        return not self._is_embedded or max_byte_count <= EMBEDDED_WINDOW_BYTES * input_share

    def _update_backlog(self, table: EntityTableInfo, partition: int) -> _Backlog:
        """Remove the blocks that are committed, or whose input will be read again."""
        backlog = self._backlogs.setdefault(partition, _Backlog())
        commit_key = table.number, self._commit_log.get_version(partition)
        if commit_key != backlog.commit_key:
            commit = self._commit_log.get_commit(table, partition)
            backlog.commit_key = commit_key
            backlog.committed = commit.deduplicator if commit else Deduplicator()
        while backlog.blocks:
            chain, end, byte_count, _ = backlog.blocks[0]
            is_pending = end > backlog.committed.get_watermark(chain.source_partition)
            if is_pending and self._is_current(chain):
                break
            backlog.blocks.popleft()
            backlog.byte_count -= byte_count
        return backlog

    def _is_current(self, chain: _Chain) -> bool:
        return self._offset_tracker.partitions.get(chain.source_partition) is chain.tracker

    def _get_chain(self, source_partition: int) -> _Chain:
        chain = self._chains.get(source_partition)
        if chain is None or not self._is_current(chain):
            chain = _Chain(source_partition, self._offset_tracker.partitions[source_partition], {})
            self._chains[source_partition] = chain
        return chain

    def _send_blocks(self, source_batch: SourceBatch, table: EntityTableInfo) -> None:
        source, now = source_batch.partition, self._clock.get_monotonic_time()
        chain = self._get_chain(source)
        builder = BlockBuilder(
            source_batch, table.number, self._max_block_bytes, table.schema_version
        )
        ends = {}
        for partition, items in builder.group_items(table.partition_count):
            backlog, previous_end = self._backlogs[partition], chain.ends.get(partition)
            for end, data in builder.encode_items(items, previous_end or START_POSITION):
                if end > backlog.committed.get_watermark(source):  # otherwise it is a duplicate
                    self._producer.send(self._topic, [None], [data], partition=partition)
                    backlog.blocks.append(_SentBlock(chain, end, len(data), now))
                    backlog.byte_count += len(data)
                ends[partition] = end
        chain.ends.update(ends)  # not earlier: after an error, the whole batch is sent again
