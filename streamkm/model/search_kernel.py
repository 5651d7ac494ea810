"""The compiled steps of the local search, other than the assignment of points."""

import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath


@jit_fastmath
def move_centers(centers: Array, sums: Array, is_spherical: bool) -> tuple[Array, float]:
    """Run the update step of Lloyd's algorithm.

    Args:
        centers: (k, p) float32. A center without points stays where it is.
        sums: (k, p + 1) Each cluster's weighted sum of points, then its weight.
        is_spherical: Normalize the new centers to length 1.

    Returns:
        The new centers, and the cost that they save before any point is reassigned.
    """
    (k, p), gain = centers.shape, 0.0
    moved = np.empty((k, p), np.float32)
    for j in range(k):
        squared_norm = 0.0
        for f in range(p):
            squared_norm += sums[j, f] * sums[j, f]
        divisor = np.sqrt(squared_norm) if is_spherical else sums[j, p]
        for f in range(p):
            moved[j, f] = sums[j, f] / divisor if divisor > 0 else centers[j, f]
            gain += sums[j, p] * (moved[j, f] - centers[j, f]) ** 2
    return moved, gain


@jit_fastmath
def find_nearest_centers(centers: Array) -> tuple[Array, Array]:
    """Return (k,) the nearest other center of each of `centers`, and (k,) its squared distance."""
    k, p = centers.shape
    nearest, min_squared = np.empty(k, np.int64), np.empty(k)
    for j in range(k):
        nearest[j], min_squared[j] = 0, np.inf
        for other in range(j):
            squared = np.float32(0)
            for f in range(p):
                squared += (centers[j, f] - centers[other, f]) ** 2
            if squared < min_squared[j]:
                nearest[j], min_squared[j] = other, squared
            if squared < min_squared[other]:
                nearest[other], min_squared[other] = j, squared
    return nearest, min_squared


@jit_fastmath
def compute_merge_costs(centers: Array, weights: Array) -> tuple[Array, Array]:
    """Return (k,) the cost of merging each cluster with its nearest one (Ward), and (k,) that one.

    Args:
        centers: (k, p) the clusters' centers.
        weights: (k,) their total weights.
    """
    nearest, costs = find_nearest_centers(centers)
    for j in range(len(centers)):
        total = weights[j] + weights[nearest[j]]
        costs[j] *= weights[j] * weights[nearest[j]] / total if total > 0 else 0.0
    return costs, nearest


@jit_fastmath
def sum_cluster_costs(
    labels: Array, weights: Array, nearest_squared: Array, second_squared: Array, cluster_count: int
) -> Array:
    """Return (2, k) each cluster's cost, and its increase if its points took their second centers.

    The other arguments have the shape (n,), and are those of a `Clustering`.
    """
    sums = np.zeros((2, cluster_count))
    for i in range(len(labels)):
        sums[0, labels[i]] += weights[i] * nearest_squared[i]
        sums[1, labels[i]] += weights[i] * (second_squared[i] - nearest_squared[i])
    return sums
