"""Cluster validity indices for weighted points. A weight of w is equivalent to w copies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial.distance import cdist

from streamkm.model.arrays import Array

_BLOCK_SIZE = 128  # The number of points whose distances to all others are in memory at one time.


class Clustering:
    """An assignment of weighted points to two or more clusters.

    Args:
        points: Shape (n, p).
        weights: Shape (n,).
        labels: Any integers, shape (n,). They are renumbered from 0 to k - 1.

    Attributes:
        membership: A sparse matrix (k, n) with each point's weight in the row of its cluster.
        sizes: The total weight of each cluster, shape (k,).
        centers: Shape (k, p).
        distances: From each point to its center, shape (n,).
    """

    def __init__(self, points: Array, weights: Array, labels: NDArray[np.integer[Any]]) -> None:
        self.points, self.weights = points, weights
        self.labels = np.unique(labels, return_inverse=True)[1]
        self.membership = sparse.csc_array((weights, self.labels, np.arange(len(points) + 1)))
        self.sizes = np.bincount(self.labels, weights)
        self.k = len(self.sizes)
        self.centers: Array = np.asarray(self.membership @ points) / self.sizes[:, None]
        offsets = points - self.centers.take(self.labels, axis=0)
        self.distances: Array = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))

    def compute_inertia(self) -> float:
        """Return the mean squared distance from a point to its center."""
        return float(np.average(self.distances**2, weights=self.weights))

    def compute_calinski_harabasz(self) -> float:
        """Return the ratio of between- to within-cluster variance (Calinski and Harabasz, 1974)."""
        total_weight = self.sizes.sum()
        offsets = self.centers - self.sizes @ self.centers / total_weight
        between = self.sizes @ (offsets**2).sum(axis=1)
        within = self.compute_inertia() * total_weight
        return float(between * (total_weight - self.k) / (within * (self.k - 1))) if within else 1.0

    def compute_davies_bouldin(self) -> float:
        """Return the mean similarity to the most similar cluster (Davies and Bouldin, 1979)."""
        spreads = np.bincount(self.labels, self.weights * self.distances) / self.sizes
        center_distances = cdist(self.centers, self.centers)
        center_distances[center_distances == 0] = np.inf
        return float(((spreads[:, None] + spreads) / center_distances).max(axis=1).mean())


def compute_silhouettes(clusterings: Sequence[Clustering], step: int = 1) -> list[float]:
    """Return the mean silhouette (Rousseeuw, 1987) of each of `clusterings`.

    All must have the same points and weights. The pairwise distances dominate the cost, so they
    are computed once. The mean is taken over every `step`-th point.
    """
    weights = clusterings[0].weights
    points = clusterings[0].points - clusterings[0].points.mean(axis=0)
    squared_norms = (points**2).sum(axis=1)
    membership = sparse.vstack([clustering.membership for clustering in clusterings], format="csc")
    boundaries = np.cumsum([clustering.k for clustering in clusterings])[:-1]
    totals = np.zeros(len(clusterings))
    for start in range(0, len(points), _BLOCK_SIZE * step):
        block = slice(start, start + _BLOCK_SIZE * step, step)
        squared = squared_norms[:, None] + squared_norms[block] - 2 * (points @ points[block].T)
        distance_sums = membership @ np.sqrt(np.maximum(squared, 0))
        for index, sums in enumerate(np.split(distance_sums, boundaries)):
            silhouettes = _compute_point_silhouettes(clusterings[index], block, sums)
            totals[index] += weights[block] @ silhouettes
    return [float(total) for total in totals / weights[::step].sum()]


def _compute_point_silhouettes(clustering: Clustering, block: slice, distance_sums: Array) -> Array:
    """Return the silhouettes of the m points in `block`, from their `distance_sums` (k, m)."""
    labels = clustering.labels[block]
    own_cluster = labels, np.arange(len(labels))
    # Exclude one copy of the point from its own cluster, or all of it if its weight is below 1.
    other_weights = clustering.sizes[labels] - np.minimum(clustering.weights[block], 1)
    intra_distances = distance_sums[own_cluster] / np.maximum(other_weights, 1e-12)
    mean_distances = distance_sums / clustering.sizes[:, None]
    mean_distances[own_cluster] = np.inf
    inter_distances = mean_distances.min(axis=0)
    denominators = np.maximum(np.maximum(intra_distances, inter_distances), 1e-300)
    return np.where(other_weights > 1e-12, (inter_distances - intra_distances) / denominators, 0.0)
