"""One partition of entities: aggregation, membership, deletion and sweeps, without I/O.

Workers drive it through `pipeline.entity_processor.EntityProcessor`, and store it themselves:

    save:     `encode_state()`, and `encode_block(table.export_block(rows))` for
              `take_changes().rows`
    restore:  `restore_state(data)`, `table.import_block(decode_block(data, table.layout))` and
              `table.delete_rows(rows)`, none of which counts as a change
"""

import math
from collections import deque
from typing import NamedTuple

import msgspec
import numpy as np

from streamkm.entities.aggregates import Floats
from streamkm.entities.clock import EntityClock
from streamkm.entities.flows import FlowCounts, add_flows
from streamkm.entities.index import ABSENT, RowIndices, ensure_capacity
from streamkm.entities.layout import Header
from streamkm.entities.membership import (
    HYSTERESIS_RATIO,
    SegmentModel,
    count_members,
    update_memberships,
)
from streamkm.entities.schedule import SweepSchedule
from streamkm.entities.settings import EntitySettings
from streamkm.entities.sweep import EVENTS_PER_SLICE, SLICE_ROWS, EntitySample, Sweep
from streamkm.entities.table import UNASSIGNED, EntityLimitError, EntityTable
from streamkm.entities.transitions import Cause, Transitions, list_items
from streamkm.features.ids import hash_to_unit_interval
from streamkm.features.string_column import StringColumn
from streamkm.formats.json.writer import format_integers
from streamkm.model.arrays import Array, decode_msgpack, encode_msgpack
from streamkm.model.scorer import Result
from streamkm.model.summary import SweepSummary

_SEGMENT_COLUMNS = slice(Header.CLUSTER, Header.GENERATION + 1)


class AggregatedEvents(NamedTuple):
    """m events that are in the table."""

    rows: RowIndices  # (m,) of their entities; `ABSENT` without an id
    times: Floats  # (m,) as they were aggregated
    features: Floats  # (m, d) just after each event, in the model's units


class Changes(NamedTuple):
    """What has changed in a table. To replay it, delete the ids and then import the rows."""

    rows: RowIndices  # occupied, ascending
    deleted_ids: list[bytes]


class PartitionState(msgspec.Struct):
    """The stored state of a partition, apart from its table.

    Attributes:
        clock: The accepted event time.
        schedule: The start of the next sweep.
        model_id: The model that the stored memberships refer to.
        swept_generations: The generations to which a finished sweep has assigned every entity.
        final_event_count: The event count at the last final sweeps.
        names: The last name of each (cluster, generation) that an entity may be in.
        flow_counts: The transitions between the segments of that model.
    """

    clock: EntityClock = msgspec.field(default_factory=EntityClock)
    schedule: SweepSchedule = msgspec.field(default_factory=SweepSchedule)
    model_id: str | None = None
    swept_generations: list[int] = []
    final_event_count: int = 0
    names: dict[tuple[int, int], str] = {}
    flow_counts: FlowCounts = {}


