"""The Prometheus metrics. Their values are read from the worker's status at each scrape.

Worker and entity metrics can be summed over a group. Only the leader exports model metrics, so that
none is counted twice. Every label is a cluster, a feature or a value from a fixed set, so the
configuration bounds the number of series.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import accumulate
from math import hypot
from typing import Any, Literal

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as MetricFamily
from prometheus_client.registry import Collector

from streamkm.analysis.model_profile import ModelProfile
from streamkm.features.batch import FILTER_REASONS, REASONS
from streamkm.server.status import SECONDS_BUCKETS, DurationHistogram, Status

VERSION = version("streamkm")
DRIFT_SIGNALS = ("centre", "share", "inertia", "outliers")


@dataclass(frozen=True, kw_only=True)
class Metric[Source]:
    """The definition of one metric.

    Attributes:
        name: The name without the prefix `streamkm_`.
        kind: The Prometheus metric type.
        help: The description, which docs/monitoring.md repeats.
        read_value: Returns a number, a DurationHistogram, or for a metric with labels a mapping
            from label values to numbers.
        labels: The label names.
    """

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    read_value: Callable[[Source], Any]
    labels: tuple[str, ...] = ()

    def build_family(self, source: Source) -> MetricFamily:
        """Return the metric's current series, read from `source`."""
        name, value = f"streamkm_{self.name}", self.read_value(source)
        if isinstance(value, DurationHistogram):
            bounds = [*map(str, SECONDS_BUCKETS), "+Inf"]
            buckets = list(zip(bounds, accumulate(value.counts.copy()), strict=True))
            return HistogramMetricFamily(name, self.help, buckets, value.total_seconds)
        family_class = CounterMetricFamily if self.kind == "counter" else GaugeMetricFamily
        family = family_class(name, self.help, labels=self.labels)
        for key, number in (value if self.labels else {(): value}).items():
            label_values = key if isinstance(key, tuple) else (key,)
            family.add_metric([str(label) for label in label_values], float(number))
        return family


def _fill_zero_counts(keys: Iterable[str], counts: Mapping[str, int]) -> dict[str, int]:
    # Prometheus does not detect an increase in a counter whose first sample is above zero.
    return {key: counts.get(key, 0) for key in keys}


def _select_active(profile: ModelProfile, values: Iterable[Any]) -> dict[int, Any]:
    """Map each active cluster to its element of `values` (k,)."""
    is_active = profile.scorer.is_active
    return {cluster: value for cluster, value in enumerate(values) if is_active[cluster]}


def _get_name_labels(profile: ModelProfile) -> dict[tuple[int, str], int]:
    clusters = _select_active(profile, profile.scorer.is_active)
    return {(cluster, profile.segment_names.get(cluster, "")): 1 for cluster in clusters}


def _mark_moving_clusters(profile: ModelProfile) -> list[bool]:
    moving_clusters = set(profile.stats.moving_clusters)
    return [cluster in moving_clusters for cluster in range(len(profile.scorer.is_active))]


def _compute_feature_shifts(profile: ModelProfile) -> dict[str, float]:
    """Return the norm of each feature's column shifts, so that a feature is always one series."""
    shifts: dict[str, float] = {}
    column_features = profile.schema.column_features
    for feature, shift in zip(column_features, profile.stats.feature_shift, strict=True):
        shifts[feature.name] = hypot(shifts.get(feature.name, 0.0), shift)
    return shifts


def _get_flow_counts(status: Status) -> dict[tuple[str, str], int]:
    profile = status.profile
    clusters = _select_active(profile, profile.scorer.is_active) if profile else {}
    return status.entities.get_flow_counts(clusters)


def _read_delivery_stat(name: str) -> Callable[[Status], dict[str, int]]:
    return lambda status: {key: getattr(s, name) for key, s in status.delivery_stats.items()}


def _get_delivery_ages(status: Status) -> dict[str, float]:
    now = status.clock()
    return {
        destination: max(now - (stats.oldest_enqueue_time or now), 0.0)
        for destination, stats in status.delivery_stats.items()
    }


