"""A refit's rows with their clusters, and their reduction to a smaller weighted set."""

from dataclasses import dataclass

import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath

_MIN_STRATUM_ROWS = 32  # of a cluster's inliers, or of its outliers; enough to fit an ellipsoid
_MIN_REDUCTION = 1.25  # a smaller one does not pay for copying the rows


@dataclass(frozen=True, kw_only=True)
class LabeledSample:
    """n complete rows, as the model before a refit classifies them.

    Attributes:
        rows: (n, d)
        weights: (n,)
        labels: (n,) The nearest cluster.
        is_outlier: (n,) The rows that no cluster accepts.
        is_novel: (n,) The rows that no cluster accepts, apart from provisional ones.
        is_missing: (n, d) The cells that were filled, or None for none.
        retained_fraction: The share of the sample's rows that `select_coreset` drew.
    """

    rows: Array
    weights: Array
    labels: Array
    is_outlier: Array
    is_novel: Array
    is_missing: Array | None
    retained_fraction: float = 1.0

    def select_typical(self, is_selected: Array) -> tuple[Array, Array]:
        """Return rows (m, d) of `is_selected` (n,) and their weights, for unweighted quantiles.

        A coreset favors small clusters and outliers, so its rows are drawn again by their weights.
        """
        if self.retained_fraction == 1:
            selection = slice(None) if is_selected.all() else is_selected  # a slice copies no rows
            return self.rows[selection], self.weights[selection]
        cumulative, count = np.cumsum(self.weights * is_selected), len(self.rows)
        indices = cumulative.searchsorted((np.arange(count) + 0.5) * (cumulative[-1] / count))
        return self.rows.take(indices, axis=0), np.ones(count)

    def select_coreset(
        self, is_kept: Array, max_rows: float, rng: np.random.Generator
    ) -> LabeledSample:
        """Return about `max_rows` of the rows `is_kept` (n,), reweighted to represent them all.

        The inliers and the outliers of each cluster are a stratum, so small ones keep their rows.
        """
        kept_count = np.count_nonzero(is_kept)
        if kept_count > _MIN_REDUCTION * max_rows:
            strata, weights = 2 * self.labels + self.is_outlier, self.weights * is_kept
            counts, weight_sums = np.bincount(strata, is_kept), np.bincount(strata, weights)
            targets = np.maximum(max_rows / weight_sums.sum() * weight_sums, _MIN_STRATUM_ROWS)
            steps = np.where(counts > targets, weight_sums / targets, 0.0)
            indices, weights = _sample_strata(strata, weights, steps, rng.random(len(steps)))
        elif kept_count < len(is_kept):
            indices, weights = np.flatnonzero(is_kept), self.weights[is_kept]
        else:
            return self
        return LabeledSample(
            rows=self.rows.take(indices, axis=0),
            weights=weights,
            labels=self.labels[indices],
            is_outlier=self.is_outlier[indices],
            is_novel=self.is_novel[indices],
            is_missing=None if self.is_missing is None else self.is_missing[indices],
            retained_fraction=len(indices) / kept_count,
        )


@jit_fastmath
def _sample_strata(
    strata: Array, weights: Array, steps: Array, phases: Array
) -> tuple[Array, Array]:
    """Draw one row for each `steps[s]` of weight in stratum s, by systematic sampling.

    A row that is heavier than the step is always drawn. `phases` in [0, 1) is modified.

    Returns:
        The indices of the drawn rows, and their new weights.
    """
    indices, new_weights, count = np.empty(len(strata), np.int64), np.empty(len(strata)), 0
    for i in range(len(strata)):
        stratum, weight = strata[i], weights[i]
        if weight < steps[stratum]:
            phases[stratum] += weight / steps[stratum]
            if phases[stratum] < 1:
                continue
            phases[stratum] -= 1
            weight = steps[stratum]
        indices[count], new_weights[count] = i, weight
        count += weight > 0
    return indices[:count], new_weights[:count]
