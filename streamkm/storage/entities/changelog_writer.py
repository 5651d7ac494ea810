"""Writes the changed entities of one partition to the changelog, with a rolling rewrite.

Each write also copies the next rows of the table. When such a pass has covered every row, all
blocks from before the pass are obsolete. A restore therefore reads at most two passes.
"""

import math
from itertools import batched

import msgspec
import numpy as np

from streamkm.entities.codec import encode_block
from streamkm.entities.index import RowIndices
from streamkm.entities.partition import EntityPartition
from streamkm.kafka.base import Producer
from streamkm.storage import chunks
from streamkm.storage.entities.changelog_reader import ChangelogBlock
from streamkm.storage.entities.commit import BlockId, BlockRange, ChangelogIndex, EntityCommit

BLOCK_ROWS = 8192  # about one message of 1 MB, for six aggregates
# A pass takes at most this long, so that the blocks with a deleted entity's data become obsolete.
_PASS_SECONDS = 1200.0
# Each new owner starts a new pass. If that has let the blocks exceed one of these limits, the pass
# is completed in a few writes. Uninterrupted passes stay below 2 passes and 4 rows an entity.
_MAX_BLOCK_AGE, _MAX_ROWS_PER_ENTITY = 3 * _PASS_SECONDS, 5
_OVERDUE_PASS_WRITES = 8


class BlockSender:
    """Sends blocks with consecutive numbers to one partition of the changelog.

    Args:
        producer: Sends the messages.
        topic: The changelog topic.
        partition: The entity partition.
        first_block_id: The id of the first block.
        max_message_bytes: A larger block is split.
        schema_version: The `EntityTableInfo.schema_version` of the entities.

    Attributes:
        next_block_id: The id of the next block.
        byte_count: The size of the blocks sent.
    """

    def __init__(
        self,
        producer: Producer,
        *,
        topic: str,
        partition: int,
        first_block_id: BlockId,
        max_message_bytes: int,
        schema_version: int = 0,
    ) -> None:
        self._producer, self._topic, self._partition = producer, topic, partition
        self._max_message_bytes, self._schema_version = max_message_bytes, schema_version
        self.next_block_id, self.byte_count = first_block_id, 0

    def wait_for_capacity(self, timeout: float) -> None:
        """Flush the producer if its buffer is full, which bounds the memory of a large write."""
        if self._producer.is_full():
            self._producer.flush(timeout)

    def send_block(self, block: ChangelogBlock) -> None:
        """Send the next block."""
        block.schema_version = self._schema_version
        block_id, payload = self.next_block_id, msgspec.msgpack.encode(block)
        messages = chunks.split_payload(block_id.format_name(), payload, self._max_message_bytes)
        self._producer.send(self._topic, *messages, partition=self._partition)
        self.next_block_id = block_id._replace(number=block_id.number + 1)
        self.byte_count += len(payload)

    def send_tombstones(self, keys: list[bytes]) -> None:
        """Delete obsolete messages."""
        if keys:
            self._producer.send(self._topic, keys, [None] * len(keys), partition=self._partition)


class ChangelogWriter:
    """Writes the changes of `partition` since `commit`, through a `sender` for a new epoch."""

    def __init__(
        self, partition: EntityPartition, commit: EntityCommit, sender: BlockSender, now: float
    ) -> None:
        self._partition, self._sender = partition, sender
        index = commit.changelog
        self._inherited_ranges, self._row_count = index.ranges, index.row_count
        self._oldest_time = index.oldest_time if index.ranges else now
        self._first_number = 0  # of this epoch's first block that is not obsolete
        self._written_at = now
        # These remain after a timeout, for the next write.
        self._unsent_rows: RowIndices = np.zeros(0, np.int64)
        self._unsent_deletions: list[bytes] = []
        self._start_pass(now)

    def is_pass_overdue(self, now: float) -> bool:
        """Return whether writes are due without changes, at the wall time `now`."""
        max_row_count = _MAX_ROWS_PER_ENTITY * len(self._partition.table) + BLOCK_ROWS
        return now - self._oldest_time > _MAX_BLOCK_AGE or self._row_count > max_row_count

    def write_changes(self, now: float, timeout: float) -> None:
        """Send the changes and the next part of the pass, in at least one block.

        Args:
            now: The wall time.
            timeout: The seconds to wait each time that the producer's buffer is full.

        Raises:
            TransportError: The buffer stayed full. The next call sends the rest.
        """
        changes, table = self._partition.take_changes(), self._partition.table
        rewritten_rows = self._advance_pass(len(changes.rows), now)
        self._unsent_rows = _merge_rows(self._unsent_rows, changes.rows, rewritten_rows)
        self._unsent_deletions += changes.deleted_ids
        for ids in batched(self._unsent_deletions, BLOCK_ROWS, strict=False):
            self._send_block(ChangelogBlock(deleted_ids=list(ids)), len(ids))
        self._unsent_deletions = []
        if not len(self._unsent_rows):  # a broker closes a log segment only on a write
            self._send_block(ChangelogBlock(), 0)
        while len(rows := self._unsent_rows[:BLOCK_ROWS]):
            self._sender.wait_for_capacity(timeout)
            rows = rows[table.index.is_occupied(rows)]
            entities = encode_block(table.export_block(rows))
            self._send_block(ChangelogBlock(entities=entities), len(rows))
            self._unsent_rows = self._unsent_rows[BLOCK_ROWS:]
        if self._next_pass_row >= table.index.row_count:
            self._inherited_ranges, self._first_number = (), self._pass_first_number
            self._row_count, self._oldest_time = self._pass_row_count, self._pass_start_time
            self._start_pass(now)

    def build_index(self, start_offset: int) -> ChangelogIndex:
        """Return the blocks that restore the table as it was at the last `write_changes`."""
        _, epoch, next_number = self._sender.next_block_id
        return ChangelogIndex(
            ranges=(*self._inherited_ranges, BlockRange(epoch, self._first_number, next_number)),
            start_offset=start_offset,
            row_count=self._row_count,
            oldest_time=self._oldest_time,
        )

    def _start_pass(self, now: float) -> None:
        self._pass_first_number, self._pass_start_time = self._sender.next_block_id.number, now
        self._next_pass_row = self._pass_row_count = 0

    def _advance_pass(self, changed_count: int, now: float) -> RowIndices:
        """Return the next rows of the pass: one for each changed row, and more as time passes."""
        table_rows = self._partition.table.index.row_count
        share = max(now - self._written_at, 0) / _PASS_SECONDS
        if self.is_pass_overdue(now):
            share = max(share, 1 / _OVERDUE_PASS_WRITES)
        start = self._next_pass_row
        self._next_pass_row = min(start + changed_count + math.ceil(share * table_rows), table_rows)
        self._written_at = now
        return np.arange(start, self._next_pass_row)

    def _send_block(self, block: ChangelogBlock, row_count: int) -> None:
        self._sender.send_block(block)
        self._row_count += row_count
        self._pass_row_count += row_count


def _merge_rows(*ascending_rows: RowIndices) -> RowIndices:
    """Return the union. A stable sort merges ascending runs in linear time."""
    rows = np.sort(np.concatenate(ascending_rows), kind="stable")
    return rows[np.diff(rows, prepend=-1) > 0]
