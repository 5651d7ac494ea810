"""The forward path of a stream with aggregates, for a file run and for Kafka alike.

    processor.add_batch(source_batch)
    if the model is not seeded:
        processor.aggregate_for_seeding()
        give processor.build_seed_summary() to the leader, when that is due
    while output := processor.process_next(context, model_id):
        write output.batch and output.transitions; give output.sweep to the leader
        get the context again, since the model may have learned

The processor cuts batches where sweeps are due, so its outputs do not depend on the batch size.
"""

import sys
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from streamkm.alerting.evidence import Evidence
from streamkm.alerting.incidents import IncidentTracker
from streamkm.entities.index import ABSENT
from streamkm.entities.membership import SegmentModel
from streamkm.entities.partition import AggregatedEvents, EntityPartition
from streamkm.entities.transitions import Transitions
from streamkm.features.batch import Batch
from streamkm.features.ids import normalize_ids
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.features.string_column import StringColumn, as_bytes
from streamkm.model.scorer import Result
from streamkm.model.summary import SweepSummary
from streamkm.pipeline.baseline_evidence import compute_baseline_evidence
from streamkm.pipeline.batch_processor import BatchOutput, BatchProcessor, ScoringContext
from streamkm.pipeline.splitter import split_at_messages
from streamkm.timing import Clock

_MAX_WAITING_REJECTS = 1 << 15  # behind events that wait for a first model; bounds the memory


@dataclass(slots=True)
class EntityOutput:
    """What one step produces.

    Attributes:
        batch: The results, alerts and rejects of a batch or of its next part. Parts come in input
            order. If the model learns from entities, the summary only counts events.
        transitions: Non-empty groups of transitions, in order.
        sweep: For `Leader.apply_sweep`. It may be lost or repeated.
    """

    batch: BatchOutput | None = None
    transitions: list[Transitions] = field(default_factory=list)
    sweep: SweepSummary | None = None


class _Aggregated(NamedTuple):
    source_batch: SourceBatch  # its rows are the features after each event
    ids: StringColumn
    events: AggregatedEvents
    evidence: Evidence | None = None  # of the baselines, once they have been compared


