"""Searches for better centers, and decides whether they are better by enough to be used.

Moving a center can cost users a segment that they have named, and the current centers were learned
from more events than the sample holds. So a proposal must pass a significance test.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from streamkm.model.activity import ClusterActivity
from streamkm.model.arrays import Array, safe_divide
from streamkm.model.bursts import BurstRules
from streamkm.model.scorer import Scorer
from streamkm.model.search import (
    LLOYD_ITERATIONS,
    LLOYD_TOLERANCE,
    MIN_RELATIVE_GAIN,
    Clustering,
    LocalSearch,
    compute_median,
    draw_indices,
)
from streamkm.model.search_kernel import find_nearest_centers
from streamkm.model.space import WINSORIZED_FRACTION

type Optimizer = Callable[[LocalSearch, Clustering], Clustering]

MAX_NO_IMPROVEMENT = 8  # failed rounds after which the local search stops, by default
_PENDING_MAX_NO_IMPROVEMENT = (
    3  # while a cluster is about to become empty, and another refit is due
)
_MIN_ROWS_PER_CLUSTER = 2  # effective rows; with fewer, every cluster looks cheap to remove
_SIGNIFICANT_ERRORS = 3  # standard errors by which a gain must exceed 0
_NOISE_VARIANCES = 3  # a squared shift within this many variances of the mean is sampling noise
# The overfit margins, as fractions of the cost. They are scaled by the unsampled fraction.
_SWAP_MARGIN = 0.2  # divided by k, for a swap against Lloyd's algorithm alone
_MOVED_CENTER_MARGIN = 3  # divided by the row count, for each center that moved
_REASSIGNMENT_MARGIN = 0.04  # times the share of rows that changed cluster
_MIN_START_GAIN = 0.001  # of the cost, for added or relocated centers to be used without a test
_SEGMENT_SEPARATION = 3.7  # standard deviations along their line; closer centers share a segment
_MIN_SEGMENT_ROWS = 3  # more than the row that seeded the cluster


@dataclass(frozen=True, kw_only=True)
class RefitOptions:
    """What a refit may change, and how much it may spend.

    Attributes:
        activity: The clusters that are silent, empty or stalled.
        bursts: Tells which outliers are bursts.
        start: Replaces the model's centers before the refit, to discard or to accept a burst. A
            cluster that describes another segment has its next generation already.
        relative_ages: (k,) from 0 for a new generation to 1 for one as old as the model.
        rng: The source of all random choices.
        budget: The work that the local search may do.
        max_rows: The size of the coreset to which a larger sample is reduced.
        unsampled_fraction: The share of the stream that the sample does not hold. It scales
            every allowance for sampling noise: at 0 the sample is the stream, and any gain is real.
        has_outlier_majority: Most of the latest events were outliers.
        is_warming_up: The thresholds rest on too few rows to identify outliers.
        max_no_improvement: Failed rounds after which the search stops. 0 keeps the centers.
        optimizer: Replaces the first few Lloyd iterations, when the rows are a whole data set.
        min_swap_gain: The share of the cost that swapping centers must save.
        winsorized_fraction: For `fit_space`.
    """

    activity: ClusterActivity
    bursts: BurstRules
    start: Scorer | None = None
    relative_ages: Array
    rng: np.random.Generator
    budget: float
    max_rows: float = math.inf
    unsampled_fraction: float = 0.0
    has_outlier_majority: bool = False
    is_warming_up: bool = False
    max_no_improvement: int = MAX_NO_IMPROVEMENT
    optimizer: Optimizer | None = None
    min_swap_gain: float = 0.0
    winsorized_fraction: float = WINSORIZED_FRACTION


def propose_centers(
    search: LocalSearch,
    current: Clustering | None,
    scorer: Scorer,
    options: RefitOptions,
    *,
    is_inlier: Array,
    is_empty: Array,
    is_pinned: Array,
    k: int,
) -> Clustering | None:
    """Return a clustering that is significantly better than `current`, or None.

    Args:
        search: Holds the n points to cluster.
        current: Their assignment to the scorer's active centers; None if it has none. The result
            keeps the index of every center that is not replaced.
        scorer: The model before the refit.
        options: The refit's options.
        is_inlier: (n,) the points that `scorer` accepts.
        is_empty: (k,) the empty clusters that may be relocated.
        is_pinned: (k,) the clusters that keep their centers, unless they are empty.
        k: The number of centers to propose.
    """
    strategy, activity = scorer.settings.empty, options.activity
    is_mostly_silent = activity.is_silent.sum() >= max(2, scorer.is_active.sum() / 2)
    if (options.has_outlier_majority or is_mostly_silent) and strategy != "keep":
        # The stream as a whole has changed. Waiting for a free center would flag much of it.
        activity = msgspec.structs.replace(activity, is_silent=activity.is_empty)
    active_count = int(scorer.is_active.sum())

    # 1. Choose the start.
    if current is None:
        start = search.seed_centers(k)
    elif options.max_no_improvement == 0:
        return None
    elif active_count < k:
        start = search.add_centers(current, k - active_count)
    elif strategy in ("split", "random") and is_empty.any():
        empty_indices = np.flatnonzero(is_empty[scorer.is_active])
        start = _relocate_empty_clusters(search, current, empty_indices, strategy)
    else:
        start = current
    is_protected = np.zeros(0, bool)
    if current is not None:
        is_protected = _find_protected_centers(search, current, scorer, activity, is_inlier)
        is_protected |= (is_pinned & ~is_empty)[scorer.is_active]
    has_waiting_outliers = (
        activity.has_pending_empty and not options.is_warming_up and not is_inlier.all()
    )
    if has_waiting_outliers and active_count == k and is_protected.all():
        return None

    # 2. Run Lloyd's algorithm, then try to swap centers.
    if options.optimizer:
        converged = options.optimizer(search, start)
    else:
        converged = search.run_lloyd(start, LLOYD_ITERATIONS, LLOYD_TOLERANCE / k)
    effective_row_count = search.weights.sum() ** 2 / (search.weights @ search.weights)
    max_no_improvement = options.max_no_improvement
    if effective_row_count < _MIN_ROWS_PER_CLUSTER * k:
        max_no_improvement = 0
    elif activity.has_pending_empty:
        max_no_improvement = min(max_no_improvement, _PENDING_MAX_NO_IMPROVEMENT)
    best = search.improve_clustering(converged, is_protected, options.budget, max_no_improvement)
    unsampled_fraction = options.unsampled_fraction
    swap_margin = _SWAP_MARGIN * search.dimension_factor / k
    if best.cost > (1 - options.min_swap_gain) * converged.cost or not _is_significantly_better(
        search, best, converged, unsampled_fraction, swap_margin
    ):
        best = converged

    # 3. Accept or reject the result.
    if current is not None and _moves_protected_center(current, best, is_protected):
        return None
    if has_waiting_outliers:
        # Outliers wait for a silent cluster's center, unless they get a cluster of their own.
        outlier_weights = np.bincount(best.labels, search.weights * ~is_inlier, len(best.centers))
        if not (outlier_weights > best.weight_sums / 2).any():
            return None
    if current is None or options.optimizer or start.cost < (1 - _MIN_START_GAIN) * current.cost:
        return best
    # Centers that are fitted to the sample have a lower cost on it than on the stream: by about
    # k / n for their means, and by more if they moved or changed their rows.
    moved_count = k - find_unmoved_centers(search, current, best, unsampled_fraction).sum()
    moved_count = max(moved_count, search.dimension_factor * k)
    reassigned_share = np.mean((best.labels != current.labels) & is_inlier)
    overfit_margin = (k + _MOVED_CENTER_MARGIN * moved_count) / effective_row_count
    overfit_margin += _REASSIGNMENT_MARGIN * search.dimension_factor * reassigned_share
    is_better = _is_significantly_better(search, best, current, unsampled_fraction, overfit_margin)
    return best if is_better else None


def find_unmoved_centers(
    search: LocalSearch, current: Clustering, proposed: Clustering, unsampled_fraction: float
) -> Array:
    """Return the mask of `current` centers that `proposed` moves only by sampling noise.

    Such a center is kept, because it was learned from many more events than the sample holds.
    """
    k = len(current.centers)
    squared_errors = proposed.nearest_squared * search.weights**2
    error_sums = np.bincount(proposed.labels, squared_errors, k)[:k]
    variances = safe_divide(error_sums, proposed.weight_sums[:k] ** 2)
    max_shifts = _NOISE_VARIANCES * unsampled_fraction * variances
    return _compute_squared_shifts(current, proposed) <= max_shifts


def _compute_squared_shifts(current: Clustering, proposed: Clustering) -> Array:
    shifts = proposed.centers[: len(current.centers)] - current.centers
    return np.square(shifts, dtype=np.float64).sum(1)


def _moves_protected_center(current: Clustering, proposed: Clustering, is_protected: Array) -> bool:
    """Return whether Lloyd iterations moved a protected center by more than a cluster's radius."""
    if not is_protected.any():
        return False
    max_shift = 2 * compute_median(current.nearest_squared)
    return bool((is_protected & (_compute_squared_shifts(current, proposed) > max_shift)).any())


