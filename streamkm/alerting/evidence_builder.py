"""Selects the events of a batch that are evidence of an incident.

With baseline features, the evidence is their deviations. Otherwise it comes from the model.
"""

import math
import statistics
import sys
from collections.abc import Sequence

import numpy as np

from streamkm.alerting.evidence import (
    MAX_ID_BYTES,
    SUPERIMPOSED,
    Evidence,
    Records,
    get_record_dtype,
)
from streamkm.alerting.incidents import IncidentSettings
from streamkm.features.source_batch import SourceBatch
from streamkm.model.arrays import Array
from streamkm.model.scorer import Result, Scorer
from streamkm.model.update import RARITY_FACTOR
lazy from streamkm.features import baselines

HIGH_SCORE = 4.0  # an ordinary event scores about 1
_HIGH_SCORE_WEIGHT = 0.5  # in outliers
_FAR_MULTIPLE = 2  # of a cluster's threshold
# A cluster with under 1/20 of the largest one's weight, such as a nightly job's, is no baseline.
_MAX_BASELINE_RARITY = RARITY_FACTOR * math.log(20)
_CRITICAL_STRENGTH = 4.0  # in margins beyond a baseline's range
_LATEST_TIME_COUNT = 5  # their median is the batch's time, so one wrong time has no effect


def build_model_evidence(
    source_batch: SourceBatch, result: Result, scorer: Scorer, settings: IncidentSettings
) -> Evidence:
    """Return the outliers, the events of provisional clusters and those with a high score.

    Args:
        source_batch: The batch, with rows in the model's units.
        result: Its scores.
        scorer: The scorer that produced `result`.
        settings: The tracker's settings.
    """
    has_provisional, is_outlier = scorer.is_provisional.any(), result.outlier
    if has_provisional:
        is_outlier = is_outlier | scorer.is_provisional[result.cluster]
    is_full_weight = is_outlier
    if settings.alert_score is not None:
        is_full_weight = is_outlier | (result.score >= settings.alert_score)
    indices = np.flatnonzero(is_full_weight | (result.score >= HIGH_SCORE))
    if len(indices):  # a small cluster that has been learned is normal, despite its high scores
        is_major = np.zeros(scorer.settings.k, bool)
        is_major[scorer.cluster_order[: scorer.major_count]] = True
        indices = indices[is_full_weight[indices] | is_major[result.cluster[indices]]]
    if not len(indices):
        return _build_evidence(source_batch, None)

    records = _create_records(source_batch, indices)
    rows, clusters = source_batch.batch.rows[indices], result.cluster[indices]
    records["is_far"] = result.distance[indices] > _FAR_MULTIPLE * scorer.thresholds[clusters]
    is_baseline = _find_baseline_clusters(scorer)
    if not is_baseline[clusters].all():
        distances = np.where(is_baseline, scorer.compute_distances(rows), np.inf)
        is_provisional, clusters = scorer.is_provisional[clusters], distances.argmin(axis=1)
        is_far = distances.min(axis=1) > _FAR_MULTIPLE * scorer.thresholds[clusters]
        records["is_far"] |= is_provisional & is_far
    centers = scorer.centers[clusters]
    directions = np.sqrt(scorer.compute_contributions(rows, clusters))
    columns = directions.argmax(axis=1)
    is_below = scorer.prepare_rows(rows) < centers
    records["direction"], records["baselines"] = (
        np.where(is_below, -directions, directions),
        centers,
    )
    records["channel"] = 2 * columns + is_below[np.arange(len(rows)), columns]
    records["weight"] = np.where(is_full_weight[indices], 1.0, _HIGH_SCORE_WEIGHT)
    records["strength"], records["timeout"] = result.score[indices], settings.incident_gap
    records["is_outlier"] = is_outlier[indices]
    return _build_evidence(source_batch, records)


