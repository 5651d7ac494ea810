"""Claims, restores, feeds and releases the entity partitions that a worker owns."""

import logging
from contextlib import ExitStack, closing

from streamkm.kafka.base import Reader, Transport
from streamkm.storage import topics
from streamkm.storage.entities.changelog_reader import make_missing_block_error
from streamkm.storage.entities.commit import BlockId
from streamkm.storage.entities.commit_log import CommitLog
from streamkm.storage.entities.table_info import EntityTableInfo
from streamkm.timing import IntervalTimer
from streamkm.worker.entities.task import EntityTask, TaskResources

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.05  # seconds between polls of the commits topic and the changelog
_RESTORE_SLICE_SECONDS = 0.2  # between two polls of the input, which keep the worker in its group
_RESTORE_POLL_TIMEOUT = 0.02
_MAX_POLL_MESSAGES = 1024


class TaskManager:
    """The owner of input partition p runs the task of entity partition p, if there is one.

    Args:
        resources: Passed to each task.
        transport: Creates the readers.
        stack: Closes them.

    Attributes:
        commit_log: The claims and commits of all entity partitions.
        table: The group's table, or None until `commit_log` has been read.
        tasks: The restored partitions.
    """

    def __init__(self, resources: TaskResources, transport: Transport, stack: ExitStack) -> None:
        config, clock = resources.config, resources.clock
        self._resources, self._clock = resources, clock

        def open_reader(topic: str) -> Reader:
            return stack.enter_context(closing(transport.create_reader(topic)))

        commits_topic = topics.get_commits_topic(config).name
        self.commit_log = CommitLog(
            commits_topic,
            open_reader(commits_topic),
            resources.producer,
            config.kafka.max_message_bytes,
            clock,
        )
        self._changelog_topic = topics.get_changelog_topic(config).name
        self._changelog_reader = open_reader(self._changelog_topic)
        self._block_reader = open_reader(topics.get_repartition_topic(config).name)
        self._output_partition_counts = {
            output: transport.fetch_partition_count(topic)
            for output, topic in topics.get_membership_topics(config, resources.schema).items()
        }
        self.table: EntityTableInfo | None = None
        self.tasks: dict[int, EntityTask] = {}
        self._restoring: dict[int, tuple[EntityTask, int]] = {}  # with the changelog's end offset
        self._missing_blocks: dict[int, BlockId] = {}
        self._poll_timer = IntervalTimer(_POLL_INTERVAL, clock)
        self._owned: set[int] = set()

    @property
    def is_restoring(self) -> bool:
        """Whether an owned partition has no task yet."""
        return self.table is None or not self._owned <= self.tasks.keys()

    def sync_with_group(self, table: EntityTableInfo, assigned: set[int] | None) -> None:
        """Read claims and commits, and start, restore or release tasks accordingly.

        Args:
            table: The table in the latest snapshot.
            assigned: The assigned input partitions. With None, as in a rebalance, tasks are kept
                unless they are fenced, since most partitions return to the same worker.
        """
        if assigned is not None:
            self._owned = assigned.intersection(range(table.partition_count))
        if table != self.table:
            self.release_all()
            self.table = None
        elif not (self._poll_timer.is_due() or self._restoring):
            return
        if not self.commit_log.poll(table.partition_count):
            return
        self.table = table
        for partition, task in self._list_all_tasks().items():
            is_revoked = assigned is not None and partition not in assigned
            if is_revoked or self.commit_log.get_epoch(partition) != task.epoch:
                self.release_task(partition)
        if assigned is not None:
            for partition in sorted(self._owned - self._list_all_tasks().keys()):
                self._start_task(table, partition)
        self._read_changelog()

    def poll_blocks(self, timeout: float = 0.0) -> bool:
        """Pass the repartition topic's new messages to the tasks. Return whether there were any."""
        if not self.tasks:
            return False
        batches = self._block_reader.poll(_MAX_POLL_MESSAGES, timeout)
        for messages in batches:
            self.tasks[messages.partition].add_messages(messages)
        if not batches:
            for partition, task in self.tasks.items():
                task.skip_to_offset(self._block_reader.get_position(partition))
        return bool(batches)

    def get_block_lag(self) -> int:
        """Return the number of unread messages in the tasks' repartition partitions."""
        return sum(lag for p, lag in self._block_reader.get_lag().items() if p in self.tasks)

    def fetch_end_offsets(self) -> dict[int, int]:
        """Request the end offset of each task's partition of the repartition topic."""
        return {p: self._block_reader.fetch_offset_range(p)[1] for p in self.tasks}

    def release_task(self, partition: int) -> None:
        """Discard a partition's state. If it is still owned, it is claimed and restored again."""
        self.tasks.pop(partition, None)
        self._restoring.pop(partition, None)
        self._changelog_reader.pause([partition])
        self._block_reader.pause([partition])
        self.commit_log.resign_partition(partition)

    def release_all(self) -> None:
        """Release every task, after a failure that may have lost any of their writes."""
        for partition in self._list_all_tasks():
            self.release_task(partition)

    def _list_all_tasks(self) -> dict[int, EntityTask]:
        return self.tasks | {partition: task for partition, (task, _) in self._restoring.items()}

    def _start_task(self, table: EntityTableInfo, partition: int) -> None:
        if (commit := self.commit_log.get_commit(table, partition)) is None:
            return  # this worker's snapshot is out of date
        if (epoch := self.commit_log.get_epoch(partition)) is None:
            self.commit_log.claim_partition(partition)
            return
        task = EntityTask(
            self._resources,
            index=partition,
            table=table,
            epoch=epoch,
            commit=commit,
            output_partitions={
                output: partition % count for output, count in self._output_partition_counts.items()
            },
        )
        end_offset = self._changelog_reader.fetch_offset_range(partition)[1]
        self._changelog_reader.seek(partition, commit.changelog.start_offset)
        self._restoring[partition] = task, end_offset

    def _read_changelog(self) -> None:
        deadline = self._clock.get_monotonic_time() + _RESTORE_SLICE_SECONDS
        while tasks := self._list_all_tasks():
            timeout = _RESTORE_POLL_TIMEOUT if self._restoring else 0
            batches = self._changelog_reader.poll(_MAX_POLL_MESSAGES, timeout)
            for messages in batches:
                tasks[messages.partition].restorer.apply_messages(messages)
                tasks[messages.partition].collector.apply_messages(messages)
            for task, end_offset in list(self._restoring.values()):
                self._check_restore(task, end_offset)
            if not batches or self._clock.get_monotonic_time() >= deadline:
                return

    def _check_restore(self, task: EntityTask, end_offset: int) -> None:
        partition, block_id = task.index, task.restorer.next_block_id
        if block_id is None:
            task.replay_end = self._block_reader.fetch_offset_range(partition)[1]
            self._block_reader.seek(partition, task.commit.repartition_offset)
            self.tasks[partition] = self._restoring.pop(partition)[0]
            log.info("Restored %d entities of partition %d.", len(task.partition.table), partition)
        elif self._changelog_reader.get_position(partition) >= end_offset:
            # A later owner may have deleted the block. The next claim then finds another commit.
            if self._missing_blocks.get(partition) == block_id:
                raise make_missing_block_error(self._changelog_topic, partition, block_id)
            self._missing_blocks[partition] = block_id
            self.release_task(partition)
