"""Keeps cluster numbers stable through a refit, by matching new clusters to old ones."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from streamkm.model.arrays import Array

# A cluster keeps its generation if the old and the new one have these shares of rows in common.
_MIN_SHARE_OF_SMALLER, _MIN_SHARE_OF_LARGER = 1 / 2, 1 / 5


def match_clusters(
    *,
    old_labels: Array,
    new_labels: Array,
    weights: Array,
    inlier_weights: Array,
    relative_ages: Array,
    fixed_numbers: Array,
    is_vacant: Array,
) -> tuple[Array, Array]:
    """Number m new clusters so that they share the most rows with the k old ones.

    Args:
        old_labels: (n,) each row's old cluster number.
        new_labels: (n,) each row's new cluster index.
        weights: (n,) the rows' weights.
        inlier_weights: (n,) the same, but 0 for rows that were outliers.
        relative_ages: (k,) from 0 to 1. A merged cluster prefers the older number.
        fixed_numbers: (m,) the number of each new cluster whose center did not move, otherwise -1.
        is_vacant: (k,) the numbers that must stay unused.

    Returns:
        (m,) each new cluster's number, and (m,) whether it describes the same segment as before.
    """
    k, new_count = len(relative_ages), len(fixed_numbers)
    pairs = new_labels.astype(np.intp) * k + old_labels
    overlaps = np.bincount(pairs, inlier_weights, new_count * k).reshape(new_count, k)
    tie_breakers = 1e-9 * weights.sum() * np.arange(k) / k  # prefer lower numbers
    scores = overlaps * (1 + relative_ages / 2) - tie_breakers
    is_fixed = fixed_numbers >= 0
    scores[np.flatnonzero(is_fixed), fixed_numbers[is_fixed]] += 2 * weights.sum()
    scores[:, is_vacant] = -np.inf
    numbers = linear_sum_assignment(scores, maximize=True)[1]
    shared = overlaps[np.arange(new_count), numbers]
    old_sizes, new_sizes = overlaps.sum(0)[numbers], np.bincount(new_labels, weights, new_count)
    is_same = shared > _MIN_SHARE_OF_SMALLER * np.minimum(old_sizes, new_sizes)
    is_same &= shared > _MIN_SHARE_OF_LARGER * np.maximum(old_sizes, new_sizes)
    return numbers, is_same | is_fixed