class EntityProcessor:
    """Aggregates, scores and sweeps one partition of entities, in bounded steps.

    Args:
        partition: The entities.
        batch_processor: Scores the aggregated rows. Partitions may share one.
        schema: The features.
        seed_event_count: The first model is requested after this many events.
        clock: Provides the wall time.
    """

    def __init__(
        self,
        partition: EntityPartition,
        batch_processor: BatchProcessor,
        schema: Schema,
        *,
        seed_event_count: int,
        clock: Clock,
    ) -> None:
        self.partition, self._batch_processor, self._schema = partition, batch_processor, schema
        self._seed_event_count, self._clock = seed_event_count, clock
        self._inputs: deque[SourceBatch] = deque()
        self._unscored: deque[_Aggregated] = deque()
        self._unsent_transitions: list[Transitions] = []  # of deletions while there is no model

    @property
    def has_input(self) -> bool:
        """Whether a batch has parts without an output."""
        return bool(self._inputs or self._unscored or self._unsent_transitions)

    @property
    def can_checkpoint(self) -> bool:
        """Whether the partition holds exactly the events that outputs have covered.

        It is False while events are aggregated for a first model, or for a comparison with their
        baselines in time order. Do not store it then.
        """
        return not (self._unscored or self._unsent_transitions)

    @property
    def needs_model(self) -> bool:
        """Whether enough events wait for a first model. Then pause, and send a seed summary."""
        reject_count = sum(len(part.source_batch.batch.rejects) for part in self._unscored)
        return self._waiting_count >= self._seed_event_count or (
            self._waiting_count > 0 and reject_count > _MAX_WAITING_REJECTS
        )

    @property
    def _waiting_count(self) -> int:
        return sum(len(part.ids) for part in self._unscored)

    def add_batch(self, source_batch: SourceBatch) -> None:
        """Queue a batch whose rows are contributions."""
        self._batch_processor.warn_of_blank_fields_once(source_batch)
        self._inputs.append(source_batch)

    def aggregate_for_seeding(self) -> None:
        """While there is no model, aggregate the queued events until `needs_model` is True."""
        while self._inputs and not self.needs_model:
            self._aggregate_without_scoring(self._seed_event_count - self._waiting_count)

    def _aggregate_without_scoring(self, max_events: int) -> None:
        part, deleted_ids = self._aggregate_part(max_events=max_events)
        self._unscored.append(part)
        self._unsent_transitions += filter(len, [self.partition.delete_entities(deleted_ids)])

    def build_seed_summary(self) -> SweepSummary | None:
        """Return a summary that seeds the model, or None if no events wait for one.

        Send it when `needs_model` is True, the input has ended or `model.warm_wait` has passed.
        """
        rows = [part.events.features for part in self._unscored if len(part.ids)]
        if not rows:
            return None
        summary = self.partition.build_seed_summary()
        has_sample = summary.sample is not None and len(summary.sample) > 0
        if not (self.partition.settings.learns_from_entities and has_sample):
            summary.sample = np.concatenate(rows)[: self.partition.max_sample_rows]
        return summary

    def process_next(
        self, context: ScoringContext | None, model_id: str, *, is_idle: bool = False
    ) -> EntityOutput | None:
        """Run one step, and return its output. Return None if there is nothing to do.

        Args:
            context: The model. With None, only rejects that precede all waiting events are output.
            model_id: The model's id.
            is_idle: No input is waiting, so a sweep continues without further events.

        Raises:
            EntityLimitError: The next events would exceed `max_entities`. They stay queued.
        """
        partition = self.partition
        if self._unsent_transitions:
            transitions, self._unsent_transitions = self._unsent_transitions, []
            return EntityOutput(transitions=transitions)
        if context is None:
            if self._unscored and not len(self._unscored[0].ids):
                source_batch = self._unscored.popleft().source_batch
                return EntityOutput(self._batch_processor.build_output(source_batch, None))
            return None
        model = SegmentModel(context.scorer, model_id, context.segment_names or {})
        if self._unscored:
            if self._schema.baseline_columns and self._unscored[0].evidence is None:
                self._compare_unscored(context.incidents)
            return self._score_part(self._refresh_rows(self._unscored.popleft()), context, model)
        partition.schedule_sweep(model)
        if partition.is_slice_due or (is_idle and partition.is_sweeping):
            transitions, summary = partition.sweep_slice(model)
            return EntityOutput(None, list(filter(len, transitions)), summary)
        if not self._inputs:
            return None
        if self._has_interleaved_series():
            self._aggregate_without_scoring(sys.maxsize)
            return EntityOutput()
        part, deleted_ids = self._aggregate_part()
        if self._schema.baseline_columns:
            [part] = self._add_evidence([part], context.incidents)
        output = self._score_part(part, context, model)
        if deleted_ids:
            output.transitions += filter(len, [partition.delete_entities(deleted_ids)])
        return output

    def _has_interleaved_series(self) -> bool:
        """Whether baselines must compare the queued batches of several input partitions at once."""
        if not self._schema.baseline_columns:
            return False
        batches = [*self._inputs, *(part.source_batch for part in self._unscored)]
        return len({source_batch.partition for source_batch in batches}) > 1

    def _compare_unscored(self, incidents: IncidentTracker | None) -> None:
        if self._has_interleaved_series():
            while self._inputs:
                self._aggregate_without_scoring(sys.maxsize)
        parts = list(map(self._refresh_rows, self._unscored))
        self._unscored = deque(self._add_evidence(parts, incidents))

    def _refresh_rows(self, part: _Aggregated) -> _Aggregated:
        """Return `part` with its entities' present rows, which deletions may have reassigned."""
        rows = self.partition.table.index.find_rows(part.ids)
        return part._replace(events=part.events._replace(rows=rows))

    def _aggregate_part(self, *, max_events: int | None = None) -> tuple[_Aggregated, StringColumn]:
        """Aggregate the next messages. Return them, and the ids to delete after scoring them."""
        source_batch = self._inputs[0]
        batch, ids = source_batch.batch, get_entity_ids(source_batch.batch)
        count = _count_events_before_conflict(batch, ids)
        if max_events is not None and max_events < count:
            last_message = batch.message_indices[max_events - 1]
            count = int(batch.message_indices.searchsorted(last_message, "right"))
        times = np.full(len(batch), np.nan) if source_batch.times is None else source_batch.times
        events = AggregatedEvents(np.full(0, ABSENT), times[:0], batch.rows[:0])
        if count:
            events = self.partition.add_events(
                ids,
                times[:count],
                batch.rows,
                message_indices=batch.message_indices,
                wall_time=self._clock.get_wall_time(),
                stops_for_sweep=max_events is None,
            )
        count = len(events.rows)
        self._inputs.popleft()
        if count < len(batch):
            boundary = int(batch.message_indices[count])
            source_batch, rest = split_at_messages(source_batch, self._schema, [boundary])
            self._inputs.appendleft(rest)
        source_batch = replace(
            source_batch, batch=replace(source_batch.batch, rows=events.features)
        )
        part = _Aggregated(source_batch, StringColumn(ids.data, ids.offsets[: count + 1]), events)
        return part, StringColumn.from_items(
            [each.entity_id for each in source_batch.batch.tombstones]
        )

    def _add_evidence(
        self, parts: list[_Aggregated], incidents: IncidentTracker | None
    ) -> list[_Aggregated]:
        evidence = compute_baseline_evidence(
            self.partition,
            [replace(part.source_batch, times=part.events.times) for part in parts],
            np.concatenate([part.events.rows for part in parts]),
            columns=self._schema.baseline_columns,
            incidents=incidents or IncidentTracker(),
        )
        return [part._replace(evidence=each) for part, each in zip(parts, evidence, strict=True)]

    def _score_part(
        self, part: _Aggregated, context: ScoringContext, model: SegmentModel
    ) -> EntityOutput:
        output, settings = EntityOutput(), self.partition.settings

        def assign_entities(result: Result) -> None:
            if transitions := self.partition.assign_events(part.events, result, model):
                output.transitions.append(transitions)

        output.batch = self._batch_processor.build_output(
            part.source_batch,
            context,
            adjust_result=assign_entities if settings.has_ids else None,
            only_counts=settings.learns_from_entities,
        )
        if part.evidence and part.evidence.event_count and context.incidents:
            output.batch.evidence = [part.evidence]
        return output


def get_entity_ids(batch: Batch) -> StringColumn:
    """Return the canonical id of each event. Without `id_field`, all have the same one."""
    if batch.ids is not None:
        return normalize_ids(batch.ids)
    return StringColumn(as_bytes(b"*" * len(batch)), np.arange(len(batch) + 1))


def _count_events_before_conflict(batch: Batch, ids: StringColumn) -> int:
    """Return the index of the first event that follows a deletion of its entity, or else n."""
    message_indices = batch.message_indices
    if batch.tombstones:
        deleted_at = {each.entity_id: each.message_index for each in reversed(batch.tombstones)}
        for index, message_index in enumerate(message_indices.tolist()):
            if deleted_at.get(ids.get_bytes(index), message_index) < message_index:
                return int(message_indices.searchsorted(message_index))
    return len(message_indices)
