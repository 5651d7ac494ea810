"""Writes the page of a stored model to a self-contained HTML file."""

import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from streamkm.alerting.records import Deviation, IncidentRecord
from streamkm.analysis.center_table import build_medoid_rows
from streamkm.analysis.model_profile import ModelProfile
from streamkm.analysis.profiles import build_overview
from streamkm.config import Config
from streamkm.server.history import History
from streamkm.server.page import render_report, write_private_html
from streamkm.server.page_data import (
    JsonObject,
    build_example_events,
    build_page_data,
    has_entities,
)
from streamkm.server.trends import select_segment_trend
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.export import redact_model
from streamkm.storage.file_records import decode_records
from streamkm.storage.model_lookup import load_sections
from streamkm.storage.snapshot import Sections
from streamkm.storage.timeline import Timeline
lazy from streamkm.server.report_entities import load_entity_resources

# Without raw rows, a past center is shown only if its segment was this large. The model's sample
# of that time is gone, so the exact test of `redact_model` cannot be repeated.
_MIN_TREND_SIZE, _MIN_TREND_SHARE = 30, 0.002
_MAX_NAMED_INPUTS = 3


def write_report(
    path: Path, config: Config, model_path: Path | None, *, include_raw_rows: bool
) -> None:
    """Render a stored model as HTML, and write it to `path`.

    Args:
        path: The output file, which is overwritten.
        config: The group's configuration.
        model_path: The model file, or None for the group's model.
        include_raw_rows: Include ids, incidents' values, example members, medoids and clusters of
            1 or 2 events. These reveal individual events, so only the owner can then read the file.
    """
    sections = load_sections(config, model_path)
    checkpoint = ModelCheckpoint.from_sections(sections)
    model, schema, names = checkpoint.model, checkpoint.schema, checkpoint.segment_names
    profile = original_profile = ModelProfile.from_model(model, schema, names)
    incidents = checkpoint.progress.incidents.list_incidents()
    history = History()
    history.merge_sections(sections, checkpoint.progress.model_id)
    if not include_raw_rows:
        redact_model(model)
        profile = ModelProfile.from_model(model, schema, names)
        incidents = [_redact_incident(incident) for incident in incidents]
    timeline = _add_final_sample(history, profile)

    page_data = build_page_data(
        profile, timeline if include_raw_rows else timeline.remove_ids(), incidents
    ) | {
        "source": _describe_source(config, model_path, sections),
        "is_redacted": not include_raw_rows,
        "created_time": time.time(),
        "last_event_time": history.get_last_event_time(),
    }
    resources: JsonObject = {"page.json": page_data}  # by the URL that the live page would load
    for cluster in np.flatnonzero(profile.scorer.is_active).tolist():
        generation = int(profile.scorer.generations[cluster])
        trend = select_segment_trend(timeline.trends, cluster, generation)
        if include_raw_rows:
            resources[f"page/segments/{cluster}/members"] = build_example_events(profile, cluster)
        else:
            _redact_trend(trend, _list_redacted_columns(original_profile, profile, cluster))
        resources[f"page/segments/{cluster}/trend"] = trend
    if include_raw_rows:
        segments = build_overview(profile, include_medoids=True).clusters
        page_data["medoids"] = build_medoid_rows(schema, segments)
    if has_entities(schema):
        resources |= load_entity_resources(
            profile, config, model_path, sections, include_members=include_raw_rows
        )

    html = render_report(resources)
    if include_raw_rows:
        write_private_html(path, html)
    else:
        path.write_text(html, encoding="utf-8")


def _add_final_sample(history: History, profile: ModelProfile) -> Timeline:
    """Return the timeline with the stored model at its end. A library model has no other sample."""
    samples = history.get_timeline().samples
    if not samples or samples[-1].event_count <= profile.stats.events:
        history.add_model_sample(
            schema=profile.schema,
            scorer=profile.scorer,
            stats=profile.stats,
            time=samples[-1].time if samples else 0.0,
        )
    return history.get_timeline()


def _describe_source(config: Config, model_path: Path | None, sections: Sections) -> str:
    """Name the topic and the group, or the latest inputs and the model, without directories."""
    if model_path is None:
        return f"{config.kafka.topic} → {config.kafka.group}"
    names = list(dict.fromkeys(Path(record.name).name for record in decode_records(sections)))
    if len(names) > _MAX_NAMED_INPUTS:
        names = ["…", *names[-_MAX_NAMED_INPUTS:]]
    return f"{', '.join(names)} → {model_path.name}" if names else model_path.name


def _redact_incident(incident: IncidentRecord) -> IncidentRecord:
    deviations = list(map(_redact_deviation, incident.deviations))
    return replace(
        incident, deviations=deviations, example_ids=[], partition=None, offset=None, row=None
    )


def _redact_deviation(deviation: Deviation) -> Deviation:
    """Keep only the direction: the value is one event's, and the baseline can be one entity's."""
    value, baseline, direction = deviation.value, deviation.baseline, "differs from"
    if isinstance(value, float) and isinstance(baseline, float) and value != baseline:
        direction = "above" if value > baseline else "below"
    return Deviation(deviation.feature, value=f"{direction} its baseline", baseline=None)


def _list_redacted_columns(
    original: ModelProfile, redacted: ModelProfile, cluster: int
) -> list[str]:
    """Return the columns in which redaction has replaced the center of `cluster`."""
    is_changed = original.scorer.centers[cluster] != redacted.scorer.centers[cluster]
    return [original.schema.names[column] for column in np.flatnonzero(is_changed)]


def _redact_trend(trend: list[JsonObject], redacted_columns: list[str]) -> None:
    for point in trend:
        is_small = point["size"] < _MIN_TREND_SIZE or point["share"] < _MIN_TREND_SHARE
        point["center"] = {
            # Exact successive centers would reveal an event that is their only difference.
            column: None if is_small or column in redacted_columns else float(f"{value:.4g}")
            for column, value in point["center"].items()
        }
