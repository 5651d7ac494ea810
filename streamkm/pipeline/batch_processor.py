"""The forward path from a decoded batch to its outputs, for workers, `predict` and the HTTP API.

Nothing here changes the model or writes an output: the caller does both with a `BatchOutput`.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from streamkm.alerting.evidence import Evidence
from streamkm.alerting.evidence_builder import build_model_evidence, estimate_latest_time
from streamkm.alerting.incidents import IncidentTracker
from streamkm.config.worker import OutputsConfig
from streamkm.errors import InputError
from streamkm.features.missing import warn_of_blank_fields
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.formats.results import Fields, build_reject_record, build_result_fields
from streamkm.model.engine import Engine, choose_engine
from streamkm.model.model import Model
from streamkm.model.scorer import Result, Scorer
from streamkm.model.summary import Summary
from streamkm.pipeline.alert_builder import AlertBuilder, OutlierAlerts
from streamkm.pipeline.result_fields import build_optional_fields
from streamkm.pipeline.row_scoring import score_rows
from streamkm.pipeline.splitter import score_first_step
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.segment_names import get_current_names


class ScoringContext(NamedTuple):
    """The model to process one batch with.

    Attributes:
        scorer: The scorer of a seeded model.
        segment_names: The names by cluster, or None for results without a `name` field.
        incidents: The model's incident tracker, or None if the model does not learn from the
            batch. The output then has no summary.
        leader: The model, if it learns from each output before the next one is computed. Only
            then is a large batch split.
    """

    scorer: Scorer
    segment_names: Mapping[int, str] | None = None
    incidents: IncidentTracker | None = None
    leader: Model | None = None

    @classmethod
    def from_checkpoint(
        cls, checkpoint: ModelCheckpoint, *, is_learning: bool, leader: Model | None = None
    ) -> Self:
        """Return a context with the checkpoint's own scorer, valid until its model next learns."""
        scorer, names = checkpoint.model.state.scorer, checkpoint.segment_names
        return cls(
            scorer=scorer,
            segment_names=get_current_names(names, scorer) if names else None,
            incidents=checkpoint.progress.incidents if is_learning else None,
            leader=leader,
        )


@dataclass(slots=True)
class PreparedBatch:
    """A batch between `prepare_batch` and the `process_batch` call that completes it.

    Attributes:
        partition: The input partition.
        remaining: What has not been scored: the whole batch at first, then any sub-batches.
    """

    partition: int
    remaining: deque[SourceBatch]


@dataclass(slots=True)
class BatchOutput:
    """Everything that one batch or sub-batch produces.

    Attributes:
        source_batch: The input that this output covers.
        reject_records: One record for each of its rejects.
        result_fields: The result columns, or None if it has no events.
        outlier_count: The number of its events that are outliers.
        alerts: Its outlier alerts, if any.
        summary: What the model learns from, or None without events or without learning.
        evidence: What the incident tracker receives; at most one item.
        event_time: The time of the notices that it causes, or None to use the wall clock.
    """

    source_batch: SourceBatch
    reject_records: list[dict[str, Any]]
    result_fields: Fields | None = None
    outlier_count: int = 0
    alerts: OutlierAlerts | None = None
    summary: Summary | None = None
    evidence: list[Evidence] = field(default_factory=list)
    event_time: float | None = None


def check_stateless(schema: Schema) -> None:
    """Raise InputError if `schema` has aggregates, which one event alone does not determine."""
    if schema.has_aggregates:
        raise InputError(
            "This model's features are aggregates of many events, so it cannot label an event "
            "alone. `streamkm entities get` and `export` show the stored entities. To label other "
            "events without learning, use `streamkm run --set model.frozen=true` on a copy of it."
        )


