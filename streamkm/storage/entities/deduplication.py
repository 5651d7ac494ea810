"""Selects the events of an entity partition's blocks that have not been aggregated before."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.storage.entities.event_blocks import (
    COMMAND_SOURCE,
    START_POSITION,
    EventBlock,
    Position,
    merge_blocks,
)


class _BlockGroup(NamedTuple):
    """Blocks that form one batch, and the position of their first new item."""

    start: Position
    blocks: list[EventBlock]


class Deduplicator(msgspec.Struct):
    """The deduplication state of one entity partition. It is stored in each commit.

    Attributes:
        watermarks: By input partition, the position before which every item has been accepted.
        resumed_sources: None unless blocks were lost. Then the input partitions that have had a
            block accepted since. The next block of any other may follow a gap.
    """

    watermarks: dict[int, Position] = {}
    resumed_sources: set[int] | None = None

    def get_watermark(self, source_partition: int) -> Position:
        """Return the position before which the items of an input partition are duplicates."""
        return self.watermarks.get(source_partition, START_POSITION)

    def record_loss(self) -> None:
        """Accept one gap in each input partition, after retention has deleted unread blocks."""
        self.resumed_sources = set()

    def record_batch(self, source_batch: SourceBatch) -> None:
        """Advance a watermark past a batch of events that a copy of this object has selected."""
        batch = source_batch.batch
        offset = int(source_batch.get_offsets(batch.message_indices[-1]))
        self._advance_watermark(source_batch.partition, (offset, int(batch.row_indices[-1]) + 1))

    def _advance_watermark(self, source_partition: int, position: Position) -> None:
        self.watermarks[source_partition] = position
        if self.resumed_sources is not None:
            self.resumed_sources.add(source_partition)

    def select_batches(
        self, blocks: Iterable[EventBlock], schema: Schema, max_events: int
    ) -> list[SourceBatch]:
        """Return the new items of `blocks`, and advance the watermarks.

        A block that follows an undelivered one is dropped. Its writer has received a delivery
        error, and reads the input of both again.

        Args:
            blocks: Consecutive blocks of the repartition topic.
            schema: The features.
            max_events: Blocks of one input partition are merged into batches of about this size.
        """
        groups: list[_BlockGroup] = []
        open_groups: dict[int, tuple[_BlockGroup, int]] = {}  # by source, with the event count
        for block in blocks:
            source = block.source_partition
            watermark = self.get_watermark(source)
            if source == COMMAND_SOURCE:  # no event may be reordered across the deletion
                groups.append(_BlockGroup(START_POSITION, [block]))
                open_groups.clear()
            elif block.end > watermark and not self.follows_gap(block):
                group, event_count = open_groups.get(source, (None, 0))
                if (
                    group is None
                    or event_count >= max_events
                    or block.start < watermark
                    or block.arrow_id_type != group.blocks[0].arrow_id_type
                ):
                    group, event_count = _BlockGroup(watermark, []), 0
                    groups.append(group)
                group.blocks.append(block)
                open_groups[source] = group, event_count + block.event_count
                self._advance_watermark(source, block.end)
        return [merge_blocks(group.blocks, schema, group.start) for group in groups]

    def follows_gap(self, block: EventBlock) -> bool:
        """Return whether the predecessor of `block` has not been accepted."""
        source = block.source_partition
        is_gap_expected = self.resumed_sources is not None and source not in self.resumed_sources
        return block.previous_end > self.get_watermark(source) and not is_gap_expected
