"""Fits a scorer's thresholds and anomaly score to the sample, once its centers are final."""

from dataclasses import dataclass

import numpy as np

from streamkm.model import kernel
from streamkm.model.arrays import Array, safe_divide
from streamkm.model.completion import find_measurable
from streamkm.model.jit import jit_fastmath
from streamkm.model.scorer import Scorer
from streamkm.model.search import compute_median
from streamkm.model.spreads import Spreads, fit_precisions
from streamkm.model.thresholds import fit_thresholds

_MIN_THRESHOLD_ROWS, _MIN_ROWS_PER_CLUSTER = 32, 3  # with fewer rows, no row is an outlier
_MAX_THRESHOLD = 1e18  # a larger one is infinite, because its square would overflow float32
_POINT_RESOLUTION = 1e-6  # of a scaled value: several times the precision of float32
_MIN_RESOLUTION = 1e-15  # between points; its square is still a normal float32
_MAJOR_WEIGHT_FRACTION = 0.9  # the heaviest clusters that together hold this are the major ones
# The distance to the origin contributes p / (p + 7) of a typical anomaly score, and at most 0.6.
_GLOBAL_SCORE_DIMENSIONS, _MAX_GLOBAL_SCORE_FRACTION = 7, 0.6
_MIN_SCORE_SCALE = 1e-3  # keeps the score's factors finite when all rows coincide
# The relative uncertainty of the deviations of a cluster of m rows is 16 / max(m, 4).
_UNCERTAINTY_ROWS, _MIN_UNCERTAINTY_ROWS = 16, 4
_MIN_RELATIVE_RADIUS = 0.25  # of the root mean squared distance over all clusters
_MIN_FEATURE_FRACTION, _MIN_CENTER_FRACTION = 1e-4, 1e-12  # a smaller deviation is rounding
# Centers are nearer to the n rows that they were fitted to than to new ones, by about 3 k / n.
_OVERFIT_FACTOR = 3


@dataclass(frozen=True)
class Calibration:
    """The statistics of a sample of n rows under a calibrated scorer.

    Attributes:
        labels: (n,) Each row's cluster.
        is_inlier: (n,) Whether the row is within its own cluster's limits.
        deviations: (k, d) Upper estimates within each cluster, in the units of the rows.
        radii: (k,) Root mean squared distances between points.
        mean_cost: The expected squared distance of a new row, capped at its threshold.
        cost_variation: That cost's standard deviation divided by its mean.
        outlier_rate: The fraction of the weight that is not in `is_inlier`.
    """

    labels: Array
    is_inlier: Array
    deviations: Array
    radii: Array
    mean_cost: float
    cost_variation: float
    outlier_rate: float


