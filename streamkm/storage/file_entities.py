"""The snapshot sections in which a file run stores its entities."""

from collections.abc import Iterator

import msgspec
import numpy as np

from streamkm.entities.clock import EntityClock
from streamkm.entities.codec import decode_block, encode_block
from streamkm.entities.conversion import convert_block, create_table
from streamkm.entities.index import ABSENT
from streamkm.entities.layout import Header, StateLayout
from streamkm.entities.partition import EntityPartition
from streamkm.entities.settings import EntitySettings
from streamkm.entities.sweep import SLICE_ROWS
from streamkm.entities.table import UNASSIGNED, EntityBlock
from streamkm.entities.transitions import Transitions
from streamkm.errors import InputError
from streamkm.features.changes import FeatureChange
from streamkm.features.string_column import StringColumn
from streamkm.storage.snapshot import Sections, decode_section

STATE_SECTION = "entities"  # the result of `EntityPartition.encode_state`
_BLOCK_PREFIX, _LAST_LINE_SECTION = f"{STATE_SECTION}/", f"{STATE_SECTION}-last-line"


class _LastLine(msgspec.Struct):
    """What is needed to undo the events of an unterminated last line."""

    ids: list[bytes]  # of its events
    block: bytes  # those entities before it
    clock: EntityClock  # before it


class FileEntities:
    """The partition of a file run, restored from the `sections` of its model file.

    Attributes:
        partition: The entities.
        retraction_transitions: Those of the entities that `retract_last_line` has deleted.
    """

    def __init__(self, settings: EntitySettings, sections: Sections) -> None:
        """Restore the entities, if there are any. Raises SnapshotError if they are corrupt."""
        self.partition = EntityPartition(settings)
        self.retraction_transitions: Transitions | None = None
        self._last_line: _LastLine | None = None
        if STATE_SECTION in sections:
            self.partition.restore_state(sections[STATE_SECTION])
        if _LAST_LINE_SECTION in sections:
            data = sections[_LAST_LINE_SECTION]
            self._last_line = decode_section(_LAST_LINE_SECTION, data, _LastLine)
        for block in iterate_blocks(sections, self.partition.table.layout):
            self.partition.table.import_block(block)

    def replace_sections(self, sections: Sections) -> Sections:
        """Return `sections` with the current entities, in blocks of bounded size."""
        table = self.partition.table
        sections = {k: v for k, v in sections.items() if not k.startswith(STATE_SECTION)}
        sections[STATE_SECTION] = self.partition.encode_state()
        if self._last_line:
            sections[_LAST_LINE_SECTION] = msgspec.msgpack.encode(self._last_line)
        for start in range(0, table.index.row_count, SLICE_ROWS):
            block = table.export_block(table.index.list_rows(start, start + SLICE_ROWS))
            sections[f"{_BLOCK_PREFIX}{start}"] = encode_block(block)
        return sections

    def delete_entity(self, entity_id: bytes) -> None:
        """Delete an entity, and any copy of it from before an unterminated line."""
        self.partition.delete_entities(StringColumn.from_items([entity_id]))
        if self._last_line and entity_id in self._last_line.ids:
            self._last_line = None

    def record_last_line(self, ids: StringColumn) -> None:
        """Prepare to undo the next events, which have the canonical `ids`."""
        table = self.partition.table
        rows = table.index.find_rows(ids)
        self._last_line = _LastLine(
            ids=[ids.get_bytes(index) for index in range(len(ids))],
            block=encode_block(table.export_block(np.unique(rows[rows != ABSENT]))),
            clock=self.partition.state.clock,
        )

    def retract_last_line(self, input_name: str) -> None:
        """Undo the events of the last line, which has grown. Their entities keep their segments.

        Raises:
            InputError: The entities have changed since that line.
        """
        line, state, table = self._last_line, self.partition.state, self.partition.table
        if line is None or line.clock.event_count + len(line.ids) != state.clock.event_count:
            raise InputError(
                f"The last line of {input_name} was incomplete when the model counted it, and the "
                "entities have changed since, so it cannot be undone. Put the rows after it in a "
                "new file, or give --model another path."
            )
        block = decode_block(line.block, table.layout)
        rows, membership = table.index.find_rows(block.ids), slice(Header.CLUSTER, len(Header))
        block.state[:, Header.CLUSTER] = UNASSIGNED  # if it has expired since
        block.state[rows != ABSENT, membership] = table.state[rows[rows != ABSENT], membership]
        table.import_block(block)
        new_ids = set(line.ids) - set(map(block.ids.get_bytes, range(len(rows))))
        self.retraction_transitions = self.partition.delete_entities(
            StringColumn.from_items(sorted(new_ids))
        )
        state.clock, state.final_event_count, self._last_line = line.clock, 0, None


def convert_sections(sections: Sections, change: FeatureChange) -> Sections:
    """Return `sections` with the aggregates of `change.new` for each stored entity."""
    layout, converted = create_table(change.old).layout, dict(sections)

    def convert_data(data: bytes) -> bytes:
        return encode_block(convert_block(decode_block(data, layout), change))

    for name, data in sections.items():
        if name.startswith(_BLOCK_PREFIX):
            converted[name] = convert_data(data)
        elif name == _LAST_LINE_SECTION:
            line = decode_section(name, data, _LastLine)
            line.block = convert_data(line.block)
            converted[name] = msgspec.msgpack.encode(line)
    return converted


def iterate_blocks(sections: Sections, layout: StateLayout) -> Iterator[EntityBlock]:
    """Yield the stored blocks, if there are any. Raises SnapshotError if one is corrupt."""
    for name, data in sections.items():
        if name.startswith(_BLOCK_PREFIX):
            yield decode_block(data, layout)
