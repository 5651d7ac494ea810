"""Reads a partition of the changelog: to restore its entities, and to find obsolete blocks."""

import msgspec

from streamkm.entities.index import ABSENT
from streamkm.entities.table import EntityTable
from streamkm.errors import SnapshotError
from streamkm.features.string_column import StringColumn
from streamkm.kafka.base import MessageBatch
from streamkm.storage import chunks
from streamkm.storage.entities.commit import SEED_EPOCH, BlockId, EntityCommit
from streamkm.storage.entities.versions import BlockConverter
from streamkm.storage.snapshot import decode_section


class ChangelogBlock(msgspec.Struct):
    """The payload of a block. `entities` is empty, or the result of `codec.encode_block`."""

    deleted_ids: list[bytes] = []
    entities: bytes = b""
    schema_version: int = 0  # see `EntityTableInfo`


def make_missing_block_error(topic: str, partition: int, block_id: BlockId) -> SnapshotError:
    """Return the error for a block of the latest commit that is not in the changelog."""
    return SnapshotError(
        f"{topic}/{partition} has lost the block {block_id.format_name()}, so its entities cannot "
        "be restored. The topic needs cleanup.policy=compact, and the embedded broker keeps only "
        "5 MiB a partition. Rebuild the entities with `streamkm model reset --replay`."
    )


class TableRestorer:
    """Applies the blocks of `commit` to an empty `table`, and skips all other messages.

    Attributes:
        next_block_id: The block that it waits for; None once the table is restored.
    """

    def __init__(self, commit: EntityCommit, table: EntityTable, converter: BlockConverter) -> None:
        self._converter = converter
        self._table, self._block_ids = table, commit.iterate_block_ids()
        self._assembler = chunks.ChunkAssembler()
        self.next_block_id = next(self._block_ids, None)

    def apply_messages(self, messages: MessageBatch) -> None:
        """Process the next messages from the commit's `start_offset`, or raise SnapshotError."""
        for key, value in zip(messages.keys, messages.values, strict=True):
            if self.next_block_id is None:
                return
            is_next = key and value and BlockId.parse_key(key) == self.next_block_id
            if is_next and (payload := self._assembler.add_message(key or b"", value or b"")):
                self._apply_block(decode_section("changelog", payload, ChangelogBlock))
                self.next_block_id = next(self._block_ids, None)

    def _apply_block(self, block: ChangelogBlock) -> None:
        table = self._table
        delete_ids(table, block.deleted_ids)
        if block.entities:
            table.import_block(
                self._converter.decode_entities(block.entities, block.schema_version, table.layout)
            )


def delete_ids(table: EntityTable, ids: list[bytes]) -> None:
    """Delete the entities with these canonical ids, if `table` has them."""
    if ids:
        rows = table.index.find_rows(StringColumn.from_items(list(set(ids))))
        table.delete_rows(rows[rows != ABSENT])


class BlockCollector:
    """Tracks the keys without a tombstone, including those that stale owners have written.

    Args:
        commit: The commit from whose `start_offset` the partition is read.
    """

    def __init__(self, commit: EntityCommit) -> None:
        self._next_offset = commit.changelog.start_offset
        self._live_keys: dict[bytes, tuple[BlockId, int]] = {}  # with its offset, ascending
        self._obsolete_keys: list[bytes] = []
        self._first_block_id = _get_first_block_id(commit)

    @property
    def start_offset(self) -> int:
        """An offset that precedes every key without a tombstone, and every later write."""
        return next((offset for _, offset in self._live_keys.values()), self._next_offset)

    def apply_messages(self, messages: MessageBatch) -> None:
        """Process the next messages of the partition."""
        self._next_offset = messages.offsets[-1] + 1
        for offset, key, value in zip(
            messages.offsets, messages.keys, messages.values, strict=True
        ):
            if key and value is None:
                self._live_keys.pop(key, None)
            elif key and (block_id := BlockId.parse_key(key)):
                self._live_keys.setdefault(key, (block_id, offset))
                if block_id < self._first_block_id:
                    self._obsolete_keys.append(key)

    def pop_obsolete_keys(self, durable_commit: EntityCommit) -> list[bytes]:
        """Return the keys of the blocks before the first of `durable_commit`, once each."""
        previous_id, first_id = self._first_block_id, _get_first_block_id(durable_commit)
        keys, self._obsolete_keys = self._obsolete_keys, []
        if first_id > previous_id:
            self._first_block_id = first_id
            live_keys = self._live_keys.items()
            keys += [key for key, (block_id, _) in live_keys if previous_id <= block_id < first_id]
        return [key for key in keys if key in self._live_keys]


def _get_first_block_id(commit: EntityCommit) -> BlockId:
    return next(commit.iterate_block_ids(), BlockId(commit.table_number, SEED_EPOCH, 0))
