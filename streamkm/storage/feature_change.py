"""Carries a snapshot over to other features: its model, names, incidents and entities."""

import time

import numpy as np
from msgspec.structs import replace

from streamkm.errors import ConfigError
from streamkm.features.changes import FeatureChange, find_change
from streamkm.features.schema import Schema
from streamkm.model.column_change import change_columns
from streamkm.model.notice import Notice
from streamkm.storage import file_records
from streamkm.storage.checkpoint import PROGRESS_SECTION, ModelCheckpoint
from streamkm.storage.snapshot import FEATURES_SECTION, Sections
lazy from streamkm.storage import file_entities


def find_stored_change(sections: Sections, schema: Schema) -> FeatureChange | None:
    """Return the change from the features of the model in `sections`, or None if there is none."""
    if FEATURES_SECTION in sections:
        return find_change(Schema.from_bytes(sections[FEATURES_SECTION]), schema)
    if "model" in sections:
        return find_change(ModelCheckpoint.from_sections(sections).schema, schema)
    return None


def convert_sections(sections: Sections, schema: Schema, recovery_hint: str) -> Sections:
    """Return the snapshot `sections` with the features `schema`. The notices go to its outbox.

    Raises:
        ConfigError: The model cannot be carried over. The message ends with `recovery_hint`.
    """
    if (change := find_stored_change(sections, schema)) is None:
        return sections
    checkpoint = ModelCheckpoint.from_sections(sections)
    checkpoint.enqueue_notices(convert_checkpoint(checkpoint, change, recovery_hint), time.time())
    converted = sections | checkpoint.to_sections()
    if PROGRESS_SECTION not in sections:  # a library model or an export has no run to continue
        del converted[PROGRESS_SECTION]
    if records := file_records.decode_records(sections):
        converted |= file_records.encode_records([_convert_record(r, change) for r in records])
    return file_entities.convert_sections(converted, change) if schema.has_aggregates else converted


def drop_outdated_sample(complete: Sections, latest: Sections) -> Sections:
    """Return the history's snapshot `complete`, without a sample from before a feature change."""
    if FEATURES_SECTION in latest and find_stored_change(
        complete, Schema.from_bytes(latest[FEATURES_SECTION])
    ):
        return {name: section for name, section in complete.items() if name != "sample"}
    return complete


def convert_checkpoint(
    checkpoint: ModelCheckpoint, change: FeatureChange, recovery_hint: str
) -> list[Notice]:
    """Apply `change` to `checkpoint`, and return the notices. Raises as `convert_sections` does."""
    model, progress, schema = checkpoint.model, checkpoint.progress, change.new
    if table := progress.entity_table:
        if obstacle := FeatureChange(Schema.from_bytes(table.schema), schema).find_obstacle():
            raise _make_error(obstacle, recovery_hint)
        earlier_schemas = (*table.earlier_schemas, table.schema)
        progress.entity_table = replace(
            table, schema=schema.to_bytes(), earlier_schemas=earlier_schemas
        )
    checkpoint.schema = schema
    if not model.is_seeded:
        return []  # the next leader replaces it
    if obstacle := _find_model_obstacle(checkpoint, change):
        raise _make_error(obstacle, recovery_hint)
    settings = replace(
        model.settings, names=schema.names, weights=schema.weights, groups=schema.groups
    )
    descriptions = change.describe_changes()
    listing = ", ".join(f"{name} ({text})" for name, text in descriptions.items())
    notice = Notice(
        kind="model",
        signal="features",
        position=model.event_count,
        message=f"The model was carried over to other features: {listing}.",
        features=tuple(descriptions),
        details={"changes": descriptions},
    )
    notices = [notice, *change_columns(model, settings, change.convert_rows)]
    progress.incidents.convert_columns(change)
    checkpoint.segment_names = tuple(
        replace(entry, center=tuple(_convert_values(entry.center, change)))
        for entry in checkpoint.segment_names
    )
    return notices


def _find_model_obstacle(checkpoint: ModelCheckpoint, change: FeatureChange) -> str | None:
    if obstacle := change.find_obstacle():
        return obstacle
    scorer, sources = checkpoint.model.state.scorer, change.sources
    is_kept = sources >= 0
    if np.isin(sources[is_kept], scorer.space.unknown_columns).all():
        return "it has had no values for the features that remain"
    has_other_logs = (change.new.log_mask != change.old.log_mask[sources])[is_kept].any()
    if has_other_logs and scorer.settings.metric == "cosine":
        return "with model.metric=cosine it stores only directions, to which `log` cannot apply"
    return None


def _make_error(obstacle: str, recovery_hint: str) -> ConfigError:
    return ConfigError(
        f"The stored model does not fit this configuration: {obstacle}. "
        f"Restore the old features, or {recovery_hint}."
    )


def _convert_record(
    record: file_records.InputRecord, change: FeatureChange
) -> file_records.InputRecord:
    events = [replace(e, values=_convert_values(e.values, change)) for e in record.last_events]
    return replace(record, last_events=events)


def _convert_values(values: list[float] | tuple[float, ...], change: FeatureChange) -> list[float]:
    converted: list[float] = change.convert_rows(np.array([values]))[0].tolist()
    return converted