class EntityPartition:
    """The entities whose events arrive in one order. Not thread-safe.

    Args:
        settings: The aggregates and the sweep settings.
        index: The partition's number in its sweep summaries.
        partition_count: The number of partitions, also for those summaries.
        max_sample_rows: The size of the sample in a sweep summary.
        tracks_changes: Whether `take_changes` will be called.
        is_reproducible: Whether to cut a batch where a sweep's next slice is due, so that results
            do not depend on the batch size. Otherwise the due slices follow the batch.

    Attributes:
        table: The entities.
        state: Everything else that must be stored.
        other_entity_count: The entities in this worker's other partitions, which count toward
            `max_entities`. The worker updates it.
        expiry_limit: Entities expire as if the time were at most this, since later events may
            still wait in a slower input partition. The worker updates it.
    """

    def __init__(
        self,
        settings: EntitySettings,
        *,
        index: int = 0,
        partition_count: int = 1,
        max_sample_rows: int = 4096,
        tracks_changes: bool = False,
        is_reproducible: bool = True,
    ) -> None:
        self.settings, self.index, self.max_sample_rows = settings, index, max_sample_rows
        self.table, self.state = EntityTable(settings.specs), PartitionState()
        self.other_entity_count, self._partition_count = 0, partition_count
        self.expiry_limit = math.inf
        self._sweeps: deque[Sweep] = deque()
        self._tracks_changes, self._is_reproducible = tracks_changes, is_reproducible
        self._is_changed, self._deleted_ids = np.zeros(0, np.bool_), list[bytes]()

    # Events

    def add_events(
        self,
        ids: StringColumn,
        times: Floats,
        contributions: Floats,
        *,
        message_indices: Array,
        wall_time: float,
        stops_for_sweep: bool = True,
    ) -> AggregatedEvents:
        """Aggregate whole messages in order, at least one, until a sweep or a slice is due.

        Args:
            ids: The canonical ids. An event with an empty one is aggregated alone, and not stored.
            times: (n,) Epoch seconds, or NaN if missing.
            contributions: (n, d) As in `EntityTable.add_events`.
            message_indices: (n,) The message of each event.
            wall_time: The present in epoch seconds, to recognize events from the future.
            stops_for_sweep: False to aggregate all events, while there is no model to sweep with.

        Raises:
            EntityLimitError: The events exceed `max_entities`. None of them was aggregated.
        """
        settings, state = self.settings, self.state
        stop_time, stop_count = math.inf, np.iinfo(np.int64).max
        if self._sweeps and stops_for_sweep and self._is_reproducible:
            stop_count = self._sweeps[0].next_event_count
        elif settings.has_ids and stops_for_sweep and not self._sweeps:
            stop_time, stop_count = state.schedule.get_limits(state.clock, settings.sweep_interval)
        clock, times = state.clock.observe_events(
            times,
            message_indices,
            settings,
            wall_time=wall_time,
            stop_time=stop_time,
            stop_count=stop_count,
        )
        ids = StringColumn(ids.data, ids.offsets[: len(times) + 1])
        rows, features = self._aggregate_events(ids, times, contributions[: len(times)])
        state.clock = clock
        for column in settings.plain_columns:
            features[:, column] = contributions[: len(times), column]
        return AggregatedEvents(rows, times, settings.to_model_units(features))

    def assign_events(
        self, events: AggregatedEvents, result: Result, model: SegmentModel
    ) -> Transitions:
        """Update the memberships, and change `result` to the entities' segments."""
        return self._update_memberships(events, result, model, Cause.EVENT)

    def delete_entities(self, ids: StringColumn) -> Transitions:
        """Delete the entities with these canonical ids. Unknown ids are ignored."""
        rows = self.table.index.find_rows(ids)
        return self._delete_rows(np.unique(rows[rows != ABSENT]), self.state.clock.time)

    # Sweeps

    @property
    def is_sweeping(self) -> bool:
        """Whether a sweep has slices left."""
        return bool(self._sweeps)

    @property
    def is_slice_due(self) -> bool:
        """Whether `sweep_slice` must be called before more events are added."""
        return self.is_sweeping and self.state.clock.event_count >= self._sweeps[0].next_event_count

    def schedule_sweep(self, model: SegmentModel) -> None:
        """Start a sweep if the schedule or a change of `model`'s generations calls for one."""
        settings, state = self.settings, self.state
        if not settings.has_ids:
            return
        self._adopt_model(model)
        if self._sweeps:
            return
        if state.swept_generations != _list_generations(model):
            cause = Cause.MODEL if state.swept_generations else Cause.TIME
            self._sweeps.append(Sweep(cause=cause))
        elif state.schedule.is_due(state.clock, settings.sweep_interval):
            state.schedule.record_sweep(state.clock, len(self.table))
            self._queue_sweep()

    def schedule_final_sweeps(self) -> bool:
        """At the end of an input, let the model learn from the table, and then assign it.

        Returns:
            False if that has been done since the last event.
        """
        if (
            not self.settings.has_ids
            or self.state.final_event_count == self.state.clock.event_count
        ):
            return False
        self.advance_to_final_time()
        self._queue_sweep()
        return True

    def record_final_sweeps(self) -> None:
        """Record that the sweeps of `schedule_final_sweeps` have finished."""
        self.state.final_event_count = self.state.clock.event_count

    def advance_to_final_time(self) -> None:
        """Accept the latest credible event time, at the end of an input."""
        last_seen = self.table.state[: self.table.index.row_count, Header.LAST_SEEN]
        clock = self.state.clock
        self.state.clock = clock.advance_to(clock.compute_final_time(last_seen, self.settings))

    def record_wall_time(self, seconds: float, *, is_idle: bool) -> None:
        """Report `seconds` of live input. If it `is_idle`, event time advances by as much."""
        state = self.state
        state.schedule.add_wall_time(seconds)
        if is_idle and self.settings.has_times:
            state.clock = state.clock.advance_to(state.clock.time + seconds)

    def sweep_slice(self, model: SegmentModel) -> tuple[list[Transitions], SweepSummary | None]:
        """Run the next slice of the sweep. Return its transitions, and at the end the summary."""
        sweep, state, transitions = self._sweeps[0], self.state, []
        if not sweep.next_row:
            sweep.time, sweep.generations = state.clock.time, _list_generations(model)
            sweep.next_event_count = state.clock.event_count
        rows = self.table.index.list_rows(sweep.next_row, sweep.next_row + SLICE_ROWS)
        is_expired = self._find_expired(rows, sweep.time)
        if is_expired.any():
            transitions.append(self._delete_rows(rows[is_expired], sweep.time))
            rows = rows[~is_expired]
        if sweep.sample is not None:
            self._add_to_sample(sweep.sample, rows, sweep.time)
        elif len(rows):
            features = self.settings.to_model_units(self.table.compute_features(rows, sweep.time))
            times = np.maximum(self.table.state[:, Header.LAST_SEEN][rows], sweep.time)
            observations = AggregatedEvents(rows, times, features)
            result = model.scorer.assign_rows(features)
            cause = sweep.cause if self.settings.depends_on_time else Cause.MODEL
            transitions.append(self._update_memberships(observations, result, model, cause))
        sweep.next_row += SLICE_ROWS
        due_count = min(sweep.next_event_count, state.clock.event_count)
        sweep.next_event_count = due_count + EVENTS_PER_SLICE
        if sweep.next_row < self.table.index.row_count:
            return transitions, None
        self._sweeps.popleft()
        if sweep.sample is not None:
            return transitions, self._build_summary(sweep.sample.rows, model)
        state.swept_generations = sweep.generations
        return transitions, self._build_summary(None, model)

    def build_seed_summary(self) -> SweepSummary:
        """Sample the whole table in one step, for a first model."""
        sample, time, rows = (
            self._create_sample(),
            self.state.clock.time,
            self.table.index.list_rows(),
        )
        self._add_to_sample(sample, rows[~self._find_expired(rows, time)], time)
        return self._build_summary(sample.rows, None)

    def count_members(self, model: SegmentModel) -> Array:
        """Return (k,) the number of entities in the current generation of each cluster."""
        return count_members(self.table.state[: self.table.index.row_count], model.scorer)

    # Storage

    def encode_state(self) -> bytes:
        """Return `state`. A sweep in progress is not stored: the restored partition repeats it."""
        state = self.state
        return encode_msgpack(
            msgspec.structs.replace(state, swept_generations=[]) if self._sweeps else state
        )

    def restore_state(self, data: bytes) -> None:
        """Replace `state` with the result of `encode_state`, or raise SnapshotError."""
        self.state = decode_msgpack(data, PartitionState)

    def take_changes(self) -> Changes:
        """Return the changes since the last call. Importing blocks does not count as one."""
        changes = Changes(np.flatnonzero(self._is_changed), self._deleted_ids)
        self._is_changed[changes.rows], self._deleted_ids = False, []
        return changes

    def _queue_sweep(self) -> None:
        """Queue a pass from which the model learns, and then one that assigns with the result."""
        if self.settings.learns_from_entities:
            self._sweeps.append(Sweep(sample=self._create_sample()))
        self._sweeps.append(Sweep())

    def _create_sample(self) -> EntitySample:
        return EntitySample(self.max_sample_rows, width=len(self.settings.specs))

    def _add_to_sample(self, sample: EntitySample, rows: RowIndices, time: float) -> None:
        hashes = hash_to_unit_interval(self.table.index.get_ids(rows))
        indices = sample.select_candidates(hashes)
        features = self.table.compute_features(rows[indices], time)
        sample.add_rows(hashes[indices], self.settings.to_model_units(features))

    def _find_expired(self, rows: RowIndices, time: float) -> Array:
        if math.isinf(self.settings.ttl):
            return np.zeros(len(rows), np.bool_)
        last_seen = self.table.state[:, Header.LAST_SEEN][rows]
        return np.asarray(last_seen <= min(time, self.expiry_limit) - self.settings.ttl)

    def _mark_changed(self, rows: RowIndices) -> None:
        if self._tracks_changes:
            ensure_capacity(self._is_changed, self.table.index.row_count)
            self._is_changed[rows] = True

    def _aggregate_events(
        self, ids: StringColumn, times: Floats, contributions: Floats
    ) -> tuple[RowIndices, Floats]:
        has_id = ids.lengths > 0
        if not has_id.all():
            rows, features = np.full(len(ids), ABSENT), np.empty(contributions.shape)
            rows[has_id], features[has_id] = self._aggregate_events(
                ids.take(has_id), times[has_id], contributions[has_id]
            )
            indices = np.flatnonzero(~has_id)
            _, features[indices] = EntityTable(self.settings.specs).add_events(
                format_integers(indices),
                times[indices],
                contributions[indices],
                max_new_entities=len(indices),
            )
            return rows, features
        limit = self.settings.max_entities
        capacity = max(limit - len(self.table) - self.other_entity_count, 0)
        try:
            rows, features = self.table.add_events(
                ids, times, contributions, max_new_entities=capacity
            )
        except EntityLimitError:
            raise EntityLimitError(
                f"The next events would exceed entities.max_entities ({limit:,} for each worker). "
                "No entity was dropped. Raise that limit, set entities.ttl or add workers, and "
                "run again."
            ) from None
        self._mark_changed(rows)
        return rows, features

    def _adopt_model(self, model: SegmentModel) -> None:
        """Record the names of `model`, and outdate the memberships of any other model."""
        state = self.state
        if state.model_id not in (None, model.model_id):
            # The complement never equals a generation, and the transition can still report it.
            rows = self.table.index.list_rows()
            generations = self.table.state[rows, Header.GENERATION]
            self.table.state[rows, Header.GENERATION] = np.minimum(generations, -1 - generations)
            self._mark_changed(rows)
            state.names = {(j, min(g, ~g)): name for (j, g), name in state.names.items()}
            state.swept_generations, state.flow_counts = [], {}
            self._sweeps.clear()
        state.model_id = model.model_id
        generations = model.scorer.generations
        current = {(j, int(generations[j])): name for j, name in model.names.items()}
        if state.swept_generations == _list_generations(model):
            state.names = current
        else:
            state.names = state.names | current

    def _update_memberships(
        self, observations: AggregatedEvents, result: Result, model: SegmentModel, cause: Cause
    ) -> Transitions:
        self._adopt_model(model)
        moves = update_memberships(
            self.table.state,
            observations.rows,
            features=observations.features,
            times=observations.times,
            result=result,
            scorer=model.scorer,
            ratio=HYSTERESIS_RATIO if self.settings.learns_from_entities else 1.0,
        )
        self._mark_changed(moves.rows)
        causes = np.where(moves.was_current, cause.value, Cause.MODEL.value)
        causes[moves.old_segments[:, 0] == UNASSIGNED] = Cause.FIRST
        transitions = Transitions(
            ids=self.table.index.get_ids(moves.rows),
            times=moves.times if self.settings.has_times else None,
            from_segments=moves.old_segments,
            to_segments=moves.new_segments,
            causes=causes,
            names=self.state.names,
        )
        add_flows(self.state.flow_counts, transitions)
        return transitions

    def _delete_rows(self, rows: RowIndices, time: float) -> Transitions:
        table = self.table
        assigned_rows = rows[table.state[rows, Header.CLUSTER] != UNASSIGNED]
        times = np.maximum(table.state[assigned_rows, Header.SINCE], time)
        transitions = Transitions(
            ids=table.index.get_ids(assigned_rows),
            times=times if self.settings.has_times else None,
            from_segments=table.state[assigned_rows, _SEGMENT_COLUMNS].astype(np.int64),
            to_segments=np.full((len(assigned_rows), 2), UNASSIGNED),
            causes=np.full(len(assigned_rows), Cause.EXPIRED),
            names=self.state.names,
        )
        if self._tracks_changes:
            self._deleted_ids += list_items(table.index.get_ids(rows))
            self._is_changed[rows[rows < len(self._is_changed)]] = False
        table.delete_rows(rows)
        add_flows(self.state.flow_counts, transitions)
        return transitions

    def _build_summary(self, sample: Floats | None, model: SegmentModel | None) -> SweepSummary:
        return SweepSummary(
            partition=self.index,
            partition_count=self._partition_count,
            entity_count=len(self.table),
            time=self.state.clock.time if self.settings.has_times and len(self.table) else None,
            generations=model.scorer.generations.tolist() if model else [],
            member_counts=self.count_members(model).tolist() if model else [],
            sample=sample,
        )


def _list_generations(model: SegmentModel) -> list[int]:
    """Return the generation of each cluster, or -1 for an inactive one."""
    return np.where(model.scorer.is_active, model.scorer.generations, -1).tolist()  # type: ignore[no-any-return]