def build_baseline_evidence(
    source_batch: SourceBatch,
    comparison: baselines.Comparison,
    columns: Sequence[int],
    settings: IncidentSettings,
) -> Evidence:
    """Return one record for each deviating feature of each event, the strongest first.

    Args:
        source_batch: The batch, with rows in the model's units.
        comparison: Its events against their baselines.
        columns: The feature column of each baseline.
        settings: The tracker's settings.
    """
    indices, features = np.nonzero(comparison.strengths)
    if not len(indices):
        return _build_evidence(source_batch, None)
    order = np.lexsort((-abs(comparison.strengths[indices, features]), indices))
    indices, features = indices[order], features[order]
    records, strengths = (
        _create_records(source_batch, indices),
        comparison.strengths[indices, features],
    )
    records["baselines"][:, columns] = comparison.expected[indices]
    records["channel"] = 2 * np.array(columns)[features] + (strengths < 0)
    records["count"] = np.diff(indices, prepend=-1) > 0
    records["strength"] = abs(strengths)
    records["is_critical"] = abs(strengths) >= _CRITICAL_STRENGTH
    calm_seconds = baselines.CALM_EVENTS * comparison.intervals[indices, features]
    records["timeout"] = np.maximum(calm_seconds, settings.incident_gap)
    if (is_superimposed := comparison.is_superimposed[indices, features]).any():
        lasting = records[is_superimposed]  # they only keep the earlier incident open
        lasting["count"] = lasting["strength"] = lasting["is_critical"] = 0
        records["channel"][is_superimposed] += SUPERIMPOSED
        records = np.insert(records, np.flatnonzero(is_superimposed) + 1, lasting)
    return _build_evidence(source_batch, records)


def reorder_evidence(parts: Sequence[Evidence], times: Array, order: Array) -> list[Evidence]:
    """Return evidence with the event counts of `parts`, for their events in another order.

    Args:
        parts: The evidence of n consecutive events.
        times: (n,) Their times.
        order: (n,) Their indices in the new order.
    """
    records = Evidence.merge(parts, sys.maxsize).records
    if records is not None:
        records["position"] = np.argsort(order)[records["position"] - 1] + 1
        records = records[np.argsort(records["position"], kind="stable")]
    reordered, start = [], 0
    for part in parts:
        end = start + part.event_count
        earlier_records = None if records is None else records[records["position"] <= end]
        time = estimate_latest_time(times[order[start:end]])
        reordered.append(Evidence(end, time, earlier_records).skip_events(start))
        start = end
    return reordered


def _find_baseline_clusters(scorer: Scorer) -> Array:
    """Return (k,) whether each center is usual enough to measure a deviation from."""
    rarities = np.where(scorer.is_active & ~scorer.is_provisional, scorer.rarities, np.inf)
    return np.asarray(rarities <= rarities.min() + _MAX_BASELINE_RARITY)


def _create_records(source_batch: SourceBatch, indices: Array) -> Records:
    """Return records with the origin and the values of the events at `indices` (m,)."""
    batch = source_batch.batch
    records = np.zeros(len(indices), get_record_dtype(batch.rows.shape[1]))
    records["time"] = np.nan if source_batch.times is None else source_batch.times[indices]
    records["position"], records["count"] = indices + 1, 1
    records["partition"], records["row"] = source_batch.partition, batch.row_indices[indices]
    records["offset"] = source_batch.get_offsets(batch.message_indices[indices])
    records["values"] = batch.rows[indices]
    if batch.ids is not None:
        records["id"] = batch.ids.take_padded(indices, MAX_ID_BYTES)
    return records


def estimate_latest_time(times: Array | None) -> float | None:
    """Return the event time at the end of `times` (n,), or None if its last events have none."""
    last_times = [] if times is None else times[-_LATEST_TIME_COUNT:].tolist()
    known_times = [time for time in last_times if not math.isnan(time)]
    return statistics.median_low(known_times) if known_times else None


def _build_evidence(source_batch: SourceBatch, records: Records | None) -> Evidence:
    return Evidence(len(source_batch.batch), estimate_latest_time(source_batch.times), records)