WORKER_METRICS: tuple[Metric[Status], ...] = (
    Metric(
        name="worker_info",
        kind="gauge",
        help="The worker's version and consumer group.",
        read_value=lambda status: {(VERSION, status.group): 1},
        labels=("version", "group"),
    ),
    Metric(
        name="ready",
        kind="gauge",
        help="1 while /readyz succeeds.",
        read_value=lambda status: status.not_ready_reason is None,
    ),
    Metric(
        name="leader",
        kind="gauge",
        help="1 in the worker that updates the group's model.",
        read_value=lambda status: status.is_leader,
    ),
    Metric(
        name="loop_age_seconds",
        kind="gauge",
        help="Time since the last iteration of the main loop.",
        read_value=lambda status: status.get_heartbeat_age(),
    ),
    Metric(
        name="partitions",
        kind="gauge",
        help="Input partitions assigned to this worker.",
        read_value=lambda status: status.partition_count,
    ),
    Metric(
        name="lag_messages",
        kind="gauge",
        help="Messages not yet read from this worker's partitions.",
        read_value=lambda status: status.lag,
    ),
    Metric(
        name="events_total",
        kind="counter",
        help="Events scored, including outliers.",
        read_value=lambda status: status.event_count,
    ),
    Metric(
        name="outliers_total",
        kind="counter",
        help="Events classified as outliers.",
        read_value=lambda status: status.outlier_count,
    ),
    Metric(
        name="rejected_total",
        kind="counter",
        help="Messages and rows rejected as invalid.",
        read_value=lambda status: _fill_zero_counts(REASONS, status.reject_counts),
        labels=("reason",),
    ),
    Metric(
        name="filtered_total",
        kind="counter",
        help="Valid events that the configuration excludes.",
        read_value=lambda status: _fill_zero_counts(FILTER_REASONS, status.filtered_counts),
        labels=("reason",),
    ),
    Metric(
        name="missing_values_total",
        kind="counter",
        help="Events with a missing value for the feature.",
        read_value=lambda status: status.missing_counts.copy(),
        labels=("feature",),
    ),
    Metric(
        name="open_incidents",
        kind="gauge",
        help="The group's open outlier incidents; 0 in a follower.",
        read_value=lambda status: status.open_incident_count if status.is_leader else 0,
    ),
    Metric(
        name="open_critical_incidents",
        kind="gauge",
        help="The open incidents whose severity is critical; 0 in a follower.",
        read_value=lambda status: status.critical_incident_count if status.is_leader else 0,
    ),
    Metric(
        name="reseeds_total",
        kind="counter",
        help="Reseed notices that this worker raised.",
        read_value=lambda status: status.reseed_count,
    ),
    Metric(
        name="drift_notices_total",
        kind="counter",
        help="Drift notices that this worker raised.",
        read_value=lambda status: _fill_zero_counts(DRIFT_SIGNALS, status.drift_counts),
        labels=("signal",),
    ),
    Metric(
        name="latency_seconds",
        kind="histogram",
        help="Time from a message's Kafka timestamp to sending its results.",
        read_value=lambda status: status.latency,
    ),
    Metric(
        name="batch_duration_seconds",
        kind="histogram",
        help="Processing time of one batch, from decoding to sending.",
        read_value=lambda status: status.batch_seconds,
    ),
    Metric(
        name="checkpoints_total",
        kind="counter",
        help="Checkpoints completed.",
        read_value=lambda status: status.checkpoint_count,
    ),
    Metric(
        name="checkpoint_age_seconds",
        kind="gauge",
        help="Time since scoring the oldest event that is not in a checkpoint.",
        read_value=lambda status: status.get_uncheckpointed_age(),
    ),
    Metric(
        name="rebalances_total",
        kind="counter",
        help="Changes of this worker's partition assignment.",
        read_value=lambda status: status.rebalance_count,
    ),
    Metric(
        name="transport_errors_total",
        kind="counter",
        help="Broker and registry errors that were retried.",
        read_value=lambda status: status.transport_error_count,
    ),
    Metric(
        name="lost_offsets_total",
        kind="counter",
        help="Offsets that retention deleted before they were read.",
        read_value=lambda status: status.lost_offset_count,
    ),
)

DELIVERY_METRICS: tuple[Metric[Status], ...] = (
    Metric(
        name="deliveries_total",
        kind="counter",
        help="Incident notices that the destination has acknowledged.",
        read_value=_read_delivery_stat("delivered_count"),
        labels=("destination",),
    ),
    Metric(
        name="delivery_failures_total",
        kind="counter",
        help="Requests to the destination that failed.",
        read_value=_read_delivery_stat("failure_count"),
        labels=("destination",),
    ),
    Metric(
        name="deliveries_dropped_total",
        kind="counter",
        help="Incident notices that were dropped from a full queue.",
        read_value=_read_delivery_stat("dropped_count"),
        labels=("destination",),
    ),
    Metric(
        name="delivery_queue_length",
        kind="gauge",
        help="Incident notices that await delivery; 0 in a follower.",
        read_value=_read_delivery_stat("queued_count"),
        labels=("destination",),
    ),
    Metric(
        name="delivery_age_seconds",
        kind="gauge",
        help="Time since the oldest of those notices was queued.",
        read_value=_get_delivery_ages,
        labels=("destination",),
    ),
)