def _is_significantly_better(
    search: LocalSearch,
    proposed: Clustering,
    reference: Clustering,
    unsampled_fraction: float,
    overfit_margin: float,
) -> bool:
    """Run a paired test on the points' costs. `overfit_margin` is a fraction of the total cost."""
    gains = (reference.nearest_squared - proposed.nearest_squared) * search.weights
    standard_error = np.sqrt(len(gains) * gains.var())
    correction = np.sqrt(unsampled_fraction)  # the finite population correction
    overfit = overfit_margin * correction * reference.cost
    noise_gain = (_SIGNIFICANT_ERRORS * standard_error + overfit) * correction
    min_gain = MIN_RELATIVE_GAIN * search.dimension_factor / len(proposed.centers) * reference.cost
    return bool(gains.sum() > noise_gain + min_gain + 1e-30)


def _find_protected_centers(
    search: LocalSearch,
    current: Clustering,
    scorer: Scorer,
    activity: ClusterActivity,
    is_inlier: Array,
) -> Array:
    """Return the mask of `current` centers that the search may not remove.

    A silent cluster may soon be empty, which frees its center. Until then, a new segment waits
    instead of merging two distinct segments, unless both of those are silent.
    """
    is_silent, is_empty = activity.is_silent[scorer.is_active], activity.is_empty[scorer.is_active]
    is_protected: Array = activity.is_stalled[scorer.is_active]
    if scorer.settings.empty == "keep":
        is_protected |= is_silent | is_empty
    centers, labels, count = current.centers, current.labels, len(current.centers)
    if count < 2 or not activity.has_pending_empty:
        return is_protected
    # Measure each cluster's variance along the line to its nearest neighbor.
    nearest, squared = find_nearest_centers(centers)
    axes = safe_divide(centers[nearest] - centers, np.sqrt(squared)[:, None]).astype(np.float32)
    projections = np.einsum("ij,ij->i", search.points - centers[labels], axes[labels])
    weight_sums = np.bincount(labels, search.weights * is_inlier, count)
    squared_sums = np.bincount(labels, projections**2 * search.weights * is_inlier, count)
    variances = safe_divide(squared_sums, weight_sums)
    is_distinct = squared > _SEGMENT_SEPARATION**2 * np.maximum(variances, variances[nearest])
    is_segment = np.bincount(labels, is_inlier, count) >= _MIN_SEGMENT_ROWS
    is_silent_pair = is_silent & is_silent[nearest]
    return is_protected | (is_distinct & is_segment & ~is_empty & ~is_silent_pair)  # type: ignore[no-any-return]


def _relocate_empty_clusters(
    search: LocalSearch, clustering: Clustering, clusters: Array, strategy: str
) -> Clustering:
    """Move each of `clusters` to a random point, or for "split" into the costliest cluster."""
    for j in clusters:
        weights = search.weights * (clustering.nearest_squared > 0)
        if strategy == "split":
            costs = clustering.nearest_squared * search.weights
            weights = costs * (clustering.labels == np.bincount(clustering.labels, costs).argmax())
        if weights.sum() > 0:
            centers = clustering.centers.copy()
            centers[j] = search.points[draw_indices(search.rng, weights, 1)[0]]
            clustering = search.run_lloyd(search.assign_points(centers), 1, tolerance=0)
    return clustering
