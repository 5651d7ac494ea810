"""Each cluster's spread in each feature, and the outlier limits that follow from it.

A cluster's automatic threshold is a sphere, whose radius depends on its widest features. A value
that is extreme in a narrow feature can lie well inside that sphere. So each cluster also has an
axis-aligned ellipsoid. A point is an inlier if it is inside both limits of some cluster.
"""

from itertools import pairwise

import msgspec
import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath
from streamkm.model.thresholds import fit_thresholds

_MIN_ROWS = 32  # with fewer rows in a cluster, the 95% quantile is little more than the maximum
_MAX_ROWS = 512  # per cluster: more would slow a refit, and the quantiles are within 5% already
TAIL_QUANTILE = 0.95
_NORMAL_MEDIAN, NORMAL_TAIL = 0.6745, 1.96  # the 50% and 95% quantiles of |x| for x ~ N(0, 1)
# The limit on the standardized distance over p axes is sqrt(p) plus this. Fewer than one Gaussian
# point in a million exceeds it, which leaves a margin for the error of the estimated spreads.
_LIMIT_MARGIN = 4.5
# An axis on which the most frequent values hold this fraction of a cluster's rows, measured as the
# probability that two rows are equal, is discrete: its spread does not bound its next value.
_MAX_TIE_PROBABILITY = 0.25
_WIDE_THRESHOLD_RATIO = 2  # of a wide cluster's threshold to that of a typical event
MAX_RARE_SHARE = 0.02  # of the weight; a larger cluster has enough rows to measure its tail
_MIN_CORE_SHARE = 1 / 4  # of the typical spread, for a wide cluster; 2 / m if it has few rows
_SPREAD_ERRORS = 2  # the spread of a wide cluster's m rows is multiplied by 1 + 2 / sqrt(m)


class Spreads(msgspec.Struct, frozen=True):
    """What a refit measured within each cluster. The arrays are never changed in place.

    Attributes:
        deviations: (k, d) standard deviations, in the units of the rows.
        radii: (k,) root mean squared distances between points.
        precisions: (k, p) float32 inverse squared semi-axes of each ellipsoid, between points. An
            axis with 0 has no limit of its own.
    """

    deviations: np.ndarray
    radii: np.ndarray
    precisions: np.ndarray

    @classmethod
    def create_blank(cls, cluster_count: int, feature_count: int, axis_count: int) -> Spreads:
        """Create the spreads of a model that has measured none: no axis has a limit."""
        return cls(
            deviations=np.zeros((cluster_count, feature_count)),
            radii=np.zeros(cluster_count),
            precisions=np.zeros((cluster_count, axis_count), np.float32),
        )

    def compute_inner_limits(self) -> Array:
        """Return (k,) the squared shortest semi-axes. A nearer point is inside the ellipsoid."""
        with np.errstate(divide="ignore", over="ignore"):
            limits: Array = 1 / self.precisions.max(axis=1)
        return limits


