"""Offline clustering of points that are already in the space where a model measures distance."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from streamkm.model.arrays import Array
from streamkm.model.search import (
    LLOYD_TOLERANCE,
    Clustering,
    LocalSearch,
    compute_squared_distances,
)
from streamkm.model.search_kernel import compute_merge_costs

THOROUGH_SEARCH_ROUNDS = 12  # As in an offline fit.

_CORRECTING_FITS = 2  # The number of higher k that are fitted to correct a single fit.
_MAX_LLOYD_ITERATIONS = 50  # The tolerance stops most fits far earlier.
_UNLIMITED_WORK = 1e18  # The number of rounds bounds a search, so that it uses every point.
_MIN_REDUCED_DIMENSIONS = 48  # Below this, a reduction saves little time.
_SUBSPACE_ITERATIONS = 4  # k-means needs only an approximation of the principal subspace.
_MAX_REFERENCE_POINTS = 2000  # Bounds the cost of the neighbor search for each point.
_NEIGHBOR_RANK = 4  # Up to this many distant points remain isolated even if they are together.
_BLOCK_COUNT = 32  # Bounds the size of the distance matrix that is in memory at one time.
_ISOLATION_FACTOR = 3  # The neighbor distance of an isolated point, relative to the median.
_RADIUS_QUANTILE = 0.85  # Measures the radius of the data without its distant points.


def fit_labels(points: Array, weights: Array, k: int, seed: int) -> NDArray[np.int32]:
    """Return (n,) the k-means cluster of each of `points` (n, p), which have `weights` (n,)."""
    return fit_label_series(points, weights, range(k, k + _CORRECTING_FITS + 1), seed=seed)[0]


def fit_label_series(
    points: Array,
    weights: Array,
    k_values: Iterable[int],
    *,
    seed: int,
    max_no_improvement: int = THOROUGH_SEARCH_ROUNDS,
) -> list[NDArray[np.int32]]:
    """Cluster `points` with k-means at each of `k_values`. Each fit starts from the previous one.

    No point is treated as an outlier, so that all the fits cover the same points.

    Args:
        points: Shape (n, p).
        weights: Shape (n,).
        k_values: Ascending numbers of clusters.
        seed: The random seed.
        max_no_improvement: The failed rounds after which each local search stops.

    Returns:
        For each k, the cluster of each point, shape (n,).
    """
    centered = points - np.median(points, axis=0)
    scaled = np.ascontiguousarray(centered / (np.abs(centered).max() or 1), np.float32)
    weights, rng = np.array(weights, np.float64), np.random.default_rng(seed)
    search = LocalSearch(scaled, weights, rng, is_spherical=False)
    clustering, is_protected, clusterings = search.seed_centers(1), np.zeros(0, bool), []
    for k in k_values:
        if (added_count := k - len(clustering.centers)) > 0:
            clustering = _run_lloyd(search, search.add_centers(clustering, added_count))
        clustering = search.improve_clustering(
            clustering, is_protected, _UNLIMITED_WORK, max_no_improvement
        )
        clusterings.append(clustering := _run_lloyd(search, clustering))
    # A fit that has missed a small cluster is corrected by the next one that has found it.
    for index in reversed(range(len(clusterings) - 1)):
        current, larger = clusterings[index : index + 2]
        if len(larger.centers) == len(current.centers) + 1:
            merge_costs, _ = compute_merge_costs(larger.centers, larger.weight_sums)
            if larger.cost + merge_costs.min() < current.cost:
                centers = np.delete(larger.centers, merge_costs.argmin(), axis=0)
                merged = _run_lloyd(search, search.assign_points(centers))
                clusterings[index] = min(current, merged, key=lambda each: each.cost)
    return [clustering.labels for clustering in clusterings]


def _run_lloyd(search: LocalSearch, start: Clustering) -> Clustering:
    return search.run_lloyd(start, _MAX_LLOYD_ITERATIONS, LLOYD_TOLERANCE / len(start.centers))


def reduce_dimensions(points: Array, k: int) -> Array:
    """Project high-dimensional `points` (n, p) onto their principal subspace.

    `k` centers span fewer than `k` dimensions, so k-means loses little information.

    Returns:
        The projected points, or `points` itself if a reduction would not halve the dimensions.
    """
    dimension_count = max(2 * k, _MIN_REDUCED_DIMENSIONS)
    if min(points.shape) <= 2 * dimension_count:
        return points
    points = points - points.mean(axis=0)
    axes = np.random.default_rng(0).normal(size=(points.shape[1], dimension_count))
    for _ in range(_SUBSPACE_ITERATIONS):
        axes = np.linalg.qr(points.T @ (points @ axes))[0]
    return np.asarray(points @ axes)


def find_isolated_points(points: Array, seed: int) -> NDArray[np.bool_]:
    """Find the points whose neighbors are distant, relative to both other points and the radius.

    A model's outliers are unsuitable here: if k is too low, they include whole sparse clusters.

    Args:
        points: Shape (n, p).
        seed: The random seed that selects the reference points.

    Returns:
        A mask of shape (n,).
    """
    points = points - np.median(points, axis=0)
    references = points[
        np.random.default_rng(seed).permutation(len(points))[:_MAX_REFERENCE_POINTS]
    ]
    rank = min(_NEIGHBOR_RANK, len(references) - 1)
    squared_distances = [
        np.partition(compute_squared_distances(block, references), rank)[:, rank].copy()
        for block in np.array_split(points, _BLOCK_COUNT)
    ]
    neighbor_distances = np.sqrt(np.concatenate(squared_distances))
    radius = np.quantile(np.linalg.norm(points, axis=1), _RADIUS_QUANTILE) or np.inf
    threshold = max(_ISOLATION_FACTOR * np.median(neighbor_distances), radius / 2)
    return np.asarray(neighbor_distances > threshold)
