"""Records each segment's size and center over time, in bounded memory, and reads them back."""

from typing import Any

import numpy as np

from streamkm.storage.timeline import SegmentSample, SegmentTrends
lazy from streamkm.features.schema import Schema
lazy from streamkm.model.scorer import Scorer
lazy from streamkm.model.stats import ModelStats

MAX_SEGMENTS, MAX_COLUMNS = 64, 32  # the largest segments, and the first columns
# The number of samples follows from the size of one, since they are stored in snapshots.
_TARGET_BYTES, _MIN_SAMPLES, MAX_SAMPLES = 32_000, 12, 160
_DTYPE = np.dtype("<f4")
_CLUSTER, _GENERATION, _SHARE, _CENTER = range(4)  # the columns of `SegmentSample.table`


def add_segment_sample(
    trends: SegmentTrends,
    *,
    schema: Schema,
    scorer: Scorer,
    stats: ModelStats,
    event_time: float | None,
) -> SegmentTrends:
    """Return `trends` with a sample of the model, which replaces any at the same or a later count.

    Beyond the size limit, the sample whose neighbors are closest in event count is dropped.
    """
    columns = [
        column for column, feature in enumerate(schema.column_features) if feature.kind != "vector"
    ][:MAX_COLUMNS]
    column_names = tuple(schema.names[column] for column in columns)
    clusters = np.flatnonzero(scorer.is_active)
    clusters = clusters[np.argsort(-stats.shares[clusters])[:MAX_SEGMENTS]]
    centers = schema.to_original_units(scorer.centers[clusters])
    centers[:, list(scorer.space.unknown_columns)] = np.nan
    table = np.column_stack(
        [clusters, scorer.generations[clusters], stats.shares[clusters], centers[:, columns]]
    )
    with np.errstate(over="ignore"):  # infinity is shown as a missing value
        sample = SegmentSample(
            stats.events, event_time, stats.weight_sum, table.astype(_DTYPE).tobytes()
        )
    earlier = trends.samples if trends.column_names == column_names else ()
    samples = [*(each for each in earlier if each.event_count < sample.event_count), sample]
    max_count = min(max(_TARGET_BYTES // len(sample.table), _MIN_SAMPLES), MAX_SAMPLES)
    while len(samples) > max_count:
        counts = np.array([each.event_count for each in samples])
        del samples[int(np.argmin(counts[2:] - counts[:-2])) + 1]
    return SegmentTrends(column_names, tuple(samples))


def merge_trends(stored: SegmentTrends, own: SegmentTrends) -> SegmentTrends:
    """Return the `stored` samples, followed by the later ones of `own`."""
    if not stored.samples or (own.samples and own.column_names != stored.column_names):
        return own
    last_count = stored.samples[-1].event_count
    later = (sample for sample in own.samples if sample.event_count > last_count)
    return SegmentTrends(stored.column_names, (*stored.samples, *later))


def select_segment_trend(
    trends: SegmentTrends, cluster: int, generation: int
) -> list[dict[str, Any]]:
    """Return one JSON object for each sample of a segment, with its center by column name."""
    points = []
    for sample in trends.samples:
        table = np.frombuffer(sample.table, _DTYPE).reshape(-1, _CENTER + len(trends.column_names))
        is_selected = (table[:, _CLUSTER] == cluster) & (table[:, _GENERATION] == generation)
        points += [
            {
                "events": sample.event_count,
                "event_time": sample.event_time,
                "share": row[_SHARE],
                "size": row[_SHARE] * sample.weight_sum,
                "center": dict(zip(trends.column_names, row[_CENTER:], strict=True)),
            }
            for row in table[is_selected].tolist()
        ]
    return points
