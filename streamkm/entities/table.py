"""The state of a set of entities, in arrays with one row for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamkm.entities import aggregates
from streamkm.entities.aggregates import Events, Floats, Storage
from streamkm.entities.index import MIN_PREFETCH_ROWS, IdIndex, RowIndices, ensure_capacity
from streamkm.entities.layout import (
    Aggregate,
    AggregateSpec,
    Header,
    RecordList,
    build_state_layout,
)
from streamkm.errors import InputError
from streamkm.features.string_column import StringColumn
from streamkm.model.jit import jit_exact

UNASSIGNED = -1
_MIN_FREE_ARENA = 1 << 10
_CACHE_LINE_VALUES = 8


class EntityLimitError(InputError):
    """The events would add more entities than allowed. None of them was aggregated."""


class EntityBlock(NamedTuple):
    """A self-contained copy of some entities, for storage or transfer."""

    ids: StringColumn
    state: Floats  # (n, StateLayout.width)
    arena: Floats


class EntityTable:
    """Aggregates and segment membership by entity id.

    A row index stays valid until its entity is deleted. Ids are in the form that `normalize_ids`
    returns, and are never empty.

    Args:
        specs: The aggregate of each feature column.

    Attributes:
        index: The row of each id.
        state: The state of each row, of shape (capacity, layout.width). It starts with the
            `Header` columns. Keep no view of it across a call that adds entities.
        empty_state: The state of an entity without events.
    """

    def __init__(self, specs: Sequence[AggregateSpec]) -> None:
        self.layout = build_state_layout(specs)
        self.index = IdIndex()
        self.state = np.zeros((0, self.layout.width))
        self._arena, self._arena_used = np.zeros(0), 0
        columns = self.layout.columns
        self._list_columns = columns[columns["record_width"] > 0]
        self.empty_state = np.zeros(self.layout.width)
        self.empty_state[[Header.LAST_SEEN, Header.CLUSTER]] = -np.inf, UNASSIGNED
        starts_undefined = (columns["aggregate"] > Aggregate.STD) & (columns["record_width"] == 0)
        self.empty_state[columns["offset"][starts_undefined]] = np.nan

    def __len__(self) -> int:
        return len(self.index)

    def add_events(
        self, ids: StringColumn, times: Floats, values: Floats, *, max_new_entities: int
    ) -> tuple[RowIndices, Floats]:
        """Aggregate events in order.

        Args:
            ids: The entity of each event.
            times: Finite epoch seconds, of shape (n,).
            values: What each event contributes to each column, of shape (n, d), or NaN for
                nothing. A `count_distinct` column takes the result of `hash_to_unit_interval`.
            max_new_entities: The number of entities that the events may add.

        Returns:
            The row of each event's entity, and that entity's features just after the event, of
            shape (n, d). Later events of the batch have no effect on them.

        Raises:
            EntityLimitError: The events hold more than `max_new_entities` unknown ids.
        """
        rows, new_rows = self.index.insert_ids(ids)
        ensure_capacity(self.state, self.index.row_count)
        self.state[new_rows] = self.empty_state
        if len(new_rows) > max_new_entities:
            self.index.remove_rows(new_rows)
            raise EntityLimitError(f"{len(new_rows):,} new entities exceed {max_new_entities=:,}.")
        if len(self.state) > MIN_PREFETCH_ROWS:
            _prefetch_rows(self.state, rows)
        events = Events(rows, np.array(times, np.float64), np.array(values, np.float64, order="C"))
        features, added_count = np.empty(values.shape), 0
        while True:
            added_count, self._arena_used = aggregates.add_events(
                self._get_storage(), events, added_count, self._arena_used, features
            )
            if added_count == len(rows):
                return rows, features
            self._compact_arena(0)

    def compute_features(self, rows: RowIndices, now: float) -> Floats:
        """Return the features of `rows` at the event time `now`, of shape (n, d).

        An entity with a later event is evaluated at the time of that event. A count or a sum of
        no events is 0, and any other aggregate of no events is NaN.
        """
        return aggregates.compute_features(self._get_storage(), rows, float(now))

    def delete_rows(self, rows: RowIndices) -> None:
        """Delete the entities in these distinct, occupied rows."""
        self.index.remove_rows(rows)
        self.state[rows] = self.empty_state

    def export_block(self, rows: RowIndices) -> EntityBlock:
        """Return a copy of the entities in these occupied rows."""
        state = self.state.take(rows, axis=0)
        arena = np.empty(self._count_record_values(state))
        aggregates.copy_records(Storage(self.layout.columns, state, self._arena), arena, 0)
        return EntityBlock(self.index.get_ids(rows), state, arena)

    def import_block(self, block: EntityBlock) -> RowIndices:
        """Insert the entities of a block, replacing any with the same ids. Return their rows."""
        state = block.state.copy()
        value_count = self._count_record_values(state)
        if self._arena_used + value_count > len(self._arena):
            self._compact_arena(value_count)
        source = Storage(self.layout.columns, state, block.arena.copy())
        self._arena_used = aggregates.copy_records(source, self._arena, self._arena_used)
        rows, _ = self.index.insert_ids(block.ids)
        ensure_capacity(self.state, self.index.row_count)
        self.state[rows] = state
        return rows

    def _get_storage(self) -> Storage:
        return Storage(self.layout.columns, self.state, self._arena)

    def _count_record_values(self, state: Floats) -> int:
        lengths = state[:, self._list_columns["offset"] + RecordList.LENGTH]
        return int(lengths.sum(axis=0) @ self._list_columns["record_width"])

    def _compact_arena(self, extra_size: int) -> None:
        """Move the live records to a new arena in which each list can be reallocated once."""
        live_size = self._count_record_values(self.state)
        one_record_each = len(self.state) * int(self._list_columns["record_width"].sum())
        arena = np.empty(3 * live_size + one_record_each + extra_size + _MIN_FREE_ARENA)
        self._arena_used = aggregates.copy_records(self._get_storage(), arena, 0)
        self._arena = arena


@jit_exact
def _prefetch_rows(state: Floats, rows: RowIndices) -> float:
    """Load `rows` into the cache, with overlapping misses unlike the updates. Return any sum."""
    total = 0.0
    for row in rows:
        total += state[row, -1]
        for column in range(0, state.shape[1] - 1, _CACHE_LINE_VALUES):
            total += state[row, column]
    return total
