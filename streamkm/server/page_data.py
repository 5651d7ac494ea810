"""The JSON that the scripts in assets/ render, on the live page and in a report."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from streamkm.alerting.records import IncidentRecord
from streamkm.analysis.center_table import build_center_rows, get_units_footnote
from streamkm.analysis.means import estimate_log_feature_means
from streamkm.analysis.model_profile import ModelProfile
from streamkm.analysis.profiles import build_overview, find_typical_rows
from streamkm.analysis.projection import project_sample
from streamkm.entities.queries import MAX_MEMBER_COUNT
from streamkm.features.schema import Schema
from streamkm.storage.timeline import Timeline
lazy from streamkm.entities.flows import GENERATION_MODULUS, Flow
lazy from streamkm.entities.records import RECORD_FIELDS, list_feature_fields
lazy from streamkm.entities.table import UNASSIGNED

type JsonObject = dict[str, Any]


def build_page_data(
    profile: ModelProfile | None, timeline: Timeline, incidents: Iterable[IncidentRecord]
) -> JsonObject:
    """Return the data that every view needs.

    Args:
        profile: The model, or None if it is not seeded yet.
        timeline: The metric samples and alerts.
        incidents: The open and the recent incidents.
    """
    return {
        "model": profile and _build_model_data(profile),
        "samples": timeline.samples,
        "alerts": timeline.alerts,
        "incidents": [_build_incident_data(incident) for incident in incidents],
    }


def has_entities(schema: Schema) -> bool:
    """Return whether a model with `schema` has a table of entities with ids."""
    return schema.has_aggregates and schema.id_field is not None


def build_flow_data(profile: ModelProfile, flows: Iterable[Flow]) -> list[JsonObject]:
    """Sum the partitions' `flows` between current segments. Null is before or after membership."""
    scorer = profile.scorer
    clusters: dict[tuple[int, int], int | None] = {(UNASSIGNED, 0): None} | {
        (cluster, int(scorer.generations[cluster]) % GENERATION_MODULUS): cluster
        for cluster in np.flatnonzero(scorer.is_active).tolist()
    }
    counts: Counter[tuple[int | None, int | None]] = Counter()
    for from_cluster, from_generation, to_cluster, to_generation, count in flows:
        source, target = (from_cluster, from_generation), (to_cluster, to_generation)
        if source in clusters and target in clusters:
            counts[clusters[source], clusters[target]] += count
    return [{"from": a, "to": b, "count": count} for (a, b), count in counts.most_common()]


def build_entity_data(schema: Schema, record: JsonObject) -> JsonObject:
    """Return the `record` of `find_record`, with its features under `values` by column name."""
    values = (record[field] for field in list_feature_fields(schema))
    fields = {field: record[field] for field in RECORD_FIELDS}
    return fields | {"values": dict(zip(schema.names, values, strict=True))}


def build_example_events(profile: ModelProfile, cluster: int) -> list[JsonObject]:
    """Return the sampled events that are nearest to the center of `cluster`. They have no ids."""
    schema = profile.schema
    rows = schema.to_original_units(find_typical_rows(profile, cluster, MAX_MEMBER_COUNT))
    is_shown = [feature.kind != "vector" for feature in schema.column_features]
    names = [name for name, shown in zip(schema.names, is_shown, strict=True) if shown]
    return [
        {"id": None, "values": dict(zip(names, row, strict=True))}
        for row in rows[:, is_shown].tolist()
    ]


def _build_incident_data(incident: IncidentRecord) -> JsonObject:
    # JavaScript would round an id or an offset beyond 2**53, so both are sent as strings.
    ids = [
        msgspec.json.decode(text, type=str) if text.startswith('"') else text
        for text in incident.example_ids
    ]
    offset = None if incident.offset is None else str(incident.offset)
    return msgspec.structs.asdict(incident) | {"example_ids": ids, "offset": offset}


@functools.lru_cache(maxsize=1)  # The projection is recomputed only when the profile is replaced.
def _build_model_data(profile: ModelProfile) -> JsonObject:
    schema, overview = profile.schema, build_overview(profile)
    segments = overview.clusters
    means = estimate_log_feature_means(profile, [segment.cluster for segment in segments])
    rows = build_center_rows(schema, overview.overall_center, segments, means)
    scales = dict(zip(schema.names, profile.scorer.feature_deviations.tolist(), strict=True))
    return {
        "event_count": overview.event_count,
        "entity_count": overview.entity_count or None,
        "outlier_count": overview.outlier_count,
        "inertia": overview.inertia,
        "drift": overview.drift,
        "has_entities": has_entities(schema),
        "learns_from_entities": schema.learns_from_entities,
        "features": [
            {
                "column": row.column,
                "statistic": row.statistic,
                "overall": row.overall,
                "scale": scales.get(row.column),  # the standard deviation, in the model's units
            }
            for row in rows
        ],
        "segments": [
            {
                "cluster": segment.cluster,
                "generation": segment.generation,
                "name": segment.name,
                "description": segment.description,
                "share": segment.share,
                "is_moving": segment.cluster in profile.stats.moving_clusters,
                "is_provisional": bool(profile.scorer.is_provisional[segment.cluster]),
                "values": [row.values[index] for row in rows],
                "deviations": [round(row.deviations[index], 2) for row in rows],
            }
            for index, segment in enumerate(segments)
        ],
        "footnote": get_units_footnote(profile),
        "projection": project_sample(profile),
    }
