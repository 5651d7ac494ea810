"""k-means on weighted points: seeding, Lloyd's algorithm, and a local search that swaps centers.

Each round of the local search adds centers at far points, runs Lloyd iterations, and removes the
same number of centers where that raises the cost least. See Fritzke, "Breathing K-Means" (2020),
for why several swaps at once escape local optima that single swaps do not.

*Cost* is the weighted sum of squared distances. *Work* is an operation count that stands in for CPU
time, so that a seeded run is reproducible; one unit is about a nanosecond.
"""

from typing import NamedTuple

import numpy as np

from streamkm.model import kernel
from streamkm.model.arrays import Array, subsample_evenly
from streamkm.model.search_kernel import compute_merge_costs, move_centers, sum_cluster_costs

LLOYD_TOLERANCE = 0.003  # of one cluster's cost: an iteration that gains less is skipped
LLOYD_ITERATIONS = 8  # for centers that are already near an optimum
MIN_RELATIVE_GAIN = 0.01  # of one cluster's cost: a result that gains less is no improvement
MIN_POINTS_PER_CLUSTER = 24  # in the subsample that a search with a small budget works on

_LOW_DIMENSION = 16  # up to here, `LocalSearch.dimension_factor` is 1
_TRIALS_PER_CENTER = 4  # candidate points of greedy k-means++
_MIN_PASSES = 240  # over the points; if the budget covers fewer, the search uses a subsample
_ASSIGNMENT_OVERHEAD = 20_000  # work of one call, apart from its points
_REMAINING_GAIN_FACTOR = 8  # later Lloyd iterations gain at most about this multiple of the next
_COSTLY_CLUSTER_EXPONENT = 6  # concentrates new centers in the few costliest clusters
_SUBSAMPLE_ITERATIONS, _EXPANSION_ITERATIONS, _SWAP_ITERATIONS = 3, 2, 12  # of Lloyd's algorithm


class Clustering(NamedTuple):
    """Centers, and the assignment of n points with p dimensions to them."""

    centers: Array  # (k, p) float32
    labels: Array  # (n,)
    nearest_squared: Array  # (n,) squared distance to the nearest center
    second_nearest_squared: Array  # (n,)
    sums: Array  # (k, p + 1) each cluster's weighted sum of points, then its weight
    cost: float

    @property
    def weight_sums(self) -> Array:
        """(k,) the total weight of each cluster's points."""
        return self.sums[:, -1]


def estimate_row_work(k: int, p: int) -> float:
    """Return the work of assigning one point with p dimensions to k centers."""
    return 8 + 0.3 * p + k * (0.15 + 0.012 * p)


def compute_squared_distances(a: Array, b: Array) -> Array:
    """Return (n, m) the squared distances between the points `a` (n, p) and `b` (m, p).

    They are computed in float64, so that near neighbors far from the origin stay distinct.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    squared = a @ (-2 * b.T)
    squared += np.einsum("ij,ij->i", a, a)[:, None]
    squared += np.einsum("ij,ij->i", b, b)
    return np.maximum(squared, 0, out=squared)  # type: ignore[no-any-return]


def compute_median(values: Array) -> float:
    """Return the upper median of `values` (n,), with a tenth of the overhead of `np.median`."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def draw_indices(rng: np.random.Generator, weights: Array, count: int) -> Array:
    """Return `count` indices, drawn with replacement in proportion to `weights` (n,)."""
    cumulative = np.cumsum(weights)
    indices: Array = cumulative.searchsorted(rng.random(count) * cumulative[-1], "right")
    return indices.clip(max=len(cumulative) - 1)


