"""Segment profiles in original units. `inspect --json` and `/api/model` encode these structures."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamkm.analysis.model_profile import FloatArray, ModelProfile
from streamkm.analysis.traits import Trait, describe_segments, find_traits
from streamkm.features.schema import FeatureValue, Schema
from streamkm.model.clustering import fit_labels

# Both are keyed by feature name. None is a missing value.
Center = dict[str, FeatureValue | None]
Event = dict[str, float | bool | str | list[float] | None]


class Subsegment(msgspec.Struct, frozen=True):
    """A cluster within one segment. Its share and traits are relative to that segment."""

    share: float
    center: Center = msgspec.field(name="centre")
    description: str
    traits: list[Trait]


class SegmentProfile(msgspec.Struct, omit_defaults=True):
    """The description of one cluster. docs/segments.md defines the fields."""

    cluster: int
    generation: int
    name: str | None
    share: float
    center: Center = msgspec.field(name="centre")
    radius: float
    description: str
    traits: list[Trait]
    medoid: Event | None = None
    subsegments: list[Subsegment] | None = None


class ModelOverview(msgspec.Struct, kw_only=True):
    """The model's totals, the center of all segments together, and each segment's profile."""

    event_count: int = msgspec.field(name="events")
    # Present only if the model learns from entities.
    entity_count: int | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="entities")
    outlier_count: int = msgspec.field(name="outliers")
    inertia: float
    drift: dict[str, float]
    overall_center: Center = msgspec.field(name="overall")
    clusters: list[SegmentProfile]


def build_overview(profile: ModelProfile, *, include_medoids: bool = False) -> ModelOverview:
    """Describe every active cluster.

    Args:
        profile: The model.
        include_medoids: Whether to add medoids, which disclose the values of individual events.
    """
    scorer, stats = profile.scorer, profile.stats
    clusters = np.flatnonzero(scorer.is_active).tolist()
    centers = scorer.centers[clusters]
    overall_center = np.average(centers, axis=0, weights=stats.shares[clusters] + 1e-12)
    cluster_traits = find_traits(profile.schema, centers, overall_center, scorer.feature_deviations)
    descriptions = describe_segments(cluster_traits)
    medoids = _find_medoids(profile) if include_medoids else {}
    segments = [
        SegmentProfile(
            cluster=cluster,
            generation=int(scorer.generations[cluster]),
            name=profile.segment_names.get(cluster),
            share=float(stats.shares[cluster]),
            center=_describe_center(profile, scorer.centers[cluster]),
            radius=float(stats.radii[cluster]),
            description=description,
            traits=traits,
            medoid=medoids.get(cluster),
        )
        for cluster, traits, description in zip(clusters, cluster_traits, descriptions, strict=True)
    ]
    return ModelOverview(
        event_count=stats.events,
        entity_count=round(stats.weight_sum)
        if profile.schema.learns_from_entities
        else msgspec.UNSET,
        outlier_count=stats.outliers,
        inertia=float(stats.inertia),
        drift=stats.drift,
        overall_center=_describe_center(profile, overall_center),
        clusters=segments,
    )


def find_subsegments(
    profile: ModelProfile, clusters: list[int], max_count: int
) -> list[list[Subsegment]]:
    """Split the sampled inliers of each of `clusters` into at most `max_count` sub-segments.

    Returns:
        For each cluster, its sub-segments in descending order of share.

    Raises:
        InputError: The model was stored without its sample.
    """
    rows, weights = profile.get_completed_sample()
    result = profile.scorer.assign_rows(rows)
    masks = ((result.cluster == cluster) & ~result.outlier for cluster in clusters)
    return [_split_segment(profile, rows[mask], weights[mask], max_count) for mask in masks]


def _split_segment(
    profile: ModelProfile, rows: FloatArray, weights: FloatArray, max_count: int
) -> list[Subsegment]:
    if not len(rows):
        return []
    points, seed = profile.scorer.project_rows(rows), profile.scorer.settings.seed
    labels = fit_labels(points, weights, k=min(max_count, len(rows)), seed=seed)
    segment_center = np.average(rows, axis=0, weights=weights)
    standard_deviations = np.sqrt(np.average((rows - segment_center) ** 2, axis=0, weights=weights))
    masks = sorted((labels == label for label in np.unique(labels)), key=lambda m: -weights @ m)
    centers = np.array([np.average(rows[mask], axis=0, weights=weights[mask]) for mask in masks])
    subsegment_traits = find_traits(profile.schema, centers, segment_center, standard_deviations)
    return [
        Subsegment(
            share=float(weights @ mask / weights.sum()),
            center=_describe_center(profile, center),
            description=description,
            traits=traits,
        )
        for mask, center, description, traits in zip(
            masks, centers, describe_segments(subsegment_traits), subsegment_traits, strict=True
        )
    ]


def _describe_center(profile: ModelProfile, center: FloatArray) -> Center:
    """Convert `center` (d,) to original units, with None for a feature that has had no value."""
    values: Center = dict(profile.schema.describe_row(center))
    for column in profile.scorer.space.unknown_columns:
        values[profile.schema.column_features[column].name] = None
    return values


def find_typical_rows(profile: ModelProfile, cluster: int, max_count: int) -> FloatArray:
    """Return (m, d) up to `max_count` sampled rows of `cluster`, starting with its medoid."""
    rows, clusters = _sort_by_typicality(profile)
    return rows[np.flatnonzero(clusters == cluster)[:max_count]]


def _find_medoids(profile: ModelProfile) -> dict[int, Event]:
    """Return the sampled event nearest each center, among those with the fewest missing values."""
    rows, clusters = _sort_by_typicality(profile)
    return {
        int(cluster): _convert_to_event(profile.schema, rows[index])
        for cluster, index in zip(*np.unique(clusters, return_index=True), strict=True)
    }


def _sort_by_typicality(profile: ModelProfile) -> tuple[FloatArray, NDArray[np.integer]]:
    """Return the sample (n, d) by missing value count and then distance, and its clusters (n,)."""
    rows = profile.sample_rows
    if not len(rows):
        return np.empty((0, profile.schema.width)), np.empty(0, np.intp)
    result = profile.scorer.assign_rows(rows)
    order = np.lexsort((result.distance, np.isnan(rows).sum(axis=1)))
    return rows[order], result.cluster[order]


def _convert_to_event(schema: Schema, row: FloatArray) -> Event:
    event: Event = {}
    for feature, value in zip(schema.features, schema.describe_row(row).values(), strict=True):
        if math.isnan(row[feature.start]):
            event[feature.name] = None
        elif isinstance(value, dict):
            # The sample of a format 1 snapshot stores shares instead of a missing category.
            categories = [category for category, share in value.items() if share > 0]
            event[feature.name] = categories[0] if len(categories) == 1 else None
        elif isinstance(value, list):
            event[feature.name] = value
        elif feature.kind == "boolean":
            event[feature.name] = value > 0
        else:  # Round the error of inverting the logarithm, which gives 33.999999999999993 for 34.
            event[feature.name] = float(f"{value:.12g}") if feature.options.log else value
    return event
