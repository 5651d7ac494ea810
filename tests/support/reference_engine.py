"""The scoring step in plain float64 array operations, to which the engines are compared."""

import numpy as np

from streamkm.config.model_settings import MAX_VALUE
from streamkm.model.kernel import MAX_COORDINATE, SKIP_WEIGHT
from streamkm.model.layout import STATISTIC_COUNT, ClusterParameter


def score_rows(rows, weights, window_offset, window_size, args):
    """Return the result of `kernel.score_rows`, which documents the arguments."""
    (n, d), k, order = rows.shape, len(args.center_points), args.cluster_order
    rows, indices = rows.astype(np.float64), np.arange(n)
    if not (np.abs(rows) < MAX_VALUE).all():
        return (False, *[np.empty(0)] * 5)
    origin, factors = args.standardization
    points = np.clip((rows - origin) * factors, -MAX_COORDINATE, MAX_COORDINATE).astype(np.float32)
    points = (points @ args.projection if len(args.projection) else points).astype(np.float64)

    # The columns of these arrays are the clusters in `order`.
    terms = (points[:, None] - args.center_points[order]) ** 2
    squared, standardized = terms.sum(axis=2), (terms * args.precisions[order]).sum(axis=2)
    thresholds = args.cluster_parameters[ClusterParameter.SQUARED_THRESHOLD, order]
    ranks = squared.argmin(axis=1)
    labels, nearest = order[ranks], squared[indices, ranks]
    is_outlier = ((squared > thresholds) | (standardized > 1)).all(axis=1)
    scores = (
        np.sqrt(squared[:, : args.major_count].min(axis=1)) * args.local_weight
        + np.linalg.norm(points, axis=1) * args.global_weight
        + args.cluster_parameters[ClusterParameter.RARITY, labels]
    )

    slice_count = (window_offset + n - 1) // window_size + 1 if window_size and n else 0
    tables = np.zeros((slice_count, k, d + STATISTIC_COUNT))
    if window_size:
        weights = weights if len(weights) else np.ones(n)
        counts = (weights != SKIP_WEIGHT).astype(float)
        inlier_counts = counts * ~is_outlier
        weights, costs = (
            inlier_counts * weights,
            inlier_counts * np.minimum(nearest, thresholds[ranks]),
        )
        columns = weights, inlier_counts, counts - inlier_counts, costs, costs**2
        terms = np.column_stack([rows * weights[:, None], *columns])
        np.add.at(tables, ((window_offset + indices) // window_size, labels), terms)
    distances = np.sqrt(nearest) * args.distance_unit
    return True, labels, distances, scores.astype(np.float32), is_outlier, tables
