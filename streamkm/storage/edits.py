"""Edits a stored model, for `streamkm model` and `streamkm incidents`. Workers may keep running."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from streamkm.alerting.records import Decision, IncidentRecord
from streamkm.config import Config
from streamkm.errors import ConfigError, InputError, NotFittedError, SnapshotError, TransportError
from streamkm.features.schema import Schema
from streamkm.model.notice import Notice
from streamkm.storage import delivery_queues, segment_names, snapshot, topics
from streamkm.storage.checkpoint import (
    ModelCheckpoint,
    Progress,
    check_features,
    extract_portable_sections,
)
from streamkm.storage.entities.table_info import EntityTableInfo, select_input_offsets
from streamkm.storage.feature_change import convert_sections
from streamkm.storage.history import HistoryEntry, HistoryIndex
from streamkm.storage.kafka_store import KafkaSnapshotStore
from streamkm.storage.lock import lock_model_file
from streamkm.storage.model_lookup import load_sections, open_store, require_model
from streamkm.storage.snapshot import Sections
from streamkm.timing import Clock
lazy from streamkm.features.ids import normalize_ids
lazy from streamkm.features.string_column import StringColumn
lazy from streamkm.storage.entities.creation import create_seeded_table
lazy from streamkm.storage.file_entities import STATE_SECTION

_REWRITE_TIMEOUT = 60.0  # seconds; longer than a rebalance after a lost worker
_POLL_INTERVAL = 0.01  # seconds; the group is paused meanwhile


def set_frozen(config: Config, path: Path | None, *, is_frozen: bool) -> None:
    """Stop or resume learning, in the model file `path` or, if that is None, in the group."""
    if config.model.frozen and not is_frozen:
        raise ConfigError("model.frozen is true. Remove it and restart the workers.")

    def edit_checkpoint(checkpoint: ModelCheckpoint) -> None:
        checkpoint.progress.is_frozen = is_frozen
        checkpoint.model.apply_settings(replace(checkpoint.model.settings, frozen=is_frozen))
        state = "frozen: it scores, but does not learn" if is_frozen else "learning again"
        _enqueue_notice(checkpoint, "frozen" if is_frozen else "resumed", f"The model is {state}.")

    _edit_model(config, path, edit_checkpoint)


def set_segment_name(config: Config, path: Path | None, cluster: int, text: str) -> None:
    """Name `cluster` in the model file `path` or in the group. Empty `text` removes the name."""

    def edit_checkpoint(checkpoint: ModelCheckpoint) -> None:
        checkpoint.segment_names = segment_names.assign_name(
            checkpoint.segment_names, checkpoint.model.copy_scorer(), cluster, text
        )

    _edit_model(config, path, edit_checkpoint)


def list_incidents(config: Config, path: Path | None) -> list[IncidentRecord]:
    """Return the open and the latest closed incidents of the model file `path`, or of the group."""
    return Progress.from_sections(load_sections(config, path)).incidents.list_incidents()


def decide_incident(
    config: Config, path: Path | None, key: str, decision: Decision
) -> IncidentRecord:
    """Accept or reject an incident, and return its updated record.

    Args:
        config: The group's configuration.
        path: The model file, or None for the group's model.
        key: The incident's key, or its number.
        decision: "accepted" closes and learns the incident. "rejected" prevents its learning.

    Raises:
        InputError: The model has no such incident.
    """
    records: list[IncidentRecord] = []

    def edit_checkpoint(checkpoint: ModelCheckpoint) -> None:
        checkpoint.decide_incident(key, decision, now=time.time())
        records[:] = checkpoint.progress.incidents.list_incidents()

    _edit_model(config, path, edit_checkpoint, include_sample=True)
    return next(record for record in records if key in (record.key, str(record.number)))


def remove_example_id(config: Config, path: Path | None, entity_id: bytes) -> bool:
    """Remove the canonical `entity_id` from every incident. Return whether any listed it."""

    def is_entity_id(json_id: str) -> bool:
        return normalize_ids(StringColumn.from_items([json_id.encode()])).get_bytes(0) == entity_id

    def edit_checkpoint(checkpoint: ModelCheckpoint) -> None:
        for record in checkpoint.progress.incidents.list_incidents():
            record.example_ids = [each for each in record.example_ids if not is_entity_id(each)]

    records = list_incidents(config, path)
    is_listed = any(is_entity_id(each) for record in records for each in record.example_ids)
    if is_listed:  # an edit pauses the group
        _edit_model(config, path, edit_checkpoint, include_sample=True)
    return is_listed


def list_history(config: Config) -> tuple[HistoryEntry, ...]:
    """Return the snapshots that the group can roll back to, oldest first."""
    with open_store(config) as store:
        sections = store.latest_snapshot.sections if store.latest_snapshot else {}
        return HistoryIndex.from_sections(require_model(sections, config)).retained


def roll_back_model(config: Config, number: int) -> HistoryEntry:
    """Restore the history entry `number`, and return it. The event count and offsets stay.

    Raises:
        InputError: There is no such entry.
        SnapshotError: The broker has deleted its snapshot.
    """
    entry = next((entry for entry in list_history(config) if entry.number == number), None)
    if entry is None:
        raise InputError(f"There is no model {number}. `streamkm model history` lists them.")
    with open_store(config) as store:
        older = store.history.read_snapshot(entry)
    if older is None:
        raise SnapshotError(f"The broker has deleted model {number}. Choose a later one.")

    def edit_checkpoint(checkpoint: ModelCheckpoint) -> None:
        restored = convert_sections(older, checkpoint.schema, "choose a later model")
        newer, checkpoint.model = checkpoint.model, ModelCheckpoint.from_sections(restored).model
        checkpoint.enqueue_notices(checkpoint.model.roll_back_from(newer), time.time())
        _enqueue_notice(
            checkpoint,
            "rollback",
            f"The model was rolled back to its state at {entry.event_count:,} events.",
        )

    _edit_model(config, None, edit_checkpoint, include_sample=True)
    return entry


def replace_model(config: Config, model: Sections, *, replay: bool) -> bool:
    """Replace the group's model under a new id, and erase its history.

    The group keeps its entities, unless `model` has some, `replay` is set or the features differ.
    It always keeps its undelivered incident notices, and closes its open incidents.

    Args:
        config: The group's configuration.
        model: The new model's sections; empty to leave the group without a model.
        replay: Discard the input offsets too, so that the group starts at kafka.start.

    Returns:
        Whether the group had entities, and they were discarded.
    """
    seed, model = model, extract_portable_sections(model, include_sample=True)
    progress, event_count, discards_entities = Progress(), 0, False
    schema = Schema.from_config(config) if config.features else None
    if model:
        checkpoint = _load_seeded_checkpoint(model)
        schema = schema or checkpoint.schema
        check_features(checkpoint, schema, "import another model")
        progress.is_seeded, progress.is_frozen = True, checkpoint.progress.is_frozen
        event_count = checkpoint.model.event_count

    with open_store(config, create=True) as store:

        def get_old_progress() -> Progress:
            return store.latest_snapshot.progress if store.latest_snapshot else Progress()

        new_table = None
        if schema and schema.has_aggregates and STATE_SECTION in seed:
            previous_number = get_old_progress().entity_table_number
            new_table = create_seeded_table(config, schema, seed, previous_number)

        def build_snapshot() -> tuple[Sections, int]:
            nonlocal discards_entities
            old = get_old_progress()
            if old.source == topics.get_input_identity(config) and not replay:
                progress.source, progress.offsets = old.source, old.offsets
                progress.topic_id, progress.leader_epochs = old.topic_id, old.leader_epochs
            _choose_entity_table(progress, old, new_table, schema)
            discards_entities = old.entity_table not in (None, progress.entity_table)
            progress.outbox = old.build_final_notices(time.time())
            store.erase_history()
            old_sections = store.latest_snapshot.sections if store.latest_snapshot else {}
            queues = delivery_queues.select_section(old_sections)
            return model | progress.to_sections() | queues, event_count

        run_steps(rewrite_snapshot(store, build_snapshot, Clock()))
    return discards_entities


def _choose_entity_table(
    progress: Progress, old: Progress, new_table: EntityTableInfo | None, schema: Schema | None
) -> None:
    """Give `progress` the `new_table`, or the `old` one if the input and features continue."""
    if new_table and new_table.number <= old.entity_table_number:
        raise InputError("Another process has replaced the group's entities meanwhile. Try again.")
    table = old.entity_table
    if (
        new_table
        or progress.source is None
        or (table and schema and schema.find_conflict(Schema.from_bytes(table.schema)))
    ):
        table, progress.offsets = new_table, select_input_offsets(progress.offsets)
    progress.entity_table = table
    progress.entity_table_number = table.number if table else old.entity_table_number


def rewrite_snapshot(
    store: KafkaSnapshotStore, build_snapshot: Callable[[], tuple[Sections, int]], clock: Clock
) -> Iterator[None]:
    """Claim the leadership and publish one snapshot, yielding whenever there is a wait.

    A running leader sees the claim, waits for that snapshot, and resumes from it. If another claim
    precedes the snapshot, the attempt is repeated.

    Args:
        store: The group's store.
        build_snapshot: Returns the sections and their event count. Called once for each attempt.
        clock: Measures the timeout.

    Raises:
        TransportError: No attempt was committed before the timeout.
    """
    deadline = clock.get_monotonic_time() + _REWRITE_TIMEOUT
    written_versions: set[tuple[int, int]] = set()
    while True:
        store.poll()
        if written_versions & store.committed_versions:
            return
        if clock.get_monotonic_time() > deadline:
            raise TransportError(
                f"No change to the model was confirmed within {_REWRITE_TIMEOUT:g} s. Check the "
                "brokers, and that you may write to the group's topics. Then try again."
            )
        if store.epoch is None:
            store.claim_leadership()
        elif store.can_publish(is_urgent=True):
            written_versions.add((store.epoch, store.publish_snapshot(*build_snapshot())))
        yield


def run_steps(steps: Iterator[None]) -> None:
    """Run the result of `rewrite_snapshot` to its end, sleeping at each wait."""
    for _ in steps:
        time.sleep(_POLL_INTERVAL)


def _edit_model(
    config: Config,
    path: Path | None,
    edit_checkpoint: Callable[[ModelCheckpoint], None],
    *,
    include_sample: bool = False,
) -> None:
    def apply_change(sections: Sections) -> tuple[Sections, int]:
        checkpoint = _load_seeded_checkpoint(sections)
        edit_checkpoint(checkpoint)
        other_sections = {name: section for name, section in sections.items() if name != "sample"}
        changed_sections = checkpoint.to_sections(include_sample=include_sample or path is not None)
        return other_sections | changed_sections, checkpoint.model.event_count

    if path is not None:
        with lock_model_file(path):
            snapshot.write_snapshot(path, apply_change(snapshot.read_snapshot(path))[0])
        return
    with open_store(config) as store:
        # A dry run raises input errors and loads the compiled code before the group is paused.
        apply_change(require_model(store.load_sections(), config))
        run_steps(
            rewrite_snapshot(
                store, lambda: apply_change(require_model(store.load_sections(), config)), Clock()
            )
        )


def _load_seeded_checkpoint(sections: Sections) -> ModelCheckpoint:
    checkpoint = ModelCheckpoint.from_sections(sections)
    if not checkpoint.model.is_seeded:
        raise NotFittedError("The model has no centers yet. Run it on some events first.")
    return checkpoint


def _enqueue_notice(checkpoint: ModelCheckpoint, signal: str, message: str) -> None:
    notice = Notice(
        kind="model", signal=signal, position=checkpoint.model.event_count, message=message
    )
    checkpoint.enqueue_notices([notice], time.time())