def calibrate_scorer(
    scorer: Scorer,
    previous: Scorer,
    rows: Array,
    points: Array,
    weights: Array,
    is_trusted: Array,
    is_excluded: Array,
    is_isolated: Array | None,
    is_frozen: Array,
    is_missing: Array | None = None,
) -> Calibration:
    """Set the thresholds, spreads, cluster order and score weights of `scorer`.

    Args:
        scorer: Has its final centers. Modified in place.
        previous: The scorer before the refit. It provides what the sample cannot measure.
        rows: (n, d) The completed sample.
        points: (n, p) The rows in `scorer.space`.
        weights: (n,) The rows' weights.
        is_trusted: (n,) The rows that are known to be inliers.
        is_excluded: (n,) The rows that must not widen a threshold.
        is_isolated: (n,) See `fit_precisions`.
        is_frozen: (k,) The clusters that keep the limits that they have in `previous`.
        is_missing: (n, d) The cells of `rows` that `complete_sample` filled, or None for none.
    """
    k, active = scorer.settings.k, np.flatnonzero(scorer.is_active)
    labels, squared, _, _ = kernel.assign_points(points, weights, scorer.center_points[active])
    labels = active[labels]
    is_measurable = np.ones(scorer.centers.shape, bool)
    if is_missing is not None:
        is_measurable = find_measurable(is_missing, labels, k)

    # 1. The sphere of each cluster.
    resolution, fit_weights = compute_resolution(scorer), weights * ~is_excluded
    if (fixed := scorer.settings.threshold) is not None:
        euclidean = np.sqrt(2 * fixed) if scorer.settings.metric == "cosine" else fixed
        thresholds = np.full(k, euclidean / scorer.space.distance_unit)
    else:
        thresholds = np.full(k, np.inf)
        if len(rows) >= max(_MIN_THRESHOLD_ROWS, _MIN_ROWS_PER_CLUSTER * k):
            thresholds = fit_thresholds(
                labels, np.sqrt(squared), fit_weights, is_trusted, np.ones(k, bool)
            )
        thresholds = np.maximum(_fill_unknown_thresholds(thresholds, scorer, previous), resolution)
    # A frozen cluster keeps its limits. They can be converted to a new scale, but not to new axes.
    ratios = np.ones(points.shape[1])
    is_frozen = is_frozen & (previous.squared_thresholds > 0) & (fixed is None)
    if scorer.space is not previous.space:
        is_frozen &= not len(scorer.space.projection) and previous.space.scale_factors.all()
        if is_frozen.any():
            ratios = scorer.space.scale_factors / previous.space.scale_factors
    thresholds[is_frozen] = np.sqrt(previous.squared_thresholds[is_frozen]) * ratios.mean()
    scorer.squared_thresholds[:] = np.where(
        thresholds < _MAX_THRESHOLD, np.minimum(thresholds, _MAX_THRESHOLD) ** 2, np.inf
    )
    row_limits = scorer.squared_thresholds[labels]
    is_inlier = squared <= row_limits

    # 2. The ellipsoid of each cluster, if its threshold is automatic.
    precisions = np.zeros(scorer.center_points.shape)
    if fixed is None and np.isfinite(row_limits).all():
        precisions, is_in_ellipsoid = fit_precisions(
            points,
            scorer.center_points,
            labels,
            fit_weights * is_inlier,
            is_isolated=is_isolated,
            thresholds=thresholds,
            resolution=resolution,
            is_measurable=_find_measurable_axes(scorer, is_measurable),
        )
        precisions[is_frozen] = previous.get_spreads().precisions[is_frozen] / ratios**2
        is_inlier &= np.where(is_frozen[labels], is_trusted, is_in_ellipsoid)

    # 3. The inliers' spreads. A feature that a cluster's rows lack keeps its previous deviation.
    inlier_weights = weights * is_inlier
    weight_sums = np.bincount(labels, inlier_weights, k)
    variances = _compute_variances(rows, inlier_weights, labels, scorer.centers)
    radii = np.sqrt(safe_divide(np.bincount(labels, inlier_weights * squared, k), weight_sums))
    is_updated, deviations = is_measurable | ~previous.is_active[:, None], np.sqrt(variances)
    scorer.spreads = Spreads(
        deviations=np.where(is_updated, deviations, previous.get_spreads().deviations),
        radii=radii,
        precisions=precisions.astype(np.float32),
    )

    # 4. The anomaly score.
    fractions, costs = weights / weights.sum(), np.minimum(squared, row_limits)
    _order_clusters(scorer, weight_sums)
    _set_score_weights(scorer, points, mean_distance=float(fractions @ np.sqrt(costs)))

    mean_cost = float(fractions @ costs)
    cost_deviation = np.sqrt(fractions @ (costs - mean_cost) ** 2)
    return Calibration(
        labels=labels,
        is_inlier=is_inlier,
        deviations=_widen_deviations(
            scorer, deviations, row_counts=np.bincount(labels, minlength=k), mean_cost=mean_cost
        ),
        radii=radii,
        mean_cost=mean_cost * (1 + _OVERFIT_FACTOR * k / len(rows)),
        cost_variation=float(cost_deviation / mean_cost) if mean_cost > 0 else 0.0,
        outlier_rate=float(fractions @ ~is_inlier),
    )


@jit_fastmath
def _compute_variances(rows: Array, weights: Array, labels: Array, centers: Array) -> Array:
    """Return (k, d) the weighted variances of `rows` (n, d); 0 for a column that is NaN.

    The sums are of differences from `centers` (k, d), so that they do not cancel.
    """
    k, d = centers.shape
    weight_sums, sums, variances = np.zeros(k), np.zeros((k, d)), np.zeros((k, d))
    for i in range(len(rows)):
        j, weight = labels[i], weights[i]
        weight_sums[j] += weight
        for f in range(d):
            difference = rows[i, f] - centers[j, f]
            sums[j, f] += weight * difference
            variances[j, f] += weight * difference * difference
    for j in range(k):
        for f in range(d):
            variance = variances[j, f] / weight_sums[j] - (sums[j, f] / weight_sums[j]) ** 2
            variances[j, f] = variance if variance > 0 else 0.0
    return variances