class LocalSearch:
    """Finds clusterings of one set of weighted points, and counts the work that it does.

    Args:
        points: (n, p) float32.
        weights: (n,) their weights.
        rng: The source of all random choices.
        is_spherical: Keep the centers at length 1, for the cosine metric.

    Attributes:
        dimension_factor: 1 in few dimensions, and proportional to 1 / p in many. There, most of the
            cost is scatter that no center can remove, so required gains are scaled by this factor.
            A center on a single point would attract no other, so a new center is also placed only
            this fraction of the way to its point.
        work: The work so far.
        has_searched: Whether `improve_clustering` found that a swap could help.
        iteration_count: Lloyd iterations so far.
    """

    def __init__(
        self, points: Array, weights: Array, rng: np.random.Generator, is_spherical: bool
    ) -> None:
        self.points, self.weights, self.rng, self.is_spherical = points, weights, rng, is_spherical
        self.dimension_factor = min(1.0, _LOW_DIMENSION / points.shape[1])
        self.work = 0.0
        self.has_searched = False
        self.iteration_count = 0

    def assign_points(self, centers: Array, resolution: Array | None = None) -> Clustering:
        """Assign the points to `centers` (k, p). Distances within `resolution` (k,) become 0."""
        self.work += _ASSIGNMENT_OVERHEAD + len(self.points) * estimate_row_work(*centers.shape)
        labels, nearest, second, sums = kernel.assign_points(self.points, self.weights, centers)
        if resolution is not None:
            nearest[nearest <= np.square(resolution)[labels]] = 0
        return Clustering(centers, labels, nearest, second, sums, float(nearest @ self.weights))

    def run_lloyd(
        self,
        clustering: Clustering,
        max_iterations: int,
        tolerance: float,
        target_cost: float = np.inf,
    ) -> Clustering:
        """Run Lloyd's algorithm from `clustering`.

        Args:
            clustering: The start.
            max_iterations: The most iterations to run.
            tolerance: Stop when an iteration would gain less than this fraction of the cost.
            target_cost: Stop when the gains are too small to reach this cost.
        """
        for iteration in range(max_iterations):
            centers, gain = move_centers(clustering.centers, clustering.sums, self.is_spherical)
            if gain <= tolerance * clustering.cost:
                break
            if iteration and clustering.cost - _REMAINING_GAIN_FACTOR * gain > target_cost:
                break
            clustering = self.assign_points(centers)
            self.iteration_count += 1
        return clustering

    def add_centers(
        self, clustering: Clustering, count: int, cost_exponent: int = 0, step_size: float = 1.0
    ) -> Clustering:
        """Append centers by greedy k-means++; fewer than `count` if every point has a center on it.

        Args:
            clustering: The existing centers.
            count: The number of centers to add.
            cost_exponent: A point's probability is multiplied by its cluster's cost to this power.
            step_size: A new center lies this fraction of the way from its point's center to it.
        """
        labels, nearest = clustering.labels, clustering.nearest_squared
        costs = self._sum_costs(clustering)[0]
        cluster_factors = (costs / (costs.max() or 1)) ** cost_exponent + 1e-9
        uniforms = np.sort(self.rng.random((count, _TRIALS_PER_CENTER)))
        indices = kernel.select_far_points(
            self.points, self.weights, labels, nearest, cluster_factors, uniforms
        )
        row_work = estimate_row_work(4 * _TRIALS_PER_CENTER, self.points.shape[1])
        self.work += len(indices) * len(self.points) * row_work
        old_centers = clustering.centers[labels[indices]]
        new_centers = step_size * self.points[indices] + (1 - step_size) * old_centers
        return self.assign_points(np.concatenate([clustering.centers, new_centers]))

    def seed_centers(self, k: int) -> Clustering:
        """Choose up to `k` centers by greedy k-means++."""
        first = self.assign_points(self.points[draw_indices(self.rng, self.weights, 1)])
        return self.add_centers(first, k - 1)

    def improve_clustering(
        self, clustering: Clustering, is_protected: Array, budget: float, max_no_improvement: int
    ) -> Clustering:
        """Swap centers while that lowers the cost. An added center takes a removed one's index.

        Args:
            clustering: The start, which is returned if nothing better is found.
            is_protected: (at most k,) the centers that may not be removed.
            budget: No round starts once `work` reaches this.
            max_no_improvement: Stop after this many failed rounds; a success cancels two failures.
        """
        (k, p), point_count = clustering.centers.shape, len(self.points)
        if k < 2 or not max_no_improvement or self._is_swap_optimal(clustering, is_protected):
            return clustering
        self.has_searched = True
        size = int(max(MIN_POINTS_PER_CLUSTER * k, budget / _MIN_PASSES / estimate_row_work(k, p)))
        if point_count < 1.5 * size:  # a subsample would save too little
            return self._swap_centers(clustering, is_protected, budget, max_no_improvement)
        points, weights = subsample_evenly(self.points, size), subsample_evenly(self.weights, size)
        subsearch, tolerance = (
            LocalSearch(points, weights, self.rng, self.is_spherical),
            LLOYD_TOLERANCE / k,
        )
        start = subsearch.assign_points(clustering.centers)
        start = subsearch.run_lloyd(start, _SUBSAMPLE_ITERATIONS, tolerance)
        result = subsearch._swap_centers(
            start, is_protected, budget - self.work, max_no_improvement
        )
        self.work += subsearch.work
        if result is start:
            return clustering
        trial = self.assign_points(result.centers)
        trial = self.run_lloyd(trial, LLOYD_ITERATIONS, tolerance, clustering.cost)
        return trial if trial.cost < clustering.cost else clustering

    def _swap_centers(
        self, best: Clustering, is_protected: Array, budget: float, max_no_improvement: int
    ) -> Clustering:
        k = len(best.centers)
        swap_count, failure_count = min(max(1, k // 4), max(6, k // 16)), 0
        while failure_count < max_no_improvement and self.work < budget:
            # After a failure, rounds alternate between the costliest clusters and all clusters.
            is_targeted = failure_count % 2 == 0
            exponent = _COSTLY_CLUSTER_EXPONENT if is_targeted else 0
            expanded = self.add_centers(best, swap_count, exponent, self.dimension_factor)
            expanded = self.run_lloyd(expanded, _EXPANSION_ITERATIONS, tolerance=0)
            gain = best.cost - expanded.cost
            if is_targeted and gain < self._compute_min_removal_cost(best, is_protected) / 4:
                break  # even the costliest clusters gain far less than any removal would lose
            removed = self._select_removals(expanded, len(expanded.centers) - k, is_protected)
            free_indices = [j for j in removed if j < k]
            added = [j for j in range(k, len(expanded.centers)) if j not in removed]
            trial = best
            if free_indices:
                centers = expanded.centers[:k].copy()
                centers[free_indices] = expanded.centers[added[: len(free_indices)]]
                trial = self.assign_points(centers)
                trial = self.run_lloyd(trial, _SWAP_ITERATIONS, LLOYD_TOLERANCE / k, best.cost)
            if trial.cost >= best.cost * (1 - MIN_RELATIVE_GAIN * self.dimension_factor / k):
                swap_count, failure_count = max(1, swap_count // 2), failure_count + 1
                continue
            best, failure_count = trial, max(0, failure_count - 2)
            if self._is_swap_optimal(best, is_protected):
                break
        return best

    def _compute_removal_costs(self, clustering: Clustering) -> tuple[Array, Array]:
        """Return (k,) the cost of removing each center, and (k,) its nearest other center.

        The cost is that of reassigning its points or of merging it, whichever is lower.
        """
        merge_costs, nearest = compute_merge_costs(
            clustering.centers, clustering.weight_sums.copy()
        )
        return np.minimum(self._sum_costs(clustering)[1], merge_costs), nearest

    def _sum_costs(self, clustering: Clustering) -> Array:
        centers, labels, nearest, second, _, _ = clustering
        return sum_cluster_costs(labels, self.weights, nearest, second, len(centers))

    def _select_removals(
        self, clustering: Clustering, count: int, is_protected: Array
    ) -> list[int]:
        """Return the `count` cheapest centers. Each one's neighbor is kept, to take its points."""
        costs, nearest = self._compute_removal_costs(clustering)
        is_kept = np.zeros(len(costs), bool)
        is_kept[: len(is_protected)] = is_protected
        removed: list[int] = []
        for j in np.argsort(costs, kind="stable").tolist():
            if len(removed) == count:
                break
            if not is_kept[j]:
                removed.append(j)
                is_kept[nearest[j]] |= clustering.weight_sums[j] > 0
        return removed

    def _compute_min_removal_cost(self, clustering: Clustering, is_protected: Array) -> float:
        costs = self._compute_removal_costs(clustering)[0]
        costs[: len(is_protected)][is_protected] = np.inf
        return float(costs.min())

    def _is_swap_optimal(self, clustering: Clustering, is_protected: Array) -> bool:
        """Return whether any removal loses more than the whole cost of the two worst clusters."""
        max_gain = np.sort(self._sum_costs(clustering)[0])[-2:].sum()
        return bool(self._compute_min_removal_cost(clustering, is_protected) >= max_gain)