def fit_precisions(
    points: Array,
    center_points: Array,
    labels: Array,
    weights: Array,
    *,
    is_isolated: Array | None,
    thresholds: Array,
    resolution: Array,
    is_measurable: Array,
) -> tuple[Array, Array]:
    """Fit each cluster's ellipsoid.

    Args:
        points: (n, p) float32.
        center_points: (k, p) float32.
        labels: (n,) each point's cluster.
        weights: (n,) the points' weights; 0 for a point outside its cluster's sphere.
        is_isolated: (n,) the scattered outliers, which do not describe a wide cluster. With
            None, wide clusters are fitted like the others, so that they include their long tails.
        thresholds: (k,) the radii of the spheres.
        resolution: (k,) the smallest distance that is more than rounding error.
        is_measurable: (k, p) False where too few rows of the cluster have a value on the axis.

    Returns:
        (k, p) inverse squared semi-axes, with 0 for an axis that gets no limit, and (n,) whether
        each point is inside its cluster's ellipsoid.
    """
    k = len(center_points)
    order = np.argsort(thresholds)
    weight_sums = np.bincount(labels, weights, k)
    cumulative = weight_sums[order].cumsum()
    typical_threshold = thresholds[order[cumulative.searchsorted(cumulative[-1] / 2)]]
    is_wide = np.zeros(k, bool)
    if is_isolated is not None:
        is_wide = thresholds > _WIDE_THRESHOLD_RATIO * typical_threshold
        is_wide &= weight_sums < MAX_RARE_SHARE * cumulative[-1]
        weights = weights * ~(is_isolated & is_wide[labels])
    weight_sums = np.bincount(labels, weights, k)
    residuals, edges = _select_residuals(points, center_points, labels, weights, weight_sums)
    for start, stop in pairwise(edges.tolist()):
        residuals[:, start:stop].sort()
    spreads = _estimate_spreads(residuals, edges)

    is_wide &= weight_sums > 0
    if is_wide.any():
        typical_spreads = np.sort(spreads[~is_wide], axis=0)[np.count_nonzero(~is_wide) // 2]
        for j in np.flatnonzero(is_wide):
            spreads[j] = _estimate_core_spreads(
                residuals[:, edges[j] : edges[j + 1]], typical_spreads, typical_threshold
            )
    precisions = is_measurable / np.maximum(spreads, resolution[:, None]) ** 2

    # Correlated axes make the standardized distance vary more than a Gaussian's limit allows.
    distances = _compute_standardized_distances(points, center_points, labels, precisions)
    measured_limits = fit_thresholds(labels, distances, weights, weights > 0, ~is_wide)
    limits = np.fmax(measured_limits, np.sqrt((precisions > 0).sum(1)) + _LIMIT_MARGIN)
    return precisions / limits[:, None] ** 2, distances <= limits[labels]


def _estimate_core_spreads(
    residuals: Array, typical_spreads: Array, typical_threshold: float
) -> Array:
    """Return the spreads (p,) of a wide cluster, from its `residuals` (p, m) sorted by axis.

    Its sphere is wide enough to collect unrelated outliers, and a spread that followed them would
    enclose later anomalies. So every axis gets a limit, which only the central half of the rows
    determines. `typical_spreads` (p,) and `typical_threshold` of the other clusters bound it below.
    """
    p, m = residuals.shape
    medians = residuals[:, m // 2].astype(np.float64)
    core = np.sort(np.abs(residuals - medians[:, None]))[:, m // 2] / _NORMAL_MEDIAN
    discrete_spread = typical_threshold / (p**0.5 + _LIMIT_MARGIN)
    min_share = min(1.0, max(_MIN_CORE_SHARE, _SPREAD_ERRORS / m))
    min_spreads = np.where(np.isinf(typical_spreads), discrete_spread, min_share * typical_spreads)
    return np.asarray(np.maximum((1 + _SPREAD_ERRORS / m**0.5) * core, min_spreads))


@jit_fastmath
def _compute_standardized_distances(
    points: Array, center_points: Array, labels: Array, precisions: Array
) -> Array:
    """Return (n,) the distance from each point to its center, with `precisions` (k, p)."""
    distances = np.empty(len(points))
    for i in range(len(points)):
        j, squared = labels[i], 0.0
        for f in range(points.shape[1]):
            difference = np.float64(points[i, f] - center_points[j, f])
            squared += difference * difference * precisions[j, f]
        distances[i] = np.sqrt(squared)
    return distances


@jit_fastmath
def _select_residuals(
    points: Array, center_points: Array, labels: Array, weights: Array, weight_sums: Array
) -> tuple[Array, Array]:
    """Select at most `_MAX_ROWS` points of each cluster, by systematic sampling on `weights`.

    Returns:
        (p, m) the points minus their centers, and (k + 1,) the first column of each cluster.
    """
    (n, p), k = points.shape, len(center_points)
    counts, edges, ranks = np.zeros(k, np.int64), np.zeros(k + 1, np.int64), np.empty(n, np.int64)
    rates, positions = np.empty(k), np.empty(k)
    for i in range(n):
        counts[labels[i]] += weights[i] > 0
    for j in range(k):
        rates[j], positions[j], counts[j] = min(counts[j], _MAX_ROWS) / weight_sums[j], 0.5, 0
    for i in range(n):
        j, ranks[i] = labels[i], -1
        if weights[i] > 0:
            positions[j] += weights[i] * rates[j]
            if positions[j] >= 1:
                positions[j] -= np.floor(positions[j])
                ranks[i] = counts[j]
                counts[j] += 1
    for j in range(k):
        edges[j + 1] = edges[j] + counts[j]
    residuals = np.empty((p, edges[k]), np.float32)
    for i in range(n):
        if ranks[i] >= 0:
            j = labels[i]
            for f in range(p):
                residuals[f, edges[j] + ranks[i]] = points[i, f] - center_points[j, f]
    return residuals, edges


@jit_fastmath
def _select_deviation(values: Array, origin: float, rank: int) -> float:
    """Return the absolute difference of the sorted `values` from `origin` that has `rank`."""
    # The rank + 1 nearest values are consecutive, so bisection finds the first of them.
    low, high = 0, len(values) - rank - 1
    while low < high:
        middle = (low + high) // 2
        if origin - values[middle] > values[middle + rank + 1] - origin:
            low = middle + 1
        else:
            high = middle
    return float(max(origin - values[low], values[low + rank] - origin))


@jit_fastmath
def _estimate_spreads(residuals: Array, edges: Array) -> Array:
    """Return (k, p) the spreads of `_select_residuals`, once each cluster's part is sorted.

    For Gaussian values a spread is the standard deviation. The heavier the tail is relative to the
    core, the further it is extrapolated. It is infinite for a discrete axis, or for too few rows.
    """
    spreads = np.empty((len(edges) - 1, len(residuals)))
    for j in range(len(spreads)):
        n = edges[j + 1] - edges[j]
        for f in range(len(residuals)):
            spreads[j, f], values = np.inf, residuals[f, edges[j] : edges[j + 1]]
            if n < _MIN_ROWS:
                continue
            run_length, tie_count = 0, 0
            for i in range(1, n):
                run_length = run_length + 1 if values[i] == values[i - 1] else 0
                tie_count += run_length
            core = _select_deviation(values, np.float64(values[n // 2]), n // 2) / _NORMAL_MEDIAN
            if core > 0 and tie_count < _MAX_TIE_PROBABILITY * n * (n - 1) / 2:
                tail = _select_deviation(values, 0.0, int(TAIL_QUANTILE * n)) / NORMAL_TAIL
                spreads[j, f] = tail * max(tail / core, 1.0) ** 2
    return spreads
