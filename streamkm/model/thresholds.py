"""Automatic outlier thresholds, from robust quantiles of each cluster's own distances."""

import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath

_ITERATIONS = 3  # each lets a threshold grow over the rows that the previous one enclosed
_QUANTILES = (0.25, 0.5, 0.75, 0.95)
# A threshold is the larger of: the median plus this many interquartile ranges, for a light tail;
_IQR_FACTOR = 3.5
# and the 95% quantile plus this many times its distance from the median, for a heavy tail.
_TAIL_FACTOR = 2
_PRIOR_ROWS = 12.0  # the weight, in rows, of the mean threshold in each cluster's estimate
# The m rows of a small cluster are nearer to their mean than new rows are, and lack the tail. So
# its threshold is multiplied by 1 + 0.6 / sqrt(m + 1) + 3 / (m + 1).
_SAMPLING_MARGIN, _OVERFIT_MARGIN = 0.6, 3
_NEGLIGIBLE_WEIGHT = 1e-12  # of the total: less is lost to rounding in the cumulative sum
_SCALE_ROWS = 256


def fit_thresholds(
    labels: Array, distances: Array, weights: Array, is_trusted: Array, has_tail: Array
) -> Array:
    """Fit a distance threshold for each cluster.

    A threshold is estimated from the trusted rows, and then again from the rows that it encloses.
    So it follows a long tail or a growing spread, but does not cross a gap to a distant group.

    Args:
        labels: (n,) Each row's cluster.
        distances: (n,) Each row's distance to its center.
        weights: (n,) The rows' weights.
        is_trusted: (n,) The rows that are known to be inliers.
        has_tail: (k,) False for a cluster whose threshold only its quartiles determine.

    Returns:
        (k,) the thresholds, with NaN for a cluster that has no trusted row.
    """
    # Sort by label and then by distance with one key, whose fractional part rises with distance.
    scale = np.sort(distances[:: len(distances) // _SCALE_ROWS + 1])
    order = np.argsort(labels + distances / (distances + (scale[len(scale) // 2] + 1e-30)) / 2)
    edges = np.append(0, np.bincount(labels, minlength=len(has_tail)).cumsum())
    return _fit_sorted_thresholds(
        edges, distances[order], weights[order], is_trusted[order], has_tail
    )


@jit_fastmath
def _fit_sorted_thresholds(
    edges: Array, distances: Array, weights: Array, is_inlier: Array, has_tail: Array
) -> Array:
    """Run `fit_thresholds` on rows that are sorted by cluster and distance.

    Cluster j has the rows from `edges[j]` to `edges[j + 1]`. `is_inlier` is modified.
    """
    k, min_weight = len(edges) - 1, 0.0
    for weight in weights:
        min_weight += _NEGLIGIBLE_WEIGHT * weight
    thresholds, sizes, quantiles = np.empty(k), np.empty(k), np.empty(len(_QUANTILES))
    for _ in range(_ITERATIONS):
        prior_sum, total_weight = 0.0, 0.0
        for j in range(k):
            weight_sum, squared_sum = 0.0, 0.0
            for i in range(edges[j], edges[j + 1]):
                weight_sum += weights[i] * is_inlier[i]
                squared_sum += weights[i] * weights[i] * is_inlier[i]
            if not weight_sum > min_weight:
                thresholds[j], sizes[j] = np.nan, 0
                continue
            i = edges[j]
            cumulative = weights[i]
            for q in range(len(_QUANTILES)):
                while cumulative < _QUANTILES[q] * weight_sum and i < edges[j + 1] - 1:
                    i += 1
                    cumulative += weights[i]
                quantiles[q] = distances[i]
            q25, median, q75, q95 = quantiles[0], quantiles[1], quantiles[2], quantiles[3]
            thresholds[j] = median + _IQR_FACTOR * (q75 - q25)
            if has_tail[j]:
                thresholds[j] = max(thresholds[j], q95 + _TAIL_FACTOR * (q95 - median))
            sizes[j] = weight_sum**2 / max(squared_sum, 1e-300)  # the effective sample size
            prior_sum += weight_sum * thresholds[j]
            total_weight += weight_sum
        prior, has_changed = prior_sum / total_weight, False
        for j in range(k):
            own, size = thresholds[j], sizes[j]
            if not np.isnan(own):
                blended = (size * own + _PRIOR_ROWS * prior) / (size + _PRIOR_ROWS)
                margin = 1 + _SAMPLING_MARGIN / np.sqrt(size + 1) + _OVERFIT_MARGIN / (size + 1)
                thresholds[j] = max(blended, own, prior / 2) * margin
            for i in range(edges[j], edges[j + 1]):
                is_enclosed = distances[i] <= thresholds[j]
                has_changed |= is_enclosed != is_inlier[i]
                is_inlier[i] = is_enclosed
        if not has_changed:
            break
    return thresholds
