"""Explains a batch's outliers for their alerts."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamkm.features.schema import Feature, Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.model.scorer import Result, Scorer

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.intp]

TOP_FEATURE_COUNT = 3


def build_alerts(
    source_batch: SourceBatch,
    rows: FloatArray,
    result: Result,
    scorer: Scorer,
    schema: Schema,
    indices: IndexArray,
) -> list[dict[str, Any]]:
    """Return one alert for each of `indices`. A missing value is null, and not in `features`.

    Args:
        source_batch: The batch, for its event ids and offsets.
        rows: (n, d) its scored rows.
        result: Their results.
        scorer: The scorer that produced `result`.
        schema: The features of `rows`.
        indices: (m,) the rows to alert on.
    """
    batch, clusters = source_batch.batch, result.cluster[indices]
    names = [feature.name for feature in schema.features]
    events, centers = (
        to_feature_values(rows[indices], schema),
        to_feature_values(scorer.centers, schema),
    )
    shares = _compute_feature_shares(rows[indices], clusters, scorer, schema)
    is_missing = np.isnan(rows[indices][:, [feature.start for feature in schema.features]])
    top = np.argsort(is_missing - shares, axis=1)[:, :TOP_FEATURE_COUNT]
    columns: dict[str, list[Any]] = {
        "kind": np.where(result.outlier[indices], "outlier", "high_score").tolist(),
        "id": [
            msgspec.Raw((batch.ids and batch.ids.get_bytes(i)) or b"null") for i in indices.tolist()
        ],
        "cluster": clusters.tolist(),
        "generation": scorer.generations[clusters].tolist(),
        "distance": result.distance[indices].tolist(),
        "threshold": scorer.thresholds[clusters].tolist(),
        "score": result.score[indices].tolist(),
        "partition": [source_batch.partition] * len(indices),
        "offset": source_batch.get_offsets(batch.message_indices[indices]).tolist(),
        "row": batch.row_indices[indices].tolist(),
        "event": [dict(zip(names, event, strict=True)) for event in events],
        "features": [
            [
                {"feature": names[f], "value": event[f], "usual": centers[c][f], "share": share}
                for f, share in zip(features, parts, strict=True)
                if is_present[f]
            ]
            for event, is_present, c, features, parts in zip(
                events,
                (~is_missing).tolist(),
                clusters.tolist(),
                top.tolist(),
                np.take_along_axis(shares, top, axis=1).round(4).tolist(),
                strict=True,
            )
        ],
    }
    return [dict(zip(columns, alert, strict=True)) for alert in zip(*columns.values(), strict=True)]


def _compute_feature_shares(
    rows: FloatArray, clusters: NDArray[Any], scorer: Scorer, schema: Schema
) -> FloatArray:
    """Return (n, feature count) each feature's share of the squared distance to the center."""
    starts = [feature.start for feature in schema.features]
    return np.add.reduceat(
        scorer.compute_contributions(rows, clusters), starts, axis=1, dtype=np.float64
    )


def to_feature_values(rows: FloatArray, schema: Schema) -> list[tuple[Any, ...]]:
    """Return each row of `rows` (n, d) as one value for each feature, in original units."""
    original = schema.to_original_units(rows)
    columns = [
        _to_column_values(feature, original[:, feature.columns]) for feature in schema.features
    ]
    return list(zip(*columns, strict=True))


def _to_column_values(feature: Feature, values: FloatArray) -> list[Any]:
    if feature.kind == "vector":
        return [None if math.isnan(vector[0]) else vector for vector in values.tolist()]
    if feature.kind == "category":
        labels = np.array([*feature.labels, None])
        is_known = values.max(axis=1) > 0
        return labels[np.where(is_known, values.argmax(axis=1), -1)].tolist()  # type: ignore[no-any-return]
    numbers: list[float] = values[:, 0].tolist()
    if feature.options.log:  # undoing the log leaves 99.99999999999997 for 100
        return [float(f"{number:.13g}") if math.isfinite(number) else None for number in numbers]
    return numbers
