"""Compares aggregated batches with the baselines of their entities."""

from collections.abc import Sequence

import numpy as np

from streamkm.alerting.evidence import Evidence
from streamkm.alerting.evidence_builder import build_baseline_evidence, reorder_evidence
from streamkm.alerting.incidents import IncidentTracker
from streamkm.entities.partition import EntityPartition
from streamkm.features.baselines import Comparison, compare_with_baselines
from streamkm.features.source_batch import SourceBatch
from streamkm.model.arrays import Array


def compute_baseline_evidence(
    partition: EntityPartition,
    batches: Sequence[SourceBatch],
    rows: Array,
    *,
    columns: tuple[int, ...],
    incidents: IncidentTracker,
) -> list[Evidence]:
    """Update the baselines with `batches`, and return evidence with the event count of each.

    The events of several input partitions are compared and reported in time order, so the n-th
    event of the evidence can belong to another batch than the n-th event of `batches`.

    Args:
        partition: Holds the baselines.
        batches: n events with their times, and with rows in the model's units.
        rows: (n,) The table row of each event's entity.
        columns: The feature columns that have a baseline.
        incidents: Provides the settings and the rejected incidents.
    """
    times = np.concatenate([each.times for each in batches if each.times is not None])
    values = np.concatenate([each.batch.rows[:, columns] for each in batches])
    is_interleaved = len({each.partition for each in batches}) > 1
    order = np.argsort(times, kind="stable") if is_interleaved else np.arange(len(times))
    comparison = compare_with_baselines(
        partition.table.state,
        rows[order],
        times=times[order],
        values=values[order],
        is_rejected=incidents.find_rejected(times[order], columns),
        series_count=len(columns) * partition.settings.expected_count,
    )
    ends = np.cumsum([len(each.batch) for each in batches])
    evidence = [
        build_baseline_evidence(
            source_batch,
            Comparison._make(array[ranks] for array in comparison),
            columns,
            incidents.settings,
        )
        for source_batch, ranks in zip(batches, np.split(np.argsort(order), ends[:-1]), strict=True)
    ]
    return reorder_evidence(evidence, times, order) if is_interleaved else evidence
