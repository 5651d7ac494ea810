"""Assembles a worker for a file or a pipe, and runs it to the end of the input."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from streamkm.config import Config
from streamkm.errors import ConfigError, InputError
from streamkm.features.batch import Batch
from streamkm.features.missing import find_blank_fields
from streamkm.features.schema import Schema
from streamkm.features.values import format_value
from streamkm.formats.files.reader import EventFile
from streamkm.formats.files.source import ByteSource
from streamkm.server.server import serve_http
from streamkm.server.status import Status
from streamkm.sinks.file import FilePaths, FileSink
from streamkm.sources.file import FileSource, check_usable_rows, show_progress_bar
from streamkm.sources.file_identity import TrackedSource
from streamkm.storage import snapshot
from streamkm.storage.feature_change import convert_sections
from streamkm.storage.file_records import InputRecord, decode_records
from streamkm.storage.file_store import FileSnapshotStore
from streamkm.storage.lock import lock_model_file
from streamkm.storage.snapshot import Sections
from streamkm.timing import Clock
from streamkm.worker.file_resume import FileResumeManager
from streamkm.worker.kafka_run import choose_schema, format_counts
from streamkm.worker.loop import Worker
from streamkm.worker.tuning import tune_process
lazy from streamkm.entities.settings import EntitySettings
lazy from streamkm.storage.file_entities import FileEntities
lazy from streamkm.worker.entities.field_check import check_file_fields
lazy from streamkm.worker.entity_file_worker import EntityFileWorker

log = logging.getLogger(__name__)


def run_file(
    config: Config,
    paths: FilePaths,
    model: Path | None,
    stop: Callable[[], bool],
    *,
    recount: bool = False,
    sink: FileSink | None = None,
) -> None:
    """Score and learn the rows of an input that the model has not counted yet.

    Args:
        config: The worker's configuration.
        paths: The input and the outputs.
        model: The model file to resume from and write checkpoints to, if any.
        stop: Returns True once a signal has asked the run to stop.
        recount: Count every row as a new event, even if the model has counted it.
        sink: Receives the outputs in place of the files in `paths`.

    Raises:
        InputError: The input is unreadable, has no rows or only rejects, or is a modified copy of
            an input that the model has counted.
        ConfigError: An output would overwrite a file that it must not.
        TransportError: Incident notices were not delivered, and there is no `model` to store them.
    """
    with ExitStack() as stack:
        stack.enter_context(lock_model_file(model))
        sink = stack.enter_context(closing(sink or FileSink(paths, model)))
        stored = snapshot.read_snapshot(model) if model and model.exists() else {}
        schema = choose_schema(config, stored)
        stored = convert_sections(stored, schema, FileSnapshotStore.recovery_hint)
        entities = _restore_entities(config, schema, stored, paths)
        if model is None:
            source, checkpointer = ByteSource(paths.input), None
        else:
            records = decode_records(stored)
            source = TrackedSource(paths.input, records)
            source.scan(stop)
            if stop():
                log.info("Stopped before the first row of %s.", source.name)
                return
            checkpointer = FileResumeManager(
                model,
                stored=stored,
                records=records,
                source=source,
                sink=sink,
                recount=recount,
                entities=entities,
            )
            stored = checkpointer.initial
        previous = checkpointer.resumed_input_record if checkpointer else None
        if previous:
            log.info(
                "%s has counted the first %s rows of %s. Resuming after them.",
                model,
                f"{previous.row_count:,}",
                source.name,
            )
        file_source = FileSource(
            EventFile(source, schema, config.input, config.limits),
            first_row=previous.row_count if previous else 0,
            max_rows=config.batch.max_events,
            has_event_time=bool(schema.time_field),
            can_read_ahead=lambda: isinstance(source, TrackedSource) and source.is_exhausted,
            report_progress=stack.enter_context(show_progress_bar(source.size, paths.output)),
        )
        if entities and not file_source.is_live and file_source.first_batch is not None:
            _check_event_times(schema, entities, file_source.first_batch, source.name)
            if (
                not entities.partition.state.clock.event_count
                and file_source.first_batch.blank_fields
            ):
                event_file = EventFile(paths.input, schema, config.input, config.limits)
                optional_fields = config.entities.optional_fields
                check_file_fields(event_file.read_batches(), optional_fields, source.name)
        if checkpointer and file_source.first_batch is not None:
            checkpointer.check_first_batch(file_source.first_batch)

        def save_checkpoint(sections: Sections) -> None:
            if checkpointer:
                checkpointer.save_checkpoint(sections, file_source.total_rows)

        def should_stop() -> bool:
            # Rows from a pipe cannot be read again, so a signal only ends its input.
            file_source.is_finished |= file_source.is_live and stop()
            return not file_source.is_live and stop()

        clock = Clock()
        status = Status(config.kafka.group, [feature.name for feature in schema.features])
        store = FileSnapshotStore(stored, save_checkpoint if checkpointer else None, clock)
        stack.enter_context(serve_http(config, status, is_file_run=True))
        worker: Worker
        if entities:
            worker = entity_worker = EntityFileWorker(
                config,
                schema,
                source=file_source,
                sink=sink,
                store=store,
                entities=entities,
                status=status,
                clock=clock,
                is_last_line_open=lambda: (
                    isinstance(source, TrackedSource) and not source.get_content().is_terminated
                ),
            )
            if checkpointer:
                checkpointer.can_store_entities = lambda: entity_worker.processor.can_checkpoint
        else:
            worker = Worker(
                config,
                schema,
                source=file_source,
                sink=sink,
                store=store,
                status=status,
                clock=clock,
                logs_readiness=False,
                samples_by_event_count=True,
            )
        dispatcher = stack.enter_context(closing(worker.coordinator.dispatcher))
        tune_process()
        worker.run(should_stop)

        has_rejects = bool(status.reject_counts)
        rejects_hint = (
            f" Rejects are in {sink.rejects_path}." if has_rejects and sink.rejects_path else ""
        )
        verb = "Finished" if file_source.is_finished else "Stopped"
        log.info("%s after %s.%s", verb, format_counts(status), rejects_hint)
        if filtered := [f"{n:,} ({reason})" for reason, n in status.filtered_counts.items() if n]:
            log.info("Filtered events: %s.", ", ".join(filtered))
        # Recording such an input as counted would make a run with corrected settings skip it.
        is_all_filtered = bool(filtered) and not (status.event_count or previous)
        if is_all_filtered and file_source.is_finished and status.filtered_counts.get("no_id"):
            raise InputError(
                f"No usable event of {source.name} has a value for "
                f"{format_value(schema.id_field)}. Check id_field. The model was not changed."
            )
        if status.event_count or _accept_without_results(
            file_source, source, previous, has_rejects=has_rejects, can_predict=entities is None
        ):
            sink.activate()
            if checkpointer and is_all_filtered:
                log.warning(
                    "Every event of %s was filtered, so %s was not updated. Check input.where and "
                    "input.explode.",
                    source.name,
                    model,
                )
            elif checkpointer:
                checkpointer.save_final_checkpoint(file_source.total_rows)
        dispatcher.drain_queues(model, stop)
        if entities and entity_worker.limit_error:
            raise entity_worker.limit_error


def _restore_entities(
    config: Config, schema: Schema, stored: Sections, paths: FilePaths
) -> FileEntities | None:
    """Return the stored entities or an empty table, or None if no feature has an aggregate."""
    if paths.transitions and not (schema.has_aggregates and schema.id_field):
        raise ConfigError(
            "--transitions needs entities. Set id_field, and an aggregate on a feature."
        )
    if not schema.has_aggregates:
        return None
    has_times = schema.time_field is not None
    return FileEntities(
        EntitySettings.from_schema(schema, config.entities, has_times=has_times), stored
    )


def _check_event_times(
    schema: Schema, entities: FileEntities, first_batch: Batch, source_name: str
) -> None:
    """Raise InputError if the features depend on time, and the first events of a table have none.

    JSON has no header to check, and a misspelled `time_field` would put every event in 1970.
    """
    partition = entities.partition
    depends_on_time = partition.settings.depends_on_time or schema.baseline_columns
    if partition.state.clock.event_count or not depends_on_time:
        return
    if path := find_blank_fields(schema, [first_batch]).get("time_field"):
        raise InputError(
            f"{source_name} starts with no value for {format_value(path)}, and the features depend "
            "on event time. Check time_field, or exclude events without a time with input.where."
        )


def _accept_without_results(
    file_source: FileSource,
    source: ByteSource,
    previous: InputRecord | None,
    *,
    has_rejects: bool,
    can_predict: bool,
) -> bool:
    """Return whether a run that produced no result should update the outputs and the model.

    Raises:
        InputError: The input has no rows, or all its new rows were rejected.
    """
    if not file_source.is_finished:
        return previous is not None
    if previous is None:
        check_usable_rows(
            source.name, is_empty=file_source.total_rows == 0, is_all_rejected=has_rejects
        )
        return file_source.total_rows is not None
    assert isinstance(source, TrackedSource)
    # An unterminated last line may be incomplete, so its reject is no failure.
    complete_row_count = (file_source.total_rows or 0) - (not source.get_content().is_terminated)
    if has_rejects and previous.total_rows is not None and complete_row_count > previous.total_rows:
        raise InputError(f"Every new row of {source.name} was rejected. The lines above say why.")
    if file_source.total_rows == previous.row_count:
        log.warning(
            "%s has no new rows. %s, and --recount counts them a second time.",
            source.name,
            "`streamkm predict` labels the counted rows again"
            if can_predict
            else "`streamkm entities export` lists the entities of the counted rows",
        )
    return True