def compute_resolution(scorer: Scorer) -> Array:
    """Return (k,) the distance between points that rounding alone can put a row from its center.

    Points are float32. A center comes from float64 sums over a window of rows, and each addition
    can lose one unit in the last place of the value, however near the origin its point is.
    """
    space, centers = scorer.space, scorer.centers
    errors = scorer.settings.window_size * np.finfo(np.float64).eps * np.abs(centers)
    errors = space.scale_factors * (errors + _POINT_RESOLUTION * np.abs(centers - space.origin))
    if len(space.projection):
        errors = errors @ np.abs(space.projection)
    resolution: Array = np.linalg.norm(errors, axis=1)
    return np.maximum(resolution, _MIN_RESOLUTION)


def _fill_unknown_thresholds(thresholds: Array, scorer: Scorer, previous: Scorer) -> Array:
    """Return `thresholds` (k,) with the previous or the median value where none was measured."""
    if scorer.space is previous.space:
        is_kept = ~np.isfinite(thresholds) & previous.is_active
        thresholds = np.where(is_kept, np.sqrt(previous.squared_thresholds), thresholds)
    is_unknown = np.isnan(thresholds)
    if is_unknown.any():
        thresholds[is_unknown] = np.inf if is_unknown.all() else np.nanmedian(thresholds)
    return thresholds


def _find_measurable_axes(scorer: Scorer, is_measurable: Array) -> Array:
    """Convert `is_measurable` from columns (k, d) to axes (k, p)."""
    if not len(scorer.space.projection):
        return is_measurable
    # Every projected axis depends on every known column.
    known_columns = np.delete(is_measurable, scorer.space.unknown_columns, axis=1)
    return np.broadcast_to(known_columns.all(axis=1, keepdims=True), scorer.center_points.shape)


def _order_clusters(scorer: Scorer, weight_sums: Array) -> None:
    """Set `cluster_order` and `major_count` from `weight_sums` (k,).

    The score measures the distance to the major clusters, so that anomalies which are numerous
    enough to have a small cluster of their own still score high.
    """
    active = np.flatnonzero(scorer.is_active)
    scorer.cluster_order = active[np.argsort(-weight_sums[active], kind="stable")].astype(np.int32)
    cumulative = np.cumsum(weight_sums[scorer.cluster_order])
    scorer.major_count = int(cumulative.searchsorted(_MAJOR_WEIGHT_FRACTION * cumulative[-1])) + 1


def _set_score_weights(scorer: Scorer, points: Array, mean_distance: float) -> None:
    """Set `local_weight` and `global_weight`, so that a typical one of `points` (n, p) scores 1."""
    norms, p = np.sqrt(np.einsum("ij,ij->i", points, points)), points.shape[1]
    median_norm = max(compute_median(norms), _MIN_SCORE_SCALE)
    # In more dimensions the distances to nearby centers differ less, so the distance to the origin
    # is more informative.
    global_fraction = min(p / (p + _GLOBAL_SCORE_DIMENSIONS), _MAX_GLOBAL_SCORE_FRACTION)
    scorer.local_weight = (1 - global_fraction) / max(mean_distance, _MIN_SCORE_SCALE * median_norm)
    scorer.global_weight = global_fraction / median_norm


def _widen_deviations(
    scorer: Scorer, deviations: Array, *, row_counts: Array, mean_cost: float
) -> Array:
    """Return `deviations` (k, d) with margins and lower bounds, for the drift detector.

    A feature that hardly varies in a cluster, or in its few sampled rows, would otherwise make
    noise look like drift.
    """
    uncertainty = _UNCERTAINTY_ROWS / np.maximum(row_counts, _MIN_UNCERTAINTY_ROWS)
    deviations = deviations * (1 + np.sqrt(uncertainty)[:, None] / 2)
    if scorer.settings.metric != "mahalanobis":
        min_radii = np.sqrt(mean_cost) * (_MIN_RELATIVE_RADIUS + uncertainty)
        radii = np.maximum(scorer.get_spreads().radii, min_radii) * (1 + uncertainty)
        axis_deviations = radii / np.sqrt(scorer.center_points.shape[1])
        lower_bounds = safe_divide(axis_deviations[:, None] / 2, scorer.space.scale_factors)
        deviations = np.maximum(deviations, lower_bounds)
    feature_bounds = _MIN_FEATURE_FRACTION * scorer.feature_deviations
    center_bounds = _MIN_CENTER_FRACTION * np.abs(scorer.centers)
    deviations = np.maximum(deviations, feature_bounds + center_bounds)
    deviations[:, list(scorer.space.unknown_columns)] = 0  # such a column cannot drift
    return deviations
