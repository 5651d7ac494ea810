"""Converts stored entities to other aggregates. Those that continue keep their state."""

import numpy as np

from streamkm.config.entities import EntitiesConfig
from streamkm.entities.layout import Header, StateLayout
from streamkm.entities.settings import EntitySettings
from streamkm.entities.table import EntityBlock, EntityTable
from streamkm.features.baselines import copy_series
from streamkm.features.changes import NO_SOURCE, FeatureChange
from streamkm.features.schema import Schema


def create_table(schema: Schema) -> EntityTable:
    """Return an empty table for the aggregates of `schema`."""
    return EntityTable(EntitySettings.from_schema(schema, EntitiesConfig(), has_times=True).specs)


def convert_block(block: EntityBlock, change: FeatureChange) -> EntityBlock:
    """Return the entities of `block`, which has the aggregates of `change.old`, with the new ones.

    An aggregate without a source starts empty. The records of a removed one are left out.
    """
    old_layout, table = create_table(change.old).layout, create_table(change.new)
    state = np.tile(table.empty_state, (len(block.state), 1))
    state[:, : len(Header)] = block.state[:, : len(Header)]
    for column, source in enumerate(change.sources.tolist()):
        if source != NO_SOURCE:
            values = block.state[:, _get_state_columns(old_layout, source)]
            state[:, _get_state_columns(table.layout, column)] = values
    copy_series(block.state, state, _match_baselines(change), len(change.old.baseline_columns))
    return table.export_block(table.import_block(EntityBlock(block.ids, state, block.arena)))


def _match_baselines(change: FeatureChange) -> list[int]:
    """Return the old baseline that each new one continues. One with another `log` starts anew."""
    old, new = change.old, change.new
    indices = {(c, old.log_mask[c]): index for index, c in enumerate(old.baseline_columns)}
    return [
        indices.get((change.sources[c], new.log_mask[c]), NO_SOURCE) for c in new.baseline_columns
    ]


def _get_state_columns(layout: StateLayout, column: int) -> slice:
    offsets = [*layout.columns["offset"].tolist(), layout.baseline_offset]
    return slice(offsets[column], offsets[column + 1])
