"""The `EntityStore` of a group. It reads the changelog, so it works with or without workers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from streamkm.config import Config
from streamkm.entities import records
from streamkm.entities.partition import EntityPartition
from streamkm.entities.settings import EntitySettings
from streamkm.errors import SnapshotError, TransportError
from streamkm.kafka import create_cluster
from streamkm.kafka.base import MessageBatch, Transport
from streamkm.storage import topics
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.entities.changelog_reader import (
    TableRestorer,
    delete_ids,
    make_missing_block_error,
)
from streamkm.storage.entities.commit import EntityCommit
from streamkm.storage.entities.commit_log import CommitLog
from streamkm.storage.entities.event_blocks import build_deletion_block, decode_block, encode_block
from streamkm.storage.entities.partitioner import compute_partition
from streamkm.storage.entities.table_info import get_count_key
from streamkm.storage.entities.versions import BlockConverter
from streamkm.storage.model_lookup import load_sections
from streamkm.storage.segment_names import get_current_names
from streamkm.timing import Clock

log = logging.getLogger(__name__)

_DELETION_KEY = b"delete"  # of a block from this store; the blocks of workers have no key
_COMMIT_WAIT_SECONDS = 3.0  # a running worker commits within it, unless it is over its budget
_POLL_TIMEOUT, _MAX_POLL_MESSAGES = 0.1, 1024


@contextmanager
def open_group_entities(config: Config) -> Iterator[GroupEntityStore]:
    """Connect to the group of `config`. Raises SnapshotError if it has no entities."""
    checkpoint = ModelCheckpoint.from_sections(load_sections(config, None))
    with ExitStack() as stack:
        transport = stack.enter_context(closing(create_cluster(config.kafka)))
        yield GroupEntityStore(config, checkpoint, transport, stack, Clock())


class GroupEntityStore:
    """Reads the latest commit of each entity partition, and holds one partition at a time.

    Args:
        config: The group's configuration.
        checkpoint: The group's latest snapshot.
        transport: The cluster.
        stack: Closes the clients.
        clock: Measures the timeouts.
    """

    def __init__(
        self,
        config: Config,
        checkpoint: ModelCheckpoint,
        transport: Transport,
        stack: ExitStack,
        clock: Clock,
    ) -> None:
        self.schema, table = checkpoint.schema, checkpoint.progress.entity_table
        if table is None or self.schema.id_field is None:
            raise SnapshotError(
                f"The group {config.kafka.group} holds no entities. They need an id_field and a "
                "feature with an aggregate."
            )
        self._config, self._table, self._clock = config, table, clock
        self._offsets, self.partition_count = checkpoint.progress.offsets, table.partition_count
        self._settings = EntitySettings.from_schema(self.schema, config.entities, has_times=True)
        scorer = checkpoint.model.state.scorer
        self._names = {
            (cluster, int(scorer.generations[cluster])): name
            for cluster, name in get_current_names(checkpoint.segment_names, scorer).items()
        }
        self._producer = stack.enter_context(closing(transport.create_producer()))
        names = [topic.name for topic in topics.get_partitioned_topics(config, 1)]
        self._readers = {n: stack.enter_context(closing(transport.create_reader(n))) for n in names}
        self._repartition_topic, self._changelog_topic, commits_topic = names
        self._commit_log = CommitLog(
            commits_topic,
            self._readers[commits_topic],
            self._producer,
            config.kafka.max_message_bytes,
            clock,
        )
        while not self._commit_log.poll(table.partition_count):
            pass
        self._count_deadline = clock.get_monotonic_time() + _COMMIT_WAIT_SECONDS

    def get_entity(self, entity_id: bytes) -> dict[str, Any] | None:
        """Return the entity's JSON object, or None for an unknown id."""
        partition = self.load_partition(compute_partition(entity_id, self.partition_count))
        return records.find_record(partition, entity_id, self.schema, self._names)

    def iterate_records(self, cluster: int | None) -> Iterator[records.EntityRecords]:
        """Yield every entity, or those in `cluster`, in chunks of bounded size."""
        for index in range(self.partition_count):
            partition = self.load_partition(index)
            yield from records.iterate_records(partition, self.schema, self._names, cluster)

    def delete_entity(self, entity_id: bytes) -> bool:
        """Append a deletion to the repartition topic. Return False if no commit has the entity."""
        is_known = self.get_entity(entity_id) is not None  # if not, it may be uncommitted
        index = compute_partition(entity_id, self.partition_count)
        block = encode_block(build_deletion_block(self._table.number, entity_id))
        offset = self._producer.send_and_wait(
            self._repartition_topic,
            index,
            _DELETION_KEY,
            block,
            self._config.kafka.delivery_timeout,
        )
        deadline = self._clock.get_monotonic_time() + _COMMIT_WAIT_SECONDS
        commit = self._wait_for_commit(index, lambda c: c.repartition_offset > offset, deadline)
        if is_known and commit.repartition_offset <= offset:
            log.warning(
                "The deletion is stored. A worker will apply it to the topics when it runs."
            )
        return is_known

    def fetch_commit(self, index: int) -> EntityCommit:
        """Return the latest commit of an entity partition."""
        self._commit_log.poll(self.partition_count, _POLL_TIMEOUT)
        if (commit := self._commit_log.get_commit(self._table, index)) is None:
            raise SnapshotError("The group's entities have just been replaced. Try again.")
        return commit

    def load_partition(self, index: int) -> EntityPartition:
        """Restore an entity partition, without the entities whose deletion is pending.

        Raises:
            SnapshotError: The changelog has lost a block.
        """
        counted = self._offsets.get(get_count_key(index), 0)
        missing_block_id = None
        while True:
            commit = self._wait_for_commit(
                index, lambda commit: commit.event_count >= counted, self._count_deadline
            )
            partition = EntityPartition(self._settings, index=index)
            if commit.partition_state:
                partition.restore_state(commit.partition_state)
            restorer = TableRestorer(commit, partition.table, BlockConverter(self._table))
            for messages in self._read_to_end(
                self._changelog_topic, index, commit.changelog.start_offset
            ):
                restorer.apply_messages(messages)
            if restorer.next_block_id is None:
                break
            if restorer.next_block_id == missing_block_id:  # so no later commit made it obsolete
                raise make_missing_block_error(self._changelog_topic, index, missing_block_id)
            missing_block_id = restorer.next_block_id
        if commit.event_count < counted:
            uncommitted_count = counted - commit.event_count
            log.warning(
                "The last %d events of partition %d have no commit yet.", uncommitted_count, index
            )
        for messages in self._read_to_end(
            self._repartition_topic, index, commit.repartition_offset
        ):
            for key, value in zip(messages.keys, messages.values, strict=True):
                if key == _DELETION_KEY and value:
                    delete_ids(partition.table, [id_ for _, id_ in decode_block(value).tombstones])
        return partition

    def _wait_for_commit(
        self, index: int, is_sufficient: Callable[[EntityCommit], bool], deadline: float
    ) -> EntityCommit:
        """Return a partition's latest commit, once it `is_sufficient` or at the `deadline`."""
        while True:
            commit = self.fetch_commit(index)
            if is_sufficient(commit) or self._clock.get_monotonic_time() >= deadline:
                return commit

    def _read_to_end(self, topic: str, index: int, start_offset: int) -> Iterator[MessageBatch]:
        """Yield the messages of a partition from `start_offset` to its present end."""
        reader, timeout = self._readers[topic], self._config.kafka.request_timeout
        end_offset, last_read_at = (
            reader.fetch_offset_range(index)[1],
            self._clock.get_monotonic_time(),
        )
        reader.seek(index, start_offset)
        while reader.get_position(index) < end_offset:
            if batches := reader.poll(_MAX_POLL_MESSAGES, _POLL_TIMEOUT):
                yield from batches
                last_read_at = self._clock.get_monotonic_time()
            elif self._clock.get_monotonic_time() - last_read_at > timeout:
                raise TransportError(reader.get_connection_error() or f"Cannot read {topic}.")
        reader.pause([index])
