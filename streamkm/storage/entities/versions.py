"""Reads the blocks that a group wrote before its features changed.

A change of features rewrites no topic. Each block has the number of changes before it, and is
converted through every later one when it is read.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from streamkm.entities import conversion
from streamkm.entities.codec import decode_block
from streamkm.entities.layout import StateLayout
from streamkm.entities.table import EntityBlock
from streamkm.errors import ConfigError
from streamkm.features.changes import FeatureChange, select_columns
from streamkm.features.schema import Schema
from streamkm.storage.entities.event_blocks import EventBlock
from streamkm.storage.entities.table_info import EntityTableInfo


class BlockConverter:
    """Converts blocks to the current features of `table`.

    Each method raises ConfigError for a block with newer features, which makes a worker restart.
    """

    def __init__(self, table: EntityTableInfo) -> None:
        self._table = table

    @cached_property
    def _changes(self) -> list[FeatureChange]:
        schemas = map(Schema.from_bytes, (*self._table.earlier_schemas, self._table.schema))
        return [FeatureChange(old, new) for old, new in pairwise(schemas)]

    def decode_entities(self, data: bytes, version: int, layout: StateLayout) -> EntityBlock:
        """Decode a changelog block of the schema `version`, for a table with the given `layout`."""
        changes = self._list_changes(version)
        block = decode_block(
            data, conversion.create_table(changes[0].old).layout if changes else layout
        )
        for change in changes:
            block = conversion.convert_block(block, change)
        return block

    def convert_events(self, block: EventBlock) -> EventBlock:
        """Convert `block` in place, and return it. Its events add nothing to a new aggregate."""
        for change in self._list_changes(block.schema_version):
            rows = np.frombuffer(block.rows).reshape(-1, change.old.width)
            block.rows = select_columns(rows, change.sources).tobytes()
        return block

    def _list_changes(self, version: int) -> list[FeatureChange]:
        if version > self._table.schema_version:
            raise ConfigError("The group's features have just changed. Try again.")
        return self._changes[version:]
