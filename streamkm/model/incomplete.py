"""Scores incomplete rows, which hold NaN for a missing value, on the features that are present.

The cluster, the distance and the outlier flag depend on the present features alone. For learning,
a missing value is replaced by the center's own, which leaves that coordinate where it is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamkm.model import kernel
from streamkm.model.arrays import Array, safe_divide
from streamkm.model.kernel import MAX_COORDINATE
from streamkm.model.update import RARITY_FACTOR
lazy from streamkm.model.scorer import Scorer

_MAX_CELLS = 1 << 18  # in one (rows, clusters) or (rows, columns) array, to bound the memory
# Lower bounds of a cluster's variance in a feature, so that a constant one has a finite density:
_POOLED_VARIANCE_FRACTION = 0.25  # of that feature's variance within all clusters
_MEAN_VARIANCE_FRACTION = 1e-6  # of the mean over all features
_MIN_VARIANCE = 1e-12  # between points: float32 resolves no less
_NUMERICAL_RIDGE = 1e-9  # only keeps a Gram matrix invertible


class PartialScores(NamedTuple):
    """The results of incomplete rows. Each array is (n,), and distances are between points."""

    cluster: Array
    squared_distance: Array
    score: Array
    is_outlier: Array


def find_incomplete(rows: Array) -> Array:
    """Return the indices of the rows (n, d) that have a missing value."""
    indices = np.flatnonzero(np.isnan(rows)) // rows.shape[1]
    return indices[np.diff(indices, prepend=-1) > 0]  # type: ignore[no-any-return]


def split_rows(indices: Array, column_count: int) -> list[Array]:
    """Split row `indices` into chunks for which an array of `column_count` columns is small."""
    chunk_size = max(1, _MAX_CELLS // column_count)
    return [indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size)]


class IncompleteRows:
    """Incomplete rows, measured against the clusters of one scorer.

    Args:
        scorer: The clusters to measure against.
        rows: (n, d) rows from `Scorer.prepare_rows`.
    """

    def __init__(self, scorer: Scorer, rows: Array) -> None:
        self._scorer, self._rows = scorer, rows
        self._is_missing = np.isnan(rows)
        self._is_cosine = scorer.settings.metric == "cosine"
        self._presence_mask = 1.0 - self._is_missing
        self._scale_factors = scorer.space.scale_factors
        self._scaled = self._standardize_rows(np.where(self._is_missing, scorer.space.origin, rows))
        self._centers = self._standardize_rows(scorer.centers)
        self._spreads = scorer.get_spreads()
        self._variances = np.square(self._spreads.deviations * self._scale_factors)

    def _standardize_rows(self, rows: Array) -> Array:
        scaled: Array = (rows - self._scorer.space.origin) * self._scale_factors
        return scaled.clip(-MAX_COORDINATE, MAX_COORDINATE)

    def _sum_squared_residuals(
        self, centers: Array, *, weights: Array | None = None, row_factors: Array | float = 1.0
    ) -> Array:
        """Return (n, k) the sums of weights * (row_factors * row - center)² over present cells."""
        weights = np.ones_like(centers) if weights is None else weights
        weighted = weights * centers
        sums: Array = self._presence_mask @ (weighted * centers).T
        sums += (np.square(self._scaled) @ weights.T) * np.square(row_factors)
        sums -= (self._scaled @ weighted.T) * (2 * row_factors)
        return np.maximum(sums, 0, out=sums)

    def _compute_present_lengths(self) -> Array | float:
        """Return (n, k) the fraction of each center's length that lies in each row's features.

        A cosine row has length 1 over its present features, so it is comparable with a center only
        after it is multiplied by this. For the other metrics it is 1.
        """
        if not self._is_cosine:
            return 1.0
        squares = np.square(self._centers)
        fractions = safe_divide(self._presence_mask @ squares.T, squares.sum(axis=1))
        return np.sqrt(np.maximum(fractions, _MIN_VARIANCE))

    def _iterate_patterns(self) -> Iterator[tuple[Array, Array]]:
        """Yield the indices of the rows with one pattern of missing values, and its axes (d, p)."""
        projection = self._scorer.space.projection.astype(np.float64)
        packed = np.packbits(self._is_missing, axis=1)
        patterns = packed.view(f"V{packed.shape[1]}").ravel()
        pattern_ids = np.unique(patterns, return_inverse=True)[1]
        order = np.argsort(pattern_ids, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(pattern_ids[order])) + 1):
            is_missing = self._is_missing[indices[0]]
            axes = projection * ~is_missing[:, None]
            if self._scorer.settings.metric == "mahalanobis":
                # The marginal distance is the minimum over the missing values. After PCA they could
                # cancel any residual, so a ridge limits them to about one standard deviation.
                missing_axes = projection[is_missing]
                ridge = _NUMERICAL_RIDGE if projection.shape[0] == projection.shape[1] else 1.0
                gram = missing_axes @ missing_axes.T + ridge * np.eye(len(missing_axes))
                axes -= (axes @ missing_axes.T) @ np.linalg.solve(gram, missing_axes)
            yield indices, axes

    def _compute_kernel_centers(self) -> Array:
        """Return (k, d) the scaled centers, of length 1 where the kernel's points are."""
        if not self._scorer.settings.is_spherical:
            return self._centers
        return safe_divide(self._centers, np.linalg.norm(self._centers, axis=1, keepdims=True))

    def compute_squared_distances(self) -> Array:
        """Return (n, k) squared distances between points; infinite for an inactive cluster."""
        lengths = self._compute_present_lengths()
        if len(self._scorer.space.projection):
            squared = np.empty((len(self._rows), len(self._centers)))
            factors = np.broadcast_to(lengths, squared.shape)
            for indices, axes in self._iterate_patterns():
                points, centers = self._scaled[indices] @ axes, self._centers @ axes
                squared[indices] = (
                    np.square(points).sum(axis=1, keepdims=True) * np.square(factors[indices])
                    - 2 * factors[indices] * (points @ centers.T)
                    + np.square(centers).sum(axis=1)
                ).clip(min=0)
        else:
            squared = self._sum_squared_residuals(
                self._compute_kernel_centers(), row_factors=lengths
            )
        squared /= np.square(lengths)
        squared[~self._scaled.any(axis=1) & self._is_cosine] = 0  # such a row has no direction
        squared[:, ~self._scorer.is_active] = np.inf
        return squared

    def compute_contributions(self, clusters: Array) -> Array:
        """Return (n, d) each column's term of the squared distance to `clusters` (n,)."""
        scaled = self._standardize_rows(self.fill_from_centers(clusters))
        residuals = np.where(self._is_missing, 0, scaled - self._centers[clusters])
        if not len(self._scorer.space.projection):
            return np.square(residuals)
        for indices, axes in self._iterate_patterns():
            residuals[indices] *= residuals[indices] @ axes @ axes.T
        return np.abs(residuals)

    def score_rows(self, squared: Array) -> PartialScores:
        """Score the rows, given the result of `compute_squared_distances`."""
        scorer = self._scorer
        order = scorer.cluster_order
        cluster = order[squared[:, order].argmin(axis=1)]  # a tie goes to the heaviest cluster
        nearest = squared[np.arange(len(cluster)), cluster]
        is_inlier = squared <= scorer.squared_thresholds
        if scorer.settings.threshold is None:
            # An angle between short parts of two vectors is noisier than the limits expect.
            lengths = self._compute_present_lengths()
            is_inlier = squared * np.square(lengths) <= scorer.squared_thresholds
            # Projected axes mix the features, so their limits do not apply to a part of a row.
            if not len(scorer.space.projection):
                precisions = self._spreads.precisions.astype(np.float64)
                centers = self._compute_kernel_centers()
                sums = self._sum_squared_residuals(centers, weights=precisions, row_factors=lengths)
                is_inlier &= sums <= 1
        # The score is on the scale of a complete row's: a missing feature adds its mean term.
        major = self._extrapolate_distances(
            squared[:, order[: scorer.major_count]].min(axis=1), cluster
        )
        norms = np.linalg.norm(scorer.space.to_points(self.fill_from_centers(cluster)), axis=1)
        score = (
            np.sqrt(major) * scorer.local_weight
            + norms * scorer.global_weight
            + scorer.rarities[cluster]
        )
        return PartialScores(cluster, nearest, score, ~is_inlier[:, order].any(axis=1))

    def _compute_present_fractions(self, clusters: Array) -> Array:
        """Return (n,) the fraction of the mean squared distance in `clusters` that is present."""
        variances, projection = self._variances[clusters], self._scorer.space.projection
        if not len(projection):
            partial, total = (
                np.einsum("ij,ij->i", variances, self._presence_mask),
                variances.sum(axis=1),
            )
        else:
            partial, total = np.empty(len(clusters)), variances @ np.square(projection).sum(axis=1)
            for indices, axes in self._iterate_patterns():
                partial[indices] = variances[indices] @ np.square(axes).sum(axis=1)
        return np.where(total > 0, safe_divide(partial, total), 1)

    def _extrapolate_distances(self, squared: Array, clusters: Array) -> Array:
        """Return (n,) the expected values of `squared` (n,) if the rows were complete."""
        fractions = self._compute_present_fractions(clusters)
        remainder = np.square(self._spreads.radii[clusters]) * np.maximum(1 - fractions, 0)
        # A marginal Mahalanobis distance can be the longer one within a cluster.
        expected: Array = squared / np.maximum(fractions, 1) + remainder
        return expected

    def compute_costs(self, squared: Array, clusters: Array) -> Array:
        """Return (n,) the expected squared distance of each complete row to `clusters` (n,).

        Inertia that is summed from these neither falls when a feature goes missing nor rises when
        it returns.
        """
        squared = squared * np.square(self._compute_present_lengths())
        expected = self._extrapolate_distances(
            squared[np.arange(len(clusters)), clusters], clusters
        )
        return np.minimum(expected, self._scorer.squared_thresholds[clusters])

    def draw_clusters(self, uniforms: Array) -> Array:
        """Draw each row's cluster for learning, by its probability given the present features.

        Segments that differ only in a missing feature are indistinguishable. If the nearest center
        learned from every such row, the centers would split those rows between them and move away
        from their segments, or one would get no rows at all.

        Args:
            uniforms: (n,) random numbers in [0, 1).

        Returns:
            (n,) the complete-row assignment of each row, filled from the cluster that was drawn.
        """
        scorer, order = self._scorer, self._scorer.cluster_order
        log_priors = -scorer.rarities.astype(np.float64) / RARITY_FACTOR
        pooled = np.average(self._variances[order], axis=0, weights=np.exp(log_priors[order]))
        min_variances = _POOLED_VARIANCE_FRACTION * pooled + _MEAN_VARIANCE_FRACTION * pooled.mean()
        variances = np.maximum(self._variances, min_variances + _MIN_VARIANCE)
        lengths = self._compute_present_lengths()
        deviance = self._sum_squared_residuals(
            self._centers, weights=1 / variances, row_factors=lengths
        )
        deviance += self._presence_mask @ np.log(variances).T
        log_odds = (log_priors - deviance / 2).T[order]
        cumulative = np.exp(log_odds - log_odds.max(axis=0)).cumsum(axis=0)
        drawn = order[(cumulative < uniforms * cumulative[-1]).sum(axis=0)]
        # Clusters that share a segment have overlapping densities but a sharp boundary.
        points = scorer.space.to_points(self.fill_from_centers(drawn))
        ranks = kernel.assign_points(points, np.zeros(len(points)), scorer.center_points[order])[0]
        return order[ranks]

    def fill_from_centers(self, clusters: Array) -> Array:
        """Return the rows (n, d), with missing values from the centers of `clusters` (n,)."""
        return self.fill_from_values(self._scorer.centers[clusters])

    def fill_from_values(self, values: Array) -> Array:
        """Return the rows (n, d), with missing values from `values` (n, d).

        A cosine row keeps its length of 1, so its present values shrink.
        """
        rows = self._rows
        if self._is_cosine:
            added = np.square(np.where(self._is_missing, values, 0) * self._scale_factors)
            rows = rows * np.sqrt(np.maximum(1 - np.nansum(added, axis=1, keepdims=True), 0))
        return np.where(self._is_missing, values, rows)
