"""Distinguishes scattered outliers from new segments, so that outliers never receive a center."""

import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.scorer import Scorer
from streamkm.model.search import compute_median, compute_squared_distances, draw_indices
from streamkm.model.search_kernel import find_nearest_centers

_MAX_OUTLIER_SHARE = 0.12  # of the traffic: any more is the stream itself, however scattered

_MIN_POINTS = 24  # with fewer, no point counts as isolated
_NEIGHBOR_RANK = 3  # isolation is the distance to this neighbor, so that pairs are isolated too
_NEIGHBOR_SAMPLE_SIZE, _CHUNK_SIZE = 384, 1024  # bound the distance matrix
_ISOLATION_FACTOR = 3  # an isolated point's neighbor is this many times farther than the median

_SEED_COUNT = 64  # outliers around which a dense group is sought
_MIN_GROUP_ROWS = 6
_GROUP_RADII = (3, 5, 8, 13, 21)  # in median distances from an inlier to its center
_RADIUS_SAMPLE_SIZE = 512  # rows that estimate that median
_MIN_CONTRAST = 4  # standard errors by which a wide group is denser than its surroundings


def find_isolated_points(points: Array, rng: np.random.Generator) -> Array:
    """Return (n,) the mask of `points` (n, p) that have no near neighbors.

    This needs no centers or thresholds, so it is used while the model is warming up.
    """
    if len(points) < _MIN_POINTS:
        return np.zeros(len(points), bool)
    neighbors = points[rng.permutation(len(points))[:_NEIGHBOR_SAMPLE_SIZE]]
    squared = np.empty(len(points))
    for start in range(0, len(points), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        matrix = compute_squared_distances(points[chunk], neighbors)
        squared[chunk] = np.partition(matrix, _NEIGHBOR_RANK)[:, _NEIGHBOR_RANK]
    median, upper_quantile = np.quantile(squared, [0.5, 1 - _MAX_OUTLIER_SHARE])
    return squared > max(_ISOLATION_FACTOR**2 * median, upper_quantile, 1e-12)


def find_unsupported_outliers(
    scorer: Scorer,
    points: Array,
    weights: Array,
    *,
    labels: Array,
    is_outlier: Array,
    min_share: float,
    is_whole_dataset: bool,
    rng: np.random.Generator,
) -> Array:
    """Return (n,) the mask of outliers that do not belong to a dense group of outliers.

    Args:
        scorer: The scorer that gave `labels` and `is_outlier`.
        points: (n, p) the sample, in the scorer's space.
        weights: (n,) their weights.
        labels: (n,) each point's nearest cluster.
        is_outlier: (n,) the outliers.
        min_share: The share of the total weight that a group needs.
        is_whole_dataset: Accept sparser groups, because no later rows can add to them.
        rng: Chooses the outliers around which groups are sought.
    """
    centers = scorer.center_points
    outliers, outlier_weights = points[is_outlier], weights[is_outlier]
    total_weight = weights.sum()
    standard_error = np.sqrt(_MAX_OUTLIER_SHARE * (weights @ weights))
    if outlier_weights.sum() > _MAX_OUTLIER_SHARE * total_weight + 2 * standard_error:
        return np.zeros(len(points), bool)
    if len(outliers) < _MIN_GROUP_ROWS:
        return is_outlier
    inliers = np.flatnonzero(~is_outlier)[:: max(1, len(points) // _RADIUS_SAMPLE_SIZE)]
    inlier_distances = np.linalg.norm(points[inliers] - centers[labels[inliers]], axis=1)
    cluster_radius = compute_median(inlier_distances) if len(inliers) else 0.0
    seeds = np.unique(draw_indices(rng, outlier_weights, _SEED_COUNT))
    squared = compute_squared_distances(outliers[seeds], outliers)
    seed_distances = np.linalg.norm(outliers[seeds] - centers[labels[is_outlier][seeds]], axis=1)
    min_weight = min_share * total_weight

    # A ball around a seed is a group if it is heavy enough, and supports twice its radius.
    is_supported = np.zeros(len(outliers), bool)
    for multiple in _GROUP_RADII:
        radius = multiple * cluster_radius
        is_in_ball, is_in_double_ball = squared <= radius**2, squared <= 4 * radius**2
        count = is_in_ball.sum(1)
        is_group = (is_in_ball @ outlier_weights >= min_weight) & (count >= _MIN_GROUP_ROWS)
        if multiple > _GROUP_RADII[0]:
            # A group that is wider than the clusters must be distinct from them and from scatter.
            shell_count = is_in_double_ball.sum(1) - count
            is_group &= radius <= seed_distances / 2
            is_group &= count - 2 * shell_count >= _MIN_CONTRAST * np.sqrt(count + shell_count)
        is_supported |= is_in_double_ball[is_group].any(0)

    if is_whole_dataset:
        center_spacing = np.median(find_nearest_centers(centers[scorer.is_active])[1])
        if center_spacing < (_GROUP_RADII[0] * cluster_radius) ** 2:
            # Several centers share each segment, so `cluster_radius` understates a segment's size.
            # Size the ball by the seed's distance from the clusters, and require a larger group.
            is_in_ball = squared <= (seed_distances[:, None] / 5) ** 2
            is_group = is_in_ball @ outlier_weights >= 2 * min_weight
            is_group &= is_in_ball.sum(1) >= 4 * _MIN_GROUP_ROWS
            is_supported |= is_in_ball[is_group].any(0)

    is_unsupported = is_outlier.copy()
    is_unsupported[is_outlier] = ~is_supported
    return is_unsupported
