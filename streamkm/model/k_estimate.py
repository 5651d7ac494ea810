"""Applies the method of `suggest-k` to a model's sample, over a range that follows the data."""

from typing import NamedTuple

import numpy as np

from streamkm.errors import InputError
from streamkm.model.arrays import Array
from streamkm.model.clustering import find_isolated_points, fit_label_series, reduce_dimensions
from streamkm.model.k_selection import QUICK_SEARCH_ROUNDS, find_knee, normalize_weights, suggest_k
from streamkm.model.separation import count_separated_groups
from streamkm.model.validity_indices import Clustering

MAX_AUTO_K = 64  # with more, the sample has too few rows in each cluster to show the gaps

# An estimate uses this many values, within these bounds on its rows. At the lower one, a cluster
# with 1% of the events has 30 rows.
_MAX_CELLS, _MIN_ROWS, _MAX_ROWS = 1 << 15, 3072, 8192
_DEFAULT_MAX_K = 24  # the default of `suggest-k`, so that both find the same knee
_RANGE_RADIUS = 8  # the values of k that are evaluated on each side of the expected one
_MIN_ROWS_PER_CLUSTER = 12  # of a fit that counts groups; fewer rows cannot show a gap
_MIN_DECISIVE_ELBOW = 2.0  # subdividing uniform data gives elbow scores near 1
_MAX_DISCRETE_VALUES = 16  # a column with no more values is a flag, a category or a small count


class KEstimate(NamedTuple):
    """The number of clusters in a sample.

    Attributes:
        k: That of the round clusters, or the knee of the inertia curve if there are none.
        has_clusters: Whether the sample has round clusters.
        is_decisive: Whether all of them are separated by gaps, and the elbow at `k` is sharp.
    """

    k: int
    has_clusters: bool = False
    is_decisive: bool = False


def estimate_k(points: Array, weights: Array, *, current_k: int | None, seed: int) -> KEstimate:
    """Estimate the number of clusters, from 1 to `MAX_AUTO_K`.

    Args:
        points: (n, p) in the space where the model measures distance. See `draw_row_indices`.
        weights: (n,) their weights.
        current_k: The center of the range to evaluate, or None for the range of `suggest-k`.
        seed: The random seed.
    """
    min_k, max_k = 2, _DEFAULT_MAX_K
    if current_k is not None:
        # Most reviews confirm k, and its nearest values suffice for that.
        estimate = _evaluate_range(points, weights, max(2, current_k - 1), current_k + 1, seed)
        if estimate.is_decisive and estimate.k == current_k:
            return estimate
        min_k, max_k = _get_range(current_k)
    estimate = _evaluate_range(points, weights, min_k, max_k, seed)
    if estimate.is_decisive and estimate.k == current_k:
        return estimate
    # One fit with many clusters shows whether the data has a number of groups outside that range.
    is_kept = ~find_isolated_points(points, seed)
    group_count = count_groups(points[is_kept], weights[is_kept], MAX_AUTO_K + _RANGE_RADIUS, seed)
    if group_count >= max_k - 1 or 1 < group_count < min_k:
        other = _evaluate_range(points, weights, *_get_range(group_count), seed)
        if other.has_clusters:
            return other
    return estimate


def draw_row_indices(
    rng: np.random.Generator, is_eligible: Array, column_count: int, *, is_routine: bool = False
) -> Array:
    """Return random indices of the rows of an estimate.

    Args:
        rng: The source of the choice.
        is_eligible: (n,) the rows to draw from.
        column_count: Their width. Wide rows cost more, so fewer are drawn.
        is_routine: Draw the fewest rows, because a larger sample must confirm any change.
    """
    max_count = min(max(_MAX_CELLS // column_count, _MIN_ROWS), _MAX_ROWS)
    return rng.permutation(np.flatnonzero(is_eligible))[: _MIN_ROWS if is_routine else max_count]


def count_groups(points: Array, weights: Array, max_count: int, seed: int) -> int:
    """Return the number of groups with gaps between them, from a fit of `max_count` clusters."""
    k = min(max_count, len(points) // _MIN_ROWS_PER_CLUSTER)
    if k < 2:
        return 1
    reduced_points = reduce_dimensions(points, k)
    (labels,) = fit_label_series(
        reduced_points, weights, [k], seed=seed, max_no_improvement=QUICK_SEARCH_ROUNDS
    )
    return count_labeled_groups(points, weights, labels)


def count_labeled_groups(points: Array, weights: Array, labels: Array) -> int:
    """Return how many of the clusters `labels` (n,) remain after merging those without a gap."""
    if np.ptp(labels) == 0:
        return 1
    return count_separated_groups(Clustering(points, normalize_weights(weights), labels))


def _get_range(expected_k: int) -> tuple[int, int]:
    max_k = min(max(expected_k + _RANGE_RADIUS, _DEFAULT_MAX_K), MAX_AUTO_K + 1)
    return max(2, min(expected_k, MAX_AUTO_K) - _RANGE_RADIUS), max_k


def _evaluate_range(points: Array, weights: Array, min_k: int, max_k: int, seed: int) -> KEstimate:
    try:
        suggestion = suggest_k(points, weights, min_k, max_k, seed, is_quick=True)
    except InputError:  # fewer distinct points than `min_k`
        return KEstimate(k=1)
    (best,) = [candidate for candidate in suggestion.candidates if candidate.k == suggestion.k]
    # Categories make gaps at every k, so a result at the end of the range is not a cluster count.
    has_clusters = suggestion.shape == "round" and best.k < max_k
    knee = find_knee(suggestion.candidates)
    if has_clusters and best.k < knee and _has_only_discrete_gaps(points, weights, best.k, seed):
        return KEstimate(knee)
    is_decisive = has_clusters and best.group_count == best.k and best.elbow >= _MIN_DECISIVE_ELBOW
    return KEstimate(min(best.k, MAX_AUTO_K), has_clusters, is_decisive)


def _has_only_discrete_gaps(points: Array, weights: Array, k: int, seed: int) -> bool:
    """Return whether most of `k` clusters are one mass in the continuous columns of `points`.

    Any flag divides the rows into two groups with a gap, however much they vary otherwise.
    """
    value_counts = 1 + np.count_nonzero(np.diff(np.sort(points, axis=0), axis=0), axis=0)
    is_continuous = value_counts > _MAX_DISCRETE_VALUES
    if not is_continuous.any() or (is_continuous | (value_counts == 1)).all():
        return False
    return count_groups(points[:, is_continuous], weights, k, seed) <= k / 2
