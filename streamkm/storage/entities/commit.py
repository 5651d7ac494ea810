"""The commit of an entity partition. The field names are the stored format."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from streamkm.storage.entities.deduplication import Deduplicator
from streamkm.storage.snapshot import decode_section

COMMIT_SECTION = "entity_commit"
SEED_EPOCH = -1  # of the blocks that hold the entities of a model file


class BlockId(NamedTuple):
    """Identifies a changelog block. Blocks are restored in the order of their ids."""

    table_number: int
    epoch: int
    number: int

    def format_name(self) -> str:
        """Return the name from which `chunks` derives the block's message keys."""
        return "/".join(map(str, self))

    @classmethod
    def parse_key(cls, key: bytes) -> BlockId | None:
        """Return the block that a message key belongs to, or None for any other key."""
        try:
            return cls(*map(int, key.partition(b"#")[0].split(b"/")))
        except TypeError, ValueError:
            return None


class BlockRange(NamedTuple):
    """The blocks of one epoch with a number in [start, stop)."""

    epoch: int
    start: int
    stop: int


class ChangelogIndex(msgspec.Struct, frozen=True):
    """The changelog blocks that restore a partition. All other blocks are ignored.

    Attributes:
        ranges: The blocks, oldest first.
        start_offset: No block that still needs a tombstone, or is in `ranges`, precedes it.
        row_count: The entities and deletions in those blocks, including superseded ones.
        oldest_time: When the first of them was written, in epoch seconds.
    """

    ranges: tuple[BlockRange, ...] = ()
    start_offset: int = 0
    row_count: int = 0
    oldest_time: float = 0.0


class OutputPosition(msgspec.Struct):
    """How far an entity partition's records in the transitions or segments topic are verified.

    Attributes:
        partition: The partition of that topic.
        verified_offset: No entity's last record precedes it and contradicts the table.
        names: The segment names with which every entity has been written; None if one has not.
    """

    partition: int
    verified_offset: int = 0
    names: dict[int, str] | None = None


class EntityCommit(msgspec.Struct):
    """A consistent state of one entity partition. All its outputs have been acknowledged.

    Attributes:
        table_number: The `EntityTableInfo.number` of its table.
        repartition_offset: Every block before it in the repartition topic is aggregated.
        event_count: The aggregated events, without duplicates.
        deduplicator: The input positions up to which events are aggregated.
        partition_state: The result of `EntityPartition.encode_state`, or empty.
        changelog: The blocks that hold the entities.
        outputs: By the name of the topic.
        evidence: The result of `EvidenceLog.to_bytes`.
    """

    table_number: int
    repartition_offset: int
    event_count: int = 0
    deduplicator: Deduplicator = msgspec.field(default_factory=Deduplicator)
    partition_state: bytes = b""
    changelog: ChangelogIndex = ChangelogIndex()
    outputs: dict[str, OutputPosition] = {}
    evidence: bytes = b""

    @classmethod
    def from_bytes(cls, data: bytes) -> EntityCommit:
        """Decode the result of `to_bytes`, or raise SnapshotError."""
        return decode_section(COMMIT_SECTION, data, cls)

    def to_bytes(self) -> bytes:
        """Return the commit as MessagePack."""
        return msgspec.msgpack.encode(self)

    def iterate_block_ids(self) -> Iterator[BlockId]:
        """Yield the id of each block of `changelog`, in order."""
        for epoch, start, stop in self.changelog.ranges:
            yield from (BlockId(self.table_number, epoch, number) for number in range(start, stop))