ENTITY_METRICS: tuple[Metric[Status], ...] = (
    Metric(
        name="entities",
        kind="gauge",
        help="Entities in this worker's partitions at their last sweep.",
        read_value=lambda status: status.entities.get_entity_count(),
    ),
    Metric(
        name="segment_entities",
        kind="gauge",
        help="Entities in a cluster's segment at the last sweep.",
        read_value=lambda status: status.entities.get_member_counts(),
        labels=("cluster",),
    ),
    Metric(
        name="transitions_total",
        kind="counter",
        help="Transitions that this worker wrote.",
        read_value=lambda status: status.entities.get_cause_counts(),
        labels=("cause",),
    ),
    Metric(
        name="segment_flows_total",
        kind="counter",
        help="Transitions from one segment to another, except those with the cause model.",
        read_value=_get_flow_counts,
        labels=("from_cluster", "to_cluster"),
    ),
)

MODEL_METRICS: tuple[Metric[ModelProfile], ...] = (
    Metric(
        name="model_events",
        kind="gauge",
        help="Events in the model, exact across restarts.",
        read_value=lambda profile: profile.stats.events,
    ),
    Metric(
        name="model_frozen",
        kind="gauge",
        help="1 while the model scores without learning.",
        read_value=lambda profile: profile.scorer.settings.frozen,
    ),
    Metric(
        name="inertia",
        kind="gauge",
        help="Decayed mean squared distance, measured before learning.",
        read_value=lambda profile: profile.stats.inertia,
    ),
    Metric(
        name="drift_score",
        kind="gauge",
        help="Change from the baseline; significant from 1.",
        read_value=lambda profile: profile.stats.drift,
        labels=("signal",),
    ),
    Metric(
        name="feature_shift",
        kind="gauge",
        help="A feature's absolute shift from the baseline, in standard deviations.",
        read_value=_compute_feature_shifts,
        labels=("feature",),
    ),
    Metric(
        name="cluster_info",
        kind="gauge",
        help="The name that a user gave to a cluster's segment, if any.",
        read_value=_get_name_labels,
        labels=("cluster", "name"),
    ),
    Metric(
        name="cluster_share",
        kind="gauge",
        help="A cluster's decayed share of the events.",
        read_value=lambda profile: _select_active(profile, profile.stats.shares),
        labels=("cluster",),
    ),
    Metric(
        name="cluster_radius",
        kind="gauge",
        help="Root mean squared distance from a cluster's events to its center.",
        read_value=lambda profile: _select_active(profile, profile.stats.radii),
        labels=("cluster",),
    ),
    Metric(
        name="cluster_movement",
        kind="gauge",
        help="A center's distance from its baseline, in radii.",
        read_value=lambda profile: _select_active(profile, profile.stats.movement),
        labels=("cluster",),
    ),
    Metric(
        name="cluster_moving",
        kind="gauge",
        help="1 while a cluster is in continuous motion, and its center follows it.",
        read_value=lambda profile: _select_active(profile, _mark_moving_clusters(profile)),
        labels=("cluster",),
    ),
    Metric(
        name="cluster_generation",
        kind="gauge",
        help="Increases when the cluster number is reassigned to another segment.",
        read_value=lambda profile: _select_active(profile, profile.scorer.generations),
        labels=("cluster",),
    ),
)


class StatusCollector(Collector):
    """Exports `status` as Prometheus metrics."""

    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[MetricFamily]:
        """Yield the worker metrics, and the delivery, entity and model metrics that apply."""
        status, profile = self._status, self._status.profile
        yield from (metric.build_family(status) for metric in WORKER_METRICS)
        if status.delivery_stats:
            yield from (metric.build_family(status) for metric in DELIVERY_METRICS)
        if profile and profile.schema.has_aggregates:
            yield from (metric.build_family(status) for metric in ENTITY_METRICS)
        if status.is_leader and profile:
            stats = replace(profile.stats, drift=status.apply_recent_peaks(profile.stats.drift))
            profile = replace(profile, stats=stats)
            yield from (metric.build_family(profile) for metric in MODEL_METRICS)


def create_registry(status: Status) -> CollectorRegistry:
    """Create a registry with the metrics of `status` and the process's CPU time and memory."""
    registry = CollectorRegistry()
    registry.register(StatusCollector(status))
    ProcessCollector(registry=registry)
    return registry