class BatchProcessor:
    """Turns the decoded batches of one source into outputs. Not thread-safe.

    Call `prepare_batch` once for each batch, then `process_batch` until nothing remains of it. The
    caller may wait between the calls, for a first model or for a new generation to be durable.

    Args:
        schema: The features.
        outputs_config: Selects the optional result fields.
        source_name: The input's name in reject records and warnings.
        engine: The scoring backend; one CPU thread by default.
        alert_builder: Builds the outlier alerts. Without it there are none.
        uses_event_time: Whether to set `BatchOutput.event_time`.
        expects_id_and_time: Whether to warn if the first events lack `id_field` or `time_field`.
    """

    def __init__(
        self,
        schema: Schema,
        outputs_config: OutputsConfig,
        *,
        source_name: str,
        engine: Engine | None = None,
        alert_builder: AlertBuilder | None = None,
        uses_event_time: bool = False,
        expects_id_and_time: bool = True,
    ) -> None:
        self._schema, self._outputs_config, self._source_name = schema, outputs_config, source_name
        self._engine = engine or choose_engine(threads=1)
        self._alert_builder = alert_builder
        self._uses_event_time = uses_event_time
        self._needs_field_check = expects_id_and_time

    def prepare_batch(self, source_batch: SourceBatch) -> PreparedBatch:
        """Run the steps between decoding and scoring, which need no model.

        This runs once for each batch that the source delivers, in input order, and before its rows
        are used to seed the model, sampled or split.
        """
        self.warn_of_blank_fields_once(source_batch)
        return PreparedBatch(source_batch.partition, deque([source_batch]))

    def warn_of_blank_fields_once(self, source_batch: SourceBatch) -> None:
        """Warn if the first batch with events has no ids or no times."""
        if self._needs_field_check and len(source_batch.batch):
            self._needs_field_check = False
            warn_of_blank_fields(self._schema, source_batch.batch, self._source_name)

    def process_batch(self, prepared: PreparedBatch, context: ScoringContext | None) -> BatchOutput:
        """Remove the first of `prepared.remaining`, and return its output.

        Args:
            prepared: The batch. One call completes it, unless `context.leader` is set.
            context: The model. It may be None if there are no events to score.
        """
        scored = None
        if len(prepared.remaining[0].batch):
            check_stateless(self._schema)
            if context and context.leader:
                parts, scored = score_first_step(
                    prepared.remaining.popleft(), context.leader, self._schema, self._engine
                )
                prepared.remaining.extendleft(reversed(parts))
        return self.build_output(prepared.remaining.popleft(), context, scored=scored)

    def build_output(
        self,
        source_batch: SourceBatch,
        context: ScoringContext | None,
        *,
        adjust_result: Callable[[Result], None] | None = None,
        only_counts: bool = False,
        scored: tuple[Result, Summary] | None = None,
    ) -> BatchOutput:
        """Score a batch without splitting it.

        Args:
            source_batch: The batch, with rows in the model's units.
            context: The model. It may be None if there are no events to score.
            adjust_result: Changes the scores in place, before anything is built from them.
            only_counts: Whether the summary has only counts, so that the model does not learn.
            scored: The result and the summary of the batch, if it has been scored already.
        """
        output = BatchOutput(source_batch, self._build_reject_records(source_batch))
        if len(source_batch.batch):
            assert context, "events cannot be scored without a model"
            is_learning = context.incidents is not None
            result, output.summary = scored or score_rows(
                context.scorer,
                source_batch.batch.rows,
                engine=self._engine,
                times=source_batch.times,
                summarize=is_learning and not only_counts,
            )
            if adjust_result:
                adjust_result(result)
            # Many events of one outlying entity are no incident. Sweeps report outliers as drift.
            self._add_results(
                output, result, context._replace(incidents=None) if only_counts else context
            )
            if is_learning and only_counts:
                output.summary = Summary.from_counts(len(result.cluster), output.outlier_count)
        return output

    def _add_results(self, output: BatchOutput, result: Result, context: ScoringContext) -> None:
        source_batch, scorer = output.source_batch, context.scorer
        output.outlier_count = int(np.count_nonzero(result.outlier))
        output.result_fields = self._build_result_fields(source_batch, result, context)
        if self._alert_builder:
            output.alerts = self._alert_builder.build_alerts(source_batch, result, scorer)
        if context.incidents and not self._schema.baseline_columns:
            settings = context.incidents.settings
            output.evidence = [build_model_evidence(source_batch, result, scorer, settings)]
        if self._uses_event_time:
            output.event_time = estimate_latest_time(source_batch.times)

    def _build_result_fields(
        self, source_batch: SourceBatch, result: Result, context: ScoringContext
    ) -> Fields:
        batch, scorer = source_batch.batch, context.scorer
        offsets = source_batch.get_offsets(batch.message_indices)
        fields = build_result_fields(
            batch, result, scorer.generations, source_batch.partition, offsets
        )
        return fields | build_optional_fields(
            self._outputs_config,
            rows=batch.rows,
            clusters=result.cluster,
            scorer=scorer,
            segment_names=context.segment_names,
        )

    def _build_reject_records(self, source_batch: SourceBatch) -> list[dict[str, Any]]:
        return [
            build_reject_record(
                reject,
                self._source_name,
                source_batch.partition,
                int(source_batch.get_offsets(reject.message_index)),
            )
            for reject in source_batch.batch.rejects
        ]
